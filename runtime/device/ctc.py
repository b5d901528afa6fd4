"""The CTC loss with its lengths as tensors, so that other lengths compile nothing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tvmcast.runtime.device import own_ops
from tvmcast.runtime.errors import ArgumentError

_REDUCTIONS = ("none", "mean", "sum")
_MEAN, _SUM = 1, 2
Lengths = Tensor | Sequence[int]


def _as_vector(name: str, lengths: Lengths, like: Tensor) -> Tensor:
    given = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths, dtype=torch.int64)
    if given.is_floating_point() or given.numel() != like.shape[1]:
        raise ArgumentError(f"ctc_loss: {name} must hold one integer for each of the batch")
    return given.reshape(-1).to(like.device)


def _longest(targets: Tensor, lengths: Lengths, frames: int) -> int:
    if targets.ndim == 2:
        return targets.shape[1]
    if type(lengths) is Tensor and lengths.is_cpu:
        lengths = lengths.reshape(-1).tolist()
    if isinstance(lengths, Tensor):
        return torch.sym_min(targets.shape[0], frames)
    return min(max(0, *lengths), frames)


def loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    batched = log_probs.unsqueeze(1) if log_probs.ndim == 2 else log_probs
    if batched.ndim != 3 or not batched.is_floating_point() or 0 in batched.shape:
        raise ArgumentError(
            "ctc_loss: log_probs must be floats [frames, batch, classes], not empty"
        )
    if not 0 <= blank < batched.shape[2]:
        raise ArgumentError("ctc_loss: blank must be in label range")
    if targets.ndim != 1 and targets.shape[:-1] != batched.shape[1:2]:
        raise ArgumentError("ctc_loss: targets must be [batch, labels], or all in one vector")
    frames = _as_vector("input_lengths", input_lengths, batched)
    lengths = _as_vector("target_lengths", target_lengths, batched)
    longest = _longest(targets, target_lengths, batched.shape[0])
    losses = own_ops.ctc(batched, targets.to(batched.device), frames, lengths, longest, blank)
    if zero_infinity:
        losses = losses.masked_fill(losses == math.inf, 0)
    if reduction == _MEAN:
        return (losses / lengths.clamp_min(1)).mean()
    if reduction == _SUM:
        return losses.sum()
    return losses if log_probs.ndim == 3 else losses.squeeze(0)


def _named_loss(*args: Any, reduction: str = "mean", **options: Any) -> Tensor:
    if reduction not in _REDUCTIONS:
        raise ArgumentError(f"{reduction} is not a valid value for reduction")
    options["reduction"] = _REDUCTIONS.index(reduction)
    return loss(*args, **options)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4], output)
    ctx.options = inputs[4:]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    *operands, losses = ctx.saved_tensors
    scaled = own_ops.ctc_gradient(*operands, *ctx.options) * gradient[:, None]
    # `zero_infinity` has dropped such a loss, and its NaNs must not spread.
    is_dropped = (losses == math.inf) & (gradient == 0)
    return scaled.masked_fill(is_dropped[:, None], 0), *[None] * 5


torch.library.register_autograd(own_ops.ctc, _backward, setup_context=_save)
TRACEABLE: dict[object, Callable[..., Tensor]] = {
    torch.ctc_loss: loss,
    torch.nn.functional.ctc_loss: _named_loss,
}
"""What a trace calls in place of PyTorch's functions."""
