"""Attention that never stores the score matrix.

Each query has a vector lane. Keys and values are then only ever broadcast, so they need no packing,
and the softmax over keys is elementwise. Keys come in blocks, with a running maximum and sum.

    for batch, head, block of queries:    shared by the threads; a block is a few vectors wide
      load the queries, scaled and transposed
      find the keys that no mask hides    from every query of the block
      for block of those keys:            its scores fit the first-level cache
        for tile of keys, feature:        scores[keys, queries] += key * queries
        for key:                          scores become exp(scores - running maximum)
        for tile of features, key:        mixed[features, queries] += value * scores
      divide by the running sum, transpose back, the epilogue, and store
"""

import functools
import math
from collections.abc import Callable, Iterator

from tvmcast.passes.codegen.builder import elementwise, vector_math
from tvmcast.passes.codegen.builder.code import Buffer, Value, Variable
from tvmcast.passes.codegen.cpu.kernel import CHAINS, Kernel
from tvmcast.passes.codegen.cpu.machine import CACHE_LINE, even_rows
from tvmcast.passes.codegen.cpu.tile import Tile
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.indexing import stride
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.symbolic import Size, ceildiv, estimate

# The other half is for the queries and the mixed values.
_SCORE_BLOCKS_IN_LEVEL1 = 2
_TILES_PREFETCHED_AHEAD = 2


