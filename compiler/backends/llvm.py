"""Builds scheduled kernels with LLVM."""

import errno
import os
import resource
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from tvmcast.runtime.core.cores import usable_cores

_CACHED_KERNELS = 4096
_MOST_BUILDERS = 8
_HEADERS = 64 << 10


Key = tuple[str, str]
"""A kernel's name, and its target's key."""


class BuiltKernel(NamedTuple):
    code: bytes | tvm_ffi.Module
    """An object file, or a module that has been compiled in memory."""
    is_parallel: bool


_built: OrderedDict[tuple[Key, bool], BuiltKernel] = OrderedDict()
_built_lock = threading.Lock()
os.register_at_fork(after_in_child=_built_lock._at_fork_reinit)  # type: ignore[attr-defined]


def written(module: tvm_ffi.Module, suffix: str) -> bytes:
    """The module as a file's bytes. LLVM ends the process if a write fails, so no disk is used."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    # An object file is smaller than its LLVM text, and bytecode than its listing.
    if limit >= 0 and limit < _HEADERS + len(
        module.inspect_source() if suffix == "o" else module["as_text"]()
    ):
        raise OSError(errno.EFBIG, f"this process may write files of only {limit:,} bytes")
    with open(os.memfd_create("code"), "rb") as file:
        module.write_to_file(f"/proc/self/fd/{file.fileno()}", suffix)
        return file.read()


def llvm_module(function: tirx.PrimFunc, target: Target) -> tvm_ffi.Module:
    """The rules emit final loops, vectors and intrinsics, so only the entry point is missing."""
    name = str(function.attrs["global_symbol"])
    module = tirx.transform.MakePackedAPI()(
        tvm.IRModule({name: function.with_attr("target", target)})
    )
    return tvm.get_global_func("target.build.llvm")(module, target)


def _build(function: tirx.PrimFunc, target: Target, in_memory: bool) -> BuiltKernel:
    module = llvm_module(function, target)
    if in_memory:
        # Machine code is generated at the first look-up: let that happen on this thread.
        module.get_function(str(function.attrs["global_symbol"]))
    code = module if in_memory else written(module, "o")
    return BuiltKernel(code, bool(function.attrs["tvmcast.parallel"]))


def build_kernels(
    kernels: Mapping[Key, Callable[[], list[tirx.PrimFunc]]],
    target: Target,
    in_memory: bool,
    on_built: Callable[[], object],
) -> list[BuiltKernel]:
    """Schedules and builds each kernel whose key this process has not built yet, on its own.

    LLVM runs on other threads, which keeps every core busy and leaves this one open to Ctrl-C.
    """
    built: dict[Key, BuiltKernel] = {}
    pending: dict[Key, Future[BuiltKernel]] = {}
    builders = ThreadPoolExecutor(min(usable_cores(), _MOST_BUILDERS))
    try:
        for key, schedule in kernels.items():
            if known := _built.get((key, in_memory)):
                built[key] = known
                on_built()
            else:
                pending[key] = builders.submit(_build, schedule()[0], target, in_memory)
                pending[key].add_done_callback(lambda _: on_built())
        built.update((key, future.result()) for key, future in pending.items())
    finally:
        builders.shutdown(cancel_futures=True)
    with _built_lock:
        for key, kernel in built.items():
            _built[key, in_memory] = kernel
            _built.move_to_end((key, in_memory))
        while len(_built) > _CACHED_KERNELS:
            _built.popitem(last=False)
    return [built[key] for key in kernels]
