"""Arithmetic, comparisons, activations and casts."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from tvmcast.compiler.frontends.onnx.graph import Node
from tvmcast.compiler.frontends.onnx.operators.table import Setting, converts
from tvmcast.compiler.frontends.onnx.values import Value, as_tensor, single_number, torch_dtype
from tvmcast.compiler.frontends.torch.sizes import Unsupported

_SIGNED = {torch.uint16: torch.int32, torch.uint32: torch.int64}
_SAME_NAME = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log
    Log1p Neg Reciprocal Relu Round Sigmoid Sin Sinh Sqrt Tan Tanh"""


def signed(x: Tensor) -> Tensor:
    """Converts the wider unsigned types, on which PyTorch has hardly any ops, to signed."""
    return x.to(_SIGNED[x.dtype]) if x.dtype in _SIGNED else x


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts only if the dtype differs, since any cast pins the dtype under a policy."""
    return x if x.dtype is dtype else x.to(dtype)


def widened(x: Tensor) -> Tensor:
    """In a float type that the steps of a formula do not overflow."""
    return cast(
        x,
        torch.float32
        if x.dtype in (torch.float16, torch.bfloat16, torch.float32)
        else torch.float64,
    )


def _add(name: str, function: Callable[..., Tensor]) -> None:
    """Adds an operator of one operand, or of any number that are combined in turn."""

    @converts(name)
    def apply(first: Tensor, *others: Tensor) -> Tensor:
        operands = map(signed, (first, *others))
        result = function(*operands) if name in _UNARY else functools.reduce(function, operands)
        return result if result.dtype is torch.bool else cast(result, first.dtype)


_UNARY: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME.split()},
    "BitwiseNot": torch.bitwise_not,
    "HardSwish": functional.hardswish,
    "Mish": functional.mish,
    "Not": torch.logical_not,
    "Sign": lambda x: torch.where(x.isnan(), x, x.sign()),
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
}
_COMBINING: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Sub": torch.sub,
    "Sum": torch.add,
    "Xor": torch.logical_xor,
}
for _name, _function in (_UNARY | _COMBINING).items():
    _add(_name, _function)


@converts("Mean")
def _mean(*operands: Tensor) -> Tensor:
    return functools.reduce(torch.add, operands) / len(operands)


@converts("Mod")
def _mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return cast((torch.fmod if fmod else torch.remainder)(signed(a), signed(b)), a.dtype)


@converts("Pow")
def _pow(x: Tensor, exponent: Value) -> Tensor:
    if x.is_floating_point() and (number := single_number(exponent)) is not None:
        return x**number
    power = signed(as_tensor(exponent))
    if power.is_floating_point() and not x.is_floating_point():
        return (x.double() ** power.double()).to(x.dtype)
    return x ** cast(power, x.dtype)


@converts("BitShift", direction=("LEFT", "RIGHT"))
def _shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    values, bits = signed(x), 8 * x.element_size()
    steps = signed(count).clamp(0, bits - 1)
    is_left, is_whole = direction == "LEFT", steps == signed(count)
    shifted = values << steps if is_left else values >> steps
    beyond = torch.zeros_like(values) if is_left or not x.dtype.is_signed else values >> bits - 1
    return cast(torch.where(is_whole, shifted, beyond), x.dtype)


@converts("Where")
def _where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return cast(torch.where(condition, signed(x), signed(y)), x.dtype)


@converts("Clip")
def _clip(x: Tensor, min: Value | float | None = None, max: Value | float | None = None) -> Tensor:
    result = signed(x)
    for bound, limit in ((min, torch.clamp_min), (max, torch.clamp_max)):
        if bound is not None:
            number = bound if isinstance(bound, float) else single_number(bound)
            result = limit(result, signed(as_tensor(bound)) if number is None else number)
    return cast(result, x.dtype)


@converts("IsInf")
def _is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isinf() & torch.where(x < 0, bool(detect_negative), bool(detect_positive))


@converts("Cast")
def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, torch_dtype(to))


@converts("CastLike")
def _cast_like(x: Tensor, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, like.dtype)


@converts("BitCast")
def _bit_cast(x: Tensor, *, to: int) -> Tensor:
    return x.view(torch_dtype(to))


@converts("Identity")
def _identity(x: Value) -> Value:
    return x


@converts("Dropout")
def _dropout(
    x: Tensor,
    ratio: Value | float | None = None,
    training: Setting | None = None,
    *,
    seed: int = 0,
    node: Node,
) -> tuple[Tensor, Tensor]:
    if training and training[0] and single_number(ratio) != 0:
        raise Unsupported("dropout in training mode is not supported")
    return x, torch.ones_like(x, dtype=torch.bool if node.opset >= 10 else x.dtype)


@converts("Celu")
def _celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.celu(x, alpha)


@converts("Elu")
def _elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.elu(x, alpha)


@converts("Selu")
def _selu(
    x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return functional.elu(x, alpha) * gamma


@converts("Gelu", approximate=("none", "tanh"))
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


@converts("HardSigmoid")
def _hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clamp(0, 1)


@converts("LeakyRelu")
def _leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@converts("Shrink")
def _shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return cast(torch.where(x < -lambd, x + bias, torch.where(x > lambd, x - bias, 0)), x.dtype)


@converts("Swish")
def _swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * torch.sigmoid(x * alpha)


@converts("ThresholdedRelu")
def _thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, 0)
