"""Finds again the layers that an exporter or a quantiser took apart.

A pattern is `(operator, *patterns of its inputs)`, a number that a constant must equal, or a name,
which stands for any value and for the same one each time.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tvmcast.compiler.frontends.onnx.graph import Graph, Node, needed
from tvmcast.compiler.frontends.onnx.operators.quantised import DEEPEST_SUM
from tvmcast.compiler.frontends.onnx.spelling import spelled_out

Found = dict[str, Any]
"""The value behind each name in a pattern, and a list of the nodes that matched each operator."""
Rule = Callable[["_Finder", Node, Found], list[Node] | None]
_COMMUTING = ("Add", "Mul")
_BYTES = ("int8", "uint8")
_RULES: dict[str, list[tuple[Any, Rule]]] = {}


def _finds(*patterns: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for pattern in patterns:
            _RULES.setdefault(pattern[0], []).append((pattern, rule))
        return rule

    return register


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.constants, self.producers = dict(graph.constants), dict[str, Node]()

    def number(self, name: str) -> float | None:
        """A constant that broadcasts to anything, and adds no axis."""
        array = self.constants.get(name)
        is_number = array is not None and array.size == 1 and array.ndim == 0
        return float(array.item()) if is_number and array.dtype != object else None  # type: ignore[union-attr]

    def matches(self, pattern: Any, name: str, found: Found) -> Iterator[Found]:
        if isinstance(pattern, str):
            if found.get(pattern, name) == name:
                yield {**found, pattern: name}
        elif not isinstance(pattern, tuple):
            if (value := self.number(name)) is not None and math.isclose(
                value, pattern, rel_tol=1e-6
            ):
                yield found
        elif (node := self.producers.get(name)) and node.op == pattern[0]:
            found = {**found, node.op: [*found.get(node.op, ()), node]}
            for inputs in (node.inputs, node.inputs[::-1])[: 1 + (node.op in _COMMUTING)]:
                if len(inputs) >= len(pattern) - 1:
                    yield from self._all(list(zip(pattern[1:], inputs)), found)

    def _all(self, pairs: list[tuple[Any, str]], found: Found) -> Iterator[Found]:
        if not pairs:
            yield found
        for each in self.matches(*pairs[0], found) if pairs else ():
            yield from self._all(pairs[1:], each)

    def last_axes(self, means: list[Node]) -> int | None:
        """The first axis, if each of these takes a mean from there to the last, and keeps them."""
        listed = set()
        for node in means:
            given = (
                self.constants.get(node.inputs[1]) if node.inputs[1:] else node.attrs.get("axes")
            )
            if given is None or not node.attrs.get("keepdims", 1):
                return None
            listed.add(tuple(sorted(np.ravel(given).tolist())))
        axes = listed.pop()
        return axes[0] if axes and not listed and axes == tuple(range(-len(axes), 0)) else None

    def rewritten(self, node: Node) -> list[Node]:
        self.producers |= dict.fromkeys(node.outputs, node)
        for pattern, rule in _RULES.get(node.op, ()) if node.outputs else ():
            for found in self.matches(pattern, node.outputs[0], {}):
                if nodes := rule(self, node, found):
                    self.producers |= {name: new for new in nodes for name in new.outputs}
                    return nodes
        return [node]


def _instead(node: Node, op: str, *inputs: str, **attrs: Any) -> Node:
    return replace(node, op=op, inputs=inputs, attrs=attrs)


def _norms(x: Any) -> Iterator[Any]:
    for square in (("Pow", x, 2), ("Mul", x, x)):
        root = ("Sqrt", ("Add", ("ReduceMean", square), "epsilon"))
        yield from (
            ("Div", x, root),
            ("Mul", x, ("Reciprocal", root)),
            ("Mul", x, ("Div", 1, root)),
        )


@_finds(*_norms(("Sub", "x", ("ReduceMean", "x"))), *_norms("x"))
def _norm(finder: _Finder, node: Node, found: Found) -> list[Node] | None:
    axis, epsilon = finder.last_axes(found["ReduceMean"]), finder.number(found["epsilon"])
    if axis is None or epsilon is None:
        return None
    op = "LayerNormalization" if "Sub" in found else "RMSNormalization"
    return [_instead(node, op, found["x"], axis=axis, epsilon=epsilon)]


def _gelus(curve: Any) -> list[Any]:
    gate = ("Add", curve, 1)
    return [
        ("Mul", ("Mul", a, b), c)
        for a, b, c in (("x", gate, 0.5), ("x", 0.5, gate), (gate, 0.5, "x"))
    ]


@_finds(*_gelus(("Erf", ("Div", "x", 2**0.5))), *_gelus(("Erf", ("Mul", "x", 0.5**0.5))))
def _gelu(finder: _Finder, node: Node, found: Found) -> list[Node]:
    return [_instead(node, "Gelu", found["x"])]


@_finds(
    *(
        pattern
        for cube in (("Pow", "x", 3), ("Mul", "x", ("Mul", "x", "x")))
        for pattern in _gelus(
            ("Tanh", ("Mul", ("Add", "x", ("Mul", cube, 0.044715)), (2 / math.pi) ** 0.5))
        )
    )
)
def _tanh_gelu(finder: _Finder, node: Node, found: Found) -> list[Node]:
    return [_instead(node, "Gelu", found["x"], approximate="tanh")]


@_finds(("MatMul", ("Where", ("IsNaN", "weights"), "fill", "weights"), "values"))
def _attention_without_nan_rows(finder: _Finder, node: Node, found: Found) -> list[Node] | None:
    softmax, fill = finder.producers.get(found["weights"]), finder.constants.get(found["fill"])
    if not softmax or softmax.op != "Softmax" or fill is None or fill.size != 1 or fill.ndim > 1:
        return None
    if fill.any() or softmax.attrs.get("axis", -1 if softmax.opset >= 13 else 1) != -1:
        return None
    return [_instead(node, "tvmcast.MatMulWithoutNaNRows", found["weights"], found["values"])]


@_finds(("Gather", ("DequantizeLinear", "codes", "scale"), "indices"))
def _lookup_of_codes(finder: _Finder, node: Node, found: Found) -> list[Node] | None:
    """Rows are looked up first, so that the table stays in bytes."""
    (decode,), scale = found["DequantizeLinear"], finder.constants.get(found["scale"])
    if scale is None or scale.size != 1 or decode.attrs.get("block_size"):
        return None
    rows = f"{node.outputs[0]} codes"
    return [
        replace(node, inputs=[found["codes"], found["indices"]], outputs=[rows]),
        replace(decode, inputs=[rows, *decode.inputs[1:]], outputs=node.outputs),
    ]


_DECODED = ("DequantizeLinear", "x", "scale", "zero"), ("DequantizeLinear", "weight", "scales")


@_finds(*((op, *_DECODED) for op in ("MatMul", "Gemm", "Conv")))
def _product_of_codes(finder: _Finder, node: Node, found: Found) -> list[Node] | None:
    """A product of two tensors that have just been decoded is one of their codes, rescaled."""
    names = ("zero", "scale", "weight", "scales")
    if not all(found[name] in finder.constants for name in names):
        return None
    zero, scale, weight, scales = (finder.constants[found[name]] for name in names)
    decoders, attrs, is_conv = found["DequantizeLinear"], node.attrs, node.op == "Conv"
    outputs = 0 if is_conv or attrs.get("transB") else 1
    by_output = scales.size == 1 or decoders[1].attrs.get("axis", 1) % weight.ndim == outputs
    is_plain = all(attrs.get(name, 1) == 1 for name in ("alpha", "beta", "group"))
    is_plain &= not attrs.get("transA") and (is_conv or weight.ndim == 2)
    is_plain &= not any(x.attrs.get(k) for x in decoders for k in ("block_size", "output_dtype"))
    are_bytes = zero.dtype.name in _BYTES and weight.dtype.name in _BYTES
    if not (are_bytes and is_plain and by_output and scale.size == 1):
        return None
    if weight.size > DEEPEST_SUM * weight.shape[outputs]:
        return None
    sums, codes = (f"{node.outputs[0]} {role}" for role in ("sums", "weight"))
    finder.constants[codes] = weight.T if attrs.get("transB") else weight
    operands = [found["x"], codes, found["zero"], *decoders[1].inputs[2:]]
    op = "ConvInteger" if is_conv else "MatMulInteger"
    rescaled = [sums, found["scale"], found["scales"], *node.inputs[2:]]
    return [
        Node(op, node.name, operands, [sums], attrs if is_conv else {}, node.opset),
        _instead(node, "tvmcast.Rescale", *rescaled, axis=1 if is_conv else -1),
    ]


def _with_nibbles_widened(graph: Graph) -> Graph:
    """Weights in 4 bits that are only ever decoded mean the same in 8."""
    read = {x for node in graph.nodes if node.op != "DequantizeLinear" for x in node.reads}
    widened = {
        name: array.astype(array.dtype.name.replace("4", "8"))
        for name, array in graph.constants.items()
        if array.dtype.name in ("int4", "uint4") and name not in read
    }
    return replace(graph, constants={**graph.constants, **widened})


def simplified(graph: Graph) -> Graph:
    """The graph with its layers found again, and without what no output needs."""
    graph = _with_nibbles_widened(spelled_out(graph))
    finder, nodes = _Finder(graph), []
    for node in graph.nodes:
        bodies = {name: simplified(x) for name, x in node.attrs.items() if isinstance(x, Graph)}
        nodes += finder.rewritten(replace(node, attrs={**node.attrs, **bodies}))
    nodes = needed(nodes, graph.outputs)
    read = {*graph.outputs, *(name for node in nodes for name in node.reads)}
    constants = {name: array for name, array in finder.constants.items() if name in read}
    return replace(graph, nodes=nodes, constants=constants)
