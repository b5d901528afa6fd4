"""The register tile at the heart of matmul, convolution, attention and recurrent cells."""

from collections.abc import Callable, Sequence

from tvmcast.passes.cpu.kernel import Kernel
from tvmcast.passes.tir.code import Buffer, Value, Variable


class Tile:
    """`rows` by `vectors` accumulators."""

    def __init__(
        self, kernel: Kernel, rows: int, vectors: int, initial: Callable[[int, int], Value]
    ) -> None:
        self._kernel = kernel
        self.cells = [
            [Variable(initial(row, vector).spread(kernel.lanes)) for vector in range(vectors)]
            for row in range(rows)
        ]

    def accumulate(self, scalar_of_row: Callable[[int], Value], vectors: Sequence[Value]) -> None:
        """Adds the outer product of one scalar for each row and one vector for each column."""
        for row, cells in enumerate(self.cells):
            scalar = scalar_of_row(row)
            for cell, vector in zip(cells, vectors):
                cell.set(self._kernel.fma(scalar, vector, cell.get()))

    def spill(self, memory: Buffer, start: Value) -> None:
        """Writes the tile densely, row by row."""
        for number, cell in enumerate(cell for cells in self.cells for cell in cells):
            memory.store(start + number * self._kernel.lanes, cell.get())

    def restore(self, memory: Buffer, start: Value) -> None:
        lanes = self._kernel.lanes
        for number, cell in enumerate(cell for cells in self.cells for cell in cells):
            cell.set(memory.load(start + number * lanes, lanes))
