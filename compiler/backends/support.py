"""The little native code that is not a kernel. It is LLVM IR, so that it needs no C compiler."""

import ctypes
import functools
import platform
import re
import string
from importlib import resources

import tvm
import tvm_ffi
from tvm.target import Target, codegen

from tvmcast.runtime.execution import native, threads

_PAUSE = {
    "x86_64": ("declare void @llvm.x86.sse2.pause()", "call void @llvm.x86.sse2.pause()"),
    "aarch64": ("declare void @llvm.aarch64.hint(i32)", "call void @llvm.aarch64.hint(i32 1)"),
}


def module(name: str, target: Target, architecture: str) -> tvm_ffi.Module:
    empty = tvm.get_global_func("codegen.LLVMModuleCreate")(str(target), "empty")
    # The module's flags hold the target, and with it the ABI.
    header = re.findall(r"^(?:target |!).*$", empty.inspect_source("ll"), re.MULTILINE)
    declaration, pause = _PAUSE.get(architecture, ("", ""))
    template = resources.files(__package__).joinpath(f"{name}.ll").read_text()
    source = string.Template(template).substitute(
        header="\n".join(header), pause_declaration=declaration, pause=pause
    )
    return native.load(source.encode(), "ll")


def _for_host(name: str) -> tvm_ffi.Module:
    target = Target({"kind": "llvm", "mtriple": codegen.llvm_get_system_triple()})
    return module(name, target, platform.machine())


def install_thread_pool() -> None:
    if not threads.is_installed():
        threads.install(_for_host("thread_pool"))


@functools.cache
def device_identity() -> int:
    """The address of the function that `tvmcast.runtime.device.patches` gives PyTorch."""
    code, address = _for_host("device_identity"), ctypes.c_int64()
    code["tvmcast_device_identity"](ctypes.addressof(address))
    # PyTorch holds the address until the process ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(code))
    return address.value
