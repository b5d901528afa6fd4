"""A block's tile of a matrix product, summed in registers.

    for each chunk of the depth:
      wait for this chunk's tiles, and for every thread to finish with the last
      start fetching a later chunk into the stage that has come free
      add this chunk to the sums

With `cp.async` there are three stages, and otherwise two, with the next chunk held in registers.
"""

import contextlib
import itertools
from collections.abc import Container, Iterable, Iterator

from tvmcast.passes.codegen.builder.code import Buffer, Value, Variable
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.codegen.gpu.machine import SIDE, THREADS
from tvmcast.passes.codegen.gpu.matrix_unit import STEPS, Wavefront
from tvmcast.passes.codegen.gpu.staging import DEPTH_BYTES, VECTOR, Operand, Stager
from tvmcast.runtime.core.dtypes import ITEMSIZE

Cell = tuple[Value, Value, Value]
"""A row, a column, and the sum there."""


def band_bytes(rows: int, columns: int, dtype: str) -> int:
    """The shared memory for a band of sums. An odd row length avoids bank conflicts."""
    return rows * (columns + 1) * ITEMSIZE[dtype]


def row_by_row(
    kernel: Kernel, memory: Buffer, cells: Iterable[Cell], shape: tuple[int, int], band: int
) -> Iterator[Cell]:
    """Deals a tile's sums out again, so that neighbouring threads store neighbouring results.

    They pass through `memory`, `band` rows at a time. A thread's own must all be in one band.
    """
    (rows, columns), cells = shape, list(cells)
    with kernel.loop(0, rows // band) as number:
        kernel.barrier()
        with kernel.when((cells[0][0] >> band.bit_length() - 1).equals(number.convert("int32"))):
            for row, column, value in cells:
                memory.store(((row & band - 1) * (columns + 1) + column).convert("int64"), value)
        kernel.barrier()
        with kernel.loop(0, band * columns // THREADS) as step:
            at = step * THREADS + kernel.thread
            row, column = at >> columns.bit_length() - 1, at & columns - 1
            yield number * band + row, column, memory.load(row * (columns + 1) + column)


class Product:
    """Uses the matrix unit for two operands of one type `in_unit`, and else scalar arithmetic.

    Half of the threads have the upper half of the rows.
    """

    def __init__(
        self,
        kernel: Kernel,
        operands: tuple[Operand, Operand],
        tile: tuple[int, int],
        dtype: str,
        in_unit: Container[str],
    ) -> None:
        self.kernel, self.tile, self.dtype = kernel, tile, dtype
        (low, *others), unit = {operand.node.dtype for operand in operands}, kernel.gpu.matrix_unit
        fits = low in in_unit and not others
        self._wave = Wavefront(kernel, unit, low) if unit and fits else None
        staged, (rows, columns) = low if self._wave else dtype, tile
        self._tiles = [
            Stager(kernel, x, lines, staged, bool(self._wave), None)
            for x, lines in zip(operands, tile)
        ]
        self._stages = 3 if kernel.gpu.copies_in_background else 2
        self._stage_bytes = sum(each.nbytes for each in self._tiles)
        nbytes = max(self._stages * self._stage_bytes, band_bytes(rows // 2, columns, dtype))
        self._memory = kernel.shared_memory(dtype, nbytes // ITEMSIZE[dtype])
        if wave := self._wave:
            width = 2 * columns * kernel.gpu.wavefront // THREADS
            self._corner = (wave.number & 1) * (rows // 2), (wave.number >> 1) * width
            self._counts = rows // 2 // SIDE, width // SIDE
        else:
            thread = kernel.thread.convert("int32")
            self._corner = (thread >> 7) * (rows // 2) + (thread >> 4 & 7), thread & 15
            self._counts, self._steps = (rows // SIDE, columns // SIDE), (SIDE // 2, SIDE)

    def zeros(self) -> list[Buffer]:
        """One buffer for each of the wavefront's squares, or else for each sum."""
        size = len(self._wave.unit.sums) if self._wave else 1
        return [
            self.kernel.zeros(self.dtype, size) for _ in range(self._counts[0] * self._counts[1])
        ]

    def accumulate(
        self, sums: list[Buffer], corner: list[Value], first: Value, count: Value
    ) -> None:
        """Adds the products over `count` steps of the depth from `first`.

        `first` is a multiple of the chunk, and so is `count` unless it ends the depth.
        """
        kernel, chunk, ahead = self.kernel, self._tiles[0].depth, self._stages - 1
        chunks, starts = (count + (chunk - 1)) >> chunk.bit_length() - 1, (0, self._tiles[0].nbytes)
        # Branches make a compiler work out the addresses again at each step. Gathering an operand
        # value by value costs far more than that, and its code is too long to have twice.
        is_direct = all(tile.is_direct for tile in self._tiles)

        def unless_direct(condition: Value) -> contextlib.AbstractContextManager[None]:
            return contextlib.nullcontext() if is_direct else kernel.when(condition)

        # The stage that is being filled. The one after it is being read.
        filling = Variable(zero := kernel.constant(0, "int32"))

        def advance(step: Value, multiplies: bool) -> None:
            free = filling.get()
            ready = free.equals(ahead * self._stage_bytes).select(zero, free + self._stage_bytes)
            with unless_direct(step < chunks):
                for tile, start, line in zip(self._tiles, starts, corner):
                    tile.fetch(self._memory, free + start, line, first + step * chunk)
            kernel.commit_copies()
            if multiplies:
                with unless_direct(step >= ahead):
                    multiply = self._multiply_in_unit if self._wave else self._multiply
                    multiply(sums, [ready + start for start in starts])
            for tile, start in zip(self._tiles, starts):
                tile.put(self._memory, free + start)
            filling.set(ready)

        if is_direct:
            with kernel.loop(0, ahead) as step:
                advance(step, multiplies=False)
        with kernel.loop(ahead * is_direct, chunks + ahead) as step:
            kernel.wait_for_copies(but_latest=ahead > 1)
            advance(step, multiplies=True)
        kernel.wait_for_copies()

    def _multiply_in_unit(self, sums: list[Buffer], starts: list[Value]) -> None:
        wave = self._wave
        assert wave is not None
        left, right = (
            [wave.fragment(tile, (self._memory, start), first, at, is_right) for at in range(count)]
            for tile, start, first, count, is_right in zip(
                self._tiles, starts, self._corner, self._counts, (False, True)
            )
        )
        for step in range(STEPS):
            for square, (a, b) in zip(sums, itertools.product(left, right)):
                wave.multiply(square, a, b, step)

    def _vectors(self, side: int, start: Value, vector: Value) -> Iterator[list[Value]]:
        """For each of this thread's lines, a vector's worth of the depth."""
        kernel, tile, memory, first = (
            self.kernel,
            self._tiles[side],
            self._memory,
            self._corner[side],
        )
        for line in range(0, self._counts[side] * self._steps[side], self._steps[side]):
            if tile.along_depth:
                held, offset = kernel.scratch(self.dtype, tile.length), tile.offset(first, vector)
                source = memory.address(0), offset + start + line * DEPTH_BYTES
                kernel.call("get", "int32", held.address(0), *source)
                yield [held.load(at) for at in range(tile.length)]
            else:
                at = start / ITEMSIZE[self.dtype] + vector * (tile.length * tile.lines) + first
                places = (at + (k * tile.lines + line) for k in range(tile.length))
                yield [memory.load(place.convert("int64")) for place in places]

    def _multiply(self, sums: list[Buffer], starts: list[Value]) -> None:
        with self.kernel.loop(0, DEPTH_BYTES // VECTOR) as step:
            left, right = (
                list(self._vectors(*each, step.convert("int32"))) for each in enumerate(starts)
            )
            for cell, (row, column) in zip(sums, itertools.product(left, right)):
                total = cell.load(0)
                for a, b in zip(row, column):
                    total = self.kernel.fma(a, b, total)
                cell.store(0, total)

    def add_to(self, totals: list[Buffer], sums: list[Buffer]) -> None:
        for total, part in zip(totals, sums):
            for at in range(len(self._wave.unit.sums) if self._wave else 1):
                total.store(at, total.load(at) + part.load(at))

    def _cells(self, sums: list[Buffer]) -> Iterator[Cell]:
        (top, left), wave = self._corner, self._wave
        for held, (down, right) in zip(sums, itertools.product(*map(range, self._counts))):
            if wave is None:
                yield top + down * self._steps[0], left + right * self._steps[1], held.load(0)
                continue
            for row, column, _, at in wave.cells([held]):
                row, column = row + down * SIDE, column + right * SIDE
                yield top + wave.row + row, left + wave.column + column, held.load(at)

    def results(self, sums: list[Buffer]) -> Iterator[Cell]:
        return row_by_row(
            self.kernel, self._memory, self._cells(sums), self.tile, self.tile[0] // 2
        )
