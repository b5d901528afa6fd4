"""Matmul, batched matmul, matrix-vector and convolution, on the operands that `packing` makes.

    for batch, block of rows, group of panels:    shared by the threads; a block fits level 2
      for K block along the summed axis:          fits level 1, or a quarter of level 2
        for tile of rows in the block:            its sums fit the registers
          for panel in the group:
            for k in the K block:
              sums[rows, width] += a[rows, k] * panel[k, width]    and prefetch the next K block
          after the last K block: the epilogue, and store

The next K block is prefetched because weights come from memory, and each is used only briefly.
Shallow panels are grouped, so that the epilogue writes long runs.

A single tile of rows has a schedule of its own, in `few_rows`. In a mixture of experts, a block
is some of the rows that name one matrix, wherever they lie.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

from tvmcast.passes.codegen.builder.code import Buffer, Value, Variable
from tvmcast.passes.codegen.builder.loops import divides
from tvmcast.passes.codegen.cpu import int8_dots
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.machine import CACHE_LINE, EXPERT_BLOCK, Machine, even_rows
from tvmcast.passes.codegen.cpu.rules import few_rows
from tvmcast.passes.codegen.cpu.rules.gemm_parts import (
    Reader,
    Rows,
    finish,
    is_in_groups,
    left,
    most_rows,
    prefetch_weights,
    weights,
)
from tvmcast.passes.codegen.cpu.tile import Tile
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.table import schedules
from tvmcast.passes.transforms.codes import GROUP, QUAD
from tvmcast.passes.transforms.experts import operands_of, routes_of
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.symbolic import (
    Size,
    Symbol,
    ceildiv,
    estimate,
    flatten,
    maximum,
    minimum,
    product,
    terms,
    unflatten,
)

# A K block and a block's sums live on the stack, which is small on some threads.
_LARGEST_K_BLOCK = 256 << 10
# The second-level cache holds a block of rows, the K block in use, and the next one.
_BLOCKS_IN_LEVEL2, _K_BLOCKS_IN_LEVEL2 = 2, 4
# The rest of the first-level cache is for a tile's rows of the left operand.
_K_BLOCK_SHARE_OF_LEVEL1 = 2 / 3
# A smaller block would not repay reading the weights, and a larger one's sums leave the cache.
_FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS, _FEWEST_BLOCK_TILES = 64, 288, 4
_MOST_GROUPED_COLUMNS = 256
# Each further K block adds every sum to memory once more.
_MOST_K_BLOCKS = 4
# Of the tasks: how many turns the cores may miss in the last round.
_IDLE_SHARE = 0.1
# LLVM would unroll such a tile whole, load all its weights first, and spill them.
_SHALLOW = 64
# Of the rows: how many may be computed twice, to spare the code for a second height of tile.
_REPEATED_SHARE = 1 / 90
# For each core. Tasks are coarse where each further block of rows would read the weights again.
_FINE_TASKS, _COARSE_TASKS = 16, 4
_QUADS = GROUP // QUAD
_Steps = Iterator[tuple[Size, Size, list[Value]]]
"""Loops over a K block, and yields each outer and inner position with its weights."""


class _Blocking(NamedTuple):
    tile_rows: int
    block_tiles: int
    """The most register tiles in a block of rows."""
    k_block: tuple[int, int]
    """How far a K block reaches along the outer and the inner summed axis."""
    group: int
    """The panels in a task. If there are several, a K block holds the whole of each."""


class _KBlock(NamedTuple):
    number: Size
    starts: tuple[Size, ...]
    counts: tuple[Size, ...]
    base: Value
    """Its position among the panels' elements."""


