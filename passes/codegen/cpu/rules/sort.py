"""Sorting, top-k and selection: a quicksort that enters only the ranges whose order is wanted.

    for row:                                   shared by the threads
      write each element as an entry           in the row's part of the results
      while a wanted range is left:
        partition it, with no branch           or if it fits a vector, count each entry's rank
      turn the wanted entries into values and positions

An entry is an integer key that orders as the value does, and then its position. No two are equal,
so the sort is stable, and repeated values cost nothing. Up to 32 bits, both share one word.
"""

import functools
from collections.abc import Sequence

from tvmcast.passes.codegen.builder.code import Value, Variable
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.ir.table import schedules
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.symbolic import Shape, flatten, product, unflatten

Entry = Sequence[Value]
_SHORT = 16
# The shorter side is taken first, so each range that waits is at least twice the next.
_MOST_WAITING = 64
_POSITION = 2**32 - 1


def _key(x: Value, bits: int, descending: bool) -> Value:
    greatest = 2 ** (bits - 1) - 1
    if x.is_float:
        raw = x.view(f"int{bits}")
        key = x.equals(x).select((raw < 0).select(0 - (raw & greatest), raw), greatest)
    elif x.dtype == f"uint{bits}":
        key = x.view(f"int{bits}") ^ ~greatest
    else:
        key = x.convert(f"int{bits}")
    return (~key if descending else key).convert("int64")


def _precedes(a: Entry, b: Entry) -> Value:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | (a[0].equals(b[0]) & (a[1] < b[1]))


class _Row:
    def __init__(self, kernel: Kernel, row: Shape) -> None:
        self.kernel, self.row, self.node = kernel, row, kernel.root
        self.extent, self.is_packed = self.node.shape[-1], ITEMSIZE[self.node.dtype] <= 4
        self.start = kernel.size(flatten((*row, 0), self.node.shape))
        self.words = [kernel.buffers[result] for result in kernel.results[self.is_packed :]]
        self.first = kernel.size(self.node.attrs.get("first", 0)).at_least(0)
        self.stop = kernel.size(self.node.attrs["count"]).at_most(kernel.size(self.extent))

    def at(self, place: Value, lanes: int = 1, mask: Value | None = None) -> Entry:
        return [words.load(self.start + place, lanes, mask).view("int64") for words in self.words]

    def put(self, place: Value, entry: Entry, mask: Value | None = None) -> None:
        for words, word in zip(self.words, entry):
            words.store(self.start + place, word.view(words.dtype), mask)

    def write_entries(self) -> None:
        kernel, bits = self.kernel, 32 if self.is_packed else 64
        for column in kernel.vectors(self.extent):
            x = kernel.value(self.node.args[0], (*self.row, column))
            key = _key(x, bits, self.node.attrs["descending"])
            key, position = kernel.align(key, kernel.size(column, every_lane=True))
            entry = [(key << 32) | position] if self.is_packed else [key, position]
            self.put(kernel.size(column), entry, kernel.mask)

    def _order_short(self, low: Value, size: Value) -> None:
        kernel, zero = self.kernel, self.kernel.constant(0, "int64")
        entries = self.at(low, _SHORT, kernel.ramp(zero, _SHORT) < size)
        ranks = Variable(zero.spread(_SHORT))
        with kernel.loop(low, low + size, _SHORT) as place:
            ranks.set(_precedes(self.at(place), entries).select(ranks.get() + 1, ranks.get()))
        copies = [kernel.scratch("int64", _SHORT) for _ in range(len(entries) + 1)]
        for copy, vector in zip(copies, [ranks.get(), *entries]):
            copy.store(0, vector)
        with kernel.loop(0, size, _SHORT) as lane:
            rank, *entry = (copy.load(lane) for copy in copies)
            self.put(low + rank, entry)

    def _pivot(self, low: Value, size: Value, seed: Variable) -> Value:
        """The place of the median of three random entries, or of their least for a short top-k."""

        def drawn() -> Value:
            seed.set((seed.get() * 1664525 + 1013904223) & _POSITION)
            return low + (seed.get() >> 1) * size.at_most(_POSITION) / 2**31

        def ordered(a: Value, b: Value) -> tuple[Value, Value]:
            is_in_order = _precedes(self.at(a), self.at(b))
            return is_in_order.select(a, b), is_in_order.select(b, a)

        lesser, greater = ordered(drawn(), drawn())
        least, other = ordered(lesser, drawn())
        return ((self.stop - low) * 8 < size).select(least, ordered(other, greater)[0])

    def _partition(self, low: Value, high: Value, chosen: Value) -> Value:
        """Returns the final place of the entry at `chosen`, with all that precede it below."""
        pivot, last, border = self.at(chosen), high - 1, Variable(low)
        self.put(chosen, self.at(last))
        with self.kernel.loop(low, last, 64) as place:
            entry = self.at(place)
            self.put(place, self.at(border.get()))
            self.put(border.get(), entry)
            border.set(border.get() + _precedes(entry, pivot).convert("int64"))
        self.put(last, self.at(border.get()))
        self.put(border.get(), pivot)
        return border.get()

    def order(self) -> None:
        kernel, zero = self.kernel, self.kernel.constant(0, "int64")
        lows, highs = (kernel.scratch("int64", _MOST_WAITING + 1) for _ in range(2))
        waiting, seed = kernel.scratch("int64", 1), Variable(zero)
        waiting.store(0, zero)

        def wait(low: Value, high: Value) -> None:
            top, is_wanted = waiting.load(0), (low < self.stop) & (high > self.first)
            lows.store(top, low)
            highs.store(top, high)
            waiting.store(0, top + (is_wanted & (high - low > 1)).convert("int64"))

        wait(zero, kernel.size(self.extent))
        with kernel.while_set(waiting):
            top = waiting.load(0) - 1
            waiting.store(0, top)
            low, high = lows.load(top), highs.load(top)
            with kernel.when(high - low <= _SHORT):
                self._order_short(low, high - low)
            with kernel.when(high - low > _SHORT):
                middle = self._partition(low, high, self._pivot(low, high - low, seed))
                pick = functools.partial(Value.select, middle - low > high - middle)
                wait(pick(low, middle + 1), pick(middle, high))
                wait(pick(middle + 1, low), pick(high, middle))

    def write_results(self) -> None:
        kernel = self.kernel
        with kernel.loop(self.first, self.stop, 64) as step:
            position = self.at(step)[-1] & _POSITION if self.is_packed else self.at(step)[-1]
            place = (*self.row, kernel.index(step, self.extent))
            source = (*self.row, kernel.index(position, self.extent))
            kernel.store(place, kernel.value(self.node.args[0], source))
            kernel.store(place, position, result=1)


@schedules("sort", "cpu")
def schedule(kernel: Kernel) -> None:
    *leading, extent = kernel.root.shape
    message = "a row of more than 2^32 elements cannot be sorted"
    kernel.require(kernel.size(extent) <= _POSITION, "ValueError", message)
    with kernel.parallel(product(leading), kernel.root.numel * 16) as task:
        row = _Row(kernel, unflatten(task, leading))
        row.write_entries()
        row.order()
        row.write_results()
