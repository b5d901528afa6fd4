"""Branches and loops, and which nodes run inside them.

A body's nodes are in the same graph as all others, so a pass needs to know nothing about them.
What a body takes from around it goes through a *gate*, which no rewrite looks behind: "enter" for
a value that stays as it is, and "carried" for a loop's variable. Work on weights needs no gate, and
so is prepared once. A body is whatever its results need, back to the gates.
"""

from collections.abc import Iterable, Sequence

from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import CONTROL, GATES, PARAMETERS, Graph, Node, TensorType, topological


def enter(x: Node) -> Node:
    """`x`, as a body that is one level further in reads it."""
    needs_no_gate = x.op in ops.SOURCES or x in Graph((), (x,)).static_nodes()
    return x if needs_no_gate else Node("enter", (x,), x.shape, x.dtype, origin=x.origin)


def carried(first: Node, index: int) -> Node:
    """A loop's variable, which starts as `first`."""
    return ops.make("carried", [first], index=index)


def _with_results_like(op: str, args: Sequence[Node], likes: Sequence[Node]) -> list[Node]:
    first, *further = (TensorType(x.shape, x.dtype) for x in likes)
    return results_of(Node(op, tuple(args), *first, further=tuple(further)))


def branch(condition: Node, chosen: Sequence[Node], otherwise: Sequence[Node]) -> list[Node]:
    """The results of one of two bodies, by a bool of rank 0. The other body does not run."""
    return _with_results_like("if", [condition, *chosen, *otherwise], chosen)


def loop(variables: Sequence[Node], updates: Sequence[Node]) -> list[Node]:
    """The last values of `variables`, which take their `updates` while the first one is true."""
    return _with_results_like("while", [*variables, *updates], variables)


def results_of(node: Node) -> list[Node]:
    return [ops.item(node, at) for at in range(len(node.types))] if node.further else [node]


def variables_of(node: Node) -> tuple[Node, ...]:
    return node.args[: len(node.types)] if node.op == "while" else ()


def bodies_of(node: Node) -> list[tuple[Node, ...]]:
    """The results of each body of an "if" or a "while"."""
    count = len(node.types)
    return [node.args[1:-count], node.args[-count:]] if node.op == "if" else [node.args[count:]]


def captured_by(node: Node) -> dict[Node, Node]:
    """For each weight and each "enter" in the node's bodies, that value outside them."""
    inside = (x for results in bodies_of(node) for x in steps(results))
    return {x: (*x.args, x)[0] for x in inside if x.op in ("enter", *PARAMETERS)}


def operands(node: Node) -> Sequence[Node]:
    """What a node reads among the values of its own level."""
    if node.op not in CONTROL:
        return () if node.op in GATES else node.args
    own = [variable.args[0] for variable in variables_of(node)] or node.args[:1]
    return [*own, *captured_by(node).values()]


def steps(results: Iterable[Node]) -> list[Node]:
    """The nodes of one level in order, in which a branch or a loop is a single step."""
    return topological(results, operands=operands)
