"""`tvmcast.fit_policy`."""

import numbers
import warnings
from collections.abc import Iterable

from tvmcast._compile import Source, as_torch_model
from tvmcast.compiler.backends.cpu import host
from tvmcast.compiler.frontends.torch.policies import PrecisionLike, policy_for
from tvmcast.compiler.precision.search import fit
from tvmcast.compiler.precision.trials import Metric, Score, Trials
from tvmcast.compiler.progress import Progress
from tvmcast.runtime.errors import ArgumentError, PolicyError, PolicyWarning
from tvmcast.runtime.policy import Policy


def _budget(max_error: object, metric: object, score: object, max_drop: object) -> float:
    if (score is None) != (max_drop is None) or (score and metric):
        raise ArgumentError("expected either max_error and perhaps a metric, or score and max_drop")
    name, value = ("max_error", max_error) if score is None else ("max_drop", max_drop)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not (float(value) > 0 or (value == 0 and score)):  # type: ignore[arg-type]
        raise ArgumentError(f"{name}: expected a positive number, got {value!r}")
    return float(value)  # type: ignore[arg-type]


def fit_policy(
    model: Source,
    samples: Iterable[object],
    max_error: float = 1e-3,
    start: PrecisionLike = "float16",
    metric: Metric | None = None,
    score: Score | None = None,
    max_drop: float | None = None,
) -> Policy:
    """`start`, with the cheapest promotions that keep the compiled model within a budget.

    Args:
        model: As `tvmcast.compile` takes it.
        samples: Typical calls: each a tuple of arguments, or a dict of keyword arguments.
        max_error: The most that `metric` may be on any sample.
        start: A `Policy`, or a precision for the CPU's default one.
        metric: `metric(compiled_output, float32_output)`. By default the relative L2 error.
        score: In place of those two, `score(callable)`, where higher is better.
        max_drop: How far the score may fall below the float32 model's.
    """
    budget = _budget(max_error, metric, score, max_drop)
    policy = policy_for(start or "float16", host())
    if policy is None:
        raise PolicyError("start: expected a precision below 32 bits or a Policy, got float32")
    with Progress() as progress, warnings.catch_warnings():
        warnings.simplefilter("once", PolicyWarning)
        return fit(Trials(as_torch_model(model), samples, metric, score, progress), policy, budget)
