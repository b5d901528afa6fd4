"""AMD GPUs, through LLVM and lld."""

import contextlib
import dataclasses
import os
import string
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import tvm
import tvm_ffi
from tvm import tirx

from tvmcast.compiler.backends.gpu import MATH_CALL, GpuTarget, Tool, callbacks, generate, prelude
from tvmcast.passes.codegen.gpu.machine import MFMA, WMMA_3, WMMA_4, Gpu

_OPERANDS = {"fma": 3, **dict.fromkeys("atan2 copysign fmod hypot nextafter pow".split(), 2)}  # noqa: SIM905
_INSTRUCTIONS = {"ceil", "copysign", "fabs", "floor", "fma", "rint", "sqrt", "trunc"}
_LLD = Tool(("ld.lld-22", "ld.lld", "/opt/rocm/llvm/bin/ld.lld"), "install lld (on Debian: lld-22)")
_MATH_LIBRARY = Tool(
    tuple(f"{root}/amdgcn/bitcode/ocml.bc" for root in ("$ROCM_PATH", "/opt/rocm", "/usr/lib/*")),
    "install ROCm's device libraries, for ocml.bc (on Debian: rocm-device-libs)",
)
_HALVES = (("float16", "f16", "half", "f16"), ("bfloat16", "bf16", "i16", "i16"))
_DOT4_ON_CDNA = "sdot4(i32 %a, i32 %b, i32 %sum, i1 false)"
_DOT4_ON_RDNA = "sudot4(i1 true, i32 %a, i1 true, i32 %b, i32 %sum, i1 false)"
_CDNA = Gpu(wavefront=64, matrix_unit=MFMA, shared_bytes=64 << 10)


@contextlib.contextmanager
def _without_rocm_chatter() -> Iterator[None]:
    """Hides the warning that TVM prints for each kernel when no AMD GPU is present."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.writelines(line for line in held if b"/backend/rocm/" not in line)


def _rocm_math(name: str, bits: str) -> str:
    kind = {"32": "float", "64": "double"}[bits]
    operands = ", ".join(f"{kind} %x{at}" for at in range(_OPERANDS.get(name, 1)))
    callee = f"llvm.{name}.f{bits}" if name in _INSTRUCTIONS else f"__ocml_{name}_f{bits}"
    return (
        f"declare {kind} @{callee}({operands})\n"
        f"define linkonce_odr {kind} @tvmcast_{name}_float{bits}({operands}) {{\n"
        f"  %y = call {kind} @{callee}({operands})\n  ret {kind} %y\n}}\n"
    )


def _matrix_products(gpu: Gpu) -> str:
    """Writes the LLVM IR that calls the matrix unit.

    The instruction gets the right operand first, and so gives the sums transposed.
    """
    unit, functions = gpu.matrix_unit, []
    assert unit is not None
    count, sums = 2 * unit.words, f"<{len(unit.sums)} x float>"
    for dtype, short, element, suffix in _HALVES:
        operand, local = f"<{count} x {element}>", "ptr addrspace(5)"
        name, flags = f"wmma.f32.16x16x16.{short}.v8f32.v{count}{suffix}", ""
        if unit is MFMA:
            name, flags = f"mfma.f32.16x16x16{short}{'.1k' * (short == 'bf16')}", ", i32 0" * 3
        functions.append(
            f"define linkonce_odr i32 @tvmcast_{unit.name}_{dtype}"
            f"({local} %c, {local} %a, {local} %b) convergent alwaysinline {{\n"
            f"  %left = load {operand}, {local} %a, align 4\n"
            f"  %right = load {operand}, {local} %b, align 4\n"
            f"  %old = load {sums}, {local} %c, align 4\n"
            f"  %new = call {sums} @llvm.amdgcn.{name}"
            f"({operand} %right, {operand} %left, {sums} %old{flags})\n"
            f"  store {sums} %new, {local} %c, align 4\n  ret i32 0\n}}\n"
        )
    return "".join(functions)


def _rocm_module(
    functions: Sequence[tirx.PrimFunc], target: GpuTarget
) -> tuple[tvm_ffi.Module, bytes]:
    calls = set(MATH_CALL.findall("".join(function.script() for function in functions)))
    name = target.architecture.removeprefix("gfx")
    isa = int(name[:-2]) * 1000 + int(name[-2], 16) * 100 + int(name[-1], 16)
    dot4 = _DOT4_ON_CDNA if target.gpu.matrix_unit is MFMA else _DOT4_ON_RDNA
    shared = string.Template(prelude("ll")).substitute(isa=isa, dot4=dot4)
    objects: list[bytes] = []

    def keep(code: bytes) -> bytes:
        objects.append(bytes(code))
        return code

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "prelude.ll")).write_text(
            shared + _matrix_products(target.gpu) + "".join(_rocm_math(*c) for c in calls)
        )
        needs_library = any(name not in _INSTRUCTIONS for name, _ in calls)
        libraries = [str(path), *[_MATH_LIBRARY.find()] * needs_library]
        options = {"kind": "rocm", "mcpu": target.architecture, "mtriple": "amdgcn-amd-amdhsa-hcc"}
        options["thread_warp_size"] = target.gpu.wavefront  # type: ignore[assignment]
        with (
            callbacks(
                tvm_callback_rocm_bitcode_path=lambda: libraries, tvm_callback_rocm_link=keep
            ),
            _without_rocm_chatter(),
        ):
            return generate(functions, tvm.target.Target(options)), objects[0]


class RocmTarget(GpuTarget):
    kind = "rocm"
    architectures: ClassVar[dict[str, Gpu]] = {
        "gfx942": _CDNA,
        "gfx90a": dataclasses.replace(_CDNA, flushes_float16=True),
        "gfx950": _CDNA,
        "gfx1100": Gpu(wavefront=32, matrix_unit=WMMA_3, shared_bytes=64 << 10),
        "gfx1201": Gpu(wavefront=32, matrix_unit=WMMA_4, shared_bytes=64 << 10),
    }
    tools = (_LLD, _MATH_LIBRARY)

    def image(self, functions: Sequence[tirx.PrimFunc]) -> bytes:
        return _LLD.run(["--no-undefined", "-shared"], _rocm_module(functions, self)[1], "o")

    def assembly(self, functions: Sequence[tirx.PrimFunc]) -> str:
        return _rocm_module(functions, self)[0].inspect_source("asm")
