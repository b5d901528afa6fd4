"""A driver for both vendors that runs kernels on the CPU."""

import contextlib
import ctypes
import functools
import os
import struct
import subprocess
import tempfile
from pathlib import Path

from tvmcast.compiler.backends import cuda, rocm, targets
from tvmcast.runtime.execution.gpu import driver

HERE = Path(__file__).parent
EMPTY_FAT_BINARY = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 0)


@functools.cache
def _folder():
    """Holds the emulator under the names of both vendors' libraries."""
    folder = tempfile.TemporaryDirectory()
    command = ["g++", "-std=c++17", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(
        [*command, HERE / "driver.cpp", "-o", "libcuda.so.1"], cwd=folder.name, check=True
    )
    Path(folder.name, "libamdhip64.so.7").symlink_to("libcuda.so.1")
    return folder


def environment():
    """For another process to find the emulator in."""
    return {"LD_LIBRARY_PATH": _folder().name, "EMULATOR_HEADERS": str(HERE)}


@functools.cache
def install():
    os.environ["EMULATOR_HEADERS"] = str(HERE)
    # With the library loaded, its name finds it.
    driver.VENDORS["rocm"].libraries = lambda _: ["libcuda.so.1"]
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ctypes.CDLL(str(Path(_folder().name, "libcuda.so.1")), ctypes.RTLD_GLOBAL)


def _as_source(target, functions):
    return EMPTY_FAT_BINARY + cuda.cuda_source(functions).encode() + b"\0"


def stand_in_for(name, monkeypatch):
    """Builds for this target give only C, from the TIR that its code generator would get."""
    install()
    target = targets.resolve(name)
    monkeypatch.setenv("TVMCAST_CACHE_MB", "0")
    monkeypatch.setenv("EMULATOR_WAVEFRONT", str(target.gpu.wavefront))
    monkeypatch.setenv("EMULATOR_FLUSHES_FLOAT16", str(int(name == "rocm:gfx90a")))
    for kind in (cuda.CudaTarget, rocm.RocmTarget):
        monkeypatch.setattr(kind, "missing_tools", lambda _: None)
        monkeypatch.setattr(kind, "image", _as_source)
    for gpu in driver.gpus("rocm") if target.kind == "rocm" else ():
        monkeypatch.setattr(gpu, "architecture", target.architecture)


def variable(name):
    return ctypes.c_int64.in_dll(install(), f"emulator_{name}")


@contextlib.contextmanager
def counting(*names):
    """Gives a dict that will hold how much each counter grew."""
    before, grown = [variable(name).value for name in names], {}
    yield grown
    grown.update((name, variable(name).value - old) for name, old in zip(names, before))
