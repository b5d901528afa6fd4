"""Ops on complex tensors, written with ops on their real and imaginary parts.

The device runs these, and the compiler traces them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tvmcast.runtime.device import own_ops
from tvmcast.runtime.device.nodes import map_leaves
from tvmcast.runtime.torch_compat import OpOverload

Formula = Callable[..., Any]

# These treat both parts alike. With each go the positions of the arguments that hold values.
_PARTWISE = {
    (): "zeros",
    (0,): """cat clone cumsum flip gather index index_select mean neg
        reflection_pad1d repeat roll select_backward slice_backward stack sum unfold_backward zero
        zeros_like new_zeros""",
    (1,): "full",
    (0, 1): "add as_strided_scatter copy fill rsub select_scatter slice_scatter sub",
    (0, 2): "constant_pad_nd index_put masked_fill",
    (0, 3): "index_add scatter_add",
    (1, 2): "where",
}
_PROMOTING = ("add", "rsub", "sub", "where")
_VALUES = {name: places for places, names in _PARTWISE.items() for name in names.split()}


def _is_complex(x: object) -> bool:
    return x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex)


def parts(x: Any) -> tuple[Any, Any]:
    if _is_complex(x):
        return x.real, x.imag
    return x, torch.zeros_like(x) if isinstance(x, Tensor) else 0


def _partwise(op: OpOverload, places: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    others = [x for at, x in enumerate(args) if at not in places]
    dtype = kwargs.get("dtype")
    if any(map(_is_complex, (*others, *kwargs.values()))) or (dtype and not dtype.is_complex):
        return NotImplemented
    is_real = isinstance(args[0], Tensor) and not (dtype or args[0].is_complex())
    if is_real and op.overloadpacket.__name__ not in _PROMOTING:
        return NotImplemented
    kwargs = {**kwargs, "dtype": dtype.to_real()} if dtype else kwargs

    def result(part: int) -> Tensor:
        chosen = (
            map_leaves(x, lambda leaf: parts(leaf)[part]) if at in places else x
            for at, x in enumerate(args)
        )
        return op(*chosen, **kwargs)

    real, imag = result(0), result(1)
    return torch.complex(real, imag.to(real.dtype))


def _bilinear(times: Callable[[Any, Any], Tensor]) -> Formula:
    def formula(left: Any, right: Any) -> Tensor:
        (a, b), (c, d) = parts(left), parts(right)
        return torch.complex(times(a, c) - times(b, d), times(a, d) + times(b, c))

    return formula


def _magnitude(z: Tensor) -> Tensor:
    return torch.hypot(z.real, z.imag)


def _angle(z: Tensor) -> Tensor:
    return torch.atan2(z.imag, z.real)


def _polar(radius: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(radius * angle.cos(), radius * angle.sin())


def _divide(left: Any, right: Any) -> Tensor:
    (a, b), (c, d) = parts(left), parts(right)
    if not _is_complex(right):
        return torch.complex(a / c, b / c)
    if not isinstance(right, Tensor):
        return left * (1 / right) if right else NotImplemented
    # Dividing by the magnitude twice keeps its square from overflowing.
    size = _magnitude(right)
    c, d = c / size, d / size
    real, imag = (torch.where(size == 0, x, y) for x, y in ((a, a * c + b * d), (b, b * c - a * d)))
    return torch.complex(real / size, imag / size)


def _sign(z: Tensor) -> Tensor:
    size = _magnitude(z)
    return _divide(z, size.masked_fill(size == 0, 1))


def _power(z: Any, exponent: Any) -> Tensor:
    if not isinstance(exponent, int | float) or exponent not in (1, 2, 3):
        return NotImplemented
    return functools.reduce(torch.mul, [z] * int(exponent - 1), z.clone())


def _equal(left: Tensor, right: Any) -> Tensor:
    (a, b), (c, d) = parts(left), parts(right)
    return (a == c) & (b == d)


def _transformed(
    real: Tensor, imag: Tensor, dims: Sequence[int], norm: int, forward: bool
) -> tuple[Tensor, Tensor]:
    for dim in dims:
        real, imag = own_ops.fourier(real, imag, dim, forward, norm)
    return real, imag


def _complex_to_complex(z: Tensor, dims: Sequence[int], norm: int, forward: bool) -> Tensor:
    return torch.complex(*_transformed(z.real, z.imag, dims, norm, forward))


def _real_to_complex(x: Tensor, dims: Sequence[int], norm: int, onesided: bool) -> Tensor:
    *others, last = dims
    count = x.shape[last] // 2 + 1 if onesided else x.shape[last]
    real, imag = (y.narrow(last, 0, count) for y in own_ops.fourier(x, None, last, True, norm))
    return torch.complex(*_transformed(real, imag, others, norm, True))


def _complex_to_real(z: Tensor, dims: Sequence[int], norm: int, length: int) -> Tensor:
    """The inverse of a one-sided transform. A frequency whose mirror is left out counts twice."""
    *others, last = dims
    count = length // 2 + 1
    frequency = torch.arange(count, device=z.device)
    weights = 1 + ((frequency > 0) & (2 * frequency < length))
    real, imag = (
        torch.constant_pad_nd(y.transpose(last, -1)[..., :count] * weights, [0, length - count])
        for y in _transformed(z.real, z.imag, others, norm, False)
    )
    signal, _ = own_ops.fourier(real, imag, -1, False, norm)
    return signal.transpose(last, -1).clone(memory_format=torch.contiguous_format)


def _short_time(
    x: Tensor,
    length: int,
    hop: int | None = None,
    width: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    gives_complex: bool | None = None,
    aligns_to_window: bool | None = None,
) -> Tensor:
    """`stft` without the writes in place that PyTorch's own decomposition has."""
    if aligns_to_window:
        return NotImplemented
    window = x.new_ones(width or length) if window is None else window
    before = (length - len(window)) // 2
    window = torch.constant_pad_nd(window, [before, length - len(window) - before])
    frames = x.unfold(-1, length, hop or length // 4) * window
    transform = torch.fft.fft if frames.is_complex() or onesided is False else torch.fft.rfft
    spectra = transform(frames, norm="ortho" if normalized else None).transpose(-1, -2)
    return torch.view_as_real(spectra) if gives_complex is False else spectra


_FORMULAS: dict[str, Formula] = {
    "abs.default": _magnitude,
    "angle.default": _angle,
    "polar.default": _polar,
    "sgn.default": _sign,
    "exp.default": lambda z: _polar(z.real.exp(), z.imag),
    "log.default": lambda z: torch.complex(_magnitude(z).log(), _angle(z)),
    "reciprocal.default": lambda z: _divide(1, z),
    "_conj_physical.default": lambda z: torch.complex(z.real, -z.imag),
    "pow.Tensor_Scalar": _power,
    **dict.fromkeys(["mul.Tensor", "mul.Scalar"], _bilinear(torch.mul)),
    **dict.fromkeys(["mm.default", "bmm.default"], _bilinear(torch.matmul)),
    **dict.fromkeys(["div.Tensor", "div.Scalar"], _divide),
    **dict.fromkeys(["eq.Tensor", "eq.Scalar"], _equal),
    **dict.fromkeys(["ne.Tensor", "ne.Scalar"], lambda left, right: ~_equal(left, right)),
    "stft.default": _short_time,
    "_fft_c2c.default": _complex_to_complex,
    "_fft_r2c.default": _real_to_complex,
    "_fft_c2r.default": _complex_to_real,
}


def formula_for(op: OpOverload) -> Formula | None:
    """The formula for an op with a complex operand or result. It may return `NotImplemented`."""
    if op.namespace != "aten":
        return None
    if (places := _VALUES.get(op.overloadpacket.__name__)) is not None:
        return functools.partial(_partwise, op, places)
    return _FORMULAS.get(op.__name__)
