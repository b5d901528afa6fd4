"""float32 exp, log, tanh, erf and their kin, without branches or calls.

The coefficients are minimax fits on the ranges given. docs/precision.md states each function's
accuracy, and tests/passes/codegen/test_vector_math.py holds them to it.
"""

import math
from collections.abc import Sequence

from tvmcast.passes.codegen.builder.code import Value

# ln 2 in two parts, the first short enough for its product with an exponent to be exact.
_LN2_HEAD = 355 / 512
_LN2_TAIL = math.log(2) - _LN2_HEAD
# Adding this leaves the nearest integer in a float's low bits.
_ROUNDER = 1.5 * 2**23

# e^r for |r| <= ln(2) / 2
_EXP = (1.0, 1.0, 0.49999994, 0.16666521, 0.04166839, 0.008368736, 0.0013814559)
# (2^r - 1) / r for |r| <= 1/2
_EXP2 = (0.693147, 0.24022242, 0.055507336, 0.009671513, 0.0013264727)
# (tanh(x) / x - 1) / x^2 in x^2, for |x| <= 0.3
_TANH = (-0.33333063, 0.13314909, -0.0503723)
# erf(x) / x in x^2, for |x| <= 1/2
_ERF = (1.1283791, -0.37612608, 0.11282838, -0.026758155, 0.004719926)
# log2(erfc(x)) / x for 0 <= x <= 4, weighted by erfc(x)
_ERFC = (
    *(-1.6279086, -0.9184164, -0.14848162, 0.02825368),
    *(-0.00077462953, -0.0014894416, 0.00044550764, -4.5358596e-05),
)
# (2 atanh(s) / s - 2) / s^2 in s^2, for |s| <= 3 - 2 sqrt(2)
_LOG = (0.66666776, 0.39977527, 0.29872155)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.code.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = x.code.fma(total, x, coefficient)
    return total


def _power_of_two(exponent: Value) -> Value:
    """2 to this power, of which only the low nine bits count."""
    return (exponent << 23).wrapping(Value.__add__, 127 << 23).view("float32")


def _reduced_exp(x: Value) -> tuple[Value, Value]:
    """(m, n) with e^x = m * 2^n."""
    fma = x.code.fma
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    r = fma(whole, -_LN2_TAIL, fma(whole, -_LN2_HEAD, x))
    return polynomial(r, _EXP), shifted.view("int32")


def _scaled(mantissa: Value, rounded: Value) -> Value:
    exponent = rounded.wrapping(Value.__sub__, 0x4B400000)
    # Two factors, so that subnormal results and overflow both come out of the multiplication.
    half = exponent >> 1
    return mantissa * _power_of_two(half) * _power_of_two(exponent - half)


def exp(x: Value) -> Value:
    # A product that underflows is slow, and masked scores would all take that path.
    vanishes = x < -103.98
    return vanishes.select(0.0, _scaled(*_reduced_exp(vanishes.select(0.0, x).at_most(89.0))))


def exp2(x: Value) -> Value:
    vanishes = x <= -150.0
    x = vanishes.select(0.0, x).at_most(129.0)
    shifted = x + _ROUNDER
    mantissa = polynomial((x - (shifted - _ROUNDER)) * math.log(2), _EXP)
    return vanishes.select(0.0, _scaled(mantissa, shifted.view("int32")))


def exp_of_nonpositive(x: Value) -> Value:
    """e^x for x <= 0, which gives zero in place of subnormals."""
    vanishes = x < -86.9
    mantissa, rounded = _reduced_exp(vanishes.select(0.0, x))
    return vanishes.select(0.0, mantissa * _power_of_two(rounded))


def softmax_weight(x: Value) -> Value:
    """e^x for x <= 0, in the fewest steps. Its relative error grows as the weight shrinks."""
    fma = x.code.fma
    # At this floor the exponent's bits are all zero, and so is the weight.
    x, rounder = x.at_least(-88.0), _ROUNDER + 127
    shifted = fma(x, 1 / math.log(2), rounder)
    r = fma(x, 1 / math.log(2), rounder - shifted)
    return fma(polynomial(r, _EXP2), r, 1.0) * (shifted.view("int32") << 23).view("float32")


def sigmoid(x: Value) -> Value:
    small = exp_of_nonpositive(0.0 - x.code.intrinsic("fabs", x))
    return (x < 0.0).select(small, 1.0) / (small + 1.0)


def tanh(x: Value) -> Value:
    code = x.code
    magnitude = code.intrinsic("fabs", x).at_most(10.0)
    mantissa, rounded = _reduced_exp(magnitude * -2.0)
    decay = mantissa * _power_of_two(rounded)
    square = magnitude * magnitude
    near_zero = code.fma(polynomial(square, _TANH) * square, magnitude, magnitude)
    value = (magnitude < 0.3).select(near_zero, (1.0 - decay) / (1.0 + decay))
    return code.intrinsic("copysign", value, x)


def _erfc(magnitude: Value) -> Value:
    """The complementary error function, to an absolute accuracy only.

    It is below 2^-25 from 4 on, where 1 - erfc is exactly 1.
    """
    x = magnitude.at_most(4.0)
    power = polynomial(x, _ERFC) * x
    shifted = power + _ROUNDER
    r = power - (shifted - _ROUNDER)
    return x.code.fma(polynomial(r, _EXP2), r, 1.0) * _power_of_two(shifted.view("int32"))


def erf(x: Value) -> Value:
    magnitude = x.code.intrinsic("fabs", x)
    near_zero = polynomial(x * x, _ERF) * magnitude
    value = (magnitude < 0.5).select(near_zero, 1.0 - _erfc(magnitude))
    return x.code.intrinsic("copysign", value, x)


def gelu(x: Value) -> Value:
    # 1 - (1 - tail) rounds a tail beyond the fitted range to zero, as erf's own rounding does.
    upper = x.code.fma(_erfc(x.code.intrinsic("fabs", x) * math.sqrt(0.5)), -0.5, 1.0)
    return x * (x < 0.0).select(1.0 - upper, upper)


def log(x: Value) -> Value:
    code = x.code
    subnormal = x < 2.0**-126
    # Offsetting the bits by those of sqrt(1/2) puts the mantissa in [sqrt(1/2), sqrt(2)).
    offset = subnormal.select(x * 2.0**24, x).view("int32").wrapping(Value.__sub__, 0x3F3504F3)
    mantissa = ((offset & 0x7FFFFF) + 0x3F3504F3).view("float32")
    exponent = (offset >> 23).convert("float32")
    exponent = subnormal.select(exponent - 24.0, exponent)
    f = mantissa - 1.0
    s = f / (mantissa + 1.0)
    # log(m) = 2 atanh(s), and 2s = f - fs keeps the leading term exact.
    square = s * s
    tail = code.fma(s, code.fma(polynomial(square, _LOG), square, 0.0 - f), exponent * _LN2_TAIL)
    value = code.fma(exponent, _LN2_HEAD, f + tail)
    special = x.equals(0.0).select(code.constant(-math.inf, x.dtype), (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(value, special)
