"""Attention with no matrix unit: a sub-warp of lanes shares the features of a few queries.

    for each key:
      each lane multiplies its features, and shuffles add them up to the score
      mixed = mixed * decay + exp(score - running maximum) * value

With very few queries, as for a new token, a block takes one, and its sub-warps split the keys.
"""

import math

from tvmcast.passes.codegen.builder import elementwise
from tvmcast.passes.codegen.builder.code import Value, Variable
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.codegen.gpu.machine import THREADS
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.transforms.contraction import at_most
from tvmcast.runtime.core.symbolic import Size, ceildiv, estimate

_FEW_QUERIES, _FEATURES_PER_LANE, _HELD_PER_LANE = 4, 8, 32
_SMALLEST_SUBWARP, _LARGEST_SUBWARP = 4, 32


def splits_keys(attention: Node) -> bool:
    return at_most(attention.shape[1], _FEW_QUERIES)


def _is_hidden(kernel: Kernel, anchor: Node, query: Value, key: Value) -> Value:
    is_beyond = key >= kernel.size(anchor.args[1].shape[1])
    return is_beyond | (key > query) if anchor.attrs["causal"] else is_beyond


def masked(
    kernel: Kernel, anchor: Node, score: Value, batch: Size, head: Size, query: Value, key: Value
) -> Value:
    score = score * kernel.literal(anchor.attrs["scale"], anchor.dtype)
    if anchor.args[3:]:
        at = kernel.clamped(key, anchor.args[1].shape[1]), kernel.clamped(query, anchor.shape[1])
        score = kernel.under_masks(anchor, (batch, head, *at), score)
    return _is_hidden(kernel, anchor, query, key).select(-math.inf, score)


def _shrinking(value: Value, largest: Value) -> Value:
    return elementwise.apply("exp", value - largest.equals(-math.inf).select(0.0, largest))


class _Query:
    def __init__(
        self, kernel: Kernel, position: Value, features: list[Value], outputs: int
    ) -> None:
        self.position, self.features, dtype = position, features, features[0].dtype
        self.largest = Variable(kernel.constant(-math.inf, dtype))
        self.total, *self.mixed = (Variable(kernel.constant(0, dtype)) for _ in range(1 + outputs))

    def scale(self, factor: Value) -> None:
        for variable in (self.total, *self.mixed):
            variable.set(variable.get() * factor)

    def take(self, score: Value, values: list[Value]) -> None:
        kernel = score.code
        with kernel.when(score > self.largest.get()):
            self.scale(_shrinking(self.largest.get(), score))
            self.largest.set(score)
        weight = _shrinking(score, self.largest.get())
        self.total.set(self.total.get() + weight)
        for mixed, value in zip(self.mixed, values):
            mixed.set(kernel.fma(weight, value, mixed.get()))


