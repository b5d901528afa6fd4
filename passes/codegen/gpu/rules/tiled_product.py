"""Matmul, and convolution on its windows in place: a block for each tile, with its epilogue."""

import numpy as np

from tvmcast.passes.codegen.builder.loops import LONGEST_RUN
from tvmcast.passes.codegen.gpu import tiling
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.codegen.gpu.product import Product
from tvmcast.passes.codegen.gpu.staging import Operand
from tvmcast.passes.codegen.gpu.streaming import Stream, Weights, reader
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.table import schedules
from tvmcast.passes.transforms import codes
from tvmcast.passes.transforms.experts import operands_of, routes_of
from tvmcast.passes.transforms.prequantised import Prequantised
from tvmcast.runtime.core.dtypes import HALVES
from tvmcast.runtime.core.symbolic import Size, at_least, ceildiv, maximum, minimum


def _codes_of(anchor: Node) -> tuple[Node, ...]:
    return operands_of(anchor)[1 : -1 if "may_stream" in anchor.attrs else None]


def _as_bfloat16(x: Node) -> Node:
    """Codes fit it exactly. These steps are quicker on a GPU than its conversions are."""
    shifted = ops.add(x, int(np.float32(codes.ROUNDER).view(np.int32)))
    bits = ops.bitcast(ops.sub(ops.bitcast(shifted, "float32"), codes.ROUNDER), "int32")
    return ops.bitcast(ops.cast(ops.apply("shr", bits, 16), "int16"), "bfloat16")


def _right(anchor: Node) -> Node:
    b = anchor.args[1]
    if anchor.attrs.get("weight") == "prequantised":
        return Prequantised(b, anchor.args[2:]).widened(anchor.dtype)
    if anchor.attrs.get("weight") == "codes":
        decoded = codes.decode(*map(codes.as_rows, _codes_of(anchor)))
        stack = ops.reshape(decoded, [b.shape[0], b.shape[1] * b.shape[3], decoded.shape[1]])
        return ops.transposed(_as_bfloat16(stack))
    return b


def _is_few(anchor: Node) -> Size:
    """1 if the rows are streamed at a call's sizes, and otherwise 0."""
    spare = tiling.MOST_STREAMED + 1 - anchor.args[0].shape[1]
    return minimum(maximum(spare, 0), 1) if "may_stream" in anchor.attrs else 0


@schedules("tiled_product", "gpu")
def few_rows(kernel: Kernel) -> None:
    """One that `may_stream` has its left operand again, as words of codes, for a few rows."""
    anchor = kernel.find("tiled_product")
    assert anchor is not None
    if "may_stream" in anchor.attrs:
        words, (panels, *steps) = anchor.args[-1], _codes_of(anchor)
        stream = Stream(kernel, words, words.shape[0], reader(kernel, words, 0))
        weights, columns = Weights(panels, next(iter(steps), None)), anchor.shape[-1]
        (panel,) = kernel.block_in((panels.shape[1],))
        for row, column, (total,) in stream.results([weights], 0, kernel.size(panel), columns):
            kernel.finish(anchor, (0, 0, row, column), total)
        kernel.blocks *= _is_few(anchor) * minimum(words.shape[0], 1)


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
    # A gradient may well be subnormal in float16, and an activation that meets a weight is not.
    is_flushed = kernel.gpu.flushes_float16 and a.dtype == "float16" and "fixed" not in anchor.attrs
    dtypes = {"float32"} if "tf32" in anchor.attrs else HALVES
    product = Product(kernel, operands, tile, anchor.dtype, () if is_flushed else dtypes)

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
    kernel.blocks *= 1 - _is_few(anchor)
