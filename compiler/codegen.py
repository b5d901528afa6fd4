"""Builds scheduled kernels with LLVM, and links them under a Relax VM executable."""

import platform
import re
import string
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import relax, tirx

from tvmcast.compiler.targets import CpuTarget, resolve
from tvmcast.passes.cpu.schedule import schedule
from tvmcast.passes.graph import Graph
from tvmcast.runtime import threads
from tvmcast.runtime.executable import Plan

_CACHED_KERNELS = 1024
_MOST_BUILDERS = 8
_PAUSE = {
    "x86_64": ("declare void @llvm.x86.sse2.pause()", "call void @llvm.x86.sse2.pause()"),
    "aarch64": ("declare void @llvm.aarch64.hint(i32)", "call void @llvm.aarch64.hint(i32 1)"),
}


class BuiltKernel(NamedTuple):
    function: tirx.PrimFunc
    module: tvm_ffi.Module

    @property
    def is_parallel(self) -> bool:
        return bool(self.function.attrs["tvmcast.parallel"])


_built: OrderedDict[tuple[str, str], BuiltKernel] = OrderedDict()


def _install_thread_pool() -> None:
    empty = tvm.get_global_func("codegen.LLVMModuleCreate")(
        str(resolve("llvm").tvm_target), "empty"
    )
    header = re.findall(r"^target .*$", empty.inspect_source("ll"), re.MULTILINE)
    declaration, pause = _PAUSE.get(platform.machine(), ("", ""))
    template = resources.files("tvmcast.compiler").joinpath("thread_pool.ll").read_text()
    source = string.Template(template).substitute(
        header="\n".join(header), pause_declaration=declaration, pause=pause
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "thread_pool.ll")
        path.write_text(source)
        threads.install(tvm_ffi.load_module(str(path)))


def _build(name: str, function: tirx.PrimFunc, target: CpuTarget) -> BuiltKernel:
    """The rules emit final loops, vectors and intrinsics, so only the entry point is missing."""
    module = tvm.IRModule({name: function.with_attr("target", target.tvm_target)})
    module = tirx.transform.MakePackedAPI()(module)
    library = tvm.get_global_func("target.build.llvm")(module, target.tvm_target)
    if target.obstacle is None:
        # Machine code is generated at the first look-up: let that happen on this thread.
        library.get_function(name)
    return BuiltKernel(function, library)


def build_kernels(
    kernels: Mapping[str, Graph], target: CpuTarget, on_built: Callable[[], object]
) -> dict[str, BuiltKernel]:
    """Builds each kernel that this process has not built yet, as a module of its own.

    LLVM runs on other threads, which keeps every core busy and leaves this one open to Ctrl-C.
    """
    if not threads.is_installed():
        _install_thread_pool()
    built: dict[str, BuiltKernel] = {}
    pending: dict[str, Future[BuiltKernel]] = {}
    builders = ThreadPoolExecutor(min(threads.usable_cores(), _MOST_BUILDERS))
    try:
        for name, graph in kernels.items():
            if known := _built.get((name, target.name)):
                built[name] = known
                on_built()
            else:
                function = schedule(name, graph, target.machine)
                pending[name] = builders.submit(_build, name, function, target)
                pending[name].add_done_callback(lambda _: on_built())
        built.update((name, future.result()) for name, future in pending.items())
    finally:
        builders.shutdown(cancel_futures=True)
    for name, kernel in built.items():
        _built.pop((name, target.name), None)
        _built[name, target.name] = kernel
    while len(_built) > _CACHED_KERNELS:
        _built.popitem(last=False)
    return built


def link(plans: Mapping[str, Plan], kernels: Mapping[str, BuiltKernel]) -> tvm_ffi.Module:
    builder = relax.ExecBuilder()
    for name, plan in plans.items():
        with builder.function(name, num_inputs=1):
            for kernel, positions in plan.calls:
                builder.emit_call(kernel, [builder.r(0), *map(builder.imm, positions)])
            builder.emit_ret(builder.r(0))
    library = builder.get().mod
    for built in kernels.values():
        library.import_module(built.module)
    return library
