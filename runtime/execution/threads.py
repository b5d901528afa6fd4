"""The process's one team of CPU threads. Its native half is `compiler/backends/thread_pool.ll`.

On the main thread of a process that has PyTorch loaded, the team is made of PyTorch's own OpenMP
workers, so that two pools never spin against each other. OpenMP would start a new set of workers
for every other calling thread, and hangs after a fork, so those callers share helper threads.
A call that finds the team busy runs on its own thread alone.
"""

import atexit
import ctypes
import functools
import os
import queue
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

from tvmcast.runtime.core.cores import usable_cores, within_quota
from tvmcast.runtime.errors import ArgumentError

PARALLEL_SLOTS = 256
"""Every parallel loop has this many iterations, among which the kernel spreads its work evenly."""

_CHUNKS_PER_THREAD = 16
_ACTIVE, _THREADS, _CHUNKS, _COUNTERS, _LINE = 0, 1, 7, 32, 16
_FORKED_WITHOUT_EXEC = 0x40

_requested: int | None = None
_native: dict[str, Any] = {}
_install_lock = threading.Lock()


def set_num_threads(count: int | None) -> None:
    """Sets how many threads compiled models use. `None` follows `torch.get_num_threads()`."""
    global _requested
    if count is not None and (type(count) is not int or not 1 <= count <= PARALLEL_SLOTS):
        raise ArgumentError(
            f"the thread count must be None or an int from 1 to {PARALLEL_SLOTS}, got {count!r}"
        )
    _requested = count


def get_num_threads() -> int:
    """How many threads compiled models use."""
    if _requested is not None:
        return _requested
    torch = sys.modules.get("torch")
    return min(within_quota(torch.get_num_threads()) if torch else usable_cores(), PARALLEL_SLOTS)


def _loaded_symbol(library: str, name: str) -> int:
    """The address of `name` in a library that is already loaded or in its dependencies, or 0."""
    try:
        function = getattr(ctypes.CDLL(library, mode=os.RTLD_NOLOAD), name)
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def is_installed() -> bool:
    return bool(_native)


def install(pool: tvm_ffi.Module) -> None:
    """Routes the parallel loops of every kernel that is loaded from now on through `pool`."""
    with _install_lock:
        if _native:
            return
        launch = ctypes.c_void_p()
        stock = _loaded_symbol("libtvm_runtime.so", "TVMBackendParallelLaunch")
        pool["tvmcast_pool_install"](stock, ctypes.addressof(launch))
        tvm_ffi.LIB.TVMFFIEnvModRegisterContextSymbol(b"__TVMBackendParallelLaunch", launch)
        # Kernels hold the launcher's address until the process ends, so it must never be unloaded.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))
        _native.update(run=pool["tvmcast_pool_run"], serve=pool["tvmcast_pool_serve"])


@functools.cache
def was_forked() -> bool:
    """Whether this process is a fork. Linux knows, even if that was before our import."""
    try:
        flags = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]
    except OSError:
        return True
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


class _Team:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        size = _COUNTERS + _LINE * PARALLEL_SLOTS
        spare = np.zeros(size + _LINE, np.int64)
        self.words = spare[-spare.ctypes.data // 8 % _LINE :][:size]
        self.words[_THREADS] = 1
        self.address = self.words.ctypes.data
        self.helpers: list[tuple[threading.Thread, queue.SimpleQueue[bool]]] = []
        self.openmp = [
            0 if was_forked() else _loaded_symbol("libtorch_cpu.so", name)
            for name in ("GOMP_parallel", "omp_get_thread_num")
        ]

    def run(self, function: tvm_ffi.Function, operand: int, threads: int) -> None:
        self.words[_THREADS] = threads
        # A power of two, so that the chunks divide the slots evenly.
        chunks = 1 << (threads * _CHUNKS_PER_THREAD - 1).bit_length()
        self.words[_CHUNKS] = min(chunks, PARALLEL_SLOTS)
        try:
            self.words[_ACTIVE] = 1
            if self.openmp[0] and threading.current_thread() is threading.main_thread():
                _native["run"](self.address, *self.openmp, function, operand)
            else:
                self._wake_helpers(threads - 1)
                _native["run"](self.address, 0, 0, function, operand)
        finally:
            self.words[_ACTIVE] = 0

    def _wake_helpers(self, count: int) -> None:
        while len(self.helpers) < count:
            calls, number = queue.SimpleQueue[bool](), len(self.helpers) + 1
            helper = threading.Thread(
                target=self._help, args=(calls, number), name=f"tvmcast-{number}", daemon=True
            )
            helper.start()
            self.helpers.append((helper, calls))
        for _, calls in self.helpers[:count]:
            if calls.empty():
                calls.put(True)

    def _help(self, calls: queue.SimpleQueue[bool], number: int) -> None:
        while calls.get():
            _native["serve"](self.address, number)

    def disband(self) -> None:
        """Stops the helper threads, at exit.

        Python ends a thread that returns from native code during its shutdown, which aborts.
        """
        # Never released, so that any later call runs alone.
        self.lock.acquire()
        for helper, calls in self.helpers:
            calls.put(False)
            helper.join()


_team, _solo = _Team(), _Team()


def _start_afresh() -> None:
    global _team, _install_lock
    was_forked.cache_clear()
    _team, _install_lock = _Team(), threading.Lock()


os.register_at_fork(after_in_child=_start_afresh)
atexit.register(lambda: _team.disband())


def run(function: tvm_ffi.Function, operand: int, parallel: bool) -> None:
    """Calls `function(operand)`, with the team at hand if it has `parallel` loops."""
    threads = get_num_threads() if parallel else 1
    if threads > 1 and not _team.lock.locked():
        # Only `with` leaves no gap for Ctrl-C. A caller that loses the race for it waits one call.
        with _team.lock:
            _team.run(function, operand, threads)
    else:
        _native["run"](_solo.address, 0, 0, function, operand)
