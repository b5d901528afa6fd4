"""The one pipeline: Relax from the lowering in, an executable out."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
import tvm
from tvm import tirx

from tvmcast.compiler import codegen, linker, support
from tvmcast.compiler.targets import CpuTarget
from tvmcast.passes import graph_json, relax_io
from tvmcast.passes.autocast import Precision, autocast
from tvmcast.passes.cpu.schedule import schedule
from tvmcast.passes.fusion import fuse
from tvmcast.passes.graph import Graph
from tvmcast.passes.memory import plan_memory
from tvmcast.passes.optimize import optimize
from tvmcast.runtime import cache, metrics, native
from tvmcast.runtime.errors import ArtifactError, TargetError
from tvmcast.runtime.executable import Executable
from tvmcast.runtime.plan import Plan

_FUNCTIONS = ("prepare", "main")


class Progress(Protocol):
    def start(self, step: str, total: int | None = None) -> None: ...

    def advance(self) -> None: ...


class Stages:
    """Each form of a model. A build from the cache needs the first two, so the others wait."""

    def __init__(self, lowered: Graph, precision: Precision, target: CpuTarget) -> None:
        self.target = target
        self.relax = relax_io.write({"main": lowered})
        self.autocast = autocast(self.relax, precision)

    @functools.cached_property
    def optimized(self) -> tvm.IRModule:
        return optimize(self.autocast, self.target.machine)

    @functools.cached_property
    def fused(self) -> tvm.IRModule:
        return fuse(self.optimized)

    def tir(self) -> list[tirx.PrimFunc]:
        graphs, machine = relax_io.read_all(self.fused), self.target.machine
        return [schedule(name, graphs[name], machine) for name in graphs if name not in _FUNCTIONS]


@dataclass(frozen=True)
class Code:
    """A build as bytes."""

    plans: Mapping[str, Plan]
    program: bytes | memoryview
    kernels: bytes | memoryview

    def load(self) -> Executable:
        library = native.load_library(self.program, native.load(self.kernels, "so"))
        return Executable(library, **self.plans)


def _build(
    fused: tvm.IRModule, target: CpuTarget, in_memory: bool, progress: Progress
) -> tuple[dict[str, Plan], list[codegen.BuiltKernel]]:
    graphs = relax_io.read_all(fused)
    functions = {name: graphs.pop(name) for name in _FUNCTIONS}
    progress.start("building kernels", len(graphs))
    kernels = codegen.build_kernels(graphs, target, in_memory, progress.advance)
    parallel = {name for name, kernel in kernels.items() if kernel.is_parallel}
    plans = {name: plan_memory(graph, graphs, parallel) for name, graph in functions.items()}
    return plans, list(kernels.values())


def build_in_memory(fused: tvm.IRModule, target: CpuTarget, progress: Progress) -> Executable:
    """Needs no linker, and leaves nothing that could be stored."""
    support.install_thread_pool()
    plans, kernels = _build(fused, target, True, progress)
    library = codegen.bytecode(plans)
    for kernel in kernels:
        library.import_module(kernel.code)
    return Executable(library, **plans)


@functools.cache
def _versions() -> str:
    """Our own source stands for our version, which an editable install does not change."""
    folders = Path(__file__).parent, Path(relax_io.__file__).parent, Path(cache.__file__).parent
    digest = hashlib.sha256()
    for path in (path for folder in folders for path in sorted(folder.glob("**/*.py"))):
        if not {"device", "lowering"} & {path.parent.name}:
            digest.update(path.read_bytes())
    return f"{digest.hexdigest()} {tvm.__version__} {torch.__version__}"


def _key(stages: Stages) -> str:
    """The graph after autocast has the policy's every effect in it."""
    graph = graph_json.to_json(relax_io.read(stages.autocast["main"]))
    return hashlib.sha256(json.dumps([_versions(), stages.target.key, graph]).encode()).hexdigest()


def linked(stages: Stages, progress: Progress) -> Code:
    """From the disk cache, or built and put there."""
    key, target = _key(stages), stages.target
    if found := cache.load(key):
        metrics.count("cache_hits")
        plans = {name: Plan.from_json(found.manifest[name]) for name in _FUNCTIONS}
        return Code(plans, *(bytes(found.sections[name]) for name in ("program", "kernels")))
    linker.require(target.architecture)
    progress.start("optimising")
    plans, kernels = _build(stages.fused, target, False, progress)
    library = linker.link((kernel.code for kernel in kernels), target.architecture)
    code = Code(plans, codegen.written(codegen.bytecode(plans), "bin"), library)
    metrics.count("compiles")
    manifest = {name: plan.to_json() for name, plan in plans.items()}
    cache.store(key, manifest, {"program": [code.program], "kernels": [code.kernels]})
    return code


def build(stages: Stages, progress: Progress) -> tuple[Executable, Code | None]:
    """Something to run on this machine, and its bytes if there is a linker."""
    support.install_thread_pool()
    with contextlib.suppress(TargetError, ArtifactError):
        code = linked(stages, progress)
        return code.load(), code
    progress.start("optimising")
    metrics.count("compiles")
    return build_in_memory(stages.fused, stages.target, progress), None
