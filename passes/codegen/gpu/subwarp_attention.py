"""Attention with no matrix unit: a sub-warp of lanes shares the features of a few queries.

    for each key:
      each lane multiplies its features, and shuffles add them up to the score
      mixed = mixed * decay + exp(score - running maximum) * value

With very few queries, as for a new token, a block takes one, in the heads that share their keys, so
that those are read once. Its sub-warps split the keys, or the block's part of them.
"""

import math

from tvmcast.passes.codegen.builder import elementwise
from tvmcast.passes.codegen.builder.code import Value, Variable
from tvmcast.passes.codegen.builder.loops import divides
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.codegen.gpu.machine import THREADS
from tvmcast.passes.codegen.gpu.rows import shares
from tvmcast.passes.codegen.gpu.staging import VECTOR, address_of, lies_in_vectors
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.transforms.contraction import at_most
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.symbolic import Size, ceildiv, estimate

_FEW_QUERIES, _FEATURES_PER_LANE, _HELD_PER_LANE = 4, 8, 32
_SMALLEST_SUBWARP, _LARGEST_SUBWARP, _MOST_HEADS = 4, 32, 8


def splits_keys(attention: Node) -> bool:
    return at_most(attention.args[0].shape[1], _FEW_QUERIES)


def _is_hidden(kernel: Kernel, anchor: Node, query: Value, key: Value) -> Value:
    is_beyond = key >= kernel.size(anchor.args[1].shape[1])
    return is_beyond | (key > query) if anchor.attrs["causal"] else is_beyond


def masked(
    kernel: Kernel, anchor: Node, score: Value, batch: Size, head: Size, query: Value, key: Value
) -> Value:
    score = score * kernel.literal(anchor.attrs["scale"], anchor.dtype)
    if anchor.attrs["replaces"]:
        queries, keys = (x.shape[1] for x in anchor.args[:2])
        at = kernel.clamped(key, keys), kernel.clamped(query, queries)
        score = kernel.under_masks(anchor, (batch, head, *at), score)
    return _is_hidden(kernel, anchor, query, key).select(-math.inf, score)


def shrinking(value: Value, largest: Value) -> Value:
    return elementwise.apply("exp", value - largest.equals(-math.inf).select(0.0, largest))


class _Query:
    def __init__(
        self, kernel: Kernel, position: Value, head: Size, features: list[Value], outputs: int
    ) -> None:
        self.position, self.head, self.features, dtype = position, head, features, features[0].dtype
        self.largest = Variable(kernel.constant(-math.inf, dtype))
        self.total, *self.mixed = (Variable(kernel.constant(0, dtype)) for _ in range(1 + outputs))

    def scale(self, factor: Value) -> None:
        for variable in (self.total, *self.mixed):
            variable.set(variable.get() * factor)

    def take(self, score: Value, values: list[Value]) -> None:
        kernel = score.code
        with kernel.when(score > self.largest.get()):
            self.scale(shrinking(self.largest.get(), score))
            self.largest.set(score)
        weight = shrinking(score, self.largest.get())
        self.total.set(self.total.get() + weight)
        for mixed, value in zip(self.mixed, values):
            mixed.set(kernel.fma(weight, value, mixed.get()))


