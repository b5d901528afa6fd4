"""Matrix products by groups of rows, and the histogram that counts each group."""

from tvmcast.compiler.frontends.torch import expert_matmul  # noqa: F401
from tvmcast.compiler.frontends.torch.lowering.indexing import bisected, checked
from tvmcast.compiler.frontends.torch.lowering.table import (
    Call,
    lowers,
    require,
    require_one_dtype,
)
from tvmcast.compiler.frontends.torch.sizes import Unsupported
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.ops import apply
from tvmcast.runtime.core.symbolic import Size, ceildiv, maximum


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


@lowers("_grouped_mm")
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
