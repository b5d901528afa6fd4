"""Writes plain kernels into Relax, and teaches TVM's `LegalizeOps` to do so for our ops."""

from collections.abc import Callable, Mapping, Sequence

from tvm import ir, relax, tirx

from tvmcast.passes.codegen.plain import expansion, serial, tensors
from tvmcast.passes.ir import prim_funcs, relax_io
from tvmcast.passes.ir.graph import Graph, Node, coming_from, topological
from tvmcast.passes.ir.prim_funcs import Call
from tvmcast.passes.ir.tvm_sizes import Sizes

_OPAQUE = 8
"""TVM's pattern for a function that it must not fuse."""
Check = Callable[[Node, ir.Expr], ir.Expr]
"""Takes a check and its condition, and gives the condition once it is checked."""


def call_for(kernel: Graph) -> Call:
    """The plain form of a kernel that is made of an expanded graph."""
    (root,) = kernel.results
    return prim_funcs.call_of(root) if root.op == "tir" else tensors.call_for(kernel)


def emit_call(
    builder: relax.BlockBuilder,
    name: str,
    call: Call,
    root: Node,
    values: Mapping[Node, ir.Expr],
    sizes: Sizes,
) -> ir.Expr:
    def argument(x: prim_funcs.Argument) -> ir.Expr:
        if not isinstance(x, Node):
            return sizes.size(x)
        if x in values:
            return values[x]
        return relax.op.reshape(values[prim_funcs.stored(x)], list(map(sizes.size, x.shape)))

    function = builder.add_func(call.function.without_attr("global_symbol"), name)
    operands, ty = list(map(argument, call.arguments[: -len(root.types)])), sizes.type(root)
    return builder.emit(relax_io.call_tir(function, operands, ty, root.origin))


def emit(
    builder: relax.BlockBuilder,
    results: Sequence[Node],
    values: dict[Node, ir.Expr],
    sizes: Sizes,
    check: Check,
) -> list[ir.Expr]:
    """Binds a call for each op that expanded `results` need, beyond the `values` that are given."""
    for node in (node for node in topological(results) if node not in values):
        args = [values[x] for x in dict.fromkeys(node.args)]
        if node.op == "item":
            values[node] = builder.emit(relax.TupleGetItem(args[0], node.attrs["index"]))
        elif node.op == "check":
            values[node] = check(node, args[0])
        else:
            kernel, name = expansion.alone(node), node.attrs.get("label", node.op)
            operands = dict(zip(kernel.params, args))
            values[node] = emit_call(builder, name, call_for(kernel), node, operands, sizes)
    return [values[node] for node in results]


def _assertion(check: Node) -> tirx.PrimFunc:
    given, kept = (tirx.decl_buffer((), "bool", name) for name in ("holds", "checked"))
    holds, error, message = tirx.BufferLoad(given, []), check.attrs["error"], check.attrs["message"]
    # The Python constructor passes its first two arguments in the wrong order.
    test = tirx.AssertStmt(holds, ir.StringImm(error), [ir.StringImm(message)])
    body = tirx.SeqStmt([test, tirx.BufferStore(kept, holds, [])])
    function = tirx.PrimFunc([given, kept], serial.in_root_block(body))
    return function.with_attr({"s_tir": True, "op_pattern": _OPAQUE})


def _legalize(builder: relax.BlockBuilder, call: ir.Call) -> ir.Expr:
    node, values, sizes = relax_io.read_alone(call)

    def check(node: Node, holds: ir.Expr) -> ir.Expr:
        function = builder.add_func(_assertion(node), "check")
        return builder.emit(relax_io.call_tir(function, [holds], holds.ty, node.origin))

    with coming_from(node.origin):
        results = emit(builder, expansion.results_of(node), values, sizes, check)
    return relax.Tuple(results) if node.further else results[0]


for _op in relax_io.TVM_OPS.values():
    ir.register_op_attr(_op.name, "FLegalize", _legalize)
