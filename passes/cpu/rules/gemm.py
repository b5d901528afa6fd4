"""Matmul, batched matmul, matrix-vector and convolution, on the operands that `packing` makes.

A task is one panel of the right operand against one block of rows. It walks the panel in slabs that
fit the cache, and passes every register tile of the block over each slab. Meanwhile it prefetches
the next slab, because weights come from memory and each slab is used only briefly.
"""

import os
from typing import NamedTuple

from tvmcast.passes.cpu import elementwise
from tvmcast.passes.cpu.code import Buffer, Value
from tvmcast.passes.cpu.kernel import Kernel
from tvmcast.passes.cpu.machine import Machine, even_rows
from tvmcast.passes.cpu.tile import Tile
from tvmcast.passes.graph import Node
from tvmcast.runtime.dtypes import HALVES, ITEMSIZE
from tvmcast.runtime.symbolic import Size, ceildiv, estimate, minimum, product, unflatten

_CACHE_LINE = 64
_TUNE = lambda name, default: int(os.environ.get(name, default))


class _Blocking(NamedTuple):
    tile_rows: int
    block_tiles: int
    """The most register tiles in a block of rows."""
    slab_outer: int
    slab_inner: int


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
    slab_depth = _TUNE("SLAB", 128) * 1024 // (width * item)
    slab_inner = _even_step(inner, slab_depth)
    slab_outer = _even_step(outer, slab_depth // slab_inner) if slab_inner == inner else 1
    block_rows = _TUNE("BLOCK", 512) * 1024 // (estimate(outer * inner) * item)
    block_rows = min(max(block_rows, _TUNE("MINROWS", 64)), _TUNE("MAXROWS", 288))
    return _Blocking(tile_rows, -(-block_rows // tile_rows), slab_outer, slab_inner)


class _Gemm:
    def __init__(self, kernel: Kernel, anchor: Node) -> None:
        self.kernel, self.anchor = kernel, anchor
        self.a, self.panels = anchor.args
        self.batches, self.rows, self.outer, self.inner = self.a.shape
        self.panel_count, self.depth, width = self.panels.shape[1:]
        assert isinstance(width, int)
        self.width, self.vectors = width, width // kernel.lanes
        self.blocking = _choose_blocking(self.a, width, kernel.lanes, kernel.machine)
        self.tiles = ceildiv(self.rows, self.blocking.tile_rows)
        self.slabs = (
            ceildiv(self.outer, self.blocking.slab_outer),
            ceildiv(self.inner, self.blocking.slab_inner),
        )

    def heights(self) -> list[int]:
        """Every number of rows that a tile can have."""
        full = self.blocking.tile_rows
        if isinstance(self.rows, int):
            return sorted({full, self.rows % full or full})
        return list(range(1, full + 1))

    def emit(self) -> None:
        kernel, blocking = self.kernel, self.blocking
        blocks = ceildiv(self.tiles, blocking.block_tiles)
        tasks = (self.batches, blocks, self.panel_count)
        work = self.batches * self.rows * self.depth * self.panel_count * self.vectors
        with kernel.shared(product(tasks), work) as task:
            batch, block, panel = unflatten(task, tasks)
            first, stop = (kernel.size((block + end) * self.tiles // blocks) for end in (0, 1))
            self.block(batch, panel, first, stop)

    def block(self, batch: Size, panel: Size, first: Value, stop: Value) -> None:
        kernel, blocking = self.kernel, self.blocking
        tile_size = blocking.tile_rows * self.width
        one_slab = product(self.slabs) == 1
        sums = kernel.scratch(
            self.anchor.dtype, tile_size * (1 if one_slab else blocking.block_tiles)
        )
        slab_size = blocking.slab_outer * blocking.slab_inner * self.width
        widens = self.panels.dtype in HALVES and self.tiles != 1
        widened = kernel.scratch(self.anchor.dtype, slab_size) if widens else None
        with kernel.each(product(self.slabs)) as slab:
            outer, inner = unflatten(slab, self.slabs)
            self.starts = outer * blocking.slab_outer, inner * blocking.slab_inner
            self.counts = tuple(
                step
                if isinstance(extent, int) and extent % step == 0
                else minimum(step, extent - start)
                for step, extent, start in zip(blocking[2:], (self.outer, self.inner), self.starts)
            )
            depth = self.starts[0] * self.inner + self.starts[1]
            self.base = kernel.size(
                ((batch * self.panel_count + panel) * self.depth + depth) * self.width
            )
            self.length = kernel.size(product(self.counts) * self.width)
            with kernel.loop(first, stop) as tile:
                self.number = tile - first
                self.share = stop - first
                start = self.number * (0 if one_slab else tile_size)
                row = tile * blocking.tile_rows
                height = (kernel.size(self.rows) - row).at_most(blocking.tile_rows)
                for rows in self.heights():
                    with kernel.when(height.equals(rows)):
                        if widened is None:
                            self.tile(batch, row, rows, slab, sums, start, None, False)
                            continue
                        with kernel.when(self.number.equals(0)):
                            self.tile(batch, row, rows, slab, sums, start, widened, True)
                        if rows == blocking.tile_rows or self.tiles != 1:
                            with kernel.when(self.number > 0):
                                self.tile(batch, row, rows, slab, sums, start, widened, False)
                with kernel.when(kernel.size(product(self.slabs) - 1 - slab).equals(0)):
                    self.epilogue(batch, panel, row, height, sums, start)

    def tile(
        self,
        batch: Size,
        row: Value,
        rows: int,
        slab: Size,
        sums: Buffer,
        start: Value,
        widened: Buffer | None,
        widening: bool,
    ) -> None:
        kernel, lanes = self.kernel, self.kernel.lanes
        panels = kernel.buffers[self.panels]
        zero = kernel.constant(0, self.anchor.dtype)
        tile = Tile(kernel, rows, self.vectors, lambda *_: zero)
        if slab != 0:
            with kernel.when(kernel.size(slab) > 0):
                for number, cell in enumerate(c for cells in tile.cells for c in cells):
                    cell.set(sums.load(start + number * lanes, lanes))
        first_row = kernel.index(row, self.rows - rows + 1)
        line = _CACHE_LINE // ITEMSIZE[self.panels.dtype]
        lines = -(-self.width // line)
        # Tile t fetches the t-th part of the next slab.
        ahead = self.base + self.length + (self.number * self.length / self.share)
        pace = (self.share + (self.width - 1)) / self.share
        with kernel.each(self.counts[0]) as outer, kernel.each(self.counts[1]) as inner:
            step = kernel.size(outer * self.counts[1] + inner)
            offset = step * self.width
            if widened is not None and not widening:
                vectors = [widened.load(offset + v * lanes, lanes) for v in range(self.vectors)]
            else:
                vectors = [
                    elementwise.from_storage(
                        panels.load(self.base + offset + v * lanes, lanes), self.panels.dtype
                    )
                    for v in range(self.vectors)
                ]
                if widened is not None:
                    for v, vector in enumerate(vectors):
                        widened.store(offset + v * lanes, vector)
            tiles = estimate(self.tiles)
            if self.tiles == 1:
                for n in range(lines if _TUNE("PF1", 1) else 0):
                    panels.prefetch(
                        self.base
                        + offset
                        + (_TUNE("DIST", 4096) // ITEMSIZE[self.panels.dtype] + n * line),
                        _TUNE("LV1", 2),
                    )
            elif _TUNE("PF", 1):
                for n in range(-(-lines // tiles)):
                    panels.prefetch(ahead + step * pace + n * line, 2)
                for n in range(lines if _TUNE("PFL1", 0) and widened is None else 0):
                    panels.prefetch(self.base + offset + (_TUNE("PFL1", 0) // 4 + n * line), 1)
            k = self.starts[0] + outer, self.starts[1] + inner
            tile.accumulate(lambda r: kernel.value(self.a, (batch, first_row + r, *k)), vectors)
        tile.spill(sums, start)

    def epilogue(
        self, batch: Size, panel: Size, first: Value, height: Value, sums: Buffer, start: Value
    ) -> None:
        kernel = self.kernel
        with kernel.loop(0, height) as step:
            row = kernel.index(first + step, self.rows)
            leading = (row, batch) if self.anchor.attrs["interleaved"] else (batch, row)
            origin = start + step * self.width - kernel.size(panel * self.width)
            for column in kernel.vectors(self.anchor.shape[2], panel * self.width, self.width):
                value = sums.load(origin + kernel.size(column), kernel.lanes)
                kernel.finish(self.anchor, (*leading, column), value)


def schedule(kernel: Kernel) -> None:
    anchor = kernel.find("gemm")
    assert anchor is not None
    _Gemm(kernel, anchor).emit()
