"""Elementwise ops."""

import math
from collections.abc import Callable
from typing import Any

from tvmcast.compiler.frontends.torch.lowering.table import (
    Call,
    common_dtype,
    computing,
    exactly,
    lowers,
)
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import GATES, PARAMETERS, Node, topological
from tvmcast.passes.ir.ops import Operand, add, apply, div, mul, sub, where
from tvmcast.passes.ir.table import FLOAT_FUNCTIONS
from tvmcast.runtime.core.dtypes import FLOATS, integer_range, widened


def _arithmetic(names: str, formula: Callable[..., Node]) -> None:
    """Registers `formula` on operands that have been promoted to the result's dtype."""
    lowers(names)(lambda call, *operands: formula(*(computing(x, call.dtype) for x in operands)))


def _direct(op: str) -> Callable[..., Node]:
    return lambda *operands: apply(op, *operands)


def _rounding(op: str) -> Callable[[Node], Node]:
    return lambda x: apply(op, x) if x.dtype in FLOATS else x


def _sign(x: Node) -> Node:
    if x.dtype == "bool":
        return x
    return sub(ops.cast(apply("lt", 0, x), x.dtype), ops.cast(apply("lt", x, 0), x.dtype))


def _clamp(x: Node, low: Operand, high: Operand) -> Node:
    return apply("minimum", apply("maximum", x, low), high)


def _ignoring_nan(op: str) -> Callable[[Node, Node], Node]:
    return lambda a, b: where(ops.is_nan(a), b, where(ops.is_nan(b), a, apply(op, a, b)))


def _lerp(start: Node, end: Node, weight: Node) -> Node:
    span, is_near = sub(end, start), apply("lt", apply("abs", weight), 0.5)
    return where(is_near, add(start, mul(weight, span)), sub(end, mul(span, sub(1, weight))))


def _softplus(x: Node, beta: Node, threshold: Node) -> Node:
    scaled = mul(x, beta)
    return where(apply("lt", threshold, scaled), x, div(_log1p(apply("exp", scaled)), beta))


def _log1p(x: Node) -> Node:
    """Uses the vector logarithm, corrected for the rounding of 1 + x."""
    whole = add(x, 1)
    corrected = mul(apply("log", whole), div(x, sub(whole, 1)))
    is_exact = apply("eq", sub(whole, 1), x)
    return where(apply("eq", whole, 1), x, where(is_exact, apply("log", whole), corrected))


def _leaky(x: Node, slope: Node) -> Node:
    return where(apply("lt", 0, x), x, mul(x, slope))


def _elu(x: Node, alpha: Node, scale: Node, input_scale: Node) -> Node:
    negative = mul(apply("expm1", mul(x, input_scale)), alpha)
    return mul(where(apply("lt", 0, x), x, negative), scale)


for _name in FLOAT_FUNCTIONS - {"cbrt", "gelu", "log1p"}:
    _arithmetic(_name, (_rounding if _name in ("ceil", "floor", "trunc") else _direct)(_name))
_FORMULAS: dict[str, Callable[..., Node]] = {
    "abs prims::abs": _direct("abs"),
    "neg prims::neg": _direct("neg"),
    "mul prims::mul": mul,
    "true_divide div.Tensor div.Scalar prims::div": div,
    "maximum max.other clamp_min prims::maximum": _direct("maximum"),
    "minimum min.other clamp_max prims::minimum": _direct("minimum"),
    "fmax": _ignoring_nan("maximum"),
    "fmin": _ignoring_nan("minimum"),
    "bitwise_and __and__": _direct("and"),
    "bitwise_or __or__": _direct("or"),
    "bitwise_xor __xor__": _direct("xor"),
    "bitwise_not": _direct("not"),
    "bitwise_left_shift __lshift__": _direct("shl"),
    "bitwise_right_shift __rshift__": _direct("shr"),
    "sign sgn": _sign,
    "log1p": _log1p,
    "reciprocal": lambda x: div(1, x),
    "rsqrt": lambda x: div(1, apply("sqrt", x)),
    "exp2": lambda x: apply("pow", 2, x),
    "relu": lambda x: apply("maximum", x, 0),
    "relu6": lambda x: _clamp(x, 0, 6),
    "hardtanh": _clamp,
    "hardsigmoid": lambda x: div(_clamp(add(x, 3), 0, 6), 6),
    "hardswish": lambda x: div(mul(x, _clamp(add(x, 3), 0, 6)), 6),
    "silu": lambda x: mul(x, apply("sigmoid", x)),
    "leaky_relu _prelu_kernel": _leaky,
    "elu": _elu,
    "softplus": _softplus,
    "lerp": _lerp,
    "angle": lambda x: where(
        ops.is_nan(x), x, mul(ops.cast(apply("lt", x, 0), widened(x.dtype)), math.pi)
    ),
    "hardshrink_backward softshrink_backward": lambda gradient, x, limit: where(
        apply("le", apply("abs", x), limit), 0, gradient
    ),
    "_neg_view _neg_view_copy": _direct("neg"),
}
for _names, _formula in _FORMULAS.items():
    _arithmetic(_names, _formula)


