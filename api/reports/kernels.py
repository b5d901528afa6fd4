"""Each call of a kernel, with the model's own ops that it computes and the calls that it reads."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tvmcast.passes.ir import cost, ops
from tvmcast.passes.ir.graph import Graph, Node, TensorType
from tvmcast.passes.transforms import fusion
from tvmcast.passes.transforms.contraction import as_stored
from tvmcast.runtime.core.dtypes import HALVES, ITEMSIZE
from tvmcast.runtime.core.origin import Origin
from tvmcast.runtime.core.symbolic import Size, estimate

_ROUNDING = ("quantize_rows", "round_rows")


class Step(NamedTuple):
    """A traced op inside a kernel, or a cast that narrows a value to `cast_to`."""

    origin: Origin
    cast_to: str | None


@dataclass(eq=False)
class KernelCall:
    name: str
    origin: Origin
    graph: Graph
    weights: list[Node]
    sources: list[tuple["KernelCall | str", TensorType]] = field(default_factory=list)
    """What it reads: another call's result, or the input with that name."""
    outputs: list[TensorType] = field(default_factory=list)
    """Those of its results that the model gives."""

    @functools.cached_property
    def computed(self) -> list[Node]:
        free = ops.VIEWS | ops.SOURCES | {"input", "item", "side_by_side", "together"}
        return [node for node in self.graph.nodes() if node.op not in free]

    @functools.cached_property
    def flops(self) -> Size:
        return cost.flops(self.graph)

    @property
    def weight_bytes(self) -> int:
        return sum(estimate(x.numel) * ITEMSIZE[x.dtype] for x in self.weights)

    @property
    def precision(self) -> str:
        """That of its largest weight if it has a matrix, and else that of its result."""
        matrices = [x for x in self.weights if sum(n != 1 for n in x.shape) > 1]
        if not matrices:
            return self.graph.results[0].dtype
        largest = max(matrices, key=lambda x: estimate(x.numel)).dtype
        if largest != "int32":
            return largest
        if any(node.op == "gemm" for node in self.computed):
            return "bfloat16"
        is_product = any(node.op.endswith(("gemm", "product", "terms")) for node in self.computed)
        has_steps = any(x.dtype == "uint16" for x in matrices)
        return "codes" if not is_product else "int4" if has_steps else "int8"

    def steps(self) -> list[Step]:
        def step(node: Node) -> Step:
            narrows = node.op == "cast" and node.dtype in HALVES
            cast_to = "int8" if node.op in _ROUNDING else node.dtype if narrows else None
            return Step(node.origin, cast_to)

        # These are made for the next op's kernel, and would show that op here.
        shown = (x for x in self.computed if x.op != "copy" and as_stored(x) is x)
        return list(dict.fromkeys(map(step, shown))) or [Step(self.origin, None)]


def calls_in(graph: Graph) -> list[KernelCall]:
    """For a graph that is ready to be fused, in the order in which they run."""
    results, extracted = fusion.kernels_in(graph)
    calls = {
        root: KernelCall(call.attrs["kernel"], call.origin, kernel, weights)
        for root, (kernel, call) in extracted.items()
        for weights in [[x for x in call.args if x.op == "weight"]]
    }

    @functools.cache
    def makers(node: Node) -> tuple[KernelCall | str, ...]:
        """A branch or a loop passes on all that enters it."""
        if node in calls or node.op == "input":
            return (calls.get(node) or node.attrs["name"],)
        return tuple(dict.fromkeys(itertools.chain.from_iterable(map(makers, node.args))))

    def made(nodes: tuple[Node, ...]) -> Iterator[tuple[KernelCall | str, TensorType]]:
        return ((maker, node.types[0]) for node in nodes for maker in makers(node))

    for root, (_, call) in extracted.items():
        calls[root].sources += made(call.args)
    for maker, kind in made(results):
        if isinstance(maker, KernelCall):
            maker.outputs.append(kind)
    return list(calls.values())
