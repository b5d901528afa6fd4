"""Calls a function that extends a sequence's state, with little work for each of its tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tvmcast.runtime.core.symbolic import evaluate, symbols
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arrays import Tensor
from tvmcast.runtime.execution.constraints import SIZE
from tvmcast.runtime.execution.dispatch import Shapes
from tvmcast.runtime.execution.gpu.frames import Growing
from tvmcast.runtime.execution.interface import Interface
from tvmcast.runtime.execution.model import Run, new_seed
from tvmcast.runtime.execution.program import Instance
from tvmcast.runtime.generation.state import Spec, State


def step_shapes(given: Sequence[Tensor], state: State, count: int) -> Shapes:
    """The shapes that choose a step of `count` tokens. One buffer stands for those like it."""
    return (
        *(tuple(tensor.shape) for tensor in given),
        *((length,) for length in state.lengths(count)),
        *((state.batch, *group.block.values.shape[2:]) for group in state.groups),
    )


class Step:
    """A function whose last inputs are a state's lengths, and then its buffers."""

    def __init__(self, name: str, interface: Interface, specs: Sequence[Spec]) -> None:
        self.name, self.interface = name, interface
        inputs = interface.constraints.inputs
        self._first = first = len(inputs) - len(specs)
        distinct = (inputs[first + specs.index(spec)] for spec in dict.fromkeys(specs))
        self.constraints = replace(interface.constraints, inputs=[*inputs[:first], *distinct])
        """For the shapes that `step_shapes` gives."""
        self._lengths = {
            x.key for spec in inputs if spec.dtype == SIZE for x in symbols(spec.shape[0])
        }
        self._written = {at: operand - first for operand, at in interface.writes.items()}
        """For each output that is a buffer's new value, that buffer."""
        self._unwritten = set(range(len(specs))).difference(self._written.values())

    def __call__(
        self,
        instance: Instance,
        sizes: dict[str, int],
        given: Sequence[Tensor],
        state: State,
        count: int,
        run: Run | None = None,
        likes: Mapping[int, Tensor | None] | None = None,
    ) -> list[Tensor]:
        """Runs on `count` new tokens, for which `state` has room, and advances it.

        A result lies with the state, or with its entry in `likes`. A GPU drops one that has None.
        """
        plan, like = instance.program.functions[self.name].plan, state.groups[0].block.values
        inputs = [*map(arrays.dense, given), *map(np.array, state.lengths(count))]
        seeds = [new_seed()] if self.interface.takes_seed else []
        if count == 1 and arrays.is_on_gpu(like):
            room = state.room() - count
            sizes = sizes | {x: Growing(sizes[x], sizes[x] + room) for x in self._lengths}
        places = {at: (likes or {}).get(at, like) for at in range(len(plan.outputs))}
        results = {
            at: arrays.empty([evaluate(n, sizes) for n in spec.shape], spec.dtype, places[at])
            for at, spec in enumerate(plan.outputs)
            if at not in self._written and places[at] is not None
        }
        # A result may only take its operand's place if nothing reads the old value.
        apart = {x - self._first for x, _ in self.interface.writes.items() - set(plan.in_place)}
        moved = [group for group in state.groups if not apart.isdisjoint(group.places)]
        old = state.in_order(group.block.addresses for group in state.groups)
        new = state.in_order((x.spare() if x in moved else x.block).addresses for x in state.groups)
        addresses = [*map(arrays.address, inputs), *old, *map(arrays.address, seeds)]
        made = {at: arrays.address(result) for at, result in results.items()}
        made |= {at: new[buffer] for at, buffer in self._written.items()}
        addresses += [made.get(at, 0) for at in range(len(plan.outputs))]
        (run or instance.run)(self.name, sizes, addresses)
        for group in moved:
            for at in map(group.places.index, self._unwritten.intersection(group.places)):
                group.spare().buffers[at][...] = group.block.buffers[at]
            group.swap()
        state.advance(count)
        return [results.get(at) for at in range(self.interface.outputs)]
