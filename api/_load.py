"""`tvmcast.load`. It is in every bundle, so it imports only the runtime."""

import importlib.util
import os
from collections.abc import Callable

from tvmcast.runtime.artifact import container, loading, scripts
from tvmcast.runtime.artifact import manifest as manifests
from tvmcast.runtime.artifact.container import Contents
from tvmcast.runtime.errors import ArtifactError
from tvmcast.runtime.execution import native
from tvmcast.runtime.execution.model import Model
from tvmcast.runtime.execution.pieces import Pieces
from tvmcast.runtime.execution.program import Function
from tvmcast.runtime.generation.generator import Generator
from tvmcast.runtime.generation.sentences import Embedder, Reranker, SentenceModel


def rebuild(contents: Contents, name: str) -> Function:
    if not all(map(importlib.util.find_spec, ("tvmcast.compiler", "torch", "tvm"))):
        raise ArtifactError(
            f"its code is for TVM {contents.manifest['versions']['tvm']} and ABI "
            f"{contents.manifest['abi']}, and this loader has {native.TVM_VERSION} and "
            f"{native.ABI_VERSION}. A full install of tvmcast can rebuild it as it loads"
        )
    from tvmcast.compiler import export

    return export.rebuild(contents, name)


class LoadedModel(Model):
    """What `tvmcast.load` returns. Call it as you would call the model."""

    def __init__(self, contents: Contents) -> None:
        self.manifest, self._contents = contents.manifest, contents
        documents = manifests.functions_of(self.manifest).items()
        interfaces = {name: manifests.interface_from_json(each) for name, each in documents}
        arguments = manifests.arguments_from_json(self.manifest)
        super().__init__(arguments, interfaces, loading.program_in(contents, rebuild))

    def __reduce__(self) -> tuple[Callable[[bytes], "LoadedModel"], tuple[bytes]]:
        """A pickle holds the artifact, with the state as it is now."""
        parts = manifests.with_state(self._contents, self._instance.snapshot().state)
        return _opened, (b"".join(container.chunks(*parts)),)

    def __repr__(self) -> str:
        policy = self.manifest["policy"]
        return (
            f"<tvmcast.{type(self).__name__}({', '.join(self.manifest['arguments'])}) for "
            f"{self.manifest['target']['name']} in {policy['dtype'] if policy else 'float32'}>"
        )


class LoadedGenerator(Generator, LoadedModel):
    """What `tvmcast.load` returns for a model that generates text."""

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents)
        self._generation = contents.manifest["generation"]
        self._tokenizer = contents.sections.get("tokenizer")

    def __repr__(self) -> str:
        return f"<tvmcast.LoadedGenerator for {super().__repr__().rpartition(' for ')[2]}"


class _LoadedSentenceModel(SentenceModel, LoadedModel):
    def __init__(self, contents: Contents) -> None:
        super().__init__(contents)
        self._sentences = contents.manifest["sentences"]
        self._tokenizer = contents.sections["tokenizer"]


class LoadedEmbedder(Embedder, _LoadedSentenceModel):
    """What `tvmcast.load` returns for a `SentenceTransformer`."""


class LoadedReranker(Reranker, _LoadedSentenceModel):
    """What `tvmcast.load` returns for a `CrossEncoder`."""


class LoadedPieces(Pieces):
    """What `tvmcast.load` returns for an ONNX model that is not one static graph."""

    def __init__(self, contents: Contents) -> None:
        self.manifest, self._sections = contents.manifest, contents.sections
        script = scripts.from_json(
            self.manifest["script"], lambda name: LoadedModel(container.parse(self._sections[name]))
        )
        super().__init__(list(map(scripts.input_from_json, self.manifest["inputs"])), script)

    def __reduce__(self) -> tuple[Callable[[bytes], LoadedModel], tuple[bytes]]:
        sections = {name: [data] for name, data in self._sections.items()}
        return _opened, (b"".join(container.chunks(self.manifest, sections)),)

    def __repr__(self) -> str:
        return f"<tvmcast.LoadedPieces({', '.join(self._script.inputs)})>"


# Pickles name this function.
def _opened(source: str | os.PathLike[str] | bytes) -> LoadedModel:
    with loading.reading(source) as contents:
        if contents.manifest["kind"] == "pieces":
            return LoadedPieces(contents)  # type: ignore[return-value]
        if sentences := contents.manifest.get("sentences"):
            return (LoadedReranker if sentences["takes_pairs"] else LoadedEmbedder)(contents)
        return (LoadedGenerator if "generation" in contents.manifest else LoadedModel)(contents)


def load(path: str | os.PathLike[str]) -> LoadedModel:
    """Opens what `save` wrote. It holds native code: trust it as you would a program."""
    return _opened(os.fsdecode(path))
