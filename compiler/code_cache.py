"""Finds a graph's compiled code in the disk cache, or builds and stores it."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import tvm

from tvmcast.compiler.backends import support
from tvmcast.compiler.backends.target import Target
from tvmcast.compiler.progress import Progress
from tvmcast.passes.ir.graph import Functions
from tvmcast.runtime.artifact import cache, manifest
from tvmcast.runtime.artifact.container import Contents
from tvmcast.runtime.core import backends, metrics
from tvmcast.runtime.errors import ArtifactError
from tvmcast.runtime.execution.cpu import LinkedCode
from tvmcast.runtime.execution.generic import GenericCode
from tvmcast.runtime.execution.gpu.code import GpuCode
from tvmcast.runtime.execution.plan import Plan
from tvmcast.runtime.execution.program import Function
from tvmcast.runtime.execution.weights import Executable

_NO_PART_IN_CODE = {"__pycache__", "device", "frontends"}


@functools.cache
def _versions() -> str:
    """Digests our source, as an editable install changes with no new version number."""
    digest = hashlib.sha256()
    for folder in (
        Path(*sys.modules[f"tvmcast.{name}"].__path__) for name in ("compiler", "passes", "runtime")
    ):
        for path in sorted(folder.glob("**/*.*")):
            if _NO_PART_IN_CODE.isdisjoint(path.relative_to(folder).parts):
                digest.update(path.read_bytes())
    return f"{digest.hexdigest()} {tvm.__version__} {torch.__version__}"


def key_for(*description: object) -> str:
    """Names the entry of the code that `description`, which is JSON, gives in these versions."""
    return hashlib.sha256(json.dumps([_versions(), *description]).encode()).hexdigest()


def is_watched() -> bool:
    """Whether an instrument rules out the cache: it must see the passes, and may skip some."""
    return bool(tvm.transform.PassContext.current().instruments)


def _store(key: str, executable: Executable) -> None:
    """Stores linked code. The host's library holds `prepare`, and for a CPU `main` too."""
    host, main = executable.prepare.code, executable.main.code
    if isinstance(host, LinkedCode):
        plans = {
            "prepare": executable.prepare.plan.to_json(),
            "main": executable.main.plan.to_json(),
            "spans": executable.spans,
        }
        gpu = main if isinstance(main, GpuCode | GenericCode) else None
        sections = {"program": [host.program], "kernels": [host.kernels]}
        sections |= {"gpu": [gpu.image]} if gpu else {}
        cache.store(key, {**plans, "gpu": gpu and gpu.to_json()}, sections)


def _restored(found: Contents) -> Executable:
    host = LinkedCode(*(bytes(found.sections[name]) for name in ("program", "kernels")))
    main = (
        manifest.code_from_sections("main", found.manifest, found.sections)
        if found.manifest["gpu"]
        else host
    )
    prepare = Function(Plan.from_json(found.manifest["prepare"]), host, entry="prepare")
    plan, spans = Plan.from_json(found.manifest["main"]), found.manifest["spans"]
    return Executable(prepare, Function(plan, main), spans=spans)


def cached(
    description: object, fused: Callable[[], Functions], target: Target, progress: Progress
) -> Executable:
    """Builds what `fused` gives, unless it is cached under `description`, which determines it."""
    support.install_thread_pool()
    key = key_for(target.key, backends.description(target.backend), description)
    if not is_watched() and (found := cache.load(key)):
        # Code that cannot be loaded is built again below, which says why.
        with contextlib.suppress(ArtifactError, OSError):
            executable = (
                _restored(found).loaded() if target.on_host() is target else _restored(found)
            )
            metrics.count("cache_hits")
            return executable
    progress.start("optimising")
    functions = fused()
    spans = json.loads(functions["prepare"].attrs.get("spans", "[]"))
    executable = dataclasses.replace(target.build(functions, progress), spans=spans)
    metrics.count("compiles")
    if not is_watched():
        _store(key, executable)
    return executable