@lowers("round")
def _round(call: Call, x: Node, *, decimals: int = 0) -> Node:
    if decimals == 0 or x.dtype not in FLOATS:
        return _rounding("round")(x)
    first, second = (mul, div) if decimals > 0 else (div, mul)
    return second(apply("round", first(x, 10.0 ** abs(decimals))), 10.0 ** abs(decimals))


def _scaled(call: Call, x: Operand, alpha: Operand) -> Node:
    value = computing(x, call.dtype)
    is_one = not isinstance(alpha, Node) and alpha == 1
    return value if is_one else mul(value, computing(alpha, call.dtype))


@lowers("add.Tensor add.Scalar prims::add")
def _add(call: Call, x: Operand, y: Operand, scale: Operand = 1, *, alpha: Operand = 1) -> Node:
    return add(computing(x, call.dtype), _scaled(call, _scaled(call, y, scale), alpha))


@lowers("sub.Tensor sub.Scalar prims::sub")
def _sub(call: Call, x: Operand, y: Operand, scale: Operand = 1, *, alpha: Operand = 1) -> Node:
    return sub(computing(x, call.dtype), _scaled(call, _scaled(call, y, scale), alpha))


@lowers("addcmul addcdiv")
def _add_scaled(call: Call, x: Node, left: Node, right: Node, *, value: Operand) -> Node:
    combine = mul if "mul" in call.op.name() else div
    term = combine(_scaled(call, left, value), computing(right, call.dtype))
    return add(computing(x, call.dtype), term)


@lowers("rsub")
def _rsub(call: Call, x: Operand, y: Operand, scale: Operand = 1, *, alpha: Operand = 1) -> Node:
    return _sub(call, y, x, scale, alpha=alpha)


def _division_operands(call: Call, x: Operand, y: Operand) -> tuple[Node, Node]:
    x, y = computing(x, call.dtype), computing(y, call.dtype)
    if call.dtype not in FLOATS and not (
        y.op == "full" and y.attrs["value"] != 0 and not y.size_symbols()
    ):
        message = "ZeroDivisionError: integer division by zero"
        y = ops.check(y, apply("not", apply("eq", y, 0)), "ValueError", message)
    return x, y


def _needs_wrapping(rest: Node, divisor: Node) -> Node:
    """Where a remainder that has the dividend's sign must take the divisor's."""
    signs_differ = apply("xor", apply("lt", rest, 0), apply("lt", divisor, 0))
    return apply("and", signs_differ, apply("not", apply("eq", rest, 0)))


@lowers("fmod prims::fmod")
def _fmod(call: Call, x: Operand, y: Operand) -> Node:
    return apply("fmod", *_division_operands(call, x, y))


@lowers("remainder")
def _remainder(call: Call, x: Operand, y: Operand) -> Node:
    x, y = _division_operands(call, x, y)
    rest = apply("fmod", x, y)
    return where(_needs_wrapping(rest, y), add(rest, y), rest)


@lowers("floor_divide")
def _floor_divide(call: Call, x: Operand, y: Operand) -> Node:
    x, y = _division_operands(call, x, y)
    rest, plain = apply("fmod", x, y), div(x, y)
    quotient = div(sub(x, rest), y) if call.dtype in FLOATS else plain
    quotient = where(_needs_wrapping(rest, y), sub(quotient, 1), quotient)
    if call.dtype not in FLOATS:
        return quotient
    # The quotient is a whole number but for rounding, which flooring x / y would get wrong.
    whole = apply("copysign", apply("round", quotient), plain)
    return where(apply("eq", y, 0), plain, whole)


