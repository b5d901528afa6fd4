"""Turns a target's product with a batch of matrices into one whose rows each name theirs.

The product gets its routes as further operands, in one of two forms:

    ids           A few rows. Each is a batch of its own, and reads the matrix that it names.
    order, spans  `order` lists the rows by expert. Each span is an expert, and where a block of
                  its rows starts and stops in that list. Rows are read and written in place.
"""

from dataclasses import replace

from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.ops import apply
from tvmcast.passes.transforms import contraction
from tvmcast.runtime.core.symbolic import Shape, Size, minimum


def operands_of(product: Node) -> tuple[Node, ...]:
    """All but the routes."""
    return product.args[: len(product.args) - product.attrs.get("routes", 0)]


def routes_of(product: Node) -> tuple[Node, ...]:
    return product.args[len(operands_of(product)) :]


def are_few(ids: Node, experts: Size) -> bool:
    """Whether so few rows share an expert that grouping them would not pay."""
    return isinstance(experts, int) and contraction.at_most(ids.numel, max(experts // 2, 2))


def as_reduction(node: Node) -> Node:
    """`expert_matmul` as sums of products, which read the chosen matrices where they lie."""
    x, weights, ids = node.args
    rows = ops.reshape(x, [x.shape[0], 1, 1, x.shape[1]])
    if weights.op == "permute" and weights.attrs["axes"] == (0, 2, 1):
        chosen = ops.transposed(ops.take(weights.args[0], 0, ids))
    else:
        chosen = ops.take(weights, 0, ids)
    return ops.reshape(contraction.as_reduction(rows, chosen), node.shape)


def _groups(ids: Node, experts: Size, block: int) -> list[Node]:
    """`order` and `spans`. An expert's blocks are equally long, and unused spans are empty."""
    rows = ids.numel
    is_chosen = apply("eq", ids, ops.iota(experts, 0, 2))
    counts = ops.reshape(ops.reduce("add", ops.cast(is_chosen, "int64"), [1]), [experts])
    blocks = ops.div(ops.add(counts, block - 1), block)
    row_ends, block_ends = (ops.scan("add", x, 0) for x in (counts, blocks))
    span = ops.iota(rows // block + minimum(experts, rows), 0, 2)
    passed = ops.reduce("add", ops.cast(apply("le", block_ends, span), "int64"), [1])
    expert = apply("minimum", passed, experts - 1)
    count, parts, row_end, block_end = (
        ops.take(x, 0, expert) for x in (counts, blocks, row_ends, block_ends)
    )
    column = ops.iota(3, 1, 2)
    later = apply("maximum", ops.sub(ops.sub(block_end, span), ops.sub(column, 1)), 0)
    edges = ops.sub(row_end, ops.div(ops.mul(count, later), apply("maximum", parts, 1)))
    return [ops.sort(ids, False, rows)[1], ops.where(apply("eq", column, 0), expert, edges)]


def routed(product: Node, ids: Node, block: int, may_stream: bool) -> Node:
    """Multiplies each row of the left operand by the matrices that its row of `ids` names.

    `product` takes [1, rows, ...] and a batch of matrices, and gives [rows, choices, columns].
    """
    (a, *right), columns, flat = product.args, product.shape[-1], ops.reshape(ids, [ids.numel])
    experts, depths = right[0].shape[0], a.shape[2:]
    leading: Shape
    if may_stream and are_few(ids, experts):
        leading, routes = (ids.numel, 1), [flat]
    else:
        leading, routes = (1, ids.numel), _groups(flat, experts, block)
    a = ops.broadcast(ops.reshape(a, [ids.shape[0], 1, *depths]), [*ids.shape, *depths])
    node = replace(
        product,
        args=(ops.reshape(a, [*leading, *depths]), *right, *routes),
        shape=(*product.shape[:-3], *leading, columns),
        attrs={**product.attrs, "routes": len(routes)},
    )
    return ops.reshape(node, [*ids.shape, columns])
