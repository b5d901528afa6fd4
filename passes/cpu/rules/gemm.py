"""Matmul, batched matmul, matrix-vector and convolution, on the operands that `packing` makes.

A task is one panel of the right operand against one block of rows. It walks the panel in slabs that
fit the cache, and passes every register tile of the block over each slab. Meanwhile it prefetches
the next slab, because weights come from memory and each slab is used only briefly.
"""

from collections.abc import Callable
from typing import NamedTuple

from tvmcast.passes.cpu.kernel import Kernel
from tvmcast.passes.cpu.machine import Machine, even_rows
from tvmcast.passes.cpu.tile import Tile
from tvmcast.passes.graph import Node
from tvmcast.passes.tir import elementwise
from tvmcast.passes.tir.code import Buffer, Value
from tvmcast.runtime.dtypes import HALVES, ITEMSIZE
from tvmcast.runtime.symbolic import Size, ceildiv, estimate, minimum, product, unflatten

_CACHE_LINE = 64
# A slab and a block's sums live on the stack, which is small on some threads.
_LARGEST_SLAB = 256 << 10
_FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 64, 288
_STREAM_LEAD_BYTES = 4096

Reader = Callable[[Value], Value]
"""The vector at an offset in the current slab, in the type of the sums."""


class _Blocking(NamedTuple):
    tile_rows: int
    block_tiles: int
    """The most register tiles in a block of rows."""
    slab: tuple[int, int]
    """How far a slab reaches along the outer and the inner summed axis."""


class _Slab(NamedTuple):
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


