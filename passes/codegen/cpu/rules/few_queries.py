"""Attention for a query or two, as in a step of generation, where reading the keys sets the pace.

for batch, heads that share keys, query:  shared by the threads; vectors run along the features
  for block of keys:                  from the first that is not padding; with a running maximum
    for a vector's worth of keys:     their products, summed to one vector of scores
    for head, vector of scores:       they become exp(scores - running maximum)
    for key:                          mixed[head, features] += weight * value
  divide by the running sum, the epilogue, and store

Those heads read and widen each key and value once, and prefetch the next block's.
"""

import math
from collections.abc import Iterator

from tvmcast.passes.codegen.builder import elementwise, vector_math
from tvmcast.passes.codegen.builder.code import Value, Variable
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.machine import CACHE_LINE, even_rows
from tvmcast.passes.codegen.cpu.rules.reduction import across_lanes
from tvmcast.passes.ir.graph import Node
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.symbolic import Size, estimate, product, unflatten

_KEY_BLOCK = 256
_MOST_TOGETHER, _MOST_MIXED_VECTORS, _OPERAND_REGISTERS = 4, 8, 4


def _exp(x: Value) -> Value:
    return vector_math.softmax_weight(x) if x.dtype == "float32" else elementwise.apply("exp", x)


def _sum_of_each(kernel: Kernel, vectors: list[Value]) -> Value:
    """The sum of each vector's lanes, as the lanes of one. Each round folds pairs into one."""
    lanes = len(vectors)
    for gap in (1 << power for power in range(lanes.bit_length() - 1)):
        own = [lane + lanes * bool(lane & gap) for lane in range(lanes)]
        vectors = [
            kernel.shuffle(pair, own) + kernel.shuffle(pair, [at ^ gap for at in own])
            for pair in zip(vectors[::2], vectors[1::2])
        ]
    return vectors[0]


