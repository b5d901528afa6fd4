"""A user's sample calls, and traces that take them."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tvmcast.compiler.backends.cpu import host
from tvmcast.compiler.build import dense_on_host, trace, weight_of
from tvmcast.compiler.frontends.torch.capture import structure
from tvmcast.compiler.frontends.torch.capture.calling import key_of
from tvmcast.compiler.frontends.torch.capture.structure import as_tensor
from tvmcast.compiler.frontends.torch.capture.tracing import AnyModel, Traced
from tvmcast.compiler.pipeline import Stages
from tvmcast.compiler.precision.calibration import Operands, Source
from tvmcast.compiler.progress import Progress
from tvmcast.passes.transforms.autocast import Precision
from tvmcast.runtime.errors import ArgumentError, TvmcastError
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.weights import new_serial
from tvmcast.runtime.policy import Policy
from tvmcast.runtime.torch_compat import pytree

InputsByTrace = dict[Traced, list[list[Any]]]


class Sample(NamedTuple):
    args: tuple[object, ...]
    kwargs: dict[str, object]


def tensors_in(value: object) -> list[torch.Tensor]:
    leaves: dict[str, object] = {}
    structure.take_apart(value, "", leaves)
    return [as_tensor(leaf, name, allows_gpu=True) for name, leaf in leaves.items()]


def listed(given: object, name: str) -> list[object]:
    if isinstance(given, torch.Tensor | Mapping | str) or not isinstance(given, Iterable):
        raise ArgumentError(
            f"{name}: expected a list of argument tuples, got {type(given).__name__}"
        )
    if not (samples := list(given)):
        raise ArgumentError(f"{name}: expected at least one sample, got none")
    return samples


def as_calls(given: Iterable[object]) -> list[Sample]:
    samples = [
        Sample((), dict(x))
        if isinstance(x, Mapping)
        else Sample(tuple(x) if isinstance(x, tuple | list) else (x,), {})
        for x in given
    ]
    return pytree.tree_map_only(structure.TENSORS, lambda x: as_tensor(x, "sample", True), samples)


def accepts(traced: Traced, sample: Sample) -> bool:
    """Whether the trace's `main`, which is the function that is measured, takes this call."""
    with contextlib.suppress(ArgumentError):
        shapes = [x.shape for x in traced.arguments.tensors(*sample)]
        traced.functions["main"].interface.constraints.check(shapes)
        return True
    return False


def traces_for(model: AnyModel, samples: Sequence[Sample], progress: Progress) -> list[Traced]:
    """Gives each sample a trace: the same one, if making the differing sizes symbolic works."""
    shapes = torch.export.ShapesCollection()
    for tensors in zip(*map(tensors_in, samples)):
        sizes = enumerate(zip(*(tensor.shape for tensor in tensors)))
        if varying := {axis: torch.export.Dim.DYNAMIC for axis, n in sizes if len(set(n)) > 1}:
            shapes[tensors[0]] = varying
    with contextlib.suppress(TvmcastError):
        is_exported = isinstance(model, torch.export.ExportedProgram)
        traced = trace(model, *samples[0], None if is_exported else shapes, progress)
        if all(accepts(traced, sample) for sample in samples):
            return [traced] * len(samples)
    traces: list[Traced] = []
    for sample in samples:
        known = next((traced for traced in traces if accepts(traced, sample)), None)
        traces.append(known or trace(model, *sample, None, progress))
    return traces


def inputs_by_trace(traces: Sequence[Traced], samples: Sequence[Sample]) -> InputsByTrace:
    found: InputsByTrace = {}
    for traced, sample in zip(traces, samples):
        found.setdefault(traced, []).append(traced.arguments.tensors(*sample))
    return found


def _operands(traced: Traced, sample: Sample) -> Operands:
    interface = traced.functions["main"].interface
    given = [dense_on_host(x) for x in traced.arguments.tensors(*sample)]
    sizes = interface.constraints.check([x.shape for x in given])
    inputs = list(map(arrays.as_array, given, traced.arguments.names))
    state = (dense_on_host(stored.tensor) for stored in traced.state.values())
    seed = [torch.tensor(0, device="cpu")] * interface.takes_seed
    return [*replace(interface, layouts=(), writes={}).memory(inputs, sizes), *state, *seed], sizes


def sources_of(
    traces: Sequence[Traced], samples: Sequence[Sample], policy: Policy, path: str = ""
) -> list[Source]:
    sources, serial, numbers = [], new_serial(), dict[object, int]()
    for traced in dict.fromkeys(traces):
        lowered = traced.functions["main"].lowered
        weights = [
            weight_of(x, (serial, numbers.setdefault(key_of(x), len(numbers))))
            for x in lowered.weights
        ]
        own = [_operands(traced, x) for each, x in zip(traces, samples) if each is traced]
        sources.append(
            Source(Stages(lowered.graph.inside(path), Precision(policy), host()), weights, own)
        )
    return sources
