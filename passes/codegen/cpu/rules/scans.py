"""Linear recurrences: each task takes some columns of one head's state through all steps.

Where a head has one decay for each step, a few steps go at once, as products in register tiles:

    for each chunk of steps:
        scores[i, j] = query[i] . key[j], times the decay from j to i, for j <= i
        for each strip of columns:
            updates = gain * values            the delta rule first takes off what the keys find
            outputs = queries @ state + scores @ updates
            state = state * decay + keys.T @ updates

That takes two multiply-adds for each element and step, and stores the state once for each chunk.
"""

import itertools
from contextlib import AbstractContextManager

from tvmcast.passes.codegen.builder.code import Buffer, Value, Variable
from tvmcast.passes.codegen.builder.loops import divides
from tvmcast.passes.codegen.builder.scans import Steps
from tvmcast.passes.codegen.cpu.kernel import CHAINS, Kernel
from tvmcast.passes.codegen.cpu.rules.reduction import across_lanes
from tvmcast.passes.codegen.cpu.tile import Tile
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.scans import Operands
from tvmcast.passes.ir.table import schedules
from tvmcast.runtime.core.symbolic import Size, ceildiv, estimate, product, unflatten

_STRIP = 2
"""The vectors across a tile."""
_TABLE = 16
"""The width of the table of decays, which is more than any chunk's length."""
_MOST_KEYS, _MOST_HELD = 512, 1 << 14
"""How much of the state a task keeps on its stack."""
_NEGLIGIBLE = 2.0**-80
"""A smaller decay counts as 0. Its products would be subnormal, which some CPUs take slowly."""


