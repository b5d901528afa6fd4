"""A matrix product with a single tile of rows: each weight is used once, and memory sets the pace.

A core fetches several long streams far faster than one. So a task takes panels that lie far apart,
and the next task carries on where it stopped. Where the registers or the panels are too few for
that, each panel is read as several streams.

    for batch, task:                    shared by the threads
      for step along the summed axis:
        for stream of each panel:       sums[rows, width] += a[rows, k] * panel[k, width]
      for panel:                        the epilogue, and store
"""

import itertools

from tvmcast.passes.codegen.builder.code import Value
from tvmcast.passes.codegen.cpu import int8_dots
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.machine import CACHE_LINE
from tvmcast.passes.codegen.cpu.rules.gemm_parts import (
    finish,
    is_in_groups,
    left,
    most_rows,
    prefetch_weights,
    weights,
)
from tvmcast.passes.codegen.cpu.tile import Tile
from tvmcast.passes.ir.graph import Node, topological
from tvmcast.passes.transforms.codes import GROUP, QUAD
from tvmcast.passes.transforms.experts import operands_of, routes_of
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.symbolic import Size, estimate, minimum, unflatten

_SHORTEST_STREAM, _LEAD_BYTES, _LONE_LEAD_BYTES = 4096, 512, 2048


def _most_streams(kernel: Kernel, anchor: Node) -> int:
    """How many streams of weights a core should read at once.

    Measured on an AVX-512 Xeon and on Zen. A group's code is too long to repeat for each.
    """
    if is_in_groups(anchor):
        return 1
    return 8 if kernel.machine.vector_bytes == CACHE_LINE else 4


