"""Complex tensors on the device: views of real ones whose last axis holds the two parts."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tvmcast.runtime.device import complex_formulas
from tvmcast.runtime.device.schemas import Schema
from tvmcast.runtime.torch_compat import dispatcher, pytree

aten = torch.ops.aten
_FROM_REAL = (aten.complex.default, aten.polar.default, aten._fft_r2c.default)
_PART_DTYPES = (torch.float32, torch.float64)
_as_complex = dispatcher.cpu_kernel(aten.view_as_complex.default)


def _pairs(real: Tensor, imag: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(real, imag), -1).contiguous()


def _joined(real: Tensor, imag: Tensor) -> Tensor:
    if real.dtype is not imag.dtype or real.dtype not in _PART_DTYPES:
        return NotImplemented
    return _as_complex(_pairs(real, imag))


def copy(target: Tensor, source: Tensor) -> None:
    """Copies between two tensors on the device, of which at least one is complex."""
    if not target.is_complex():
        target.copy_(source != 0 if target.dtype is torch.bool else source.real)
    elif target.is_conj():
        copy(target.conj(), source.conj())
    else:
        torch.view_as_real(target).copy_(_pairs(*complex_formulas.parts(source)))


def _is_complex(value: object) -> bool:
    dtype = getattr(value, "dtype", value)
    return dtype.is_complex if isinstance(dtype, torch.dtype) else isinstance(value, complex)


def run(schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The op's result, or `NotImplemented` unless it is on complex numbers and has a formula."""
    op, inputs = schema.functional, schema.functional_kwargs(kwargs)
    if op not in _FROM_REAL and not any(map(_is_complex, pytree.tree_leaves((args, inputs)))):
        return NotImplemented
    formula = _joined if op is aten.complex.default else op and complex_formulas.formula_for(op)
    result = formula(*args, **inputs) if formula else NotImplemented
    if result is NotImplemented or not schema.written:
        return result
    target = schema.argument(schema.written[0], args, kwargs)
    if schema.outs:
        target.resize_(result.shape)
    fits = target.shape == result.shape and torch.can_cast(result.dtype, target.dtype)
    return target.copy_(result) if fits else NotImplemented