@lowers("div.Tensor_mode div.Scalar_mode")
def _div_mode(call: Call, x: Operand, y: Operand, *, rounding_mode: str | None) -> Node:
    if rounding_mode == "floor":
        return _floor_divide(call, x, y)
    quotient = div(*_division_operands(call, x, y))
    return _rounding("trunc")(quotient) if rounding_mode else quotient


@lowers("pow prims::pow")
def _pow(call: Call, base: Operand, exponent: Operand) -> Node:
    x = computing(base, call.dtype)
    if call.dtype == "bool":
        return apply("or", x, apply("not", computing(exponent, "bool")))
    if isinstance(exponent, int | float):
        magnitude = abs(exponent)
        if exponent == 0:
            return exactly(1, call.dtype)
        if magnitude in (0.5, 1, 2, 3, 4):
            power = apply("sqrt", x) if magnitude == 0.5 else x
            for _ in range(int(magnitude) - 1):
                power = mul(power, x)
            return power if exponent > 0 else div(1, power)
    return apply("pow", x, computing(exponent, call.dtype))


@lowers("gelu")
def _gelu(call: Call, x: Node, *, approximate: str) -> Node:
    if approximate == "none":
        return apply("gelu", x)
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    inner = mul(add(x, mul(mul(mul(x, x), x), 0.044715)), 2 * math.sqrt(2 / math.pi))
    return mul(x, apply("sigmoid", inner))


@lowers("clamp clip")
def _clamp_op(call: Call, x: Node, low: Operand | None, high: Operand | None) -> Node:
    result = computing(x, call.dtype)
    for op, bound in (("maximum", low), ("minimum", high)):
        if isinstance(bound, int) and call.dtype not in FLOATS:
            least, greatest = integer_range(call.dtype)
            bound = max(least, min(bound, greatest))
        elif isinstance(bound, Node) and call.dtype not in (*FLOATS, "bool") and not bound.rank:
            bound = _clamp(ops.cast(bound, "int64"), *integer_range(call.dtype))
        if bound is not None:
            result = apply(op, result, computing(bound, call.dtype))
    return result


def _comparison(op: str, swapped: bool = False, negated: bool = False) -> Callable[..., Node]:
    def lower(call: Call, x: Operand, y: Operand) -> Node:
        dtype = common_dtype(*call.traced_args[:2])
        operands = [exactly(x, dtype), exactly(y, dtype)]
        result = apply(op, *(reversed(operands) if swapped else operands))
        return apply("not", result) if negated else result

    return lower


lowers("eq prims::eq")(_comparison("eq"))
lowers("ne prims::ne")(_comparison("eq", negated=True))
lowers("lt prims::lt")(_comparison("lt"))
lowers("le prims::le")(_comparison("le"))
lowers("gt prims::gt")(_comparison("lt", swapped=True))
lowers("ge prims::ge")(_comparison("le", swapped=True))
for _name in ("and", "or", "xor", "not"):
    _arithmetic(f"logical_{_name}", _direct(_name))


@lowers("isnan")
def _isnan(call: Call, x: Node) -> Node:
    return ops.is_nan(x)


@lowers("isinf")
def _isinf(call: Call, x: Node) -> Operand:
    return apply("eq", apply("abs", x), math.inf) if x.dtype in FLOATS else False


@lowers("signbit")
def _signbit(call: Call, x: Node) -> Node:
    return apply("lt", apply("copysign", 1, x) if x.dtype in FLOATS else x, 0)


@lowers("where.self where.ScalarSelf where.ScalarOther where.Scalar prims::where")
def _where(call: Call, condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    values = computing(chosen, call.dtype), computing(otherwise, call.dtype)
    return where(ops.cast(condition, "bool"), *values)


@lowers("masked_fill")
def _masked_fill(call: Call, x: Node, mask: Node, value: Operand) -> Node:
    return _where(call, mask, value, x)


@lowers("_assert_async")
def _assert_async(call: Call, condition: Node, message: str = "an assertion failed") -> None:
    holds = ops.cast(condition, "bool")
    call.effects.keep(ops.check(holds, holds, "AssertionError", message))


@lowers("_assert_scalar")
def _assert_scalar(call: Call, condition: Any, message: str) -> None:
    # A condition on sizes is checked with the arguments, before the call.
    if isinstance(condition, Node) and any(
        n.op in (*PARAMETERS, *GATES) for n in topological([condition])
    ):
        _assert_async(call, condition, message)
