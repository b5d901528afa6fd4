"""`tvmcast.compile` for an ONNX model."""

import contextlib
import itertools
import os
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tvmcast._load import _opened
from tvmcast._model import CompiledModel
from tvmcast.compiler.frontends.onnx import cutting, examples, reading, rewrites, support
from tvmcast.compiler.frontends.onnx.cutting import Part
from tvmcast.compiler.frontends.onnx.graph import Declared, Graph
from tvmcast.compiler.frontends.onnx.module import as_module
from tvmcast.compiler.frontends.onnx.values import torch_dtype
from tvmcast.compiler.frontends.torch.capture.examples import PerTensor, Varying
from tvmcast.compiler.frontends.torch.capture.tracing import Traced
from tvmcast.compiler.progress import Progress
from tvmcast.runtime.artifact import container, scripts
from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.errors import (
    ArgumentError,
    ArtifactError,
    CaptureError,
    PolicyWarning,
    UnsupportedOpError,
)
from tvmcast.runtime.execution import pieces
from tvmcast.runtime.execution.arguments import ParameterNames
from tvmcast.runtime.execution.pieces import Held, Input, Loop, Piece, Script, Values, Variant

Build = Callable[..., CompiledModel]
"""Takes a `Traced`, and by name the `progress` and the `kind` of model to make."""
_MOST_FLAGS = 2
"""Up to this many conditions of one piece are compiled ahead, in every combination."""


def _supported(graph: Graph) -> Graph:
    graph = rewrites.simplified(graph)
    support.require_supported(graph)
    return graph


def graph_of(source: Any) -> Graph:
    return _supported(reading.read(source))


def reference(source: Any) -> torch.nn.Module:
    """The model as a module of PyTorch ops, to measure precision against."""
    if not cutting.is_one_piece(graph := graph_of(source)):
        raise UnsupportedOpError(
            "precision is measured on one static graph, and this model has a loop, or a value "
            "that sets a shape, an axis or a branch"
        )
    return as_module(graph)


def _trace(
    module: torch.nn.Module, inputs: Mapping[str, Held], progress: Progress, smallest: int = 0
) -> Traced:
    """Sizes that vary stay dynamic, unless they are below `smallest`."""
    tensors, dims, names = [], PerTensor(), dict[str, int]()
    for name, ((values, dtype), sizes) in inputs.items():
        tensors.append(torch.empty(values.shape, dtype=torch_dtype(dtype)))
        for axis, (size, extent) in enumerate(zip(sizes, values.shape)):
            if not isinstance(size, int) and extent >= smallest:
                label = pieces.size_name(str(size))
                while names.setdefault(label, extent) != extent:
                    label += "_"
                dims.setdefault(name, {})[axis] = Varying(label)
    return Traced(module, tensors, {}, dims, progress, smallest)


def _accepts(traced: Traced, inputs: Mapping[str, Held]) -> bool:
    shapes = [held.array.values.shape for held in inputs.values()]
    return any(each.interface.constraints.allow(shapes) for each in traced.functions.values())


class _Specialiser:
    """Builds the variants of one piece."""

    def __init__(self, part: Part, arguments: Sequence[str], build: Build) -> None:
        self.part, self._build = part, build
        self.by_value = [name for name in part.settings if name in arguments]
        self._first: dict[str, tuple[int, ...]] = {}

    def _noting_changes(self, name: str, held: Held) -> Held:
        """A size that differs from the first variant's varies, as in what a loop appends to."""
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
                traced = _trace(module, inputs, progress)
            if traced is None or not _accepts(traced, inputs):
                traced = _trace(module, inputs, progress, smallest=2)
            model = self._build(traced, progress=progress, kind=_CompiledPiece)
        return Variant(model, {name: pieces.as_text(x) for name, x in fixed.items()}, list(rulers))


def _as_constant(held: Held) -> np.ndarray:
    """Importing onnx has taught NumPy the name bfloat16."""
    return np.array(held.array.values, held.array.values.dtype.newbyteorder("=")).view(
        held.array.dtype
    )


class _CompiledPiece(CompiledModel):
    _default_library: Any = np.empty(0)


def _script(graph: Graph, build: Build, arguments: Sequence[str] = ()) -> Script:
    steps: list[Piece | Loop] = []
    for step in cutting.cut(graph):
        if isinstance(step, Part):
            steps.append(Piece(step.graph.outputs, [], _Specialiser(step, arguments, build)))
        else:
            body = cutting.body_of(step, graph)
            empties = list(map(body.no_rows_of, body.outputs[len(step.inputs) - 1 :]))
            steps.append(Loop(step.inputs, step.outputs, _script(body, build), empties))
    return Script(graph.inputs, graph.outputs, steps)


def _rehearse_piece(piece: Piece, values: Values, real: Mapping[str, Held]) -> None:
    """Builds it for made-up sizes, and for each way that its branches can go."""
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


