"""CPUs, through LLVM."""

import functools
import json
import platform
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx
from tvm.target import codegen

from tvmcast.compiler.backends import linker, llvm, support
from tvmcast.compiler.backends.bytecode import bytecode
from tvmcast.compiler.backends.target import Target, kernels_of
from tvmcast.compiler.progress import Progress
from tvmcast.passes.codegen.cpu.integer import CpuKernels
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.machine import Machine
from tvmcast.passes.codegen.cpu.packing import pack
from tvmcast.passes.codegen.cpu.prequantised_matmul import multiply_bytes
from tvmcast.passes.codegen.cpu.schedule import schedule
from tvmcast.passes.ir.graph import Graph, Transform, function_pass
from tvmcast.passes.transforms.memory import plan_memory
from tvmcast.passes.transforms.quantize import quantize
from tvmcast.runtime.core.cores import usable_cores
from tvmcast.runtime.core.origin import users_line
from tvmcast.runtime.errors import ArtifactError, TargetError
from tvmcast.runtime.execution import cpu_features
from tvmcast.runtime.execution.cpu import CodeInMemory, LinkedCode
from tvmcast.runtime.execution.program import Function
from tvmcast.runtime.execution.weights import Executable
from tvmcast.runtime.policy import Policy

_X86, _ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"
_PORTABLE: dict[str, dict[str, object]] = {
    "llvm:x86-64-v2": {"mtriple": _X86, "mcpu": "x86-64-v2"},
    "llvm:x86-64-v3": {"mtriple": _X86, "mcpu": "x86-64-v3"},
    "llvm:x86-64-v4": {"mtriple": _X86, "mcpu": "x86-64-v4"},
    "llvm:x86-64-v3-vnni": {"mtriple": _X86, "mcpu": "x86-64-v3", "mattr": ["+avxvnni"]},
    "llvm:x86-64-v4-vnni": {"mtriple": _X86, "mcpu": "x86-64-v4", "mattr": ["+avx512vnni"]},
    "llvm:aarch64": {"mtriple": _ARM, "mattr": ["+neon"]},
    "llvm:aarch64-dotprod": {"mtriple": _ARM, "mattr": ["+neon", "+dotprod"]},
    "llvm:riscv64": {
        "mtriple": "riscv64-linux-gnu",
        "mcpu": "generic-rv64",
        "mattr": ["+64bit", "+m", "+a", "+f", "+d", "+c"],
        "mabi": "lp64d",
    },
}
_OPTIONS = ("mtriple", "mcpu", "mattr", "mabi", "mfloat-abi")
_ENTRIES = ("prepare", "main")


@dataclass(frozen=True)
class CpuTarget(Target):
    kind = "llvm"
    family = "cpu"
    tvm_target: tvm.target.Target
    features: frozenset[str]
    lacking: str | None
    """What keeps its code from running here."""

    @classmethod
    def names(cls) -> Sequence[str]:
        return ("llvm", *_PORTABLE)

    @classmethod
    def resolve(cls, target: str | tvm.target.Target) -> "CpuTarget":
        if isinstance(target, str):
            if target not in cls.names():
                raise TargetError(
                    f"unknown target {target!r}; the valid CPUs are {', '.join(cls.names())}"
                )
            return _named(target)
        options = json.loads(str(target))
        kept = {key: options[key] for key in _OPTIONS if key in options}
        return _describe(str(target), kept, {})

    @property
    def attention_kernels(self) -> tuple[str, ...]:
        return "few queries", "training"

    @functools.cached_property
    def key(self) -> str:
        compiler = linker.find(self.architecture) if self.lacking else ""
        return f"{self.tvm_target} {self.machine} {compiler}"

    def obstacle(self) -> str | None:
        return self.lacking

    def missing_tools(self) -> str | None:
        return None if linker.find(self.architecture) else linker.advice(self.architecture)

    def required_features(self) -> list[str]:
        return sorted(self.features & cpu_features.LINUX_NAMES.keys())

    def default_policy(self, dtype: str) -> Policy:
        policy = super().default_policy(dtype)
        multiplies = dtype == "bfloat16" and self.machine.bfloat16_dot and not self.backend.policy
        return replace(policy, storage="operands") if multiplies else policy

    def on_host(self) -> "CpuTarget":
        if self.lacking is None:
            return self
        return replace(host(), machine=self.machine.emulated())

    def with_tiles_of(self, machine: Machine) -> "CpuTarget":
        return replace(self, machine=replace(machine, cores=self.machine.cores))

    def passes(self) -> list[Transform]:
        return [
            function_pass(
                "quantize",
                lambda graph: quantize(
                    multiply_bytes(graph, self.machine), CpuKernels(self.machine)
                ),
            ),
            function_pass("pack", functools.partial(pack, machine=self.machine)),
        ]

    def schedule(self, name: str, kernel: Graph) -> list[tirx.PrimFunc]:
        return [schedule(name, Kernel(kernel, self.machine))]

    def assembly(self, functions: Sequence[tirx.PrimFunc]) -> str:
        modules = (llvm.llvm_module([function], self.tvm_target) for function in functions)
        return "\n".join(module.inspect_source("asm") for module in modules)

    def _built(self, fused: Mapping[str, Graph], progress: Progress, in_memory: bool) -> Executable:
        graphs = {name: graph for name, graph in fused.items() if name not in _ENTRIES}
        progress.start("building kernels", len(graphs))
        prepared = kernels_of("prepare", fused)
        kernels = llvm.build_units(
            llvm.units(graphs, prepared.keys() - kernels_of("main", fused)),
            lambda name, runs_once: schedule(name, Kernel(graphs[name], self.machine, runs_once)),
            self.tvm_target,
            self.key,
            in_memory,
            progress.advance,
        )
        parallel = {name for unit in kernels for name in unit.parallel}
        plans = {name: plan_memory(fused[name], graphs, parallel) for name in _ENTRIES}
        program, code = bytecode(plans), [kernel.code for kernel in kernels]
        if in_memory:
            for module in code:
                program.import_module(module)
        both = (
            CodeInMemory(program)
            if in_memory
            else LinkedCode(llvm.written(program, "bin"), linker.link(code, self.architecture))
        )
        return Executable(*(Function(plans[name], both, entry=name) for name in _ENTRIES))

    def build(self, fused: Mapping[str, Graph], progress: Progress) -> Executable:
        """Builds a linked library, which can be stored, or failing that code in memory."""
        if self.lacking:
            return self._built(fused, progress, in_memory=False)
        if not self.missing_tools():
            try:
                return self._built(fused, progress, in_memory=False).loaded()
            except (TargetError, ArtifactError, OSError) as error:
                message = f"the code is built in memory, and not cached: {error}"
                warnings.warn_explicit(message, RuntimeWarning, *users_line())
        return self._built(fused, progress, in_memory=True)

    def thread_pool(self) -> bytes:
        """Builds the thread pool as a shared library, for an artifact to take along."""
        module = support.module("thread_pool", self.tvm_target, self.architecture)
        return linker.link([llvm.written(module, "o")], self.architecture)


