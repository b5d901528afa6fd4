"""A call's arguments: their names, and the tensors inside them."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.structure import Slot, Template, match, put_together


class ParameterNames(NamedTuple):
    """Lets a call pass the same arguments by position or by name."""

    positional: list[str]
    rest: str = "args"
    """The parameter that takes any further positional arguments."""

    def by_name(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
        named = dict(zip(self.positional, args))
        for at, value in enumerate(args[len(named) :]):
            named[f"{self.rest}[{at}]"] = value
        for name, value in kwargs.items():
            if name in named:
                raise ArgumentError(f"argument '{name}' was given both by position and by name")
            named[name] = value
        return named


class Default(NamedTuple):
    """Describes an integer tensor that a call may leave out."""

    fill: int
    like: str
    axes: Sequence[int]
    """The axes of the argument `like` that give its shape."""


@dataclass(frozen=True)
class Arguments:
    """The shape of the call that a model was compiled for."""

    parameters: ParameterNames
    templates: Mapping[str, Template]
    names: Sequence[str]
    """The path of each tensor, such as "batch['ids']"."""
    defaults: Mapping[str, Default] = field(default_factory=dict)

    @functools.cached_property
    def _plain_count(self) -> int | None:
        """How many arguments there are, if they are tensors that may be given in their order."""
        slots = self.parameters.by_name([Slot(at) for at in range(len(self.names))], {})
        return len(slots) if slots == self.templates and not self.defaults else None

    def tensors(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        """What a call has in the place of each tensor."""
        if len(args) == self._plain_count and not kwargs:
            return list(args)
        named = self.parameters.by_name(args, kwargs)
        for name, (fill, like, axes) in self.defaults.items():
            if named.get(name) is None and named.get(like) is not None:
                shape = arrays.as_array(named[like], like).values.shape
                named[name] = np.full(
                    [n for at, n in enumerate(shape) if at in axes], fill, np.int64
                )
        if named.keys() != self.templates.keys():
            wanted, given = (f"{len(x)} ({', '.join(x)})" for x in (self.templates, named))
            raise ArgumentError(f"wrong arguments: expected {wanted}, got {given}")
        leaves: list[Any] = [None] * len(self.names)
        for name, template in self.templates.items():
            match(template, named[name], name, leaves)
        return leaves

    def with_tensors(self, tensors: Sequence[object]) -> dict[str, Any]:
        """The arguments by name, with these in the places of their tensors."""
        return {name: put_together(template, tensors) for name, template in self.templates.items()}


def overlapping(tensors: Sequence[arrays.Tensor], written: Sequence[int]) -> list[tuple[int, int]]:
    """Each position in `written`, paired with every other whose tensor shares memory with it."""
    spans = sorted(map(arrays.span, tensors))
    if all(stop <= start for (_, stop), (start, _) in itertools.pairwise(spans)):
        return []
    memory = list(map(arrays.as_bytes, tensors))
    pairs = itertools.product(written, range(len(tensors)))
    return [(a, b) for a, b in pairs if a != b and np.shares_memory(memory[a], memory[b])]
