"""`tvmcast.compile` for a transformers model that comes with no example."""

import dataclasses
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from tvmcast._load import _opened
from tvmcast._model import CompiledModel
from tvmcast.compiler.frontends.torch.capture.tracing import Traced
from tvmcast.compiler.frontends.transformers import audio, generators, inputs, texts
from tvmcast.compiler.precision.choosing import Rounding
from tvmcast.compiler.progress import Progress
from tvmcast.runtime.artifact import container
from tvmcast.runtime.artifact.container import Chunks
from tvmcast.runtime.errors import CaptureError
from tvmcast.runtime.generation.generator import Generator
from tvmcast.runtime.policy import Policy


class CompiledGenerator(Generator, CompiledModel):
    """What `tvmcast.compile` returns for a model that generates text."""

    def _artifact(self, *args: Any) -> tuple[dict[str, Any], dict[str, Chunks]]:
        manifest, sections = super()._artifact(*args)
        text = {} if self._tokenizer is None else {"tokenizer": [self._tokenizer]}
        return {**manifest, "generation": self._generation}, {**text, **sections}

    def __reduce__(self) -> Any:
        """It comes back as a loaded one."""
        return _opened, (b"".join(container.chunks(*self._artifact(self._instance.program))),)

    def __repr__(self) -> str:
        return f"<tvmcast.CompiledGenerator for {self._target.name} in {self._precision}>"


def compile_pretrained(
    model: PreTrainedModel,
    processor: object,
    policy: Policy | None,
    settle: Callable[..., Rounding],
    build: Callable[..., Any],
    family: str,
    progress: Progress,
) -> CompiledModel:
    if not model.can_generate():
        tensors, dims, defaults = inputs.inputs_of(model)
        try:
            traced = Traced(model, (), tensors, dims, progress, smallest=1)
        except CaptureError as error:
            raise type(error)(f"{error}\n{inputs.advice(model, tensors)}") from error
        traced.arguments = dataclasses.replace(traced.arguments, defaults=defaults)
        return build(traced, settle(model))
    text = texts.saved_with(model) if processor is None else texts.of_processor(processor)
    traced, generation = generators.trace(model, processor, policy, family, progress)
    on_cpu = (traced, generation) if family == "cpu" else None
    rounding = settle(model, processor=processor, generator=on_cpu)
    generator = build(traced, rounding, kind=CompiledGenerator)
    generator._tokenizer, reason = (None, text) if isinstance(text, str) else (text, None)
    features = audio.describe(model, processor)
    generator._generation = generation | {"why_no_text": reason, "audio": features}
    return generator
