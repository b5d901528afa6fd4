"""Each elementwise op as an expression of TVM's.

TVM's simplifier takes floats for real numbers: it turns `not a < b` into `b <= a`, and `x == x`
into true. So each comparison tests for NaN by itself.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from tvm import ir, tirx

from tvmcast.runtime.core.dtypes import FLOATS, HALVES, ITEMSIZE, NARROW_FLOATS

_INTRINSICS = "abs ceil cos erf exp floor log log10 log1p log2 pow sin sqrt tanh trunc"
# TVM lacks these, misspells them in OpenCL, or gives LLVM a formula that loses digits.
_FROM_C = "acos acosh asin asinh atan atan2 atanh cbrt cosh erfc expm1 hypot lgamma sinh tan"
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and", "abs": "copy"}


def dtype_of(x: ir.Expr) -> str:
    return str(x.ty.dtype)


def like(x: ir.Expr, value: float) -> ir.Expr:
    dtype = dtype_of(x)
    return tirx.FloatImm(dtype, value) if dtype in FLOATS else tirx.IntImm(dtype, value)


def widened(x: ir.Expr) -> ir.Expr:
    return x.astype("float32") if dtype_of(x) in HALVES else x


def _ordered(node: type) -> Callable[[ir.Expr, ir.Expr], ir.Expr]:
    def compare(*operands: ir.Expr) -> ir.Expr:
        unknown = (
            x for x in operands if dtype_of(x) in FLOATS and not isinstance(x, tirx.FloatImm)
        )
        return functools.reduce(tirx.And, map(tirx.Not, map(tirx.isnan, unknown)), node(*operands))

    return compare


def cast(x: ir.Expr, dtype: str, saturate_below: float | None = None) -> ir.Expr:
    if dtype == "bool":
        return x if dtype_of(x) == "bool" else tirx.Not(apply("eq", x, like(x, 0)))
    if dtype not in HALVES:
        # PyTorch wraps a float that is out of a small integer type's range.
        wraps = dtype_of(x) in FLOATS and "int" in dtype and ITEMSIZE[dtype] < 4
        return (x.astype("int32") if wraps else x).astype(dtype)
    x = x.astype("float32")
    if saturate_below is not None:
        lowest = -NARROW_FLOATS[dtype]
        saturates = tirx.And(x < like(x, min(saturate_below, lowest)), x > like(x, -math.inf))
        x = tirx.Select(saturates, like(x, lowest), x)
    return x.astype(dtype)


def _from_c(name: str, *operands: ir.Expr) -> ir.Expr:
    """C, CUDA and OpenCL agree on the name only for float64."""
    wide = (x.astype("float64") for x in operands)
    return tirx.call_pure_extern("float64", name, *wide).astype(dtype_of(operands[0]))


def _multiply(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    for zero, x in ((a, b), (b, a)):
        if isinstance(zero, tirx.FloatImm) and zero.value == 0:
            # TVM folds `x * 0` to 0.
            return tirx.Select(tirx.isfinite(x), zero, like(x, math.nan))
    return tirx.Mul(a, b)


def _divide(a: ir.Expr, b: ir.Expr, remainder: bool = False) -> ir.Expr:
    if dtype_of(a) in FLOATS:
        if isinstance(b, tirx.FloatImm) and b.value == 0 and not remainder:
            # TVM refuses to divide by a constant 0.
            return tirx.Mul(a, like(a, math.copysign(math.inf, b.value)))
        return _from_c("fmod", a, b) if remainder else tirx.Div(a, b)
    # Zero has been refused before, and INT_MIN / -1 traps.
    negates = tirx.EQ(b, like(b, -1)) if dtype_of(b)[0] != "u" else tirx.const(False)
    safe = tirx.Select(tirx.Or(tirx.EQ(b, like(b, 0)), negates), like(b, 1), b)
    return tirx.Mod(a, safe) if remainder else tirx.Select(negates, _negate(a), tirx.Div(a, safe))


def _negate(x: ir.Expr) -> ir.Expr:
    return tirx.Mul(x, like(x, -1)) if dtype_of(x) in FLOATS else tirx.Sub(like(x, 0), x)


def _shift(x: ir.Expr, count: ir.Expr, node: type) -> ir.Expr:
    last = like(x, 8 * ITEMSIZE[dtype_of(x)] - 1)
    is_beyond = tirx.Or(count > last, count < like(x, 0))
    keeps_sign = node is tirx.RShift and dtype_of(x)[0] != "u"
    shifted = node(x, tirx.Select(is_beyond, last, count))
    return shifted if keeps_sign else tirx.Select(is_beyond, like(x, 0), shifted)


def _bits(x: ir.Expr) -> ir.Expr:
    integers = dtype_of(x).replace("float", "int")
    if isinstance(x, tirx.FloatImm):
        return tirx.IntImm(integers, np.array(x.value, dtype_of(x)).view(integers).item())
    return tirx.reinterpret(integers, x)


def _copysign(x: ir.Expr, sign: ir.Expr) -> ir.Expr:
    return tirx.Select(_bits(sign) < 0, _negate(tirx.abs(x)), tirx.abs(x))


def _nextafter(x: ir.Expr, goal: ir.Expr) -> ir.Expr:
    zero, size = like(x, 0), _bits(tirx.abs(x))
    grows = tirx.Or(tirx.And(x >= zero, goal > x), tirx.And(x <= zero, goal < x))
    moved = tirx.reinterpret(dtype_of(x), tirx.Select(grows, size + 1, size - 1))
    signed = _copysign(moved, tirx.Select(tirx.EQ(x, zero), goal, x))
    is_nan = tirx.Or(tirx.isnan(x), tirx.isnan(goal))
    return tirx.Select(is_nan, like(x, math.nan), tirx.Select(tirx.EQ(x, goal), goal, signed))


def _extremum(a: ir.Expr, b: ir.Expr, node: type) -> ir.Expr:
    if dtype_of(a) not in FLOATS:
        return node(a, b)
    return tirx.Select(tirx.isnan(a), a, tirx.Select(tirx.isnan(b), b, node(a, b)))


def _bitwise(logical: type, on_integers: type) -> Callable[..., ir.Expr]:
    return lambda *x: (logical if dtype_of(x[0]) == "bool" else on_integers)(*x)


_OPS: dict[str, Callable[..., ir.Expr]] = {
    **{name: getattr(tirx, name) for name in _INTRINSICS.split()},
    **{name: functools.partial(_from_c, name) for name in _FROM_C.split()},
    "add": tirx.Add,
    "sub": tirx.Sub,
    "mul": _multiply,
    "div": _divide,
    "fmod": functools.partial(_divide, remainder=True),
    "neg": _negate,
    "copysign": _copysign,
    "nextafter": _nextafter,
    "round": tirx.nearbyint,
    "maximum": functools.partial(_extremum, node=tirx.Max),
    "minimum": functools.partial(_extremum, node=tirx.Min),
    "eq": _ordered(tirx.EQ),
    "lt": _ordered(tirx.LT),
    "le": _ordered(tirx.LE),
    "and": _bitwise(tirx.And, tirx.BitwiseAnd),
    "or": _bitwise(tirx.Or, tirx.BitwiseOr),
    "xor": tirx.BitwiseXor,
    "not": _bitwise(tirx.Not, tirx.BitwiseNot),
    "shl": functools.partial(_shift, node=tirx.LShift),
    "shr": functools.partial(_shift, node=tirx.RShift),
    "where": tirx.Select,
    "copy": lambda x: x,
    "sigmoid": lambda x: like(x, 1) / (tirx.exp(_negate(x)) + like(x, 1)),
    "gelu": lambda x: x * like(x, 0.5) * (tirx.erf(x * like(x, math.sqrt(0.5))) + like(x, 1)),
}


def apply(op: str, *operands: ir.Expr) -> ir.Expr:
    if dtype_of(operands[0]) == "bool":
        op = _ON_BOOLS.get(op, op)
        if op in ("eq", "lt", "le", "xor"):
            # TVM gives LLVM a comparison of floats for two bools.
            return cast(_OPS[op](*(x.astype("int32") for x in operands)), "bool")
    return _OPS[op](*operands)
