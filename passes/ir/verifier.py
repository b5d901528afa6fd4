"""Checks a graph against the op table. `TVMCAST_VERIFY=1` does it after every pass."""

from collections.abc import Iterator, Mapping

from tvmcast.passes.ir import control
from tvmcast.passes.ir.graph import CONTROL, GATES, PARAMETERS, Graph, Node
from tvmcast.passes.ir.table import OPS, Fusion
from tvmcast.runtime.core.dtypes import DTYPES, widened
from tvmcast.runtime.core.symbolic import Size
from tvmcast.runtime.errors import PassError


def _differ(left: Size, right: Size) -> bool:
    """Whether two sizes surely differ. Equal symbolic ones may be spelled differently."""
    return isinstance(left, int) and isinstance(right, int) and left != right


def _elementwise_faults(node: Node) -> Iterator[str]:
    for arg in node.args:
        if arg.rank not in (0, node.rank):
            yield f"an operand has rank {arg.rank}"
        if any(ours != 1 and _differ(ours, theirs) for ours, theirs in zip(arg.shape, node.shape)):
            yield f"an operand of shape {arg.shape} does not broadcast"
    values = node.args[1:] if node.op == "where" else node.args
    if len({widened(arg.dtype) for arg in values}) > 1:
        yield f"its operands mix {' and '.join(arg.dtype for arg in values)}"
    if node.op == "where" and node.args[0].dtype != "bool":
        yield "its condition is not bool"


def _control_faults(node: Node) -> Iterator[str]:
    variables = control.variables_of(node)
    if node.args[0].types != (((), "bool"),):
        yield "its condition is not a bool of rank 0"
    if any((x.op, x.attrs.get("index")) != ("carried", at) for at, x in enumerate(variables)):
        yield "its first operands are not its variables"
    for results in control.bodies_of(node):
        if tuple(x.types[0] for x in results) != node.types:
            yield "a body's results do not have its types"
        if any(x.op == "carried" and x not in variables for x in control.steps(results)):
            yield "a body reads another loop's variable, and not through 'enter'"


def _faults(node: Node, functions: Mapping[str, Graph]) -> Iterator[str]:
    op = OPS.get(node.op)
    if op is None or node.dtype not in DTYPES:
        yield "there is no such op or dtype"
        return
    if len(node.args) not in (op.operands if isinstance(op.operands, range) else [op.operands]):
        yield f"it has {len(node.args)} operands"
    for name in set(op.attrs.split()) - node.attrs.keys():
        yield f"it lacks the attribute {name!r}"
    if any(bool(arg.further) != (node.op == "item") for arg in node.args):
        yield "an op with several results, and no other, must be read through 'item'"
    if node.op == "call":
        callee = functions[node.attrs["kernel"]]
        if [x.types for x in (*callee.params, *callee.results)] != [
            x.types for x in (*node.args, node)
        ]:
            yield "its types are not its kernel's"
    elif node.op in CONTROL:
        yield from _control_faults(node)
    elif node.op != "tir" and len(node.types) != (op.results or len(node.args)):
        yield f"it has {len(node.types)} results"
    if op.dtype and (dtype := op.dtype([arg.dtype for arg in node.args], node.attrs)) != node.dtype:
        yield f"its operands give the dtype {dtype}"
    shape = op.shape([arg.shape for arg in node.args], node.attrs) if op.shape else node.shape
    if len(shape) != node.rank or any(map(_differ, shape, node.shape)):
        yield f"its operands give the shape {shape}"
    if node.op == "reshape" and _differ(node.numel, node.args[0].numel):
        yield "it changes the number of elements"
    if op.fusion is Fusion.ELEMENTWISE:
        yield from _elementwise_faults(node)


def verify(functions: Mapping[str, Graph], after: str) -> None:
    for name, graph in functions.items():
        params, outermost = set(graph.params), set(control.steps(graph.results))
        for node in graph.nodes():
            is_stray = node.op in PARAMETERS and node not in params
            fault = "it is not a parameter" if is_stray else next(_faults(node, functions), None)
            if node.op in GATES and node in outermost:
                fault = "it is read outside its body"
            if fault:
                place = f", from {node.origin}" if node.origin.op else ""
                raise PassError(
                    f"after the pass {after}, {node} in {name} is not valid: {fault}{place}"
                )
