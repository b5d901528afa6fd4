"""The launches of some calls at one set of sizes: one by one at first, and then as one graph."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.errors import AllocationError, TargetError
from tvmcast.runtime.execution.gpu import driver
from tvmcast.runtime.execution.gpu.code import GpuCode
from tvmcast.runtime.execution.gpu.vendor import HANDLE
from tvmcast.runtime.execution.plan import Plan, Timings


class Module:
    """Code that is loaded on one GPU."""

    def __init__(self, code: GpuCode, gpu: driver.Gpu) -> None:
        self.code, self.gpu, vendor = code, gpu, gpu.vendor
        subject = f"cannot run code for {code.kind}:{code.architecture} on {gpu}"
        if gpu.kind != code.kind or not driver.runs(gpu, code.architecture):
            raise TargetError(f"{subject}, which is a {gpu.architecture}")
        names = [spec.function for specs in code.launches.values() for spec in specs]
        self.kernels: dict[str, int] = {}
        if names:
            try:
                handle = vendor.made("load", code.image)
                gpu.release_with(self, "unload", handle)
                self.kernels = {x: vendor.made("kernel", handle, x.encode()) for x in names}
            except TargetError as error:
                raise TargetError(f"{subject}: {error}. {vendor.needs_of(code.image)}") from None


class _Launch(NamedTuple):
    function: int
    blocks: int
    threads: int
    first_word: int
    call: int


class _Graph:
    """Launches that follow each other, ready to replay."""

    def __init__(self, gpu: driver.Gpu, launches: Iterable[object]) -> None:
        self.nodes, self.updates = list[int](), 0
        gpu.release_with(self, "drop_graph", graph := gpu.vendor.made("new_graph", 0))
        for launch in launches:
            before = (HANDLE(self.nodes[-1]), 1) if self.nodes else (None, 0)
            self.nodes.append(gpu.vendor.made("add_node", graph, *before, launch))
        self.instance = gpu.vendor.made("instantiate", graph, 0)
        gpu.release_with(self, "drop_instance", self.instance)


class Launches:
    """A kernel takes the failure word's address, its call and repeat, and words of the table."""

    def __init__(
        self, module: Module, plan: Plan, calls: range, sizes: Mapping[str, int], is_in_place: bool
    ) -> None:
        self._module, self._vendor = module, module.gpu.vendor
        self._calls, self._launches = calls, list[_Launch]()
        words: list[int] = []
        places: list[tuple[int, int, int]] = []
        inputs = len(plan.symbols)
        outputs = inputs + len(plan.inputs)
        same = {(inputs + given, outputs + made) for given, made in plan.in_place if is_in_place}
        for call in calls:
            kernel, positions = plan.calls[call]
            for spec in module.code.launches[kernel]:
                if spec.copies and all(
                    (positions[a], positions[b]) in same for a, b in spec.copies
                ):
                    continue
                blocks, function = evaluate(spec.blocks, sizes), module.kernels[spec.function]
                if blocks * spec.threads >= self._vendor.most_threads:
                    origin = plan.origins[call]
                    raise AllocationError(f"{origin} needs more threads than a GPU launches")
                for repeat in range(evaluate(spec.repeats, sizes) if blocks else 0):
                    number, first = len(self._launches), len(words)
                    self._launches.append(_Launch(function, blocks, spec.threads, first, call))
                    words += [0, call, repeat, *positions]
                    places.append((first, -1, number))
                    places += [
                        (at, source, number) for at, source in enumerate(positions, first + 3)
                    ]
        self._words = np.array(words, np.int64)
        self._targets, self._sources, self._owners = np.array(places, np.intp).reshape(-1, 3).T
        self._pointers = self._words.ctypes.data + 8 * np.arange(len(words), dtype=np.int64)
        self._first_pointer, self._lock = self._pointers.ctypes.data, threading.Lock()
        self._has_run = False
        self._graph: _Graph | None = None
        self._in_graph = np.zeros(len(places), np.int64)

    def _parameters(self, launch: _Launch) -> int:
        return self._first_pointer + 8 * launch.first_word

    def _node(self, launch: _Launch) -> object:
        return self._vendor.kernel_node(*launch[:3], self._parameters(launch))

    def _one_by_one(self, stream: int, timings: Timings | None) -> None:
        seconds = {} if timings is None else dict.fromkeys(self._calls, 0.0)
        for launch in self._launches:
            start, grid = time.perf_counter(), (launch.blocks, 1, 1, launch.threads, 1, 1)
            self._vendor.launch(launch.function, *grid, 0, stream, self._parameters(launch), None)
            if timings is not None:
                self._vendor.wait(stream)
                seconds[launch.call] += time.perf_counter() - start
        if timings is not None:
            timings += seconds.items()

    def _as_graph(self, stream: int, values: np.ndarray) -> None:
        """Launches all as one graph, after updating the nodes whose tensors have moved."""
        moved = set(self._owners[values != self._in_graph].tolist())
        # If this is interrupted, the next call changes them all.
        self._in_graph = np.full_like(values, -1)
        if not self._graph or (moved and self._graph.updates >= self._vendor.most_updates):
            self._graph = None
            self._graph = _Graph(self._module.gpu, map(self._node, self._launches))
        elif moved:
            self._graph.updates += 1
            for at in moved:
                node = self._node(self._launches[at])
                self._vendor.change_node(self._graph.instance, self._graph.nodes[at], node)
        self._in_graph = values
        self._vendor.replay(self._graph.instance, stream)

    def run(
        self, table: Sequence[int], stream: int, wants_graph: bool, timings: Timings | None
    ) -> None:
        """`table` is the plan's, followed by the address of the failure word."""
        values = np.array(table, np.int64)[self._sources]
        with self._lock:
            self._words[self._targets] = values
            if self._has_run and self._launches and wants_graph and timings is None:
                self._as_graph(stream, values)
            else:
                self._one_by_one(stream, timings)
            self._has_run = True
