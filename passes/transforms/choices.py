"""Keeps, of the kernels that a user registered for an op, the one for this target."""

from collections.abc import Sequence

from tvmcast.passes.ir.graph import Graph, Node
from tvmcast.runtime.errors import UnsupportedOpError

ANY_TARGET = "*"


def choose_kernels(graph: Graph, names: Sequence[str]) -> Graph:
    """`names` are the target's, with the most particular first."""

    def choose(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op != "by_target":
            return node.with_args(*args)
        forms = dict(zip(node.attrs["targets"], args))
        for name in (*names, ANY_TARGET):
            if name in forms:
                return forms[name]
        raise UnsupportedOpError(
            f"{node.origin} has a kernel for {', '.join(forms)}, and none for {names[0]}"
        )

    return graph.map(choose) if any(node.op == "by_target" for node in graph.nodes()) else graph
