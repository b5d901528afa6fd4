"""3x3 convolution by Winograd's F(2x2, 3x3): 16 products for each 2x2 tile, in place of 36.

Both transforms are elementwise ops on views, so the epilogue fuses into the second one. Larger
tiles save more, but lose too many digits for weights that are stored in 16 bits.
"""

from collections.abc import Callable

from tvmcast.passes import ops
from tvmcast.passes.graph import Node
from tvmcast.passes.ops import add, apply, mul
from tvmcast.runtime.symbolic import Size, ceildiv, estimate

# With fewer, the transforms take longer than the products that they save.
_FEWEST_CHANNELS = 48
_FEWEST_TILES = 16


def applies(conv: Node, is_weight: bool) -> bool:
    x, weight = conv.args
    plain = conv.attrs["stride"] == conv.attrs["dilation"] == (1, 1) and conv.attrs["groups"] == 1
    if not plain or weight.shape[:2] != (3, 3) or x.dtype != "float32":
        return False
    channels = list(map(estimate, weight.shape[2:]))
    tiles = estimate(conv.shape[0] * ceildiv(conv.shape[1], 2) * ceildiv(conv.shape[2], 2))
    # Weights that change must be transformed on every call.
    enough = _FEWEST_TILES if is_weight else 2 * max(channels)
    return min(channels) >= _FEWEST_CHANNELS and tiles >= enough


def _table(values: tuple[float, ...], axis: int, rank: int, dtype: str) -> Node:
    shape = ops.replaced([1] * rank, axis, 1)
    return ops.concat([ops.full(shape, value, dtype) for value in values], axis)


def _weights(weight: Node) -> Node:
    """[4, 4, C, O]. The middle rows are halved, so that none is larger than the weights."""
    result = weight.args[0] if weight.op == "cast" else weight
    for axis in (0, 1):
        first, middle, last = (ops.narrow(result, axis, tap, 1) for tap in range(3))
        rows = (mul(apply(op, add(first, last), middle), 0.25) for op in ("add", "sub"))
        result = ops.concat([first, *rows, last], axis)
    return ops.cast(result, weight.dtype)


def _inputs(padded: Node, rows: Size, columns: Size) -> Node:
    """[4, N, rows, columns, 4, C]: along each axis d0 - d2, 2(d1 + d2), 2(d2 - d1) and d1 - d3."""
    shape = (4, padded.shape[0], rows, columns, 4, padded.shape[3])
    terms = (((0, 1, 2, 1), (1, 2, 2, 1)), ((2, 2, 1, 3), (-1, 2, -2, -1)))

    def along(axis: int, tiles: int, term: Callable[[Node], Node]) -> Node:
        starts = mul(ops.iota(shape[tiles], tiles, 6), 2)
        parts = (
            mul(
                term(add(starts, _table(taps, axis, 6, "int64"))), _table(gains, axis, 6, "float32")
            )
            for taps, gains in terms
        )
        return add(*parts)

    return along(0, 2, lambda y: along(4, 3, lambda x: ops.gather(padded, [1, y, x, 5], shape)))


def _outputs(products: Node) -> Node:
    """[2, N, rows, columns, 2, O]: along each axis m0 + m1 + m2, and m1 - m2 - m3."""

    def along(axis: int, term: Callable[[int], Node]) -> Node:
        return add(term(0), mul(add(term(1), term(2)), _table((1, -1), axis, 6, "float32")))

    return along(
        0, lambda y: along(4, lambda x: ops.narrow(ops.narrow(products, 0, y, 2), 4, x, 2))
    )


def convolve(conv: Node, gemm: Callable[[Node, Node], Node]) -> Node:
    x, weight = conv.args
    (batch, height, width, outputs), channels = conv.shape, x.shape[3]
    rows, columns = ceildiv(height, 2), ceildiv(width, 2)
    reach = (batch, 2 * rows + 2, 2 * columns + 2, channels)
    padded = ops.copy(ops.pad(x, (0, *conv.attrs["padding"], 0), reach))
    tiles = ops.move_axis(ops.copy(_inputs(padded, rows, columns)), 4, 1)
    products = gemm(
        ops.reshape(tiles, [16, batch * rows * columns, 1, channels]),
        ops.reshape(_weights(weight), [16, channels, outputs]),
    )
    products = ops.move_axis(ops.reshape(products, [4, 4, batch, rows, columns, outputs]), 1, 4)
    image = ops.reshape(
        ops.move_axis(_outputs(products), 0, 2), [batch, 2 * rows, 2 * columns, outputs]
    )
    return ops.narrow(ops.narrow(image, 1, 0, height), 2, 0, width)
