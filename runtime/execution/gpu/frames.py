"""What one set of sizes needs on a GPU, or every set up to some bounds."""

import functools
from collections.abc import Mapping

from tvmcast.runtime.core.formulas import size_named
from tvmcast.runtime.core.symbolic import Size, evaluate
from tvmcast.runtime.execution.gpu.launches import Launches, Module
from tvmcast.runtime.execution.memory import lay_out
from tvmcast.runtime.execution.plan import Plan


class Growing(int):
    """A size that later calls will raise, up to `most`, as a cache's length.

    Kernels then read the sizes from memory, so that one graph of launches serves all those calls.
    """

    most: int

    def __new__(cls, value: int, most: int) -> "Growing":
        self = super().__new__(cls, value)
        self.most = most
        return self


class Frame:
    def __init__(
        self, module: Module, plan: Plan, named: tuple[tuple[str, int], ...], is_in_place: bool
    ) -> None:
        """`is_in_place` says that each pair of `plan.in_place` has one address."""
        self._module, self._plan, self._sizes = module, plan, dict(named)
        runs = [range(block.start, block.stop) for block in plan.blocks] or [range(len(plan.calls))]
        self.launches = [Launches(module, plan, calls, self._sizes, is_in_place) for calls in runs]
        """Those of each block, or of the whole plan."""
        self.symbols = [size_named(name, self._sizes) for name in plan.symbols]
        tensors = (*plan.inputs, *plan.outputs)
        self.tensor_bytes = [evaluate(spec.nbytes, self._sizes) for spec in tensors]
        self.slots, self.scratch_bytes = lay_out([evaluate(n, self._sizes) for n in plan.slots])

    @functools.cached_property
    def _limits(self) -> dict[Size, int]:
        plan, specs = self._plan, [x for each in self._module.code.launches.values() for x in each]
        needs = {*plan.slots, *(spec.nbytes for spec in (*plan.inputs, *plan.outputs))}
        # More blocks than needed do no harm, and more repeats would.
        needs.update(n for spec in specs for n in (spec.blocks, spec.repeats, -spec.repeats))
        return {n: evaluate(n, self._sizes) for n in needs if not isinstance(n, int)}

    def covers(self, sizes: Mapping[str, int]) -> bool:
        return all(evaluate(need, sizes) <= limit for need, limit in self._limits.items())
