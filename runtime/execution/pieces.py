"""Runs a model that is not one static graph: compiled pieces, and loops around them.

A piece ends where a computed value sets a size, an axis or a branch. The next takes a size as a
*ruler*, an empty tensor whose shape is the value, and has a variant for each value of the rest.
"""

import itertools
import re
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tvmcast.runtime.core.symbolic import Shape, Symbol
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arguments import ParameterNames
from tvmcast.runtime.execution.arrays import Array
from tvmcast.runtime.execution.model import Model
from tvmcast.runtime.execution.plan import TensorSpec
from tvmcast.runtime.execution.structure import Outputs

_MOST_VARIANTS = 64
_LONGEST_RULER, _MOST_RULER_AXES = 2**31 - 2, 16


class Held(NamedTuple):
    """A value between pieces, in NumPy."""

    array: Array
    sizes: Shape = ()
    """Its shape as the piece that made it has it, which tells the next what may vary."""


Values = MutableMapping[str, Held]


def as_text(held: Held) -> str:
    return str(held.array.values.tolist())


def ruler_for(held: Held) -> Array | None:
    values, dtype = held.array
    numbers = values.reshape(-1).tolist()
    is_size = dtype.startswith("int") and 0 < len(numbers) <= _MOST_RULER_AXES
    if is_size and all(0 <= n <= _LONGEST_RULER for n in numbers):
        return Array(np.empty([*numbers, 0], np.uint8), "uint8")
    return None


class Variant(NamedTuple):
    model: Model
    fixed: Mapping[str, str]
    """The values that are compiled in, as text."""
    rulers: Sequence[str]

    def arguments(self, values: Values) -> list[Array]:
        """What its model takes. It raises if it was not built for these values."""
        for name, text in self.fixed.items():
            if (given := as_text(values[name])) != text:
                raise ArgumentError(
                    f"'{name}' sets a shape, an axis or a branch, and the model was compiled for "
                    f"{text:.80} there, not for {given:.80}"
                )
        found = []
        for name in self.model._arguments.names:
            array = ruler_for(values[name]) if name in self.rulers else values[name].array
            if array is None:
                raise ArgumentError(
                    f"'{name}' is a size, and cannot be {as_text(values[name]):.80}"
                )
            found.append(array)
        return found

    def outputs(self, arguments: Sequence[Array]) -> tuple[Sequence[TensorSpec], dict[str, int]]:
        """The types of its results, and the sizes in them. It raises if the shapes do not fit."""
        name, sizes = self.model._choose(tuple(x.values.shape for x in arguments))
        return self.model._instance.program.functions[name].plan.outputs, sizes


@dataclass
class Piece:
    outputs: Sequence[str]
    variants: list[Variant] = field(default_factory=list)
    specialise: Callable[[Values], Variant] | None = None
    """Builds a further variant. A loaded model has no compiler to do so."""

    def variant_for(self, values: Values) -> tuple[Variant, list[Array]]:
        refusal = "a part of the model had not been compiled when it was saved"
        for variant in self.variants:
            try:
                arguments = variant.arguments(values)
                variant.outputs(arguments)
                return variant, arguments
            except ArgumentError as error:
                refusal = str(error)
        if self.specialise is None:
            raise ArgumentError(f"{refusal}. Make such a call before the model is saved")
        variant = self.specialise(values)
        self.variants = [variant, *self.variants[: _MOST_VARIANTS - 1]]
        return variant, variant.arguments(values)

    def run(self, values: Values) -> None:
        variant, arguments = self.variant_for(values)
        (specs, _), (_, results) = variant.outputs(arguments), variant.model._run(arguments)
        for name, result, spec in zip(self.outputs, results, specs):
            values[name] = Held(result, spec.shape)


def scalar(value: object, dtype: str) -> Held:
    return Held(Array(np.array(value, dtype), dtype))


