"""A graph as JSON, which depends on neither TVM nor PyTorch."""

import functools
import math
from typing import Any

from tvmcast.passes.ir.graph import Graph, Node, TensorType, topological
from tvmcast.runtime.core import symbolic
from tvmcast.runtime.core.origin import Origin
from tvmcast.runtime.core.symbolic import Expr


def _encode(value: object) -> object:
    if isinstance(value, tuple):
        return list(map(_encode, value))
    if isinstance(value, Expr):
        return {"size": symbolic.to_json(value)}
    is_special = isinstance(value, float) and not math.isfinite(value)
    return {"float": repr(value)} if is_special else value


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if isinstance(value, dict):
        return symbolic.from_json(value["size"]) if "size" in value else float(value["float"])
    return value


def to_json(graph: Graph, is_portable: bool = False) -> dict[str, Any]:
    """Describes a graph. What `is_portable` names no folder of this machine."""
    numbers = {node: at for at, node in enumerate(topological([*graph.params, *graph.results]))}
    shapes = functools.cache(_encode)
    nodes = [
        {
            "op": node.op,
            "args": [numbers[arg] for arg in node.args],
            "shape": shapes(node.shape),
            "dtype": node.dtype,
            "attrs": {key: _encode(value) for key, value in sorted(node.attrs.items())},
            "origin": node.origin.portable() if is_portable else node.origin,
            **({"further": _encode(node.further)} if node.further else {}),
        }
        for node in numbers
    ]
    return {
        "nodes": nodes,
        "params": [numbers[node] for node in graph.params],
        "results": [numbers[node] for node in graph.results],
        "attrs": dict(graph.attrs),
    }


def from_json(document: dict[str, Any]) -> Graph:
    nodes: list[Node] = []
    for entry in document["nodes"]:
        args = tuple(nodes[at] for at in entry["args"])
        attrs = {key: _decode(value) for key, value in entry["attrs"].items()}
        shape, origin = _decode(entry["shape"]), Origin(*entry["origin"])
        further = tuple(TensorType(*each) for each in _decode(entry.get("further", [])))
        nodes.append(Node(entry["op"], args, shape, entry["dtype"], attrs, origin, further))
    params, results = (tuple(nodes[at] for at in document[key]) for key in ("params", "results"))
    return Graph(params, results, document["attrs"])
