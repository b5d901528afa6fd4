"""Spells some operators out in others, so that fewer need a function of their own."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tvmcast.compiler.frontends.onnx.graph import Graph, Node

Constants = dict[str, np.ndarray]


def _non_zero(node: Node, _: Constants) -> list[Node]:
    """Spells NonZero as a count, which is the size of the result, and then the positions."""
    count = f"nonzeros in {node.inputs[0]}"
    return [
        Node("tvmcast.CountNonZero", node.name, node.inputs, [count]),
        Node("tvmcast.NonZero", node.name, [*node.inputs, count], node.outputs),
    ]


def _compress(node: Node, constants: Constants) -> list[Node]:
    positions = f"{node.outputs[0]} positions"
    return [
        *_non_zero(Node("NonZero", node.name, node.inputs[1:], [positions]), constants),
        replace(node, op="tvmcast.Compress", inputs=[node.inputs[0], positions]),
    ]


def _scan(node: Node, constants: Constants) -> list[Node]:
    """Spells Scan as a Loop whose body first takes its row of each scanned input."""
    if node.opset < 9 or not {"body", "num_scan_inputs"} <= node.attrs.keys():
        return [replace(node, op="Scan before opset 9")]
    body, states = node.attrs["body"], len(node.inputs) - node.attrs["num_scan_inputs"]
    step, going, back, shape, count, last = (
        f"{node.outputs[0]} {role}" for role in ("step", "going", "back", "shape", "count", "last")
    )

    def made(op: str, inputs: list[str], output: str, **attrs: int) -> Node:
        return Node(op, node.name, inputs, [output], attrs, node.opset)

    def listed(name: str) -> list[int]:
        return node.attrs.get(f"scan_{name}") or [0] * (len(node.inputs) + len(node.outputs))

    constants |= {f"{count} axis": np.array(listed("input_axes")[0]), last: np.array(-1)}
    scanned = zip(node.inputs[states:], listed("input_axes"), listed("input_directions"))
    rows = [
        made("Gather", [source, back if is_reversed else step], row, axis=axis)
        for (source, axis, is_reversed), row in zip(scanned, body.inputs[states:])
    ]
    body = replace(
        body,
        nodes=[made("Sub", [last, step], back), *rows, *body.nodes],
        inputs=[step, going, *body.inputs[:states]],
        outputs=[going, *body.outputs],
    )
    stacks = {f"{name} rows": name for name in node.outputs[states:]}
    inputs, outputs = [count, "", *node.inputs[:states]], [*node.outputs[:states], *stacks]
    ways = zip(stacks.items(), listed("output_axes"), listed("output_directions"))
    return [
        made("Shape", [node.inputs[states]], shape),
        made("Gather", [shape, f"{count} axis"], count),
        Node("Loop", node.name, inputs, outputs, {"body": body}, node.opset),
        *(made("tvmcast.Restack", [x], y, axis=axis, reverse=way) for (x, y), axis, way in ways),
    ]


_SPELLINGS: dict[str, Callable[[Node, Constants], list[Node]]] = {
    "Compress": _compress,
    "NonZero": _non_zero,
    "Scan": _scan,
}


def spelled_out(graph: Graph) -> Graph:
    constants, nodes = dict(graph.constants), dict[tuple[str, ...], Node]()
    for node in graph.nodes:
        is_spelled = node.op in _SPELLINGS and node.inputs and node.outputs
        for part in _SPELLINGS[node.op](node, constants) if is_spelled else [node]:
            nodes.setdefault(tuple(part.outputs), part)
    return replace(graph, nodes=list(nodes.values()), constants=constants)