class _Task:
    def __init__(self, kernel: Kernel, anchor: Node, batch: Size, numbers: list[Size]) -> None:
        self.kernel, self.anchor, self.batch = kernel, anchor, batch
        self.a, self.panels, *self.grid = operands_of(anchor)
        self.rows, self.width = estimate(self.a.shape[1]), estimate(self.panels.shape[3])
        self.depth = self.a.shape[2] * self.a.shape[3]
        self.matrix = batch
        for ids in routes_of(anchor):
            self.matrix = kernel.index(kernel.value(ids, (batch,)), self.panels.shape[0])
        self.firsts = [(self.matrix * self.panels.shape[1] + at) * self.depth for at in numbers]
        """The row of weights at which each of its panels starts."""
        self.unit = GROUP // QUAD if is_in_groups(anchor) else 1
        """The rows of weights in one step."""
        self.sums = kernel.scratch(anchor.dtype, len(numbers) * self.rows * self.width)

    def _tile(self) -> Tile:
        return Tile(self.kernel, self.rows, self.width // self.kernel.lanes)

    def _vectors(self, row: Size) -> list[list[Value]]:
        """For each row of weights in the step from `row`, its vectors."""
        kernel, columns = self.kernel, range(0, self.width, self.kernel.lanes)
        start, item = kernel.size(row * self.width), ITEMSIZE[self.panels.dtype]
        is_halved = self.unit > 1
        lead = (2 * _LONE_LEAD_BYTES if is_halved else _LEAD_BYTES) // item
        for at in range(0, self.unit * self.width, (CACHE_LINE << is_halved) // item):
            prefetch_weights(kernel, self.anchor, start + (at + lead))
        if self.unit == 1:
            return [[weights(kernel, self.anchor, start)(kernel.size(at)) for at in columns]]
        group = kernel.size(row // self.unit)
        for at in range(0, self.width, CACHE_LINE // ITEMSIZE[self.grid[0].dtype]):
            kernel.buffers[self.grid[0]].prefetch(group * self.width + (at + lead // self.unit))
        by_column = (
            int8_dots.in_group(kernel, self.panels, self.grid[0], group, at) for at in columns
        )
        return list(map(list, zip(*by_column)))

    def _accumulate(self, tile: Tile, first: Size, outer: Size, step: Size) -> None:
        inner = step * self.unit
        for at, vectors in enumerate(self._vectors(first + outer * self.a.shape[3] + inner)):
            index = (outer, inner + at)
            tile.accumulate(
                lambda row, index=index: left(self.kernel, self.a, (self.batch, row, *index)),  # type: ignore[misc]
                vectors,
            )

    def _add_to_sums(self, member: int, first: Tile, *others: Tile) -> None:
        for tile in others:
            first.add(tile)
        place = self.kernel.size(member * self.rows * self.width)
        first.add_spilled(self.sums, place)
        first.spill(self.sums, place)

    def prefetch_epilogue(self, panel: Size) -> None:
        """Prefetches a panel's scales and biases, which come from memory as its weights do."""
        kernel, columns = self.kernel, self.anchor.shape[2]
        for x in topological([kernel.root], stop=[self.anchor]):
            is_stack = x.shape == (self.panels.shape[0], columns)
            if x.op == "input" and (is_stack or x.numel == columns):
                start = kernel.size((self.matrix if is_stack else 0) * columns + panel * self.width)
                for at in range(0, self.width, CACHE_LINE // ITEMSIZE[x.dtype]):
                    kernel.buffers[x].prefetch(start + at)

    def multiply(self) -> None:
        kernel, together, steps = self.kernel, len(self.firsts), self.a.shape[3] // self.unit
        nbytes = estimate(self.a.shape[3]) * self.width * ITEMSIZE[self.panels.dtype]
        streams = max(
            min(nbytes // _SHORTEST_STREAM, _most_streams(kernel, self.anchor) // together), 1
        )
        length = steps // streams
        # As far as the registers go, no stream waits for another's sums.
        copies = min(streams, _most_tiles(kernel, self.anchor) // together)
        for member in range(together):
            self._tile().spill(self.sums, kernel.size(member * self.rows * self.width))
        with kernel.each(self.a.shape[2]) as outer:
            for start, count in kernel.runs(kernel.size(length), -(-streams // copies)):
                tiles = [[self._tile() for _ in range(copies)] for _ in self.firsts]
                with kernel.loop(start, start + count, estimate(length)) as step:
                    place = kernel.index(step, length)
                    for member, stream in itertools.product(range(together), range(streams)):
                        tile, first = tiles[member][stream % copies], self.firsts[member]
                        self._accumulate(tile, first, outer, stream * length + place)
                for member, own in enumerate(tiles):
                    self._add_to_sums(member, *own)
            for member, first in enumerate(self.firsts) if steps != streams * length else ():
                rest = self._tile()
                with kernel.each(steps - streams * length) as place:
                    self._accumulate(rest, first, outer, streams * length + place)
                self._add_to_sums(member, rest)


def _most_tiles(kernel: Kernel, anchor: Node) -> int:
    vectors = estimate(anchor.args[1].shape[3]) // kernel.lanes
    return most_rows(anchor, vectors, kernel.machine) // estimate(anchor.args[0].shape[1])


def _panels_together(kernel: Kernel, anchor: Node) -> int:
    """The most that divide the panels into tasks which the cores share nearly evenly."""
    count, cores = anchor.args[1].shape[1], kernel.machine.cores
    if not isinstance(count, int):
        return 1

    def is_even(together: int) -> bool:
        turns = -(-count // (together * cores))
        return turns * together * cores <= 1.05 * -(-count // cores) * cores

    most = min(_most_streams(kernel, anchor), _most_tiles(kernel, anchor), count)
    return next(filter(is_even, range(most, 0, -1)))


def schedule(kernel: Kernel, anchor: Node, work: Size) -> None:
    batches, (_, count, _, width) = anchor.args[0].shape[0], anchor.args[1].shape
    together = _panels_together(kernel, anchor)
    tasks, rows = (count + together - 1) // together, estimate(anchor.args[0].shape[1])
    with kernel.parallel(batches * tasks, work) as task:
        batch, first = unflatten(task, (batches, tasks))
        # Past the last panel, a task reads that one again and stores nothing.
        numbers = [minimum(first + member * tasks, count - 1) for member in range(together)]
        job = _Task(kernel, anchor, batch, numbers)
        for number in numbers:
            job.prefetch_epilogue(number)
        job.multiply()
        with kernel.each(together) as member, kernel.each(rows) as row:
            panel = kernel.size(first + member * tasks)
            with kernel.when(panel < kernel.size(count), 0.99):
                at = (batch, row, kernel.index(panel, count) * width)
                start = kernel.size((member * rows + row) * width)
                finish(kernel, anchor, job.sums, start, at, estimate(width))
