"""Attention that keeps its scores and running sums in registers.

In 16 bits on a matrix unit, each wavefront takes 16 queries:

    for tile of 64 keys, up to the last that a causal query sees:
      start fetching the values.  scores = queries * keys
      start fetching the next keys.  scores become exp(scores - running maximum)
      mixed = mixed * decay + scores * values
    divide by the running sum, the epilogue, and store

Anything else is `subwarp_attention`'s.
"""

import functools
import math

from tvmcast.passes.codegen.builder import elementwise
from tvmcast.passes.codegen.builder.code import Buffer, Value, Variable
from tvmcast.passes.codegen.gpu import subwarp_attention
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.codegen.gpu.machine import SIDE, THREADS, MatrixUnit
from tvmcast.passes.codegen.gpu.matrix_unit import STEPS, Wavefront
from tvmcast.passes.codegen.gpu.product import band_bytes, row_by_row
from tvmcast.passes.codegen.gpu.staging import Operand, Stager
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.table import schedules
from tvmcast.runtime.core.dtypes import HALVES
from tvmcast.runtime.core.symbolic import Size, ceildiv, estimate

_KEYS, _CHUNK, _BAND = 64, STEPS * SIDE, 32
_LARGEST_HEAD = 128
"""A larger one would not fit the registers."""


