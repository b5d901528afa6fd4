"""What a model remembers of a sequence, in memory that each step updates.

Each kind of state has a class. The layers whose state has the same spec share one block, so that
a step does no work for each layer.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arrays import Tensor

_LEAST_ROOM, _ROUND = 128, 4096


class KeysSpec(NamedTuple):
    """Describes one layer's keys, or its values: [batch, heads, capacity, features]."""

    heads: int
    features: int
    dtype: str
    window: int
    """How many positions a query sees, or 0 for all."""


class RecurrentSpec(NamedTuple):
    """Describes a state of fixed size, such as a scan's or a convolution's: [batch, *shape]."""

    shape: tuple[int, ...]
    dtype: str


Spec = KeysSpec | RecurrentSpec


def spec_from(fields: Sequence[Any]) -> Spec:
    """Reads a spec as a manifest has it."""
    return KeysSpec(*fields) if len(fields) > 2 else RecurrentSpec(tuple(fields[0]), fields[1])


def windows_of(specs: Sequence[Spec]) -> list[int]:
    """The distinct windows. They start with 0, whether or not a layer sees everything."""
    return sorted({0, *(spec.window for spec in specs if isinstance(spec, KeysSpec))})


class _Block:
    """Tensors of one spec, stacked, with the address of each."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.buffers = values, list(values)
        self.addresses = list(map(arrays.address, self.buffers))


class Layers:
    """The state of the layers that have one spec. `places` are its tensors' among all."""

    def __init__(self, places: list[int], values: Tensor, dtype: str) -> None:
        self.places, self.block, self._dtype = places, _Block(values), dtype
        self._spare: _Block | None = None

    def _empty(self, shape: Sequence[int]) -> _Block:
        return _Block(arrays.empty(shape, self._dtype, self.block.values))

    def spare(self) -> _Block:
        """A second block, for a step that cannot write the first in place."""
        if not self._spare or self._spare.values.shape != self.block.values.shape:
            self._spare = self._empty(self.block.values.shape)
        return self._spare

    def swap(self) -> None:
        self.block, self._spare = self.spare(), self.block


class Recurrent(Layers):
    """A summary of all positions so far, which starts at zero."""

    def __init__(self, spec: RecurrentSpec, places: list[int], batch: int, like: Tensor) -> None:
        shape = (len(places), batch, *spec.shape)
        super().__init__(places, arrays.zeros(shape, spec.dtype, like), spec.dtype)

    def start_from(self, past: Sequence[Tensor]) -> None:
        for buffer, values in zip(self.block.buffers, past):
            buffer[...] = values

    def in_use(self, keeps_all: bool) -> Tensor:
        return self.block.values

    def can_drop(self, length: int, count: int) -> bool:
        return not count

    def row(self, at: int, length: int, dropped: int) -> Tensor:
        return self.block.values[:, at]

    def put(self, at: int, row: Tensor) -> None:
        self.block.values[:, at] = row


