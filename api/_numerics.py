"""`tvmcast.numerics`: every op's values under a policy, from the compiled kernels themselves."""

import math
from collections.abc import Mapping

import torch

from tvmcast._compile import Source, as_torch_model
from tvmcast.compiler.backends.cpu import host
from tvmcast.compiler.build import build, trace
from tvmcast.compiler.frontends.torch.policies import PrecisionLike, policy_for
from tvmcast.compiler.precision.choosing import Calibration, rounding_for
from tvmcast.compiler.precision.measures import copied, magnitude, relative_error
from tvmcast.compiler.progress import Progress
from tvmcast.passes.transforms.autocast import Decision
from tvmcast.reports.numerics import Numerics, OpNumerics
from tvmcast.runtime.execution import arrays


def _compare(decision: Decision, ours: torch.Tensor, theirs: torch.Tensor) -> OpNumerics:
    finite = ours[ours.isfinite()].double()
    low, high = map(float, finite.aminmax()) if finite.numel() else (math.nan, math.nan)
    counts = ours.isnan(), ours.isinf(), (ours == 0) & (theirs != 0)
    nans, infinities, underflows = (int(mask.sum()) for mask in counts)
    overflows = bool((theirs.isfinite() & ~ours.isfinite()).any())
    error = relative_error([ours], [theirs])
    return OpNumerics(
        *decision[:2], low, high, magnitude(theirs), nans, infinities, underflows, error, overflows
    )


def numerics(
    model: Source,
    args: tuple[object, ...],
    kwargs: Mapping[str, object] | None = None,
    precision: PrecisionLike = "float16",
    calibration: Calibration = None,
) -> Numerics:
    """Runs `model` on this CPU under `precision` and in float32, and compares each op's result.

    Pass `Policy.default("cuda", ...)` to see a GPU's rounding and overflow.
    """
    policy = policy_for(precision, host())
    with Progress() as progress, torch.random.fork_rng(devices=[]):
        traced, runs = trace(model := as_torch_model(model), args, kwargs, None, progress), []
        for each, rounded in ((None, None), rounding_for(model, policy, calibration, progress)):
            built = build(traced, each, host(), progress, observes=True, rounded=rounded)
            torch.default_generator.manual_seed(0)
            given = traced.arguments.tensors(*copied((args, kwargs or {})))
            runs.append(list(map(arrays.to_torch, built.model()._run(given)[1])))
    (theirs, ours), stages = runs, built.stages["main"]
    observed, outputs = stages.precision.observed, traced.functions["main"].interface.outputs
    first = len(ours) - len(observed)
    tiers = stages.precision.tiers
    observed = [d._replace(dtype=tiers.get(d.origin.node, d.dtype)) for d in observed]
    ops = tuple(map(_compare, observed, ours[first:], theirs[first:]))
    error = relative_error(ours[:outputs], theirs[:outputs])
    return Numerics(
        policy.dtype if policy else "float32",
        error,
        stages.precision.low_share(stages.lowered),
        ops,
    )
