"""Runs a graph on many samples a few ops at a time, with only those ops' weights in memory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from tvmcast.compiler.backends.cpu import host
from tvmcast.compiler.pipeline import Stages
from tvmcast.compiler.progress import Progress
from tvmcast.passes.ir import control, ops
from tvmcast.passes.ir.graph import Graph, Node, topological
from tvmcast.passes.transforms.autocast import Precision
from tvmcast.runtime.core.origin import Origin
from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.execution.program import Instance, Program
from tvmcast.runtime.execution.weights import Weight
from tvmcast.runtime.torch_compat import read_address


class Subgraph:
    """Some nodes as a function of others, built for this CPU with every product in floats."""

    def __init__(
        self, inputs: Sequence[Node], results: Sequence[Node], weights: Mapping[Node, Weight]
    ) -> None:
        # With no names or origins of its own, a repeated layer finds its code in the cache.
        new: dict[Node, Node] = {}
        read = [x for x in topological(results, stop=set(inputs)) if x.op == "weight"]
        for op, nodes in (("input", inputs), ("weight", read)):
            for x in nodes:
                new[x] = Node(op, (), x.shape, x.dtype, {"name": f"x{len(new)}"}, Origin())
        params = tuple(new.values())
        for x in topological(results, stop=new):
            if x not in new:
                attrs = {name: value for name, value in x.attrs.items() if name != "tier"}
                new[x] = replace(x, args=tuple(map(new.get, x.args)), attrs=attrs, origin=Origin())  # type: ignore[arg-type]
        graph = Graph(params, tuple(new[x] for x in results))
        executable = Stages(graph, Precision(None), host()).build(host(), Progress())
        main, _ = executable.with_weights([weights[x] for x in read])
        self._instance, self._results = Instance(Program({"main": main})), main.plan.outputs

    def __call__(
        self, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]
    ) -> list[torch.Tensor]:
        """`inputs` are dense."""
        results = [
            torch.empty([evaluate(n, sizes) for n in shape], dtype=getattr(torch, dtype))
            for _, shape, dtype in self._results
        ]
        self._instance.run("main", sizes, list(map(read_address, (*inputs, *results))))
        return results


class Call(NamedTuple):
    values: dict[Node, torch.Tensor]
    """At first the graph's inputs, and then whatever later steps will read."""
    sizes: Mapping[str, int]


class Stepper:
    def __init__(self, graph: Graph, weights: Mapping[Node, Weight], calls: Sequence[Call]) -> None:
        self.weights, self._calls = weights, calls
        cheap = ops.VIEWS | ops.SOURCES
        computed = (x for x in control.steps(graph.results) if x.op not in cheap and not x.further)
        self._storable = set(computed) - graph.static_nodes()

    def values(self, wanted: Sequence[Node], later: Iterable[Node]) -> list[list[torch.Tensor]]:
        """For each call, the values of `wanted`. It keeps only what those of `later` need."""
        known = set(self._calls[0].values)
        order = topological(wanted, stop=known)
        reached = known | self._storable.intersection(order)
        needed = set(topological(later, stop=reached)) & reached
        inputs = [x for x in order if x in known]
        kept = [x for x in order if x in needed and x not in known]
        function, found = Subgraph(inputs, [*kept, *wanted], self.weights), []
        for values, sizes in self._calls:
            results = function([values[x] for x in inputs], sizes)
            values.update(zip(kept, results))
            for node in known - needed:
                del values[node]
            found.append(results[len(kept) :])
        return found
