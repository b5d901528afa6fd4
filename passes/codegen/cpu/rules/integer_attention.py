"""`attention`'s schedule, with both of its products in int16.

    round the block's queries
    for block of keys:
      for tile of keys, pair of features:    scores[keys, queries] += key * queries
      for key:                               weights = exp(scores - maximum) * the value's scale
      for pair of keys:                      round the weights, by each query's greatest
      for tile of features, pair of keys:    mixed[features, queries] += value * weights

Few keys, and any operand that is not finite, take the float32 loops.
"""

from tvmcast.passes.codegen.builder.code import Buffer, Value, Variable
from tvmcast.passes.codegen.cpu import attention_codes
from tvmcast.passes.codegen.cpu.attention_codes import FEWEST_KEYS, MOST_IN_BLOCK, WEIGHT_LEVELS
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.rules.attention import QueryBlock
from tvmcast.passes.codegen.cpu.tile import Tile
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.transforms.codes import ROUNDER, TINIEST
from tvmcast.runtime.core.symbolic import Size, estimate

# Operands below this give no product that overflows float32.
_TAME = 1e15


class IntegerBlock(QueryBlock):
    def __init__(self, kernel: Kernel, anchor: Node, vectors: int, at: tuple[Size, ...]) -> None:
        super().__init__(kernel, anchor, vectors, at)
        codes = attention_codes.of(anchor)
        assert codes
        self.codes, self.features = codes, estimate(self.query.shape[3])
        self.tile_rows = kernel.machine.tile_rows(vectors, spare=2)
        self.key_rows = min(self.key_rows, self.tile_rows)
        step = 2 * self.key_rows
        self.key_block = min(self.key_block, MOST_IN_BLOCK) // step * step
        self.query_pairs, self.weight_pairs = (
            kernel.scratch("int32", count // 2 * self.width)
            for count in (self.features, self.key_block)
        )
        self.query_scales = kernel.scratch("float32", self.width)
        self.in_integers = False
        """Which loops are being written."""

    def _scale(self, scales: Node, key: Size) -> Value:
        return self.kernel.value(scales, (self.batch, self.shared_head, key, 0))

    def _round(
        self, rows: Buffer, pairs: Value, tops: list[Value], levels: int, to: Buffer
    ) -> list[Value]:
        """Packs each two rows as one of pairs, and returns each query's scale."""
        kernel, scales = self.kernel, [top.at_least(TINIEST) / float(levels) for top in tops]
        inverses = [1.0 / scale for scale in scales]
        with kernel.loop(0, pairs, self.key_block // 2) as pair:
            halves = (self._row(rows, 2 * pair + at) for at in (0, 1))
            for vector, (inverse, *both) in enumerate(zip(inverses, *halves)):
                low, high = (kernel.fma(x, inverse, ROUNDER).view("uint32") for x in both)
                packed = (low & 0xFFFF | high << 16).view("int32")
                to.store(pair * self.width + vector * kernel.lanes, packed)
        return scales

    def _round_queries(self) -> Value:
        """Returns whether any is too large or is NaN."""
        kernel, tops = self.kernel, [self._running(0.0) for _ in range(self.vectors)]
        total = self._running(0.0)
        with kernel.loop(0, self.features, self.features) as feature:
            sizes = [kernel.intrinsic("fabs", x) for x in self._row(self.queries_t, feature)]
            for top, size in zip(tops, sizes):
                top.set(top.get().at_least(size))
            total.set(total.get() + sum(sizes[1:], sizes[0]))
        pairs, levels = kernel.size(self.features // 2), attention_codes.key_levels(self.features)
        scales = self._round(
            self.queries_t, pairs, [x.get() for x in tops], levels, self.query_pairs
        )
        for vector, scale in enumerate(scales):
            self.query_scales.store(vector * kernel.lanes, scale)
        return (~(total.get() < _TAME)).any()

    def _has_wild_keys(self) -> Value:
        kernel, total = self.kernel, self._running(0.0)
        for key in kernel.vectors(self.keys):
            for scales in (self.codes.key_scales, self.codes.value_scales):
                total.set(total.get() + self._scale(scales, key))
        return (~(total.get() < _TAME / 2**15)).any()

    def products(self, x: Node, keys: list[Size], laid_out: Buffer) -> Tile:
        if not self.in_integers:
            return super().products(x, keys, laid_out)
        kernel, codes = self.kernel, self.codes.keys
        sums, scores = (Tile(kernel, len(keys), self.vectors, exact) for exact in (True, False))
        with kernel.each(codes.shape[3]) as pair:
            sums.accumulate(
                lambda row: kernel.value(codes, (self.batch, self.shared_head, keys[row], pair)),
                self._row(self.query_pairs, kernel.size(pair)),
            )
        query_scales = self._row(self.query_scales, kernel.size(0))
        for key, exact, cells in zip(keys, sums.cells, scores.cells):
            for total, cell, scale in zip(exact, cells, query_scales):
                score = total.get().convert("float32") * self._scale(self.codes.key_scales, key)
                cell.set(kernel.rounded(score * scale))
        return scores

    def _prefetch(self, x: Node, position: Size, head: Size) -> None:
        if not self.in_integers:
            super()._prefetch(x, position, head)

    def _round_weights(self, first: Value, count: Value) -> list[Value]:
        kernel, tops = self.kernel, [self._running(0.0) for _ in range(self.vectors)]
        with kernel.loop(0, count, self.key_block) as step:
            scale = self._scale(self.codes.value_scales, kernel.index(first + step, self.keys))
            for vector, (top, weight) in enumerate(zip(tops, self._row(self.scores, step))):
                self.scores.store(
                    step * self.width + vector * kernel.lanes, scaled := weight * scale
                )
                top.set(top.get().at_least(scaled))
        for vector in range(self.vectors):
            self.scores.store(
                count * self.width + vector * kernel.lanes, self.zero.spread(kernel.lanes)
            )
        found = [top.get() for top in tops]
        return self._round(self.scores, count + 1 >> 1, found, WEIGHT_LEVELS, self.weight_pairs)

    def _mix_pairs(self, first: Value, count: Value, decays: list[Value]) -> None:
        kernel, values = self.kernel, self.codes.values
        scales = self._round_weights(first, count)
        for feature, rows in self.feature_tiles(self.tile_rows):
            tile = Tile(kernel, rows, self.vectors, True)
            with kernel.loop(0, count + 1 >> 1, self.key_block // 2) as step:
                at = (
                    self.batch,
                    self.shared_head,
                    kernel.index((first >> 1) + step, values.shape[2]),
                )
                tile.accumulate(
                    lambda row, at=at, feature=feature: kernel.value(values, (*at, feature + row)),  # type: ignore[misc]
                    self._row(self.weight_pairs, step),
                )
            for row, cells in enumerate(tile.cells):
                start = kernel.size(feature + row)
                for vector, so_far in enumerate(self._row(self.mixed, start)):
                    added = cells[vector].get().convert("float32") * scales[vector]
                    total = kernel.fma(so_far, decays[vector], added)
                    self.mixed.store(start * self.width + vector * kernel.lanes, total)

    def attend(self, start: Value, stop: Value) -> None:
        kernel = self.kernel
        refuses = Variable(stop - start < FEWEST_KEYS)
        with kernel.when(~refuses.get()):
            refuses.set(self._round_queries() | self._has_wild_keys())
        in_floats = refuses.get()
        with kernel.when(in_floats, 0.1):
            super().attend(start, stop)
        self.in_integers = True
        with kernel.when(~in_floats, 0.9):
            for first, count in self.key_blocks(start & -2, stop):
                before = [largest.get() for largest in self.largest]
                self.score(first, count)
                self._mix_pairs(first, count, self.exponentiate(count, before))
