"""What attention's two passes share on a matrix unit.

Each wavefront holds 16 lines of the block's own tensors in registers. Tiles of 64 lines of the
other side pass through shared memory, and their products with those add up in registers too.
"""

from collections.abc import Iterable, Iterator

from tvmcast.passes.codegen.builder.code import Buffer, Value
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.codegen.gpu.machine import SIDE, THREADS
from tvmcast.passes.codegen.gpu.matrix_unit import STEPS, Wavefront
from tvmcast.passes.codegen.gpu.product import band_bytes, row_by_row
from tvmcast.passes.codegen.gpu.staging import DEPTH_BYTES, Operand, Stager
from tvmcast.passes.ir.graph import Node
from tvmcast.runtime.core.symbolic import Shape, Size, ceildiv, estimate

LINES, _CHUNK, _BAND = 64, STEPS * SIDE, 32
Tiles = dict[Stager, int]
"""The stagers of 64 lines of a tensor, each with its offset in shared memory."""


def _depths(x: Node) -> range:
    return range(0, estimate(x.shape[3]), _CHUNK)


class AttentionBlock:
    def __init__(self, kernel: Kernel, shape: Shape, scored: list[Node]) -> None:
        """For a result of `shape`. `scored` are the other side's tensors that meet held ones."""
        self.kernel, self._shape, unit = kernel, shape, kernel.gpu.matrix_unit
        assert unit is not None
        self.wave = wave = Wavefront(kernel, unit, scored[0].dtype)
        (batches, lines, heads, features), self.rows = shape, THREADS // kernel.gpu.wavefront * SIDE
        self.batch, self.head, tile = kernel.block_in((batches, heads, ceildiv(lines, self.rows)))
        self.top, self._origin = kernel.size(tile * self.rows), kernel.constant(0, "int32")
        self.first_row = self.top + (wave.number * SIDE + wave.row).convert("int64")
        self._width, self._used = LINES if estimate(features) <= LINES else 2 * LINES, 0
        lines_staged = LINES * sum(len(_depths(x)) for x in scored) + 2 * self._width
        nbytes = max(lines_staged * DEPTH_BYTES, band_bytes(_BAND, self._width, "float32"))
        self._memory = kernel.shared_memory("float32", nbytes // 4)
        self.sums = [wave.zeros() for _ in range(0, estimate(features), SIDE)]

    def _stager(self, x: Node, head: Size, lines: int, along_depth: bool) -> Stager:
        operand = Operand(x, (self.batch, 0, head, 0), *(1, 3)[:: 1 if along_depth else -1])
        return Stager(self.kernel, operand, lines, x.dtype, True, along_depth)

    def tiles(self, x: Node, head: Size, is_scored: bool) -> Tiles:
        """One that is not scored is weighted by the scores, and added to `sums`."""
        found: Tiles = {}
        for _ in _depths(x) if is_scored else range(LINES // _CHUNK):
            stager = self._stager(x, head, LINES if is_scored else self._width, is_scored)
            found[stager], self._used = self._used, self._used + stager.nbytes
        return found

    def held(self, x: Node) -> list[Buffer]:
        """The wavefront's own lines, as fragments."""
        kernel, fragments = self.kernel, []
        tile, first = self._stager(x, self.head, self.rows, True), self.wave.number * SIDE
        for depth in _depths(x):
            tile.fetch(self._memory, 0, self.top, kernel.size(depth))
            self.land({tile: 0})
            fragments.append(self.wave.fragment(tile, (self._memory, 0), first, 0, False))
            kernel.barrier()
        return fragments

    def fetch(self, tiles: Tiles, first: Value) -> None:
        size = self.kernel.size
        for number, (tile, start) in enumerate(tiles.items()):
            at = number * _CHUNK
            corner = (first, size(at)) if tile.along_depth else (size(0), first + at)
            tile.fetch(self._memory, start, *corner)

    def land(self, tiles: Tiles) -> None:
        for tile, start in tiles.items():
            tile.put(self._memory, start)
        self.kernel.commit_copies()
        self.kernel.wait_for_copies()

    def _add_products(self, sums: list[Buffer], lefts: Iterable[Buffer], tiles: Tiles) -> None:
        for left, (tile, start) in zip(lefts, tiles.items()):
            place, meets_sums = (self._memory, start), not tile.along_depth
            for at, square in enumerate(sums):
                right = self.wave.fragment(tile, place, self._origin, at, True, meets_sums)
                for step in range(STEPS):
                    self.wave.multiply(square, left, right, step)

    def scores(self, held: list[Buffer], tiles: Tiles) -> list[Buffer]:
        squares = [self.wave.zeros() for _ in range(0, LINES, SIDE)]
        self._add_products(squares, held, tiles)
        return squares

    def add_weighted(self, weights: list[Buffer], tiles: Tiles) -> None:
        lefts = (self.wave.as_left(weights[at:][:STEPS]) for at in range(0, len(weights), STEPS))
        self._add_products(self.sums, lefts, tiles)

    def results(self) -> Iterator[tuple[Shape, Value]]:
        """The index and value of each sum that this thread stores."""
        kernel, wave, (_, lines, _, features) = self.kernel, self.wave, self._shape
        cells = (
            (wave.number * SIDE + wave.row + row, wave.column + column, square.load(at))
            for row, column, square, at in wave.cells(self.sums)
        )
        dealt = row_by_row(kernel, self._memory, cells, (self.rows, self._width), _BAND)
        for row, column, value in dealt:
            line = self.top + row
            with kernel.when((line < kernel.size(lines)) & (column < kernel.size(features))):
                index = kernel.index(line, lines), self.head, kernel.index(column, features)
                yield (self.batch, *index), value
