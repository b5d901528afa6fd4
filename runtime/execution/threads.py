"""The process's CPU threads. Their native half is `compiler/backends/thread_pool.ll`.

Each call has a team, with an equal share of the threads among the calls that are running. Alone on
the main thread of a process that has PyTorch loaded, its team is PyTorch's own OpenMP workers, so
that two pools never spin against each other. OpenMP would start new workers for another calling
thread or another count, and hangs after a fork, so all other teams draw on one set of helpers.
"""

import atexit
import ctypes
import functools
import mmap
import os
import queue
import sys
import threading
from pathlib import Path
from typing import Any

import tvm_ffi

from tvmcast.runtime.core.cores import default_threads, within_quota
from tvmcast.runtime.errors import ArgumentError

MOST_THREADS = 4096
_CHUNKS_PER_THREAD = 16
_ACTIVE, _THREADS, _CHUNKS, _COUNTERS, _LINE = 0, 1, 7, 32, 16
_FORKED_WITHOUT_EXEC = 0x40

_requested: int | None = None
_native: dict[str, Any] = {}
_install_lock = threading.Lock()


def set_num_threads(count: int | None) -> None:
    """Sets how many threads compiled models use. `None` follows `torch.get_num_threads()`."""
    global _requested
    if count is not None and (type(count) is not int or not 1 <= count <= MOST_THREADS):
        raise ArgumentError(
            f"the thread count must be None or an int from 1 to {MOST_THREADS}, got {count!r}"
        )
    _requested = count


def get_num_threads() -> int:
    """How many threads compiled models use."""
    if _requested is not None:
        return _requested
    torch = sys.modules.get("torch")
    return min(within_quota(torch.get_num_threads()) if torch else default_threads(), MOST_THREADS)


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
    """What one call shares with its workers."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        # Only the pages that its threads use take room.
        memory = mmap.mmap(-1, 8 * (_COUNTERS + _LINE * MOST_THREADS), mmap.MAP_PRIVATE)
        self.words = memoryview(memory).cast("q")
        self.words[_THREADS] = 1
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.invited: set[int] = set()
        """The places in it that a helper has yet to take."""


class _Pool:
    def __init__(self) -> None:
        self.teams, self._is_closed = [_Team()], False
        self._helpers: list[threading.Thread] = []
        self._hiring, self._main = threading.Lock(), threading.main_thread().ident
        self._places = queue.SimpleQueue[tuple[_Team, int] | None]()
        self._openmp = [
            0 if was_forked() else _loaded_symbol("libtorch_cpu.so", name)
            for name in ("GOMP_parallel", "omp_get_thread_num")
        ]

    def run(self, function: tvm_ffi.Function, table: int, head: Any, most_chunks: int) -> None:
        every, idle = get_num_threads(), [x for x in self.teams if not x.lock.locked()]
        threads = 1 if self._is_closed else max(every // (1 + len(self.teams) - len(idle)), 1)
        if not idle:
            self.teams.append(team := _Team())
        # Only `with` leaves no gap for Ctrl-C. A caller that loses the race for it waits one call.
        with (team := idle[0] if idle else team).lock:
            chunks = min(threads * _CHUNKS_PER_THREAD, most_chunks) if threads > 1 else 1
            head[0] = bits = (chunks - 1).bit_length()
            team.words[_THREADS], team.words[_CHUNKS] = threads, 1 << bits
            try:
                team.words[_ACTIVE] = 1
                if self._openmp[0] and threads == every > 1 and threading.get_ident() == self._main:
                    _native["run"](team.address, *self._openmp, function, table)
                else:
                    if threads > 1:
                        self._invite(team, threads, every - 1)
                    _native["run"](team.address, 0, 0, function, table)
            finally:
                team.words[_ACTIVE] = 0

    def _invite(self, team: _Team, threads: int, helpers: int) -> None:
        with self._hiring:
            while len(self._helpers) < helpers and not self._is_closed:
                name = f"tvmcast-{len(self._helpers) + 1}"
                (helper := threading.Thread(target=self._help, name=name, daemon=True)).start()
                self._helpers.append(helper)
        for place in set(range(1, threads)) - team.invited:
            try:
                team.invited.add(place)
            finally:
                self._places.put((team, place))

    def _help(self) -> None:
        while job := self._places.get():
            team, place = job
            team.invited.discard(place)
            _native["serve"](team.address, place)

    def close(self) -> None:
        """Stops the helpers, at exit. Any later call runs alone.

        Python ends a thread that returns from native code during its shutdown, which aborts.
        """
        with self._hiring:
            self._is_closed = True
        for _ in self._helpers:
            self._places.put(None)
        for helper in self._helpers:
            helper.join()


_pool, _solo = _Pool(), _Team()


def _start_afresh() -> None:
    global _pool, _install_lock
    was_forked.cache_clear()
    _pool, _install_lock = _Pool(), threading.Lock()


os.register_at_fork(after_in_child=_start_afresh)
atexit.register(lambda: _pool.close())


def run(function: tvm_ffi.Function, table: int, head: Any, most_chunks: int) -> None:
    """Calls `function(table)`. `head[0]` is the word that tells its loops how they are cut."""
    if most_chunks > 1:
        _pool.run(function, table, head, most_chunks)
    else:
        _native["run"](_solo.address, 0, 0, function, table)
