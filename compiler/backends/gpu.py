"""What CUDA and ROCm share: the same TIR, the same launches, and TVM's code generators."""

import abc
import contextlib
import functools
import glob
import json
import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import torch
import tvm
import tvm_ffi
from tvm import tirx

from tvmcast.compiler.backends.cpu import host, prepare_on_host
from tvmcast.compiler.backends.target import Target, kernels_of
from tvmcast.compiler.progress import Progress
from tvmcast.passes.codegen.cpu import packing as host_packing
from tvmcast.passes.codegen.gpu import packing
from tvmcast.passes.codegen.gpu.machine import MMA, Gpu
from tvmcast.passes.codegen.gpu.schedule import schedule
from tvmcast.passes.ir.graph import Graph, Transform, function_pass
from tvmcast.passes.ir.table import OPS
from tvmcast.passes.transforms.memory import plan_memory
from tvmcast.passes.transforms.quantize import quantize
from tvmcast.runtime.errors import TargetError
from tvmcast.runtime.execution.gpu import driver
from tvmcast.runtime.execution.gpu.code import GpuCode
from tvmcast.runtime.execution.program import Function
from tvmcast.runtime.execution.weights import Executable

MATH_CALL = re.compile(r"\btvmcast_(?!mf?ma_|wmma)([a-z0-9]+)_float(32|64)\b")
_SECONDS = 1800
_lock = threading.Lock()


class Tool(NamedTuple):
    """A program or a library that a toolchain needs."""

    places: tuple[str, ...]
    advice: str

    def find(self) -> str | None:
        paths = map(os.path.expandvars, self.places)
        found = (
            path
            for place in paths
            for path in (glob.glob(place) if "/" in place else [shutil.which(place)])
        )
        return next(filter(None, found), None)

    def run(self, arguments: Sequence[str], source: bytes, suffix: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, f"kernels.{suffix}").write_bytes(source)
            command = [self.find() or self.places[0], *arguments, f"kernels.{suffix}", "-o", "out"]
            done = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, timeout=_SECONDS
            )
            if done.returncode:
                raise TargetError(f"{self.places[0]} failed: {done.stderr[-2000:]}")
            return Path(folder, "out").read_bytes()


def ops_in_tf32() -> tuple[str, ...]:
    """By PyTorch's settings. The one for convolutions is on unasked, so it does not count alone."""
    if torch.backends.cuda.matmul.fp32_precision != "tf32":
        return ()
    convolves = torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    return "matmul", "expert_matmul", *["conv"] * convolves


def prelude(suffix: str) -> str:
    return resources.files(__package__).joinpath(f"gpu_prelude.{suffix}").read_text()


@contextlib.contextmanager
def callbacks(**functions: Callable[..., object]) -> Iterator[None]:
    """Steers TVM's code generators, which would otherwise hand the code to a driver."""
    variable = "TVM_COMPILE_FORCE_FALLBACK"
    with _lock, contextlib.ExitStack() as restore:
        if variable not in os.environ:
            os.environ[variable] = "1"
            restore.callback(os.environ.pop, variable)
        for name, function in functions.items():
            stock = tvm_ffi.get_global_func(name)
            restore.callback(tvm_ffi.register_global_func, name, stock, override=True)
            tvm_ffi.register_global_func(name, function, override=True)
        yield


def generate(functions: Sequence[tirx.PrimFunc], target: tvm.target.Target) -> tvm_ffi.Module:
    named = {str(f.attrs["global_symbol"]): f.with_attr("target", target) for f in functions}
    return tvm.get_global_func(f"target.build.{target.kind.name}")(tvm.IRModule(named), target)


@dataclass(frozen=True)
class GpuTarget(Target):
    family = "gpu"
    architectures: ClassVar[dict[str, Gpu]]
    """Where none is named or found, the first is used."""
    tools: ClassVar[tuple[Tool, ...]]

    gpu: Gpu
    in_tf32: tuple[str, ...] = ()
    """The ops whose float32 operands may be rounded to TF32."""

    @abc.abstractmethod
    def image(self, functions: Sequence[tirx.PrimFunc]) -> bytes:
        """The machine code, as the driver loads it."""

    @classmethod
    def names(cls) -> Sequence[str]:
        return [f"{cls.kind}:{architecture}" for architecture in cls.architectures]

    @classmethod
    def resolve(cls, target: str | tvm.target.Target) -> Self:
        options = (
            {"arch": target.partition(":")[2]}
            if isinstance(target, str)
            else json.loads(str(target))
        )
        wanted, known = options.get("arch") or options.get("mcpu"), cls.architectures
        if not wanted:
            found = driver.architecture(cls.kind)
            wanted = found if found in known else next(iter(known))
        # sm_90a adds instructions that no kernel uses.
        architecture = wanted if wanted in known else wanted.removesuffix("a")
        if architecture not in known:
            raise TargetError(
                f"unknown {cls.kind} architecture {wanted!r}; the known ones are {', '.join(known)}"
            )
        name, gpu = f"{cls.kind}:{architecture}", known[architecture]
        return cls(
            name, architecture, host().machine, gpu, ops_in_tf32() * (gpu.matrix_unit is MMA)
        )

    @property
    def attention_kernels(self) -> tuple[str, ...]:
        dtypes = ["bfloat16", *["float16"] * (not self.gpu.flushes_float16)]
        return "few queries", *(f"training in {x}" for x in dtypes if self.gpu.matrix_unit)

    @property
    def key(self) -> str:
        return f"{self.name} {self.gpu} {self.in_tf32} {host().key}"

    def obstacle(self) -> str | None:
        return driver.obstacle(self.kind, self.architecture)

    def missing_tools(self) -> str | None:
        return ", and ".join(tool.advice for tool in self.tools if not tool.find()) or None

    def require_dtype(self, dtype: str) -> None:
        if dtype == "bfloat16" and not self.gpu.has_bfloat16:
            raise TargetError(f"{self.name} has no bfloat16, which came with sm_80; use float16")
        super().require_dtype(dtype)

    def passes(self) -> list[Transform]:
        on_weights = functools.partial(host_packing.pack, machine=self.machine, only_static=True)
        return [
            function_pass("quantize", lambda graph: quantize(graph, packing.GpuKernels())),
            function_pass("pack_for_the_GPU", lambda graph: packing.pack(graph, self.in_tf32)),
            function_pass("pack", on_weights),
        ]

    def schedule(self, name: str, kernel: Graph) -> list[tirx.PrimFunc]:
        return [function for function, _ in schedule(name, kernel, self.gpu)]

    def build(self, fused: Mapping[str, Graph], progress: Progress) -> Executable:
        if advice := self.missing_tools():
            raise TargetError(f"cannot build for {self.name}: {advice}")
        prepare, kernels = prepare_on_host(fused, progress), kernels_of("main", fused)
        progress.start("building kernels")
        launches = {name: schedule(name, graph, self.gpu) for name, graph in kernels.items()}
        functions = [function for pairs in launches.values() for function, _ in pairs]
        roots = {name: graph.results[0] for name, graph in kernels.items()}
        code = GpuCode(
            self.kind,
            self.architecture,
            {name: [spec for _, spec in pairs] for name, pairs in launches.items()},
            {
                k: [n.attrs["error"], n.attrs["message"]]
                for k, n in roots.items()
                if OPS[n.op].has_effect
            },
            self.image(functions) if functions else b"",
        )
        return Executable(prepare, Function(plan_memory(fused["main"], fused, set()), code))
