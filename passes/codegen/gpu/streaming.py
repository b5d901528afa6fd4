"""A few rows times a panel of weights, each of which is read once, 16 bytes at a time.

A block has a panel of 32 columns. A thread sums four of them over every 32nd unit of the depth:

    floats  [column][depth]       a unit is 16 bytes of a column; neighbours take neighbouring units
    codes   [word][32 columns]    a unit is a group of 32 codes; neighbours take the other columns

Shuffles and then shared memory add up the threads' sums.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tvmcast.passes.codegen.builder import elementwise
from tvmcast.passes.codegen.builder.code import Value, Variable
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.codegen.gpu.machine import THREADS
from tvmcast.passes.codegen.gpu.staging import VECTOR
from tvmcast.passes.codegen.gpu.tiling import MOST_STREAMED, PANEL
from tvmcast.passes.ir import prim_funcs
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.transforms.codes import GROUP, QUAD
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.symbolic import Size, estimate

_COLUMNS, _LOADS_AT_ONCE = 4, 8
_SHORT_ROW = 8192
"""The prologue of such a row fits in half of the registers."""
_SLICES = THREADS * _COLUMNS // PANEL
_LOW_NIBBLES, _ONES = 0x0F0F0F0F, 0x01010101
Reader = Callable[[int, Value], list[Value]]
"""Gives the raw values in 16 bytes of a row of the left operand, from an offset in bytes."""


class Weights(NamedTuple):
    values: Node
    """[matrices, columns, depth] floats, or `Codes.panels`."""
    steps: Node | None


def reader(kernel: Kernel, left: Node, first: Size) -> Reader:
    """For a dense operand in memory, from its row `first` on."""
    pitch = left.shape[1] * ITEMSIZE[left.dtype]
    start = kernel.addresses[prim_funcs.stored(left)] + kernel.size(first * pitch)
    return lambda row, offset: kernel.fetched(start + offset + estimate(row * pitch), left.dtype)


class Stream:
    def __init__(self, kernel: Kernel, left: Node, rows: Size, read: Reader) -> None:
        """A symbolic number of `rows` is at most `MOST_STREAMED`."""
        self._kernel, self._left, self._rows, self._read = kernel, left, rows, read
        self._most = rows if isinstance(rows, int) else MOST_STREAMED
        self._has_codes, wavefront = left.dtype == "int32", kernel.gpu.wavefront
        self._dtype, thread = "int32" if self._has_codes else "float32", kernel.thread
        self._quad, self._slice, gap = thread / _SLICES, thread & _SLICES - 1, 1
        if self._has_codes:
            gap = PANEL // _COLUMNS
            self._quad, self._slice = thread & gap - 1, thread / gap
        self._in_wave = min(wavefront // gap, _SLICES)
        self._gaps = [gap << bit for bit in range(self._in_wave.bit_length() - 1)]
        each = QUAD if self._has_codes else 1
        kernel.blocks_at_once = (
            2 if self._most == 1 and estimate(left.shape[1]) * each <= _SHORT_ROW else 1
        )
        self._parts = _SLICES // self._in_wave
        self._memory = kernel.shared_memory(self._dtype, self._parts * self._most * PANEL)

    def _each_row(self) -> Iterator[int]:
        kernel, is_fixed = self._kernel, isinstance(self._rows, int)
        for row in range(self._most):
            exists = None if is_fixed else kernel.size(self._rows) > row
            with kernel.when(exists) if exists else contextlib.nullcontext():
                yield row

    def _units(self, count: int, loads: int) -> Iterator[Value]:
        """This thread's units, of `loads` each. One row takes a few, to have more under way."""
        kernel, at_once = self._kernel, max(_LOADS_AT_ONCE // loads, 1) if self._most == 1 else 1
        at_once = 1 if count % (at_once * _SLICES) else at_once
        # The repeat is 0. If it knew the count, LLVM would unroll it all, load it all and spill.
        steps = (count + _SLICES - 1 - self._slice) / (_SLICES * at_once) + kernel.repeat
        with kernel.loop(0, steps) as step:
            for at in range(at_once):
                yield (step * at_once + at) * _SLICES + self._slice

    def _address(self, x: Node, position: Value) -> Value:
        return self._kernel.addresses[prim_funcs.stored(x)] + position * ITEMSIZE[x.dtype]

    def _row(self, row: int, start: Value, count: int) -> list[Value]:
        size = ITEMSIZE[self._left.dtype]
        offsets = range(0, count * size, VECTOR)
        return [x for offset in offsets for x in self._read(row, start * size + offset)]

    def _add_floats(self, sums: list[list[Variable]], x: Node, matrix: Size, panel: Value) -> None:
        kernel, (_, columns, depth), left = self._kernel, x.shape, self._left.dtype
        unit = VECTOR // min(ITEMSIZE[x.dtype], ITEMSIZE[left])
        first = panel * PANEL + self._quad * _COLUMNS
        places = (matrix * columns + kernel.clamped(first + at, columns) for at in range(_COLUMNS))
        starts = [self._address(x, kernel.size(place * depth)) for place in places]
        for number in self._units(estimate(depth) // unit, _COLUMNS):
            offsets = range(0, nbytes := unit * ITEMSIZE[x.dtype], VECTOR)
            raw = (
                [w for at in offsets for w in kernel.fetched(start + number * nbytes + at, x.dtype)]
                for start in starts
            )
            weights = [[elementwise.from_storage(w, x.dtype) for w in column] for column in raw]
            for row in self._each_row():
                values = [
                    elementwise.from_storage(a, left) for a in self._row(row, number * unit, unit)
                ]
                for column, variable in zip(weights, sums[row]):
                    total = variable.get()
                    for a, b in zip(values, column):
                        total = kernel.fma(a, b, total)
                    variable.set(total)

    def _dot(self, codes: list[Value], values: list[Value], total: Value) -> Value:
        for a, b in zip(codes, values):
            total = self._kernel.call("dot4", "int32", a, b, total)
        return total

    def _grids(self, address: Value) -> list[tuple[Value, Value]]:
        """Each column's step and offset. Two neighbouring threads share a load of them."""
        words, is_first = self._kernel.fetched(address, "int32"), (self._quad & 1).equals(0)
        own = [is_first.select(words[at], words[at + 2]) for at in (0, 1)]
        halves = (x for word in own for x in (word, word >> 16))
        return [(x & 0xFF, (x >> 8).convert("int8").convert("int32")) for x in halves]

    def _add_codes(self, sums: list[list[Variable]], x: Weights, matrix: Size, at: Value) -> None:
        kernel, (_, panels, words, _) = self._kernel, x.values.shape
        each = GROUP // QUAD // (2 if x.steps else 1)
        groups, panel = estimate(words) // each, kernel.size(matrix * panels) + at
        start = self._address(x.values, panel * (groups * each * PANEL) + self._quad * _COLUMNS)
        grids = x.steps and self._address(x.steps, panel * (groups * PANEL) + self._quad / 2 * 8)
        zero, ones = (kernel.constant(n, "int32") for n in (0, _ONES))
        for group in self._units(groups, each):
            first = start + group * (each * PANEL * QUAD)
            lines = (kernel.fetched(first + word * PANEL * QUAD, "int32") for word in range(each))
            columns = list(map(list, zip(*lines)))
            if grids:
                own = self._grids(grids + group * (PANEL * 2))
                columns = [
                    [half & _LOW_NIBBLES for word in column for half in (word, word >> 4)]
                    for column in columns
                ]
            for row in self._each_row():
                values = self._row(row, group * (GROUP // QUAD), GROUP // QUAD)
                if not grids:
                    for codes, total in zip(columns, sums[row]):
                        total.set(self._dot(codes, values, total.get()))
                    continue
                plain = self._dot([ones] * len(values), values, zero)
                for nibbles, total, (step, offset) in zip(columns, sums[row], own):
                    total.set(
                        total.get() + self._dot(nibbles, values, zero) * step - plain * offset
                    )

    def _cells(self) -> Iterator[tuple[Value, Value]]:
        """The row, and the column in the panel, of each sum that this thread finishes."""
        for first in range(0, self._most * PANEL, THREADS):
            yield (self._kernel.thread + first) / PANEL, self._kernel.thread & PANEL - 1

    def _sums(self, weights: Weights, matrix: Size, panel: Value) -> list[Value]:
        """A float32 for each of `_cells`. It means nothing beyond the last row or column."""
        kernel, zero = self._kernel, self._kernel.constant(0, self._dtype)
        sums = [[Variable(zero) for _ in range(_COLUMNS)] for _ in range(self._most)]
        if self._has_codes:
            self._add_codes(sums, weights, matrix, panel)
        else:
            self._add_floats(sums, weights.values, matrix, panel)
        lane, part = kernel.thread & kernel.gpu.wavefront - 1, self._slice / self._in_wave
        kernel.barrier()
        for row in self._each_row():
            for at, total in enumerate(variable.get() for variable in sums[row]):
                for gap in self._gaps:
                    other = kernel.from_lane(total.view("float32"), lane ^ gap)
                    total = total + other.view(self._dtype)
                with kernel.when((self._slice & self._in_wave - 1).equals(0)):
                    place = (part * self._most + row) * PANEL + self._quad * _COLUMNS + at
                    self._memory.store(place, total)
        kernel.barrier()
        totals = []
        for line, column in self._cells():
            total, first = zero, line.at_most(kernel.size(self._rows - 1)) * PANEL + column
            for part_start in range(0, self._parts * self._most * PANEL, self._most * PANEL):
                total = total + self._memory.load(first + part_start)
            totals.append(total.convert("float32"))
        return totals

    def results(
        self, weights: list[Weights], matrix: Size, panel: Value, columns: Size
    ) -> Iterator[tuple[Size, Size, tuple[Value, ...]]]:
        """The row and column of each result that this thread has, with a sum for each weight."""
        kernel, sums = self._kernel, [self._sums(each, matrix, panel) for each in weights]
        for (row, at), totals in zip(self._cells(), zip(*sums)):
            column = panel * PANEL + at
            with kernel.when((row < kernel.size(self._rows)) & (column < kernel.size(columns))):
                yield kernel.index(row, self._rows), kernel.index(column, columns), totals
