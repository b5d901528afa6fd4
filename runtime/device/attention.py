"""Attention under autograd, in the form that keeps no score matrix for the backward pass."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tvmcast.runtime.torch_compat import dispatcher

aten = torch.ops.aten
BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Attention by PyTorch's flash op for CPUs, or None where the CPU would not use that op."""
    if dropout or query.ndim != 4 or key.ndim != 4 or not torch.backends.cuda.flash_sdp_enabled():
        return None
    (batch, heads, queries, features), (_, shared, keys, _) = query.shape, key.shape
    is_regular = (
        key.shape == value.shape == (batch, shared, keys, features)
        and query.dtype == key.dtype == value.dtype
        and query.numel() * key.numel() > 0
        and (heads % shared == 0 if enable_gqa else heads == shared)
    )
    if not is_regular:
        return None
    if mask is not None:
        sizes = zip(reversed(mask.shape), (keys, queries, heads, batch))
        fits = mask.ndim in (2, 4) and all(ours in (1, theirs) for ours, theirs in sizes)
        if is_causal or mask.requires_grad or not fits:
            return None
        if mask.dtype is torch.bool:
            mask = torch.where(mask, 0.0, -math.inf).to(query.dtype)
        elif mask.dtype not in (query.dtype, torch.float32):
            return None
    return aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale
    )[0]


def backward(gradient: Tensor, *args: Any, **kwargs: Any) -> Sequence[Tensor]:
    """Flash attention's gradients, from plain ops if they will be differentiated in turn."""
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in (gradient, *args[:3]))):
        with dispatcher.below_autograd():
            return BACKWARD(gradient, *args, **kwargs)
    operands = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in args[:3]]
    output, _ = aten._scaled_dot_product_attention_math(
        *operands, kwargs.get("attn_mask"), *args[5:], scale=kwargs.get("scale"), enable_gqa=True
    )
    return torch.autograd.grad(output, operands, gradient, create_graph=True)
