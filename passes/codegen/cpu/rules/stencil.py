"""Pooling and depthwise convolution: vectors across channels, a few neighbouring pixels at a time.

Padding is never materialised. Pixels whose windows lie inside the row go in tiles with no bounds
checks, and the few at its ends go one by one.
"""

import contextlib
import itertools
from collections.abc import Iterator

from tvmcast.passes.codegen.builder import elementwise
from tvmcast.passes.codegen.builder.code import Value, Variable
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.table import schedules
from tvmcast.passes.transforms.contraction import at_most
from tvmcast.runtime.core.symbolic import Shape, Size, ceildiv, product, unflatten

_TILE = 4
_LONGEST_UNROLLED = 7


class _Stencil:
    def __init__(self, kernel: Kernel, anchor: Node) -> None:
        self.kernel, self.anchor = kernel, anchor
        self.x, *self.weights = anchor.args
        self.taps = self.weights[0].shape[:-2] if self.weights else anchor.attrs["kernel"]
        self.combine = anchor.attrs.get("combine", "add")

    def _source(self, axis: int, place: Size, tap: Size) -> Size:
        attrs = self.anchor.attrs
        return (
            place * attrs["stride"][axis] + tap * attrs["dilation"][axis] - attrs["padding"][axis]
        )

    @contextlib.contextmanager
    def _inside(self, axis: int, place: Size, tap: Size) -> Iterator[Size]:
        kernel, extent = self.kernel, self.x.shape[axis + 1]
        position = kernel.size(self._source(axis, place, tap))
        with kernel.when((position >= 0) & (position < kernel.size(extent))):
            yield kernel.index(position, extent)

    def _last_taps(self) -> Iterator[Size]:
        count = self.taps[-1]
        if isinstance(count, int) and count <= _LONGEST_UNROLLED:
            yield from range(count)
        else:
            with self.kernel.each(count) as tap:
                yield tap

    def _prefetch(self, row: Shape, first: Size, channel: Size) -> None:
        """Prefetches what the tile from `first` is the first to touch: a CPU follows fewer runs."""
        kernel, (down, across) = self.kernel, self.anchor.attrs["stride"]
        bottom = self._source(0, row[1], self.taps[0] - 1)
        left = self._source(1, first, self.taps[1] - across)
        if at_most(down * across, _TILE):
            for above, pixel in itertools.product(range(down), range(_TILE * across)):
                kernel.prefetch(self.x, (row[0], bottom - above, left + pixel, channel))
        for pixel in range(_TILE):
            result = ops.reshape(kernel.root, self.anchor.shape)
            kernel.prefetch(result, (*row, first + pixel, channel))

    def pixels(self, row: Shape, start: Value, count: int) -> None:
        """Computes `count` pixels from `start`. A single one may reach into the padding."""
        kernel, last = self.kernel, len(self.taps) - 1
        first = kernel.index(start, self.anchor.shape[-2] - count + 1)
        for channel in kernel.vectors(self.anchor.shape[-1]):
            # LLVM then moves the tests for rows of padding out of the loop.
            kernel.scopes[-1].may_be_copied = count > 1
            identity = kernel.identity(self.combine, self.anchor.dtype).spread(kernel.lanes)
            totals = [Variable(identity) for _ in range(count)]
            with contextlib.ExitStack() as loops:
                taps, source = [], [row[0]]
                for axis in range(last):
                    taps.append(loops.enter_context(kernel.each(self.taps[axis])))
                    source.append(loops.enter_context(self._inside(axis, row[axis + 1], taps[-1])))
                for tap in self._last_taps():
                    weights = [kernel.value(w, (*taps, tap, 0, channel)) for w in self.weights]
                    for pixel, total in enumerate(totals):
                        unchecked = contextlib.nullcontext(self._source(last, first + pixel, tap))
                        with self._inside(last, first, tap) if count == 1 else unchecked as column:
                            value = kernel.value(self.x, (*source, column, channel))
                            if weights:
                                total.set(kernel.fma(value, weights[0], total.get()))
                            else:
                                total.set(elementwise.apply(self.combine, total.get(), value))
            if count > 1 and last == 1 and kernel.exceeds_cache(self.x):
                self._prefetch(row, first + count, channel)
            for pixel, total in enumerate(totals):
                kernel.finish(self.anchor, (*row, first + pixel, channel), total.get())

    def emit(self) -> None:
        kernel, last = self.kernel, len(self.taps) - 1
        *rows, width, channels = self.anchor.shape
        tasks = (*rows, ceildiv(width, _TILE))
        work = product(rows) * width * product(self.taps) * ceildiv(channels, kernel.lanes)
        with kernel.parallel(product(tasks), work) as task:
            *row, tile = unflatten(task, tasks)
            start, stop = kernel.size(tile * _TILE), kernel.size(tile * _TILE + _TILE)
            lowest = kernel.size(self._source(last, tile * _TILE, 0))
            highest = kernel.size(self._source(last, tile * _TILE + _TILE - 1, self.taps[-1] - 1))
            is_interior = (lowest >= 0) & (highest < kernel.size(self.x.shape[-2]))
            is_interior = is_interior & (stop <= kernel.size(width))
            if not (isinstance(width, int) and width < _TILE):
                with kernel.when(is_interior):
                    self.pixels(tuple(row), start, _TILE)
            with (
                kernel.when(~is_interior),
                kernel.loop(start, stop.at_most(kernel.size(width))) as pixel,
            ):
                self.pixels(tuple(row), pixel, 1)


@schedules("conv pool", "cpu")
def schedule(kernel: Kernel) -> None:
    anchor = kernel.find("conv", "pool")
    assert anchor is not None
    _Stencil(kernel, anchor).emit()
