"""Loops over symbolic extents, and the index arithmetic inside them.

A loop index is a `Symbol`, so that views can be applied to it algebraically. A vector index stands
for `lanes` neighbouring positions, starting at a multiple of `lanes`. From the form of an address
one can then tell whether it is the same in every lane, contiguous, or scattered.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from tvmcast.passes.codegen.builder.code import Code, Value
from tvmcast.runtime.core.symbolic import (
    Atom,
    Binary,
    Size,
    Symbol,
    at_least,
    estimate,
    exact_quotient,
    terms,
)
from tvmcast.runtime.execution.plan import STOCK_CHUNKS

# About the multiply-adds of one vector that it takes to outweigh sharing a loop between threads.
_PARALLEL_WORK = 4096
LONGEST_RUN = 4096
"""The most terms that one float32 sum takes in a row. Beyond that its rounding adds up."""


class _Index(NamedTuple):
    value: Value
    """For a vector index, its first lane."""
    depth: int
    is_vector: bool


def divides(step: int, size: Size) -> bool:
    return exact_quotient(size, step) is not None


class Loops(Code):
    def __init__(self, lanes: int) -> None:
        super().__init__()
        self.lanes = lanes
        self.mask: Value | None = None
        """The lanes that hold real elements, if not all do."""
        self.is_parallel = False
        self.chain = 0
        """Which of the bodies that run side by side is being written."""
        self._indices: dict[Symbol, _Index] = {}

    def define(self, symbol: Symbol, value: Value, is_vector: bool = False) -> Size:
        self._indices[symbol] = _Index(value, len(self.scopes) - 1, is_vector)
        return symbol.expr

    def index(self, value: Value, extent: Size, is_vector: bool = False) -> Size:
        """Names `value`, which lies in [0, extent), for use in index expressions."""
        if extent == 1:
            return 0
        return self.define(Symbol(self.name("#"), extent), value, is_vector)

    def _is_vector_index(self, atom: Atom) -> bool:
        return isinstance(atom, Symbol) and self._indices[atom].is_vector

    def _is_aligned(self, size: Size) -> bool:
        """Whether `size` is a vector index plus a multiple of the vector length."""
        uneven = [
            (atoms, scale)
            for atoms, scale in terms(size)
            if scale % self.lanes or any(map(self._differs, atoms))
        ]
        match uneven:
            case [((atom,), 1)]:
                return self._is_vector_index(atom)
        return False

    def _differs(self, atom: Atom) -> bool:
        if isinstance(atom, Symbol):
            return self._indices[atom].is_vector or self._indices[atom].value.lanes > 1
        assert isinstance(atom, Binary)
        if self.is_uniform(atom.left) and self.is_uniform(atom.right):
            return False
        steps_by_vector = atom.kind == "floordiv" and divides(self.lanes, atom.right)
        return not (steps_by_vector and self._is_aligned(atom.left))

    def is_uniform(self, size: Size) -> bool:
        return not any(self._differs(atom) for atoms, _ in terms(size) for atom in atoms)

    def is_contiguous(self, size: Size, step: int = 1) -> bool:
        match [term for term in terms(size) if any(map(self._differs, term[0]))]:
            case [((atom,), scale)]:
                return scale == step and self._is_vector_index(atom)
        return False

    def divides_in_lanes(self, size: Size) -> bool:
        """Whether computing `size` takes a vector division, which no CPU does quickly."""
        atoms = (atom for monomial, _ in terms(size) for atom in monomial)
        return any(isinstance(atom, Binary) and self._differs(atom) for atom in atoms)

    def _binary(self, atom: Binary, every_lane: bool) -> Value:
        left, right = (self.size(side, every_lane) for side in (atom.left, atom.right))
        if atom.kind != "floordiv":
            return left.at_most(right) if atom.kind == "min" else left.at_least(right)
        if isinstance(atom.right, int) and atom.right.bit_count() == 1:
            return left >> atom.right.bit_length() - 1
        # The divisor of an empty tensor is zero, and this may be hoisted out of its empty loop.
        right = right if isinstance(atom.right, int) else right.at_least(1)
        if at_least(atom.left, 0):
            return (left.convert("uint64") / right.convert("uint64")).convert("int64")
        return (left < 0).select(left - right + 1, left) / right

    def _atom(self, atom: Atom, every_lane: bool) -> Value:
        every_lane = every_lane and self._differs(atom)
        if isinstance(atom, Symbol):
            index = self._indices[atom]
            is_ramp = every_lane and index.is_vector
            return self.ramp(index.value, self.lanes) if is_ramp else index.value
        assert isinstance(atom, Binary)
        value: Value | None = self.recall((atom, every_lane))
        if value is None:
            with self.hoisted(max((self._indices[leaf].depth for leaf in atom.leaves), default=0)):
                value = self.scopes[-1].known[atom, every_lane] = self._binary(atom, every_lane)
        return value

    def size(self, size: Size, every_lane: bool = False) -> Value:
        """Computes `size`, in the first lane unless `every_lane` is set."""

        def depth(term: tuple[tuple[Atom, ...], int]) -> int:
            leaves = (leaf for atom in term[0] for leaf in atom.leaves)
            return max((self._indices[leaf].depth for leaf in leaves), default=len(self.scopes))

        # Outer indices are summed first, so that LLVM can lift that part out of inner loops.
        parts = []
        for atoms, scale in sorted(terms(size), key=depth):
            factors = [self._atom(atom, every_lane) for atom in atoms]
            if scale != 1 or not factors:
                factors.append(self.constant(scale, "int64"))
            parts.append(functools.reduce(Value.__mul__, factors))
        return functools.reduce(Value.__add__, parts) if parts else self.constant(0, "int64")

    def is_below(self, size: Size, limit: Size) -> Value | None:
        """`size < limit`, as a scalar if the lanes must agree, or None if it always holds."""
        if at_least(limit - 1, size):
            return None
        agree = self._is_aligned(size - limit) or self._is_aligned(limit - 1 - size)
        return self.size(size - limit, every_lane=not agree) < 0

    @contextlib.contextmanager
    def masked(self, mask: Value | None) -> Iterator[None]:
        outer = self.mask
        if mask is not None and mask.lanes > 1:
            self.mask = mask if outer is None else mask & outer
        yield
        self.mask = outer

    @contextlib.contextmanager
    def each(self, extent: Size) -> Iterator[Size]:
        if extent == 1:
            yield 0
            return
        with self.loop(0, self.size(extent), estimate(extent)) as step:
            yield self.index(step, extent)

    def runs(self, count: Value, terms_in_step: int = 1) -> Iterator[tuple[Value, Value]]:
        """Loops over the (first, count) of each run of steps that should be summed apart."""
        longest = LONGEST_RUN // terms_in_step
        with self.loop(0, (count + (longest - 1)) / longest, 1) as run:
            yield run * longest, (count - run * longest).at_most(longest)

    def chunk_bits(self) -> Value:
        """The logarithm of the number of chunks, among which a parallel loop is spread evenly."""
        return self.constant(STOCK_CHUNKS.bit_length() - 1, "int64")

    @contextlib.contextmanager
    def parallel(self, extent: Size, work: Size) -> Iterator[Size]:
        """A loop that the threads share, if `work` vector operations are enough to pay for it."""
        if extent == 1 or (isinstance(work, int) and work < _PARALLEL_WORK):
            with self.each(extent) as index:
                yield index
            return
        self.is_parallel = True
        total, shift = self.size(extent), self.chunk_bits()
        with (
            self.parallel_slots(self.constant(1, "int64") << shift) as slot,
            self.loop(slot * total >> shift, (slot + 1) * total >> shift) as step,
        ):
            yield self.index(step, extent)

    @contextlib.contextmanager
    def vector_at(
        self, start: Value, extent: Size, whole: bool = False, may_be_outside: bool = False
    ) -> Iterator[Size]:
        """The vector index from `start`, masked at `extent` unless it is known to be `whole`."""
        mask = None
        if not whole and (may_be_outside or not divides(self.lanes, extent)) and extent != 1:
            left = (self.size(extent) - start).at_most(self.lanes).convert("int32")
            mask = self.ramp(self.constant(0, "int32"), self.lanes) < left
        with self.masked(mask):
            yield self.index(start, extent, is_vector=True)

    def vectors(
        self, extent: Size, start: Size = 0, span: int | None = None, chains: int = 1
    ) -> Iterator[Size]:
        """Covers [start, start + span), as far as it lies below `extent`, with vectors.

        Yields for each body of the loops over whole vectors, and once for a masked remainder. Up to
        `chains` bodies run side by side. `start` and `span` are multiples of the vector length.
        """
        if extent == 1:
            yield 0
            return
        lanes, shift = self.lanes, self.lanes.bit_length() - 1
        first, stop = self.size(start), self.size(extent)
        if span is not None and not (start == 0 and at_least(span, extent)):
            stop = stop.at_most(first + span)
        count, usual = (
            stop - first >> shift,
            min(estimate(extent), span or estimate(extent)) // lanes,
        )

        def is_covered_by(group: int) -> bool:
            lengths = (extent // lanes, start // lanes, (span or 0) // lanes)
            return all(divides(group, length) for length in lengths)

        chains = min(chains, max(usual, 1))
        # An exact fit needs no second loop.
        chains = next(filter(is_covered_by, range(chains, chains // 2, -1)), chains)
        if not (isinstance(extent, int) and extent < lanes):
            with self.loop(0, count / chains, usual // chains) as step:
                for chain in self.side_by_side(chains):
                    self.chain, at = chain, first + (step * chains + chain) * lanes
                    with self.vector_at(at, extent, whole=True) as index:
                        yield index
        self.chain = 0
        if not is_covered_by(chains):
            with (
                self.loop(count / chains * chains, count, 1) as step,
                self.vector_at(first + step * lanes, extent, whole=True) as index,
            ):
                yield index
        if not divides(lanes, extent):
            last = stop >> shift << shift
            with self.when((last < stop) & (last >= first)), self.vector_at(last, extent) as index:
                yield index