class _Chunks:
    """Writes the loops above. The steps that fill out the last chunk change nothing."""

    def __init__(self, kernel: Kernel, keys: int, strips: int) -> None:
        self.kernel, self.given, self.keys = kernel, Operands(*kernel.root.args), keys
        self.strips, self.length = strips, kernel.machine.tile_rows(_STRIP)
        self.pitch = -(-keys // kernel.lanes) * kernel.lanes

    def _place(self, strip: Value, at: Size, vector: Value | int) -> Value:
        row = strip * self.pitch + self.kernel.size(at)
        return (row * _STRIP + vector) * self.kernel.lanes

    def _copied(self, x: Node) -> Buffer:
        """The chunk's queries or keys, side by side, with zeros after the last of each."""
        kernel, group = self.kernel, self.head // (self.given.value.shape[2] // x.shape[2])
        rows = kernel.scratch("float32", self.length * self.pitch)
        with kernel.loop(0, self.length) as number:
            step = self._step(number)
            for at in kernel.vectors(self.keys):
                vector = kernel.value(x, (self.row, step, group, at))
                is_real = number < self.count
                is_real = is_real & kernel.mask if kernel.mask else is_real
                vector = is_real.select(vector.spread(kernel.lanes), 0.0)
                rows.store(number * self.pitch + kernel.size(at), vector)
        return rows

    def _step(self, number: Value | int) -> Size:
        """The chunk's step, or the last of all if it lies beyond that."""
        step = self.first + (self.count - 1).at_most(number)
        return self.kernel.index(step, self.given.value.shape[1])

    def _decays(self) -> Buffer:
        """At [i, j], the decay from before step j to after step i."""
        kernel, table = self.kernel, self.kernel.scratch("float32", self.length * _TABLE)
        row = kernel.constant(1, "float32").spread(_TABLE)
        columns = kernel.ramp(kernel.constant(0, "int32"), _TABLE)
        for i, step in enumerate(self.steps):
            decay = kernel.value(self.given.decay, (self.row, step, self.head, 0, 0))
            row = ((columns <= i) & (self.count > i)).select(row * decay, row)
            table.store(i * _TABLE, (row < _NEGLIGIBLE).select(0.0, row))
        return table

    def _decay(self, i: int, j: int) -> Value:
        """From after step j to after step i."""
        return self.decays.load(i * _TABLE + j + 1)

    def _scores(self, rows: Buffer, diagonal: bool) -> Buffer:
        """At [i, j], row i's product with an earlier key j, times the decay between them."""
        kernel, lanes = self.kernel, self.kernel.lanes
        scores = kernel.scratch("float32", self.length * self.length)
        for i in range(not diagonal, self.length):
            zero = kernel.constant(0, "float32").spread(lanes)
            totals = [Variable(zero) for _ in range(i + diagonal)]
            with kernel.rolled(self.pitch // lanes) as vector:
                at = kernel.size(vector * lanes)
                own = rows.load(at + i * self.pitch, lanes)
                for j, total in enumerate(totals):
                    key = self.key_rows.load(at + j * self.pitch, lanes)
                    total.set(kernel.fma(own, key, total.live))
            for j, total in enumerate(totals):
                score = across_lanes("add", total.get()) * self._decay(i, j)
                scores.store(i * self.length + j, score)
        return scores

    def _read(self, rows: Buffer, strip: Value) -> Tile:
        """The rows' products with the state from before the chunk."""
        kernel, tile = self.kernel, Tile(self.kernel, self.length, _STRIP)
        with kernel.rolled(self.keys) as at:
            state = [
                self.state.load(self._place(strip, at, v), kernel.lanes) for v in range(_STRIP)
            ]
            tile.accumulate(lambda i: rows.load(kernel.size(at) + i * self.pitch), state)
        return tile

    def _current(self, tile: Tile, scores: Buffer, i: int, vector: int, terms: int) -> Value:
        """Brings row i of what `_read` gave up to date with the chunk's first updates."""
        total = tile.cells[i][vector].get() * self._decay(i, -1)
        for j in range(terms):
            total = self.kernel.fma(
                scores.load(i * self.length + j), self._update(j, vector), total
            )
        return total

    def _update(self, i: int, vector: int) -> Value:
        return self.updates.load((i * _STRIP + vector) * self.kernel.lanes, self.kernel.lanes)

    def _column(self, strip: Value, vector: int) -> AbstractContextManager[Size]:
        kernel, values = self.kernel, self.given.value.shape[3]
        start = self.start + (strip * _STRIP + vector) * kernel.lanes
        return kernel.vector_at(start, values, self.is_whole, may_be_outside=True)

    def _strip(self, strip: Value, scores: Buffer, key_scores: Buffer | None) -> None:
        """Takes a strip of the state through the chunk. Only the delta rule has `key_scores`."""
        kernel, given, lanes = self.kernel, self.given, self.kernel.lanes
        self.updates = kernel.scratch("float32", self.length * _STRIP * lanes)
        tile = key_scores and self._read(self.key_rows, strip)
        for vector in range(_STRIP):
            with self._column(strip, vector) as column:
                for i, step in enumerate(self.steps):
                    value = kernel.value(given.value, place := (self.row, step, self.head, column))
                    if tile and key_scores:
                        value = value - self._current(tile, key_scores, i, vector, i)
                    update = (self.count > i).select(value * kernel.value(given.gain, place), 0.0)
                    self.updates.store((i * _STRIP + vector) * lanes, update.spread(lanes))
        tile = self._read(self.query_rows, strip)
        for vector in range(_STRIP):
            with self._column(strip, vector) as column:
                # Backwards, so that the last real step writes over those that repeat it.
                for i, step in reversed(list(enumerate(self.steps))):
                    output = self._current(tile, scores, i, vector, i + 1)
                    kernel.store((self.row, step, self.head, column), output, result=1)
        last, cells = self.length - 1, itertools.product(range(self.length), range(_STRIP))
        updates = {(j, v): self._update(j, v) * self._decay(last, j) for j, v in cells}
        decay = self._decay(last, -1)
        with kernel.rolled(self.keys) as at:
            places = [self._place(strip, at, vector) for vector in range(_STRIP)]
            totals = [self.state.load(place, lanes) * decay for place in places]
            for j in range(self.length):
                key = self.key_rows.load(kernel.size(at) + j * self.pitch)
                totals = [kernel.fma(key, updates[j, v], x) for v, x in enumerate(totals)]
            for position, total in zip(places, totals):
                self.state.store(position, total)

    def _move_state(self, inwards: bool) -> None:
        """Reads or writes the state in squares, which are transposed if it has its keys last."""
        kernel, lanes = self.kernel, self.kernel.lanes
        (*_, height, width), keys_last = kernel.root.shape, kernel.root.attrs["keys_last"]
        turned = kernel.transpose if keys_last else list
        with (
            kernel.rolled(self.strips * _STRIP) as vector,
            kernel.rolled(self.pitch // lanes) as block,
        ):
            strip, offset = kernel.size(vector // _STRIP), kernel.size(vector % _STRIP)
            places = [self._place(strip, block * lanes + at, offset) for at in range(lanes)]
            corner = kernel.size(block * lanes), self.start + kernel.size(vector * lanes)
            top, left = corner[::-1] if keys_last else corner
            last = kernel.size(height - 1)
            rows = [kernel.index((top + n).at_most(last), height) for n in range(lanes)]
            is_whole = self.is_whole and not keys_last
            with kernel.vector_at(left, width, is_whole, may_be_outside=not keys_last) as column:
                indices = [(self.row, self.head, row, column) for row in rows]
                if inwards:
                    square = [kernel.value(self.given.state, at).spread(lanes) for at in indices]
                    for place, values in zip(places, turned(square)):
                        self.state.store(place, values)
                    return
                square = turned([self.state.load(place, lanes) for place in places])
                for n, (index, values) in enumerate(zip(indices, square)):
                    with kernel.when(top + n < kernel.size(height)):
                        kernel.store(index, values)

    def emit(self) -> None:
        kernel, given = self.kernel, self.given
        (batch, steps, heads, values), span = given.value.shape, self.strips * _STRIP * kernel.lanes
        tasks, self.is_whole = (batch, heads, ceildiv(values, span)), divides(span, values)
        with kernel.parallel(product(tasks), kernel.root.numel * steps // 4) as task:
            self.row, self.head, part = unflatten(task, tasks)
            self.start = kernel.size(part * span)
            self.state = kernel.scratch("float32", self.pitch * span)
            self._move_state(inwards=True)
            with kernel.each(ceildiv(steps, self.length)) as chunk:
                self.first = kernel.size(chunk * self.length)
                self.count = kernel.size(steps) - self.first
                self.steps = [self._step(number) for number in range(self.length)]
                self.query_rows, self.key_rows = map(self._copied, (given.query, given.key))
                self.decays = self._decays()
                scores, is_delta = self._scores(self.query_rows, True), kernel.root.attrs["delta"]
                key_scores = self._scores(self.key_rows, False) if is_delta else None
                with kernel.rolled(self.strips) as strip:
                    self._strip(kernel.size(strip), scores, key_scores)
            self._move_state(inwards=False)


def _step_by_step(kernel: Kernel) -> None:
    batch, steps, heads, values = Operands(*kernel.root.args).value.shape
    keys_last = kernel.root.attrs["keys_last"]
    width, most = (1, CHAINS) if keys_last else (kernel.lanes, kernel.machine.registers // 4)
    count = next((n for n in range(most, 0, -1) if divides(n * width, values)), 1)
    tasks = (batch, heads, ceildiv(values, count * width))
    with kernel.parallel(product(tasks), kernel.root.numel * steps // 4) as task:
        *head, part = unflatten(task, tasks)
        starts = [(part * count + number) * width for number in range(count)]
        if keys_last:
            Steps(kernel, tuple(head), starts, lambda total: across_lanes("add", total)).emit()
            return
        # Several vectors are all whole, and need no mask.
        others = [kernel.index(kernel.size(at), values, is_vector=True) for at in starts[1:]]
        with kernel.vector_at(kernel.size(starts[0]), values) as column:
            Steps(kernel, tuple(head), [column, *others]).emit()


@schedules("linear_recurrence", "cpu")
def schedule(kernel: Kernel) -> None:
    given = Operands(*kernel.root.args)
    keys, (_, steps, _, values) = given.key.shape[3], given.value.shape
    has_one_decay = not given.rates and given.decay.shape[3:] == (1, 1)
    is_chunked = has_one_decay and steps != 1 and values != 1
    if is_chunked and isinstance(keys, int) and 1 < keys <= _MOST_KEYS:
        width = _STRIP * kernel.lanes
        parts = -(-estimate(values) * keys // _MOST_HELD)
        _Chunks(kernel, keys, -(-estimate(values) // (parts * width))).emit()
    else:
        _step_by_step(kernel)
