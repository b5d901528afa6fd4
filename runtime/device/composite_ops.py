"""Ops that PyTorch expects an accelerator to fuse, written with ones that the device records."""

from collections.abc import Callable

import torch

from tvmcast.runtime.device import (
    ctc,
    grouped,
    masked_writes,
    packed_sequences,
    recording,
    recurrent_modules,
    storage,
)
from tvmcast.runtime.device.schemas import Op, schema_of
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.torch_compat.naming import device_name

aten = torch.ops.aten
Tensor = torch.Tensor


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    *rest: float,
) -> tuple[Tensor, ...]:
    """Records `native_batch_norm`, whose schema hides its writes to the running statistics."""
    if mean is None or variance is None:
        op, args = aten._native_batch_norm_legit.no_stats, (x, weight, bias, training)
        return recording.record(schema_of(op), *args, *rest)
    operands = x, weight, bias, mean, variance
    if not training:
        storage.storage_of(mean).is_weight = storage.storage_of(variance).is_weight = True
        op = aten._native_batch_norm_legit_no_training.default
        return recording.record(schema_of(op), *operands, *rest)
    op = aten._native_batch_norm_legit_functional.default
    *results, new_mean, new_variance = recording.record(schema_of(op), *operands, True, *rest)
    mean.data.copy_(new_mean)
    variance.data.copy_(new_variance)
    return tuple(results)


def _index_put(
    x: Tensor, index: list[Tensor | None], values: Tensor, adds: bool = False, _: bool = False
) -> Tensor:
    return recording.record(schema_of(aten.index_put_.default), x, index, values, adds)


def _bernoulli(x: Tensor, probability: float = 0.5, **options: object) -> Tensor:
    """Records `bernoulli_` with its default probability, which the functional form lacks."""
    return recording.record(schema_of(aten.bernoulli_.float), x, probability, **options)


def _histc(x: Tensor, *args: float, **kwargs: float) -> Tensor:
    """Records `histc`, which on an accelerator takes integers too."""
    values = x if x.is_floating_point() else x.double()
    return recording.record(schema_of(aten.histc.default), values, *args, **kwargs).to(x.dtype)


def _unscale(gradients: list[Tensor], found: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        # Zero times anything is NaN exactly where that thing is not finite.
        found.masked_fill_(gradient.mul(0).sum().isnan(), 1)
        gradient.mul_(inverse_scale.reshape(()))


def _update_scale(
    scale: Tensor, tracker: Tensor, found: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    overflowed, grown = found.reshape(()) != 0, scale * growth
    is_due = tracker + 1 == interval
    kept = torch.where(is_due & grown.isfinite(), grown, scale)
    tracker.copy_(torch.where(overflowed | is_due, 0, tracker + 1))
    return scale.copy_(torch.where(overflowed, scale * backoff, kept))


def _bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    sides = (left.shape[-1:], right.shape[-1:], left.shape[:-1])
    fits = weight.ndim == 3 and sides == (weight.shape[1:2], weight.shape[2:], right.shape[:-1])
    if not fits or (bias is not None and bias.shape != weight.shape[:1]):
        raise ArgumentError("bilinear: the inputs, the weight and the bias do not fit each other")
    mixed = torch.nn.functional.linear(right, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    result = (mixed * left.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def _lstm_cell(
    inputs: Tensor, hidden: Tensor, memory: Tensor, *biases: Tensor | None
) -> tuple[Tensor, ...]:
    gates = sum((bias for bias in biases if bias is not None), inputs + hidden)
    admit, forget, candidate, release = gates.chunk(4, 1)
    memory = forget.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
    return release.sigmoid() * memory.tanh(), memory, gates


def _gru_cell(
    inputs: Tensor, hidden: Tensor, state: Tensor, *biases: Tensor | None
) -> tuple[Tensor, ...]:
    sides = zip((inputs, hidden), (*biases, None, None))
    given, recalled = ((x if bias is None else x + bias).chunk(3, 1) for x, bias in sides)
    reset, update = ((given[gate] + recalled[gate]).sigmoid() for gate in (0, 1))
    candidate = (given[2] + reset * recalled[2]).tanh()
    return (state - candidate) * update + candidate, update


KERNELS: dict[Op, Callable[..., object]] = {
    aten.native_batch_norm.default: _batch_norm,
    aten._native_batch_norm_legit.default: _batch_norm,
    aten._index_put_impl_.default: _index_put,
    aten.bernoulli_.float: _bernoulli,
    aten.histc.default: _histc,
    aten._grouped_mm.default: grouped.grouped_mm,
    aten._pack_padded_sequence.default: packed_sequences.pack,
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    aten._amp_update_scale_.default: _update_scale,
}
DIFFERENTIABLE: dict[Op, Callable[..., object]] = {
    **recurrent_modules.KERNELS,
    aten._pad_packed_sequence.default: packed_sequences.pad,
    **dict.fromkeys([aten.ctc_loss.IntList, aten.ctc_loss.Tensor], ctc.loss),
    aten.bilinear.default: _bilinear,
    aten._thnn_fused_lstm_cell.default: _lstm_cell,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    # Without this, `model.to("tvm")` makes new parameters, which unties shared ones.
    aten._has_compatible_shallow_copy_type.default: lambda *tensors: all(
        x.layout is torch.strided and x.device.type in ("cpu", device_name()) for x in tensors
    ),
}
"""Kernels that run above autograd, which sees the ops inside them."""
BEFORE_AUTOGRAD: dict[Op, Callable[..., object]] = {
    **masked_writes.KERNELS,
    aten._pack_padded_sequence.default: packed_sequences.pack,
}
"""Kernels that take the place of autograd's, whose derivatives would not compile once for all."""