def _choose_blocking(a: Node, width: int, lanes: int, machine: Machine) -> _Blocking:
    _, rows, outer, inner = a.shape
    item = ITEMSIZE[a.dtype]
    tile_rows = even_rows(rows, machine.tile_rows(width // lanes))
    slab_depth = min(machine.level2_bytes // 4, _LARGEST_SLAB) // (width * item)
    slab_inner = _even_step(inner, slab_depth)
    slab_outer = _even_step(outer, slab_depth // slab_inner) if slab_inner == inner else 1
    block_rows = machine.level2_bytes // 2 // (estimate(outer * inner) * item)
    block_rows = min(max(block_rows, _FEWEST_BLOCK_ROWS), _MOST_BLOCK_ROWS)
    return _Blocking(tile_rows, -(-block_rows // tile_rows), (slab_outer, slab_inner))


class _Task:
    """One panel against one block of rows."""

    def __init__(
        self, kernel: Kernel, anchor: Node, blocking: _Blocking, batch: Size, panel: Size
    ) -> None:
        self.kernel, self.anchor, self.blocking = kernel, anchor, blocking
        self.batch, self.panel = batch, panel
        self.a, self.panels = anchor.args
        self.rows, self.depths = self.a.shape[1], self.a.shape[2:]
        self.width = estimate(self.panels.shape[3])
        self.tiles = ceildiv(self.rows, blocking.tile_rows)
        self.slabs = tuple(map(ceildiv, self.depths, blocking.slab))
        # With one slab a tile is finished at once, so the tiles can share their room.
        tile_size = blocking.tile_rows * self.width
        self.sums_step = 0 if product(self.slabs) == 1 else tile_size
        self.sums = kernel.scratch(anchor.dtype, self.sums_step * blocking.block_tiles or tile_size)

    def _heights(self) -> list[int]:
        """Every number of rows that a tile can have."""
        full = self.blocking.tile_rows
        if isinstance(self.rows, int):
            return sorted({self.rows // estimate(self.tiles), full})
        return list(range(1, full + 1))

    def _rows_of(self, tile: Value) -> tuple[Value, Value]:
        """A tile's first row and its height. A short last tile would wait on its own sums."""
        full = self.blocking.tile_rows
        if isinstance(self.rows, int) and self.rows % full:
            first, stop = ((tile + end) * self.rows / estimate(self.tiles) for end in (0, 1))
            return first, stop - first
        return tile * full, (self.kernel.size(self.rows) - tile * full).at_most(full)

    def _slab(self, number: Size) -> _Slab:
        steps = self.blocking.slab
        starts = tuple(at * step for at, step in zip(unflatten(number, self.slabs), steps))
        counts = tuple(
            step if isinstance(extent, int) and extent % step == 0 else minimum(step, extent - at)
            for step, extent, at in zip(steps, self.depths, starts)
        )
        _, panels, depth, _ = self.panels.shape
        row = (self.batch * panels + self.panel) * depth + starts[0] * self.depths[1] + starts[1]
        return _Slab(number, starts, counts, self.kernel.size(row * self.width))

    def _stored(self, slab: _Slab) -> Reader:
        memory, lanes = self.kernel.buffers[self.panels], self.kernel.lanes
        dtype = self.panels.dtype
        return lambda offset: elementwise.from_storage(
            memory.load(slab.base + offset, lanes), dtype
        )

    def _widening(self, slab: _Slab, widened: Buffer) -> Reader:
        def read(offset: Value) -> Value:
            vector = self._stored(slab)(offset)
            widened.store(offset, vector)
            return vector

        return read

    def emit(self, first: Value, stop: Value) -> None:
        kernel = self.kernel
        widened = None
        if self.panels.dtype in HALVES and self.tiles != 1:
            # The first tile widens the slab for the others.
            size = estimate(product(self.blocking.slab)) * self.width
            widened = kernel.scratch(self.anchor.dtype, size)
        with kernel.each(product(self.slabs)) as number:
            slab = self._slab(number)
            with kernel.loop(first, stop, self.blocking.block_tiles) as tile:
                place, (row, height) = (tile - first, stop - first), self._rows_of(tile)
                for rows in self._heights():
                    with kernel.when(height.equals(rows)):
                        if widened is None:
                            self._multiply(slab, row, rows, place, self._stored(slab))
                            continue
                        with kernel.when(place[0].equals(0)):
                            self._multiply(slab, row, rows, place, self._widening(slab, widened))
                        with kernel.when(place[0] > 0):
                            self._multiply(slab, row, rows, place, widened.vectors(kernel.lanes))
                with kernel.when(kernel.size(product(self.slabs) - 1 - number).equals(0)):
                    self._finish(row, height, place[0] * self.sums_step)

    def _prefetcher(self, slab: _Slab, number: Value, count: Value) -> Callable[[Value], None]:
        """What tile `number` of `count` fetches at each step."""
        memory, item = self.kernel.buffers[self.panels], ITEMSIZE[self.panels.dtype]
        line = _CACHE_LINE // item
        lines = -(-self.width // (line * estimate(self.tiles)))
        pace = (count + (self.width - 1)) / count
        if self.tiles == 1:
            start = slab.base + _STREAM_LEAD_BYTES // item
        else:
            length = self.kernel.size(product(slab.counts) * self.width)
            start = slab.base + length + number * length / count

        def fetch(step: Value) -> None:
            for at in range(lines):
                memory.prefetch(start + step * pace + at * line)

        return fetch

    def _multiply(
        self, slab: _Slab, row: Value, rows: int, place: tuple[Value, Value], read: Reader
    ) -> None:
        kernel, lanes = self.kernel, self.kernel.lanes
        zero, start = kernel.constant(0, self.anchor.dtype), place[0] * self.sums_step
        tile = Tile(kernel, rows, self.width // lanes, lambda *_: zero)
        if slab.number != 0:
            with kernel.when(kernel.size(slab.number) > 0):
                tile.restore(self.sums, start)
        first = kernel.index(row, self.rows - rows + 1)
        fetch = self._prefetcher(slab, *place)
        with kernel.each(slab.counts[0]) as outer, kernel.each(slab.counts[1]) as inner:
            step = kernel.size(outer * slab.counts[1] + inner)
            vectors = [read(step * self.width + at) for at in range(0, self.width, lanes)]
            fetch(step)
            k = slab.starts[0] + outer, slab.starts[1] + inner
            tile.accumulate(lambda r: kernel.value(self.a, (self.batch, first + r, *k)), vectors)
        tile.spill(self.sums, start)

    def _finish(self, first: Value, height: Value, start: Value) -> None:
        kernel, left = self.kernel, self.panel * self.width
        with kernel.loop(0, height) as step:
            row = kernel.index(first + step, self.rows)
            leading = (row, self.batch) if self.anchor.attrs["interleaved"] else (self.batch, row)
            origin = start + step * self.width - kernel.size(left)
            for column in kernel.vectors(self.anchor.shape[2], left, self.width):
                value = self.sums.load(origin + kernel.size(column), kernel.lanes)
                kernel.finish(self.anchor, (*leading, column), value)


def schedule(kernel: Kernel) -> None:
    anchor = kernel.find("gemm")
    assert anchor is not None
    a, panels = anchor.args
    (batches, rows, _, _), (_, count, depth, width) = a.shape, panels.shape
    blocking = _choose_blocking(a, estimate(width), kernel.lanes, kernel.machine)
    tiles = ceildiv(rows, blocking.tile_rows)
    blocks = ceildiv(tiles, blocking.block_tiles)
    tasks = (batches, blocks, count)
    work = batches * rows * depth * count * (width // kernel.lanes)
    with kernel.shared(product(tasks), work) as task:
        batch, block, panel = unflatten(task, tasks)
        first, stop = (kernel.size((block + end) * tiles // blocks) for end in (0, 1))
        _Task(kernel, anchor, blocking, batch, panel).emit(first, stop)
