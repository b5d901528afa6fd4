"""Builds scheduled kernels with LLVM."""

import errno
import os
import resource
import threading
from collections import OrderedDict
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import ir, tirx
from tvm.target import Target

from tvmcast.compiler import code_cache
from tvmcast.compiler.backends import stock_tir
from tvmcast.passes.ir.graph import Graph
from tvmcast.passes.ir.table import OPS, Fusion
from tvmcast.runtime.artifact import cache
from tvmcast.runtime.core.cores import usable_cores

_CACHED_UNITS = 4096
_MOST_IN_UNIT = 16
_MOST_BUILDERS = 8
_HEADERS = 64 << 10
_PACKED_PARAMETERS = {"self": "handle", "args": "handle", "count": "int32", "result": "handle"}
_ANY_VALUE = 15
"""The field of `tvm_struct_get` that holds a packed argument's value."""


class Unit(NamedTuple):
    """The kernels of one LLVM module, which are built and cached together."""

    names: tuple[str, ...]
    runs_once: bool
    """Whether only `prepare` calls them, so that short code matters more than fast code."""


class BuiltUnit(NamedTuple):
    code: bytes | tvm_ffi.Module
    """An object file, or a module that has been compiled in memory."""
    parallel: list[str]
    """The kernels that have parallel loops."""


_built: OrderedDict[tuple[str, bool], BuiltUnit] = OrderedDict()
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


def _with_packed_entry(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Makes a function of integers callable through TVM's FFI.

    `MakePackedAPI` would also check each argument's type, which takes LLVM longer than a small
    kernel does. The only caller is our own bytecode.
    """
    entry = [tirx.Var(name, kind) for name, kind in _PACKED_PARAMETERS.items()]
    arguments = [
        tirx.Bind(var, tirx.tvm_struct_get(entry[1], at, _ANY_VALUE, "int64"))
        for at, var in enumerate(function.params)
    ]
    packed = tirx.PrimFunc(entry, tirx.SeqStmt([*arguments, function.body]), ir.PrimType("int32"))
    symbol = f"__tvm_ffi_{function.attrs['global_symbol']}"
    return packed.with_attr({"global_symbol": symbol, "calling_conv": ir.CallingConv.C_PACKED_FUNC})


def llvm_module(functions: Sequence[tirx.PrimFunc], target: Target) -> tvm_ffi.Module:
    """Generates optimised LLVM IR for scheduled kernels. Ours need no further lowering."""
    packed = {str(each.attrs["global_symbol"]): _with_packed_entry(each) for each in functions}
    for callee in (x.attrs["tvmcast.callee"] for x in functions if "tvmcast.callee" in x.attrs):
        packed[str(callee.attrs["global_symbol"])] = stock_tir.for_cpu(callee, target)
    return tvm.get_global_func("target.build.llvm")(tvm.IRModule(packed), target)


def units(kernels: Mapping[str, Graph], run_once: Container[str]) -> list[Unit]:
    """Gives each heavy kernel a unit of its own, and gathers the others. The heavy ones lead.

    To set up a module takes longer than to build a light kernel, but other graphs can only reuse a
    whole unit.
    """
    found: list[Unit] = []
    light: dict[bool, list[str]] = {False: [], True: []}
    for name, graph in sorted(kernels.items()):
        if any(OPS[n.op].fusion is Fusion.ANCHOR for n in graph.nodes() if n.args):
            found.append(Unit((name,), name in run_once))
        else:
            light[name in run_once].append(name)
    for runs_once, names in light.items():
        for at in range(0, len(names), _MOST_IN_UNIT):
            found.append(Unit(tuple(names[at : at + _MOST_IN_UNIT]), runs_once))
    return found


def _build(functions: Mapping[str, tirx.PrimFunc], target: Target, in_memory: bool) -> BuiltUnit:
    module = llvm_module(list(functions.values()), target)
    if in_memory:
        # Machine code is generated at the first look-up: let that happen on this thread.
        module.get_function(next(iter(functions)))
    parallel = [name for name, each in functions.items() if each.attrs["tvmcast.parallel"]]
    return BuiltUnit(module if in_memory else written(module, "o"), parallel)


def _from_disk(key: str) -> BuiltUnit | None:
    found = cache.load(key)
    return found and BuiltUnit(bytes(found.sections["object"]), found.manifest["parallel"])


def build_units(
    units: Sequence[Unit],
    schedule: Callable[[str, bool], tirx.PrimFunc],
    target: Target,
    target_key: str,
    in_memory: bool,
    on_built: Callable[[int], object],
) -> list[BuiltUnit]:
    """Schedules and builds each unit that is neither in this process nor in the disk cache.

    LLVM runs on other threads, which keeps every core busy and leaves this one open to Ctrl-C.
    """
    keys = {unit: code_cache.key_for(target_key, "object", unit) for unit in units}
    built: dict[Unit, BuiltUnit] = {}
    pending: dict[Unit, Future[BuiltUnit]] = {}
    uses_disk = not in_memory and not code_cache.is_watched()
    builders = ThreadPoolExecutor(min(usable_cores(), _MOST_BUILDERS))
    try:
        for unit, key in keys.items():
            if known := _built.get((key, in_memory)) or (uses_disk and _from_disk(key)):
                built[unit] = known
                on_built(len(unit.names))
            else:
                functions = {name: schedule(name, unit.runs_once) for name in unit.names}
                pending[unit] = builders.submit(_build, functions, target, in_memory)
                count = len(functions)
                pending[unit].add_done_callback(lambda _, n=count: on_built(n))  # type: ignore[misc]
        for unit, future in pending.items():
            code, parallel = built[unit] = future.result()
            if uses_disk:
                cache.store(keys[unit], {"parallel": parallel}, {"object": [code]})
    finally:
        builders.shutdown(cancel_futures=True)
    with _built_lock:
        for unit, key in keys.items():
            _built[key, in_memory] = built[unit]
            _built.move_to_end((key, in_memory))
        while len(_built) > _CACHED_UNITS:
            _built.popitem(last=False)
    return [built[unit] for unit in units]
