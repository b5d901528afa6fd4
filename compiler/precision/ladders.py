"""The promotions that a fit may make, in the order of the accuracy that each buys for its cost."""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

import torch

from tvmcast.compiler.precision.samples import InputsByTrace
from tvmcast.compiler.precision.sensitivity import Sensitivity
from tvmcast.compiler.precision.trials import Trials
from tvmcast.compiler.progress import Progress
from tvmcast.passes.ir import cost
from tvmcast.passes.transforms.autocast import Precision, autocast
from tvmcast.runtime.core.dtypes import NARROW_FLOATS
from tvmcast.runtime.core.origin import Origin
from tvmcast.runtime.policy import Policy

RANGE_HEADROOM = 8.0
"""Inputs that were not among the samples reach further."""
_WIDEST_SCALE = 8.0
# A model whose values near the limit also has rare inputs on which rounding matters ten times as
# much. This share of its FLOPs, spent on the most sensitive ops, guards against most of that.
_CHEAP_SHARE = 0.02
_SHARE_IN_8_BITS, _TIMES_THE_MEAN = 0.05, 2


class _Tier(NamedTuple):
    rounding: float
    """The relative error that it gives one product, as measured on Gaussian values."""
    weight_bytes: float
    time: float


_TIERS = {
    "int4": _Tier(0.085, 0.56, 1),
    "int8": _Tier(0.012, 1, 1),
    "fp16": _Tier(2e-4, 2, 2),
    "fp32": _Tier(0, 4, 2),
}


class Step(NamedTuple):
    pattern: str
    rule: str
    gain: float
    """The variance that it is expected to take out of the outputs."""
    cost: float


class Ladder(NamedTuple):
    bottom: Policy
    steps: list[Step]
    fewest: int = 0
    """How many steps are taken whatever the samples show."""

    def after(self, count: int, budget: float) -> Policy:
        """The policy with the first `count` steps taken."""
        gains, costs = self.expected_error(0) ** 2 or 1, sum(x.cost for x in self.steps) or 1
        taken, policy = defaultdict[str, list[Step]](list), self.bottom
        for step in self.steps[:count]:
            taken[step.pattern].append(step)

        def reason(own: list[Step]) -> str:
            gain, cost = sum(x.gain for x in own) / gains, sum(x.cost for x in own) / costs
            shares = f"{100 * gain:.3g}% of the squared error for {100 * cost:.3g}% of the cost"
            return f"takes out {shares} (budget {budget:.2g})"

        for rule in _TIERS:
            reasons = {name: reason(own) for name, own in taken.items() if own[-1].rule == rule}
            policy = policy._promoting(reasons, rule)
        return policy

    def expected_error(self, count: int) -> float:
        """Predicts the error after `count` steps, up to a factor that a build measures."""
        return math.sqrt(sum(step.gain for step in self.steps[count:]))


def _traced_name(origin: Origin) -> str:
    return origin.node.partition(".")[0]


class _Survey:
    """What the samples show of each op that a policy rounds, by its pattern."""

    def __init__(self, inputs: InputsByTrace, policy: Policy, progress: Progress) -> None:
        self.magnitudes: dict[str, float] = defaultdict(float)
        self.variances: dict[str, float] = defaultdict(float)
        self.flops, self.weights = Counter[str](), Counter[str]()
        self.squares: dict[str, list[torch.Tensor | None]] = defaultdict(list)
        progress.start("measuring ranges and sensitivities")
        for traced, samples in inputs.items():
            precision, main = Precision(policy), traced.functions["main"]
            autocast(graph := main.lowered.graph, precision)
            rounded = [d.origin for d in precision.decisions if precision.is_low(d)]
            low = {
                _traced_name(origin): origin
                for origin in rounded
                if policy._decide(origin)[0] == "low" and not origin.is_exempt
            }
            found, flops = Sensitivity(policy), cost.flops_by_op(graph)
            for tensors in samples:
                found.measure(main.captured, tensors, low)
            for origin in rounded:
                seen = found.magnitudes[_traced_name(origin)]
                self.magnitudes[origin.pattern] = max(self.magnitudes[origin.pattern], seen)
            for name, origin in low.items():
                self.variances[origin.pattern] += found.variances[name]
                self.flops[origin.pattern] += flops[origin.node] + 1
                self.weights[origin.pattern] += found.weights[name] + 1
                self.squares[origin.pattern].append(found.squares.get(name))


