"""Prepares weights for kernels, and keeps one copy of each however many builds read it."""

import ctypes
import hashlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.execution.cpu import CpuRunner
from tvmcast.runtime.execution.gpu.code import GpuCode
from tvmcast.runtime.execution.memory import Arena, Scratch
from tvmcast.runtime.execution.program import Constant, Function, Instance, Program

Identity = tuple[int, ...]
"""Stands for the values of one weight. It starts with a number from `new_serial`."""

_SKIP_CALL = 1
"""What an instrument of the Relax VM returns, before a call, to have it left out."""

new_serial = itertools.count().__next__
_prepared: weakref.WeakValueDictionary[bytes, Constant] = weakref.WeakValueDictionary()


class Weight(NamedTuple):
    """One of the model's weights, as `prepare` takes it."""

    identity: Identity
    source: Constant | Callable[[], Constant]
    """Its dense values on the host, or a function that makes them when they are needed."""


class _Preparer(CpuRunner):
    """Runs the calls of `prepare` that lead to the `wanted` results, one weight at a time.

    A weight that has to be made is made just before it is read, and dropped for the next one.
    """

    def __init__(self, prepare: Function, weights: Sequence[Weight], wanted: Sequence[int]) -> None:
        assert not isinstance(prepare.code, GpuCode)
        super().__init__(prepare.code.library, prepare.entry, prepare.plan, (), Scratch())
        self._sources = [weight.source for weight in weights]
        self._makers = {at: x for at, x in enumerate(self._sources) if callable(x)}
        self._made: dict[int, Constant] = {}
        self._needed: set[int] = set()
        live, plan = {len(weights) + at for at in wanted}, prepare.plan
        for number in reversed(range(len(plan.calls))):
            positions, count = plan.calls[number][1], plan.results[number]
            if not live.isdisjoint(positions[-count:]):
                live.difference_update(positions[-count:])
                live.update(positions[:-count])
                self._needed.add(number)

    def run(self, outputs: Sequence[int]) -> None:
        def around(_: object, name: str, is_before: bool, result: object, *args: int) -> int:
            _, number, *positions = args
            if number not in self._needed:
                return _SKIP_CALL
            if absent := (self._makers.keys() & positions) - self._made.keys():
                self._made = {at: x for at, x in self._made.items() if at in positions}
                for at in absent:
                    self._made[at] = self._makers[at]()
                    table[at] = self._made[at].address
            return 0

        is_plain = not self._makers and len(self._needed) == len(self._plan.calls)
        frame = self._new_frame(None if is_plain else around)
        table = frame.table
        inputs = [0 if callable(source) else source.address for source in self._sources]
        self._run(frame, {}, [*inputs, *outputs])


@dataclass(frozen=True)
class Executable:
    """A function without its constants, and the one that makes them from the model's weights."""

    prepare: Function
    main: Function

    def loaded(self) -> Self:
        """Raises now if the code cannot be loaded."""
        Instance(Program({"prepare": self.prepare, "main": self.main}))
        return self

    def _keys(self, identities: Sequence[Identity]) -> list[bytes]:
        """Hashes how each result of `prepare` is made. A kernel's name stands for its content."""
        keys = {at: repr(identity).encode() for at, identity in enumerate(identities)}
        for (kernel, positions), count in zip(self.prepare.plan.calls, self.prepare.plan.results):
            recipe = b"\0".join([kernel.encode(), *(keys[at] for at in positions[:-count])])
            for number, at in enumerate(positions[-count:]):
                keys[at] = hashlib.sha256(recipe + bytes([number])).digest()
        return [keys[len(identities) + at] for at in range(len(self.prepare.plan.outputs))]

    def with_weights(self, weights: Sequence[Weight]) -> tuple[Function, list[float]]:
        """Returns `main` with its constants prepared from `weights`, which it does not keep.

        Also returns the largest finite magnitude of each weight that was cast to float16.
        """
        keys, count = self._keys([x.identity for x in weights]), len(self.main.plan.constants)
        known = [_prepared.get(key) for key in keys]
        if None in known:
            sizes = [evaluate(spec.nbytes, {}) for spec in self.prepare.plan.outputs]
            made: dict[int, Constant] = {}
            # A known value that a new one depends on is computed again, into memory that goes.
            for is_new in (True, False):
                places = [at for at, found in enumerate(known) if (found is None) is is_new]
                arena = Arena([sizes[at] for at in places])
                made |= {at: Constant(start, arena) for at, start in zip(places, arena.addresses)}
            # The constants keep the ranges known, or the next build would read every weight.
            measured = [known[at] or made[at] for at in range(count, len(keys))]
            made |= {
                at: Constant(made[at].address, (made[at].owner, measured)) for at in range(count)
            }
            wanted = [at for at, found in enumerate(known) if found is None]
            outputs = [made[at].address for at in range(len(keys))]
            _Preparer(self.prepare, weights, wanted).run(outputs)
            known = [_prepared.setdefault(key, made[at]) for at, key in enumerate(keys)]
        constants = tuple(filter(None, known))
        ranges = [ctypes.c_float.from_address(each.address).value for each in constants[count:]]
        return replace(self.main, constants=constants[:count]), ranges
