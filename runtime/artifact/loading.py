"""Opens an artifact as a program. docs/artifacts.md has the format."""

import contextlib
import os
import platform
from collections.abc import Callable, Iterator
from pathlib import Path

from tvmcast.runtime.artifact import container, migrations, safetensors
from tvmcast.runtime.artifact import manifest as manifests
from tvmcast.runtime.artifact.container import Contents
from tvmcast.runtime.core import backends
from tvmcast.runtime.errors import ArtifactError
from tvmcast.runtime.execution import cpu_features, native, threads
from tvmcast.runtime.execution.gpu import driver
from tvmcast.runtime.execution.plan import Plan
from tvmcast.runtime.execution.program import Constant, Function, Program

Rebuild = Callable[[Contents, str], Function]
"""Builds the named function, without its constants, from the artifact's graph."""


@contextlib.contextmanager
def reading(source: str | os.PathLike[str] | bytes) -> Iterator[Contents]:
    """Checks a file, or a pickle's copy of one. Errors, in the block too, name its path."""
    name = "the pickled model" if isinstance(source, bytes) else source
    try:
        contents = (
            container.parse(source) if isinstance(source, bytes) else container.read(Path(source))
        )
        if contents.manifest.get("kind") not in ("model", "pieces"):
            raise ArtifactError("it is not a model")
        yield contents._replace(manifest=migrations.migrated(contents.manifest, contents.sections))
    except ArtifactError as error:
        raise ArtifactError(f"cannot load {name}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ArtifactError(f"cannot load {name}: its manifest is not valid ({error!r})") from None


def obstacle(manifest: manifests.Document) -> str | None:
    """Why this machine cannot run the artifact, if it cannot."""
    target = manifest["target"]
    if gpu := manifest["gpu"]:
        if "backend" in gpu:
            return backends.obstacle(gpu["backend"])
        return driver.obstacle(gpu["kind"], gpu["architecture"])
    if target["architecture"] != platform.machine():
        return f"it is for {target['architecture']}, and this machine is {platform.machine()}"
    if lacking := cpu_features.lacking(target["features"]):
        return (
            f"it needs CPU features that this machine lacks: {', '.join(lacking)}. "
            "Compile it for a portable target, such as llvm:x86-64-v2"
        )
    return None


def is_current(manifest: manifests.Document) -> bool:
    return (manifest["abi"], manifest["versions"]["tvm"]) == (
        native.ABI_VERSION,
        native.TVM_VERSION,
    )


def program_in(contents: Contents, rebuild: Rebuild) -> Program:
    """Loads an artifact's program, whose constants point into `contents`."""
    manifest, sections, _ = contents
    if reason := obstacle(manifest):
        raise ArtifactError(reason)
    stored = safetensors.parse(sections["weights"])
    constants = {name: Constant(manifests.address_of(x.data), x) for name, x in stored.items()}
    if is_current(manifest) and not manifest["gpu"] and not threads.is_installed():
        threads.install(native.load(sections["pool"], "so"))
    functions = {}
    for name, document in manifests.functions_of(manifest).items():
        if is_current(manifest):
            code = manifests.code_from_sections(name, document, sections)
            function = Function(Plan.from_json(document["plan"]), code)
        else:
            function = rebuild(contents, name)
        own = tuple(constants[key] for key in document["constants"])
        functions[name] = Function(function.plan, function.code, own)
    return Program(functions, manifests.state_from_weights(manifest, stored))