def scales_from_squares(squares: torch.Tensor) -> tuple[float, ...]:
    """Scales each input channel by the root of its size, to share its range with the weights."""
    sizes = squares**0.25
    ratios = (sizes / sizes.median()).nan_to_num(1).clamp(1 / _WIDEST_SCALE, _WIDEST_SCALE)
    return tuple(float(f"{ratio:.2g}") for ratio in ratios.tolist())


def _channel_scales(survey: _Survey) -> dict[str, tuple[float, ...]]:
    scales = {}
    for pattern, found in survey.squares.items():
        if len({None if x is None else x.shape for x in found}) == 1 and found[0] is not None:
            scales[pattern] = scales_from_squares(torch.stack(found).sum(0))  # type: ignore[arg-type]
    return scales


def _ranked(steps: list[Step]) -> list[Step]:
    return sorted(steps, key=lambda step: -step.gain / step.cost)


def _from_integers(trials: Trials, start: Policy, survey: _Survey) -> Ladder:
    """Ranks the steps up from an integer tier. Each costs its share of bytes and of time."""
    names = list(_TIERS)[list(_TIERS).index(start.dtype) :]
    steps = []
    for pattern, variance in survey.variances.items():
        size, work = (x[pattern] / x.total() for x in (survey.weights, survey.flops))
        for (_, old), (rule, new) in itertools.pairwise((name, _TIERS[name]) for name in names):
            added = size * (new.weight_bytes - old.weight_bytes) + work * (new.time - old.time)
            steps.append(Step(pattern, rule, variance * (old.rounding**2 - new.rounding**2), added))
    scaled = replace(start, scales={**_channel_scales(survey), **start.scales})
    fed = (replace(x, moments={**trials.moments(x), **x.moments}) for x in (start, scaled))
    return Ladder(min(fed, key=trials.error), _ranked(steps))


def with_more_bits(policy: Policy, inputs: InputsByTrace, progress: Progress) -> Policy:
    """An int4 policy in which the layers that matter most for their size have 8 bits."""
    survey, chosen = _Survey(inputs, policy, progress), {}
    spare = _SHARE_IN_8_BITS * survey.weights.total()
    steps = (Step(name, "int8", x, survey.weights[name]) for name, x in survey.variances.items())
    mean = sum(survey.variances.values()) / (survey.weights.total() or 1)
    for pattern, _, gain, size in _ranked(list(steps)):
        if size <= spare and gain > _TIMES_THE_MEAN * mean * size:
            spare -= size
            chosen[pattern] = f"each weight matters {gain / size / mean:.0f} times the mean"
    return policy._promoting(chosen, "int8")


def _from_16_bits(start: Policy, survey: _Survey) -> Ladder:
    limit = NARROW_FLOATS[start.dtype] / RANGE_HEADROOM
    too_large = {
        name: f"reaches {size:.3g}, too near {start.dtype}'s limit"
        for name, size in survey.magnitudes.items()
        if size > limit
    }
    others = (name for name in survey.variances if name not in too_large)
    steps = [Step(name, "fp32", survey.variances[name], survey.flops[name]) for name in others]
    ranked = _ranked(steps)
    spent = itertools.accumulate(step.cost for step in ranked)
    cheap = sum(total <= _CHEAP_SHARE * survey.flops.total() for total in spent) if too_large else 0
    return Ladder(start._promoting(too_large), ranked, cheap)


def ladder_from(start: Policy, trials: Trials) -> Ladder:
    survey = _Survey(trials.inputs_by_trace(), start, trials.progress)
    is_float = start.dtype in NARROW_FLOATS
    return _from_16_bits(start, survey) if is_float else _from_integers(trials, start, survey)
