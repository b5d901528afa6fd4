"""What a compiled function needs in order to run, as data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from tvmcast.runtime.core import symbolic
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.origin import Origin
from tvmcast.runtime.core.symbolic import Shape, Size, product
from tvmcast.runtime.errors import PrecisionOverflowError

_TENSORS = ("inputs", "outputs", "constants")
STOCK_CHUNKS = 256
"""The parts of a parallel loop for TVM's own thread pool."""
Timings = list[tuple[int, float]]
"""Each call that a run made, by its number in the plan, with the seconds that it took."""


class TensorSpec(NamedTuple):
    """A dense row-major tensor."""

    name: str
    shape: Shape
    dtype: str

    @property
    def nbytes(self) -> Size:
        return product(self.shape) * ITEMSIZE[self.dtype]

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "shape": list(map(symbolic.to_json, self.shape))}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        shape = tuple(map(symbolic.from_json, document["shape"]))
        return cls(document["name"], shape, document["dtype"])


def failure_code(call: int, guard: int = 0) -> int:
    """What a kernel leaves in the failure word. Guards count from 1, and 0 is a failed check."""
    return call + (guard << 32)


class Guard(NamedTuple):
    """A cast to float16 that reports an overflow."""

    code: int
    origin: Origin
    advice: str


class Block(NamedTuple):
    """A run of a plan's calls, and where to go after it."""

    start: int
    stop: int
    test: int | None
    """The position of a bool. If that is true, the next block follows instead of the target."""
    target: int


@dataclass(frozen=True)
class Plan:
    """The function takes one table of 64-bit words: the values of `symbols`, then the addresses of
    `inputs`, `outputs`, `constants` and `slots`. A kernel that fails leaves a `failure_code` in
    the word before the table. The word before that says how parallel loops are cut: into two to
    the power of it chunks.
    """

    symbols: tuple[str, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    constants: tuple[TensorSpec, ...]
    slots: tuple[Size, ...]
    """The bytes of each region that intermediate values take turns in."""
    calls: tuple[tuple[str, tuple[int, ...]], ...]
    """Each kernel in order, with the table positions of its arguments."""
    origins: tuple[Origin, ...]
    """For each call, the op that its kernel was built around."""
    in_place: tuple[tuple[int, int], ...]
    """The (input, output) pairs that may have one address, which saves a copy."""
    parallel: bool
    guards: tuple[Guard, ...]
    flops: tuple[Size, ...]
    """The FLOPs of each call's matrix products."""
    results: tuple[int, ...]
    """How many results each call has."""
    blocks: tuple[Block, ...]
    """Its branches and loops. With none, all the calls run once, in order."""
    most_chunks: int = 1 << 20
    """A plan that does not state it has kernels which always cut a loop into `STOCK_CHUNKS`."""

    def walk(self, holds: Callable[[int], bool]) -> Iterator[int]:
        """Yields the number of each block to run. `holds` reads the bool at a position."""
        at = 0
        while at < len(self.blocks):
            start, stop, test, target = self.blocks[at]
            if start < stop:
                yield at
            at = at + 1 if test is not None and holds(test) else target

    def overflow(self, code: int) -> PrecisionOverflowError | None:
        found = (guard for guard in self.guards if guard.code == code)
        return next((PrecisionOverflowError.of(g.advice, g.origin) for g in found), None)

    def portable(self) -> Self:
        """This plan without the folders of the machine that built it."""
        guards = tuple(guard._replace(origin=guard.origin.portable()) for guard in self.guards)
        return replace(self, origins=tuple(map(Origin.portable, self.origins)), guards=guards)

    def to_json(self) -> dict[str, Any]:
        specs = {key: [spec.to_json() for spec in getattr(self, key)] for key in _TENSORS}
        sizes = {key: list(map(symbolic.to_json, getattr(self, key))) for key in ("slots", "flops")}
        symbols = list(map(symbolic.symbol_to_json, self.symbols))
        return {**vars(self), **specs, **sizes, "symbols": symbols}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        inputs, outputs, constants = (
            tuple(map(TensorSpec.from_json, document[key])) for key in _TENSORS
        )
        return cls(
            tuple(map(symbolic.symbol_from_json, document["symbols"])),
            inputs,
            outputs,
            constants,
            tuple(map(symbolic.from_json, document["slots"])),
            tuple((name, tuple(positions)) for name, positions in document["calls"]),
            tuple(Origin(*origin) for origin in document["origins"]),
            tuple((given, made) for given, made in document["in_place"]),
            document["parallel"],
            tuple(Guard(code, Origin(*origin), text) for code, origin, text in document["guards"]),
            tuple(map(symbolic.from_json, document["flops"])),
            tuple(document["results"]),
            tuple(Block(*block) for block in document["blocks"]),
            document.get("most_chunks", STOCK_CHUNKS),
        )
