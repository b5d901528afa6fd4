"""Checks a call's shapes against what was compiled, and finds the symbolic sizes in them."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tvmcast.runtime.core import symbolic
from tvmcast.runtime.core.symbolic import Size, evaluate, symbols, terms
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution.plan import TensorSpec

SIZE = "size"
"""The dtype of an input that is a size. It is passed as an int64 scalar, and checked as a shape
with that one extent."""


@dataclass(frozen=True)
class Condition:
    """Something that a trace assumed about the sizes. It holds where `margin` is positive."""

    text: str
    margin: Size
    waived_by: tuple[str, ...] = ()
    """Sizes that may be 0 or 1 regardless, because it only chose between equal ways to do an op."""

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return any(sizes[name] < 2 for name in self.waived_by) or evaluate(self.margin, sizes) > 0

    def to_json(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "margin": symbolic.to_json(self.margin),
            "waived_by": self.waived_by,
        }


@functools.lru_cache(maxsize=4096)
def linear_form(size: Size) -> tuple[str, int, int] | None:
    """(symbol, a, b), if `size` is `a * symbol + b`."""
    match [term for term in terms(size) if term[0]]:
        case [((symbol,), scale)] if symbol in symbols(size):
            return symbol.key, scale, dict(terms(size)).get((), 0)
    return None


def solve(size: Size, extent: int, known: dict[str, int]) -> None:
    if form := linear_form(size):
        known.setdefault(form[0], (extent - form[2]) // form[1])


@dataclass(frozen=True)
class Constraints:
    """The shapes for which a trace is the model."""

    inputs: Sequence[TensorSpec]
    ranges: Mapping[str, tuple[int, int | None]]
    conditions: tuple[Condition, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "inputs": [spec.to_json() for spec in self.inputs],
            "ranges": dict(self.ranges),
            "conditions": [condition.to_json() for condition in self.conditions],
        }

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        conditions = (
            Condition(entry["text"], symbolic.from_json(entry["margin"]), tuple(entry["waived_by"]))
            for entry in document["conditions"]
        )
        inputs = tuple(map(TensorSpec.from_json, document["inputs"]))
        return cls(inputs, document["ranges"], tuple(conditions))

    def _refusal(self, problem: str, about: Iterable[Size], sizes: dict[str, int]) -> ArgumentError:
        """An error that states the problem, and where each size in `about` comes from."""
        mentioned, notes = {s.key for size in about for s in symbols(size)} & sizes.keys(), {}
        for spec in reversed(self.inputs):
            for axis, size in enumerate(spec.shape):
                for name in mentioned.intersection(symbol.key for symbol in symbols(size)):
                    notes[name] = f"{name} = {sizes[name]} comes from axis {axis} of '{spec.name}'"
        return ArgumentError(f"{problem} ({'; '.join(notes.values())})" if notes else problem)

    def sizes_in(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """The value of each symbol, whether or not the ranges and conditions allow it."""
        sizes: dict[str, int] = {}
        for spec, shape in zip(self.inputs, shapes):
            for size, extent in zip(spec.shape, shape) if len(shape) == len(spec.shape) else ():
                solve(size, extent, sizes)
        for spec, shape in zip(self.inputs, shapes):
            ranks_agree = len(shape) == len(spec.shape)
            if not ranks_agree or list(shape) != [evaluate(size, sizes) for size in spec.shape]:
                problem = f"argument '{spec.name}': expected shape {spec.shape}, got {tuple(shape)}"
                raise self._refusal(problem, spec.shape, sizes)
        return sizes

    def allow(self, shapes: Sequence[Sequence[int]]) -> bool:
        try:
            self.check(shapes)
        except ArgumentError:
            return False
        return True

    def check(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        sizes = self.sizes_in(shapes)
        for name, value in sizes.items():
            low, high = self.ranges.get(name, (0, None))
            if value < low or (high is not None and value > high):
                limit = f"at least {low}" if value < low else f"at most {high}"
                about = [symbolic.Symbol(name).expr]
                raise self._refusal(f"expected size {name} to be {limit}", about, sizes)
        for condition in self.conditions:
            if not condition.holds(sizes):
                problem = f"the model was traced for sizes that satisfy {condition.text}"
                raise self._refusal(problem, [condition.margin], sizes)
        return sizes