class QueryBlock:
    """One block of queries of one head."""

    def __init__(self, kernel: Kernel, anchor: Node, vectors: int, at: tuple[Size, ...]) -> None:
        self.kernel, self.anchor, self.vectors = kernel, anchor, vectors
        self.query, self.key, self.value = anchor.args[:3]
        self.masks = [mask.values for mask in ops.masks_of(anchor)]
        self.batch, self.head, block = at
        self.shared_head = self.head // (anchor.shape[2] // self.key.shape[2])
        self.queries, self.keys = anchor.shape[1], self.key.shape[1]
        self.width = vectors * kernel.lanes
        self.first_query = kernel.size(block * self.width)
        self.zero = kernel.constant(0, anchor.dtype)

        rows = kernel.machine.tile_rows(vectors)
        self.key_rows = even_rows(self.keys, rows)
        fitting = (
            kernel.machine.level1_bytes
            // _SCORE_BLOCKS_IN_LEVEL1
            // (self.width * ITEMSIZE[anchor.dtype])
        )
        self.key_block = fitting // self.key_rows * self.key_rows
        self.spare_rows = max(kernel.machine.tile_rows(1), kernel.lanes)
        self.queries_t, self.scores, self.mixed = (
            kernel.scratch(anchor.dtype, (estimate(count) + self.spare_rows) * self.width)
            for count in (self.query.shape[3], self.key_block, anchor.shape[3])
        )
        self.largest = [self._running(-math.inf) for _ in range(vectors)]
        self.total = [self._running(0.0) for _ in range(vectors)]

    def _running(self, initial: float) -> Variable:
        return Variable(self.kernel.constant(initial, self.anchor.dtype).spread(self.kernel.lanes))

    def _exp(self, x: Value) -> Value:
        is_single = x.dtype == "float32"
        return vector_math.softmax_weight(x) if is_single else elementwise.apply("exp", x)

    def _prefetch(self, x: Node, position: Size, head: Size) -> None:
        """Prefetches one head's features, a run too short for the CPU to follow by itself."""
        if self.kernel.exceeds_cache(x) and stride(x, 1) != x.shape[3]:
            for feature in range(0, estimate(x.shape[3]), CACHE_LINE // ITEMSIZE[x.dtype]):
                self.kernel.prefetch(x, (self.batch, position, head, feature))

    def lay_out(self, x: Node, factor: float, memory: Buffer) -> None:
        """Scales the block's rows of `x` and stores them feature by feature."""
        kernel, lanes, features = self.kernel, self.kernel.lanes, x.shape[3]
        scale = kernel.literal(factor, self.anchor.dtype)
        last = kernel.size(self.queries - 1)
        with kernel.loop(0, self.vectors) as vector, kernel.each(ceildiv(features, lanes)) as part:
            start = kernel.size(part * lanes)
            with kernel.vector_at(start, features) as feature:
                rows = []
                for lane in range(lanes):
                    position = (self.first_query + vector * lanes + lane).at_most(last)
                    index = (self.batch, kernel.index(position, self.queries), self.head, feature)
                    rows.append((kernel.value(x, index) * scale).spread(lanes))
            for lane, column in enumerate(kernel.transpose(rows)):
                memory.store((start + lane) * self.width + vector * lanes, column)

    def load_queries(self) -> None:
        kernel, lanes = self.kernel, self.kernel.lanes
        self.lay_out(self.query, self.anchor.attrs["scale"], self.queries_t)
        with kernel.loop(0, self.width) as step:
            query = kernel.index(self.first_query + step, self.queries)
            self._prefetch(self.query, query, self.head + 1)
            self._prefetch(ops.reshape(kernel.root, self.anchor.shape), query, self.head)
        with kernel.loop(0, estimate(self.anchor.shape[3]) * self.vectors) as step:
            self.mixed.store(step * lanes, self.zero.spread(lanes))

    def _row(self, memory: Buffer, row: Value) -> list[Value]:
        lanes = self.kernel.lanes
        return [memory.load(row * self.width + v * lanes, lanes) for v in range(self.vectors)]

    def products(self, x: Node, keys: list[Size], laid_out: Buffer) -> Tile:
        """Some keys' rows of `x`, each times each of the block's rows."""
        kernel, tile = self.kernel, Tile(self.kernel, len(keys), self.vectors)
        with kernel.each(x.shape[3]) as d:
            tile.accumulate(
                lambda row: kernel.value(x, (self.batch, keys[row], self.shared_head, d)),
                self._row(laid_out, kernel.size(d)),
            )
        return tile

    def scored(self, first: Value, count: Value) -> Iterator[tuple[Value, list[Size], Tile]]:
        """Loops over tiles of masked scores, each with its row in the block, and its keys."""
        kernel, rows = self.kernel, self.key_rows
        last = kernel.size(self.keys - 1)
        with kernel.loop(0, (count + (rows - 1)) / rows) as group:
            # The last tile repeats the last key, and its extra scores are never read.
            start = first + group * rows
            keys = [kernel.index((start + row).at_most(last), self.keys) for row in range(rows)]
            for key in keys:
                self._prefetch(self.key, key + _TILES_PREFETCHED_AHEAD * rows, self.shared_head)
                self._prefetch(self.value, key, self.shared_head)
            tile = self.products(self.key, keys, self.queries_t)
            self._mask(tile, keys)
            yield group * rows, keys, tile

    def score(self, first: Value, count: Value) -> None:
        for row, _, tile in self.scored(first, count):
            for largest, cells in zip(self.largest, zip(*tile.cells)):
                scores = (cell.get() for cell in cells)
                largest.set(largest.get().at_least(functools.reduce(Value.at_least, scores)))
            tile.spill(self.scores, row * self.width)

    def _mask(self, tile: Tile, keys: list[Size]) -> None:
        kernel = self.kernel
        starts = [self.first_query + vector * kernel.lanes for vector in range(self.vectors)]
        columns = list(zip(starts, zip(*tile.cells)))
        for start, cells in columns if self.masks else ():
            # A vector wholly past the last query reads the first one, and is never written.
            safe = (start < kernel.size(self.queries)).select(start, 0)
            with kernel.vector_at(safe, self.queries) as query:
                for key, cell in zip(keys, cells):
                    index = (self.batch, self.head, key, query)
                    cell.set(kernel.under_masks(self.anchor, index, cell.get()))
        if self.anchor.attrs["causal"]:
            with kernel.when(kernel.size(keys[-1]) > self.first_query):
                lane = kernel.ramp(kernel.constant(0, "int32"), kernel.lanes)
                for start, cells in columns:
                    for key, cell in zip(keys, cells):
                        # The tile touches the diagonal, so this is small.
                        ahead = (kernel.size(key) - start).convert("int32")
                        cell.set((lane < ahead).select(-math.inf, cell.get()))

    def exponentiate(self, count: Value, before: list[Value]) -> list[Value]:
        """Turns the block's scores into weights, and returns the rescaling of what came before."""
        kernel, lanes = self.kernel, self.kernel.lanes
        now = [largest.get() for largest in self.largest]
        shifts = [largest.equals(-math.inf).select(0.0, largest) for largest in now]
        decays = [self._exp(old - shift) for old, shift in zip(before, shifts)]
        keys, unseen = max(1, CHAINS // self.vectors), kernel.constant(-math.inf, self.anchor.dtype)
        for vector in range((keys - 1) * self.vectors):
            self.scores.store(count * self.width + vector * lanes, unseen.spread(lanes))
        sums = [self._running(0.0) for _ in range(keys * self.vectors)]
        with kernel.loop(0, (count + (keys - 1)) / keys, self.key_block) as step:
            for chain in kernel.side_by_side(len(sums)):
                at = step * (keys * self.width) + chain * lanes
                weight = self._exp(self.scores.load(at, lanes) - shifts[chain % self.vectors])
                self.scores.store(at, weight)
                sums[chain].set(sums[chain].get() + weight)
        for vector, (total, decay) in enumerate(zip(self.total, decays)):
            parts = (part.get() for part in sums[vector :: self.vectors])
            total.set(functools.reduce(Value.__add__, parts, total.get() * decay))
        return decays

    def feature_tiles(self, tallest: int) -> Iterator[tuple[Size, int]]:
        """Loops over each tile's first feature, and height. Two heights cover them exactly."""
        features = estimate(self.anchor.shape[3])
        tiles = -(-features // tallest)
        low, taller = divmod(features, tiles)
        for rows, groups, offset in (
            (low + 1, taller, 0),
            (low, tiles - taller, taller * (low + 1)),
        ):
            if groups:
                with self.kernel.each(groups) as group:
                    yield offset + group * rows, rows

    def mix(self, x: Node, first: Value, count: Value, decays: list[Value]) -> None:
        """Adds rows of `x` times the scores."""
        for feature, rows in self.feature_tiles(self.kernel.machine.tile_rows(self.vectors)):
            self._mix_tile(x, feature, rows, first, count, decays)

    def _mix_tile(
        self, x: Node, feature: Size, rows: int, first: Value, count: Value, decays: list[Value]
    ) -> None:
        kernel, start = self.kernel, self.kernel.size(feature)
        tile = Tile(kernel, rows, self.vectors)
        with kernel.loop(0, count, self.key_block) as step:
            at = (self.batch, kernel.index(first + step, self.keys), self.shared_head)
            tile.accumulate(
                lambda row: kernel.value(x, (*at, feature + row)),
                self._row(self.scores, step),
            )
        for row, cells in enumerate(tile.cells):
            for cell, so_far, decay in zip(cells, self._row(self.mixed, start + row), decays):
                cell.set(kernel.fma(so_far, decay, cell.get()))
        tile.spill(self.mixed, start * self.width)

    def write(self, factors: list[Value]) -> None:
        kernel, lanes, features = self.kernel, self.kernel.lanes, self.anchor.shape[3]
        scales = kernel.scratch(self.anchor.dtype, self.width)
        for vector, factor in enumerate(factors):
            scales.store(vector * lanes, factor.spread(lanes))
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

    def _is_hidden(self, key: Value) -> Value:
        """Whether the mask is minus infinity at this key for every query of the block."""
        kernel, is_seen = self.kernel, self.kernel.constant(False, "bool")
        at = (self.batch, self.head, kernel.index(key, self.keys))
        for vector in range(self.vectors):
            start = self.first_query + vector * kernel.lanes
            safe = (start < kernel.size(self.queries)).select(start, self.first_query)
            with kernel.vector_at(safe, self.queries) as query:
                seen = ~kernel.mask_value(self.masks[0], (*at, query), self.anchor.dtype).equals(
                    -math.inf
                )
                is_seen |= (seen if kernel.mask is None else seen & kernel.mask).any()
        return ~is_seen

    def _count_hidden(self, most: Value, key_at: Callable[[Value], Value]) -> Value:
        kernel = self.kernel
        count, running = Variable(kernel.size(0)), kernel.scratch("uint8", 1)
        running.store(0, (most > 0).convert("uint8"))
        with kernel.while_set(running):
            is_hidden = self._is_hidden(key_at(count.get()))
            count.set(count.get() + is_hidden.convert("int64"))
            running.store(0, (is_hidden & (count.get() < most)).convert("uint8"))
        return count.get()

    def _unmasked(self, visible: Value) -> tuple[Value, Value]:
        """The keys to attend to, without those that are hidden at either end.

        A hidden key still gives NaN if its score or value is not finite. Neither can be while the
        sum of the squares of all that goes into them is.
        """
        kernel, lanes = self.kernel, self.kernel.lanes
        stop = visible - self._count_hidden(visible, lambda count: visible - 1 - count)
        start = self._count_hidden(stop, lambda count: count)
        hidden, squares = start + visible - stop, [self._running(0.0) for _ in range(CHAINS)]

        def add_square(chain: int, x: Value) -> None:
            squares[chain].set(kernel.fma(x, x, squares[chain].get()))

        with kernel.when(hidden > 0), kernel.each(self.query.shape[3]) as feature:
            for vector, x in enumerate(self._row(self.queries_t, kernel.size(feature))):
                add_square(vector % CHAINS, x)
        with kernel.loop(0, hidden, self.key_block) as step:
            key = kernel.index((step < start).select(step, step - start + stop), self.keys)
            for operand in (self.key, self.value):
                for feature in kernel.vectors(operand.shape[3], chains=CHAINS):
                    x = kernel.value(operand, (self.batch, key, self.shared_head, feature))
                    add_square(kernel.chain, x.spread(lanes))
        total = functools.reduce(Value.__add__, (part.get() for part in squares))
        is_wild = (~(total < math.inf)).any()
        return is_wild.select(0, start), is_wild.select(visible, stop)

    def visible(self) -> Value:
        keys = self.kernel.size(self.keys)
        return keys.at_most(self.first_query + self.width) if self.anchor.attrs["causal"] else keys

    def key_blocks(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        with self.kernel.loop(0, (stop - start + (self.key_block - 1)) / self.key_block) as block:
            first = start + block * self.key_block
            yield first, (stop - first).at_most(self.key_block)

    def _write_totals(self) -> None:
        kernel = self.kernel
        for vector, (largest, total) in enumerate(zip(self.largest, self.total)):
            start = self.first_query + vector * kernel.lanes
            logarithm = largest.get() + elementwise.apply("log", total.get())
            with (
                kernel.when(start < kernel.size(self.queries)),
                kernel.vector_at(start, self.queries) as query,
            ):
                value = total.get().equals(0.0).select(0.0, logarithm)
                kernel.store((self.batch, self.head, query), value, result=1)

    def attended(self) -> tuple[Value, Value]:
        """Where the keys that the block must look at start and stop."""
        if self.anchor.attrs["replaces"] == (False,) and self.masks[0].shape[2] != 1:
            return self._unmasked(self.visible())
        return self.kernel.size(0), self.visible()

    def attend(self, start: Value, stop: Value) -> None:
        for first, count in self.key_blocks(start, stop):
            before = [largest.get() for largest in self.largest]
            self.score(first, count)
            self.mix(self.value, first, count, self.exponentiate(count, before))

    def emit(self) -> None:
        self.load_queries()
        self.attend(*self.attended())
        self.write([self.kernel.normaliser(self.anchor, total.get()) for total in self.total])
        if self.anchor.further:
            self._write_totals()