@functools.cache
def _host_features() -> dict[str, bool]:
    features = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    return {str(name): bool(int(present)) for name, present in features.items()}


def _host_options() -> dict[str, object]:
    # A virtual machine may hide features that its CPU's name implies.
    flags = [("+" if present else "-") + name for name, present in sorted(_host_features().items())]
    return {
        "mtriple": codegen.llvm_get_system_triple(),
        "mcpu": codegen.llvm_get_system_cpu(),
        "mattr": flags,
    }


def _host_caches() -> dict[str, int]:
    sizes = {}
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((cache / f).read_text().strip() for f in ("level", "type", "size"))
            if level in ("1", "2") and kind != "Instruction" and int(size[:-1]) >= 16:
                sizes[f"level{level}_bytes"] = min(int(size.removesuffix("K")), 2048) << 10
        except (OSError, ValueError):
            continue
    return sizes


def _bfloat16_dot(features: set[str]) -> str | None:
    """Names the instruction for bfloat16 dot products, if the CPU has a fast one.

    Intel's is slower than float32. Only AMD's CPUs have SSE4a.
    """
    return (
        "avx512" if {"avx512bf16", "sse4a"} <= features else "neon" if "bf16" in features else None
    )


def _byte_dot(features: set[str], vector_bytes: int) -> str | None:
    """Names the instruction for int8 dot products, if one is as wide as the vectors."""
    vnni, pmadd = {64: ("avx512vnni", "avx512bw"), 32: ("avxvnni", "avx2"), 16: ("", "ssse3")}[
        vector_bytes
    ]
    kinds = {"vnni": vnni, "pmadd": pmadd, "neon": "dotprod"}
    return next((kind for kind, feature in kinds.items() if feature in features), None)


def _describe(name: str, options: dict[str, Any], sizes: dict[str, int]) -> CpuTarget:
    target = tvm.target.Target({"kind": "llvm", **options})
    architecture = str(options.get("mtriple") or codegen.llvm_get_system_triple()).split("-")[0]
    features = {str(feature) for feature in codegen.llvm_get_cpu_features(target)}
    if unchecked := sorted(features & cpu_features.UNREPORTED):
        flags = [*options.get("mattr", ()), *(f"-{feature}" for feature in unchecked)]
        target = tvm.target.Target({"kind": "llvm", **options, "mattr": flags})
        features -= set(unchecked)
    vector_bytes = 64 if "avx512f" in features else 32 if "avx" in features else 16
    registers = 16 if architecture == "x86_64" and vector_bytes < 64 else 32
    lacking = sorted(f for f in features if not _host_features().get(f, True))
    obstacle = None
    if architecture != platform.machine():
        obstacle = f"it is for {architecture}, and this machine is {platform.machine()}"
    elif lacking and name != "llvm":
        obstacle = f"this CPU lacks {', '.join(lacking)}"
    machine = Machine(
        vector_bytes,
        registers,
        **sizes,
        bfloat16_dot=_bfloat16_dot(features),
        byte_dot=_byte_dot(features, vector_bytes),
    )
    hosted = target.with_host(target)
    return CpuTarget(name, architecture, machine, hosted, frozenset(features), obstacle)


@functools.cache
def _named(name: str) -> CpuTarget:
    if name == "llvm":
        return _describe(name, _host_options(), {**_host_caches(), "cores": usable_cores()})
    return _describe(name, _PORTABLE[name], {})


def host() -> CpuTarget:
    return _named("llvm")


def prepare_on_host(fused: Mapping[str, Graph], progress: Progress) -> Function:
    """Builds `prepare` alone, for a target whose `main` runs elsewhere."""
    own = {**kernels_of("prepare", fused), "prepare": fused["prepare"], "main": Graph((), ())}
    return host().build(own, progress).prepare