class Full(Layers):
    """Keys or values of every position. It only appends, so a view of those in use stays valid."""

    def __init__(self, spec: KeysSpec, places: list[int], batch: int, like: Tensor) -> None:
        shape = (len(places), batch, spec.heads, 0, spec.features)
        super().__init__(places, arrays.empty(shape, spec.dtype, like), spec.dtype)
        self.window, self.held = spec.window, 0
        self._past: Sequence[Tensor] = ()

    def start_from(self, past: Sequence[Tensor]) -> None:
        """The next `reserve` copies them."""
        self._past, self.held = past, past[0].shape[2]

    def _needed(self, keeps_all: bool) -> int:
        """How many of the latest positions a later query can see."""
        return self.held

    def in_use(self, keeps_all: bool) -> Tensor:
        return self.block.values[:, :, :, self.held - self._needed(keeps_all) : self.held]

    def allocate(self, held: int, count: int, grows: bool) -> None:
        """Takes a new block, which has room for `count` positions after `held`, and then some."""
        *leading, _, features = self.block.values.shape
        capacity = held + count + max(_LEAST_ROOM, held // 2 * grows)
        self.block, self.held = self._empty((*leading, capacity, features)), held

    def reserve(self, count: int, keeps_all: bool) -> None:
        # Never quite full, which a trace takes for another layout.
        if self.held + count < self.block.values.shape[3]:
            return
        held, past, self._past = self.held, self._past or self.block.buffers, ()
        self.allocate(self._needed(keeps_all), count, keeps_all or not self.window)
        for buffer, values in zip(self.block.buffers, past):
            buffer[:, :, : self.held] = values[:, :, held - self.held : held]

    def _own(self, length: int) -> int:
        """How many of the latest positions are a sequence's own, if it has `length`."""
        return length

    def can_drop(self, length: int, count: int) -> bool:
        """Whether a sequence of `length` could go on without its last `count` positions."""
        return self._own(length) - count >= min(length - count, (self.window or length + 1) - 1)

    def row(self, at: int, length: int, dropped: int) -> Tensor:
        return self.block.values[:, at, :, self.held - self._own(length) : self.held - dropped]

    def put(self, at: int, row: Tensor) -> None:
        start = self.held - row.shape[2]
        if start > 0:
            # A mask hides these, and would not hide a NaN.
            self.block.values[:, at, :, :start] = 0
        self.block.values[:, at, :, max(start, 0) : self.held] = row[:, :, max(-start, 0) :]


class Window(Full):
    """Keys or values of the latest positions. The others are dropped when room runs out."""

    def _needed(self, keeps_all: bool) -> int:
        return self.held if keeps_all else min(self.held, self.window - 1)

    def _own(self, length: int) -> int:
        # A sequence may have joined a batch with no more than it needs.
        return min(length, self._needed(self.block.values.shape[1] == 1))


class Past(NamedTuple):
    """Views of one sequence's state after `length` positions, one for each group of layers."""

    length: int
    rows: list[Tensor]


class State:
    """Every layer's state, for the first `batch` of its rows. Shorter sequences start later."""

    def __init__(self, specs: Sequence[Spec], batch: int, like: Tensor) -> None:
        self.specs, self.batch, self.rows, self.length = specs, batch, batch, 0
        places: dict[Spec, list[int]] = {}
        for at, spec in enumerate(specs):
            places.setdefault(spec, []).append(at)
        self.groups: list[Recurrent | Full] = [
            Recurrent(spec, where, batch, like)
            if isinstance(spec, RecurrentSpec)
            else (Window if spec.window else Full)(spec, where, batch, like)
            for spec, where in places.items()
        ]

    def _growing(self) -> list[Full]:
        return [group for group in self.groups if isinstance(group, Full)]

    def in_order(self, groups: Iterable[Iterable[Any]]) -> list[Any]:
        """Takes something for each tensor, group by group, and puts it in the order of `specs`."""
        found: list[Any] = [None] * len(self.specs)
        for group, items in zip(self.groups, groups):
            for at, item in zip(group.places, items):
                found[at] = item
        return found

    @property
    def buffers(self) -> list[Tensor]:
        return self.in_order(group.block.buffers for group in self.groups)

    def start_from(self, past: Sequence[Tensor], length: int) -> None:
        """Takes over the state after `length` positions."""
        self.length = length
        for group in self.groups:
            group.start_from([past[at] for at in group.places])

    def reserve(self, count: int, keeps_all: bool = False) -> None:
        """Makes room for `count` more positions. With `keeps_all`, no window drops any."""
        for group in self._growing():
            group.reserve(count, keeps_all)

    def room(self) -> int:
        """How many more positions fit before some memory moves. With no keys, some round number."""
        rooms = (group.block.values.shape[3] - group.held for group in self._growing())
        return min(rooms, default=_ROUND - self.length % _ROUND)

    def lengths(self, count: int) -> list[int]:
        """For each of `windows_of`, the positions held after `count` more. A step takes these."""
        held = {0: self.length} | {group.window: group.held for group in self._growing()}
        return [held[window] + count for window in sorted(held)]

    def advance(self, count: int) -> None:
        self.length += count
        for group in self._growing():
            group.held += count

    def trim(self, length: int) -> None:
        """Forgets the positions after `length`, where `can_trim` allows that."""
        self.advance(length - self.length)

    def can_trim(self, length: int, shorter: int) -> bool:
        """Whether a sequence of `length` can go on from its first `shorter` positions."""
        return all(group.can_drop(length, length - shorter) for group in self.groups)

    def past(self, row: int, length: int, shorter: int) -> Past:
        """The state after the first `shorter` positions of a row's sequence, which has `length`."""
        return Past(shorter, [group.row(row, length, length - shorter) for group in self.groups])

    def put(self, row: int, past: Past) -> None:
        """Copies a sequence that is no longer than this state into a row."""
        for group, values in zip(self.groups, past.rows):
            group.put(row, values)

    def fork(self, pasts: Sequence[Past], rows: int = 1) -> Self:
        """A state like this one, whose first rows go on by themselves from `pasts`."""
        twin = type(self)(self.specs, rows, self.groups[0].block.values)
        twin.batch, twin.length = len(pasts), max(past.length for past in pasts)
        for group, *parts in zip(twin.groups, *(past.rows for past in pasts)):
            if isinstance(group, Full):
                group.allocate(max(part.shape[2] for part in parts), 0, not group.window)
        for row, past in enumerate(pasts):
            twin.put(row, past)
        return twin


def most_bytes(spec: Spec, length: int, run: int) -> int:
    """What one tensor of a sequence's state can take, if a step adds at most `run` positions."""
    if isinstance(spec, RecurrentSpec):
        return 2 * math.prod(spec.shape) * ITEMSIZE[spec.dtype]
    positions = min(length, spec.window + run) if spec.window else length + length // 2
    return (positions + _LEAST_ROOM) * spec.heads * spec.features * ITEMSIZE[spec.dtype]
