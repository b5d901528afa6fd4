"""Takes some columns of one head's state through a linear recurrence, a step at a time."""

from collections.abc import Callable, Iterator, Sequence

from tvmcast.passes.codegen.builder.code import Value, Variable
from tvmcast.passes.codegen.builder.elementwise import apply
from tvmcast.passes.codegen.builder.evaluator import Evaluator
from tvmcast.passes.ir.scans import Operands
from tvmcast.runtime.core.symbolic import Shape, Size


class Steps:
    """The state stays in the result's memory, which may be the operand's.

    Vectors run along its last axis: each of `columns` is one, or else `fold` sums one's lanes.
    """

    def __init__(
        self,
        kernel: Evaluator,
        head: Shape,
        columns: Sequence[Size],
        fold: Callable[[Value], Value] = lambda total: total,
    ) -> None:
        self._kernel, self._columns, self._fold = kernel, columns, fold
        self._given, (self._row, self._head) = Operands(*kernel.root.args), head
        self._keys_last = kernel.root.attrs["keys_last"]
        self._group = self._head // (self._given.value.shape[2] // self._given.key.shape[2])

    def _keys(self) -> Iterator[Size]:
        count = self._given.key.shape[3]
        if self._keys_last:
            yield from self._kernel.vectors(count)
        else:
            with self._kernel.each(count) as at:
                yield at

    def _place(self, at: Size, column: Size) -> Shape:
        return self._row, self._head, *((column, at) if self._keys_last else (at, column))

    def _decayed(self, step: Size, at: Size, column: Size) -> Value:
        kernel, given = self._kernel, self._given
        decay = kernel.value(given.decay, (self._row, step, self._head, at, column))
        if given.rates:
            decay = apply("exp", decay * kernel.value(given.rates, (self._head, at, column)))
        place, is_only = self._place(at, column), given.value.shape[1] == 1
        state = kernel.value(given.state, place) if is_only else kernel.load(kernel.root, place)
        return state * decay

    def _products(
        self, weights: Callable[[Size], Value], state: Callable[..., Value]
    ) -> list[Value]:
        """For each column, the sum over the keys of `weights(at) * state(at, column)`."""
        kernel = self._kernel
        zero = kernel.constant(0, "float32").spread(kernel.lanes)
        totals = [Variable(zero) for _ in self._columns]
        for at in self._keys():
            weight = weights(at)
            for column, total in zip(self._columns, totals):
                added = kernel.fma(weight, state(at, column), total.get())
                total.set(kernel.mask.select(added, total.get()) if kernel.mask else added)
        return [self._fold(total.get()) for total in totals]

    def _step(self, step: Size) -> None:
        kernel, given = self._kernel, self._given
        places = [(self._row, step, self._head, column) for column in self._columns]

        def key(at: Size) -> Value:
            return kernel.value(given.key, (self._row, step, self._group, at))

        def query(at: Size) -> Value:
            return kernel.value(given.query, (self._row, step, self._group, at))

        values = [kernel.value(given.value, place) for place in places]
        if kernel.root.attrs["delta"]:
            known = self._products(key, lambda at, column: self._decayed(step, at, column))
            values = [value - old for value, old in zip(values, known)]
        updates = {at[3]: x * kernel.value(given.gain, at) for x, at in zip(values, places)}

        def update(at: Size, column: Size) -> Value:
            new = kernel.fma(key(at), updates[column], self._decayed(step, at, column))
            kernel.store(self._place(at, column), new)
            return new

        for place, output in zip(places, self._products(query, update)):
            kernel.store(place, output, result=1)

    def emit(self) -> None:
        kernel, steps = self._kernel, self._given.value.shape[1]
        for at in self._keys() if steps != 1 else ():
            for place in (self._place(at, column) for column in self._columns):
                kernel.store(place, kernel.value(self._given.state, place))
        with kernel.each(steps) as step:
            self._step(step)