class _Block:
    def __init__(self, kernel: Kernel, anchor: Node, unit: MatrixUnit) -> None:
        self.kernel, self.anchor = kernel, anchor
        query, key, value = anchor.args[:3]
        batches, queries, heads, features = anchor.shape
        self.wave = wave = Wavefront(kernel, unit, query.dtype)
        self.rows = THREADS // kernel.gpu.wavefront * SIDE
        self.batch, self.head, tile = kernel.block_in((batches, heads, ceildiv(queries, self.rows)))
        self.top, self.origin = kernel.size(tile * self.rows), kernel.constant(0, "int32")
        self.first_row = self.top + (wave.number * SIDE + wave.row).convert("int64")
        self.width = _KEYS if estimate(features) <= _KEYS else _LARGEST_HEAD
        shared_head, depths = (
            self.head // (heads // key.shape[2]),
            range(0, estimate(key.shape[3]), _CHUNK),
        )

        def stager(x: Node, head: Size, lines: int, along_depth: bool) -> Stager:
            operand = Operand(x, (self.batch, 0, head, 0), *(1, 3)[:: 1 if along_depth else -1])
            return Stager(kernel, operand, lines, x.dtype, along_depth)

        self.keys = {depth: stager(key, shared_head, _KEYS, True) for depth in depths}
        self.values = {at: stager(value, shared_head, self.width, False) for at in (0, _CHUNK)}
        asking = stager(query, self.head, self.rows, True)
        self.starts, nbytes = {}, 0
        for each in (*self.keys.values(), *self.values.values()):
            self.starts[each], nbytes = nbytes, nbytes + each.nbytes
        nbytes = max(nbytes, asking.nbytes, band_bytes(_BAND, self.width, "float32"))
        self.memory = kernel.shared_memory("float32", nbytes // 4)
        self.queries = [self._queries(asking, depth) for depth in depths]
        self.mixed = [wave.zeros() for _ in range(0, estimate(features), SIDE)]
        self.largest, self.total = (
            {row: Variable(kernel.constant(start, "float32")) for row, _ in unit.sums}
            for start in (-math.inf, 0)
        )

    def _queries(self, tile: Stager, depth: int) -> Buffer:
        tile.fetch(self.memory, 0, self.top, self.kernel.size(depth))
        self._land([tile], {tile: 0})
        words = self.wave.fragment(tile, (self.memory, 0), self.wave.number * SIDE, 0, False)
        self.kernel.barrier()
        return words

    def _land(self, tiles: list[Stager], starts: dict[Stager, int]) -> None:
        for tile in tiles:
            tile.put(self.memory, starts[tile])
        self.kernel.commit_copies()
        self.kernel.wait_for_copies()

    def _fetch_keys(self, first: Value) -> None:
        for depth, tile in self.keys.items():
            tile.fetch(self.memory, self.starts[tile], first, self.kernel.size(depth))

    def _add_products(self, sums: list[Buffer], left: Buffer, tile: Stager) -> None:
        place, meets_sums = (self.memory, self.starts[tile]), not tile.along_depth
        for at, square in enumerate(sums):
            right = self.wave.fragment(tile, place, self.origin, at, True, meets_sums)
            for step in range(STEPS):
                self.wave.multiply(square, left, right, step)

    def _exponentiate(self, scores: list[Buffer], first: Value) -> None:
        """Turns the scores into weights, and shrinks what earlier keys have given."""
        kernel, wave = self.kernel, self.wave
        first_key = first + wave.column.convert("int64")
        for row, largest in self.largest.items():
            place, own = (self.batch, self.head, self.first_row + row), []
            for down, column, square, at in wave.cells(scores):
                if down == row:
                    score = square.load(at)
                    score = subwarp_attention.masked(
                        kernel, self.anchor, score, *place, first_key + column
                    )
                    own.append((square, at, score))
            before = largest.get()
            highest = functools.reduce(Value.at_least, (score for *_, score in own), before)
            largest.set(highest := wave.along_row("maximum", highest))
            shift = highest.equals(-math.inf).select(0.0, highest)
            decay = elementwise.apply("exp", before - shift)
            total = self.total[row].get() * decay
            for square, at, score in own:
                square.store(at, weight := elementwise.apply("exp", score - shift))
                total = total + weight
            self.total[row].set(total)
            self._scale(row, decay)

    def _scale(self, row: int, factor: Value) -> None:
        for down, _, square, at in self.wave.cells(self.mixed):
            if down == row:
                square.store(at, square.load(at) * factor)

    def _step(self, first: Value) -> None:
        self._land(list(self.keys.values()), self.starts)
        for at, tile in self.values.items():
            tile.fetch(self.memory, self.starts[tile], self.kernel.size(0), first + at)
        scores = [self.wave.zeros() for _ in range(0, _KEYS, SIDE)]
        for queries, tile in zip(self.queries, self.keys.values()):
            self._add_products(scores, queries, tile)
        self._land(list(self.values.values()), self.starts)
        self._exponentiate(scores, first)
        self._fetch_keys(first + _KEYS)
        for at, tile in self.values.items():
            weights = self.wave.as_left(scores[at // SIDE :][:STEPS])
            self._add_products(self.mixed, weights, tile)

    def emit(self) -> None:
        kernel, anchor, wave = self.kernel, self.anchor, self.wave
        visible = kernel.size(anchor.args[1].shape[1])
        visible = visible.at_most(self.top + self.rows) if anchor.attrs["causal"] else visible
        with kernel.when(visible > 0):
            self._fetch_keys(kernel.size(0))
        with kernel.loop(0, (visible + (_KEYS - 1)) / _KEYS) as step:
            self._step(step * _KEYS)
        kernel.commit_copies()
        kernel.wait_for_copies()
        for down, total in self.total.items():
            self._scale(down, kernel.normaliser(anchor, wave.along_row("add", total.get())))
        cells = (
            (wave.number * SIDE + wave.row + row, wave.column + column, square.load(at))
            for row, column, square, at in wave.cells(self.mixed)
        )
        _, queries, _, features = anchor.shape
        for row, column, value in row_by_row(
            kernel, self.memory, cells, (self.rows, self.width), _BAND
        ):
            with kernel.when(
                (self.top + row < kernel.size(queries)) & (column < kernel.size(features))
            ):
                query, feature = (
                    kernel.index(self.top + row, queries),
                    kernel.index(column, features),
                )
                kernel.finish(anchor, (self.batch, query, self.head, feature), value)


@schedules("attention", "gpu")
def schedule(kernel: Kernel) -> None:
    anchor, unit = kernel.find("attention"), kernel.gpu.matrix_unit
    assert anchor is not None
    (dtype, *others), head = (
        {x.dtype for x in anchor.args[:3]},
        max(estimate(x.shape[3]) for x in anchor.args[:3]),
    )
    fits = dtype in HALVES and not others and head <= _LARGEST_HEAD
    if unit and fits and not subwarp_attention.splits_keys(anchor):
        _Block(kernel, anchor, unit).emit()
    else:
        subwarp_attention.SubWarps(kernel, anchor).emit()
