"""Calls a function that extends a cache, with no work for each of the cache's tensors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arrays import Tensor
from tvmcast.runtime.execution.dispatch import Shapes
from tvmcast.runtime.execution.interface import Interface
from tvmcast.runtime.execution.model import Run, new_seed
from tvmcast.runtime.execution.program import Instance
from tvmcast.runtime.generation.cache import CacheSpec, KeyValueCache


def step_shapes(given: Sequence[Tensor], cache: KeyValueCache, count: int) -> Shapes:
    """The shapes that choose a step of `count` tokens. One buffer stands for those like it."""
    buffers = (cache.buffers[places[0]] for places in cache.places.values())
    return (
        *(tuple(tensor.shape) for tensor in given),
        *((length,) for length in cache.lengths(count)),
        *(tuple(buffer.shape) for buffer in buffers),
    )


class Step:
    """A function whose last inputs are a cache's lengths, and then its buffers."""

    def __init__(self, name: str, interface: Interface, layout: Sequence[CacheSpec]) -> None:
        self.name, self.interface = name, interface
        inputs = interface.constraints.inputs
        self._first = first = len(inputs) - len(layout)
        distinct = (inputs[first + layout.index(spec)] for spec in dict.fromkeys(layout))
        self.constraints = replace(interface.constraints, inputs=[*inputs[:first], *distinct])
        """For the shapes that `step_shapes` gives."""
        self._in_place = {at: operand - first for operand, at in interface.writes.items()}

    def __call__(
        self,
        instance: Instance,
        sizes: dict[str, int],
        given: Sequence[Tensor],
        cache: KeyValueCache,
        count: int,
        run: Run | None = None,
    ) -> list[Tensor]:
        """Runs on `count` new tokens, for which `cache` has room, and advances it."""
        plan, like = instance.program.functions[self.name].plan, cache.buffers[0]
        inputs = [*map(arrays.dense, given), *map(np.array, cache.lengths(count))]
        seeds = [new_seed()] if self.interface.takes_seed else []
        # A result may only take its operand's place if nothing reads the old value.
        shared = {at: operand - self._first for operand, at in plan.in_place}
        shared = shared if shared == self._in_place else {}
        results = {
            at: arrays.empty([evaluate(size, sizes) for size in spec.shape], spec.dtype, like)
            for at, spec in enumerate(plan.outputs)
            if at not in shared
        }
        addresses = [*map(arrays.address, inputs), *cache.addresses, *map(arrays.address, seeds)]
        addresses += [
            cache.addresses[shared[at]] if at in shared else arrays.address(results[at])
            for at in range(len(plan.outputs))
        ]
        (run or instance.run)(self.name, sizes, addresses)
        for at, buffer in () if shared else self._in_place.items():
            cache.buffers[buffer][...] = results[at]
        cache.advance(count)
        return [results[at] for at in range(self.interface.outputs)]
