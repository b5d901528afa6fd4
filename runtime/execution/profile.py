"""What `profile()` returns."""

import itertools
import json
import os
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tvmcast.runtime.core import markup
from tvmcast.runtime.core.origin import Origin
from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.execution.program import Instance, Timer

_RUNS, _LEAST_SHARE = 9, 0.02
_BY_MODULE = ("ms", "share", "calls", "module")
_BY_KERNEL = (
    "ms",
    "share",
    "calls",
    "GFLOP/s",
    "of limit",
    "GB/s",
    "of limit",
    "kernel",
    "first in",
)
Row = tuple[str, ...]


class Limits(NamedTuple):
    """What a kernel moves, and the machine's best rates for its arithmetic and for memory."""

    nbytes: int
    flops_a_second: float
    bytes_a_second: float


class KernelTime(NamedTuple):
    name: str
    origin: Origin
    seconds: float
    flops: int
    """The FLOPs of its matrix products."""


@dataclass(frozen=True, repr=False)
class Profile:
    kernels: tuple[KernelTime, ...]
    """Each kernel that a call runs, in order."""
    function: str = "main"
    sizes: Mapping[str, int] = field(default_factory=dict)
    limits: Mapping[str, Limits] = field(default_factory=dict)
    """By kernel, on a CPU whose compiler is at hand."""

    def save_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the times as a trace for Perfetto or chrome://tracing."""
        starts = itertools.accumulate((kernel.seconds for kernel in self.kernels), initial=0.0)
        events = [
            {"name": name, "ph": "X", "pid": 0, "tid": 0, "ts": start * 1e6, "dur": seconds * 1e6}
            | {"args": {**origin._asdict(), "flops": flops}}
            for (name, origin, seconds, flops), start in zip(self.kernels, starts)
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    @property
    def _total(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def _times(self, calls: Sequence[KernelTime]) -> Row:
        seconds = sum(call.seconds for call in calls)
        return f"{seconds * 1e3:.3f}", f"{seconds / (self._total or 1):.1%}", str(len(calls))

    def _modules(
        self, calls: Sequence[KernelTime], depth: int = 0, indent: int = 0
    ) -> Iterator[Row]:
        """Numbered modules are added up under a star. One that holds a single other is skipped."""
        children = defaultdict[str, list[KernelTime]](list)
        for call in calls:
            path = re.sub(r"(?<![^.])\d+(?![^.])", "*", call.origin.module).split(".")
            children[".".join(path[: depth + 1]) if any(path[depth:]) else ""].append(call)
        for name, own in children.items():
            if name and sum(call.seconds for call in own) >= _LEAST_SHARE * self._total:
                inner = list(self._modules(own, depth + 1, indent + 1))
                if inner and inner[0][2] == str(len(own)):
                    yield from self._modules(own, depth + 1, indent)
                else:
                    yield (*self._times(own), "\N{NO-BREAK SPACE}" * 2 * indent + name)
                    yield from inner

    def _rates(self, calls: Sequence[KernelTime]) -> Row:
        seconds = sum(call.seconds for call in calls) or 1e-12
        flops, limits = sum(call.flops for call in calls) / seconds, self.limits.get(calls[0].name)
        pace = f"{flops / 1e9:.0f}" if flops else ""
        if not limits:
            return pace, "", "", ""
        moved = limits.nbytes * len(calls) / seconds
        share = moved / limits.bytes_a_second
        arithmetic = f"{flops / limits.flops_a_second:.0%}" if flops else ""
        return pace, arithmetic, f"{moved / 1e9:.0f}", f"{share:.0%}" if share < 1.2 else "in cache"

    def _kernels(self) -> Iterator[Row]:
        by_name = defaultdict[str, list[KernelTime]](list)
        for kernel in self.kernels:
            by_name[kernel.name].append(kernel)
        for calls in sorted(by_name.values(), key=lambda x: -sum(call.seconds for call in x)):
            yield (*self._times(calls), *self._rates(calls), calls[0].name, calls[0].origin.place)

    def _summary(self) -> str:
        summary = f"{self._total * 1e3:.3f} ms in {len(self.kernels)} calls."
        if not self.limits:
            return summary
        peaks = sorted({each.flops_a_second for each in self.limits.values()})
        memory = next(iter(self.limits.values())).bytes_a_second
        arithmetic = " or ".join(f"{peak / 1e9:.0f}" for peak in peaks)
        return f"{summary} The limits here are {arithmetic} GFLOP/s, and {memory / 1e9:.0f} GB/s."

    def __repr__(self) -> str:
        modules = list(self._modules(self.kernels))
        tables = [markup.text_table(_BY_MODULE, modules)] * bool(modules)
        return "\n\n".join(
            [self._summary(), *tables, markup.text_table(_BY_KERNEL, self._kernels())]
        )

    def _repr_html_(self) -> str:
        def cell(text: str) -> object:
            if not re.fullmatch(r"[\d.]+%", text):
                return text
            fill = f"min-width:60px;background:linear-gradient(90deg,#3b82f677 {text},#8881 0)"
            return markup.tag("div", text, style=fill)

        modules = [list(map(cell, row)) for row in self._modules(self.kernels)]
        kernels = [
            [*map(cell, figures), markup.tag("code", name.rpartition("_")[0], title=name), place]
            for *figures, name, place in self._kernels()
        ]
        count = sum(float(row[1].rstrip("%")) >= 0.5 for row in self._kernels())
        rest = markup.html_table(_BY_KERNEL, kernels[count:])
        return markup.page(
            markup.tag("p", self._summary()),
            *[markup.html_table(_BY_MODULE, modules)] * bool(modules),
            markup.html_table(_BY_KERNEL, kernels[:count]),
            *[markup.folded(["The kernels under 0.5%"], rest)] * bool(kernels[count:]),
        )


def profiled(call: Callable[[Timer], object]) -> Profile:
    """The median times of some calls, each of which has its functions run by the timer given."""
    runs: list[list[KernelTime]] = []
    last: list[tuple[str, Mapping[str, int]]] = [("main", {})]

    def timer(instance: Instance, name: str, sizes: Mapping[str, int], at: Sequence[int]) -> None:
        plan, last[0] = instance.program.functions[name].plan, (name, sizes)
        flops = [evaluate(n, sizes) for n in plan.flops]
        runs[-1] += (
            KernelTime(plan.calls[number][0], plan.origins[number], seconds, flops[number])
            for number, seconds in instance.time(name, sizes, at)
        )

    for _ in range(_RUNS):
        runs.append([])
        call(timer)
    medians = (
        calls[0]._replace(seconds=statistics.median(call.seconds for call in calls))
        for calls in zip(*runs)
    )
    return Profile(tuple(medians), *last[0])
