"""Runs a plan on a GPU."""

import collections
import ctypes
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from tvmcast.runtime.core.formulas import size_named
from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.errors import KERNEL_ERRORS, ArgumentError, TargetError
from tvmcast.runtime.execution.gpu import checks, driver, memory
from tvmcast.runtime.execution.gpu.code import ALIGNMENT, GpuCode
from tvmcast.runtime.execution.gpu.driver import Gpu, GpuAddress
from tvmcast.runtime.execution.gpu.frames import Frame, Growing
from tvmcast.runtime.execution.gpu.launches import Module
from tvmcast.runtime.execution.memory import lay_out
from tvmcast.runtime.execution.plan import Plan, Timings

_KEPT_SIZES, _RECENT_CALLS = 64, 4


class OnHost(Protocol):
    @property
    def address(self) -> int: ...


_uploads: weakref.WeakKeyDictionary[OnHost, dict[Gpu, memory.Block]] = weakref.WeakKeyDictionary()


def _uploaded(constant: OnHost, nbytes: int, gpu: Gpu) -> int:
    """Each weight is on a GPU once, however many functions and copies of a model read it."""
    if gpu not in (blocks := _uploads.setdefault(constant, {})):
        block = memory.Block(gpu, nbytes)
        memory.transfer(gpu, "upload", block.address, constant.address, nbytes)
        blocks.setdefault(gpu, block)
    return blocks[gpu].address


def _explain(code: GpuCode, plan: Plan, failure: int) -> Exception:
    if overflow := plan.overflow(failure):
        return overflow
    error, message = code.checks[plan.calls[failure][0]]
    return KERNEL_ERRORS[error].of(message, plan.origins[failure])


def _holds(word: checks.FailureWord, stream: int, table: Sequence[int], position: int) -> bool:
    """Reads a condition. After a failure none holds, so that no loop spins on wrong values."""
    condition = ctypes.c_bool()
    word.gpu.vendor.download(ctypes.addressof(condition), table[position], 1, stream)
    word.gpu.vendor.wait(stream)
    return condition.value and not word.is_set


class _Loaded:
    """The code and its weights on one GPU."""

    def __init__(self, code: GpuCode, plan: Plan, constants: Sequence[OnHost], gpu: Gpu) -> None:
        self.frame = functools.lru_cache(_KEPT_SIZES)(
            functools.partial(Frame, Module(code, gpu), plan)
        )
        sizes = (evaluate(spec.nbytes, {}) for spec in plan.constants)
        self.weights = [_uploaded(each, nbytes, gpu) for each, nbytes in zip(constants, sizes)]
        self.recent = collections.deque[Frame](maxlen=_RECENT_CALLS)
        self.deferred_word = checks.FailureWord(gpu)


