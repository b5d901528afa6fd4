"""Attention's backward pass, which finds each block of weights again and stores none.

for batch, head of keys:              shared by the threads; each owns those keys' gradients
  for head, block of queries:
    for block of keys:
      weights = exp(keys * queries - totals)
      scores = weights * (values * gradient - dots)
      to queries += keys * scores     on the stack, as the forward pass mixes values
      to keys += scores * queries, to values += weights * gradient
"""

from tvmcast.passes.codegen.builder.code import Buffer, Value
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.rules.attention import QueryBlock
from tvmcast.passes.codegen.cpu.tile import Tile
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.table import schedules
from tvmcast.runtime.core.symbolic import Size, ceildiv, estimate, product, unflatten

_TO_KEYS, _TO_VALUES = 1, 2


class _Backward(QueryBlock):
    def __init__(self, kernel: Kernel, vectors: int, at: tuple[Size, ...]) -> None:
        super().__init__(kernel, kernel.root, vectors, at)
        features = estimate(self.query.shape[3])
        self.feature_vectors = kernel.machine.tile_vectors(features, kernel.lanes)
        span = self.feature_vectors * kernel.lanes
        self.pitch = -(-features // span) * span
        self.count = (kernel.size(self.queries) - self.first_query).at_most(self.width)

    def _block(self, rows: int) -> Buffer:
        return self.kernel.scratch(self.anchor.dtype, rows * self.width)

    def _for_each_query(self, x: Node) -> list[Value]:
        kernel, found = self.kernel, []
        for vector in range(self.vectors):
            start = self.first_query + vector * kernel.lanes
            safe = (start < kernel.size(self.queries)).select(start, 0)
            with kernel.vector_at(safe, self.queries) as query:
                found.append(kernel.value(x, (self.batch, self.head, query)))
        return found

    def _copied(self, x: Node, factor: float) -> Buffer:
        """The block's rows of `x`, scaled, `pitch` apart."""
        kernel, memory = self.kernel, self._block(self.pitch)
        scale, features = kernel.literal(factor, self.anchor.dtype), x.shape[3]
        with kernel.loop(0, self.count) as step, kernel.each(self.pitch // kernel.lanes) as part:
            start = kernel.size(part * kernel.lanes)
            # A vector past the last feature repeats the first, and its sums are never stored.
            with kernel.vector_at((start < kernel.size(features)).select(start, 0), features) as at:
                query = kernel.index(self.first_query + step, self.queries)
                value = kernel.value(x, (self.batch, query, self.head, at)) * scale
                memory.store(step * self.pitch + start, value.spread(kernel.lanes))
        return memory

    def _add(self, result: int, factors: Buffer, rows: Buffer, first: Value, count: Value) -> None:
        """Adds to each key's row of a result its `factors` times the block's `rows`."""
        kernel, lanes, vectors = self.kernel, self.kernel.lanes, self.feature_vectors
        height, features = kernel.machine.tile_rows(vectors), self.query.shape[3]
        sums = kernel.scratch(self.anchor.dtype, height * self.pitch)
        with kernel.loop(0, (count + (height - 1)) / height) as group:
            top = group * height
            with kernel.each(self.pitch // (vectors * lanes)) as part:
                left, tile = kernel.size(part * vectors * lanes), Tile(kernel, height, vectors)
                with kernel.loop(0, self.count, self.width) as query:
                    at = query * self.pitch + left
                    tile.accumulate(
                        lambda row: factors.load((top + row) * self.width + query),
                        [rows.load(at + vector * lanes, lanes) for vector in range(vectors)],
                    )
                tile.spill(sums, left, self.pitch)
            with kernel.loop(0, (count - top).at_most(height), height) as row:
                key = kernel.index(first + top + row, self.keys)
                for feature in kernel.vectors(features):
                    index = (self.batch, key, self.shared_head, feature)
                    new = sums.load(row * self.pitch + kernel.size(feature), lanes)
                    kernel.store(index, kernel.load(kernel.results[result], index) + new, result)

    def emit(self) -> None:
        kernel, scale = self.kernel, self.anchor.attrs["scale"]
        gradient = self.anchor.args[-3]
        gradient_t = self._block(self.pitch)
        weights = self._block(self.key_block + self.spare_rows)
        self.load_queries()
        self.lay_out(gradient, 1.0, gradient_t)
        queries, gradients = self._copied(self.query, scale), self._copied(gradient, 1.0)
        totals, dots = map(self._for_each_query, self.anchor.args[-2:])
        for first, count in self.key_blocks(kernel.size(0), self.visible()):
            for row, keys, tile in self.scored(first, count):
                tile.spill(weights, row * self.width)
                self.products(self.value, keys, gradient_t).spill(self.scores, row * self.width)
            with kernel.loop(0, count, self.key_block) as key:
                for vector in kernel.side_by_side(self.vectors):
                    at = key * self.width + vector * kernel.lanes
                    weight = self._exp(weights.load(at, kernel.lanes) - totals[vector])
                    weights.store(at, weight)
                    self.scores.store(
                        at, weight * (self.scores.load(at, kernel.lanes) - dots[vector])
                    )
            self.mix(self.key, first, count, [self.zero + 1.0] * self.vectors)
            self._add(_TO_KEYS, self.scores, queries, first, count)
            self._add(_TO_VALUES, weights, gradients, first, count)
        self.write([kernel.literal(scale, self.anchor.dtype)] * self.vectors)


@schedules("attention_gradients", "cpu")
def schedule(kernel: Kernel) -> None:
    (batches, queries, heads, features), root = kernel.root.shape, kernel.root
    _, keys, shared, _ = root.args[1].shape
    vectors = kernel.machine.tile_vectors(queries, kernel.lanes)
    blocks = (heads // shared, ceildiv(queries, vectors * kernel.lanes))
    with kernel.parallel(batches * shared, root.numel * keys) as task:
        batch, head = unflatten(task, (batches, shared))
        with kernel.each(keys) as key:
            for feature in kernel.vectors(features):
                for result in (_TO_KEYS, _TO_VALUES):
                    kernel.store((batch, key, head, feature), kernel.literal(0, root.dtype), result)
        with kernel.each(product(blocks)) as step:
            repeat, block = unflatten(step, blocks)
            _Backward(kernel, vectors, (batch, head * blocks[0] + repeat, block)).emit()
