"""Winograd's transforms: a tile at a time, with vectors across channels.

A tile of the result is `side` pixels square, and reads a square of `reach = side + 2`.

    to_tiles:    for image, tile:               shared by the threads
                   for vector of channels:      tiles[reach, reach] = B * x[reach, reach] * B'
    gemm:        for each of the reach * reach: products = tiles * weights, summed over channels
    from_tiles:  for image, tile:               shared by the threads
                   for vector of channels:      pixels[side, side] = A * products * A'
                   if the tile is spoilt:       pixels = the plain convolution
                   the epilogue, and store
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

from tvmcast.passes.codegen.builder import elementwise
from tvmcast.passes.codegen.builder.code import Buffer, Value, Variable
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.rules.reduction import across_lanes
from tvmcast.passes.codegen.cpu.winograd import Matrix, transforms
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.table import schedules
from tvmcast.runtime.core.symbolic import Shape, Size, ceildiv, product, unflatten

# A tile's rounding error is about 1e-6 of its mean magnitude. Its faintest pixel may be this many
# times smaller.
_LARGEST_CONTRAST = 16


def _combination(gains: Sequence[float], values: Sequence[Value]) -> Value:
    terms = sorted(((g, v) for g, v in zip(gains, values) if g), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for gain, value in terms[1:]:
        total = total + value if gain == 1 else value.code.fma(value, gain, total)
    return total


def _transformed(matrix: Matrix, square: list[list[Value]]) -> list[list[Value]]:
    columns = [[_combination(gains, column) for gains in matrix] for column in zip(*square)]
    return [[_combination(gains, row) for gains in matrix] for row in zip(*columns)]


@contextlib.contextmanager
def _each_tile(kernel: Kernel, grid: Shape, channels: Size, reach: int) -> Iterator[Shape]:
    work = product(grid) * ceildiv(channels, kernel.lanes) * reach**3
    with kernel.parallel(product(grid), work) as task:
        yield unflatten(task, grid)


def _clamped(kernel: Kernel, position: Size, extent: Size) -> tuple[Size, list[Value]]:
    """The nearest index that exists, and the tests of whether it is `position`."""
    tests = [kernel.is_below(-1, position), kernel.is_below(position, extent)]
    nearest = kernel.size(position).at_least(0).at_most(kernel.size(extent - 1))
    needed = [test for test in tests if test is not None]
    return kernel.index(nearest, extent) if needed else position, needed


def _where(tests: list[Value], value: Value) -> Value:
    return functools.reduce(Value.__and__, tests).select(value, 0) if tests else value


@schedules("to_tiles", "cpu")
def to_tiles(kernel: Kernel) -> None:
    (x,), (reach, *grid, _, channels) = kernel.root.args, kernel.root.shape
    assert isinstance(reach, int)
    with _each_tile(kernel, tuple(grid), channels, reach) as (image, *place):
        rows, columns = (
            [_clamped(kernel, at * (reach - 2) + n - padding, extent) for n in range(reach)]
            for at, padding, extent in zip(place, kernel.root.attrs["padding"], x.shape[1:3])
        )
        for channel in kernel.vectors(channels):
            square = [
                [
                    _where(high + wide, kernel.value(x, (image, y, z, channel)))
                    for z, wide in columns
                ]
                for y, high in rows
            ]
            for down, values in enumerate(_transformed(transforms(reach - 2).inputs, square)):
                for across, value in enumerate(values):
                    kernel.store((down, image, *place, across, channel), value)


def _convolve_directly(kernel: Kernel, anchor: Node, at: Shape, side: int, pixels: Buffer) -> None:
    """One vector of channels of a tile, as plain sums of products."""
    (_, x, weight), (image, row, column, channel) = anchor.args, at
    (above, before), zero = anchor.attrs["padding"], kernel.constant(0, anchor.dtype)
    with kernel.each(side) as down:
        totals = [Variable(zero.spread(kernel.lanes)) for _ in range(side)]
        with kernel.each(3) as high, kernel.each(3) as wide:
            y, y_tests = _clamped(kernel, row * side + down + high - above, x.shape[1])
            left = column * side + wide - before
            places = [_clamped(kernel, left + across, x.shape[2]) for across in range(side)]
            with kernel.each(x.shape[3]) as depth:
                taps = kernel.value(weight, (high, wide, depth, channel))
                for total, (z, z_tests) in zip(totals, places):
                    value = _where(y_tests + z_tests, kernel.value(x, (image, y, z, depth)))
                    total.set(kernel.fma(value, taps, total.get()))
        for across, total in enumerate(totals):
            pixels.store(kernel.size((down * side + across) * kernel.lanes), total.get())


def _is_spoilt(kernel: Kernel, magnitudes: Iterator[Value], dtype: str, side: int) -> Value:
    """Whether a tile must be computed again directly, judged by its pixels' magnitudes.

    The transforms subtract, which turns an infinity into NaN. Those of a large tile also mix each
    input into pixels that do not see it, which get its NaN, or its rounding error if it is huge.
    """
    least, total = (Variable(kernel.constant(start, dtype)) for start in (math.inf, 0))
    for magnitude in magnitudes:
        least.set(least.get().at_most(magnitude))
        total.set(total.get() + magnitude)
    is_even = total.get() <= least.get() * (_LARGEST_CONTRAST * side * side)
    is_finite = total.get() < math.inf
    return ~(is_finite & is_even if side > 2 else is_finite)


@schedules("from_tiles", "cpu")
def from_tiles(kernel: Kernel) -> None:
    anchor = kernel.find("from_tiles")
    assert anchor is not None
    products, (_, height, width, channels) = anchor.args[0], anchor.shape
    reach, grid, lanes = products.shape[0], products.shape[2:5], kernel.lanes
    assert isinstance(reach, int)
    side, zero = reach - 2, kernel.constant(0, anchor.dtype).spread(lanes)
    with _each_tile(kernel, grid, channels, reach) as (image, row, column):
        pixels, magnitudes = (kernel.scratch(anchor.dtype, side * side * lanes) for _ in range(2))
        top, left = kernel.size(row * side), kernel.size(column * side)
        bottom, right = (
            (start + side).at_most(kernel.size(extent))
            for start, extent in ((top, height), (left, width))
        )

        def each_pixel() -> Iterator[tuple[Size, Size, Value]]:
            with kernel.loop(top, bottom) as y, kernel.loop(left, right) as z:
                place = ((y - top) * side + z - left) * lanes
                yield kernel.index(y, height), kernel.index(z, width), place

        def finish(channel: Size) -> None:
            for y, z, place in each_pixel():
                kernel.finish(anchor, (image, y, z, channel), pixels.load(place, lanes))

        for at in range(side * side):
            magnitudes.store(at * lanes, zero)
        for channel in kernel.vectors(channels):
            square = [
                [kernel.value(products, (y, z, image, row, column, channel)) for z in range(reach)]
                for y in range(reach)
            ]
            values = _transformed(transforms(side).outputs, square)
            for at, value in enumerate(value.spread(lanes) for line in values for value in line):
                pixels.store(at * lanes, value)
                magnitude = magnitudes.load(at * lanes, lanes) + elementwise.apply("abs", value)
                magnitudes.store(at * lanes, magnitude)
            finish(channel)
        # A graph from a version 1 artifact lacks the plain operands.
        if len(anchor.args) > 1:
            sums = (across_lanes("add", magnitudes.load(at, lanes)) for *_, at in each_pixel())
            with kernel.when(_is_spoilt(kernel, sums, anchor.dtype, side), probability=1e-3):
                for channel in kernel.vectors(channels):
                    _convolve_directly(kernel, anchor, (image, row, column, channel), side, pixels)
                    finish(channel)