def _even_step(extent: Size, most: int) -> int:
    """The largest step up to `most` that divides `extent`, unless that is much smaller."""
    if not isinstance(extent, int):
        return most
    dividing = (step for step in range(most, most // 2, -1) if extent % step == 0)
    return extent if extent <= most else next(dividing, even_rows(extent, most))


def _k_block_depth(rows: int, depth: int, step_bytes: int, machine: Machine) -> int:
    deepest = min(machine.level2_bytes // _K_BLOCKS_IN_LEVEL2, _LARGEST_K_BLOCK) // step_bytes
    if machine.vector_bytes < CACHE_LINE:
        return deepest
    # The widest tiles outrun the second-level cache. Many rows, though, are best read in long runs.
    shallow = int(machine.level1_bytes * _K_BLOCK_SHARE_OF_LEVEL1) // step_bytes
    if rows <= _MOST_BLOCK_ROWS:
        return shallow
    return min(max(shallow, depth // _MOST_K_BLOCKS), deepest)


def _block_count(fewest: int, most: int, tasks_of_each: int, cores: int) -> int:
    """The fewest blocks of rows whose tasks keep every core busy to the end."""
    for blocks in range(fewest, most):
        tasks = blocks * tasks_of_each
        if tasks >= _COARSE_TASKS * cores and -tasks % cores <= tasks * _IDLE_SHARE:
            return blocks
    return max(fewest, most)


def _choose_blocking(anchor: Node, rows: Size, lanes: int, machine: Machine) -> _Blocking:
    a, panels = anchor.args[:2]
    batches, (outer, inner) = panels.shape[0], a.shape[2:4]
    count, width, item = panels.shape[1], estimate(panels.shape[3]), ITEMSIZE[anchor.dtype]
    tile_rows = even_rows(rows, most_rows(anchor, width // lanes, machine))
    depth = max(estimate(outer * inner), 1)
    fine_tasks = _FINE_TASKS * machine.cores
    k_block_depth = _k_block_depth(estimate(rows), depth, width * item, machine)
    unit = _QUADS if is_in_groups(anchor) else 1
    k_block_inner = _even_step(inner // unit, k_block_depth // unit) * unit
    k_block_outer = (
        _even_step(outer, k_block_depth // k_block_inner) if k_block_inner == inner else 1
    )
    block_rows = machine.level2_bytes // _BLOCKS_IN_LEVEL2 // (depth * item)
    block_rows = min(max(block_rows, _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS)
    if isinstance(rows, int) and estimate(count) * depth <= k_block_depth:
        # Weights that all stay in the cache can be read by any number of blocks at no cost.
        needed = -(-fine_tasks // max(estimate(batches), 1))
        block_rows = min(block_rows, max(rows // needed, tile_rows))
    elif isinstance(rows, int):
        limits = -(-rows // block_rows), rows // (_FEWEST_BLOCK_TILES * tile_rows)
        block_rows = -(-rows // _block_count(*limits, estimate(batches * count), machine.cores))
    group = 1
    if isinstance(count, int) and (k_block_outer, k_block_inner) == (outer, inner):
        tasks = estimate(batches * ceildiv(rows, block_rows)) * count
        most = min(k_block_depth // depth, _MOST_GROUPED_COLUMNS // width, tasks // fine_tasks)
        group = next((size for size in range(most, 0, -1) if count % size == 0), 1)
    return _Blocking(tile_rows, -(-block_rows // tile_rows), (k_block_outer, k_block_inner), group)


class _Task:
    """One group of panels, from `panel` on, against one block of rows."""

    def __init__(
        self, kernel: Kernel, anchor: Node, blocking: _Blocking, rows: Rows, panel: Size
    ) -> None:
        self.kernel, self.anchor, self.blocking = kernel, anchor, blocking
        (self.matrix, self.rows, self.place), self.panel = rows, panel
        self.a, self.panels = anchor.args[:2]
        self.depths = self.a.shape[2:4]
        self.width = estimate(self.panels.shape[3])
        self.span = self.width * blocking.group
        self.tiles = ceildiv(self.rows, blocking.tile_rows)
        # A short tile may as well repeat a row of its neighbour, if few are short.
        spare = estimate(self.tiles) * blocking.tile_rows - estimate(self.rows)
        self._overlaps = isinstance(self.rows, int) and 0 < spare <= self.rows * _REPEATED_SHARE
        # An empty sum takes a K block too, which gives its zeros.
        self.k_blocks = tuple(maximum(n, 1) for n in map(ceildiv, self.depths, blocking.k_block))
        # With one K block a tile is finished at once, so the tiles can share their room.
        tile_size = blocking.tile_rows * self.span
        self.sums_step = 0 if product(self.k_blocks) == 1 else tile_size
        self.sums = kernel.scratch(anchor.dtype, self.sums_step * blocking.block_tiles or tile_size)

    def _heights(self) -> list[int]:
        """Every number of rows that a tile computes. Each has code of its own."""
        full = self.blocking.tile_rows
        if self._overlaps:
            return [full]
        if isinstance(self.rows, int):
            return sorted({self.rows // estimate(self.tiles), full})
        step = math.gcd(*(scale for _, scale in terms(self.rows)))
        counts = range(step, step * (full * full + 1), step)
        return list(range(min(rows // -(-rows // full) for rows in counts), full + 1))

    def _rows_of(self, tile: Value) -> tuple[Value, Value]:
        """A tile's first row and its height. A short last tile would wait on its own sums."""
        size, full = self.kernel.size, self.blocking.tile_rows
        if divides(full, self.rows):
            return tile * full, size(full)
        low = self.rows // self.tiles
        taller = size(self.rows - low * self.tiles)
        return tile * size(low) + tile.at_most(taller), (tile < taller).convert("int64") + size(low)

    def _k_block(self, number: Size) -> _KBlock:
        steps = self.blocking.k_block
        starts = tuple(at * step for at, step in zip(unflatten(number, self.k_blocks), steps))
        counts = tuple(
            step if isinstance(extent, int) and extent % step == 0 else minimum(step, extent - at)
            for step, extent, at in zip(steps, self.depths, starts)
        )
        panels, depth = self.panels.shape[1], product(self.depths)
        row = (self.matrix * panels + self.panel) * depth + starts[0] * self.depths[1] + starts[1]
        return _KBlock(
            number, starts, counts, self.kernel.opaque(self.kernel.size(row * self.width))
        )

    def _steps(self, read: Reader, k_block: _KBlock, member: Size) -> _Steps:
        kernel, columns = self.kernel, range(0, self.width, self.kernel.lanes)
        each = kernel.rolled if estimate(product(k_block.counts)) <= _SHALLOW else kernel.each
        with kernel.each(k_block.counts[0]) as outer, each(k_block.counts[1]) as inner:
            step = kernel.size(flatten((member, outer, inner), (0, *k_block.counts)))
            yield outer, inner, [read(step * self.width + at) for at in columns]

    def _steps_in_groups(
        self, wide: Buffer, pitch: Value, k_block: _KBlock, member: Size
    ) -> _Steps:
        """As `_steps`, from nibbles. Each group is first widened into `wide`, `pitch` further on.

        To widen and multiply in one loop would take more registers than there are.
        """
        kernel, count, grid = self.kernel, k_block.counts[1], operands_of(self.anchor)[2]
        size, columns = _QUADS * self.width, range(0, self.width, kernel.lanes)
        with kernel.rolled(count // _QUADS) as group:
            number = kernel.size(member * (count // _QUADS) + group)
            start, stored = number * pitch, (k_block.base >> size.bit_length() - 1) + number
            for column in columns:
                rows = int8_dots.in_group(kernel, self.panels, grid, stored, column)
                for at, vector in enumerate(rows):
                    wide.store(start + (at * self.width + column), vector)
            with kernel.rolled(_QUADS) as row:
                first = start + kernel.size(row * self.width)
                yield (
                    0,
                    group * _QUADS + row,
                    [wide.load(first + at, kernel.lanes) for at in columns],
                )

    def _widening(
        self, k_block: _KBlock, wide: Buffer, tile: Value, tiles: Value
    ) -> tuple[Value, Callable[..., _Steps]]:
        """Whether this tile widens the K block, as the first does for the others, and its steps."""
        if is_in_groups(self.anchor):
            # With no tile to follow, groups overwrite each other, and so stay in the first cache.
            pitch = tiles.equals(1).select(0, self.kernel.size(_QUADS * self.width))
            return tile.equals(0), functools.partial(self._steps_in_groups, wide, pitch)

        def read(offset: Value) -> Value:
            vector = weights(self.kernel, self.anchor, k_block.base)(offset)
            wide.store(offset, vector)
            return vector

        return tile.equals(0), functools.partial(self._steps, read)

    def emit(self, first: Value, stop: Value) -> None:
        kernel, heights = self.kernel, self._heights()
        wide = None
        is_narrow = ITEMSIZE[self.panels.dtype] < ITEMSIZE[self.anchor.dtype]
        if is_narrow or operands_of(self.anchor)[2:]:
            size = estimate(product(self.blocking.k_block)) * self.span
            wide = kernel.scratch(self.anchor.dtype, size)
        with kernel.each(product(self.k_blocks)) as number:
            k_block = self._k_block(number)
            is_last = kernel.size(product(self.k_blocks) - 1 - number).equals(0)
            with kernel.loop(first, stop, self.blocking.block_tiles) as tile:
                place, (row, height) = (tile - first, stop - first), self._rows_of(tile)
                top = row.at_most(kernel.size(self.rows - heights[0])) if self._overlaps else row
                for rows in heights:
                    multiply = functools.partial(self._multiply, k_block, top, rows, place)
                    with kernel.when(height.equals(rows)) if heights[1:] else nullcontext():
                        if wide is None:
                            stored = weights(kernel, self.anchor, k_block.base)
                            multiply(functools.partial(self._steps, stored))
                            continue
                        widens, widening = self._widening(k_block, wide, *place)
                        with kernel.when(widens):
                            multiply(widening)
                        with kernel.when(~widens):
                            multiply(functools.partial(self._steps, wide.vectors(kernel.lanes)))
                with kernel.when(is_last), kernel.loop(0, height) as step:
                    at = (*self.place(kernel.index(row + step, self.rows)), self.panel * self.width)
                    start = place[0] * self.sums_step + (row - top + step) * self.span
                    finish(kernel, self.anchor, self.sums, start, at, self.span)

    def _prefetcher(self, k_block: _KBlock, number: Value, count: Value) -> Callable[[], None]:
        """Emits, when called, the prefetches of the next K block for tile `number` of `count`."""
        line = CACHE_LINE // ITEMSIZE[self.panels.dtype]
        # Few tiles must each fetch more, and an unknown number may be few.
        lines = -(-self.width // (line * (self.tiles if isinstance(self.tiles, int) else 2)))
        pace = (count + (self.width - 1)) / count
        length = self.kernel.size(product(k_block.counts) * self.span)
        position = Variable(k_block.base + length + number * length / count)

        def fetch() -> None:
            for at in range(lines):
                prefetch_weights(self.kernel, self.anchor, position.get() + at * line)
            position.set(position.get() + pace)

        return fetch

    def _prefetch_epilogue(self, first: Size, rows: int, panel: Size) -> None:
        """Prefetches a tile's part of the result and of any residual, ahead of the epilogue."""
        kernel, order = self.kernel, -1 if self.anchor.attrs["interleaved"] else 1
        if not kernel.exceeds_cache(self.anchor):
            return
        nbytes = kernel.size(self.anchor.numel * ITEMSIZE[self.anchor.dtype])
        with kernel.when(nbytes >= kernel.machine.level2_bytes), kernel.rolled(rows) as row:
            leading = self.place(first + row)[::order]
            for tensor in kernel.beside(self.anchor):
                shaped = ops.reshape(tensor, self.anchor.shape)
                for column in range(0, self.width, CACHE_LINE // ITEMSIZE[tensor.dtype]):
                    kernel.prefetch(shaped, (*leading, panel * self.width + column))

    def _multiply(
        self,
        k_block: _KBlock,
        row: Value,
        rows: int,
        place: tuple[Value, Value],
        steps: Callable[..., _Steps],
    ) -> None:
        kernel, lanes = self.kernel, self.kernel.lanes
        first = kernel.index(row, self.rows - rows + 1)
        sources = [self.place(first + at) for at in range(rows)]
        fetch = self._prefetcher(k_block, *place)
        with kernel.each(self.blocking.group) as member:
            start = place[0] * self.sums_step + kernel.size(member * self.width)
            tile = Tile(kernel, rows, self.width // lanes)
            self._prefetch_epilogue(first, rows, self.panel + member)
            for outer, inner, vectors in steps(k_block, member):
                fetch()
                at = (k_block.starts[0] + outer, k_block.starts[1] + inner)
                tile.accumulate(lambda r, at=at: left(kernel, self.a, (*sources[r], *at)), vectors)  # type: ignore[misc]
            # Each K block is summed apart. One running sum over a deep product would drift.
            if k_block.number != 0:
                with kernel.when(kernel.size(k_block.number) > 0):
                    tile.add_spilled(self.sums, start)
            tile.spill(self.sums, start, self.span)


def _by_expert(kernel: Kernel, anchor: Node, work: Size) -> None:
    (order, spans), (experts, count, *_) = routes_of(anchor), anchor.args[1].shape
    blocking = _choose_blocking(anchor, Symbol("rows").expr, kernel.lanes, kernel.machine)
    blocking = blocking._replace(block_tiles=-(-EXPERT_BLOCK // blocking.tile_rows))
    tasks = (spans.shape[0], count // blocking.group)
    with kernel.parallel(product(tasks), work) as task:
        span, group = unflatten(task, tasks)
        expert, first, stop = (kernel.value(spans, (span, at)) for at in range(3))
        with kernel.when(first < stop):
            start = kernel.index(first, order.numel)

            def place(row: Size) -> tuple[Size, Size]:
                return 0, kernel.index(kernel.value(order, (start + row,)), order.numel)

            length = kernel.define(Symbol(kernel.name("rows")), stop - first)
            rows = Rows(kernel.index(expert, experts), length, place)
            job = _Task(kernel, anchor, blocking, rows, group * blocking.group)
            job.emit(kernel.size(0), kernel.size(job.tiles))


@schedules("gemm integer_gemm", "cpu")
def schedule(kernel: Kernel) -> None:
    anchor = kernel.find("gemm", "integer_gemm")
    assert anchor is not None
    a, panels = anchor.args[:2]
    (batches, rows, *_), (_, count, _, width) = a.shape, panels.shape
    depth = product(a.shape[2:4])
    work = batches * rows * depth * count * (width // kernel.lanes)
    if len(routes_of(anchor)) == 2:
        _by_expert(kernel, anchor, work)
        return
    blocking = _choose_blocking(anchor, rows, kernel.lanes, kernel.machine)
    tiles = ceildiv(rows, blocking.tile_rows)
    if tiles == 1:
        few_rows.schedule(kernel, anchor, work)
        return
    blocks = ceildiv(tiles, blocking.block_tiles)
    if not isinstance(rows, int):
        # What `_block_count` does for a known size: enough tasks to keep every core busy.
        wanted = ceildiv(_COARSE_TASKS * kernel.machine.cores, batches * (count // blocking.group))
        blocks = maximum(blocks, minimum(wanted, tiles // _FEWEST_BLOCK_TILES))
    tasks = (batches, blocks, count // blocking.group)
    with kernel.parallel(product(tasks), work) as task:
        batch, block, group = unflatten(task, tasks)
        first, stop = (kernel.size((block + end) * tiles // blocks) for end in (0, 1))
        every_row = Rows(batch, rows, lambda row: (batch, row))
        _Task(kernel, anchor, blocking, every_row, group * blocking.group).emit(first, stop)