class SubWarps:
    def __init__(self, kernel: Kernel, anchor: Node) -> None:
        self.kernel, self.anchor, self.splits = kernel, anchor, splits_keys(anchor)
        (query, key, _), (batches, queries, heads, features) = anchor.args[:3], anchor.shape
        widest = max(1, *(estimate(x.shape[3]) for x in anchor.args[:3]))
        size = 1 << ((widest - 1) // _FEATURES_PER_LANE).bit_length()
        self.size = min(max(size, _SMALLEST_SUBWARP), _LARGEST_SUBWARP)
        self.count, self.member = THREADS // self.size, kernel.thread & self.size - 1
        self.subwarp = kernel.thread >> self.size.bit_length() - 1
        each = 1 if self.splits else min(4, _HELD_PER_LANE * self.size // widest)
        self.rows = 1 if self.splits else each * self.count
        self.batch, self.head, tile = kernel.block_in((batches, heads, ceildiv(queries, self.rows)))
        self.shared_head, self.top = (
            self.head // (heads // key.shape[2]),
            kernel.size(tile * self.rows),
        )
        first, outputs = (
            self.top if self.splits else self.top + self.subwarp * each,
            -(-estimate(features) // self.size),
        )
        self.queries = [
            _Query(kernel, first + at, self._read(query, first + at, self.head), outputs)
            for at in range(each)
        ]

    def _read(self, x: Node, position: Value, head: Size) -> list[Value]:
        """This lane's features, with zeros beyond the last."""
        kernel, extent, values = self.kernel, estimate(x.shape[3]), []
        place = kernel.clamped(position, x.shape[1])
        for first in range(0, extent, self.size):
            at, is_whole = self.member + first, first + self.size <= extent
            index = kernel.index(at, extent) if is_whole else kernel.clamped(at, extent)
            value = kernel.value(x, (self.batch, place, head, index)).convert(self.anchor.dtype)
            values.append(value if is_whole else (at < extent).select(value, 0))
        return values

    def _step(self, key: Value) -> None:
        kernel, anchor = self.kernel, self.anchor
        keys, values = (self._read(x, key, self.shared_head) for x in anchor.args[1:3])
        for query in self.queries:
            score = kernel.constant(0, anchor.dtype)
            for a, b in zip(query.features, keys):
                score = kernel.fma(a, b, score)
            for bit in range(self.size.bit_length() - 1):
                lane = (kernel.thread & kernel.gpu.wavefront - 1) ^ (1 << bit)
                score = score + kernel.from_lane(score, lane)
            score = masked(kernel, anchor, score, self.batch, self.head, query.position, key)
            with kernel.when(~_is_hidden(kernel, anchor, query.position, key)):
                query.take(score, values)

    def _finish(self, position: Value, feature: Value, mixed: Value, total: Value) -> None:
        kernel, (_, queries, _, features) = self.kernel, self.anchor.shape
        with kernel.when((position < kernel.size(queries)) & (feature < kernel.size(features))):
            index = kernel.index(position, queries), self.head, kernel.index(feature, features)
            value = mixed * kernel.normaliser(self.anchor, total)
            kernel.finish(self.anchor, (self.batch, *index), value)

    def _join_subwarps(self, query: _Query) -> None:
        kernel, dtype, width = self.kernel, self.anchor.dtype, len(query.mixed) * self.size
        largest, totals, mixed = (
            kernel.shared_memory(dtype, n * self.count) for n in (1, 1, width)
        )
        largest.store(self.subwarp, own := query.largest.get())
        kernel.barrier()
        with kernel.loop(0, self.count) as subwarp:
            query.largest.set(query.largest.get().at_least(largest.load(subwarp)))
        query.scale(_shrinking(own, query.largest.get()))
        totals.store(self.subwarp, query.total.get())
        for at, variable in enumerate(query.mixed):
            mixed.store(self.subwarp * width + self.member + at * self.size, variable.get())
        kernel.barrier()
        with kernel.loop(0, (kernel.size(width + THREADS - 1) - kernel.thread) / THREADS) as step:
            feature = step * THREADS + kernel.thread
            value, total = (Variable(kernel.constant(0, dtype)) for _ in range(2))
            with kernel.loop(0, self.count) as subwarp:
                value.set(value.get() + mixed.load(subwarp * width + feature))
                total.set(total.get() + totals.load(subwarp))
            self._finish(query.position, feature, value.get(), total.get())

    def emit(self) -> None:
        kernel, anchor = self.kernel, self.anchor
        visible = kernel.size(anchor.args[1].shape[1])
        visible = visible.at_most(self.top + self.rows) if anchor.attrs["causal"] else visible
        if self.splits:
            with kernel.loop(0, (visible + (self.count - 1)) / self.count) as step:
                self._step(step * self.count + self.subwarp)
            self._join_subwarps(self.queries[0])
            return
        with kernel.loop(0, visible) as key:
            self._step(key)
        for query in self.queries:
            # Through memory, so that the epilogue is written once and not for each feature.
            held = kernel.scratch(anchor.dtype, len(query.mixed))
            for at, variable in enumerate(query.mixed):
                held.store(at, variable.get())
            with kernel.loop(0, len(query.mixed)) as step:
                feature = step * self.size + self.member
                self._finish(query.position, feature, held.load(step), query.total.get())
