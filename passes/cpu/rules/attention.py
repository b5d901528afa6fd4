"""Attention that never stores the score matrix.

Each query has a vector lane. Keys and values are then only ever broadcast, so they need no packing,
and the softmax over keys is elementwise. Keys come in blocks, with a running maximum and sum.
"""

import math

from tvmcast.passes.cpu.kernel import Kernel
from tvmcast.passes.cpu.machine import even_rows
from tvmcast.passes.cpu.tile import Tile
from tvmcast.passes.graph import Node
from tvmcast.passes.tir import elementwise, vector_math
from tvmcast.passes.tir.code import Buffer, Value, Variable
from tvmcast.runtime.dtypes import ITEMSIZE
from tvmcast.runtime.symbolic import Size, ceildiv, estimate, product, unflatten


class _Task:
    """One block of queries of one head."""

    def __init__(self, kernel: Kernel, anchor: Node, vectors: int, at: tuple[Size, ...]) -> None:
        self.kernel, self.anchor, self.vectors = kernel, anchor, vectors
        self.query, self.key, self.value, *self.masks = anchor.args
        self.batch, self.head, block = at
        self.shared_head = self.head // (anchor.shape[2] // self.key.shape[2])
        self.queries, self.keys = anchor.shape[1], self.key.shape[1]
        self.width = vectors * kernel.lanes
        self.first_query = kernel.size(block * self.width)
        self.zero = kernel.constant(0, anchor.dtype)

        rows = kernel.machine.tile_rows(vectors)
        self.key_rows, self.value_rows = (
            even_rows(self.keys, rows),
            even_rows(anchor.shape[3], rows),
        )
        fitting = kernel.machine.level1_bytes // 2 // (self.width * ITEMSIZE[anchor.dtype])
        self.key_block = fitting // self.key_rows * self.key_rows
        padding = max(rows, kernel.lanes)
        self.queries_t, self.scores, self.mixed = (
            kernel.scratch(anchor.dtype, (estimate(count) + padding) * self.width)
            for count in (self.query.shape[3], self.key_block, anchor.shape[3])
        )
        self.largest = [self._running(-math.inf) for _ in range(vectors)]
        self.total = [self._running(0.0) for _ in range(vectors)]

    def _running(self, initial: float) -> Variable:
        return Variable(self.kernel.constant(initial, self.anchor.dtype).spread(self.kernel.lanes))

    def _exp(self, x: Value) -> Value:
        is_single = x.dtype == "float32"
        return vector_math.exp_of_nonpositive(x) if is_single else elementwise.apply("exp", x)

    def load_queries(self) -> None:
        """Scales the queries and lays them out feature by feature."""
        kernel, lanes, features = self.kernel, self.kernel.lanes, self.query.shape[3]
        scale = kernel.literal(self.anchor.attrs["scale"], self.anchor.dtype)
        last = kernel.size(self.queries - 1)
        with kernel.loop(0, self.vectors) as vector, kernel.each(ceildiv(features, lanes)) as part:
            start = kernel.size(part * lanes)
            with kernel.vector_at(start, features) as feature:
                rows = []
                for lane in range(lanes):
                    position = (self.first_query + vector * lanes + lane).at_most(last)
                    index = (self.batch, kernel.index(position, self.queries), self.head, feature)
                    rows.append((kernel.value(self.query, index) * scale).spread(lanes))
            for lane, column in enumerate(kernel.transpose(rows)):
                self.queries_t.store((start + lane) * self.width + vector * lanes, column)
        with kernel.loop(
            0,
            estimate(ceildiv(self.anchor.shape[3], self.value_rows))
            * self.value_rows
            * self.vectors,
        ) as step:
            self.mixed.store(step * lanes, self.zero.spread(lanes))

    def _row(self, memory: Buffer, row: Value) -> list[Value]:
        lanes = self.kernel.lanes
        return [memory.load(row * self.width + v * lanes, lanes) for v in range(self.vectors)]

    def score(self, first: Value, count: Value) -> None:
        kernel, rows = self.kernel, self.key_rows
        last = kernel.size(self.keys - 1)
        with kernel.loop(0, (count + (rows - 1)) / rows) as group:
            # The last tile repeats the last key, and its extra scores are never read.
            start = first + group * rows
            keys = [kernel.index((start + row).at_most(last), self.keys) for row in range(rows)]
            tile = Tile(kernel, rows, self.vectors, lambda *_: self.zero)
            with kernel.each(self.query.shape[3]) as d:
                tile.accumulate(
                    lambda row: kernel.value(
                        self.key, (self.batch, keys[row], self.shared_head, d)
                    ),
                    self._row(self.queries_t, kernel.size(d)),
                )
            tile.spill(self.scores, group * (rows * self.width))

    def _masked(self, score: Value, vector: int, key: Value) -> Value:
        kernel = self.kernel
        start = self.first_query + vector * kernel.lanes
        if self.masks:
            # A vector wholly past the last query reads the first one, and is never written.
            safe = (start < kernel.size(self.queries)).select(start, 0)
            with kernel.vector_at(safe, self.queries) as query:
                index = (self.batch, self.head, kernel.index(key, self.keys), query)
                score = score + kernel.value(self.masks[0], index)
        if self.anchor.attrs["causal"]:
            ahead = (key - start).at_least(0).at_most(kernel.lanes).convert("int32")
            lane = kernel.ramp(kernel.constant(0, "int32"), kernel.lanes)
            score = (lane < ahead).select(-math.inf, score)
        return score

    def exponentiate(self, first: Value, count: Value) -> list[Value]:
        """Turns the block's scores into weights, and returns the rescaling of what came before."""
        kernel, lanes = self.kernel, self.kernel.lanes
        before = [largest.get() for largest in self.largest]
        with kernel.loop(0, count, self.key_block) as step:
            for vector, score in enumerate(self._row(self.scores, step)):
                if self.masks or self.anchor.attrs["causal"]:
                    score = self._masked(score, vector, first + step)
                    self.scores.store(step * self.width + vector * lanes, score)
                self.largest[vector].set(self.largest[vector].get().at_least(score))
        now = [largest.get() for largest in self.largest]
        shifts = [largest.equals(-math.inf).select(0.0, largest) for largest in now]
        decays = [self._exp(old - shift) for old, shift in zip(before, shifts)]
        for total, decay in zip(self.total, decays):
            total.set(total.get() * decay)
        with kernel.loop(0, count, self.key_block) as step:
            for vector, score in enumerate(self._row(self.scores, step)):
                weight = self._exp(score - shifts[vector])
                self.scores.store(step * self.width + vector * lanes, weight)
                self.total[vector].set(self.total[vector].get() + weight)
        return decays

    def mix(self, first: Value, count: Value, decays: list[Value]) -> None:
        kernel, rows, features = self.kernel, self.value_rows, self.anchor.shape[3]
        with kernel.each(ceildiv(features, rows)) as group:
            start = kernel.size(group * rows)
            last = kernel.size(features - 1)
            columns = [kernel.index((start + row).at_most(last), features) for row in range(rows)]
            so_far = [self._row(self.mixed, start + row) for row in range(rows)]
            tile = Tile(kernel, rows, self.vectors, lambda row, v: so_far[row][v] * decays[v])
            with kernel.loop(0, count, self.key_block) as step:
                at = (self.batch, kernel.index(first + step, self.keys), self.shared_head)
                tile.accumulate(
                    lambda row: kernel.value(self.value, (*at, columns[row])),
                    self._row(self.scores, step),
                )
            tile.spill(self.mixed, start * self.width)

    def write(self) -> None:
        kernel, lanes, features = self.kernel, self.kernel.lanes, self.anchor.shape[3]
        scales = kernel.scratch(self.anchor.dtype, self.width)
        for vector, variable in enumerate(self.total):
            total = variable.get()
            scale = 1.0 / total
            if self.anchor.attrs["zero_rows"]:
                scale = total.equals(0.0).select(0.0, scale)
            scales.store(vector * lanes, scale)
        square = kernel.scratch(self.anchor.dtype, lanes * lanes)
        with kernel.loop(0, self.vectors) as block, kernel.each(ceildiv(features, lanes)) as part:
            start, offset = kernel.size(part * lanes), block * lanes
            scale = scales.load(offset, lanes)
            rows = [self.mixed.load((start + n) * self.width + offset, lanes) for n in range(lanes)]
            for lane, column in enumerate(kernel.transpose([row * scale for row in rows])):
                square.store(lane * lanes, column)
            first = self.first_query + offset
            with (
                kernel.loop(0, (kernel.size(self.queries) - first).at_most(lanes)) as step,
                kernel.vector_at(start, features) as feature,
            ):
                index = (self.batch, kernel.index(first + step, self.queries), self.head, feature)
                kernel.finish(self.anchor, index, square.load(step * lanes, lanes))

    def emit(self) -> None:
        kernel = self.kernel
        self.load_queries()
        visible = kernel.size(self.keys)
        if self.anchor.attrs["causal"]:
            visible = visible.at_most(self.first_query + self.width)
        with kernel.loop(0, (visible + (self.key_block - 1)) / self.key_block) as block:
            first = block * self.key_block
            count = (visible - first).at_most(self.key_block)
            self.score(first, count)
            self.mix(first, count, self.exponentiate(first, count))
        self.write()


def schedule(kernel: Kernel) -> None:
    anchor = kernel.find("attention")
    assert anchor is not None
    batches, queries, heads, features = anchor.shape
    vectors = kernel.machine.tile_vectors(queries, kernel.lanes)
    tasks = (batches, heads, ceildiv(queries, vectors * kernel.lanes))
    work = product(tasks) * anchor.args[1].shape[1] * features * 2 * vectors
    with kernel.shared(product(tasks), work) as task:
        _Task(kernel, anchor, vectors, unflatten(task, tasks)).emit()
