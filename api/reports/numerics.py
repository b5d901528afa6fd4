"""What `tvmcast.numerics` returns."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvmcast.runtime.core import markup
from tvmcast.runtime.core.dtypes import NARROW_FLOATS
from tvmcast.runtime.core.markup import COLOURS, Html, tag
from tvmcast.runtime.core.origin import Origin

_HEADER = ("op", "dtype", "min", "max", "max |x| in fp32", "NaN", "Inf", "underflow", "error")
_WIDTH, _MARGIN, _TOP, _ZERO, _LETTER = 760, 48, 24, 186, 6.2
_TEXT_ROWS = 12


class OpNumerics(NamedTuple):
    origin: Origin
    dtype: str
    smallest: float
    largest: float
    """The greatest magnitude among the finite values."""
    magnitude: float
    """The largest finite magnitude in float32, masks aside."""
    nans: int
    infinities: int
    underflows: int
    """Values that are zero, and are not in float32."""
    error: float
    overflows: bool
    """Whether some value is finite only in float32."""

    def cells(self) -> tuple[object, ...]:
        ranges = (f"{x:.3g}" for x in (self.smallest, self.largest, self.magnitude))
        counts = self.nans, self.infinities, self.underflows
        return self.origin.place, self.dtype, *ranges, *counts, f"{self.error:.1e}"


def _layer(op: OpNumerics) -> str:
    """The numbered block that it is in, or else its outer modules."""
    found = re.match(r"(?:.*?\.)??\d+(?:\.\d+)*(?![^.])", op.origin.module)
    return found[0] if found else ".".join(op.origin.module.split(".")[:2])


def _layers(ops: Sequence[OpNumerics], x: Callable[[float], float]) -> Iterator[Html]:
    """A band for each layer, with as much of its name as fits below."""
    start, free_from = 0, 0.0
    for number, (name, run) in enumerate(itertools.groupby(ops, _layer)):
        left, right = x(start), x(start := start + len(list(run)))
        band = {
            "x": left,
            "y": _TOP - 4,
            "width": round(right - left, 1),
            "height": _ZERO - _TOP + 10,
        }
        yield tag(
            "rect", tag("title", name), **band, fill="#888", opacity=0.12 * (number % 2) or 0.01
        )
        tails = (".".join(name.split(".")[at:]) for at in range(name.count(".") + 1))
        label = next((tail for tail in tails if len(tail) * _LETTER <= max(right - left, 14)), "")
        if label and (left + right - len(label) * _LETTER) / 2 > free_from:
            free_from = (left + right + len(label) * _LETTER) / 2 + 2
            yield tag("text", label, x=(left + right) / 2, y=_ZERO + 20, text_anchor="middle")


def _plot(title: str, ops: Sequence[OpNumerics], values: list[float], limit: float | None) -> Html:
    """A dot for each op, on a logarithmic axis with 0 below it and infinity at its top."""
    shown = [x for x in (*values, limit or 0) if 0 < x < math.inf] or [1.0]
    high = math.ceil(math.log10(max(shown)) + 0.01)
    low = max(math.floor(math.log10(min(shown))), high - 12)

    def x(position: float) -> float:
        return round(_MARGIN + position / len(ops) * (_WIDTH - _MARGIN), 1)

    def y(value: float) -> float:
        power = math.log10(max(value, 10.0**low)) if value < math.inf else high
        return (
            round(_TOP + (high - power) / (high - low) * (_ZERO - _TOP - 18), 1) if value else _ZERO
        )

    def marks() -> Iterator[Html]:
        yield tag("text", title, x=_MARGIN, y=12, font_weight="bold")
        yield from _layers(ops, x)
        powers = range(low, high + 1, 1 + (high - low) // 8)
        for label, value in (("0", 0), *((f"1e{power}", 10.0**power) for power in powers)):
            yield tag("path", d=f"M{_MARGIN} {y(value)}H{_WIDTH}", stroke="#8884")
            yield tag("text", label, x=_MARGIN - 6, y=y(value) + 4, text_anchor="end")
        if limit:
            yield tag(
                "path", d=f"M{_MARGIN} {y(limit)}H{_WIDTH}", stroke="#ef4444", stroke_dasharray=4
            )
            yield tag("text", "float16's limit", x=_MARGIN + 4, y=y(limit) - 4, fill="#ef4444")
        for at, (op, value) in enumerate(zip(ops, values)):
            colour = "#ef4444" if op.overflows else COLOURS.get(op.dtype, COLOURS["float32"])
            label = tag("title", f"{op.origin.place}: {value:.3g}")
            yield tag("circle", label, cx=x(at + 0.5), cy=y(value), r=2.5, fill=colour)

    return tag("div", tag("svg", *marks(), viewBox=f"0 0 {_WIDTH} {_ZERO + 26}", width=_WIDTH))


@dataclass(frozen=True, repr=False)
class Numerics:
    dtype: str
    error: float
    """The relative error of the model's outputs."""
    low_share: float
    ops: tuple[OpNumerics, ...]

    @property
    def first_overflow(self) -> OpNumerics | None:
        return next((op for op in self.ops if op.overflows), None)

    def _summary(self) -> list[str]:
        lines = [
            f"Error {self.error:.1e}, with {self.low_share:.0%} of matmul FLOPs below float32."
        ]
        if first := self.first_overflow:
            origin = first.origin.portable()
            lines.append(f"The first op to overflow is {origin}: it reaches {first.magnitude:.3g}.")
        return lines

    def __repr__(self) -> str:
        first = self.first_overflow
        chosen = (
            self.ops[max(self.ops.index(first) - 4, 0) :]
            if first
            else sorted(self.ops, key=lambda op: -op.error)
        )
        title = "The ops around it:" if first else "The ops with the largest error:"
        table = markup.text_table(_HEADER, (op.cells() for op in chosen[:_TEXT_ROWS]))
        return "\n".join([*self._summary(), "", title, table])

    def _repr_html_(self) -> str:
        limit = NARROW_FLOATS["float16"] if self.dtype == "float16" else None
        rows = [
            (name, markup.chip(dtype, "bad" if op.overflows else op.dtype), *rest)
            for op in self.ops
            for name, dtype, *rest in [op.cells()]
        ]
        kinds = (
            ("32 bits", "fp32"),
            ("16 bits", "low"),
            ("int8", "int8"),
            ("int4", "int4"),
            ("not finite", "bad"),
        )
        return markup.page(
            *(tag("p", line) for line in self._summary()),
            tag("p", markup.joined((markup.chip(*kind) for kind in kinds), " ")),
            _plot(
                "Largest magnitude in float32, op by op",
                self.ops,
                [op.magnitude for op in self.ops],
                limit,
            ),
            _plot("Error against float32", self.ops, [op.error for op in self.ops], None),
            markup.folded([f"All {len(rows)} ops"], markup.html_table(_HEADER, rows)),
        )
