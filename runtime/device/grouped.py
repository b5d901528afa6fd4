"""`grouped_mm` as an op that can be traced in any dtype. PyTorch traces only bfloat16."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.torch_compat import stock_grouped_mm


@torch.library.custom_op("tvmcast::grouped_mm", mutates_args=(), device_types="cpu")
def _grouped_mm(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    return stock_grouped_mm(left, right, offsets).contiguous()


@_grouped_mm.register_fake
def _result_like(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    groups = offsets.shape if left.ndim == right.ndim else ()
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    (left, right, offsets), gradient = ctx.saved_tensors, gradient.contiguous()
    return _grouped_mm(gradient, right.mT, offsets), _grouped_mm(left.mT, gradient, offsets), None


_grouped_mm.register_autograd(_gradients, setup_context=_save)


def grouped_mm(
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if bias is not None or {right.dtype, out_dtype or left.dtype} != {left.dtype}:
        raise ArgumentError("grouped_mm: it takes no bias, and one dtype for operands and result")
    stacks = [x.shape[:1] for x in (left, right) if x.ndim == 3]
    if not {left.ndim, right.ndim} <= {2, 3} or left.shape[-1] != right.shape[-2]:
        raise ArgumentError(f"grouped_mm: cannot multiply {[*left.shape]} by {[*right.shape]}")
    if offs is None and len(stacks) == 2:
        return torch.bmm(left, right)
    if (
        offs is None
        or offs.dtype != torch.int32
        or offs.ndim != 1
        or stacks not in ([], [offs.shape])
    ):
        raise ArgumentError("grouped_mm: a 2D operand needs offs, with an int32 for each group")
    return _grouped_mm(left, right, offs)


TRACEABLE: dict[object, Callable[..., Tensor]] = {stock_grouped_mm: grouped_mm}
"""What a trace calls in place of PyTorch's functions."""
