"""The policies that a fit has tried, and a drawing of what each costs and gives."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tvmcast.runtime.core.markup import Html, tag

_WIDTH, _HEIGHT, _MARGIN = 370, 190, 56


class Trial(NamedTuple):
    error: float
    """The worst error over the samples or, with a score, how far that drops."""
    weight_bytes: int
    seconds: float
    """The time of one call on the first sample."""
    budget: float | None = None

    def __str__(self) -> str:
        size, time = self.weight_bytes / 1e6, self.seconds * 1e3
        budget = "" if self.budget is None else f" for a budget of {self.budget:.2g}"
        return f"Error {self.error:.2g}{budget}, {size:.3g} MB of weights, {time:.3g} ms a call"


def _marks(trials: Sequence[Trial], label: str, cost: Callable[[Trial], float]) -> Iterator[Html]:
    """Plots error against cost, from zero on both axes. The last trial is the chosen one."""
    shown = [trial for trial in trials if math.isfinite(trial.error)]
    right = max(map(cost, shown), default=0) or 1
    budget = trials[-1].budget if trials else None
    top = max([budget or 0, *(trial.error for trial in shown)])
    bottom, end = _HEIGHT - 24, _WIDTH - 12
    yield tag("path", d=f"M{_MARGIN} 12V{bottom}H{end}", stroke="#888", fill="none")
    yield tag("text", f"{top:.2g}", x=_MARGIN - 6, y=16, text_anchor="end")
    yield tag("text", "error", x=_MARGIN - 6, y=bottom // 2 + 10, text_anchor="end")
    yield tag("text", "0", x=_MARGIN - 6, y=bottom + 12, text_anchor="end")
    yield tag("text", f"{right:.3g} {label}", x=end, y=bottom + 16, text_anchor="end")

    def y(error: float) -> float:
        return round(bottom - (max(error, 0) / top if top > 0 else 0) * (bottom - 12), 1)

    if budget is not None:
        yield tag("path", d=f"M{_MARGIN} {y(budget)}H{end}", stroke="#ef4444", stroke_dasharray=4)
        yield tag("text", f"budget {budget:.2g}", x=_MARGIN + 4, y=y(budget) - 3, fill="#ef4444")
    for trial in shown:
        x = round(_MARGIN + cost(trial) / right * (end - _MARGIN), 1)
        radius, colour = (5, "#22c55e") if trial is trials[-1] else (3, "#3b82f6")
        yield tag(
            "circle", tag("title", str(trial)), cx=x, cy=y(trial.error), r=radius, fill=colour
        )


def trade_off(trials: Sequence[Trial]) -> Html:
    costs = {"MB": lambda t: t.weight_bytes / 1e6, "ms": lambda t: t.seconds * 1e3}
    plots = (
        tag("svg", *_marks(trials, *axis), viewBox=f"0 0 {_WIDTH} {_HEIGHT}", width=_WIDTH)
        for axis in costs.items()
    )
    return tag("div", tag("p", *(f"{each}. It is the green one." for each in trials[-1:])), *plots)
