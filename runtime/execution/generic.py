"""Code for any TVM target, as source and launches, and a runner on a backend's own runtime."""

import ctypes
import functools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from tvmcast.runtime.core import backends, symbolic
from tvmcast.runtime.core.symbolic import Shape, Size, evaluate
from tvmcast.runtime.errors import KERNEL_ERRORS, TargetError
from tvmcast.runtime.execution.gpu.runner import OnHost
from tvmcast.runtime.execution.plan import Plan, Timings, failure_code


class Launch(NamedTuple):
    function: str
    arguments: Sequence[tuple[str, Size]]
    """Each is ("tensor", its place in the call), ("temporary", its number), or (dtype, size)."""
    grid: Shape
    block: Shape


class Kernel(NamedTuple):
    launches: Sequence[Launch]
    temporaries: Sequence[Size]
    """The bytes of each buffer that its launches share."""
    check: Sequence[str]
    """If its result is a bool that must hold: the name of a built-in error, and the message."""


def _with_sizes(kernel: Sequence[Any], convert: Callable[[Any], Any]) -> Kernel:
    launches = [
        Launch(
            name, [(kind, convert(x)) for kind, x in given], *(tuple(map(convert, x)) for x in rest)
        )
        for name, given, *rest in kernel[0]
    ]
    return Kernel(launches, list(map(convert, kernel[1])), kernel[2])


@dataclass(frozen=True)
class GenericCode:
    backend: dict[str, Any]
    """Its name, version and package."""
    kernels: Mapping[str, Kernel]
    image: bytes
    """The source of every launch's function."""

    def to_json(self) -> dict[str, Any]:
        kernels = {name: _with_sizes(x, symbolic.to_json) for name, x in self.kernels.items()}
        return {"backend": self.backend, "kernels": kernels}

    @classmethod
    def from_json(cls, document: Mapping[str, Any], image: bytes | memoryview) -> Self:
        kernels = {k: _with_sizes(x, symbolic.from_json) for k, x in document["kernels"].items()}
        return cls(document["backend"], kernels, bytes(image))


def _memory(address: int, nbytes: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * nbytes).from_address(address)).cast("B")


_uploads: weakref.WeakKeyDictionary[OnHost, dict[int, Any]] = weakref.WeakKeyDictionary()
"""Each weight is on a device once, however many functions read it."""
_lock = threading.RLock()
"""A runtime is called by one thread at a time."""
_process: dict[int, int] = {}


@functools.lru_cache(maxsize=64)
def _program(backend: backends.Backend, source: bytes) -> Any:
    runtime = backends.opened(backend)
    try:
        return runtime.load(source.decode())
    except Exception as error:
        raise TargetError(
            f"the runtime of {backend.name!r} cannot load the code: {error}"
        ) from error


class GenericRunner:
    """A call copies its inputs to the device, and its outputs back. The weights stay there."""

    def __init__(self, code: GenericCode, plan: Plan, constants: Sequence[OnHost]) -> None:
        self._code, self._plan, self._constants = code, plan, constants
        self._buffers: dict[object, tuple[int, Any]] = {}
        self._program: Any = None

    @functools.cached_property
    def _runtime(self) -> backends.Runtime:
        return backends.opened(backends.described(self._code.backend))

    def _buffer(self, key: object, nbytes: int) -> Any:
        if self._buffers.get(key, (-1,))[0] < nbytes:
            self._buffers[key] = nbytes, self._runtime.allocate(max(nbytes, 1))
        return self._buffers[key][1]

    def _weight(self, constant: OnHost, nbytes: int) -> Any:
        runtime, buffers = self._runtime, _uploads.setdefault(constant, {})
        if id(runtime) not in buffers:
            buffer = runtime.allocate(max(nbytes, 1))
            if nbytes:
                runtime.upload(buffer, _memory(constant.address, nbytes))
            buffers[id(runtime)] = buffer
        return buffers[id(runtime)]

    def _holds(self, buffer: Any) -> bool:
        self._runtime.download(buffer, condition := memoryview(bytearray(1)))
        return bool(condition[0])

    def _call(self, number: int, table: Sequence[Any], sizes: Mapping[str, int]) -> None:
        name, positions = self._plan.calls[number]
        kernel = self._code.kernels[name]
        tensors = [table[at] for at in positions if at >= len(self._plan.symbols)]

        def argument(kind: str, size: Size) -> Any:
            value = evaluate(size, sizes)
            if kind == "temporary":
                return self._buffer((kind, value), evaluate(kernel.temporaries[value], sizes))
            return tensors[value] if kind == "tensor" else np.dtype(kind).type(value)

        for function, given, *extents in kernel.launches:
            grid, block = (tuple(evaluate(size, sizes) for size in each) for each in extents)
            if math.prod(grid) > 0:
                arguments = [argument(*each) for each in given]
                self._runtime.launch(self._program, function, arguments, grid, block)
        if kernel.check and not self._holds(tensors[-1]):
            error, message = kernel.check
            overflow = self._plan.overflow(failure_code(number, 1))
            raise overflow or KERNEL_ERRORS[error].of(message, self._plan.origins[number])

    def __call__(
        self, sizes: Mapping[str, int], addresses: Sequence[int], timings: Timings | None = None
    ) -> None:
        plan, runtime = self._plan, self._runtime
        if _process.setdefault(id(runtime), os.getpid()) != os.getpid():
            raise TargetError("a device cannot be used in a forked child; start it with 'spawn'")
        nbytes = [evaluate(spec.nbytes, sizes) for spec in (*plan.inputs, *plan.outputs)]
        with _lock:
            if self._program is None and self._code.image:
                self._program = _program(backends.described(self._code.backend), self._code.image)
            ends = [self._buffer(at, count) for at, count in enumerate(nbytes)]
            pairs = zip(self._constants, plan.constants)
            weights = [self._weight(x, evaluate(spec.nbytes, {})) for x, spec in pairs]
            slots = [
                self._buffer(("slot", at), evaluate(x, sizes)) for at, x in enumerate(plan.slots)
            ]
            table = [*plan.symbols, *ends, *weights, *slots]
            copies = [
                (at, _memory(addresses[at], count)) for at, count in enumerate(nbytes) if count
            ]
            for at, memory in (copy for copy in copies if copy[0] < len(plan.inputs)):
                runtime.upload(ends[at], memory)
            blocks = (plan.blocks[at] for at in plan.walk(lambda at: self._holds(table[at])))
            runs = (
                (range(x.start, x.stop) for x in blocks)
                if plan.blocks
                else [range(len(plan.calls))]
            )
            for number in (number for run in runs for number in run):
                start = time.perf_counter()
                self._call(number, table, sizes)
                if timings is not None:
                    self._holds(ends[0])
                    timings.append((number, time.perf_counter() - start))
            for at, memory in (copy for copy in copies if copy[0] >= len(plan.inputs)):
                runtime.download(ends[at], memory)

    def time_kernels(self, sizes: Mapping[str, int], addresses: Sequence[int]) -> Timings:
        timings: Timings = []
        self(sizes, addresses, timings)
        return timings
