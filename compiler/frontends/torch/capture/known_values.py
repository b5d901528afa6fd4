"""Compiles in the values of small arguments that hold sizes, such as a grid of image patches.

While the model is traced, whatever follows from those values alone is computed there and then. So
it can set a shape, a branch or a loop.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tvmcast.compiler.frontends.torch.capture.structure import TRACED
from tvmcast.runtime.errors import CaptureError
from tvmcast.runtime.torch_compat import pytree
from tvmcast.runtime.torch_compat.tracer import untraced

_HOLDS_SIZES = re.compile("grid|size|shape")
_MOST_VALUES = 256
_FACTORIES = {torch.arange, torch.as_tensor, torch.full, torch.ones, torch.tensor, torch.zeros}
_TAKE_SIZES = {"expand", "narrow", "repeat", "reshape", "split", "unflatten", "view"}
_WRITES = re.compile(r"__setitem__|__i(add|sub|mul|truediv|floordiv|and|or|xor)__|.*[^_]_")


@dataclass(frozen=True)
class Known:
    """Stands in for an integer tensor among a call's arguments, as a constant."""

    values: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype


def sizes_among(named: Mapping[str, object]) -> dict[str, Known]:
    """The arguments that are small integer tensors, and are named as sizes are."""
    return {
        name: Known(tuple(x.flatten().tolist()), tuple(x.shape), x.dtype)
        for name, x in named.items()
        if type(x) is torch.Tensor and x.dtype in (torch.int32, torch.int64)
        if x.numel() <= _MOST_VALUES and _HOLDS_SIZES.search(name)
    }


class _Folding(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.known: dict[int, torch.Tensor] = {}

    def as_constant(self, value: Any, is_size: bool = False) -> Any:
        """A known tensor as the trace should have it, which no later write changes."""
        if isinstance(value, slice):
            return slice(
                *(self.as_constant(x, True) for x in (value.start, value.stop, value.step))
            )
        if id(value) not in self.known:
            return value
        with untraced():
            return value.item() if is_size and not value.ndim else value.clone()

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        leaves = pytree.tree_leaves((args, kwargs))
        leaves += [y for x in leaves if isinstance(x, slice) for y in (x.start, x.stop, x.step)]
        known = [id(x) in self.known for x in leaves if isinstance(x, TRACED)]
        if all(known) and (known or function in _FACTORIES) and "rand" not in name:
            with untraced():
                result = function(*args, **kwargs)
                # A model often fills a new float tensor with what it computes.
                is_kept = known or not result.is_floating_point()
            if is_kept:
                made = (x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor))
                self.known |= {id(x): x for x in made}
                return result
        written = kwargs.get("out", args[0] if args and _WRITES.fullmatch(name) else None)
        if id(written) in self.known:
            raise CaptureError("it writes what it computes into a tensor that its sizes gave")
        is_size = name in _TAKE_SIZES
        args, kwargs = pytree.tree_map(lambda x: self.as_constant(x, is_size), (args, kwargs))
        return function(*args, **kwargs)


def call(function: Callable[..., object], /, **named: Any) -> object:
    """Calls `function` in a trace, with a real tensor in the place of each `Known`."""
    folding = _Folding()
    for name, x in named.items():
        if isinstance(x, Known):
            with untraced():
                named[name] = torch.tensor(x.values, dtype=x.dtype).reshape(x.shape)
            folding.known[id(named[name])] = named[name]
    with folding:
        result = function(**named)
    return pytree.tree_map_only(torch.Tensor, folding.as_constant, result)
