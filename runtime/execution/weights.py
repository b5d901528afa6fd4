"""Prepares weights for kernels, and keeps one copy of each however many builds read it."""

import collections
import ctypes
import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from tvmcast.runtime.core.capacity import require_memory
from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.execution.cpu import CodeInMemory, CpuRunner, LinkedCode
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
    source: Constant | Callable[[int, int], Constant]
    """Its dense values on the host, or a function that makes the rows between two offsets."""


class Span(NamedTuple):
    """The strips of a weight or a constant that one of `prepare`'s tensors stands for in turn."""

    whole: int
    start: int
    strips: int
    nbytes: int

    def offset(self, strip: int) -> int:
        return self.start + strip * self.nbytes


class _Preparer(CpuRunner):
    """Runs the calls of `prepare` that lead to some of its results, one weight at a time.

    A weight that has to be made is made just before it is read, and dropped for the next one.
    """

    def __init__(self, prepare: Function, weights: Sequence[Weight], reads: Sequence[Span]) -> None:
        assert isinstance(prepare.code, LinkedCode | CodeInMemory)
        super().__init__(prepare.code.library, prepare.entry, prepare.plan, (), Scratch())
        self._reads = [(weights[span.whole].source, span) for span in reads]

    def _calls_for(self, wanted: Sequence[int]) -> set[int]:
        live, plan, needed = {len(self._reads) + at for at in wanted}, self._plan, set()
        for number in reversed(range(len(plan.calls))):
            positions, count = plan.calls[number][1], plan.results[number]
            if not live.isdisjoint(positions[-count:]):
                live.difference_update(positions[-count:])
                live.update(positions[:-count])
                needed.add(number)
        return needed

    def run(self, strip: int, wanted: Sequence[int], outputs: Sequence[int]) -> None:
        needed, made, inputs, makers = self._calls_for(wanted), dict[int, Constant](), [], {}
        for at, (source, span) in enumerate(self._reads):
            # A small weight, such as a vector of scales, serves every strip.
            start = span.offset(strip % span.strips)
            inputs.append(0 if callable(source) else source.address + start)
            if callable(source):
                makers[at] = functools.partial(source, start, start + span.nbytes)

        def around(_: object, name: str, is_before: bool, result: object, *args: int) -> int:
            _, number, *positions = args
            if number not in needed:
                return _SKIP_CALL
            if absent := (makers.keys() & positions) - made.keys():
                for at in made.keys() - positions:
                    del made[at]
                for at in absent:
                    made[at] = makers[at]()
                    table[at] = made[at].address
            return 0

        is_plain = not makers and len(needed) == len(self._plan.calls)
        frame = self._new_frame(None if is_plain else around)
        table = frame.table
        self._run(frame, {}, [*inputs, *outputs])
        made.clear()


@dataclass(frozen=True)
class Executable:
    """A function without its constants, and the one that makes them from the model's weights."""

    prepare: Function
    main: Function
    spans: Sequence[Sequence[int]] = field(default=(), kw_only=True)
    """If `prepare` works in strips: the first fields of a `Span` for each input and output."""

    def loaded(self) -> Self:
        """Raises now if the code cannot be loaded."""
        Instance(Program({"prepare": self.prepare, "main": self.main}))
        return self

    def _spans(self) -> tuple[list[Span], list[Span]]:
        """What `prepare` reads, and what it writes."""
        inputs, outputs = self.prepare.plan.inputs, self.prepare.plan.outputs
        given = self.spans or [(at, 0, 1) for x in (inputs, outputs) for at in range(len(x))]
        spans = [
            Span._make([*fields, evaluate(spec.nbytes, {})])
            for fields, spec in zip(given, (*inputs, *outputs))
        ]
        return spans[: len(inputs)], spans[len(inputs) :]

    def weight_names(self) -> list[str]:
        return list(
            {x.whole: y.name for x, y in zip(self._spans()[0], self.prepare.plan.inputs)}.values()
        )

    def _keys(self, identities: Sequence[Identity]) -> list[bytes]:
        """Hashes how each constant is made. A kernel's name stands for its content."""
        reads, writes = self._spans()
        keys = {at: repr((identities[x.whole], x[1:])).encode() for at, x in enumerate(reads)}
        for (kernel, positions), count in zip(self.prepare.plan.calls, self.prepare.plan.results):
            recipe = b"\0".join([kernel.encode(), *(keys[at] for at in positions[:-count])])
            for number, at in enumerate(positions[-count:]):
                keys[at] = hashlib.sha256(recipe + bytes([number])).digest()
        joined: dict[int, bytes] = {}
        for at, span in enumerate(writes, start=len(reads)):
            joined[span.whole] = joined.get(span.whole, b"") + keys[at]
        return list(joined.values())

    def with_weights(self, weights: Sequence[Weight]) -> tuple[Function, list[float]]:
        """Returns `main` with its constants prepared from `weights`, which it does not keep.

        Also returns the largest finite magnitude of each weight that was cast to float16.
        """
        keys, count = self._keys([x.identity for x in weights]), len(self.main.plan.constants)
        known = [_prepared.get(key) for key in keys]
        if None in known:
            reads, writes = self._spans()
            sizes = {span.whole: span.offset(span.strips) for span in writes}
            new = sum(sizes[at] for at, found in enumerate(known) if found is None)
            require_memory(new, "preparing the weights")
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
            # A range is measured on a whole weight, so that comes while the constants take no room.
            turns = collections.defaultdict(list)
            for at, span in enumerate(writes):
                for strip in range(span.strips if known[span.whole] is None else 0):
                    turns[strip, span.whole < count or not self.spans].append(at)
            preparer = _Preparer(self.prepare, weights, reads)
            for (strip, _), wanted in sorted(turns.items()):
                outputs = [made[x.whole].address + x.offset(strip % x.strips) for x in writes]
                preparer.run(strip, wanted, outputs)
            known = [_prepared.setdefault(key, made[at]) for at, key in enumerate(keys)]
        constants = tuple(filter(None, known))
        ranges = [ctypes.c_float.from_address(each.address).value for each in constants[count:]]
        return replace(self.main, constants=constants[:count]), ranges
