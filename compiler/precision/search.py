"""Searches for the policy with as much low precision as an error budget allows."""

from dataclasses import replace

from tvmcast.compiler.precision.ladders import Ladder, ladder_from
from tvmcast.compiler.precision.trials import Trials
from tvmcast.runtime.errors import PolicyError
from tvmcast.runtime.policy import INTEGER_TIERS, Policy

# Inputs that were not among the samples round worse. On codes, BERT's reach three times as far.
_HEADROOM, _INTEGER_HEADROOM = 0.75, 1 / 3
_MOST_BUILDS = 7
# Of the error that is wanted. A policy that comes this near is not worth another build.
_NEAR = 0.85


def _next_count(ladder: Ladder, last: int, overshoot: float, counts: range) -> int:
    """Predicts from the last build how many steps bring the error just within the budget."""
    allowed = ladder.expected_error(last) / overshoot * (1 + _NEAR) / 2
    return next((n for n in counts if ladder.expected_error(n) <= allowed), counts[-1])


def _search(trials: Trials, start: Policy, budget: float, can_predict: bool) -> Policy:
    ladder = ladder_from(start, trials)
    wanted = budget * (_INTEGER_HEADROOM if can_predict else _HEADROOM)
    count, fails, passes = ladder.fewest, ladder.fewest - 1, len(ladder.steps) + 1
    while True:
        error = trials.error(ladder.after(count, budget))
        fails, passes = (fails, count) if error <= wanted else (count, passes)
        is_near = can_predict and _NEAR * wanted <= error <= wanted
        if is_near or passes - fails == 1 or len(trials.tried) >= _MOST_BUILDS:
            break
        if can_predict and 0 < error < float("inf") and ladder.expected_error(count):
            count = _next_count(ladder, count, error / wanted, range(fails + 1, passes))
        else:
            count = (fails + passes) // 2
    if passes <= len(ladder.steps):
        return ladder.after(passes, budget)
    everything = start._promoting({"*": f"no low precision fits a budget of {budget:.2g}"})
    if not (error := trials.error(everything)) <= budget:
        raise PolicyError(
            f"even float32 misses the budget of {budget:.2g}: its error is {error:.2g}"
        )
    return everything


def fit(trials: Trials, start: Policy, budget: float) -> Policy:
    """Returns `start` with the cheapest promotions that keep the error within `budget`."""
    # Rounding to codes is even noise, whose sum the sensitivities predict well.
    can_predict = start.dtype in INTEGER_TIERS and trials.score is None
    fitted = _search(trials, replace(start, checks_overflow=False), budget, can_predict)
    in_order = sorted(trials.tried, key=lambda pair: pair[0] == fitted)
    tried = tuple(trial._replace(budget=budget) for _, trial in in_order)
    return replace(fitted, checks_overflow=True, trials=tried)
