"""Matrix products by groups of rows, and the histogram that counts each group."""

import math

import torch

from tvmcast.compiler.frontends.torch import expert_matmul  # noqa: F401
from tvmcast.compiler.frontends.torch.lowering.indexing import bisected, checked
from tvmcast.compiler.frontends.torch.lowering.table import (
    Call,
    exactly,
    lowers,
    require,
    require_one_dtype,
)
from tvmcast.compiler.frontends.torch.sizes import Unsupported
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.ops import apply
from tvmcast.runtime.core.symbolic import Size, ceildiv, maximum
from tvmcast.runtime.device import grouped  # noqa: F401


@lowers("tvmcast::expert_matmul")
def _expert_matmul(call: Call, x: Node, weights: Node, ids: Node) -> Node:
    require_one_dtype(x, weights)
    flat = checked(call, ops.reshape(ids, [ids.numel]), weights.shape[0])
    return ops.expert_matmul(x, weights, ops.reshape(flat, ids.shape))


def _bounds(call: Call, offsets: Node, rows: Size) -> tuple[Node, Node]:
    """Where each group starts and ends."""
    ends, groups = ops.cast(offsets, "int64"), offsets.numel
    starts = ops.pad_axis(ops.narrow(ends, 0, 0, groups - 1), 0, 1, groups)
    require(call, apply("le", starts, ends), "grouped_mm: offs must not be negative or decrease")
    first, stop = (apply("minimum", apply("maximum", x, 0), rows) for x in (starts, ends))
    return first, stop


def _by_rows(call: Call, x: Node, weights: Node, offsets: Node) -> Node:
    """[rows, K] by [groups, K, N]. Rows after the last group give zeros."""
    rows, groups = x.shape[0], weights.shape[0]
    ids = bisected(_bounds(call, offsets, rows)[1], ops.iota(rows, 0, 2), right=True)
    products = ops.expert_matmul(x, weights, apply("minimum", ids, groups - 1))
    return ops.where(apply("lt", ids, groups), ops.reshape(products, [rows, weights.shape[2]]), 0)


def _by_depth(call: Call, left: Node, right: Node, offsets: Node) -> Node:
    """[M, depth] by [depth, N], with a sum for each group of the depth, as a weight's gradient.

    Each group is padded to whole blocks of the mean length, which at most doubles the work.
    """
    depth, groups = right.shape[0], offsets.numel
    if depth == 0:
        return ops.full((groups, left.shape[0], right.shape[1]), 0, right.dtype)
    (starts, ends), length = _bounds(call, offsets, depth), maximum(ceildiv(depth, groups), 1)
    counts = ops.div(ops.add(apply("maximum", ops.sub(ends, starts), 0), length - 1), length)
    block, stops = ops.iota(2 * groups, 0, 2), ops.scan("add", counts, 0)
    group = apply("minimum", bisected(stops, block, right=True), groups - 1)
    number = ops.sub(block, ops.take(ops.sub(stops, counts), 0, group))
    places = ops.add(ops.add(ops.take(starts, 0, group), ops.mul(number, length)), ops.iota(length))
    is_inside = apply("lt", places, ops.take(ends, 0, group))
    places, is_inside = ops.where(is_inside, places, 0), ops.reshape(is_inside, (*places.shape, 1))
    a, b = (ops.where(is_inside, ops.take(x, 0, places), 0) for x in (ops.transposed(left), right))
    sums = ops.matmul(ops.transposed(a), b)
    zeros = ops.full((groups, *sums.shape[1:]), 0, sums.dtype)
    return ops.scatter(zeros, [ops.reshape(group, (2 * groups, 1, 1)), 1, 2], sums, "add")


@lowers("_grouped_mm tvmcast::grouped_mm")
def _grouped_mm(call: Call, left: Node, right: Node, offsets: Node | None, *_: object) -> Node:
    require_one_dtype(left, right)
    if offsets is None:
        return ops.matmul(left, right)
    if not isinstance(offsets.numel, int) or not offsets.numel:
        raise Unsupported("it needs a fixed number of groups")
    if right.rank == 3:
        return _by_rows(call, left, right, offsets)
    if left.rank == 3:
        return ops.transposed(_by_rows(call, ops.transposed(right), ops.transposed(left), offsets))
    return _by_depth(call, left, right, offsets)


def _gradients(call: Call, x: Node, weights: Node, offsets: Node, gradient: Node) -> list[Node]:
    of_x = _grouped_mm(call, gradient, ops.transposed(weights), offsets)
    return [of_x, _grouped_mm(call, ops.transposed(x), gradient, offsets)]


def add_transformers_ops() -> None:
    """Adds its stand-ins for `_grouped_mm` to the table, if it has defined them by now."""
    if hasattr(torch.ops.transformers, "grouped_mm_fallback_backward"):
        lowers("transformers::grouped_mm_fallback")(_grouped_mm)
        lowers("transformers::grouped_mm_fallback_backward")(_gradients)


def _own_range(call: Call, x: Node) -> tuple[Node, Node]:
    low, high = (ops.reduce(combine, x, [0]) for combine in ("minimum", "maximum"))
    largest = apply("maximum", apply("abs", low), apply("abs", high))
    require(call, apply("lt", largest, math.inf), "torch.histc: the range is not finite")
    step = apply("maximum", ops.mul(largest, torch.finfo(getattr(torch, x.dtype)).eps), 1.0)
    margin = ops.where(apply("eq", low, high), step, 0.0)
    return ops.sub(low, margin), ops.add(high, margin)


@lowers("histc.default")
def _histc(call: Call, x: Node, bins: int, least: float, most: float) -> Node | int:
    if not all(isinstance(end, int | float) and math.isfinite(end) for end in (least, most)):
        raise Unsupported("it needs a fixed, finite range")
    if 0 in x.shape:
        return 0
    x = ops.reshape(x, [x.numel])

    def rounded(value: ops.Operand) -> Node:
        return exactly(value, x.dtype)

    # A value on an edge falls on PyTorch's side of it only if each step is rounded as there.
    low, high = map(rounded, _own_range(call, x) if least == most else (least, most))
    scaled = rounded(ops.mul(rounded(ops.sub(x, low)), rounded(bins)))
    place = rounded(ops.div(scaled, rounded(ops.sub(high, low))))
    place = ops.where(apply("lt", place, float(bins)), apply("maximum", place, 0.0), bins - 1.0)
    is_inside = apply("and", apply("le", low, x), apply("le", x, high))
    chosen = ops.where(is_inside, apply("minimum", ops.cast(place, "int64"), bins - 1), bins)
    ones = ops.full(x.shape, 1, "int64")
    counts = ops.scatter(ops.full([bins + 1], 0, "int64"), [chosen], ones, "add")
    return ops.narrow(counts, 0, 0, bins)
