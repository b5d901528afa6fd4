"""Checks a call's tensors against what was compiled, and finds the symbolic sizes in them."""

import functools
import math
import re
from collections.abc import Sequence

import numpy as np
import torch

from tvmcast.compiler.sizes import Constraints
from tvmcast.runtime.errors import AllocationError, ArgumentError
from tvmcast.runtime.plan import TensorSpec
from tvmcast.runtime.symbolic import Size, evaluate, symbols, terms

Shapes = tuple[Sequence[int], ...]


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` in the row-major form that kernels read."""
    if tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return allocate(tensor.shape, tensor.dtype).copy_(tensor.detach())


def allocate(
    shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None
) -> torch.Tensor:
    """Row-major memory of `shape`, whose axes are the tensor's in `order`."""
    try:
        if order is not None:
            sizes = [shape[order.index(axis)] for axis in range(len(order))]
            return torch.empty_permuted(sizes, order, dtype=dtype, device="cpu")
        return torch.empty(shape, dtype=dtype, device="cpu")
    except RuntimeError as error:
        size = math.prod(shape) * dtype.itemsize
        raise AllocationError(f"cannot allocate {size:,} bytes for shape {tuple(shape)}") from error


def _bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().unsqueeze(-1).view(torch.uint8).numpy()


def require_separate(tensors: Sequence[torch.Tensor], names: Sequence[str], written: int) -> None:
    """A trace takes arguments to be separate, so it would miss a write's effect on another."""
    target = tensors[written]
    for at, other in enumerate(tensors):
        if at != written and np.shares_memory(_bytes(target), _bytes(other.resolve_neg())):
            raise ArgumentError(
                f"argument '{names[written]}' shares memory with '{names[at]}', "
                "and the model writes to it; pass a clone"
            )


def solve(size: Size, extent: int, known: dict[str, int]) -> None:
    """Finds the symbol of a size that has the form `a * symbol + b`."""
    match [term for term in terms(size) if term[0]]:
        case [((symbol,), scale)] if symbol in symbols(size):
            known.setdefault(symbol.key, (extent - dict(terms(size)).get((), 0)) // scale)


class InputChecker:
    def __init__(self, specs: Sequence[TensorSpec], constraints: Constraints) -> None:
        self._specs, self._constraints = specs, constraints
        self._dtypes = [getattr(torch, spec.dtype) for spec in specs]
        self._sizes = functools.lru_cache(maxsize=1024)(self._find_sizes)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> dict[str, int]:
        for tensor, spec, dtype in zip(tensors, self._specs, self._dtypes):
            if tensor.dtype is not dtype:
                raise ArgumentError(
                    f"argument '{spec.name}': expected dtype {dtype}, got {tensor.dtype}"
                )
        return self._sizes(tuple(tensor.shape for tensor in tensors))

    def _explain(self, text: str, sizes: dict[str, int]) -> str:
        """Says where each size symbol in `text` comes from."""
        notes = []
        for name in dict.fromkeys(re.findall(r"\bs\d+\b", text)):
            places = (
                f"axis {axis} of '{spec.name}'"
                for spec in self._specs
                for axis, size in enumerate(spec.shape)
                if name in {symbol.key for symbol in symbols(size)}
            )
            value = f" = {sizes[name]}" if name in sizes else ""
            notes.append(f"{name}{value} comes from {next(places)}")
        return f"{text} ({'; '.join(notes)})" if notes else text

    def _find_sizes(self, shapes: Shapes) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for spec, shape in zip(self._specs, shapes):
            for size, extent in zip(spec.shape, shape) if len(shape) == len(spec.shape) else ():
                solve(size, extent, sizes)
        for spec, shape in zip(self._specs, shapes):
            ranks_agree = len(shape) == len(spec.shape)
            if not ranks_agree or tuple(shape) != tuple(evaluate(s, sizes) for s in spec.shape):
                problem = f"argument '{spec.name}': expected shape {spec.shape}, got {tuple(shape)}"
                raise ArgumentError(self._explain(problem, sizes))
        for name, value in sizes.items():
            low, high = self._constraints.ranges.get(name, (0, math.inf))
            if not low <= value <= high:
                limit = f"at least {low}" if value < low else f"at most {high:.0f}"
                raise ArgumentError(self._explain(f"expected size {name} to be {limit}", sizes))
        if (condition := self._constraints.violated(sizes)) is not None:
            problem = f"the model was traced for sizes that satisfy {condition}"
            raise ArgumentError(self._explain(problem, sizes))
        return sizes
