"""Keys and values in memory that a step writes in place, with room to spare."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arrays import Tensor

_LEAST_ROOM = 128


class CacheSpec(NamedTuple):
    """Describes one layer's keys, or its values: [batch, heads, capacity, features]."""

    heads: int
    features: int
    dtype: str
    window: int
    """How many positions a query sees, or 0 for all."""


def windows_of(layout: Sequence[CacheSpec]) -> list[int]:
    """The distinct windows. They start with 0, whether or not a layer sees everything."""
    return sorted({0, *(spec.window for spec in layout)})


class KeyValueCache:
    """Every layer's keys and values. It only appends, so a view of the part in use stays valid."""

    def __init__(self, layout: Sequence[CacheSpec], batch: int, like: Tensor) -> None:
        self.layout, self.batch, self._like = layout, batch, like
        self.held = dict.fromkeys(windows_of(layout), 0)
        """By window, how many of the latest positions its tensors hold. For 0 that is all."""
        self._capacity = dict.fromkeys(self.held, 0)
        self.places: dict[CacheSpec, list[int]] = {}
        """Tensors with equal specs lie in one block. These are their positions in `layout`."""
        for at, spec in enumerate(layout):
            self.places.setdefault(spec, []).append(at)
        self.blocks = {spec: self._empty(spec, 0) for spec in self.places}
        self.buffers = self.in_order(self.blocks.values())
        self.addresses = [0] * len(layout)

    def _empty(self, spec: CacheSpec, capacity: int) -> Tensor:
        shape = (len(self.places[spec]), self.batch, spec.heads, capacity, spec.features)
        return arrays.empty(shape, spec.dtype, self._like)

    def in_order(self, blocks: Iterable[Tensor]) -> list[Tensor]:
        """Splits each block, or a part of each, into its tensors, in the order of `layout`."""
        found: dict[int, Tensor] = {}
        for places, block in zip(self.places.values(), blocks):
            found.update(zip(places, block))
        return [found[at] for at in range(len(found))]

    def start_from(self, past: Sequence[Tensor], length: int) -> None:
        """Takes over these keys and values. The next `reserve` copies them."""
        self.buffers = list(past)
        self.held |= {0: length} | {s.window: x.shape[2] for s, x in zip(self.layout, past)}

    def reserve(self, count: int, keeps_all: bool = False) -> None:
        """Makes room for `count` more positions, dropping those that have left a window."""
        for window, held in self.held.items():
            # Never quite full, which a trace takes for another layout.
            if held + count < self._capacity[window]:
                continue
            slides = window and not keeps_all
            kept = min(held, window - 1) if slides else held
            capacity = kept + count + max(_LEAST_ROOM, 0 if slides else kept // 2)
            for spec in (spec for spec in self.places if spec.window == window):
                self.blocks[spec] = block = self._empty(spec, capacity)
                for at, buffer in zip(self.places[spec], block):
                    buffer[:, :, :kept] = self.buffers[at][:, :, held - kept : held]
                    self.buffers[at], self.addresses[at] = buffer, arrays.address(buffer)
            self.held[window], self._capacity[window] = kept, capacity

    def lengths(self, count: int) -> list[int]:
        """What `held` will be after `count` more positions. A step takes them as size inputs."""
        return [held + count for held in self.held.values()]

    def advance(self, count: int) -> None:
        self.held = {window: held + count for window, held in self.held.items()}
