"""3x3 convolution by Winograd's method, on square tiles of the result.

A tile of side 2 takes 16 products in place of 36, and one of side 4 takes 36 in place of 144. The
input is transformed, multiplied in one batched `gemm`, and transformed back with the epilogue.
That last kernel also has the plain operands, for the tiles on which the method is not accurate.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.runtime.core.symbolic import ceildiv, estimate

# With fewer, the transforms take longer than the products that they save.
_FEWEST_CHANNELS = {4: 32, 2: 48}
# With fewer, the larger weights take longer to read.
_FEWEST_TILES = {4: 32, 2: 16}
# Points of nearly reciprocal sizes keep the rounding error low, and these are exact in float32.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}

Matrix = list[list[float]]


class Transforms(NamedTuple):
    """The method's three matrices, each applied along both axes of a tile."""

    inputs: Matrix
    weights: Matrix
    outputs: Matrix


@functools.cache
def transforms(side: int) -> Transforms:
    """Toom-Cook interpolation at `_POINTS` and at infinity."""
    points, inputs, weights = _POINTS[side], [], []
    for point in points:
        others = [other for other in points if other != point]
        taps = point ** np.arange(3.0) / math.prod(point - other for other in others)
        # No transformed weight is then larger than the weights, which might not fit float16.
        gain = 2.0 ** math.ceil(math.log2(abs(taps).sum()))
        inputs.append([*(polyfromroots(others) * gain).tolist(), 0.0])
        weights.append((taps / gain).tolist())
    outputs = [[*(point**n for point in points), float(n == side - 1)] for n in range(side)]
    return Transforms([*inputs, polyfromroots(points).tolist()], [*weights, [0, 0, 1]], outputs)


def tile_side(conv: Node, is_weight: bool) -> int | None:
    """The side of the largest tile that beats a plain convolution, if any does."""
    x, weight = conv.args
    plain = conv.attrs["stride"] == conv.attrs["dilation"] == (1, 1) and conv.attrs["groups"] == 1
    if not plain or weight.shape[:2] != (3, 3) or x.dtype != "float32":
        return None
    channels = list(map(estimate, weight.shape[2:]))
    # Weights that change must be transformed on every call.
    for side, enough in (_FEWEST_TILES if is_weight else {2: 2 * max(channels)}).items():
        batch, height, width, _ = conv.shape
        images = batch if isinstance(batch, int) or side == 2 else 1
        tiles = estimate(images * ceildiv(height, side) * ceildiv(width, side))
        if tiles >= enough and min(channels) >= _FEWEST_CHANNELS[side]:
            return side
    return None


def _weights(weight: Node, side: int) -> Node:
    """Transforms 3x3 weights for tiles of this side.

    The large tile would multiply the rounding error of 16 bits, so its weights stay wide.
    """
    rounds_last = side == 2 and weight.op == "cast"
    result = weight.args[0] if rounds_last else weight
    for axis in (0, 1):
        taps = [ops.narrow(result, axis, tap, 1) for tap in range(3)]
        terms = (
            [ops.mul(tap, gain) for tap, gain in zip(taps, gains) if gain]
            for gains in transforms(side).weights
        )
        result = ops.concat([functools.reduce(ops.add, row) for row in terms], axis)
    return ops.cast(result, weight.dtype) if side == 2 else result


def convolve(conv: Node, side: int, gemm: Callable[[Node, Node], Node]) -> Node:
    x, weight = conv.args
    (batch, height, width, outputs), channels, reach = conv.shape, x.shape[3], side + 2
    grid = batch, ceildiv(height, side), ceildiv(width, side)
    count = math.prod(grid)
    # In this order a tile is written as a few runs, and the product's rows stay close.
    shape = (reach, *grid, reach, channels)
    tiles = ops.make("to_tiles", [x], shape, padding=conv.attrs["padding"])
    products = gemm(
        ops.reshape(ops.move_axis(tiles, 4, 1), [reach**2, count, 1, channels]),
        ops.reshape(_weights(weight, side), [reach**2, channels, outputs]),
    )
    operands = [ops.reshape(products, [reach, reach, *grid, outputs]), x, weight]
    return ops.make("from_tiles", operands, conv.shape, padding=conv.attrs["padding"])