class GpuRunner:
    """GPU code, bound to its constants, which are uploaded at the first call.

    An input or output at a `GpuAddress` is used where it is, on the caller's stream. Any other is
    copied, except for an output at address 0, which is dropped.

    A call waits for the GPU once if it copies or has a check, and otherwise not at all.
    It also waits to read the condition of each branch, and of each round of a loop.
    """

    def __init__(self, code: GpuCode, plan: Plan, constants: Sequence[OnHost]) -> None:
        self.code, self.plan, self._constants = code, plan, constants
        self._can_fail = bool(code.checks or plan.guards)
        self._explain = functools.partial(_explain, code, plan)
        self._loaded: dict[Gpu, _Loaded] = {}
        used = {at - len(plan.symbols) for _, positions in plan.calls for at in positions}
        used |= {x.test - len(plan.symbols) for x in plan.blocks if x.test is not None}
        self._used = sorted(used & set(range(len(plan.inputs) + len(plan.outputs))))

    def _gpu_of(self, addresses: Sequence[int]) -> Gpu:
        found = {address.gpu for address in addresses if isinstance(address, GpuAddress)}
        if len(found) > 1:
            names = " and ".join(sorted(map(str, found)))
            raise ArgumentError(f"expected all tensors on one GPU, got {names}")
        return found.pop() if found else default_gpu(self.code)

    def __call__(
        self, sizes: Mapping[str, int], addresses: Sequence[int], timings: Timings | None = None
    ) -> None:
        gpu = self._gpu_of(addresses)
        with gpu.in_use() as stream:
            is_captured = gpu.is_capturing(stream)
            reaches_host = not all(isinstance(addresses[at], GpuAddress) for at in self._used)
            if not is_captured:
                checks.raise_earlier()
                gpu.garbage.collect()
            elif self.plan.blocks:
                raise TargetError("a model that branches or loops on values cannot be captured")
            elif reaches_host or gpu not in self._loaded or not driver.pytorch_on(gpu.kind):
                raise TargetError(
                    "to capture a model, use torch.cuda.graph and tensors on the GPU, and call it "
                    "once before. A model that draws random numbers cannot be captured"
                )
            if gpu not in self._loaded:
                self._loaded.setdefault(gpu, _Loaded(self.code, self.plan, self._constants, gpu))
            defers = not reaches_host and (is_captured or checks.are_deferred())
            word = self._loaded[gpu].deferred_word if defers else checks.this_threads_word(gpu)
            if defers and self._can_fail:
                checks.watch(word, self._explain)
            try:
                self._enqueue(word, stream, is_captured, sizes, addresses, timings)
            finally:
                if not is_captured:
                    gpu.garbage.fence(stream)
            if reaches_host or (self._can_fail and not defers):
                gpu.vendor.wait(stream)
                if word.is_set:
                    raise self._explain(word.take())

    def _frame(
        self, loaded: _Loaded, sizes: Mapping[str, int], addresses: Sequence[int], may_grow: bool
    ) -> tuple[Frame, bool]:
        """Also says whether it is for bounds on the sizes, which kernels then read from memory."""
        pairs = (
            (addresses[x], addresses[len(self.plan.inputs) + y]) for x, y in self.plan.in_place
        )
        is_in_place = all(
            isinstance(x, GpuAddress) and x == y and not x % ALIGNMENT for x, y in pairs
        )
        if may_grow and any(isinstance(size, Growing) for size in sizes.values()):
            bounds = ((name, getattr(size, "most", size)) for name, size in sizes.items())
            if (frame := loaded.frame(tuple(bounds), is_in_place)).covers(sizes):
                return frame, True
        return loaded.frame(tuple(sizes.items()), is_in_place), False

    def _enqueue(
        self,
        word: checks.FailureWord,
        stream: int,
        is_captured: bool,
        sizes: Mapping[str, int],
        addresses: Sequence[int],
        timings: Timings | None,
    ) -> None:
        gpu, loaded, inputs = word.gpu, self._loaded[word.gpu], len(self.plan.inputs)
        may_grow, vendor, places = (
            self.code.reads_sizes and not is_captured,
            gpu.vendor,
            [*addresses],
        )
        frame, grows = self._frame(loaded, sizes, addresses, may_grow)
        # A graph pays only for sizes that keep coming.
        is_warm = any(frame is each for each in loaded.recent)
        loaded.recent.append(frame)
        is_there = [isinstance(address, GpuAddress) for address in addresses]
        staged = [
            at
            for at in self._used
            if not (is_there[at] and frame.tensor_bytes[at]) or addresses[at] % ALIGNMENT
        ]
        regions = frame.scratch_bytes, 8 * len(frame.symbols)
        offsets, total = lay_out([*regions, *(frame.tensor_bytes[at] for at in staged)])
        specs = (*self.plan.inputs, *self.plan.outputs)
        lengths = {at: evaluate(specs[at].nbytes, sizes) for at in staged if addresses[at]}
        with memory.scratch(gpu, stream, total, is_captured) as block:
            symbols = frame.symbols
            if grows and symbols:
                values = np.array([size_named(name, sizes) for name in self.plan.symbols], np.int64)
                start = block.address + offsets[1]
                vendor.upload(start, values.ctypes.data, values.nbytes, stream)
                symbols = [-(start + 8 * at) for at in range(len(values))]
            for at, offset in zip(staged, offsets[2:]):
                places[at] = block.address + offset
                if at < inputs and (nbytes := lengths.get(at)):
                    copy = vendor.copy if is_there[at] else vendor.upload
                    copy(places[at], addresses[at], nbytes, stream)
            slots = [block.address + offset for offset in frame.slots]
            table = [*symbols, *places, *loaded.weights, *slots, word.address]
            holds = functools.partial(_holds, word, stream, table)
            is_warm |= bool(self.plan.blocks)
            for number in self.plan.walk(holds) if self.plan.blocks else (0,):
                frame.launches[number].run(table, stream, is_warm and not is_captured, timings)
            for at in staged:
                if at >= inputs and (nbytes := lengths.get(at)):
                    copy = vendor.copy if is_there[at] else vendor.download
                    copy(addresses[at], places[at], nbytes, stream)

    def time_kernels(self, sizes: Mapping[str, int], addresses: Sequence[int]) -> Timings:
        timings: Timings = []
        self(sizes, addresses, timings)
        return timings


def default_gpu(code: GpuCode) -> Gpu:
    """Where code runs when none of its tensors says."""
    if reason := driver.obstacle(code.kind, code.architecture):
        raise TargetError(f"cannot run code for {code.kind}:{code.architecture}: {reason}")
    return driver.current(code.kind)
