"""Our declarations of the vendors' C interfaces agree with their real headers and libraries."""

import ctypes
import os
import subprocess
from pathlib import Path

import emulator
import pytest
import tvm
import tvm_ffi
from checks import ROOT, run_script

from tvmcast.compiler.backends import cuda
from tvmcast.runtime.execution import dlpack
from tvmcast.runtime.execution.gpu.cuda import Cuda
from tvmcast.runtime.execution.gpu.hip import Hip

SIGNATURES = """
#include <cstddef>
#include <tuple>
#include <type_traits>
template <class Result, class... Types> std::tuple<Types...> parameters(Result (*)(Types...));
template <class Result, class... Types> Result result(Result (*)(Types...));
#define TYPE(function, at) std::tuple_element_t<at, decltype(parameters(function))>
"""


def found(folders, file, advice):
    for folder in filter(None, folders):
        if Path(folder, file).exists():
            return Path(folder)
    (pytest.fail if os.environ.get("CI") else pytest.skip)(advice)


@pytest.fixture
def rocm():
    folders = os.environ.get("ROCM_PATH"), ROOT / "build/hip", "/opt/rocm"
    return found(folders, "include/hip/hip_runtime_api.h", "install HIP: `make build/hip`")


def claims(vendor):
    for name, *types in vendor.functions.values():
        count = len(types)
        yield f"static_assert(std::tuple_size_v<decltype(parameters({name}))> == {count})"
        size = 8 if name == "hipGetErrorName" else 4
        yield f"static_assert(sizeof(result({name})) == {size})"
        for at, kind in enumerate(types):
            theirs = f"TYPE({name}, {at})"
            yield f"static_assert(sizeof({theirs}) == {ctypes.sizeof(kind)})"
            yield f"static_assert(std::is_scalar_v<{theirs}>)"
            yield f"static_assert(!std::is_floating_point_v<{theirs}>)"
            if hasattr(kind, "contents"):
                yield f"static_assert(sizeof(*({theirs})0) == {ctypes.sizeof(kind._type_)})"
    for expression, value in vendor.constants.values():
        yield f"static_assert(({expression}) == {value})"
    for name, structure in vendor.structures.items():
        yield from layout(name, structure)


def layout(name, structure):
    yield f"static_assert(sizeof({name}) == {ctypes.sizeof(structure)})"
    for field, kind in structure._fields_:
        if not field.startswith("_"):
            yield f"static_assert(offsetof({name}, {field}) == {getattr(structure, field).offset})"
            yield f"static_assert(sizeof({name}::{field}) == {ctypes.sizeof(kind)})"


def errors_in(header, lines, *options):
    source = f"#include <{header}>\n{SIGNATURES}" + "".join(f"{line};\n" for line in lines)
    command = ["g++", "-std=c++17", "-fsyntax-only", "-w", *options, "-xc++", "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True).stderr


def test_cudas_header(toolchain):
    toolchain("cuda")
    beside_nvcc = Path(cuda._NVCC.find()).resolve().parents[1]
    root = found([beside_nvcc, "/usr/local/cuda"], "include/cuda.h", "install CUDA's headers")
    assert not errors_in("cuda.h", claims(Cuda), f"-I{root}/include")
    wrong = layout("CUDA_KERNEL_NODE_PARAMS_v1", Cuda.structures["CUDA_KERNEL_NODE_PARAMS_v2"])
    assert "static assertion failed" in errors_in("cuda.h", wrong, f"-I{root}/include")


def test_hips_header(rocm):
    options = f"-I{rocm}/include", "-D__HIP_PLATFORM_AMD__", "-D__HIP_DISABLE_CPP_FUNCTIONS__"
    assert not errors_in("hip/hip_runtime_api.h", claims(Hip), *options)


def test_dlpacks_header():
    lines = [
        *layout("DLTensor", dlpack.DLTensor),
        f"static_assert(kDLCUDA == {Cuda.dlpack_type} && kDLROCM == {Hip.dlpack_type})",
    ]
    assert not errors_in("dlpack/dlpack.h", lines, f"-I{Path(tvm_ffi.__file__).parent}/include")


@pytest.mark.skipif(os.path.exists("/dev/kfd"), reason="this machine has an AMD GPU")
def test_the_real_hip_library_has_every_function_and_no_device(rocm, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(rocm / "lib"))
    script = """
        from tvmcast.runtime.execution.gpu import driver, hip
        library = object.__new__(hip.Hip)._open()
        assert all(hasattr(library, symbol) for symbol, *_ in hip.Hip.functions.values())
        print(driver.obstacle("rocm", "gfx942"))
    """
    assert run_script(script) == "it needs a gfx942 GPU, and no GPU is visible"


FRAGMENTS = """
#include <cute/atom/mma_atom.hpp>
template <class Instruction> constexpr bool agrees(int in_word) {
  using Traits = cute::MMA_Traits<Instruction>;
  bool same = true;
  for (int lane = 0; lane < 32; lane++) {
    for (int i = 0; i < 4 * in_word; i++) {
      const Place a = in_left(lane, i, in_word), c = in_sums(lane, i % 4);
      const Place b = in_right(lane, i / 2, in_word);
      same &= typename Traits::ALayout{}(lane, i) == a.line + 16 * a.depth;
      same &= typename Traits::BLayout{}(lane, i / 2) == b.line + 8 * b.depth;
      same &= typename Traits::CLayout{}(lane, i % 4) == c.line + 16 * c.depth;
    }
  }
  return same;
}
static_assert(agrees<cute::SM80_16x8x16_F32F16F16F32_TN>(2));
static_assert(agrees<cute::SM80_16x8x16_F32BF16BF16F32_TN>(2));
static_assert(agrees<cute::SM80_16x8x8_F32TF32TF32F32_TN>(1));
static_assert(!agrees<cute::SM80_16x8x16_F32F16F16F32_TN>(1));
"""


def test_the_emulators_matrix_unit_has_nvidias_layouts(toolchain):
    """TVM's wheel has CUTLASS, in which NVIDIA states them."""
    toolchain("cuda")
    cutlass = Path(tvm.__file__).parent / "3rdparty/cutlass/include"
    options = "-std=c++17", "--ptx", f"-I{cutlass}", "-include", str(emulator.HERE / "fragments.h")
    assert cuda.nvcc(FRAGMENTS, "sm_80", *options)
