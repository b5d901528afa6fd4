"""NVIDIA GPUs, through nvcc."""

import functools
import subprocess
from collections.abc import Sequence
from typing import ClassVar

import tvm
from tvm import tirx

from tvmcast.compiler.backends.gpu import MATH_CALL, GpuTarget, Tool, callbacks, generate, prelude
from tvmcast.passes.codegen.gpu.machine import MMA, Gpu
from tvmcast.runtime.execution.gpu.cuda import BUILT_BY

_NVCC = Tool(
    ("nvcc", "$CUDA_HOME/bin/nvcc", "/usr/local/cuda/bin/nvcc"),
    "install the CUDA toolkit, for nvcc",
)
_SINCE_AMPERE = Gpu(wavefront=32, matrix_unit=MMA, shared_bytes=48 << 10, copies_in_background=True)


def cuda_source(functions: Sequence[tirx.PrimFunc]) -> str:
    with callbacks():
        target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
        kernels = generate(functions, target).inspect_source("cuda")
    names = (
        f"#define tvmcast_{name}_float{bits} {name}{'f' * (bits == '32')}\n"
        for name, bits in sorted(set(MATH_CALL.findall(kernels)))
    )
    return prelude("cu") + "".join(names) + kernels


def nvcc(source: str, architecture: str, *options: str) -> bytes:
    """Runs nvcc with contraction off, so that only an explicit `fma` rounds once."""
    flags = [f"-arch={architecture}", "--fmad=false", "-w", *options]
    return _NVCC.run(flags, source.encode(), "cu")


@functools.cache
def _version() -> str:
    printed = subprocess.check_output([str(_NVCC.find()), "--version"], text=True)
    return printed.partition("release ")[2].partition(",")[0]


class CudaTarget(GpuTarget):
    kind = "cuda"
    architectures: ClassVar[dict[str, Gpu]] = {
        **dict.fromkeys(["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"], _SINCE_AMPERE),
        "sm_75": Gpu(wavefront=32, matrix_unit=None, shared_bytes=48 << 10, has_bfloat16=False),
    }
    tools = (_NVCC,)

    def image(self, functions: Sequence[tirx.PrimFunc]) -> bytes:
        source = cuda_source(functions)
        code = nvcc(source, self.architecture, "--fatbin")
        return code + f"{BUILT_BY}{_version()}\n{source}\0".encode()

    def assembly(self, functions: Sequence[tirx.PrimFunc]) -> str:
        return nvcc(cuda_source(functions), self.architecture, "--ptx").decode()

    def listing(self, functions: Sequence[tirx.PrimFunc]) -> str:
        return "__global__" + cuda_source(functions).rpartition("__global__")[2]
