"""The register tile at the heart of matmul, convolution, attention and recurrent cells."""

from collections.abc import Callable, Sequence

from tvmcast.passes.codegen.builder.code import Buffer, Value, Variable
from tvmcast.passes.codegen.cpu import int8_dots, pairs
from tvmcast.passes.codegen.cpu.kernel import Kernel


class Tile:
    """`rows` by `vectors` accumulators, which start at zero."""

    def __init__(self, kernel: Kernel, rows: int, vectors: int, in_shorts: bool = False) -> None:
        self._kernel, is_bytes = kernel, kernel.find("integer_gemm") is not None
        self._integer_dot = int8_dots.dot_shorts if in_shorts else is_bytes and int8_dots.dot
        zero = kernel.constant(0, "int32" if in_shorts else kernel.sum_dtype).spread(kernel.lanes)
        self.cells = [[Variable(zero) for _ in range(vectors)] for _ in range(rows)]

    def accumulate(self, scalar_of_row: Callable[[int], Value], vectors: Sequence[Value]) -> None:
        """Adds the outer product of one scalar for each row and one vector for each column."""
        # Beside a narrow tile's few products, the loop's own instructions count.
        scope = self._kernel.scopes[-1]
        scope.has_tile, scope.may_be_copied = True, len(vectors) <= 2
        for row, cells in enumerate(self.cells):
            scalar = scalar_of_row(row)
            for cell, vector in zip(cells, vectors):
                total = cell.live
                multiply_add = Kernel.fma if vector.dtype == total.dtype else pairs.dot
                cell.set((self._integer_dot or multiply_add)(self._kernel, scalar, vector, total))

    def add(self, other: "Tile") -> None:
        for ours, theirs in zip(self.cells, other.cells):
            for cell, term in zip(ours, theirs):
                cell.set(cell.live + term.live)

    def spill(self, memory: Buffer, start: Value, pitch: int | None = None) -> None:
        """Writes the tile row by row: densely, or with rows that are `pitch` apart."""
        lanes = self._kernel.lanes
        for row, cells in enumerate(self.cells):
            for vector, cell in enumerate(cells):
                offset = row * (pitch or len(cells) * lanes) + vector * lanes
                memory.store(start + offset, cell.live)

    def add_spilled(self, memory: Buffer, start: Value) -> None:
        lanes = self._kernel.lanes
        for number, cell in enumerate(cell for cells in self.cells for cell in cells):
            cell.set(cell.live + memory.load(start + number * lanes, lanes))
