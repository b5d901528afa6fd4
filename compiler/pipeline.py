"""The one pipeline: Relax from the lowering in, an executable out."""

from dataclasses import dataclass
from typing import Protocol

import tvm

from tvmcast.compiler import codegen
from tvmcast.compiler.targets import CpuTarget
from tvmcast.passes import relax_io
from tvmcast.passes.autocast import Precision, autocast
from tvmcast.passes.fusion import fuse
from tvmcast.passes.memory import plan_memory
from tvmcast.passes.optimize import optimize
from tvmcast.runtime.executable import Executable
from tvmcast.runtime.origin import Origin


class Progress(Protocol):
    def start(self, step: str, total: int | None = None) -> None: ...

    def advance(self) -> None: ...


@dataclass(frozen=True)
class Build:
    """An executable, with each stage that led to it."""

    executable: Executable
    stages: dict[str, tvm.IRModule]
    kernels: dict[str, codegen.BuiltKernel]
    origins: list[Origin]
    """For each call in `main`, the op that its kernel was built around."""


def build(
    lowered: tvm.IRModule, precision: Precision, target: CpuTarget, progress: Progress
) -> Build:
    progress.start("optimising")
    stages = {"relax": lowered}
    stages["autocast"] = autocast(lowered, precision)
    stages["optimized"] = optimize(stages["autocast"], target.machine)
    stages["fused"] = fuse(stages["optimized"])

    graphs = relax_io.read_all(stages["fused"])
    functions = {name: graphs.pop(name) for name in ("prepare", "main")}
    progress.start("building kernels", len(graphs))
    kernels = codegen.build_kernels(graphs, target, progress.advance)

    symbols = {name: graph.size_symbols() for name, graph in graphs.items()}
    parallel = {name for name, kernel in kernels.items() if kernel.is_parallel}
    plans = {name: plan_memory(graph, symbols, parallel) for name, graph in functions.items()}
    origins = [node.origin for node in functions["main"].nodes() if node.op == "call"]
    return Build(Executable(codegen.link(plans, kernels), **plans), stages, kernels, origins)
