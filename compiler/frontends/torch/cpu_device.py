"""The CPU behind the "tvm" device."""

import ctypes
import itertools
import os
import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch

from tvmcast.compiler.backends.target import Target
from tvmcast.compiler.build import CompiledComputation, lowered
from tvmcast.compiler.frontends.torch.lowering.driver import NotLowered
from tvmcast.compiler.progress import Progress
from tvmcast.passes.ir.graph import Graph
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.device import allocations
from tvmcast.runtime.device.backend import BackendDevice, Computation, Region, Verdict
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.memory import Scratch
from tvmcast.runtime.execution.program import Constant, Instance
from tvmcast.runtime.execution.weights import Identity, Weight, new_serial
from tvmcast.runtime.policy import Policy
from tvmcast.runtime.torch_compat import profiler_span

_NUMBER_FORMATS = {float: "d", int: "q", bool: "?7x"}
_LARGEST_POOL = 1 << 30
_POOLED_RUNS = 8
ON_HOST = torch.empty(0, device="cpu")


T = TypeVar("T")


class Pool(Generic[T]):
    """Blocks that recent steps freed. Fresh host memory costs a page fault for every 4 KiB."""

    def __init__(self, make: Callable[[int], T]) -> None:
        self._make = make
        # A block may come back while Python is clearing this module's names.
        self._note = allocations.note
        self._run = self._nbytes = 0
        self._free: dict[int, list[tuple[int, T]]] = defaultdict(list)
        allocations.on_empty_cache(self._empty)

    def _empty(self) -> None:
        self._free, self._nbytes = defaultdict(list), 0

    def take(self, nbytes: int) -> T:
        if blocks := self._free.get(nbytes):
            self._nbytes -= nbytes
        block = blocks.pop()[1] if blocks else self._make(nbytes)
        self._note(nbytes)
        return block

    def give_back(self, block: T, nbytes: int) -> None:
        self._note(-nbytes)
        if self._nbytes + nbytes <= _LARGEST_POOL:
            self._nbytes += nbytes
            self._free[nbytes].append((self._run, block))

    def age(self) -> None:
        self._run += 1
        for nbytes, blocks in list(self._free.items()):
            while blocks and blocks[0][0] < self._run - _POOLED_RUNS:
                del blocks[0]
                self._nbytes -= nbytes
            if not blocks:
                del self._free[nbytes]


def host_bytes(nbytes: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return arrays.empty([nbytes], "uint8", ON_HOST)


_pool = Pool(host_bytes)


class HostData:
    __slots__ = ("__weakref__", "address", "block", "nbytes", "serial")

    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.serial = 0, new_serial()
        self.block = _pool.take(nbytes)
        self.nbytes, self.address = nbytes, self.block.data_ptr()

    def __del__(self, give_back: Callable[..., None] = _pool.give_back) -> None:
        if self.nbytes:
            give_back(self.block, self.nbytes)


def _checks_values(graph: Graph) -> bool:
    """Whether a check can fail. One of positions that a decomposition made itself cannot."""
    given = set(graph.params)
    for node in graph.nodes():
        if node.op == "check" and (node.args[1] in given or node in graph.results):
            return True
        if not given.isdisjoint(node.args):
            given.add(node)
    return False


def packed_numbers(inputs: Sequence[Region | float]) -> bytes:
    """A word for each of the inputs that is a number."""
    numbers = [value for value in inputs if not isinstance(value, Region)]
    return struct.pack("=" + "".join([_NUMBER_FORMATS[type(x)] for x in numbers]), *numbers)


class _DeviceProgram(CompiledComputation):
    def __init__(self, computation: Computation, target: Target, scratch: Scratch) -> None:
        super().__init__(computation, None, target)
        self._scratch = scratch
        self._bound: list[tuple[list[Identity], Instance, list[weakref.ref[HostData]]]] = []

    def bound_to(self, weights: Sequence[Region]) -> Instance:
        """Binds the code to prepared weights, which are kept until a weight changes."""
        identities: list[Identity] = [(data.serial, offset) for data, offset in weights]
        for known, instance, _ in self._bound:
            if known == identities:
                return instance
        self._bound.clear()
        given = [Weight((x.serial, at), Constant(x.address + at, x)) for x, at in weights]
        instance, bound = self.instance(given, Progress(), self._scratch), self._bound
        watchers = [weakref.ref(data, lambda _: bound.clear()) for data, _ in weights]
        bound.append((identities, instance, watchers))
        return instance


class BaseBackend:
    """The part of a device's backend that does not depend on the hardware."""

    dtypes = frozenset(getattr(torch, name) for name in ITEMSIZE)

    def __init__(self, target: Target) -> None:
        self.device, self._target = BackendDevice(target.name), target
        self.amp_dtypes: Sequence[torch.dtype] = [getattr(torch, x) for x in target.amp_dtypes]

    def default_policy(self, dtype: torch.dtype) -> Policy:
        """Under `torch.autocast`, 16-bit dtypes are visible, so the default ones are CUDA's."""
        backend = self._target.backend
        return Policy.default(backend.name if backend.policy else "cuda", dtype)

    def examine(self, computation: Computation) -> Verdict:
        try:
            return Verdict(checks_values=_checks_values(lowered(computation).graph))
        except NotLowered as error:
            return Verdict(obstacle=next(iter(error.reasons.values())))


class CpuBackend(BaseBackend):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._scratch = Scratch()
        allocations.on_empty_cache(self._scratch.empty)

    def free_and_total_bytes(self) -> tuple[int, int]:
        page = os.sysconf("SC_PAGE_SIZE")
        return os.sysconf("SC_AVPHYS_PAGES") * page, os.sysconf("SC_PHYS_PAGES") * page

    def compile(self, computation: Computation) -> Any:
        return _DeviceProgram(computation, self._target, self._scratch)

    def execute(
        self,
        program: _DeviceProgram,
        inputs: Sequence[Region | float],
        weights: Sequence[Region],
        sizes: Mapping[str, int],
    ) -> list[Any]:
        instance = program.bound_to(weights)
        words = ctypes.create_string_buffer(packed_numbers(inputs))
        next_word = itertools.count(ctypes.addressof(words), 8).__next__
        addresses = [x[0].address + x[1] if isinstance(x, Region) else next_word() for x in inputs]
        results = [HostData(evaluate(spec.nbytes, sizes)) for spec in program.plan.outputs]
        _pool.age()
        with profiler_span("device graph"):
            instance.run("main", sizes, addresses + [result.address for result in results])
        return results

    def upload(self, nbytes: int) -> tuple[Any, torch.Tensor]:
        data = HostData(nbytes)
        return data, data.block

    def download(self, data: Any) -> torch.Tensor:
        return data.block
