"""Local identities. Rewriting also merges common subexpressions and drops dead code."""

from collections import defaultdict
from dataclasses import replace

from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Graph, Node, Rule
from tvmcast.passes.ir.table import broadcast_shapes
from tvmcast.runtime.core.dtypes import HALVES

RULES: dict[str, list[Rule]] = defaultdict(list)


def _view_of_constant(node: Node) -> Node | None:
    source = node.args[0]
    return replace(source, shape=node.shape) if source.op == "full" else None


def _repeated_reshape(node: Node) -> Node | None:
    source = node.args[0]
    return ops.reshape(source.args[0], node.shape) if source.op == "reshape" else None


def _repeated_permute(node: Node) -> Node | None:
    source = node.args[0]
    if source.op != "permute":
        return None
    return ops.permute(source.args[0], [source.attrs["axes"][a] for a in node.attrs["axes"]])


def _permute_of_unit_axes(node: Node) -> Node | None:
    moved = [axis for axis, extent in zip(node.attrs["axes"], node.shape) if extent != 1]
    return ops.reshape(node.args[0], node.shape) if moved == sorted(moved) else None


def _needless_cast(node: Node) -> Node | None:
    source = node.args[0]
    if source.dtype == node.dtype:
        return source
    if source.op == "cast" and source.dtype == "float32" and source.args[0].dtype in HALVES:
        return node.with_args(source.args[0])
    return None


def _cast_before_views(node: Node) -> Node | None:
    """Moves a cast ahead of a repeat, or to the widening that it undoes."""
    view = source = node.args[0]
    while source.op in ("reshape", "permute"):
        source = source.args[0]
    undoes = source.op == "cast" and source.dtype == "float32" and node.dtype in HALVES
    undoes = undoes and source.args[0].dtype == node.dtype
    if view is source or not (undoes or source.op == "broadcast") or 0 in node.shape:
        return None
    (inner,) = view.args
    return replace(view, args=(replace(node, args=(inner,), shape=inner.shape),), dtype=node.dtype)


def _neutral_operand(node: Node) -> Node | None:
    """x * 1 and x / 1, and x + 0 for integers only: -0.0 + 0.0 is 0.0."""
    x, constant = node.args
    neutral = 1 if node.op in ("mul", "div") else 0 if "int" in node.dtype else None
    is_neutral = constant.op == "full" and constant.attrs["value"] == neutral
    return x if is_neutral and (x.shape, x.dtype) == (node.shape, node.dtype) else None


def _broadcast_last(node: Node) -> Node | None:
    """Computes on the operands as they are, and broadcasts only the result."""

    def compact(arg: Node) -> Node:
        if arg.op == "full" and arg.rank:
            return replace(arg, shape=())
        return arg.args[0] if arg.op == "broadcast" else arg

    args = tuple(map(compact, node.args))
    if args == node.args or 0 in node.shape:
        return None
    shape = broadcast_shapes(*(arg.shape for arg in args))
    return ops.broadcast(replace(node, args=args, shape=shape), node.shape)


def _permute_before_broadcast(node: Node) -> Node | None:
    source = node.args[0]
    if source.op != "broadcast":
        return None
    return ops.broadcast(ops.permute(source.args[0], node.attrs["axes"]), node.shape)


for _names, _rule in (
    (ops.VIEWS, _view_of_constant),
    (["reshape"], _repeated_reshape),
    (["permute"], _repeated_permute),
    (["permute"], _permute_of_unit_axes),
    (["permute"], _permute_before_broadcast),
    (["cast"], _needless_cast),
    (["cast"], _cast_before_views),
    (["add", "sub", "mul", "div"], _neutral_operand),
    (ops.ELEMENTWISE - {"copy"}, _broadcast_last),
):
    for _name in _names:
        RULES[_name].append(_rule)


def simplify(graph: Graph) -> Graph:
    return graph.rewrite(RULES)
