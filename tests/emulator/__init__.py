"""A CUDA driver that runs kernels on the CPU, under TVM's real CUDA runtime."""

import ctypes
import functools
import os
import struct
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
EMPTY_FAT_BINARY = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 0)


@functools.cache
def _folder():
    """Holds the emulator under the names of both of NVIDIA's libraries."""
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "versions").write_text("libcudart.so.13 { global: cuda*; };")
    for arguments in (
        ["-O2", HERE / "driver.cpp", "-Wl,--version-script=versions", "-o", "libcudart.so.13"],
        ["-Wl,--no-as-needed,-rpath,$ORIGIN", "libcudart.so.13", "-o", "libcuda.so.1"],
    ):
        command = ["g++", "-std=c++17", "-shared", "-fPIC", f"-Wl,-soname,{arguments[-1]}"]
        subprocess.run([*command, *arguments], cwd=folder.name, check=True)
    return folder


def environment():
    """For another process to find the emulator in."""
    return {"LD_LIBRARY_PATH": _folder().name, "EMULATOR_HEADERS": str(HERE)}


@functools.cache
def install():
    os.environ["EMULATOR_HEADERS"] = str(HERE)
    names = ("libcuda.so.1", "libcudart.so.13")
    return [ctypes.CDLL(str(Path(_folder().name, name)), ctypes.RTLD_GLOBAL) for name in names][1]


def counter(name):
    return ctypes.c_int64.in_dll(install(), f"emulator_{name}").value
