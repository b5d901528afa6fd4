"""The reports that compiled and optimised models share."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tvmcast.compiler import limits
from tvmcast.compiler.backends.target import kernels_of
from tvmcast.compiler.pipeline import Stages
from tvmcast.passes.ir import cost
from tvmcast.passes.ir.graph import Graph
from tvmcast.reports.explanation import Explanation
from tvmcast.reports.passes import Passes
from tvmcast.reports.picture import Picture
from tvmcast.runtime.execution.plan import Plan
from tvmcast.runtime.execution.profile import Limits, Profile, profiled
from tvmcast.runtime.execution.program import TIMER, Instance, Timer
from tvmcast.runtime.execution.threads import get_num_threads

_profiles = weakref.WeakKeyDictionary[Stages, Profile]()
"""The latest of each function."""


def _arithmetic(kernel: Graph) -> str:
    for node in kernel.nodes():
        if node.op == "integer_gemm":
            return "int8"
        if node.op == "gemm" and (node.args[0].dtype, node.args[1].dtype) == ("bfloat16", "int32"):
            return "bfloat16"
    return "float32"


def with_limits(profile: Profile, ran: Mapping[Stages, Mapping[str, int]]) -> Profile:
    """Adds what each kernel moves and what this CPU could do, and keeps that for `graph`.

    `ran` has each function that was timed, with its sizes.
    """
    threads, found = get_num_threads(), {}
    for stages in (x for x in ran if x.target.family == "cpu"):
        for name, kernel in kernels_of("main", stages.functions("fused")).items():
            rates = (limits.limit(kind, threads) for kind in (_arithmetic(kernel), "memory"))
            found[name] = Limits(cost.bytes_moved(kernel, ran[stages]), *rates)
    profile = replace(profile, limits=found)
    _profiles.update(dict.fromkeys(ran, profile))
    return profile


def profiled_whole(
    call: Callable[[], object], stages_of: Callable[[Instance, str], Stages | None]
) -> Profile:
    """Times all of our functions that `call` runs. `stages_of` finds one that has just run."""
    ran: dict[Stages, Mapping[str, int]] = {}

    def timed(timer: Timer) -> None:
        def noting(instance: Instance, name: str, sizes: Mapping[str, int], at: Any) -> None:
            timer(instance, name, sizes, at)
            if stages := stages_of(instance, name):
                ran[stages] = sizes

        token = TIMER.set(noting)
        try:
            call()
        finally:
            TIMER.reset(token)

    return with_limits(profiled(timed), ran)


class Reporting:
    """A `function` is one of those in an artifact's manifest, such as a generator's "token"."""

    def _reported(self, function: str | None) -> tuple[Stages, Plan]:
        raise NotImplementedError

    def graph(self, function: str | None = None) -> Picture:
        """The model as a picture. After `profile`, time colours it."""
        stages, _ = self._reported(function)
        return Picture(stages.functions("optimized")["main"], _profiles.get(stages))

    def explain(self, function: str | None = None) -> Explanation:
        """Each op's shape, its precision and the reason, the kernels, and the memory they use."""
        return Explanation(*self._reported(function))

    def passes(self, function: str | None = None) -> Passes:
        """What each pass changed."""
        return Passes(self._reported(function)[0].history())
