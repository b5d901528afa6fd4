"""Cuts a graph where a computed value sets a size or an axis, and at a branch or a loop that does.

Each value has a level: that of the first piece which can compute it. Arithmetic on shapes belongs
to no one piece. Each that needs it repeats it, so that its sizes stay symbolic there.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from tvmcast.compiler.frontends.onnx.folding import FOLDED
from tvmcast.compiler.frontends.onnx.graph import Graph, Node
from tvmcast.compiler.frontends.onnx.operators.table import settings_of

_READ_SHAPES = ("Shape", "Size", "SequenceLength")
_BUILD_SHAPES = (
    "Add",
    "Concat",
    "Identity",
    "Mul",
    "Neg",
    "Reshape",
    "Squeeze",
    "Sub",
    "Unsqueeze",
)
"""Where one of these gives a setting, its operands are the settings, and it is folded."""


class Part(NamedTuple):
    graph: Graph
    settings: list[str]
    """Those of its inputs whose values must be known while it is traced."""


class _Needs(NamedTuple):
    known: set[str]
    """The values that tracing works out by itself."""
    settings: set[str]
    """Those that it must be given."""
    loops: set[Node]
    """The loops whose sizes depend on values, which run between pieces."""


def _needs(graph: Graph, outer: Collection[str] = (), is_body: bool = False) -> _Needs:
    known, settings, loops = {*outer, *graph.constants}, set[str](), set[Node]()

    def need(names: list[str]) -> None:
        while names:
            if (name := names.pop()) in known:
                continue
            if (node := graph.producers.get(name)) and node.op in _BUILD_SHAPES:
                known.add(name)
                names += node.reads
            else:
                settings.add(name)

    for node in graph.nodes:
        inside = {name for body in node.bodies for name in _needs(body, known, True).settings}
        stacks = node.op == "Loop" and len(node.attrs["body"].outputs) >= len(node.inputs)
        varies = node.is_cut or (stacks and node.inputs[0] not in known)
        if node.op == "Loop" and (varies or inside) and not is_body:
            loops.add(node)
        else:
            course = node.inputs[:1] if varies and node.bodies else ()
            need([*settings_of(node), *filter(None, course), *inside.intersection(node.reads)])
        read = node.inputs[:1] if node.op == "CastLike" else node.reads
        if node.op in _READ_SHAPES or (node.op in FOLDED and known.issuperset(read)):
            known.update(node.outputs)
    return _Needs(known, settings, loops)


def cut(graph: Graph) -> list[Part | Node]:
    """The parts and the loops, in the order in which they run."""
    known, settings, loops = _needs(graph)
    levels: dict[str, int] = {}
    node_levels: dict[Node, int] = {}
    for node in graph.nodes:
        is_loop = node in loops
        waits = (x in settings and x in levels and not is_loop for x in node.reads)
        ready = (levels.get(x, 0) + wait for x, wait in zip(node.reads, waits))
        node_levels[node] = level = max(ready, default=0)
        levels |= dict.fromkeys(node.outputs, level + is_loop)

    def owner(name: str) -> int | None:
        """The level of the piece that computes it, if one does."""
        node = graph.producers.get(name)
        return (
            0 if name in graph.constants else levels[name] if node and node not in loops else None
        )

    def part(level: int, outputs: list[str]) -> Part:
        wanted, nodes = set(outputs), []
        for node in reversed(graph.nodes):
            is_own = node_levels[node] == level or known.issuperset(node.outputs)
            if is_own and node not in loops and not wanted.isdisjoint(node.outputs):
                nodes.append(node)
                wanted.update(node.reads)
        constants = {name: array for name, array in graph.constants.items() if name in wanted}
        made = {*constants, *(name for node in nodes for name in node.outputs)}
        inputs = sorted(wanted - made)
        return Part(Graph(nodes[::-1], inputs, outputs, constants), sorted(settings & set(inputs)))

    def backwards() -> Iterator[Part | Node]:
        wanted = set(graph.outputs)
        for level in reversed(range(max(levels.values(), default=0) + 1)):
            for node in reversed(graph.nodes):
                if node in loops and node_levels[node] == level:
                    wanted.update(node.reads)
                    yield node
            if outputs := sorted(name for name in wanted if owner(name) == level):
                yield (found := part(level, outputs))
                wanted.update(found.graph.inputs)

    return list(backwards())[::-1]


def body_of(loop: Node, around: Graph) -> Graph:
    """A loop's body, with the constants that it reads from around it as weights of its own."""
    body = loop.attrs["body"]
    shared = {name: around.constants[name] for name in body.outer_names if name in around.constants}
    return replace(body, constants={**shared, **body.constants})


def is_one_piece(graph: Graph) -> bool:
    _, settings, loops = _needs(graph)
    return not settings and not loops
