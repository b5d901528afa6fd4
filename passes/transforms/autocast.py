"""Inserts the casts that a policy needs.

The lowering marks each float result of an ATen op with a `result` binding, and the bindings that
share its origin are that op's body. This pass settles each marker's dtype as PyTorch's autocast
would. Widening needs no cast, because every op reads 16-bit operands as they are, and a value is
narrowed once however many ops read it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tvmcast.passes.ir import control, cost, ops
from tvmcast.passes.ir.graph import CONTROL, PARAMETERS, Graph, Node, coming_from
from tvmcast.passes.transforms.attention import in_integers
from tvmcast.passes.transforms.layers import weight_operand
from tvmcast.passes.transforms.non_weights import CARRIES_MASKS, Flows, is_no_weight
from tvmcast.passes.transforms.overflow import Cures
from tvmcast.passes.transforms.prequantised import is_widening
from tvmcast.runtime.core.dtypes import FLOATS, HALVES, NARROW_FLOATS, widest
from tvmcast.runtime.core.origin import Origin
from tvmcast.runtime.core.symbolic import at_least
from tvmcast.runtime.errors import PolicyError
from tvmcast.runtime.policy import INTEGER_TIERS, Policy

# No product of 16-bit activations gets this low: such a value is a mask, like `finfo.min`.
MASK_THRESHOLD = -1e30
_WEIGHT_OPERANDS: dict[str, tuple[int, ...]] = {"matmul": (0, 1), "gather": (0,)}
_WEIGHT_OPERANDS |= dict.fromkeys(["conv", "expert_matmul", "recurrent"], (1,))
# Below this, nearly every element of a weight would be a float16 subnormal.
_SMALLEST_USEFUL = 2.0**-14


class Decision(NamedTuple):
    """The precision that one result of one ATen op was given."""

    origin: Origin
    dtype: str
    reason: str


@dataclass
class Precision:
    """What the pass is told, and what it decided."""

    policy: Policy | None
    observes: bool = False
    """Whether each value that an op computes becomes a further result."""
    kept_wide: set[str] = field(default_factory=set)
    """Traced nodes whose weights do not fit their tier, or are masks by their values."""
    calibrated: str | None = None
    """The attribute by which `quantize` finds the layers that were calibrated."""
    decisions: list[Decision] = field(default_factory=list)
    observed: list[Decision] = field(default_factory=list)
    casts: set[str] = field(default_factory=set)
    """Traced nodes that narrow an activation as they read it."""
    narrow_weights: set[str] = field(default_factory=set)
    """Traced nodes that compute in float32 on weights that are stored in 16 bits."""
    tiers: dict[str, str] = field(default_factory=dict)
    """The integer tier of each traced node whose weights become codes."""
    scales: list[tuple[float, ...]] = field(default_factory=list)
    """The values of the weights that the pass appended, which are the policy's channel scales."""
    measured: list[list[str]] = field(default_factory=list)
    """For each result that the pass appended, the traced nodes whose weight it is the range of.

    It is infinite for a mask."""

    def is_low(self, decision: Decision) -> bool:
        name = decision.origin.node
        return decision.dtype in HALVES or name in self.narrow_weights or name in self.tiers

    def low_share(self, lowered: Graph) -> float:
        flops = cost.flops_by_op(lowered)
        low = {decision.origin.node for decision in self.decisions if self.is_low(decision)}
        return sum(flops[name] for name in low) / (flops.total() or 1)

    def learn(self, ranges: list[float]) -> bool:
        """Takes the measured weight ranges, and returns whether the pass must run again."""
        known = len(self.kept_wide)
        for nodes, largest in zip(self.measured, ranges):
            vanishes = self.policy and self.policy.storage != "activations" and largest != 0
            if largest > NARROW_FLOATS["float16"] or (vanishes and largest < _SMALLEST_USEFUL):
                self.kept_wide.update(nodes)
        return len(self.kept_wide) > known


def promoted(operands: list[Node]) -> str:
    """PyTorch's float promotion, in which a 0-dim tensor yields to any other."""
    floats = [node for node in operands if node.dtype in FLOATS]
    return widest([node.dtype for node in [n for n in floats if n.rank] or floats])


