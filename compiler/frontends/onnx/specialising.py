"""Builds the pieces of a graph that is cut: ahead on made-up inputs, or when a call needs one."""

import contextlib
import itertools
import warnings
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tvmcast.compiler.frontends.onnx import cutting, examples
from tvmcast.compiler.frontends.onnx.cutting import Part
from tvmcast.compiler.frontends.onnx.graph import Declared, Graph
from tvmcast.compiler.frontends.onnx.module import as_module
from tvmcast.compiler.frontends.onnx.tracing import accepts, trace
from tvmcast.compiler.progress import Progress
from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.errors import CaptureError, PolicyWarning
from tvmcast.runtime.execution import pieces
from tvmcast.runtime.execution.pieces import Held, Loop, Piece, Script, Values, Variant

Build = Callable[..., Any]
"""Makes a compiled model of a `Traced`. It takes the `progress` by name."""
_MOST_FLAGS = 2
"""Up to this many conditions of one piece are compiled ahead, in every combination."""


class _Specialiser:
    """Builds the variants of one piece."""

    def __init__(self, part: Part, arguments: Sequence[str], build: Build) -> None:
        self.part, self._build = part, build
        self.by_value = [name for name in part.settings if name in arguments]
        self._first: dict[str, tuple[int, ...]] = {}

    def _noting_changes(self, name: str, held: Held) -> Held:
        """Makes dynamic each size that differs from the first variant's, as a loop's state may."""
        shape = held.array.values.shape
        first = self._first.setdefault(name, shape)
        sizes = list(held.sizes if len(held.sizes) == len(shape) else shape)
        for axis, extent in enumerate(first if len(first) == len(shape) else ()):
            if extent != shape[axis] and isinstance(sizes[axis], int):
                sizes[axis] = examples.varying(f"{name}.{axis}")
        return held._replace(sizes=tuple(sizes))

    def __call__(self, values: Values) -> Variant:
        inputs, fixed, rulers = {}, {}, {}
        for name in self.part.graph.inputs:
            held = values[name]
            if name not in self.part.settings:
                inputs[name] = self._noting_changes(name, held)
            elif name not in self.by_value and (ruler := pieces.ruler_for(held)):
                rulers[name] = Declared(held.array.dtype, held.array.values.shape)
                count = held.array.values.size
                inputs[name] = Held(
                    ruler, (*(examples.varying(f"{name}.{at}") for at in range(count)), 0)
                )
            else:
                fixed[name] = held
        constants = {name: _as_constant(held) for name, held in fixed.items()}
        module = as_module(self.part.graph, constants, rulers)
        with (
            Progress() as progress,
            warnings.catch_warnings(action="ignore", category=PolicyWarning),
        ):
            traced = None
            with contextlib.suppress(CaptureError):
                traced = trace(module, inputs, progress)
            if traced is None or not accepts(traced, inputs):
                traced = trace(module, inputs, progress, smallest=2)
            model = self._build(traced, progress=progress)
        return Variant(model, {name: pieces.as_text(x) for name, x in fixed.items()}, list(rulers))


def _as_constant(held: Held) -> np.ndarray:
    """A copy with the dtype's own name. Importing onnx has taught NumPy bfloat16."""
    return np.array(held.array.values, held.array.values.dtype.newbyteorder("=")).view(
        held.array.dtype
    )


def script_of(graph: Graph, build: Build, arguments: Sequence[str] = ()) -> Script:
    steps: list[Piece | Loop] = []
    for step in cutting.cut(graph):
        if isinstance(step, Part):
            steps.append(Piece(step.graph.outputs, [], _Specialiser(step, arguments, build)))
        else:
            body = cutting.body_of(step, graph)
            empties = list(map(body.no_rows_of, body.outputs[len(step.inputs) - 1 :]))
            steps.append(Loop(step.inputs, step.outputs, script_of(body, build), empties))
    return Script(graph.inputs, graph.outputs, steps)


def _rehearse_piece(piece: Piece, values: Values, real: Mapping[str, Held]) -> None:
    """Builds a piece for made-up sizes, and for each way that its branches can go."""
    assert isinstance(piece.specialise, _Specialiser)
    choices = []
    for name in piece.specialise.part.settings:
        (array, dtype), sizes = values[name]
        if dtype == "bool" and array.size == 1:
            choices.append([(name, examples.filled(array.shape, dtype, sizes, x)) for x in (1, 0)])
        elif name in real:
            choices.append([(name, real[name])])
        elif dtype.startswith("int") and name not in piece.specialise.by_value:
            choices.append([(name, examples.filled(array.shape, dtype, sizes, examples.LENGTH))])
        else:
            raise CaptureError(f"the value of '{name}' cannot be made up")
    for choice in itertools.islice(itertools.product(*choices), 2**_MOST_FLAGS):
        variant, arguments = piece.variant_for(ChainMap(dict(choice), values))
        specs, known = variant.outputs(arguments)
    for name, (_, shape, dtype) in zip(piece.outputs, specs):
        values[name] = examples.filled([evaluate(n, known) for n in shape], dtype, shape)


def rehearse(
    script: Script, inputs: Sequence[Held], outer: Values, real: Mapping[str, Held]
) -> list[Held]:
    """Builds each piece in turn on shapes alone. Made-up values could make a loop endless."""
    values = ChainMap(dict(zip(script.inputs, inputs)), outer)
    for step in script.steps:
        if isinstance(step, Piece):
            _rehearse_piece(step, values, real)
            continue
        state = step.start(values)
        # Later rounds show what grows, and the last gives it a size that is neither 0 nor 1.
        for _ in range(3):
            results = rehearse(step.body, [pieces.scalar(0, "int64"), *state], values, {})
            state = results[: len(state)]
        stacks = (
            step.stack_of(row, np.broadcast_to(x, (examples.LENGTH, *x.shape)))
            for row in results[len(state) :]
            for x in [row.array.values]
        )
        values.update(zip(step.outputs, [*state[1:], *stacks]))
    return [values[name] for name in script.outputs]
