"""Runs a plan on the CPU, on memory that the caller owns."""

import ctypes
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi

from tvmcast.runtime.core.formulas import size_named
from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.errors import KERNEL_ERRORS
from tvmcast.runtime.execution import native, threads
from tvmcast.runtime.execution.memory import Scratch, lay_out
from tvmcast.runtime.execution.plan import Plan, Timings

_CPU, _NAIVE_ALLOCATOR = 1, 1
_FAILURE = 1
_WORD = ctypes.sizeof(ctypes.c_int64)


@dataclass(frozen=True)
class LinkedCode:
    """Relax VM bytecode, and a shared library of the kernels that it calls."""

    program: bytes | memoryview
    kernels: bytes | memoryview

    @functools.cached_property
    def library(self) -> tvm_ffi.Module:
        return native.load_library(self.program, native.load(self.kernels, "so"))


@dataclass(frozen=True)
class CodeInMemory:
    """Code that LLVM compiled in memory. It needs no linker, and cannot be stored."""

    library: tvm_ffi.Module


class _Frame:
    """The VM and the table of one call in flight."""

    def __init__(
        self, functions: Sequence[tvm_ffi.Function], plan: Plan, constants: Sequence[int]
    ) -> None:
        self.functions, self._plan = functions, plan
        head = len(plan.symbols) + len(plan.inputs) + len(plan.outputs)
        self._first_slot = head + len(constants)
        length = self._first_slot + len(plan.slots)
        self.words = (ctypes.c_int64 * (2 + length))()
        self.table = (ctypes.c_int64 * length).from_buffer(self.words, 2 * _WORD)
        self.table[head : self._first_slot] = list(constants)
        self._sizes: Mapping[str, int] | None = None

    def scratch_bytes(self, sizes: Mapping[str, int]) -> int:
        if sizes != self._sizes:
            slots = [evaluate(slot, sizes) for slot in self._plan.slots]
            self.table[: len(self._plan.symbols)] = [
                size_named(name, sizes) for name in self._plan.symbols
            ]
            (self._offsets, self._total), self._sizes, self._base = lay_out(slots), dict(sizes), 0
        return self._total

    def place(self, base: int, addresses: Sequence[int]) -> None:
        first, self.words[_FAILURE] = len(self._plan.symbols), -1
        self.table[first : first + len(addresses)] = list(addresses)
        if base != self._base:
            self.table[self._first_slot :] = [base + offset for offset in self._offsets]
            self._base = base

    def holds(self, position: int) -> bool:
        """Reads a condition. After an overflow none holds, so that no loop spins on NaN."""
        return self.words[_FAILURE] < 0 and ctypes.c_bool.from_address(self.table[position]).value


class CpuRunner:
    """One entry of some code, bound to its constants. Safe to call from several threads."""

    def __init__(
        self,
        library: tvm_ffi.Module,
        entry: str,
        plan: Plan,
        constants: Sequence[int],
        scratch: Scratch,
    ) -> None:
        self._library, self._entry, self._plan = library, entry, plan
        self._constants, self._scratch = constants, scratch
        self._idle: list[_Frame] = []

    def _new_frame(self, instrument: Callable[..., int] | None = None) -> _Frame:
        vm = self._library["vm_load_executable"]()
        vm["vm_initialization"](_CPU, 0, _NAIVE_ALLOCATOR)
        if instrument:
            vm["set_instrument"](instrument)
        names = [f"{self._entry}.{at}" for at in range(len(self._plan.blocks))] or [self._entry]
        return _Frame([vm[name] for name in names], self._plan, self._constants)

    def __call__(self, sizes: Mapping[str, int], addresses: Sequence[int]) -> None:
        """Runs on the inputs and outputs at `addresses`, which must match the plan."""
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = self._new_frame()
        self._run(frame, sizes, addresses)
        self._idle.append(frame)

    def time_kernels(self, sizes: Mapping[str, int], addresses: Sequence[int]) -> Timings:
        """Runs once, and times each call that is made."""
        stamps: list[tuple[int, float]] = []

        def stamp(*given: Any) -> int:
            # The VM gives four things about the call, and then the table and the call's number.
            stamps.append((given[5], time.perf_counter()))
            return 0

        self._run(self._new_frame(stamp), sizes, addresses)
        return [(call, end - start) for (call, start), (_, end) in zip(stamps[::2], stamps[1::2])]

    def _run(self, frame: _Frame, sizes: Mapping[str, int], addresses: Sequence[int]) -> None:
        arena = self._scratch.take(frame.scratch_bytes(sizes))
        frame.place(arena.addresses[0], addresses)
        try:
            table, plan = ctypes.addressof(frame.table), self._plan
            most_chunks = plan.most_chunks if plan.parallel else 1
            # Python takes the jumps, so Ctrl-C can end a loop.
            for block in plan.walk(frame.holds) if plan.blocks else (0,):
                threads.run(frame.functions[block], table, frame.words, most_chunks)
        except (IndexError, ValueError, AssertionError) as error:
            if not (overflow := self._plan.overflow(frame.words[_FAILURE])):
                origin = self._plan.origins[frame.words[_FAILURE]]
                raise KERNEL_ERRORS[type(error).__name__].of(str(error), origin) from None
            raise overflow from None
        finally:
            self._scratch.give_back(arena)
        if self._plan.guards and (overflow := self._plan.overflow(frame.words[_FAILURE])):
            raise overflow
