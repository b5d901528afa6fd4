"""Encodes a batch's images, and gives each prompt the features for its placeholder tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arrays import Array
from tvmcast.runtime.execution.constraints import SIZE, solve
from tvmcast.runtime.execution.dispatch import Dispatcher
from tvmcast.runtime.execution.interface import Interface
from tvmcast.runtime.execution.model import new_seed
from tvmcast.runtime.execution.program import Instance
from tvmcast.runtime.generation.prompts import Prompt, as_numpy

_NUMPY = np.empty(0)


class Placed(NamedTuple):
    """What a prompt's steps take beside its tokens."""

    token: int
    features: list[np.ndarray]
    """Each has a row for each placeholder, on its last axis but one."""
    types: list[tuple[np.ndarray, int]]
    """The types of the prompt's tokens, and that of any token after them."""

    def of_run(self, prompt: np.ndarray, start: int, stop: int) -> list[np.ndarray]:
        first, last = (np.count_nonzero(prompt[:end] == self.token) for end in (start, stop))
        types = (np.append(x, [usual] * stop)[None, start:stop] for x, usual in self.types)
        return [*(x[..., first:last, :] for x in self.features), *types]


class _Call(NamedTuple):
    name: str
    sizes: dict[str, int]
    inputs: list[np.ndarray]


class Encoder:
    """Runs `images` on each entry of a batch, after `counts` for any sizes that values set."""

    def __init__(
        self, instance: Instance, interfaces: Mapping[str, Interface], images: Mapping[str, Any]
    ) -> None:
        self._instance, self._interfaces = instance, interfaces
        self._token, self._types = images["token"], images["types"]
        self._choose, self._choose_counts = (
            Dispatcher((k, x.constraints) for k, x in interfaces.items() if kind in k).choose
            for kind in ("images", "counts")
        )
        self._counts = "counts0" in interfaces
        self._specs = [x for x in interfaces["images0"].constraints.inputs if x.dtype != SIZE]
        self._empty_shapes = [
            [n if isinstance(n, int) else 0 for n in spec.shape]
            for spec in interfaces["main"].constraints.inputs
            if spec.name.startswith("features")
        ]

    def _entries(self, options: dict[str, Any]) -> list[list[np.ndarray]]:
        """Takes the pixels and their masks out of a call's options. A mask defaults to ones."""
        given, sizes = [options.pop(spec.name, None) for spec in self._specs], dict[str, int]()
        if given[0] is None:
            return []
        batches: list[np.ndarray] = []
        for spec, value in zip(self._specs, given):
            if value is None:
                value = np.ones([len(batches[0]), *(evaluate(n, sizes) for n in spec.shape[1:])])
            batch = as_numpy(value, spec.name)
            for size, extent in zip(spec.shape, batch.shape):
                solve(size, extent, sizes)
            is_ranked = batch.ndim == len(spec.shape) and (batches or batch.dtype.kind == "f")
            count = len(batches[0] if batches else batch) if is_ranked else 0
            if not is_ranked or batch.shape != (
                count,
                *(evaluate(n, sizes) for n in spec.shape[1:]),
            ):
                wanted = (
                    f"{'a mask' if batches else 'floats'} of shape {('batch', *spec.shape[1:])}"
                )
                raise ArgumentError(
                    f"argument '{spec.name}': expected {wanted}, got {batch.dtype} of shape "
                    f"{batch.shape}"
                )
            batches.append(batch.astype(spec.dtype, copy=False))
        return [[x[at : at + 1] for x in batches] for at in range(len(batches[0]))]

    def _run(self, call: _Call) -> list[np.ndarray]:
        name, sizes, inputs = call
        specs = self._instance.program.functions[name].plan.outputs
        results = [
            arrays.empty([evaluate(n, sizes) for n in x.shape], x.dtype, _NUMPY) for x in specs
        ]
        seeds = [new_seed()] if self._interfaces[name].takes_seed else []
        memory = [*map(arrays.dense, inputs), *seeds, *results]
        self._instance.run(name, sizes, list(map(arrays.address, memory)))
        return [arrays.to_numpy(Array(x, spec.dtype)) for x, spec in zip(results, specs)]

    def _rows(self, name: str, sizes: Mapping[str, int]) -> int:
        return evaluate(self._instance.program.functions[name].plan.outputs[0].shape[-2], sizes)

    def _call(self, entry: list[np.ndarray]) -> _Call:
        shapes, counts = tuple(x.shape for x in entry), []
        if self._counts:
            counts = self._run(_Call(*self._choose_counts(shapes), entry))
        return _Call(*self._choose((*shapes, *((int(n),) for n in counts))), [*entry, *counts])

    def _types_of(self, prompts: Sequence[Prompt], name: str, given: Any) -> list[np.ndarray]:
        if given is None and self._types[name] is None:
            raise ArgumentError(f"this model needs {name}; pass all that its processor returns")
        if given is None:
            return [np.empty(0, np.int64)] * len(prompts)
        types, shape = np.atleast_2d(as_numpy(given, name)), (len(prompts), len(prompts[0].given))
        if types.shape != shape or types.dtype.kind not in "iub":
            raise ArgumentError(
                f"argument '{name}': expected integers of shape {shape}, got {types.dtype} of "
                f"shape {types.shape}"
            )
        return [row[prompt.padding :].astype(np.int64) for row, prompt in zip(types, prompts)]

    def take(self, options: dict[str, Any]) -> dict[str, Any]:
        """Takes what a processor gives beside the tokens and their mask out of `options`."""
        names = [*(spec.name for spec in self._specs), *self._types, "labels"]
        return {name: options.pop(name, None) for name in names}

    def place(self, prompts: Sequence[Prompt], given: dict[str, Any]) -> list[Placed]:
        """Encodes the images, whose features fill the batch's placeholders in order."""
        types = [self._types_of(prompts, name, given[name]) for name in self._types]
        # An encoder that counts its images leaves out the zeros of a row that has none.
        calls = [self._call(x) for x in self._entries(given) if not self._counts or x[0].any()]
        ends = np.cumsum([np.count_nonzero(x.unpadded == self._token) for x in prompts])
        if (rows := sum(self._rows(call.name, call.sizes) for call in calls)) != ends[-1]:
            raise ArgumentError(
                f"the prompts have {ends[-1]:,} image tokens, and pixel_values gives features for "
                f"{rows:,}; pass all that the model's processor returns"
            )
        empties = [np.empty(shape, np.float32) for shape in self._empty_shapes]
        parts = zip(empties, *map(self._run, calls))
        features = [np.split(np.concatenate(x, -2, dtype=np.float32), ends, -2) for x in parts]
        usual = [x or 0 for x in self._types.values()]
        return [
            Placed(
                self._token, [x[at] for x in features], [(x[at], n) for x, n in zip(types, usual)]
            )
            for at in range(len(prompts))
        ]
