"""Finds what no policy may round: masks, routers, and rotary rates, positions and tables.

Rounding suits learned weights, whose errors average out in a sum. An angle's error counts in
radians however large the angle is, and a mask's zeros would take the error of its -10000s. A
router's smallest error can choose another expert.
"""

import math
from collections import defaultdict
from collections.abc import Callable

from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import PARAMETERS, Graph, Node, topological
from tvmcast.passes.transforms.contraction import at_most
from tvmcast.runtime.core.dtypes import FLOATS

_MOVING = ops.VIEWS | {"cast", "concat", "copy", "enter", "gather", "pad", "result"}
CARRIES_MASKS = _MOVING | {"add", "maximum", "minimum", "mul", "neg", "scatter", "sub", "where"}
CARRIES_MASKS |= {"carried", "if", "item", "while"}
_PERIODIC = ("sin", "cos")
_PRODUCTS = {"attention", "attention_with_totals", "conv", "expert_matmul", "matmul"}
_PRODUCTS |= {"linear_recurrence", "recurrent"}
_MOST_COORDINATES = 4
"""A product of positions and rates sums over a position's coordinates, such as time and place."""
_BEYOND_LEARNED = 1e4
"""No learned weight is this large, and masks start here."""


def sources(node: Node) -> tuple[Node, ...]:
    """The operands whose values it reads."""
    return node.args[:1] if node.op == "result" else node.args


def _is_layer(node: Node) -> bool:
    is_shallow = node.op == "matmul" and at_most(node.args[0].shape[-1], _MOST_COORDINATES)
    return node.op in _PRODUCTS and not is_shallow


def _masks_of(node: Node) -> tuple[Node, ...]:
    """The operands that go into a softmax as they are."""
    if node.op == "softmax":
        return node.args
    return node.args[3:] if node.op in ("attention", "attention_with_totals") else ()


def _unmoved(node: Node) -> Node:
    while node.op in _MOVING - {"gather"}:
        node = node.args[0]
    return node


class Flows:
    """Where the values of a lowered graph go."""

    def __init__(self, graph: Graph) -> None:
        self._nodes, self._results = graph.nodes(), set(graph.results)
        self._static = graph.static_nodes()
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for node in self._nodes:
            for source in sources(node):
                self._readers[source].append(node)
        self.masks = self._masks()
        """Stored values, and what is made of them, on their way into a softmax."""
        layers = {node.origin.node for node in self._nodes if node.op in _PRODUCTS}
        masks = {node for node in self.masks if node.origin.node not in layers}
        kinds = {
            "takes stored values into a softmax": masks,
            "is a table, and no layer's weight": self._tables(),
            "keeps a recurrent state": {x for x in self._nodes if x.op == "linear_recurrence"},
            "chooses among experts": self._routers(),
        }
        kinds["is on the way to sin or cos"] = self._angles()
        self.reasons = {
            node.origin.node: reason
            for reason, nodes in kinds.items()
            for node in nodes
            if node.op not in PARAMETERS
        }
        """By name, the traced nodes that stay as they are, and why."""

    def _ending_in(
        self, is_end: Callable[[Node, Node], bool], via: Callable[[Node], bool]
    ) -> set[Node]:
        """The values that go nowhere but to a reader for which `is_end(value, reader)` holds."""
        found: set[Node] = set()
        for node in reversed(self._nodes):
            ends = (is_end(node, x) or (x in found and via(x)) for x in self._readers[node])
            if node not in self._results and all(ends):
                found.add(node)
        return found

    def _angles(self) -> set[Node]:
        """The values that lead to sin or cos. A layer counts only if it makes nothing else."""
        only = self._ending_in(lambda _, x: x.op in _PERIODIC, lambda x: not _is_layer(x))
        learned: set[Node] = set()
        for node in self._nodes:
            is_product_of_rates = node.op == "matmul" and not _is_layer(node)
            inherits = not is_product_of_rates and not learned.isdisjoint(sources(node))
            if inherits or _is_layer(node):
                learned.add(node)
        found = {node for node in self._nodes if node.op in _PERIODIC}
        for node in reversed(self._nodes):
            if node in found and not _is_layer(node):
                found.update(x for x in sources(node) if x in only or x not in learned)
        return found

    def _routers(self) -> set[Node]:
        """The values that lead to the experts' ids, back to the nearest layer and no further.

        What also leads to the experts' own input is the model's hidden state, and is left out.
        """
        mixtures = [node for node in self._nodes if node.op == "expert_matmul"]

        def floats_read(node: Node) -> list[Node]:
            return [] if _is_layer(node) else [x for x in sources(node) if x.dtype in FLOATS]

        def read(node: Node) -> tuple[Node, ...]:
            return () if _is_layer(node) else sources(node)

        hidden: set[Node] = set()
        found: set[Node] = set()
        for node in mixtures:
            # Earlier routers' scores are in the hidden state too, and have been found by now.
            hidden.update(topological(node.args[:1], hidden, floats_read))
            found.update(set(topological(node.args[2:], hidden, read)) - hidden)
        own = {node.origin.node for node in mixtures}
        return {x for x in found if x.dtype in FLOATS and x.origin.node not in own}

    def _masks(self) -> set[Node]:
        stored = {node for node in self._nodes if node.op == "weight"}
        # What such a layer adds to its product is its bias.
        weighted = {
            node.origin.node
            for node in self._nodes
            if node.op in _PRODUCTS and any(_unmoved(x).op == "weight" for x in node.args[:2])
        }
        for node in self._nodes:
            is_carried = node.op in CARRIES_MASKS and node.origin.node not in weighted
            carries = is_carried or node in self._static
            if carries and not stored.isdisjoint(sources(node)):
                stored.add(node)
        found = {x for node in self._nodes for x in _masks_of(node) if x in stored}
        for node in reversed(self._nodes):
            if node in found and node.op in CARRIES_MASKS:
                found.update(x for x in sources(node) if x in stored and x.dtype in FLOATS)
        return found

    def _tables(self) -> set[Node]:
        """Lookups whose rows are only tested, or only scale features as a table of cosines does."""

        def is_end(rows: Node, reader: Node) -> bool:
            if reader.op == "mul":
                other = reader.args[reader.args[0] is rows]
                is_computed = other not in self._static and _unmoved(other).op != "gather"
                return is_computed and other.shape[-1:] == rows.shape[-1:]
            return reader.dtype not in FLOATS

        found = self._ending_in(is_end, lambda x: x.op in _MOVING)
        return {node for node in found if node.op == "gather" and node.args[0] in self._static}


def is_no_weight(x: Node) -> Node:
    """Whether the values show a mask: 0 and one other number, or any that is huge or not finite."""
    flat = ops.reshape(ops.cast(x, "float32"), [x.numel])
    is_zero = ops.apply("eq", flat, 0.0)
    low = ops.reduce("minimum", ops.where(is_zero, math.inf, flat), [0])
    high = ops.reduce("maximum", ops.where(is_zero, -math.inf, flat), [0])
    has_zero = ops.apply("eq", ops.reduce("minimum", ops.apply("abs", flat), [0]), 0.0)
    is_learned = ops.apply("lt", ops.apply("maximum", ops.apply("neg", low), high), _BEYOND_LEARNED)
    is_binary = ops.apply("and", has_zero, ops.apply("eq", low, high))
    return ops.apply("or", is_binary, ops.apply("not", is_learned))
