"""A GPU behind the "tvm" device. Tensors stay on it from one graph to the next."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from tvmcast.compiler.backends.gpu import GpuTarget
from tvmcast.compiler.build import CompiledComputation
from tvmcast.compiler.frontends.torch.cpu_device import (
    BaseBackend,
    Pool,
    host_bytes,
    packed_numbers,
)
from tvmcast.compiler.progress import Progress
from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.device.backend import Computation, Region
from tvmcast.runtime.execution.gpu import checks, driver
from tvmcast.runtime.execution.gpu.driver import GpuAddress
from tvmcast.runtime.execution.gpu.memory import Block, transfer
from tvmcast.runtime.execution.program import Instance


class GpuData:
    """Bytes on the GPU, on the host, or both: each copy is made when it is first needed."""

    def __init__(self, pool: Pool[Block], nbytes: int) -> None:
        self._pool, self.nbytes = pool, nbytes

    @functools.cached_property
    def block(self) -> Block:
        block = self._pool.take(self.nbytes)
        if "host" in vars(self):
            transfer(block.gpu, "upload", block.address, self.host.data_ptr(), self.nbytes)
            del self.host
        return block

    @functools.cached_property
    def host(self) -> torch.Tensor:
        host = host_bytes(self.nbytes)
        if "block" in vars(self):
            transfer(self.block.gpu, "download", host.data_ptr(), self.block.address, self.nbytes)
        return host

    def __del__(self) -> None:
        if "block" in vars(self):
            self._pool.give_back(self.block, self.nbytes)


class GpuBackend(BaseBackend):
    def __init__(self, target: GpuTarget) -> None:
        super().__init__(target)
        self._gpu = driver.current(target.kind)
        self._pool = Pool(functools.partial(Block, self._gpu))

    def free_and_total_bytes(self) -> tuple[int, int]:
        return self._gpu.free_and_total_bytes()

    def compile(self, computation: Computation) -> Instance:
        """Compiles with the weights as plain inputs, since preparing them needs the host."""
        computation = replace(
            computation, inputs=[*computation.inputs, *computation.weights], weights=[]
        )
        return CompiledComputation(computation, None, self._target).instance([], Progress())

    def execute(
        self,
        instance: Instance,
        inputs: Sequence[Region | float],
        weights: Sequence[Region],
        sizes: Mapping[str, int],
    ) -> list[Any]:
        numbers = packed_numbers(inputs)
        words = GpuData(self._pool, len(numbers))
        ctypes.memmove(words.host.data_ptr(), numbers, len(numbers))
        places = iter(range(0, len(numbers), 8))
        regions = [
            x if isinstance(x, Region) else Region(words, next(places)) for x in (*inputs, *weights)
        ]
        results = [
            GpuData(self._pool, evaluate(spec.nbytes, sizes))
            for spec in instance.program.functions["main"].plan.outputs
        ]
        regions += [Region(data, 0) for data in results]
        self._pool.age()
        addresses = [GpuAddress(data.block.address + at, self._gpu) for data, at in regions]
        # A failure undoes this graph's writes, so it cannot wait for a later call.
        with checks.at_once():
            instance.run("main", sizes, addresses)
        # Later graphs and copies may use another stream.
        with self._gpu.in_use() as stream:
            if stream:
                self._gpu.vendor.wait(stream)
        return results

    def upload(self, nbytes: int) -> tuple[Any, torch.Tensor]:
        data = GpuData(self._pool, nbytes)
        return data, data.host

    def download(self, data: Any) -> torch.Tensor:
        return data.host