class Loop(NamedTuple):
    """An ONNX Loop between pieces. It takes a count, a condition, and the values it carries."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    body: "Script"
    empties: Sequence[tuple[str, Sequence[int]]]
    """The dtype and shape of each output that it stacks, if the body never runs."""

    def start(self, values: Values) -> list[Held]:
        _, going, *carried = self.inputs
        return [values[going] if going else scalar(True, "bool"), *map(values.__getitem__, carried)]

    def run(self, values: Values) -> None:
        (count, going, *_), state, rows = self.inputs, self.start(values), []
        for step in range(values[count].array.values.item()) if count else itertools.count():
            if going and not state[0].array.values.item():
                break
            results = self.body.run([scalar(step, "int64"), *state], values)
            state = results[: len(state)]
            rows.append(results[len(state) :])
        stacks = [self._stacked(each) for each in zip(*rows)] or [
            Held(Array(np.empty(shape, arrays.numpy_dtype(dtype)), dtype))
            for dtype, shape in self.empties
        ]
        values.update(zip(self.outputs, [*state[1:], *stacks]))

    def _stacked(self, rows: Sequence[Held]) -> Held:
        if len({row.array.values.shape for row in rows}) > 1:
            raise ArgumentError(f"the loop that gives '{self.outputs[-1]}' stacks unequal shapes")
        return self.stack_of(rows[0], np.stack([row.array.values for row in rows]))

    def stack_of(self, row: Held, values: np.ndarray) -> Held:
        steps = Symbol(size_name(f"steps of {self.outputs[0]}")).expr
        return Held(Array(values, row.array.dtype), (steps, *row.sizes))


def size_name(text: str) -> str:
    """A file's name for a size, as a symbol can have it. Names that differ stay different."""
    return re.sub(r"[^\w +.-]", lambda found: f"_{ord(found[0]):x}_", text, flags=re.ASCII)


class Script(NamedTuple):
    inputs: Sequence[str]
    outputs: Sequence[str]
    steps: Sequence[Piece | Loop]

    def run(self, inputs: Sequence[Held], outer: Values | None = None) -> list[Held]:
        values = ChainMap(dict(zip(self.inputs, inputs)), outer or {})
        for step in self.steps:
            step.run(values)
        return [values[name] for name in self.outputs]

    def pieces(self) -> Iterator[Piece]:
        for step in self.steps:
            yield from step.body.pieces() if isinstance(step, Loop) else [step]


class Input(NamedTuple):
    """What a model takes. Without a shape it takes any, and a symbolic size may be anything."""

    name: str
    dtype: str
    shape: Shape | None

    def held(self, value: object) -> Held:
        values, dtype = arrays.as_array(value, self.name)
        if dtype != self.dtype:
            raise ArgumentError(f"argument '{self.name}': expected dtype {self.dtype}, got {dtype}")
        shape = tuple(values.shape)
        wanted = shape if self.shape is None else self.shape
        pairs = zip(wanted, shape)
        if len(wanted) != len(shape) or any(isinstance(a, int) and a != b for a, b in pairs):
            raise ArgumentError(f"argument '{self.name}': expected shape {wanted}, got {shape}")
        if arrays.is_torch(values):
            bits = sys.modules["torch"].int16 if dtype == "bfloat16" else values.dtype
            values = values.detach().resolve_neg().view(bits).numpy()
        return Held(Array(values, dtype), wanted)


def in_order(
    inputs: Sequence[Input], args: Sequence[object], kwargs: Mapping[str, object]
) -> list[Any]:
    names = [each.name for each in inputs]
    named = ParameterNames(names).by_name(args, kwargs)
    if named.keys() != set(names):
        wanted, given = (f"{len(x)} ({', '.join(x)})" for x in (names, named))
        raise ArgumentError(f"wrong arguments: expected {wanted}, got {given}")
    return [named[name] for name in names]


class Pieces:
    """What compiled and loaded models in pieces share."""

    def __init__(self, inputs: Sequence[Input], script: Script) -> None:
        self._inputs, self._script = inputs, script

    @property
    def pieces(self) -> list[Model]:
        """Each variant of each piece so far, as a model with reports of its own."""
        return [variant.model for piece in self._script.pieces() for variant in piece.variants]

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        given = in_order(self._inputs, args, kwargs)
        convert = arrays.to_torch if any(map(arrays.is_torch, given)) else arrays.to_numpy
        return Outputs(self._script.outputs, map(convert, self._run(given)[1]))

    def _run(self, given: Sequence[object]) -> tuple[None, list[Array]]:
        inputs = list(map(Input.held, self._inputs, given))
        # An argument may come through unchanged, and the caller may write to it later.
        return None, [
            Array(x.array.values.copy(), x.array.dtype) if any(x is y for y in inputs) else x.array
            for x in self._script.run(inputs)
        ]
