"""Running the two functions of a build, `prepare` and `main`, on memory that the caller owns."""

import ctypes
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tvm_ffi

from tvmcast.runtime import threads
from tvmcast.runtime.dtypes import ITEMSIZE
from tvmcast.runtime.errors import CheckError, DivisionError, OutOfRangeError
from tvmcast.runtime.memory import Arena
from tvmcast.runtime.symbolic import Shape, Size, evaluate, product

_KERNEL_ERRORS = {
    IndexError: OutOfRangeError,
    ValueError: DivisionError,
    AssertionError: CheckError,
}
_CPU, _NAIVE_ALLOCATOR = 1, 1


class TensorSpec(NamedTuple):
    """A dense row-major tensor."""

    name: str
    shape: Shape
    dtype: str

    @property
    def nbytes(self) -> Size:
        return product(self.shape) * ITEMSIZE[self.dtype]


@dataclass(frozen=True)
class Plan:
    """What a function needs in order to run.

    The function takes one table of 64-bit words: the values of `symbols`, then the addresses of
    `inputs`, `outputs`, `constants` and `slots`.
    """

    symbols: tuple[str, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    constants: tuple[TensorSpec, ...]
    slots: tuple[Size, ...]
    """The bytes of each region that intermediate values take turns in."""
    calls: tuple[tuple[str, tuple[int, ...]], ...]
    """Each kernel in order, with the table positions of its arguments."""
    parallel: bool


class _Frame:
    """The table and the scratch memory of one call in flight."""

    def __init__(self, plan: Plan, constants: Sequence[int], slot_sizes: list[int]) -> None:
        self.arena = Arena(slot_sizes)
        head = [0] * (len(plan.symbols) + len(plan.inputs) + len(plan.outputs))
        words = [*head, *constants, *self.arena.addresses]
        self.table = (ctypes.c_int64 * len(words))(*words)
        self.sizes: Mapping[str, int] | None = None


def _load_vm(library: tvm_ffi.Module) -> tvm_ffi.Module:
    vm = library["vm_load_executable"]()
    vm["vm_initialization"](_CPU, 0, _NAIVE_ALLOCATOR)
    return vm


class Function:
    """One function of a build, bound to its constants. Safe to call from several threads."""

    def __init__(
        self, library: tvm_ffi.Module, name: str, plan: Plan, constants: Arena | None = None
    ) -> None:
        self.plan = plan
        self._library, self._name = library, name
        self._constants = constants or Arena([])
        # A VM runs one call at a time. Lists pop and append atomically, so no lock can be left
        # held in a forked child.
        self._idle_vms: list[tvm_ffi.Function] = []
        self._idle_frames: list[_Frame] = []

    def __call__(self, sizes: Mapping[str, int], addresses: Sequence[int]) -> None:
        """Runs on the inputs and outputs at `addresses`, which must match the plan."""
        try:
            entry = self._idle_vms.pop()
        except IndexError:
            entry = _load_vm(self._library)[self._name]
        self._run(entry, sizes, addresses)
        self._idle_vms.append(entry)

    def time_kernels(self, sizes: Mapping[str, int], addresses: Sequence[int]) -> list[float]:
        """Runs once, and returns the seconds that each of the plan's calls took."""
        stamps: list[float] = []

        def stamp(*_: Any) -> int:
            stamps.append(time.perf_counter())
            return 0

        vm = _load_vm(self._library)
        vm["set_instrument"](stamp)
        self._run(vm[self._name], sizes, addresses)
        return [end - start for start, end in zip(stamps[::2], stamps[1::2])]

    def _frame(self, sizes: Mapping[str, int]) -> _Frame:
        try:
            frame = self._idle_frames.pop()
        except IndexError:
            frame = None
        if frame is None or frame.sizes != sizes:
            needed = [evaluate(slot, sizes) for slot in self.plan.slots]
            if frame is None or not frame.arena.holds(needed):
                if frame is not None:
                    needed = list(map(max, needed, frame.arena.sizes))
                frame = _Frame(self.plan, self._constants.addresses, needed)
            frame.table[: len(self.plan.symbols)] = [sizes[name] for name in self.plan.symbols]
            frame.sizes = sizes
        return frame

    def _run(
        self, entry: tvm_ffi.Function, sizes: Mapping[str, int], addresses: Sequence[int]
    ) -> None:
        frame = self._frame(sizes)
        first = len(self.plan.symbols)
        frame.table[first : first + len(addresses)] = list(addresses)
        try:
            threads.run(entry, ctypes.addressof(frame.table), self.plan.parallel)
        except (IndexError, ValueError, AssertionError) as error:
            raise _KERNEL_ERRORS[type(error)](str(error)) from None
        finally:
            self._idle_frames.append(frame)


@dataclass(frozen=True)
class Executable:
    """Compiled code, apart from any weights."""

    library: tvm_ffi.Module
    prepare: Plan
    main: Plan

    def bind(self, weights: Sequence[int]) -> tuple[Function, list[float]]:
        """Runs `prepare` on the weights at these addresses, which are not needed afterwards.

        Returns `main`, and the largest finite magnitude of each weight that was cast to 16 bits.
        """
        kept = len(self.main.constants)
        prepared = Arena([evaluate(spec.nbytes, {}) for spec in self.main.constants])
        ranges = [ctypes.c_float() for _ in self.prepare.outputs[kept:]]
        addresses = [*weights, *prepared.addresses, *map(ctypes.addressof, ranges)]
        if self.prepare.calls:
            Function(self.library, "prepare", self.prepare)({}, addresses)
        main = Function(self.library, "main", self.main, prepared)
        return main, [largest.value for largest in ranges]