class SubWarps:
    def __init__(self, kernel: Kernel, anchor: Node) -> None:
        self.kernel, self.anchor, self.splits = kernel, anchor, splits_keys(anchor)
        (query, key, value), self.in_parts = anchor.args[:3], anchor.op == "attention_parts"
        (batches, queries, heads, _), self.features = query.shape, value.shape[3]
        widest, group = max(1, *(estimate(x.shape[3]) for x in (key, value))), heads // key.shape[2]
        size = 1 << ((widest - 1) // _FEATURES_PER_LANE).bit_length()
        self.size = min(max(size, _SMALLEST_SUBWARP), _LARGEST_SUBWARP)
        self.count, self.member = THREADS // self.size, kernel.thread & self.size - 1
        self.subwarp = kernel.thread >> self.size.bit_length() - 1
        self.run = self._run(key, value) if self.splits else 1
        """How many neighbouring features a lane has. More than one come in one load."""
        held = _HELD_PER_LANE * self.size // widest
        each = 1 if self.splits else min(4, held)
        most = min(2 * held, _MOST_HEADS) if self.splits else 1
        abreast = max(n for n in range(1, most + 1) if divides(n, group))
        self.rows = 1 if self.splits else each * self.count
        self.parts = estimate(anchor.shape[0]) if self.in_parts else 1
        self.batch, bundle, tile, self.part = kernel.block_in(
            (batches, heads // abreast, ceildiv(queries, self.rows), self.parts)
        )
        self.shared_head, self.top = bundle // (group // abreast), kernel.size(tile * self.rows)
        first = self.top if self.splits else self.top + self.subwarp * each
        outputs = len(self._starts(value)) * self.run
        self.queries = [
            _Query(kernel, first + at, head, self._read(query, first + at, head), outputs)
            for head in (bundle * abreast + at for at in range(abreast))
            for at in range(each)
        ]

    def _run(self, key: Node, value: Node) -> int:
        run = VECTOR // ITEMSIZE[key.dtype]
        is_direct = key.dtype == value.dtype and all(
            lies_in_vectors(x, 3, run) for x in (key, value)
        )
        return run if is_direct else 1

    def _starts(self, x: Node) -> range:
        """Where the first lane's runs start."""
        return range(0, estimate(x.shape[3]), self.size * self.run)

    def _read(self, x: Node, position: Value, head: Size, is_cache: bool = False) -> list[Value]:
        """This lane's features, with zeros beyond the last."""
        kernel, runs, values = self.kernel, estimate(x.shape[3]) // self.run, list[Value]()
        place = self.batch, kernel.clamped(position, x.shape[1]), head
        for first in (start // self.run for start in self._starts(x)):
            at, is_whole = self.member + first, first + self.size <= runs
            start = (kernel.index(at, runs) if is_whole else kernel.clamped(at, runs)) * self.run
            if is_cache and self.run > 1:
                raw = kernel.fetched(address_of(kernel, x, (*place, start)), x.dtype)
                own = [elementwise.from_storage(each, x.dtype) for each in raw]
            else:
                own = [kernel.value(x, (*place, start + k)) for k in range(self.run)]
            own = [value.convert(self.anchor.dtype) for value in own]
            values += own if is_whole else [(at < runs).select(value, 0) for value in own]
        return values

    def _step(self, key: Value) -> None:
        kernel, anchor = self.kernel, self.anchor
        keys, values = (self._read(x, key, self.shared_head, True) for x in anchor.args[1:3])
        for query in self.queries:
            score = kernel.constant(0, anchor.dtype)
            for a, b in zip(query.features, keys):
                score = kernel.fma(a, b, score)
            for bit in range(self.size.bit_length() - 1):
                lane = (kernel.thread & kernel.gpu.wavefront - 1) ^ (1 << bit)
                score = score + kernel.from_lane(score, lane)
            score = masked(kernel, anchor, score, self.batch, query.head, query.position, key)
            with kernel.when(~_is_hidden(kernel, anchor, query.position, key)):
                query.take(score, values)

    def _finish(self, query: _Query, feature: Value, mixed: Value, total: Value) -> None:
        kernel, queries, features = self.kernel, self.anchor.args[0].shape[1], self.features
        with kernel.when(
            (query.position < kernel.size(queries)) & (feature < kernel.size(features))
        ):
            line = self.batch, kernel.index(query.position, queries), query.head
            index = (*line, kernel.index(feature, features))
            if not self.in_parts:
                kernel.finish(self.anchor, index, mixed * kernel.normaliser(self.anchor, total))
                return
            kernel.store((self.part, *index), mixed)
            with kernel.when(feature.equals(0)):
                kernel.store((self.part, *line, features), query.largest.get())
                kernel.store((self.part, *line, features + 1), total)

    def _join_subwarps(self) -> None:
        kernel, dtype = self.kernel, self.anchor.dtype
        width = len(self.queries[0].mixed) * self.size
        largest, totals, mixed = (
            kernel.shared_memory(dtype, n * self.count) for n in (1, 1, width)
        )
        for query in self.queries:
            largest.store(self.subwarp, own := query.largest.get())
            kernel.barrier()
            with kernel.loop(0, self.count) as subwarp:
                query.largest.set(query.largest.get().at_least(largest.load(subwarp)))
            query.scale(shrinking(own, query.largest.get()))
            totals.store(self.subwarp, query.total.get())
            for at, variable in enumerate(query.mixed):
                start = (self.member + at // self.run * self.size) * self.run
                mixed.store(self.subwarp * width + start + at % self.run, variable.get())
            kernel.barrier()
            for feature in map(kernel.size, shares(kernel, width)):
                value, total = (Variable(kernel.constant(0, dtype)) for _ in range(2))
                with kernel.loop(0, self.count) as subwarp:
                    value.set(value.get() + mixed.load(subwarp * width + feature))
                    total.set(total.get() + totals.load(subwarp))
                self._finish(query, feature, value.get(), total.get())

    def emit(self) -> None:
        kernel, anchor = self.kernel, self.anchor
        visible = kernel.size(anchor.args[1].shape[1])
        visible = visible.at_most(self.top + self.rows) if anchor.attrs["causal"] else visible
        if self.splits:
            # The parts take turns, so that each key has the same one however many follow it.
            part, steps = kernel.size(self.part), (visible + (self.count - 1)) / self.count
            with kernel.loop(0, (steps + (self.parts - 1) - part) / self.parts) as step:
                self._step((step * self.parts + part) * self.count + self.subwarp)
            self._join_subwarps()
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
                self._finish(query, feature, held.load(step), query.total.get())
