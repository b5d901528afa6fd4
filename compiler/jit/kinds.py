"""Sorts calls into kinds, and chooses which of their sizes are symbolic."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tvmcast.compiler.backends.gpu import ops_in_tf32
from tvmcast.compiler.frontends.torch.capture import structure
from tvmcast.compiler.frontends.torch.capture.examples import PerTensor
from tvmcast.compiler.jit import writes
from tvmcast.compiler.jit.dispatch import JitDispatcher
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution.arguments import Arguments, ParameterNames
from tvmcast.runtime.execution.dispatch import Shapes

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_MOST_KEPT = 32
AUTOCAST = "torch.autocast is on; give optimize a precision instead"


class ForPyTorch(Exception):
    """No part of a call should be compiled. The message says why."""


@dataclass
class Kind:
    """The calls that differ only in their tensors' sizes and values."""

    arguments: Arguments
    types: list[Any]
    graphs: JitDispatcher[Any] = field(default_factory=JitDispatcher)
    obstacle: str | None = None
    """Why they cannot be one graph."""

    def dims(self, shapes: Shapes, varies_from_start: bool, smallest: int) -> PerTensor:
        """Picks the symbolic sizes for a new graph, as `JitDispatcher.varying` does."""
        # A batch, and a sequence. An image's sides rarely change, and are faster if fixed.
        leading = {
            name: varies_from_start * (2 if rank <= 3 or not dtype.is_floating_point else 1)
            for name, (dtype, rank, *_) in zip(self.arguments.names, self.types)
        }
        return self.graphs.varying(shapes, leading, smallest)

    def attempts(self, shapes: Shapes, varies_from_start: bool) -> Iterator[PerTensor]:
        """The choices of symbolic sizes, most general first. A size of 1 may broadcast."""
        if varies_from_start:
            yield self.dims(shapes, True, 0)
            yield self.dims(shapes, True, 2)
        yield self.dims(shapes, False, 2)
        yield PerTensor()

    def why_new(self, shapes: Shapes) -> str:
        if self.graphs.seen:
            return f"no graph holds for the shapes {', '.join(map(str, dict.fromkeys(shapes)))}"
        return f"it was called with new arguments ({', '.join(self.arguments.templates)})"


class NotOneGraph(Exception):
    """A kind of call cannot be compiled whole."""

    def __init__(self, reason: str, kind: Kind | None = None) -> None:
        super().__init__(reason)
        self.kind = kind
        """The calls that need not be tried again while the module stays as it is."""


def _types(tensors: Sequence[Any]) -> list[Any]:
    return [
        (x.dtype, x.ndim, x.device, x.is_cuda and ops_in_tf32())
        if type(x) in _PLAIN_TENSORS
        else None
        for x in tensors
    ]


def kind_among(kinds: list[Kind], named: Mapping[str, object]) -> tuple[Kind, list[torch.Tensor]]:
    """Finds the kind of a call with these arguments, or adds it. Also returns its tensors."""
    for kind in kinds:
        try:
            tensors = kind.arguments.tensors((), named)
        except (ArgumentError, RuntimeError, ValueError):
            continue
        if _types(tensors) == kind.types:
            break
    else:
        arguments = structure.arguments_of(ParameterNames([]), (), named)
        tensors = arguments.tensors((), named)
        kind = Kind(arguments, _types(tensors))
        if None in kind.types:
            raise ForPyTorch("an argument is an array, or a subclass of Tensor")
        kinds[_MOST_KEPT:] = [kind]
    if not all(map(writes.is_dense, tensors)):
        raise ForPyTorch("an argument is not a dense tensor on the CPU or a GPU")
    if torch.is_autocast_enabled("cuda") and any(tensor.is_cuda for tensor in tensors):
        raise ForPyTorch(AUTOCAST)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise ForPyTorch("an argument needs gradients; call the model under torch.no_grad()")
    if kind.obstacle:
        raise NotOneGraph(kind.obstacle, kind)
    return kind, tensors
