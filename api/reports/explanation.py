"""What `explain()` returns."""

import functools
import itertools
import linecache
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tvmcast.compiler.pipeline import Stages
from tvmcast.passes.transforms.autocast import Decision
from tvmcast.reports.kernels import calls_in
from tvmcast.reports.listings import inner_loop, readable
from tvmcast.runtime.core import markup
from tvmcast.runtime.core.markup import Html, chip, folded, tag
from tvmcast.runtime.core.origin import Origin
from tvmcast.runtime.core.symbolic import Shape, Size, evaluate
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution.plan import Plan


def _megabytes(size: Size) -> str:
    return (
        f"{size / 1e6:.1f} MB" if isinstance(size, int) else "an amount that depends on the sizes"
    )


class Code(NamedTuple):
    """A kernel's."""

    tir: str
    generated: str

    def loops(self) -> list[tuple[str, str]]:
        return [("TIR", inner_loop(self.tir)), ("generated code", inner_loop(self.generated))]


@dataclass
class _Module:
    name: str
    items: list["_Module | Decision"] = field(default_factory=list)

    def add(self, path: Sequence[str], decision: Decision) -> None:
        if not path:
            self.items.append(decision)
            return
        last = self.items[-1] if self.items else None
        if not isinstance(last, _Module) or last.name != path[0]:
            self.items.append(last := _Module(path[0]))
        last.add(path[1:], decision)

    def decisions(self) -> Iterator[Decision]:
        for item in self.items:
            yield from item.decisions() if isinstance(item, _Module) else [item]