def _largest_finite(x: Node) -> Node:
    magnitude = ops.apply("abs", ops.reshape(x, [x.numel]))
    finite = ops.where(ops.apply("lt", magnitude, math.inf), magnitude, 0)
    return ops.reduce("maximum", finite, [0])


def _infinite_if_no_weight(x: Node) -> Node:
    return ops.where(is_no_weight(x), ops.full((), math.inf, "float32"), 0.0)


def _stored(weight: Node) -> Node:
    while weight.op in ("permute", "result"):
        weight = weight.args[0]
    return weight


def _computes(marker: Node) -> bool:
    """Whether the op is more than a view of its operand."""
    value = marker.args[0]
    while value.op in ops.VIEWS:
        value = value.args[0]
    return value.op not in PARAMETERS and value.origin.node == marker.origin.node


class _Autocast:
    def __init__(self, graph: Graph, precision: Precision) -> None:
        self.precision = precision
        self.policy = precision.policy
        self.low = self.policy.dtype if self.policy else "float32"
        self.low = "float16" if self.low in INTEGER_TIERS else self.low
        self.scales: dict[tuple[float, ...], Node] = {}
        """The weight that holds some channel scales. Layers that share it share their input too."""
        self.scales_for: dict[Node, tuple[float, ...]] = {}
        self.rounds_activations = bool(self.policy and self.policy.storage == "activations")
        self.narrowed: dict[Node, Node] = {}
        self.measured: dict[tuple[Callable[[Node], Node], Node], list[Origin]] = {}
        """For a way to measure and a weight, the ops that stay float32 if it does not fit."""
        self.observed: list[Node] = []
        self.observable = set(control.steps(graph.results) if precision.observes else ())
        """A value inside a branch or a loop cannot be a result."""
        self.rules: dict[Origin, tuple[str, str]] = {}
        self.flows = Flows(graph)
        self.weights: set[Node] = set()
        self.masks: set[Node] = set()
        self.static = static = graph.static_nodes()
        quantised: set[Node] = set()
        for node in graph.nodes():
            sources = node.args[:1] if node.op == "result" else node.args
            is_decoded = is_widening(node) or self.is_large_lookup(node)
            if node in static and (is_decoded or not quantised.isdisjoint(sources)):
                # It is made from integers, and so is not worth rounding again.
                quantised.add(node)
            elif node in static and (node.op == "weight" or not self.weights.isdisjoint(sources)):
                self.weights.add(node)
            literal = node.attrs.get("value")
            too_large = isinstance(literal, float) and (
                NARROW_FLOATS.get(self.low, math.inf) < abs(literal) < math.inf
            )
            if too_large or (node.op in CARRIES_MASKS and not self.masks.isdisjoint(sources)):
                self.masks.add(node)
        products = (x for x in graph.nodes() if x.op == "matmul" and x.args[1] in self.weights)
        self.heads = {(_stored(x.args[1]), self.rule(x.origin)[0]): x for x in products}
        """By weight and rule, a layer that multiplies by it."""
        self.cures = None
        if self.policy and self.policy._guards and not precision.observes:
            self.cures = Cures(graph, lambda at: self.rule(at)[0] == "low" or at.op.endswith("_"))

    def rule(self, origin: Origin) -> tuple[str, str]:
        if self.policy is None:
            return "follow", "as traced"
        if origin.is_exempt:
            return "traced", "the model turns autocast off here"
        if origin.node in self.flows.reasons:
            return "traced", self.flows.reasons[origin.node]
        if origin.node in self.precision.kept_wide:
            return "fp32", f"a weight does not fit {self.policy.dtype}, or is a mask"
        if origin not in self.rules:
            rule, reason = self.policy._decide(origin)
            # From here on "low" means 16 bits.
            tier = self.policy.dtype if self.policy.dtype in INTEGER_TIERS else "low"
            self.rules[origin] = {"low": tier, "fp16": "low"}.get(rule, rule), reason
        return self.rules[origin]

    def marked(self, node: Node, args: tuple[Node, ...], tier: str) -> Node:
        """Leaves the tier on an op for `quantize`, which runs once the layouts are settled."""
        new = ops.retyped(node, args)
        is_folded = node in self.static and not self.is_large_lookup(node)
        at = None if is_folded else weight_operand(node, self.weights)
        if at is None or node.dtype not in FLOATS or self.policy is None:
            return in_integers(new) if node.op == "matmul" and args[0].op == "softmax" else new
        self.precision.tiers[node.origin.node] = tier
        self.measure(_infinite_if_no_weight, args[at], node)
        if (node.op, at) == ("matmul", 1) and (scales := self.scales_of(node)):
            by_output = ops.mul(ops.transposed(args[1]), scales)
            new = new.with_args(ops.mul(args[0], ops.div(1.0, scales)), ops.transposed(by_output))
        marks = {"tier": tier, "weight": at, "fixed": node in self.static}
        new = replace(new, attrs={**new.attrs, **marks})
        head = self.heads.get((_stored(node.args[0]), tier)) if node.op == "gather" else None
        if head and head.args[0].shape[-1] == node.shape[-1] and (scales := self.scales_of(head)):
            # A tied table is stored once, and so with the scales of the layer that shares it.
            return ops.div(ops.retyped(new, (ops.mul(args[0], scales), *args[1:])), scales)
        return new

    def scales_of(self, matmul: Node) -> Node | None:
        """The weight that holds the channel scales of its input, if it has any."""
        assert self.policy
        x, pattern, known = matmul.args[0], matmul.origin.pattern, self.policy.scales
        values = known.get(pattern) or known.get(f"{pattern.rpartition(':')[0]}:{x.shape[-1]}")
        if values and len(values) != x.shape[-1]:
            raise PolicyError(
                f"the policy has {len(values)} scales for {pattern!r}, which has "
                f"{x.shape[-1]} input channels. It was fitted to another model"
            )
        if not values:
            return None
        if (values := self.scales_for.setdefault(x, values)) not in self.scales:
            name = {"name": f"scales{len(self.scales)}"}
            self.scales[values] = Node("weight", (), x.shape[-1:], "float32", name)
            # A power of two changes no code, and keeps the quotients from overflowing.
            factor = 2.0 ** -math.floor(math.log2(min(values)))
            self.precision.scales.append(tuple(value * factor for value in values))
        return self.scales[values]

    def measure(self, how: Callable[[Node], Node], weight: Node, reader: Node) -> None:
        # The order does not matter, and reading a transposed weight would miss the cache.
        while weight.op == "permute":
            weight = weight.args[0]
        if weight.numel != 0:
            self.measured.setdefault((how, weight), []).append(reader.origin)

    def is_large_lookup(self, node: Node) -> bool:
        """Whether these rows of a table would take more room as floats than all of it as codes."""
        is_coded = node.op == "gather" and self.rule(node.origin)[0] in INTEGER_TIERS
        return is_coded and at_least(2 * node.numel, node.args[0].numel)

    def saturation(self, traced: Node) -> float:
        return 0.0 if traced in self.masks else MASK_THRESHOLD

    def guard(self, traced: Node, narrower: Node) -> str | None:
        if self.cures is None or traced in self.static:
            return None
        return self.cures.of(traced, narrower.origin)

    def narrow(self, traced: Node, value: Node, reader: Node) -> Node:
        if value.dtype not in FLOATS or value.dtype in ("float64", self.low):
            return value
        is_attention = "scaled_dot_product" in reader.origin.op
        if is_attention and traced in self.flows.masks:
            return value
        if traced in self.weights and not is_attention and self.low == "float16":
            self.measure(_largest_finite, value, reader)
        if traced in self.weights and reader.op == "gather":
            self.measure(_infinite_if_no_weight, value, reader)
        if traced not in self.static:
            self.precision.casts.add(reader.origin.node)
        if value not in self.narrowed:
            self.narrowed[value] = ops.cast(
                value, self.low, self.saturation(traced), self.guard(traced, reader)
            )
        return self.narrowed[value]

    def rounds_operand(self, product: Node) -> bool:
        """Whether the activation that meets a narrow weight is narrowed too."""
        is_dense = product.op == "matmul" or product.attrs.get("groups") == 1
        return is_dense and self.policy is not None and self.policy.storage == "operands"

    def visit(self, node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "enter":
            return ops.retyped(node, args)
        if node.op in (*CONTROL, "carried", "tir"):
            # Both branches, every round of a loop, and a PrimFunc's buffers have fixed dtypes.
            return node.with_args(*(ops.cast(x, old.dtype) for x, old in zip(args, node.args)))
        rule, reason = self.rule(node.origin)
        operands = list(args)
        if rule in INTEGER_TIERS and node.op == "attention":
            return in_integers(ops.retyped(node, args))
        if rule in INTEGER_TIERS and node.op in _WEIGHT_OPERANDS:
            return self.marked(node, args, rule)
        if rule == "low" and self.rounds_activations:
            for at, traced in enumerate(node.args):
                enters = traced.op in PARAMETERS or traced.origin.node != node.origin.node
                if enters and (node.op != "result" or at == 0):
                    operands[at] = self.narrow(traced, args[at], node)
        elif rule == "low":
            for at in _WEIGHT_OPERANDS.get(node.op, ()):
                if node.args[at] in self.weights and args[at].dtype == "float32":
                    operands[at] = self.narrow(node.args[at], args[at], node)
                    self.precision.narrow_weights.add(node.origin.node)
                    if at == 1 and self.rounds_operand(node):
                        operands[0] = self.narrow(node.args[0], args[0], node)
        if node.op != "result":
            return ops.retyped(node, tuple(operands))
        dtype = self.result_dtype(node, operands[1:], rule)
        if node.origin.node in self.precision.tiers:
            reason += f", with weights in {rule}"
        elif rule in INTEGER_TIERS:
            reason += f", but has no weight that can be {rule}"
        elif node.origin.node in self.precision.narrow_weights:
            reason += f", with weights in {self.low}"
        elif node.attrs["typing"] == "fixed":
            reason = "has a dtype of its own"
        self.precision.decisions.append(Decision(node.origin, dtype, reason))
        if dtype == node.dtype:
            value = ops.cast(operands[0], dtype, guard=node.attrs.get("guard"))
        else:
            guard = self.guard(node, node) if dtype == self.low else None
            value = ops.cast(operands[0], dtype, self.saturation(node), guard)
        if node in self.observable and node not in self.static and _computes(node):
            self.observed.append(value)
            self.precision.observed.append(self.precision.decisions[-1])
        return value

    def result_dtype(self, marker: Node, operands: list[Node], rule: str) -> str:
        typing = marker.attrs["typing"]
        is_fixed = rule == "traced" or typing == "fixed" or marker.dtype == "float64"
        if is_fixed or not self.rounds_activations:
            return marker.dtype
        floats = [node.dtype for node in operands if node.dtype in FLOATS]
        match rule:
            case "low":
                return self.low
            case "fp32" | "int8" | "int4":
                return "float32"
            case "widest":
                return widest(floats)
            case _:
                return floats[0] if typing == "first" else promoted(operands)


def autocast(graph: Graph, precision: Precision) -> Graph:
    """Applies the policy. Whether each weight fits its tier is measured in an extra result."""
    precision.decisions, precision.observed = [], []
    precision.casts, precision.narrow_weights = set(), set()
    precision.tiers, precision.scales = {}, []
    state = _Autocast(graph, precision)
    mapped = graph.map(state.visit)
    results = []
    for value, traced in zip(mapped.results, graph.results):
        with coming_from(value.origin):
            results.append(ops.cast(value, traced.dtype))
    results += state.observed
    for (how, weight), readers in state.measured.items():
        with coming_from(readers[0]):
            results.append(how(weight))
    precision.measured = [[x.node for x in readers] for readers in state.measured.values()]
    params = (*graph.params, *state.scales.values())
    attrs = {"calibrated": precision.calibrated} if precision.calibrated else {}
    return Graph(params, tuple(results), {"num_ranges": len(state.measured), **attrs})
