"""Matmul, and convolution on its windows in place: a block for each tile, with its epilogue."""

from tvmcast.passes.codegen.builder.loops import LONGEST_RUN
from tvmcast.passes.codegen.gpu import tiling
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.codegen.gpu.product import Product
from tvmcast.passes.codegen.gpu.staging import Operand
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.table import schedules
from tvmcast.passes.transforms import codes
from tvmcast.passes.transforms.experts import operands_of, routes_of
from tvmcast.passes.transforms.prequantised import Prequantised
from tvmcast.runtime.core.symbolic import at_least, ceildiv


def _right(anchor: Node) -> Node:
    a, b = anchor.args[:2]
    if anchor.attrs.get("weight") == "prequantised":
        return Prequantised(b, anchor.args[2:]).widened(anchor.dtype)
    if anchor.attrs.get("weight") == "codes":
        decoded = codes.decode(*map(codes.as_rows, operands_of(anchor)[1:]))
        stack = ops.reshape(decoded, [b.shape[0], b.shape[1] * b.shape[3], decoded.shape[1]])
        return ops.transposed(ops.cast(stack, a.dtype))
    return b


@schedules("tiled_product", "gpu")
def schedule(kernel: Kernel) -> None:
    anchor = kernel.find("tiled_product")
    assert anchor is not None
    a, parts, columns = anchor.args[0], anchor.attrs["parts"], anchor.shape[-1]
    batches, rows, depth = a.shape
    tile = tiling.tile_for((batches, rows, columns), anchor.dtype)
    if routes := routes_of(anchor):
        tile = tiling.SMALL, tile[1]
    counts = routes[1].shape[0] if routes else ceildiv(rows, tile[0]), ceildiv(columns, tile[1])
    part, batch, *tiles = kernel.block_in((parts, batches, *counts))
    top, left = (kernel.size(at * side) for at, side in zip(tiles, tile))
    matrix, stop = batch, kernel.size(rows)
    if routes:
        expert, top, stop = (kernel.value(routes[1], (tiles[0], at)) for at in range(3))
        a, matrix = ops.take(a, 1, routes[0]), kernel.index(expert, anchor.args[1].shape[0])
    corner = [top, left]
    operands = Operand(a, (batch, 0, 0), 1, 2), Operand(_right(anchor), (matrix, 0, 0), 2, 1)
    product = Product(kernel, operands, tile, anchor.dtype)

    span = depth if parts == 1 else ceildiv(depth, parts * tiling.DEPTH_UNIT) * tiling.DEPTH_UNIT
    start, sums = kernel.size(part * span), product.zeros()
    count = (kernel.size(depth) - start).at_most(kernel.size(span)).at_least(0)
    count = (top < stop).select(count, 0) if routes else count
    if at_least(LONGEST_RUN, span):
        product.accumulate(sums, corner, start, count)
    else:
        for first, length in kernel.runs(count):
            product.accumulate(latest := product.zeros(), corner, start + first, length)
            product.add_to(sums, latest)
    for down, right, value in product.results(sums):
        with kernel.when((top + down < stop) & (left + right < kernel.size(columns))):
            row, column = kernel.index(top + down, rows), kernel.index(left + right, columns)
            row = kernel.index(kernel.value(routes[0], (row,)), rows) if routes else row
            leading = (row, batch) if anchor.attrs["interleaved"] else (batch, row)
            kernel.finish(anchor, (part, *leading, column), value)
