"""Builds a model under one policy after another, and measures each."""

import functools
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tvmcast.compiler.backends.cpu import host
from tvmcast.compiler.build import build
from tvmcast.compiler.frontends.torch.capture.tracing import AnyModel, Traced
from tvmcast.compiler.precision.calibration import summarised
from tvmcast.compiler.precision.measures import copied, relative_error
from tvmcast.compiler.precision.samples import (
    InputsByTrace,
    Sample,
    accepts,
    as_calls,
    inputs_by_trace,
    listed,
    sources_of,
    tensors_in,
    traces_for,
)
from tvmcast.compiler.progress import Progress
from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.core.trials import Trial
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.policy import Policy

_TIMED_CALLS = 3
Metric = Callable[[Any, Any], float]
Score = Callable[[Callable[..., Any]], float]


def _default_metric(actual: object, expected: object) -> float:
    return relative_error(tensors_in(actual), tensors_in(expected))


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
        self._samples = as_calls(listed(samples, "samples"))
        with torch.no_grad():
            self._expected = [
                run(*copied(args), **copied(kwargs)) for args, kwargs in self._samples
            ]
            self._best_score = float(score(run)) if score else 0.0
        for number, output in enumerate(self._expected):
            if not all(tensor.isfinite().all() for tensor in tensors_in(output)):
                raise ArgumentError(f"sample {number}: the model's float32 output is not finite")
        if not math.isfinite(self._best_score):
            raise ArgumentError(
                f"score: expected a finite number for the float32 model, got {self._best_score}"
            )
        self._traces = traces_for(model, self._samples, progress)
        self._further: list[Traced] = []
        """For calls that a score makes with other sizes than the samples'."""

    def inputs_by_trace(self) -> InputsByTrace:
        return inputs_by_trace(self._traces, self._samples)

    def moments(self, policy: Policy) -> dict[str, str]:
        return summarised(sources_of(self._traces, self._samples, policy), self.progress)

    def _trace_for(self, call: Sample) -> Traced:
        known = (each for each in {*self._traces, *self._further} if accepts(each, call))
        if (traced := next(known, None)) is None:
            self._further.append(
                traced := traces_for(self._model, [call, *self._samples], self.progress)[0]
            )
        return traced

    def error(self, policy: Policy) -> float:
        """Builds under `policy`, and returns the worst error on a sample, or the drop in score."""
        if known := [trial for tried, trial in self.tried if tried == policy]:
            return known[0].error
        self.progress.prefix = f"fitting, build {len(self.tried) + 1}: "
        built = functools.cache(lambda traced: build(traced, policy, host(), self.progress).model())

        def run(*args: object, **kwargs: object) -> object:
            return built(self._trace_for(Sample(args, kwargs)))(*args, **kwargs)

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