class Explanation:
    """Each op's shape, its precision and the reason, the kernels, and the memory that they use."""

    def __init__(self, stages: Stages, plan: Plan) -> None:
        stages.functions("autocast")
        self._stages, self._precision = stages, stages.precision
        self.target = stages.target.name
        self.ops = tuple(self._precision.decisions)
        """(origin, dtype, reason) for each float result of each traced op, in order."""
        self.kernels = tuple((name, origin) for (name, _), origin in zip(plan.calls, plan.origins))
        """(name, origin) for each kernel that a call runs, in order."""
        self.weight_bytes = sum(evaluate(spec.nbytes, {}) for spec in plan.constants)
        self.scratch_bytes: Size = sum(plan.slots)
        self.low_share = self._precision.low_share(stages.lowered)
        """The share of matmul and convolution FLOPs on operands or weights below 32 bits."""
        self._code = functools.cache(self._listing)

    def _listing(self, kernel: str) -> Code:
        target = self._stages.target
        functions = target.schedule(kernel, self._stages.functions("fused")[kernel])
        return Code(readable("\n".join(x.script() for x in functions)), target.listing(functions))

    @functools.cached_property
    def _kernels_by_op(self) -> dict[str, dict[str, Origin]]:
        """For each traced op, its kernels, with the op that each is built around."""
        found: dict[str, dict[str, Origin]] = defaultdict(dict)
        for call in calls_in(self._stages.functions("optimized")["main"]):
            for node in call.computed:
                found[node.origin.node][call.name] = call.origin
        return found

    @functools.cached_property
    def _shapes(self) -> dict[str, Shape]:
        nodes = self._stages.lowered.nodes()
        return {node.origin.node: node.shape for node in nodes if node.op == "result"}

    def _shape(self, origin: Origin) -> str:
        return str(list(self._shapes.get(origin.node, ())))

    def at(self, line: int, file: str = "") -> "SourceLine":
        """The ops of a source line, with their kernels and code. `file` is the end of a path."""
        found = [d for d in self.ops if d.origin.line == line and d.origin.file.endswith(file)]
        if not found:
            raise ArgumentError(f"no float op was traced at line {line} of {file or 'any file'}")
        names = (name for d in found for name in self._kernels_by_op[d.origin.node])
        return SourceLine(tuple(found), {name: self._code(name) for name in names})

    def _summary(self) -> str:
        return (
            f"{len(self.kernels)} calls to {len(dict(self.kernels))} kernels for {self.target}, "
            f"with {self.low_share:.0%} of matmul FLOPs below 32 bits. Weights take "
            f"{_megabytes(self.weight_bytes)}, and intermediate values "
            f"{_megabytes(self.scratch_bytes)}."
        )

    def __repr__(self) -> str:
        decisions = Counter((x.op, self._shape(x), *rest) for x, *rest in self.ops)
        calls, first = Counter(name for name, _ in self.kernels), dict(reversed(self.kernels))
        ops = [(*decision, count) for decision, count in decisions.items()]
        kernels = [(name, count, first[name].place) for name, count in calls.items()]
        tables = (
            markup.text_table(["op", "shape", "dtype", "reason", "uses"], ops),
            markup.text_table(["kernel", "calls", "first built around"], kernels),
        )
        return "\n\n".join([self._summary(), *tables])

    def _kind(self, decision: Decision) -> str:
        has_low_weights = decision.origin.node in self._precision.narrow_weights
        kind = "weights" if has_low_weights else decision.dtype
        return self._precision.tiers.get(decision.origin.node, kind)

    def _chips(self, decision: Decision) -> list[Html]:
        casts = [chip("cast", "cast")] * (decision.origin.node in self._precision.casts)
        return [*casts, chip(decision.origin.op, self._kind(decision))]

    def _kernel(self, origin: Origin, name: str, lead: Origin) -> Html:
        """Its code is shown once, under the op that it is built around."""
        if lead.node != origin.node and lead.node in self._shapes:
            return tag("div", "It is part of ", tag("code", name), f", the kernel of {lead.place}.")
        loops = (
            tag("div", f"The inner loop of its {form}:", tag("pre", text))
            for form, text in self._code(name).loops()
        )
        return folded(["kernel", tag("code", name)], *loops)

    def _op(self, decision: Decision) -> Html:
        origin, dtype, reason = decision
        source = linecache.getline(origin.file, origin.line).strip()
        kernels = list(
            itertools.starmap(
                functools.partial(self._kernel, origin), self._kernels_by_op[origin.node].items()
            )
        )
        return folded(
            [
                *self._chips(decision),
                tag("code", self._shape(origin)),
                tag("code", source, class_="dim"),
            ],
            tag(
                "div",
                f"{dtype}: {reason}. ",
                tag("span", f"{origin.portable().file}:{origin.line}", class_="dim"),
            ),
            *kernels or [tag("div", "No kernel: it is a view, or was folded or merged.")],
        )

    def _likeness(self, item: _Module | Decision) -> object:
        """A key that is equal for numbered modules with the same decisions, drawn once."""
        if not isinstance(item, _Module) or not item.name.isdigit():
            return id(item)
        return [(d.origin.op, d.origin.line, self._kind(d)) for d in item.decisions()]

    def _contents(self, module: _Module, depth: int) -> Iterator[Html]:
        for _, group in itertools.groupby(module.items, self._likeness):
            item, *others = group
            if not isinstance(item, _Module):
                yield self._op(item)
                continue
            name = f"{item.name} to {others[-1].name}" if others else item.name  # type: ignore[union-attr]
            while len(item.items) == 1 and isinstance(only := item.items[0], _Module):
                name, item = f"{name}.{only.name}", only
            inside = list(item.decisions())
            counts = Counter(map(self._kind, inside))
            flow = markup.joined((markup.joined(self._chips(d)) for d in inside), " &rarr; ")
            overview = (
                [flow] if len(inside) <= 6 else [chip(f"{n} ops", k) for k, n in counts.items()]
            )
            alike = [tag("span", f"({len(others) + 1} alike)", class_="dim")] * bool(others)
            contents = self._contents(item, depth + 1)
            is_open = depth < 2 and len(inside) > 12
            yield folded([tag("b", name), *alike, *overview], *contents, is_open=is_open)

    def _repr_html_(self) -> str:
        root = _Module("")
        for decision in self.ops:
            root.add(decision.origin.module.split(".") if decision.origin.module else [], decision)
        legend = [
            chip("32 bits", "fp32"),
            chip("16 bits", "low"),
            chip("16-bit weights", "weights"),
            *(chip(tier, tier) for tier in sorted(set(self._precision.tiers.values()))),
        ]
        key = markup.joined(
            [*legend, chip("cast", "cast"), "Open an op for its kernel and code."], " "
        )
        return markup.page(tag("p", self._summary()), tag("p", key), *self._contents(root, 0))


@dataclass(frozen=True, repr=False)
class SourceLine:
    ops: tuple[Decision, ...]
    kernels: dict[str, Code]

    @property
    def code(self) -> dict[str, str]:
        """Each kernel's generated code, by its name."""
        return {name: code.generated for name, code in self.kernels.items()}

    def _rows(self) -> list[tuple[str, str, str]]:
        return [(origin.place, dtype, reason) for origin, dtype, reason in self.ops]

    def __repr__(self) -> str:
        table = markup.text_table(["op", "dtype", "reason"], self._rows())
        loops = ((name, *loop) for name, code in self.kernels.items() for loop in code.loops())
        return "\n\n".join([table, *(f"{name}, {form}\n{text}" for name, form, text in loops)])

    def _repr_html_(self) -> str:
        kernels = (
            folded(
                [tag("code", name), form], tag("pre", loop), folded(["All of it"], tag("pre", text))
            )
            for name, code in self.kernels.items()
            for (form, loop), text in zip(code.loops(), code)
        )
        return markup.page(markup.html_table(["op", "dtype", "reason"], self._rows()), *kernels)
