"""Rounds a group of weights one after another, and feeds each one's error into the rest.

for vector of outputs:               shared by the threads
  for step near the group's range:   8 bits have only one, and no offsets
    for weight, from the last:       side by side for each offset near the group's middle
      add the errors so far, round, and add the error's square to the loss
    keep the codes of least loss
"""

import math

from tvmcast.passes.codegen.builder.code import Value, Variable
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.ir.table import schedules
from tvmcast.passes.transforms.codes import COVERAGE, GROUP

_STEPS, _OFFSETS = 3, 8


def _rounded(x: Value, low: Value | float, high: Value | float) -> Value:
    return x.code.intrinsic("roundeven", x).at_least(low).at_most(high)


class _Group:
    def __init__(self, kernel: Kernel, column: Value) -> None:
        self.kernel, self.column, self.lanes = kernel, column, kernel.lanes
        self.values, self.feedback = (kernel.buffers[x] for x in kernel.root.args)
        self.pitch = kernel.size(kernel.root.shape[1])
        self.errors, self.codes = (
            kernel.scratch("float32", (GROUP + 1) * _OFFSETS * self.lanes) for _ in range(2)
        )

    def _variable(self, value: float) -> Variable:
        return Variable(self.kernel.constant(value, "float32").spread(self.lanes))

    def _value(self, row: Value) -> Value:
        return self.values.load(row * self.pitch + self.column, self.lanes)

    def _place(self, row: Value, candidate: int) -> Value:
        return (row * _OFFSETS + candidate) * self.lanes

    def _store(self, result: int, row: Value | int, value: Value) -> None:
        memory = self.kernel.buffers[self.kernel.results[result]]
        memory.store(self.pitch * row + self.column, value)

    def _room(self, row: Value, candidate: int) -> tuple[Value, Value]:
        """The least and the greatest code that cannot saturate beside the other of its pair."""
        other = self.codes.load(self._place(row + 1, candidate), self.lanes)
        other = (row & 1).equals(0).select(other, 0.0)
        return (-128.0 - other).at_least(-127.0), (128.0 - other).at_most(127.0)

    def _losses(self, step: Value | None, offsets: list[Value]) -> list[Value]:
        """Rounds to each grid, or with no `step` to 8 bits."""
        kernel, losses = self.kernel, [self._variable(0) for _ in offsets or range(1)]
        inverse = step and 1.0 / step
        with kernel.loop(0, GROUP, GROUP) as turn:
            row = GROUP - 1 - turn
            sums = [Variable(self._value(row)) for _ in losses]
            with kernel.loop(row + 1, GROUP, GROUP // 2) as done:
                share = self.feedback.load(row * GROUP + done)
                for at, total in enumerate(sums):
                    error = self.errors.load(self._place(done, at), self.lanes)
                    total.set(kernel.fma(share, error, total.live))
            importance = self.feedback.load(row * (GROUP + 1))
            for at, (total, loss) in enumerate(zip(sums, losses)):
                low, high = self._room(row, at)
                if step and inverse:
                    wanted, low, high = (
                        (x + offsets[at]) * inverse for x in (total.live, low, high)
                    )
                    low, high = kernel.intrinsic("ceil", low), kernel.intrinsic("floor", high)
                    code = (
                        _rounded(wanted, low, high).at_least(0.0).at_most(15.0) * step - offsets[at]
                    )
                else:
                    code = _rounded(total.live, low, high)
                self.codes.store(self._place(row, at), code)
                self.errors.store(self._place(row, at), error := total.live - code)
                loss.set(kernel.fma(error * importance, error, loss.live))
        return [loss.get() for loss in losses]

    def to_8_bits(self) -> None:
        self._losses(None, [])
        with self.kernel.loop(0, GROUP, GROUP) as row:
            self._store(0, row, self.codes.load(self._place(row, 0), self.lanes))

    def to_4_bits(self) -> None:
        kernel, low, high = self.kernel, self._variable(math.inf), self._variable(-math.inf)
        with kernel.loop(0, GROUP, GROUP) as row:
            low.set(low.get().at_most(self._value(row)))
            high.set(high.get().at_least(self._value(row)))
        fitting, middle = (high.get() - low.get()) * (COVERAGE / 15), (low.get() + high.get()) * 0.5
        least, grid = self._variable(math.inf), (self._variable(1), self._variable(0))
        best = kernel.scratch("float32", GROUP * self.lanes)
        with kernel.rolled(_STEPS) as number:
            moved = (kernel.size(number) - _STEPS // 2).convert("float32")
            step = _rounded(fitting + moved, 1.0, 16.0)
            first = step * 7.5 - middle - (_OFFSETS - 1) / 2
            # A grid that reaches zero always has a code that fits beside the other of a pair.
            limits = (step * 15.0 - 127.0).at_least(0.0), (step * 15.0).at_most(127.0)
            offsets = [_rounded(first + at, *limits) for at in range(_OFFSETS)]
            wins = []
            for offset, loss in zip(offsets, self._losses(step, offsets)):
                wins.append(loss < least.get())
                for kept, value in zip((least, *grid), (loss, step, offset)):
                    kept.set(wins[-1].select(value, kept.get()))
            with kernel.loop(0, GROUP, GROUP) as row:
                code = best.load(row * self.lanes, self.lanes)
                for at, has_won in enumerate(wins):
                    code = has_won.select(self.codes.load(self._place(row, at), self.lanes), code)
                best.store(row * self.lanes, code)
                self._store(0, row, code)
        for at, kept in enumerate(grid):
            self._store(1, at, kept.get())


@schedules("round_group", "cpu")
def schedule(kernel: Kernel) -> None:
    count = kernel.root.shape[1] // kernel.lanes
    with kernel.parallel(count, count * GROUP * GROUP) as vector:
        group = _Group(kernel, kernel.size(vector * kernel.lanes))
        group.to_4_bits() if kernel.root.attrs["bits"] == 4 else group.to_8_bits()
