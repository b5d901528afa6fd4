"""Chooses, among the functions that were compiled for a call, the first that fits its shapes."""

import functools
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution.constraints import Constraints

Shapes = tuple[Sequence[int], ...]
T = TypeVar("T")


def _first_fitting(
    entries: Sequence[tuple[T, Constraints]], shapes: Shapes
) -> tuple[T, dict[str, int]]:
    refusals = []
    for entry, constraints in entries:
        try:
            return entry, constraints.check(shapes)
        except ArgumentError as refusal:
            refusals.append(str(refusal))
    raise ArgumentError(refusals[0] if refusals else "nothing has been compiled for this call")


class Dispatcher(Generic[T]):
    """`choose(shapes)` gives an entry and its sizes, or raises why the first one does not fit."""

    def __init__(self, entries: Iterable[tuple[T, Constraints]] = ()) -> None:
        # Entries are only appended and a refusal is not cached, so no answer goes stale.
        self._entries = list(entries)
        self.choose = functools.lru_cache(1024)(functools.partial(_first_fitting, self._entries))
