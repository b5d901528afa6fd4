"""Quantisation, and products of 8-bit codes, whose sums are exact in int32."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tvmcast.compiler.frontends.onnx.operators.convolution import AUTO_PADS, Ints, Window, convolved
from tvmcast.compiler.frontends.onnx.operators.elementwise import cast
from tvmcast.compiler.frontends.onnx.operators.shapes import along, is_number, padded
from tvmcast.compiler.frontends.onnx.operators.table import converts
from tvmcast.compiler.frontends.onnx.values import Known, Value, as_tensor, torch_dtype
from tvmcast.passes.transforms.codes import NARROW

DEEPEST_SUM = (2**31 - 1) // 255**2
"""Up to this depth, a sum of products of bytes fits int32 whatever their zero points."""


def _is_zero(zero: Value | None) -> bool:
    return zero is None or (isinstance(zero, Known) and not zero.array.any())


def _spread(grid: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, shaped to broadcast against `x`."""
    if block_size:
        return grid.index_select(axis, torch.arange(x.shape[axis]) // block_size)
    return grid.reshape(()) if is_number(grid.numel(), 1) else along(grid, axis, x.ndim)


def _codes(scaled: Tensor, zero: Tensor | int, dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    shifted = scaled.float().round() + zero
    # NaN becomes the least code, since converting it to an integer is undefined.
    return torch.where(shifted > limits.min, shifted, limits.min).clamp_max(limits.max).to(dtype)


@converts("QuantizeLinear")
def _quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    wide = torch_dtype(precision) if precision else scale.dtype
    scaled = cast(x, wide) / cast(_spread(scale, x, axis, block_size), wide)
    if zero is None:
        return _codes(scaled, 0, torch_dtype(output_dtype or "uint8"))
    return _codes(scaled, _spread(zero.float(), x, axis, block_size), zero.dtype)


@converts("DequantizeLinear")
def _dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    values = x.float()
    if not _is_zero(zero):
        values = values - _spread(as_tensor(zero).float(), x, axis, block_size)
    values = values * _spread(cast(scale, torch.float32), x, axis, block_size)
    return cast(values, torch_dtype(output_dtype) if output_dtype else scale.dtype)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # Row by row first, which threads can share.
    low, high = x.amin(-1).amin().clamp_max(0), x.amax(-1).amax().clamp_min(0)
    scale = torch.where(high == low, 1.0, (high - low) / 255)
    zero = _codes(-low / scale, 0, torch.uint8)
    return _codes(x / scale, zero.float(), torch.uint8), scale, zero


def _signed_weight(weight: Value, zero: Value | None) -> tuple[Tensor, Tensor | None]:
    """The codes and their zero point, if that is not 0, in int32 and within the range of int8."""
    codes, shift = as_tensor(weight), 128 * (weight.dtype is torch.uint8)
    codes = (codes.int() - shift).to(torch.int8) if shift else codes
    if isinstance(weight, Known) and weight.array.size:
        low, high = int(weight.array.min()) - shift, int(weight.array.max()) - shift
        # This changes no code. It tells the compiler that a faster product is exact for them.
        codes = codes.clamp(-NARROW, NARROW) if max(-low, high) <= NARROW else codes
    if (isinstance(zero, Known) and np.all(zero.array == shift)) or (zero is None and not shift):
        return codes.int(), None
    return codes.int(), torch.full((), -shift).int() if zero is None else as_tensor(
        zero
    ).int() - shift


@converts("MatMulInteger")
def _matmul_integer(
    a: Tensor, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Tensor:
    """The zero points are taken out after the product, which so stays one of bytes."""
    if len(b.shape) == 1:
        return _matmul_integer(a, as_tensor(b)[:, None], a_zero, b_zero)[..., 0]
    rows, (weight, zero) = a.int()[None] if a.ndim == 1 else a.int(), _signed_weight(b, b_zero)
    sums = rows @ weight
    if zero is not None:
        sums = sums - rows.sum(-1, True, dtype=torch.int32) * zero
    if not _is_zero(a_zero):
        totals = (weight if zero is None else weight - zero).sum(-2, True, dtype=torch.int32)
        offset = as_tensor(a_zero).int()
        sums = sums - (offset[:, None] if offset.ndim == 1 else offset) * totals
    return sums.squeeze(-2) if a.ndim == 1 else sums


@converts("ConvInteger", auto_pad=AUTO_PADS)
def _conv_integer(
    x: Tensor,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = Window.of(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
    weight, zero = _signed_weight(w, w_zero)
    centred = weight if zero is None else weight - _spread(zero, weight, 0)
    offset = x.new_zeros(()) if x_zero is None else as_tensor(x_zero).reshape(())
    if group != 1 or not torch.compiler.is_exporting():
        # Floats hold these sums exactly, and PyTorch lacks some convolutions of integers.
        is_shallow = weight[0].numel() * 255**2 < 2**24
        wide = torch.float32 if is_shallow and weight.shape[1] == 1 else torch.float64
        sums = convolved(x.to(wide) - offset.to(wide), centred.to(wide), None, window, group)
        return (sums if is_shallow else sums.long()).int()
    # The padding stands for 0, so it holds the zero point.
    inside = padded(x.new_ones(1, 1, *x.shape[2:], dtype=torch.bool), *window[3:])
    codes = torch.where(inside, padded(x, *window[3:]), offset).int()
    plain = Window(*window[:3], *[[0] * len(window.kernel)] * 2)
    sums = convolved(codes, weight, None, plain, 1)
    if zero is not None:
        totals = plain.sums(codes.sum(1, True, dtype=torch.int32)).int()
        sums = sums - totals * _spread(zero, sums, 1)
    return sums - offset.int() * along(centred.flatten(1).sum(1, dtype=torch.int32), 1, x.ndim)


@converts("tvmcast.Rescale")
def _rescale(
    sums: Tensor, scale: Tensor, weight_scale: Tensor, bias: Tensor | None = None, *, axis: int
) -> Tensor:
    """An integer product's sums, as the floats that its operands' codes stand for."""
    factor = scale.float().reshape(()) * _spread(weight_scale.float(), sums, axis)
    result = cast(sums.float() * factor, scale.dtype)
    return result if bias is None else result + (along(bias, 1, sums.ndim) if axis == 1 else bias)


def _centred(codes: Value, zero: Value, axis: int) -> Tensor:
    """Codes less their zero point, in float64, which holds the sums that int32 does not."""
    x, offset = as_tensor(codes).double(), as_tensor(zero).double()
    return x - (offset if offset.ndim > 1 else _spread(offset, x, axis))


@converts("QLinearMatMul")
def _quantised_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Value,
    b: Value,
    b_scale: Tensor,
    b_zero: Value,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    left, result, shift = (
        x.float()[:, None] if x.ndim == 1 and len(x) > 1 else x.float()
        for x in (a_scale, scale, zero)
    )
    if a.shape[-1] > DEEPEST_SUM:
        sums = _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)
    else:
        sums = _matmul_integer(a, b, a_zero, b_zero)
    return _codes(sums * (left * b_scale.float() / result), shift, zero.dtype)


@converts("QLinearConv", auto_pad=AUTO_PADS)
def _quantised_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Value,
    w: Value,
    w_scale: Tensor,
    w_zero: Value,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    if math.prod(w.shape[1:]) > DEEPEST_SUM:
        window = Window.of(x.shape[2:], w.shape[2:], strides, dilations, pads, auto_pad)
        sums = convolved(_centred(x, x_zero, 1), _centred(w, w_zero, 0), None, window, group)
    else:
        attrs: dict[str, Any] = {"dilations": dilations, "pads": pads, "strides": strides}
        sums = _conv_integer(x, w, x_zero, w_zero, auto_pad=auto_pad, group=group, **attrs)
    sums = sums if bias is None else sums + along(bias, 1, x.ndim)
    return _codes(sums * _spread(x_scale * w_scale / scale, sums, 1), zero.float(), zero.dtype)
