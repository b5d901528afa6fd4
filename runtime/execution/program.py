"""A program, which a build makes and an artifact stores, and an instance that runs it."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from tvmcast.runtime.execution.arrays import Array, on_host
from tvmcast.runtime.execution.cpu import CodeInMemory, CpuRunner, LinkedCode
from tvmcast.runtime.execution.generic import GenericCode, GenericRunner
from tvmcast.runtime.execution.gpu.code import GpuCode
from tvmcast.runtime.execution.gpu.driver import Gpu
from tvmcast.runtime.execution.gpu.runner import GpuRunner, default_gpu
from tvmcast.runtime.execution.gpu.tensor import GpuTensor
from tvmcast.runtime.execution.memory import Scratch
from tvmcast.runtime.execution.plan import Plan, Timings

Code = LinkedCode | CodeInMemory | GpuCode | GenericCode
Timer = Callable[["Instance", str, Mapping[str, int], Sequence[int]], None]
TIMER = ContextVar[Timer | None]("timer", default=None)
"""If it is set, it runs each function in the instance's place."""


@dataclass(frozen=True, eq=False)
class Constant:
    """A prepared weight in the host's memory. Functions that read the same one share it."""

    address: int
    owner: object
    """Keeps that memory alive."""


@dataclass(frozen=True)
class Function:
    plan: Plan
    code: Code
    constants: tuple[Constant, ...] = ()
    entry: str = "main"
    """Its name in the bytecode."""


@dataclass(frozen=True)
class Program:
    """Named functions over shared constants and state."""

    functions: Mapping[str, Function]
    state: tuple[Array, ...] = ()
    """The first values of the tensors that calls keep between them, in NumPy arrays."""


def _runner(function: Function, scratch: Scratch) -> CpuRunner | GpuRunner | GenericRunner:
    if isinstance(function.code, GenericCode):
        return GenericRunner(function.code, function.plan, function.constants)
    if isinstance(function.code, GpuCode):
        return GpuRunner(function.code, function.plan, function.constants)
    constants = [constant.address for constant in function.constants]
    return CpuRunner(function.code.library, function.entry, function.plan, constants, scratch)


class Instance:
    """A program that is ready to run, with state of its own. Every call goes through one."""

    def __init__(self, program: Program, scratch: Scratch | None = None) -> None:
        self.program, scratch = program, scratch or Scratch()
        self.state = [Array(values.copy(), dtype) for values, dtype in program.state]
        self._runners = {name: _runner(f, scratch) for name, f in program.functions.items()}
        self._locks: dict[int, threading.Lock] = {}

    def lock(self) -> contextlib.AbstractContextManager[object]:
        """Returns the lock to hold while the state is read or written."""
        if not self.state:
            return contextlib.nullcontext()
        # A forked child gets a lock of its own, in case its parent's was held.
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def default_gpu(self) -> Gpu | None:
        code = self.program.functions["main"].code
        return default_gpu(code) if isinstance(code, GpuCode) else None

    def move_state_to(self, gpu: Gpu | None) -> None:
        """Uploads the state, which then stays on the GPU of the first call."""
        if self.state and not isinstance(self.state[0].values, GpuTensor):
            gpu = gpu or self.default_gpu()
            assert gpu is not None
            self.state = [Array(GpuTensor.uploaded(*x, gpu), x.dtype) for x in self.state]

    def snapshot(self) -> Program:
        """The program, starting from the state as it is now."""
        with self.lock():
            state = tuple(Array(on_host(values).copy(), dtype) for values, dtype in self.state)
        return Program(self.program.functions, state)

    def run(self, name: str, sizes: Mapping[str, int], addresses: Sequence[int]) -> None:
        """Runs a function on the inputs and outputs at `addresses`, which must match its plan."""
        if timer := TIMER.get():
            timer(self, name, sizes, addresses)
        else:
            self._runners[name](sizes, addresses)

    def time(self, name: str, sizes: Mapping[str, int], addresses: Sequence[int]) -> Timings:
        """As `run`, and returns the seconds that each kernel call took."""
        return self._runners[name].time_kernels(sizes, addresses)
