"""Attention for a query or two, as in a step of generation, where reading the keys sets the pace.

for batch, head, query:               shared by the threads; vectors run along the features
  for block of keys:                  from the first that is not padding; with a running maximum
    for a vector's worth of keys:     one product each, transposed and summed to a vector of scores
    for vector of scores:             they become exp(scores - running maximum)
    for key:                          mixed[features] += weight * value
  divide by the running sum, the epilogue, and store
"""

import functools
import math

from tvmcast.passes.codegen.builder import elementwise, vector_math
from tvmcast.passes.codegen.builder.code import Value, Variable
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.rules.reduction import across_lanes
from tvmcast.passes.ir.graph import Node
from tvmcast.runtime.core.symbolic import Size, estimate, product, unflatten

_KEY_BLOCK = 256
# The sums that stay in registers while the values stream past.
_MIXED_VECTORS = 8


def _exp(x: Value) -> Value:
    return vector_math.softmax_weight(x) if x.dtype == "float32" else elementwise.apply("exp", x)


class Query:
    """One query of one head."""

    def __init__(self, kernel: Kernel, anchor: Node, at: tuple[Size, ...]) -> None:
        self.kernel, self.anchor = kernel, anchor
        self.query, self.key, self.value = anchor.args[:3]
        self.batch, self.head, self.position = at
        self.shared_head = self.head // (anchor.shape[2] // self.key.shape[2])
        self.keys, lanes = self.key.shape[1], kernel.lanes
        self.scaled, self.scores, self.mixed = (
            kernel.scratch(anchor.dtype, estimate(count) + lanes)
            for count in (self.query.shape[3], _KEY_BLOCK, anchor.shape[3])
        )

    def _filled(self, value: float) -> Value:
        return self.kernel.constant(value, self.anchor.dtype).spread(self.kernel.lanes)

    def _row(self, x: Node, position: Size, head: Size, start: int) -> Value:
        """A vector of features, with zeros past the last."""
        kernel = self.kernel
        is_whole = start + kernel.lanes <= estimate(x.shape[3])
        with kernel.vector_at(kernel.size(start), x.shape[3], whole=is_whole) as feature:
            row = kernel.value(x, (self.batch, position, head, feature)).spread(kernel.lanes)
            return (
                row
                if is_whole
                else (kernel.ramp(kernel.size(start), kernel.lanes) < estimate(x.shape[3])).select(
                    row, 0.0
                )
            )

    def _starts(self, x: Node) -> range:
        return range(0, estimate(x.shape[3]), self.kernel.lanes)

    def score(self, first: Value, vectors: Value, largest: Variable) -> None:
        kernel, lanes, last = self.kernel, self.kernel.lanes, self.kernel.size(self.keys - 1)
        with kernel.loop(0, vectors, _KEY_BLOCK // lanes) as group:
            start, products = first + group * lanes, []
            for lane in range(lanes):
                # The last vector repeats the last key, and its extra scores are dropped.
                key, total = kernel.index((start + lane).at_most(last), self.keys), self._filled(0)
                for at in self._starts(self.key):
                    row = self._row(self.key, key, self.shared_head, at)
                    total = kernel.fma(row, self.scaled.load(at, lanes), total)
                products.append(total)
            scores = functools.reduce(Value.__add__, kernel.transpose(products))
            with kernel.vector_at(start, self.keys) as keys:
                index = (self.batch, self.head, keys, self.position)
                scores = kernel.under_masks(self.anchor, index, scores)
            visible = kernel.size(self.position) if self.anchor.attrs["causal"] else last
            is_seen = kernel.ramp(start, lanes) <= visible.at_most(last)
            scores = is_seen.select(scores, -math.inf)
            self.scores.store(group * lanes, scores)
            largest.set(largest.get().at_least(scores))

    def mix(self, first: Value, count: Value, decay: Value) -> None:
        kernel, lanes, starts = self.kernel, self.kernel.lanes, self._starts(self.value)
        for part in range(0, len(starts), _MIXED_VECTORS):
            sums = {at: Variable(self._filled(0)) for at in starts[part : part + _MIXED_VECTORS]}
            with kernel.loop(0, count, _KEY_BLOCK) as step:
                key, weight = kernel.index(first + step, self.keys), self.scores.load(step)
                for at, total in sums.items():
                    row = self._row(self.value, key, self.shared_head, at)
                    total.set(kernel.fma(weight, row, total.get()))
            for at, total in sums.items():
                self.mixed.store(at, kernel.fma(self.mixed.load(at, lanes), decay, total.get()))

    def _padding(self) -> Value:
        """How many keys are hidden at the start. Leaving them out, a row is as it is alone."""
        kernel, attrs, lanes = self.kernel, self.anchor.attrs, self.kernel.lanes
        if not attrs.get("over_state") or attrs["replaces"] != (False,):
            return kernel.size(0)
        mask, count, running = (
            self.anchor.args[3],
            Variable(kernel.size(0)),
            kernel.scratch("uint8", 1),
        )
        for step in (lanes, 1):
            last = kernel.size(self.keys) - step
            running.store(0, (count.get() < last).convert("uint8"))
            with kernel.while_set(running):
                start = count.get()
                with kernel.vector_at(start, self.keys, whole=True) as keys:
                    at = keys if step > 1 else kernel.index(start, self.keys)
                    found = kernel.mask_value(
                        mask, (self.batch, self.head, at, self.position), "float32"
                    )
                is_seen = ~found.equals(-math.inf)
                is_hidden = ~(is_seen.spread(lanes).any() if step > 1 else is_seen)
                count.set(start + is_hidden.convert("int64") * step)
                running.store(0, (is_hidden & (count.get() < last)).convert("uint8"))
        return count.get()

    def emit(self) -> None:
        kernel, lanes, anchor = self.kernel, self.kernel.lanes, self.anchor
        scale = kernel.literal(anchor.attrs["scale"], anchor.dtype)
        for at in self._starts(self.query):
            self.scaled.store(at, self._row(self.query, self.position, self.head, at) * scale)
        for at in self._starts(self.value):
            self.mixed.store(at, self._filled(0))
        largest, total = Variable(self._filled(-math.inf)), Variable(self._filled(0))
        keys, padding = kernel.size(self.keys), self._padding()
        with kernel.loop(0, (keys - padding + (_KEY_BLOCK - 1)) / _KEY_BLOCK) as block:
            first, before = padding + block * _KEY_BLOCK, largest.get()
            count = (keys - first).at_most(_KEY_BLOCK)
            vectors = (count + (lanes - 1)) / lanes
            self.score(first, vectors, largest)
            largest.set(across_lanes("maximum", largest.get()))
            shift = largest.get().equals(-math.inf).select(0.0, largest.get())
            decay = _exp(before - shift)
            total.set(total.get() * decay)
            with kernel.loop(0, vectors, _KEY_BLOCK // lanes) as group:
                weights = _exp(self.scores.load(group * lanes, lanes) - shift)
                self.scores.store(group * lanes, weights)
                total.set(total.get() + weights)
            self.mix(first, count, decay)
        inverse = kernel.normaliser(anchor, across_lanes("add", total.get()))
        for feature in kernel.vectors(anchor.shape[3]):
            mixed = self.mixed.load(kernel.size(feature), lanes) * inverse
            kernel.finish(anchor, (self.batch, self.position, self.head, feature), mixed)


def schedule(kernel: Kernel, anchor: Node) -> None:
    batches, queries, heads, features = anchor.shape
    tasks = (batches, heads, queries)
    work = product(tasks) * anchor.args[1].shape[1] * features * 2 // kernel.lanes
    with kernel.parallel(product(tasks), work) as task:
        Query(kernel, anchor, unflatten(task, tasks)).emit()
