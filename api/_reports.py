"""What `explain()` and `profile()` return."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from tvmcast.passes.autocast import Decision, Precision
from tvmcast.runtime.origin import Origin
from tvmcast.runtime.plan import Plan
from tvmcast.runtime.symbolic import Size, evaluate


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _megabytes(size: Size) -> str:
    return (
        f"{size / 1e6:.1f} MB" if isinstance(size, int) else "an amount that depends on the sizes"
    )


def _place(origin: Origin) -> str:
    return f"{origin.op} in {origin.module}" if origin.module else origin.op


@dataclass(frozen=True, repr=False)
class Explanation:
    target: str
    ops: tuple[Decision, ...]
    """(origin, dtype, reason) for each float result of each traced op, in order."""
    kernels: tuple[tuple[str, Origin], ...]
    """(name, origin) for each kernel that a call runs, in order."""
    weight_bytes: int
    scratch_bytes: Size

    @classmethod
    def of(cls, plan: Plan, precision: Precision, target: str) -> Self:
        kernels = tuple((name, origin) for (name, _), origin in zip(plan.calls, plan.origins))
        weights = sum(evaluate(spec.nbytes, {}) for spec in plan.constants)
        return cls(target, tuple(precision.decisions), kernels, weights, sum(plan.slots))

    def __repr__(self) -> str:
        decisions = Counter((origin.op, dtype, reason) for origin, dtype, reason in self.ops)
        calls = Counter(name for name, _ in self.kernels)
        first = dict(reversed(self.kernels))
        return "\n\n".join(
            [
                f"{len(self.kernels)} calls to {len(calls)} kernels for {self.target}. "
                f"Weights take {_megabytes(self.weight_bytes)}, and intermediate values "
                f"{_megabytes(self.scratch_bytes)}.",
                _table(["op", "dtype", "reason", "uses"], [(*k, n) for k, n in decisions.items()]),
                _table(
                    ["kernel", "calls", "first built around"],
                    [(name, count, _place(first[name])) for name, count in calls.items()],
                ),
            ]
        )


class KernelTime(NamedTuple):
    name: str
    origin: Origin
    seconds: float


@dataclass(frozen=True, repr=False)
class Profile:
    kernels: tuple[KernelTime, ...]
    """Each kernel that a call runs, in order."""

    def __repr__(self) -> str:
        total = sum(kernel.seconds for kernel in self.kernels)
        by_name: dict[str, list[KernelTime]] = defaultdict(list)
        for kernel in self.kernels:
            by_name[kernel.name].append(kernel)
        spent = {name: sum(call.seconds for call in calls) for name, calls in by_name.items()}
        rows = [
            (
                f"{spent[name] * 1e3:.3f}",
                f"{spent[name] / total:.1%}",
                len(by_name[name]),
                name,
                _place(by_name[name][0].origin),
            )
            for name in sorted(spent, key=spent.__getitem__, reverse=True)
        ]
        header = ["ms", "share", "calls", "kernel", "first built around"]
        return f"{total * 1e3:.3f} ms in {len(self.kernels)} calls\n{_table(header, rows)}"
