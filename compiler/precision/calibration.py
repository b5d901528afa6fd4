"""Rounds a model's weights layer by layer, by what its samples give each layer."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from tvmcast.compiler.pipeline import Stages
from tvmcast.compiler.precision import feedback, summaries
from tvmcast.compiler.precision.feedback import Feedback, feedback_for, moments_of
from tvmcast.compiler.precision.stepping import Call, Stepper, Subgraph
from tvmcast.compiler.progress import Progress
from tvmcast.compiler.rounded import RoundedWeights
from tvmcast.passes.ir import control, ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.transforms import codes
from tvmcast.passes.transforms.layers import Layer, layer_of
from tvmcast.passes.transforms.quantize import weight_names
from tvmcast.runtime.core.symbolic import estimate
from tvmcast.runtime.execution.weights import Weight

# A large image has far more windows than its moments need.
_MOST_VALUES = 1 << 24
Operands = tuple[Sequence[torch.Tensor], Mapping[str, int]]
"""The tensors of a call, and its symbolic sizes."""
_Inputs = list[list[torch.Tensor]]
"""Batches of a layer's rows, each with any experts that they name."""


class Source(NamedTuple):
    """A graph, and the samples that it takes."""

    stages: Stages
    weights: Sequence[Weight]
    samples: Sequence[Operands] = ()


class _Matrix(NamedTuple):
    layer: Layer
    pattern: str
    weights: Mapping[Node, Weight]

    @property
    def depth(self) -> int:
        return estimate(self.layer.matrix.shape[-1])

    @property
    def size(self) -> int:
        return estimate(self.layer.matrix.numel)


