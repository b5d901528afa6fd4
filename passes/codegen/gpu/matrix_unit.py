"""One wavefront's view of the matrix unit: its fragments of staged tiles, and its sums."""

from collections.abc import Iterator, Sequence

from tvmcast.passes.codegen.builder import elementwise
from tvmcast.passes.codegen.builder.code import Buffer, Value
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.codegen.gpu.machine import SIDE, MatrixUnit
from tvmcast.passes.codegen.gpu.staging import DEPTH_BYTES, Stager

STEPS = 2
"""How many products cover the depth of a staged tile."""
_WORDS_IN_DEPTH, _WORDS_IN_VECTOR = 8, 4


class Wavefront:
    def __init__(self, kernel: Kernel, unit: MatrixUnit, dtype: str) -> None:
        self.kernel, self.unit, self.dtype = kernel, unit, dtype
        size, thread = kernel.gpu.wavefront, kernel.thread.convert("int32")
        self.number, self.lane = thread >> size.bit_length() - 1, thread & size - 1
        self._is_mma = unit.name == "mma"
        self.row, self._part = self.lane & 15, self.lane >> 4
        self._other_parts = [16, 32][: size // 32]
        if self._is_mma:
            self.row, self._part, self._other_parts = self.lane >> 2, self.lane & 3, [1, 2]
        self.column = self._part * unit.part_step
        """With `row`, where this lane's first sum is."""

    def zeros(self) -> Buffer:
        return self.kernel.zeros("float32", len(self.unit.sums))

    def cells(self, sums: Sequence[Buffer]) -> Iterator[tuple[int, int, Buffer, int]]:
        """For squares side by side: each sum's row and column from the first, and its place."""
        for number, square in enumerate(sums):
            for at, (row, column) in enumerate(self.unit.sums):
                yield row, number * SIDE + column, square, at

    def along_row(self, combine: str, value: Value) -> Value:
        for distance in self._other_parts:
            other = self.kernel.from_lane(value, self.lane ^ distance)
            value = elementwise.apply(combine, value, other)
        return value

    def fragment(
        self,
        tile: Stager,
        place: tuple[Buffer, Value | int],
        first: Value,
        square: int,
        is_right: bool,
        meets_sums: bool = False,
    ) -> Buffer:
        """This lane's words of the 16 lines at `first + 16 * square`, for the tile's whole depth.

        Any order of the depth will do if both operands have it. One that `meets_sums` has theirs.
        """
        kernel, (memory, start) = self.kernel, place
        words, shared = kernel.scratch("uint32", STEPS * self.unit.words), memory.address(0)
        parts = _WORDS_IN_DEPTH // self.unit.words
        part, line = self._part & parts - 1, self.lane & 15
        if self._is_mma:
            halves = (self.lane >> 3 & 1, self.lane >> 4)[:: -1 if is_right else 1]
            line, part = (self.lane & 7) + halves[0] * 8, halves[1]
        if tile.along_depth:
            for at in range(STEPS * self.unit.words // _WORDS_IN_VECTOR):
                offset = tile.offset(first + line, part + parts * at) + start
                target, name = words.address(at * _WORDS_IN_VECTOR), "get"
                name = "load_matrices" if self._is_mma else name
                kernel.call(name, "int32", target, shared, offset + square * SIDE * DEPTH_BYTES)
        elif self.dtype == "float32":
            # `ldmatrix` transposes only halves. These are the words that it would give.
            for at in range(STEPS * self.unit.words):
                later, further = (at & 1, at >> 1 & 1)[:: 1 if is_right else -1]
                own = first + self.row + (square * SIDE + further * 8)
                offset = tile.offset(self._part + (at // 4 * 8 + later * 4), own >> 2) + start
                words.store(
                    at, memory.load(((offset >> 2) + (own & 3)).convert("int64")).view("uint32")
                )
        elif self._is_mma:
            vector = (first + line >> 3) + 2 * square
            offset = tile.offset(part * 8 + (self.lane & 7), vector) + start
            for step in range(STEPS):
                source = shared, offset + step * SIDE * tile.pitch
                kernel.call(
                    "load_transposed", "int32", words.address(step * _WORDS_IN_VECTOR), *source
                )
        else:
            run = self.unit.words if meets_sums else _WORDS_IN_VECTOR
            for at in range(STEPS * self.unit.words):
                depth = 2 * (at // run * run * parts + at % run)
                # The swizzle of a sum of depths is that of each in turn, and only swaps squares.
                swaps = (square ^ depth >> 2 ^ depth >> 3) & 1
                offset = tile.offset(part * (2 * run), (first + line >> 3) ^ 2 * swaps) + start
                offset = offset + (line & 7) * 2 + (square // 2 * 4 * SIDE + depth * tile.pitch)
                pitch = kernel.constant(tile.pitch, "int32")
                words.store(at, kernel.call("get_pair", "uint32", shared, offset, pitch))
        return words

    def as_left(self, squares: Sequence[Buffer]) -> Buffer:
        """Two squares of sums as a fragment, rounded, without leaving the registers."""
        words, values = self.kernel.scratch("uint32", STEPS * self.unit.words), []
        for _, _, square, at in self.cells(squares):
            own = square.load(at)
            if self.unit.words < _WORDS_IN_DEPTH:
                values.append(own)
                continue
            other, is_odd = self.kernel.from_lane(own, self.lane ^ 16), self._part > 0
            values += [is_odd.select(other, own), is_odd.select(own, other)]
        rounded = (elementwise.cast(x, self.dtype) for x in values)
        bits = [elementwise.to_storage(x, self.dtype).convert("uint32") for x in rounded]
        for at, (low, high) in enumerate(zip(bits[::2], bits[1::2])):
            words.store(at, low | high << 16)
        return words

    def multiply(self, sums: Buffer, left: Buffer, right: Buffer, step: int) -> None:
        operands = (x.address(step * self.unit.words) for x in (left, right))
        self.kernel.call(f"{self.unit.name}_{self.dtype}", "int32", sums.address(0), *operands)
