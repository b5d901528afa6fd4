"""`tvmcast.compile` for a sentence-transformers model that comes with no example."""

from collections.abc import Callable
from typing import Any

from tvmcast._load import _opened
from tvmcast._model import CompiledModel
from tvmcast.compiler.frontends.transformers import sentences
from tvmcast.compiler.precision.choosing import Rounding
from tvmcast.compiler.progress import Progress
from tvmcast.runtime.artifact import container
from tvmcast.runtime.generation.sentences import Embedder, Reranker, SentenceModel


class _CompiledSentenceModel(SentenceModel, CompiledModel):
    def _artifact(self, *args: Any) -> tuple[dict[str, Any], dict[str, container.Chunks]]:
        manifest, sections = super()._artifact(*args)
        text: dict[str, container.Chunks] = {"tokenizer": [self._tokenizer]}
        return {**manifest, "sentences": self._sentences}, text | sections

    def __reduce__(self) -> Any:
        """It comes back as a loaded one."""
        return _opened, (b"".join(container.chunks(*self._artifact(self._instance.program))),)

    def __repr__(self) -> str:
        return f"<tvmcast.{type(self).__name__} for {self._target.name} in {self._precision}>"


class CompiledEmbedder(Embedder, _CompiledSentenceModel):
    """What `tvmcast.compile` returns for a `SentenceTransformer`."""


class CompiledReranker(Reranker, _CompiledSentenceModel):
    """What `tvmcast.compile` returns for a `CrossEncoder`."""


def compile_sentence_model(
    model: Any, rounding: Rounding, build: Callable[..., Any], progress: Progress
) -> CompiledModel:
    chain, saved, tokenizer = sentences.describe(model)
    kind = CompiledReranker if chain.takes_pairs else CompiledEmbedder
    compiled = build(sentences.trace(chain, progress), rounding, kind=kind)
    compiled._sentences, compiled._tokenizer = saved, tokenizer
    return compiled
