"""Each elementwise op on scalars or vectors, with PyTorch's results at the edges.

In registers a 16-bit float is a float32 that has been rounded, and a bool is one bit.
"""

import math
import operator
from collections.abc import Callable

from tvm import tirx

from tvmcast.passes.codegen.builder import vector_math, wide_math
from tvmcast.passes.codegen.builder.code import Value, Variable
from tvmcast.passes.ir.table import FLOAT_FUNCTIONS
from tvmcast.runtime.core.dtypes import HALVES, ITEMSIZE, NARROW_FLOATS

_INTRINSICS = {
    **{name: name for name in ("ceil", "copysign", "floor", "sqrt", "trunc")},
    "round": "roundeven",
}
POLYNOMIALS: dict[str, Callable[[Value], Value]] = {
    name: getattr(vector_math, name) for name in ("erf", "exp", "gelu", "log", "sigmoid", "tanh")
}
"""The float32 functions that are computed in line."""


def from_storage(raw: Value, dtype: str) -> Value:
    match dtype:
        case "bool":
            return raw > 0
        case "float16":
            return raw.code.half_to_float(raw)
        case "bfloat16":
            return (raw.convert("uint32") << 16).view("float32")
        case _:
            return raw


def to_storage(value: Value, dtype: str) -> Value:
    """The stored form of a value that `dtype` holds exactly."""
    if dtype == "bfloat16":
        return (value.view("uint32") >> 16).convert("uint16")
    if dtype == "float16":
        return value.code.float_to_half(value)
    return value.convert("uint8" if dtype == "bool" else dtype)


def cast(x: Value, dtype: str, saturate_below: float | None = None) -> Value:
    if dtype == "bool":
        return x if x.dtype == "bool" else ~x.equals(0)
    if dtype not in HALVES:
        # PyTorch wraps a float that is out of a small integer type's range.
        is_small_integer = "int" in dtype and ITEMSIZE[dtype] < 4
        return (x.convert("int32") if x.is_float and is_small_integer else x).convert(dtype)
    x = x.convert("float32")
    if saturate_below is not None:
        lowest = -NARROW_FLOATS[dtype]
        x = ((x < min(saturate_below, lowest)) & (x > -math.inf)).select(lowest, x)
    if dtype == "float16":
        return x.code.half_to_float(x.code.float_to_half(x))
    bits = x.equals(x).select(x, math.nan).view("uint32")
    return ((bits + ((bits >> 16) & 1) + 0x7FFF) & 0xFFFF0000).view("float32")


def _library_call(name: str, *operands: Value) -> Value:
    """Calls the C library lane by lane."""
    code = operands[0].code
    values = code.align(*operands)
    dtype, lanes = values[0].dtype, values[0].lanes
    symbol = code.library_symbol(name, dtype)

    def call(arguments: list[Value]) -> Value:
        return code.let(tirx.call_pure_extern(dtype, symbol, *(x.expr for x in arguments)), dtype)

    if lanes == 1:
        return call(values)
    spilled = [code.scratch(dtype, lanes) for _ in values]
    for memory, value in zip(spilled, values):
        memory.store(0, value)
    with code.loop(0, lanes) as lane:
        spilled[0].store(lane, call([memory.load(lane) for memory in spilled]))
    return spilled[0].load(0, lanes)


def _rarer_function(name: str, *operands: Value) -> Value:
    code, first = operands[0].code, operands[0].expr
    if name == "pow" and isinstance(first, tirx.FloatImm) and first.value == 2:
        return vector_math.exp2(operands[1])
    wide = [x.convert("float64") for x in code.align(*operands)]
    value = wide_math.FUNCTIONS[name](*wide).convert("float32")
    if name not in wide_math.OUT_OF_RANGE:
        return value
    result, is_beyond = Variable(value), wide_math.OUT_OF_RANGE[name](*wide)
    with code.when(is_beyond.any(), probability=1e-3):
        result.set(is_beyond.select(_library_call(name, *operands), value))
    return result.get()


def _unsigned(x: Value) -> Value:
    return x.convert("u" + x.dtype.removeprefix("u"))