def _rehearse(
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
            results = _rehearse(step.body, [pieces.scalar(0, "int64"), *state], values, {})
            state = results[: len(state)]
        stacks = (
            step.stack_of(row, np.broadcast_to(x, (examples.LENGTH, *x.shape)))
            for row in results[len(state) :]
            for x in [row.array.values]
        )
        values.update(zip(step.outputs, [*state[1:], *stacks]))
    return [values[name] for name in script.outputs]


class _OptionalInputs:
    """The builds of a file for each set of optional inputs that calls give.

    A default that is not overridden stays a weight, which is prepared once.
    """

    def __init__(self, file: Graph, dynamic_shapes: object, build: Build) -> None:
        self._file, self._build = file, build
        self._inputs = examples.inputs_of(file.taking(file.optional), dynamic_shapes)
        self._names = ParameterNames([each.name for each in self._inputs])
        self._models: dict[frozenset[str], CompiledPieces] = {}

    def by_name(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
        return self._names.by_name(args, kwargs)

    def model_for(self, names: Iterable[str]) -> "CompiledPieces":
        """The model that takes the optional inputs among these names."""
        if (given := frozenset(names).intersection(self._file.optional)) not in self._models:
            graph = _supported(self._file.taking(given))
            inputs = [each for each in self._inputs if each.name in graph.inputs]
            self._models[given] = CompiledPieces(graph, inputs, self._build, self)
        return self._models[given]


class CompiledPieces(pieces.Pieces):
    """What `tvmcast.compile` returns for an ONNX model that is not one static graph."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Input], build: Build, optional: _OptionalInputs
    ) -> None:
        super().__init__(inputs, _script(graph, build, graph.inputs))
        self._graph, self._optional, self._example_sizes = graph, optional, dict[str, int]()

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        named = self._optional.by_name(args, kwargs)
        return pieces.Pieces.__call__(self._optional.model_for(named), **named)

    def _artifact(self) -> tuple[dict[str, Any], dict[str, container.Pieces]]:
        if not all(piece.variants for piece in self._script.pieces()):
            raise ArtifactError(
                "a part of this model can only be compiled once its inputs are known. Give example "
                "inputs, or call it first"
            )
        documents, sections = [], dict[str, container.Pieces]()

        def store(model: CompiledModel) -> str:
            document, own = model._artifact(model._instance.program)
            documents.append(document)
            sections[name := f"piece{len(sections)}"] = container.pieces(document, own)
            return name

        script = scripts.to_json(self._script, store)
        outputs = (
            Input(
                name,
                self._graph.declared[name].dtype or "",
                examples.shape_of(name, self._graph.declared[name]),
            )
            for name in self._script.outputs
        )
        shared = ("abi", "versions", "target", "policy", "gpu")
        return {
            "kind": "pieces",
            **{key: documents[0][key] for key in shared},
            "inputs": list(map(scripts.input_to_json, self._inputs)),
            "outputs": list(map(scripts.input_to_json, outputs)),
            "example_sizes": self._example_sizes,
            "script": script,
        }, sections

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an artifact with the variants that have been built so far."""
        try:
            container.write(path, *self._artifact())
        except ArtifactError as error:
            raise ArtifactError(f"cannot save {path}: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a loaded model."""
        return _opened, (b"".join(container.pieces(*self._artifact())),)

    def __repr__(self) -> str:
        return (
            f"<tvmcast.CompiledPieces({', '.join(self._script.inputs)}), {len(self.pieces)} built>"
        )


class _CompiledFile(CompiledModel):
    """The file allows sizes that a trace may not hold for. Those get a trace of their own."""

    _default_library: Any = np.empty(0)
    _others: CompiledPieces

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        optional = self._others._optional
        if optional.model_for(named := optional.by_name(args, kwargs)) is not self._others:
            return self._others(**named)
        try:
            return super().__call__(**named)
        except ArgumentError:
            given = self._arguments.tensors((), named)
            shapes = [x.array.values.shape for x in map(Input.held, self._others._inputs, given)]
            if not examples.sizes_in(self._others._inputs, shapes):
                raise
        return self._others(**named)


def _is_dynamic_enough(traced: Traced, inputs: Sequence[Held]) -> bool:
    specs = traced.functions["main"].interface.constraints.inputs
    pairs = (pair for spec, x in zip(specs, inputs) for pair in zip(spec.shape, x.sizes))
    return all(isinstance(theirs, int) for ours, theirs in pairs if isinstance(ours, int))


def _whole(
    model: CompiledPieces, graph: Graph, given: Sequence[Held], progress: Progress
) -> Traced | None:
    """One trace for every call, unless that needs an example and there is none."""
    module, real, failure = as_module(graph), dict(zip(graph.inputs, given)), None
    for example in examples.made_up(model._inputs, given):
        try:
            traced = _trace(module, dict(zip(graph.inputs, example)), progress)
        except CaptureError as error:
            failure = failure or error
        else:
            if _accepts(traced, real) if given else _is_dynamic_enough(traced, example):
                return traced
            break
    if given:
        return _trace(module, real, progress, smallest=2)
    if failure and examples.sizes_in(model._inputs, [x.array.values.shape for x in example]):
        raise CaptureError(f"{failure}. Its dynamic sizes were made up: give example inputs")
    if failure:
        raise failure
    return None


def compile_onnx(
    source: Any,
    args: Sequence[object] | None,
    kwargs: Mapping[str, object] | None,
    dynamic_shapes: object,
    build: Build,
    progress: Progress,
) -> CompiledModel | CompiledPieces:
    progress.start("reading")
    optional = _OptionalInputs(reading.read(source), dynamic_shapes, build)
    model = optional.model_for(named := optional.by_name(args or (), kwargs or {}))
    graph, inputs = model._graph, model._inputs
    arguments = pieces.in_order(inputs, (), named) if named else []
    given = list(map(Input.held, inputs, arguments))
    if cutting.is_one_piece(graph):
        if (traced := _whole(model, graph, given, progress)) is None:
            return model
        whole = build(traced, progress=progress, kind=_CompiledFile)
        whole._others = model  # type: ignore[attr-defined]
        return whole
    for example in itertools.islice(examples.made_up(inputs, given), 1):
        shapes = [x.array.values.shape for x in example]
        model._example_sizes = examples.sizes_in(inputs, shapes) or {}
        # What cannot be built ahead is built by the first call that needs it, or raises there.
        with contextlib.suppress(CaptureError):
            _rehearse(model._script, example, {}, dict(zip(graph.inputs, given)))
    if given:
        model._run(arguments)
    return model
