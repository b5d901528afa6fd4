"""`tvmcast.compile` for an ONNX model."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tvmcast._load import _opened
from tvmcast._model import CompiledModel
from tvmcast.compiler.frontends.onnx import reading
from tvmcast.compiler.frontends.onnx.model import OnnxModel, OptionalInputs
from tvmcast.compiler.pipeline import Stages
from tvmcast.compiler.progress import Progress
from tvmcast.reports.reporting import profiled_whole
from tvmcast.runtime.artifact import container
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution.profile import Profile
from tvmcast.runtime.execution.program import Instance


class CompiledPieces(OnnxModel):
    """What `tvmcast.compile` returns for an ONNX model that is not one static graph."""

    def profile(self, /, *args: object, **kwargs: object) -> Profile:
        """The median time of each kernel of the pieces that these arguments run."""
        self(*args, **kwargs)
        return profiled_whole(functools.partial(self, *args, **kwargs), self._stages_of)

    def _stages_of(self, instance: Instance, function: str) -> Stages | None:
        found = (x for x in self.pieces if x._instance is instance and isinstance(x, CompiledModel))
        return next((piece._stages[function] for piece in found), None)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a loaded model."""
        return _opened, (b"".join(container.chunks(*self._artifact())),)


class _CompiledPiece(CompiledModel):
    _default_library: Any = np.empty(0)


class _CompiledFile(_CompiledPiece):
    """A file as one graph. Sizes that the file allows and the trace does not get another trace."""

    _others: OnnxModel

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        optional = self._others._optional
        if optional.model_for(named := optional.by_name(args, kwargs)) is self._others:
            try:
                return super().__call__(**named)
            except ArgumentError:
                self._arguments.tensors((), named)
                if not self._others.allows(named):
                    raise
        return self._others(**named)


def compile_onnx(
    source: Any,
    args: Sequence[object] | None,
    kwargs: Mapping[str, object] | None,
    dynamic_shapes: object,
    build: Callable[..., CompiledModel],
    progress: Progress,
) -> CompiledModel | OnnxModel:
    """`build` takes a `Traced`, and by name the `progress` and the `kind` of model to make."""
    progress.start("reading")
    build_piece = functools.partial(build, kind=_CompiledPiece)
    optional = OptionalInputs(reading.read(source), dynamic_shapes, build_piece, CompiledPieces)
    model = optional.model_for(named := optional.by_name(args or (), kwargs or {}))
    if (traced := model.prepare(named, progress)) is None:
        return model
    whole = build(traced, progress=progress, kind=_CompiledFile)
    whole._others = model  # type: ignore[attr-defined]
    return whole
