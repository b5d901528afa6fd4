"""Builds a model under one policy after another, and measures each."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tvmcast.compiler.backends.cpu import host
from tvmcast.compiler.build import build, trace
from tvmcast.compiler.frontends.torch.capture import structure
from tvmcast.compiler.frontends.torch.capture.structure import as_tensor
from tvmcast.compiler.frontends.torch.capture.tracing import AnyModel, Traced
from tvmcast.compiler.precision.measures import copied, relative_error
from tvmcast.compiler.progress import Progress
from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.core.trials import Trial
from tvmcast.runtime.errors import ArgumentError, TvmcastError
from tvmcast.runtime.policy import Policy
from tvmcast.runtime.torch_compat import pytree

_TIMED_CALLS = 3
Metric = Callable[[Any, Any], float]
Score = Callable[[Callable[..., Any]], float]


class _Sample(NamedTuple):
    args: tuple[object, ...]
    kwargs: dict[str, object]


def _tensors(value: object) -> list[torch.Tensor]:
    leaves: dict[str, object] = {}
    structure.take_apart(value, "", leaves)
    return [as_tensor(leaf, name) for name, leaf in leaves.items()]


def _default_metric(actual: object, expected: object) -> float:
    return relative_error(_tensors(actual), _tensors(expected))


def _samples(given: Iterable[object]) -> list[_Sample]:
    if isinstance(given, torch.Tensor | Mapping) or not isinstance(given, Iterable):
        raise ArgumentError(
            f"samples: expected a list of argument tuples, got {type(given).__name__}"
        )
    samples = [
        _Sample((), dict(x))
        if isinstance(x, Mapping)
        else _Sample(tuple(x) if isinstance(x, tuple | list) else (x,), {})
        for x in given
    ]
    if not samples:
        raise ArgumentError("samples: expected at least one, got none")
    return samples


def _accepts(traced: Traced, sample: _Sample) -> bool:
    """Whether the trace's `main`, which is the function that is measured, takes this call."""
    with contextlib.suppress(ArgumentError):
        shapes = [x.shape for x in traced.arguments.tensors(*sample)]
        traced.functions["main"].interface.constraints.check(shapes)
        return True
    return False


def _trace(model: AnyModel, samples: Sequence[_Sample], progress: Progress) -> list[Traced]:
    """Gives each sample a trace: the same one, if making the differing sizes symbolic works."""
    shapes = torch.export.ShapesCollection()
    for tensors in zip(*map(_tensors, samples)):
        sizes = enumerate(zip(*(tensor.shape for tensor in tensors)))
        if varying := {axis: torch.export.Dim.DYNAMIC for axis, n in sizes if len(set(n)) > 1}:
            shapes[tensors[0]] = varying
    with contextlib.suppress(TvmcastError):
        is_exported = isinstance(model, torch.export.ExportedProgram)
        traced = trace(model, *samples[0], None if is_exported else shapes, progress)
        if all(_accepts(traced, sample) for sample in samples):
            return [traced] * len(samples)
    traces: list[Traced] = []
    for sample in samples:
        known = next((traced for traced in traces if _accepts(traced, sample)), None)
        traces.append(known or trace(model, *sample, None, progress))
    return traces


class Trials:
    def __init__(
        self,
        model: AnyModel,
        samples: Iterable[object],
        metric: Metric | None,
        score: Score | None,
        progress: Progress,
    ) -> None:
        self._model, self._metric, self.score = model, metric or _default_metric, score
        self.progress, self.tried = progress, list[tuple[Policy, Trial]]()
        run = model.module() if isinstance(model, torch.export.ExportedProgram) else model
        self._samples = pytree.tree_map_only(
            structure.TENSORS, lambda x: as_tensor(x, "sample"), _samples(samples)
        )
        with torch.no_grad():
            self._expected = [
                run(*copied(args), **copied(kwargs)) for args, kwargs in self._samples
            ]
            self._best_score = float(score(run)) if score else 0.0
        for number, output in enumerate(self._expected):
            if not all(tensor.isfinite().all() for tensor in _tensors(output)):
                raise ArgumentError(f"sample {number}: the model's float32 output is not finite")
        if not math.isfinite(self._best_score):
            raise ArgumentError(
                f"score: expected a finite number for the float32 model, got {self._best_score}"
            )
        self._traces = _trace(model, self._samples, progress)
        self._further: list[Traced] = []
        """For calls that a score makes with other sizes than the samples'."""

    def inputs_by_trace(self) -> dict[Traced, list[list[Any]]]:
        found: dict[Traced, list[list[Any]]] = {}
        for traced, sample in zip(self._traces, self._samples):
            found.setdefault(traced, []).append(traced.arguments.tensors(*sample))
        return found

    def _trace_for(self, call: _Sample) -> Traced:
        known = (each for each in {*self._traces, *self._further} if _accepts(each, call))
        if (traced := next(known, None)) is None:
            self._further.append(
                traced := _trace(self._model, [call, *self._samples], self.progress)[0]
            )
        return traced

    def error(self, policy: Policy) -> float:
        """Builds under `policy`, and returns the worst error on a sample, or the drop in score."""
        if known := [trial for tried, trial in self.tried if tried == policy]:
            return known[0].error
        self.progress.prefix = f"fitting, build {len(self.tried) + 1}: "
        built = functools.cache(lambda traced: build(traced, policy, host(), self.progress).model())

        def run(*args: object, **kwargs: object) -> object:
            return built(self._trace_for(_Sample(args, kwargs)))(*args, **kwargs)

        if self.score:
            errors = [self._best_score - float(self.score(run))]
        else:
            calls = zip(self._traces, copied(self._samples), self._expected)
            errors = [float(self._metric(built(t)(*a, **k), exact)) for t, (a, k), exact in calls]
        error = math.inf if any(map(math.isnan, errors)) else max(errors)
        first, seconds = built(self._traces[0]), []
        for args, kwargs in (copied(self._samples[0]) for _ in range(_TIMED_CALLS)):
            start = time.perf_counter()
            first(*args, **kwargs)
            seconds.append(time.perf_counter() - start)
        weights = first._instance.program.functions["main"].plan.constants
        nbytes = sum(evaluate(spec.nbytes, {}) for spec in weights)
        self.tried.append((policy, Trial(error, nbytes, min(seconds))))
        return error