def _inputs_of(layer: Layer) -> list[Node]:
    """The rows, and any experts that they name."""
    assert layer.rows is not None
    rows, count = layer.rows, layer.rows.shape[0]
    step = (estimate(rows.numel) // _MOST_VALUES | 1) if layer.conv else 1
    rows = ops.narrow(rows, 0, 0, (count + step - 1) // step, step)
    return [ops.cast(rows, "float32"), *filter(None, [layer.ids])]


class _Walk:
    """One graph's matrices by their keys, and their inputs as they are asked for."""

    def __init__(self, source: Source, store: RoundedWeights) -> None:
        *_, graph = source.stages.history(until="quantize").values()
        weights = [*source.weights, *source.stages.scale_weights()]
        checksums = dict(zip(weight_names(graph), store.checksums(graph, weights)))
        inputs = [x for x in graph.params if x.op == "input"]
        calls = [Call(dict(zip(inputs, given)), sizes) for given, sizes in source.samples]
        by_node = dict(zip((x for x in graph.params if x.op == "weight"), weights))
        self._stepper = Stepper(graph, by_node, calls)
        self.matrices: dict[str, _Matrix] = {}
        """In the order of their last uses."""
        self.uses: dict[str, list[list[Node]]] = defaultdict(list)
        """The inputs of each use. Linear layers that read the same value share them."""
        shared: dict[Node, list[Node]] = {}
        for node in (x for x in control.steps(graph.results) if "tier" in x.attrs):
            key = (layer := layer_of(node)).key(checksums)
            if layer.rows is None:
                self.matrices.setdefault(key, _Matrix(layer, node.origin.pattern, by_node))
                continue
            self.matrices.pop(key, None)
            self.matrices[key] = _Matrix(layer, node.origin.pattern, by_node)
            read = node.args[0] if (node.op, node.attrs["weight"]) == ("matmul", 1) else node
            self.uses[key] += [shared.setdefault(read, _inputs_of(layer))] * bool(calls)

    def inputs(self, key: str, later: Iterable[str]) -> _Inputs:
        if not (uses := self.uses[key]):
            return []
        needed = [x for other in later for use in self.uses[other] for x in use]
        values = self._stepper.values([x for use in uses for x in use], needed)
        size = len(uses[0])
        return [each[at : at + size] for each in values for at in range(0, len(each), size)]


def _turns(
    sources: Sequence[Source], store: RoundedWeights, progress: Progress
) -> Iterator[tuple[dict[str, _Matrix], _Inputs]]:
    """Yields the matrices that read the same inputs, with those, in the model's order."""
    walks, done = [_Walk(source, store) for source in sources], set(store.keys())
    waiting = {k: x for walk in walks for k, x in walk.matrices.items() if k not in done}
    progress.start("calibrating", sum(x.size for x in waiting.values()), is_long=True)
    while waiting:
        first, *others = waiting
        has_rows = any(walk.uses[first] for walk in walks)
        alike = (k for k in others if all(walk.uses[k] == walk.uses[first] for walk in walks))
        matrices = {key: waiting.pop(key) for key in (first, *(alike if has_rows else ()))}
        yield matrices, [batch for walk in walks for batch in walk.inputs(first, waiting)]
        progress.advance(sum(x.size for x in matrices.values()))


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """Sets aside the caller's modes, as kernels read PyTorch's results as float32 on the host."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
        yield


def _moments(matrix: _Matrix, inputs: _Inputs) -> torch.Tensor:
    """Empties `inputs` as it goes."""
    return moments_of((inputs.pop()[0] for _ in range(len(inputs))), matrix.depth)


def _by_expert(matrix: _Matrix, inputs: _Inputs) -> Iterator[Feedback]:
    for expert in range(estimate(matrix.layer.matrix.shape[0])):
        chosen = (rows[(ids == expert).any(1)] for rows, ids in inputs)
        yield feedback_for(moments_of(chosen, matrix.depth), matrix.layer.block)


def _round(key: str, matrix: _Matrix, feedbacks: Iterable[Feedback], store: RoundedWeights) -> None:
    layer = matrix.layer
    scaled = codes.in_units(layer.matrix, layer.tier, layer.block, layer.in_pairs)
    values, scales = Subgraph([], scaled, matrix.weights)([], {})
    if scales.isfinite().all():
        pairs = zip(values.split(estimate(layer.matrix.shape[-2])), feedbacks)
        strips = [x for pair in pairs for x in feedback.rounded(*pair, layer.tier)]
        store.add(f"{key}_scales", scales.numpy())
        for name in strips[0]:
            store.add(f"{key}_{name}", torch.cat([x[name] for x in strips]).numpy())


@_plainly()
def calibrate(
    sources: Sequence[Source], store: RoundedWeights, progress: Progress
) -> RoundedWeights:
    """Adds the matrices that `store` lacks. With no samples, it goes by the policy's moments."""
    policy = sources[0].stages.precision.policy
    for matrices, inputs in _turns(sources, store, progress):
        first = next(iter(matrices.values()))
        summary = policy and first.layer.rows and policy.moments.get(first.pattern)
        if inputs and first.layer.ids:
            feedbacks: Iterable[Feedback] = _by_expert(first, inputs)
        elif summary and not inputs:
            moments = summaries.moments_from(summary, first.depth, first.pattern)
            feedbacks = itertools.repeat(feedback_for(moments, first.layer.block))
        elif inputs or (first.layer.tier == "int4" and first.layer.in_pairs):
            # Even with no rows to go by, a search finds better grids, though only among those that
            # can be multiplied. A table of positions needs the others.
            feedbacks = itertools.repeat(feedback_for(_moments(first, inputs), first.layer.block))
        else:
            continue
        for key, matrix in matrices.items():
            _round(key, matrix, feedbacks, store)
        del feedbacks, inputs[:]
    return store


@_plainly()
def summarised(sources: Sequence[Source], progress: Progress) -> dict[str, str]:
    """A policy's `moments`."""
    found: dict[str, str] = {}
    for matrices, inputs in _turns(sources, RoundedWeights(), progress):
        if inputs and not (first := next(iter(matrices.values()))).layer.ids:
            rows = sum(len(batch[0]) for batch in inputs)
            summary = summaries.summary_of(_moments(first, inputs), rows)
            found |= {matrix.pattern: summary for matrix in matrices.values()}
    return found
