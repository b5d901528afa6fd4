"""Masked writes of a value that needs a gradient, rewritten as ops with static shapes.

PyTorch's derivatives select by the mask, which gives a size that depends on its values.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tvmcast.runtime.device import own_ops
from tvmcast.runtime.device.schemas import Op
from tvmcast.runtime.torch_compat import DispatchKey, dispatcher

aten = torch.ops.aten


def _masked_fill(x: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    if value.ndim or mask.dtype is not torch.bool:
        return NotImplemented
    return torch.where(mask, value.to(x), x)


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor) -> Tensor:
    return _masked_fill(x, torch.zeros_like(x, dtype=torch.bool).index_fill(dim, index, 1), value)


def _index_put(
    x: Tensor, index: list[Tensor | None], values: Tensor, adds: bool = False, _: bool = False
) -> Tensor:
    *leading, mask = index or [None]
    if mask is None or mask.dtype is not torch.bool or any(i is not None for i in leading):
        return NotImplemented
    trailing = x.ndim - len(leading) - mask.ndim
    fits = mask.shape == x.shape[len(leading) :][: mask.ndim] and values.dtype is x.dtype
    if not (fits and mask.ndim and values.numel()) or values.ndim > len(leading) + 1 + trailing:
        return NotImplemented
    mask, values = mask.to(x.device), values[(None,) * (len(leading) + 1 + trailing - values.ndim)]
    if (count := values.shape[len(leading)]) != 1:
        positions = own_ops.selected(mask, count).unbind(1)
        return aten.index_put(x, [*leading, *positions], values, adds)
    values = values.unflatten(len(leading), [1] * mask.ndim).to(x.device).expand(x.shape)
    return torch.where(mask[(..., *[None] * trailing)], x + values if adds else values, x)


def _kernel(op: Op, rewrite: Callable[..., Tensor], at: int, /, *args: Any) -> Any:
    """Uses `rewrite` if the written value, `args[at]`, needs a gradient."""
    result: Any = NotImplemented
    if args[at].requires_grad and torch.is_grad_enabled():
        result = rewrite(*args)
    if result is NotImplemented:
        return dispatcher.run_kernel(op, DispatchKey.Autograd, *args)
    return args[0].copy_(result) if op.overloadpacket.__name__.endswith("_") else result


_REWRITES: list[tuple[tuple[Op, ...], Callable[..., Tensor], int]] = [
    ((aten.masked_fill.Tensor, aten.masked_fill_.Tensor), _masked_fill, 2),
    ((aten.index_fill.int_Tensor, aten.index_fill_.int_Tensor), _index_fill, 3),
    (
        (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default),
        _index_put,
        2,
    ),
]
KERNELS: dict[Op, Callable[..., object]] = {
    op: functools.partial(_kernel, op, rewrite, at) for ops, rewrite, at in _REWRITES for op in ops
}