def _wrapping(function: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda left, right: left.wrapping(function, right)


def _negate(x: Value) -> Value:
    return x.wrapping(Value.__mul__, -1) if x.dtype[0] != "u" else (~x).wrapping(Value.__add__, 1)


def _safe_divisor(divisor: Value) -> Value:
    """Replaces with 1 the divisors that would trap.

    Zero has been refused before, but lanes beyond the end hold it, and INT_MIN / -1 traps.
    """
    traps = divisor.equals(0) if divisor.dtype[0] == "u" else divisor.equals(0) | divisor.equals(-1)
    return traps.select(1, divisor)


def _divide(left: Value, right: Value) -> Value:
    if left.is_float:
        return left / right
    quotient = left / _safe_divisor(right)
    return quotient if left.dtype[0] == "u" else right.equals(-1).select(_negate(left), quotient)


def _shift(x: Value, count: Value, left: bool) -> Value:
    last = 8 * ITEMSIZE[x.dtype] - 1
    beyond = _unsigned(count) > last
    bounded = beyond.select(last, count)
    if left:
        return beyond.select(0, (_unsigned(x) << _unsigned(bounded)).convert(x.dtype))
    return beyond.select(0, x >> bounded) if x.dtype[0] == "u" else x >> bounded


def _power(base: Value, exponent: Value) -> Value:
    if base.is_float:
        return _library_call("pow", base, exponent)
    code = base.code
    base, exponent = code.align(base, exponent)
    square, total = code.scratch(base.dtype, base.lanes), code.scratch(base.dtype, base.lanes)
    square.store(0, base)
    total.store(0, code.align(base, 1)[1])
    multiply = _wrapping(Value.__mul__)
    with code.loop(0, 8 * ITEMSIZE[base.dtype]) as bit:
        factor, so_far = square.load(0, base.lanes), total.load(0, base.lanes)
        is_set = ((exponent >> bit.convert(base.dtype)) & 1).equals(1)
        total.store(0, is_set.select(multiply(so_far, factor), so_far))
        square.store(0, multiply(factor, factor))
    vanishes = (exponent < 0) & ~apply("abs", base).equals(1)
    return vanishes.select(0, total.load(0, base.lanes))


def _extremum(left: Value, right: Value, is_maximum: bool) -> Value:
    if isinstance(right.expr, tirx.FloatImm) and not math.isnan(right.expr.value):
        return left.at_least(right) if is_maximum else left.at_most(right)
    wins = left > right if is_maximum else left < right
    return (wins | ~left.equals(left) if left.is_float else wins).select(left, right)


_OPS: dict[str, Callable[..., Value]] = {
    "add": _wrapping(Value.__add__),
    "sub": _wrapping(Value.__sub__),
    "mul": _wrapping(Value.__mul__),
    "div": _divide,
    "fmod": lambda a, b: _library_call("fmod", a, b) if a.is_float else a % _safe_divisor(b),
    "pow": _power,
    "neg": _negate,
    "abs": lambda x: x.code.intrinsic("fabs", x) if x.is_float else (x < 0).select(_negate(x), x),
    "maximum": lambda a, b: _extremum(a, b, is_maximum=True),
    "minimum": lambda a, b: _extremum(a, b, is_maximum=False),
    "eq": Value.equals,
    "lt": Value.__lt__,
    "le": Value.__le__,
    "and": Value.__and__,
    "or": operator.or_,
    "xor": Value.__xor__,
    "not": Value.__invert__,
    "shl": lambda x, count: _shift(x, count, left=True),
    "shr": lambda x, count: _shift(x, count, left=False),
    "where": Value.select,
    "copy": lambda x: x,
    "sigmoid": lambda x: 1.0 / (apply("exp", _negate(x)) + 1.0),
    "gelu": lambda x: x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1.0),
}
_ON_BOOLS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and", "abs": "copy"}


def apply(op: str, *operands: Value) -> Value:
    first = operands[0]
    if first.dtype == "bool":
        op = _ON_BOOLS.get(op, op)
        if op in ("eq", "lt", "le", "xor"):
            result = _OPS[op](*(operand.convert("uint8") for operand in operands))
            return cast(result, "bool")
    if op in FLOAT_FUNCTIONS and first.code.leaves_math_to_tvm:
        return first.code.intrinsic(op, *operands)
    if first.dtype == "float32" and op in POLYNOMIALS:
        return POLYNOMIALS[op](first)
    if first.dtype == "float32" and op in wide_math.FUNCTIONS and not first.code.has_fast_library:
        return _rarer_function(op, *operands)
    if op in _OPS:
        return _OPS[op](*operands)
    if op in _INTRINSICS:
        return first.code.intrinsic(_INTRINSICS[op], *operands)
    return _library_call(op, *operands)
