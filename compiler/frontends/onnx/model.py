"""An ONNX file as a model that can be called and saved."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from tvmcast.compiler.frontends.onnx import cutting, examples
from tvmcast.compiler.frontends.onnx.graph import Graph
from tvmcast.compiler.frontends.onnx.operators.control import NotStatic
from tvmcast.compiler.frontends.onnx.specialising import Build, rehearse, script_of
from tvmcast.compiler.frontends.onnx.tracing import supported, trace_whole
from tvmcast.compiler.frontends.torch.capture.tracing import Traced
from tvmcast.compiler.progress import Progress
from tvmcast.runtime.artifact import container, scripts
from tvmcast.runtime.errors import ArtifactError, CaptureError
from tvmcast.runtime.execution import pieces
from tvmcast.runtime.execution.arguments import ParameterNames
from tvmcast.runtime.execution.pieces import Input

T = TypeVar("T")


class OptionalInputs:
    """The builds of a file for each set of optional inputs that calls give.

    A default that is not overridden stays a weight, which is prepared once.
    """

    def __init__(
        self, file: Graph, dynamic_shapes: object, build: Build, kind: type["OnnxModel"]
    ) -> None:
        self._file, self._build, self._kind = file, build, kind
        self._inputs = examples.inputs_of(file.taking(file.optional), dynamic_shapes)
        self._names = ParameterNames([each.name for each in self._inputs])
        self._models: dict[frozenset[str], OnnxModel] = {}

    def by_name(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
        return self._names.by_name(args, kwargs)

    def model_for(self, names: Iterable[str]) -> "OnnxModel":
        """The model that takes the optional inputs among these names."""
        if (given := frozenset(names).intersection(self._file.optional)) not in self._models:
            graph = supported(self._file.taking(given))
            inputs = [each for each in self._inputs if each.name in graph.inputs]
            self._models[given] = self._kind(graph, inputs, self._build, self)
        return self._models[given]


class OnnxModel(pieces.Pieces):
    """An ONNX graph as a script of pieces, each of which is built when it is first needed."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Input], build: Build, optional: OptionalInputs
    ) -> None:
        super().__init__(inputs, script_of(graph, build, graph.inputs))
        self._graph, self._optional, self._example_sizes = graph, optional, dict[str, int]()
        self._build = build

    def _cutting_as_needed(self, action: Callable[[], T]) -> T:
        """Does `action`, and tries again after cutting the graph wherever a trace says to."""
        while True:
            try:
                return action()
            except NotStatic as refusal:
                outputs = refusal.node.outputs
            self._graph = self._graph.cut_at(lambda node, x=outputs: node.outputs == x)  # type: ignore[misc]
            self._script = script_of(self._graph, self._build, self._graph.inputs)

    def _run(self, given: Sequence[object]) -> Any:
        return self._cutting_as_needed(functools.partial(super()._run, given))

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        named = self._optional.by_name(args, kwargs)
        return pieces.Pieces.__call__(self._optional.model_for(named), **named)

    def _artifact(self) -> tuple[dict[str, Any], dict[str, container.Chunks]]:
        if not all(piece.variants for piece in self._script.pieces()):
            raise ArtifactError(
                "a part of this model can only be compiled once its inputs are known. Give example "
                "inputs, or call it first"
            )
        documents, sections = [], dict[str, container.Chunks]()

        def store(model: Any) -> str:
            document, own = model._artifact(model._instance.program)
            documents.append(document)
            sections[name := f"piece{len(sections)}"] = container.chunks(document, own)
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

    def __repr__(self) -> str:
        inputs = ", ".join(self._script.inputs)
        return f"<tvmcast.{type(self).__name__}({inputs}), {len(self.pieces)} built>"

    def allows(self, named: Mapping[str, object]) -> bool:
        """Whether these arguments have named sizes, and equal ones wherever a name repeats."""
        given = pieces.in_order(self._inputs, (), named)
        shapes = [x.array.values.shape for x in map(Input.held, self._inputs, given)]
        return bool(examples.sizes_in(self._inputs, shapes))

    def prepare(self, named: Mapping[str, object], progress: Progress) -> Traced | None:
        """Gives one trace for all calls if there is one, or else builds what pieces it can."""
        return self._cutting_as_needed(lambda: self._prepare(named, progress))

    def _prepare(self, named: Mapping[str, object], progress: Progress) -> Traced | None:
        graph, inputs = self._graph, self._inputs
        arguments = pieces.in_order(inputs, (), named) if named else []
        given = list(map(Input.held, inputs, arguments))
        if cutting.is_one_piece(graph):
            return trace_whole(inputs, graph, given, progress)
        for example in itertools.islice(examples.made_up(inputs, given), 1):
            shapes = [x.array.values.shape for x in example]
            self._example_sizes = examples.sizes_in(inputs, shapes) or {}
            # What cannot be built ahead is built by the first call that needs it, or raises there.
            with contextlib.suppress(CaptureError):
                rehearse(self._script, example, {}, dict(zip(graph.inputs, given)))
        if given:
            self._run(arguments)
        return None