class Query:
    """One query of `together` heads, from the one in `at` on, which have the same keys."""

    def __init__(
        self, kernel: Kernel, anchor: Node, at: tuple[Size, ...], together: int = 1
    ) -> None:
        self.kernel, self.anchor, self.together = kernel, anchor, together
        self.query, self.key, self.value = anchor.args[:3]
        self.batch, self.first_head, self.position = at
        self.shared_head = self.first_head // (anchor.shape[2] // self.key.shape[2])
        self.keys, lanes = self.key.shape[1], kernel.lanes
        # Each has a part for every head.
        self._pitch = max(_KEY_BLOCK, *(len(self._starts(x)) * lanes for x in anchor.args[:3]))
        (
            self.scaled,
            self.products,
            self.scores,
            self.mixed,
            self.largest,
            self.total,
            self.decay,
        ) = (kernel.scratch(anchor.dtype, together * self._pitch) for _ in range(7))
        self._parts = range(0, together * self._pitch, self._pitch)

    def _heads(self) -> Iterator[tuple[Size, Value]]:
        """Loops over each head, and the start of its part of the scratch memory."""
        with self.kernel.rolled(self.together) as member:
            yield self.first_head + member, self.kernel.size(member * self._pitch)

    def _prefetch(self, x: Node, key: Size) -> None:
        for feature in range(0, estimate(x.shape[3]), CACHE_LINE // ITEMSIZE[x.dtype]):
            self.kernel.prefetch(x, (self.batch, key + _KEY_BLOCK, self.shared_head, feature))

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

    def _multiply(self, start: Value) -> None:
        """For a vector's worth of keys, leaves a vector for each whose lanes sum to its score."""
        kernel, lanes, last = self.kernel, self.kernel.lanes, self.kernel.size(self.keys - 1)
        with kernel.rolled(lanes // 2) as pair:
            places = [kernel.size(2 * pair + at) for at in (0, 1)]
            # The last vector repeats the last key, and its extra scores are dropped.
            keys = [kernel.index((start + at).at_most(last), self.keys) for at in places]
            totals = {(own, at): self._filled(0) for own in self._parts for at in (0, 1)}
            for feature in self._starts(self.key):
                rows = [self._row(self.key, key, self.shared_head, feature) for key in keys]
                for (own, at), total in totals.items():
                    factor = self.scaled.load(own + feature, lanes)
                    totals[own, at] = kernel.fma(rows[at], factor, total)
            for (own, at), total in totals.items():
                self.products.store(places[at] * lanes + own, total)
            for key in keys:
                self._prefetch(self.key, key)

    def score(self, first: Value, vectors: Value) -> None:
        kernel, lanes, last = self.kernel, self.kernel.lanes, self.kernel.size(self.keys - 1)
        visible = kernel.size(self.position) if self.anchor.attrs["causal"] else last
        with kernel.loop(0, vectors, _KEY_BLOCK // lanes) as group:
            self._multiply(start := first + group * lanes)
            is_seen = kernel.ramp(start, lanes) <= visible.at_most(last)
            for head, own in self._heads():
                products = [self.products.load(own + at * lanes, lanes) for at in range(lanes)]
                scores = _sum_of_each(kernel, products)
                with kernel.vector_at(start, self.keys) as keys:
                    index = (self.batch, head, keys, self.position)
                    scores = kernel.under_masks(self.anchor, index, scores)
                self.scores.store(own + group * lanes, is_seen.select(scores, -math.inf))

    def exponentiate(self, own: Value, vectors: Value) -> None:
        kernel, lanes = self.kernel, self.kernel.lanes
        found = Variable(before := self.largest.load(own, lanes))
        with kernel.loop(0, vectors, _KEY_BLOCK // lanes) as group:
            found.set(found.get().at_least(self.scores.load(own + group * lanes, lanes)))
        largest = across_lanes("maximum", found.get()).spread(lanes)
        shift = largest.equals(-math.inf).select(0.0, largest)
        decay = _exp(before - shift)
        total = Variable(kernel.rounded(self.total.load(own, lanes) * decay))
        with kernel.loop(0, vectors, _KEY_BLOCK // lanes) as group:
            weights = _exp(self.scores.load(own + group * lanes, lanes) - shift)
            self.scores.store(own + group * lanes, weights)
            total.set(total.get() + kernel.rounded(weights))
        for memory, value in (
            (self.largest, largest),
            (self.total, total.get()),
            (self.decay, decay),
        ):
            memory.store(own, value)

    def mix(self, first: Value, count: Value) -> None:
        kernel, lanes, starts = self.kernel, self.kernel.lanes, self._starts(self.value)
        most = (kernel.machine.registers - _OPERAND_REGISTERS) // self.together
        span = even_rows(len(starts), min(most, _MOST_MIXED_VECTORS))
        for part in (starts[at : at + span] for at in range(0, len(starts), span)):
            sums = {(own, at): Variable(self._filled(0)) for at in part for own in self._parts}
            with kernel.loop(0, count, _KEY_BLOCK) as step:
                key = kernel.index(first + step, self.keys)
                if part[0] == 0:
                    self._prefetch(self.value, key)
                weights = {own: self.scores.load(step + own) for own in self._parts}
                for at in part:
                    row = self._row(self.value, key, self.shared_head, at)
                    for own, weight in weights.items():
                        sums[own, at].set(kernel.fma(weight, row, sums[own, at].get()))
            for (own, at), total in sums.items():
                before, decay = self.mixed.load(own + at, lanes), self.decay.load(own, lanes)
                self.mixed.store(own + at, kernel.fma(before, decay, total.get()))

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
                        mask, (self.batch, self.first_head, at, self.position), "float32"
                    )
                is_seen = ~found.equals(-math.inf)
                is_hidden = ~(is_seen.spread(lanes).any() if step > 1 else is_seen)
                count.set(start + is_hidden.convert("int64") * step)
                running.store(0, (is_hidden & (count.get() < last)).convert("uint8"))
        return count.get()

    def emit(self) -> None:
        kernel, lanes, anchor = self.kernel, self.kernel.lanes, self.anchor
        scale = kernel.literal(anchor.attrs["scale"], anchor.dtype)
        for head, own in self._heads():
            for at in self._starts(self.query):
                self.scaled.store(own + at, self._row(self.query, self.position, head, at) * scale)
            for at in self._starts(self.value):
                self.mixed.store(own + at, self._filled(0))
            self.largest.store(own, self._filled(-math.inf))
            self.total.store(own, self._filled(0))
        keys, padding = kernel.size(self.keys), self._padding()
        with kernel.loop(0, (keys - padding + (_KEY_BLOCK - 1)) / _KEY_BLOCK) as block:
            first = padding + block * _KEY_BLOCK
            count = (keys - first).at_most(_KEY_BLOCK)
            self.score(first, vectors := (count + (lanes - 1)) / lanes)
            for _, own in self._heads():
                self.exponentiate(own, vectors)
            self.mix(first, count)
        for head, own in self._heads():
            inverse = kernel.normaliser(anchor, across_lanes("add", self.total.load(own, lanes)))
            for feature in kernel.vectors(anchor.shape[3]):
                mixed = self.mixed.load(own + kernel.size(feature), lanes) * inverse
                kernel.finish(anchor, (self.batch, self.position, head, feature), mixed)


def _heads_together(anchor: Node, cores: int) -> int:
    """The most that leave each core a task. It changes no bit of the result."""
    heads, shared = anchor.shape[2], anchor.args[1].shape[2]
    has_own_padding = anchor.attrs.get("over_state") and any(
        x.shape[1] != 1 for x in anchor.args[3:]
    )
    if has_own_padding or not (isinstance(heads, int) and isinstance(shared, int)):
        return 1
    sizes = range(min(heads // cores, _MOST_TOGETHER), 0, -1)
    return next((size for size in sizes if heads // shared % size == 0), 1)


def schedule(kernel: Kernel, anchor: Node) -> None:
    batches, queries, heads, features = anchor.shape
    together = _heads_together(anchor, kernel.machine.cores)
    tasks = (batches, heads // together, queries)
    work = product(tasks) * together * anchor.args[1].shape[1] * features * 2 // kernel.lanes
    with kernel.parallel(product(tasks), work) as task:
        batch, group, query = unflatten(task, tasks)
        Query(kernel, anchor, (batch, group * together, query), together).emit()
