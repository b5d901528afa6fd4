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
from tvmcast.passes.codegen.gpu.attention_block import LINES, AttentionBlock
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.table import schedules
from tvmcast.passes.transforms.attention import dtype_for_matrix_unit


class _Forward(AttentionBlock):
    def __init__(self, kernel: Kernel, anchor: Node) -> None:
        query, key, value = anchor.args[:3]
        super().__init__(kernel, anchor.shape, [key])
        self.anchor, shared_head = anchor, self.head // (query.shape[2] // key.shape[2])
        self.keys, self.values = (
            self.tiles(key, shared_head, True),
            self.tiles(value, shared_head, False),
        )
        self.queries = self.held(query)
        self.largest, self.total = (
            {row: Variable(kernel.constant(start, "float32")) for row, _ in self.wave.unit.sums}
            for start in (-math.inf, 0)
        )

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
        for down, _, square, at in self.wave.cells(self.sums):
            if down == row:
                square.store(at, square.load(at) * factor)

    def _step(self, first: Value) -> None:
        self.land(self.keys)
        self.fetch(self.values, first)
        scores = self.scores(self.queries, self.keys)
        self.land(self.values)
        self._exponentiate(scores, first)
        self.fetch(self.keys, first + LINES)
        self.add_weighted(scores, self.values)

    def _store_total(self, down: int, total: Value) -> None:
        """For the backward pass, the logarithm of a softmax's divisor."""
        kernel, query, queries = self.kernel, self.first_row + down, self.anchor.shape[1]
        with kernel.when(self.wave.column.equals(0) & (query < kernel.size(queries))):
            largest = self.largest[down].get()
            value = largest.equals(-math.inf).select(0.0, largest + elementwise.apply("log", total))
            kernel.store((self.batch, self.head, kernel.index(query, queries)), value, result=1)

    def emit(self) -> None:
        kernel, anchor = self.kernel, self.anchor
        visible = kernel.size(anchor.args[1].shape[1])
        visible = visible.at_most(self.top + self.rows) if anchor.attrs["causal"] else visible
        with kernel.when(visible > 0):
            self.fetch(self.keys, kernel.size(0))
        with kernel.loop(0, (visible + (LINES - 1)) / LINES) as step:
            self._step(step * LINES)
        kernel.commit_copies()
        kernel.wait_for_copies()
        for down, variable in self.total.items():
            total = self.wave.along_row("add", variable.get())
            self._scale(down, kernel.normaliser(anchor, total))
            if anchor.further:
                self._store_total(down, total)
        for index, value in self.results():
            kernel.finish(anchor, index, value)


@schedules("attention attention_with_totals", "gpu")
def schedule(kernel: Kernel) -> None:
    anchor = kernel.find("attention") or kernel.root
    has_unit = kernel.gpu.matrix_unit and dtype_for_matrix_unit(anchor)
    if has_unit and (anchor.further or not subwarp_attention.splits_keys(anchor)):
        _Forward(kernel, anchor).emit()
    else:
        subwarp_attention.SubWarps(kernel, anchor).emit()


@schedules("attention_parts", "gpu")
def in_parts(kernel: Kernel) -> None:
    subwarp_attention.SubWarps(kernel, kernel.root).emit()


@schedules("join_parts", "gpu")
def join_parts(kernel: Kernel) -> None:
    anchor = kernel.find("join_parts")
    assert anchor is not None
    (parts,), features = anchor.args, anchor.shape[-1]
    with kernel.thread_in(anchor.shape) as (*line, feature):
        largest, mixed, total = (
            Variable(kernel.constant(start, anchor.dtype)) for start in (-math.inf, 0, 0)
        )
        with kernel.each(parts.shape[0]) as part:
            largest.set(largest.get().at_least(kernel.value(parts, (part, *line, features))))
        with kernel.each(parts.shape[0]) as part:
            own = kernel.value(parts, (part, *line, features))
            share = subwarp_attention.shrinking(own, largest.get())
            for variable, at in ((mixed, feature), (total, features + 1)):
                variable.set(
                    kernel.fma(share, kernel.value(parts, (part, *line, at)), variable.get())
                )
        kernel.finish(
            anchor, (*line, feature), mixed.get() * kernel.normaliser(anchor, total.get())
        )
