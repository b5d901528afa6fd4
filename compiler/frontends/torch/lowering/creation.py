"""Ops that make tensors, random ones included, and that change a tensor's dtype."""

import math
import sys
from typing import Any

import torch

from tvmcast.compiler.frontends.torch.lowering.indexing import bisected
from tvmcast.compiler.frontends.torch.lowering.table import (
    Call,
    computing,
    exactly,
    lowers,
    require,
    require_between,
)
from tvmcast.compiler.frontends.torch.sizes import Unsupported
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.ops import Operand, add, apply, mul
from tvmcast.runtime.core.dtypes import FLOATS, ITEMSIZE, widened
from tvmcast.runtime.core.symbolic import Shape, Size, at_least, minimum, product
from tvmcast.runtime.torch_compat.naming import device_name

_MANTISSA_BITS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}
SPLITMIX_STEP = 0x9E3779B97F4A7C15 - 2**64
SPLITMIX_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)


@lowers("zeros zeros_like new_zeros zero")
@lowers("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
def _zeros(call: Call, *_: object) -> Operand:
    return 0


@lowers("ones ones_like new_ones")
def _ones(call: Call, *_: object) -> Operand:
    return 1


@lowers("full full_like new_full fill scalar_tensor")
def _full(call: Call, *args: Operand) -> Operand:
    return computing(args[-1], call.dtype)


@lowers("arange")
def _arange(call: Call, *bounds: Operand) -> Node:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    dtype = "float64" if call.dtype in FLOATS else "int64"
    steps = ops.cast(ops.iota(call.shape[0]), dtype)
    return add(mul(steps, exactly(step, dtype)), exactly(start, dtype))


@lowers("prims::iota")
def _iota(call: Call, length: Operand, *, start: Operand, step: Operand) -> Node:
    return _arange(call, start, length, step)


@lowers("_to_copy clone alias detach lift_fresh lift_fresh_copy contiguous type_as")
@lowers("alias_copy detach_copy resolve_conj resolve_neg")
@lowers("prims::convert_element_type prims::clone prims::copy_strided prims::view_of")
def _same_values(call: Call, x: Node, *_: object, device: torch.device | None = None) -> Node:
    if device is not None and device.type not in ("cpu", "cuda", device_name()):
        raise Unsupported(f"it moves a tensor to {device}")
    return x


@lowers("copy")
def _copy(call: Call, _: Node, source: Operand, non_blocking: bool) -> Operand:
    return source


@lowers("view.dtype view_copy.dtype")
def _bitcast(call: Call, x: Node, _: torch.dtype) -> Node:
    if ITEMSIZE[x.dtype] != ITEMSIZE[call.dtype]:
        raise Unsupported("it views a tensor as a dtype of another width")
    return ops.bitcast(ops.reshape(x, x.shape), call.dtype)


def _logical_shift(x: Node, count: int) -> Node:
    return apply("and", apply("shr", x, count), (1 << 64 - count) - 1)


def _random_bits(call: Call, shape: Shape) -> Node:
    """SplitMix64 of each element's position: no state, so any thread can make any element."""
    position = ops.reshape(ops.iota(product(shape)), shape)
    bits = mul(add(position, call.effects.seed()), SPLITMIX_STEP)
    for count, factor in SPLITMIX_ROUNDS:
        bits = mul(apply("xor", bits, _logical_shift(bits, count)), factor)
    return apply("xor", bits, _logical_shift(bits, 31))


def uniform(call: Call, shape: Shape, dtype: str = "float32") -> Node:
    """Numbers in [0, 1) that `dtype` holds exactly."""
    if dtype not in FLOATS:
        raise Unsupported(f"it draws fractions for a tensor of {dtype}")
    digits = _MANTISSA_BITS[dtype]
    whole = _logical_shift(_random_bits(call, shape), 64 - digits)
    whole = whole if dtype == "float64" else ops.cast(whole, "int32")
    return mul(ops.cast(whole, widened(dtype)), 2.0**-digits)


@lowers("rand.default rand.generator rand_like.default")
def _rand(call: Call, _: object) -> Node:
    return uniform(call, call.shape, call.dtype)


@lowers("randn.default randn.generator randn_like.default")
def _randn(call: Call, _: object) -> Node:
    first, second = (uniform(call, call.shape, widened(call.dtype)) for _ in range(2))
    radius = apply("sqrt", mul(apply("log", ops.sub(1, first)), -2))
    return mul(radius, apply("cos", mul(second, 2 * math.pi)))


@lowers("uniform.default")
def _uniform(call: Call, x: Node, low: float, high: float) -> Node:
    require_between(call, high, low, math.inf, "a range must not end before it starts")
    return add(mul(_rand(call, x), high - low), low)


@lowers("normal_functional.default")
def _normal(call: Call, x: Node, mean: float, std: float) -> Node:
    require_between(call, std, 0, math.inf, "a standard deviation must not be negative")
    return add(mul(_randn(call, x), std), mean)


@lowers("bernoulli.default bernoulli.p bernoulli.Tensor")
def _bernoulli(call: Call, x: Node, chance: Operand | None = None) -> Node:
    chance = x if chance is None else chance
    require_between(call, chance, 0, 1, "a probability must lie between 0 and 1")
    return apply("lt", uniform(call, call.shape), computing(chance, "float32"))


@lowers("normal.Tensor_Tensor normal.float_Tensor normal.Tensor_float normal.float_float")
def _normal_with_deviations(call: Call, mean: Operand, std: Operand, *_: object) -> Node:
    require_between(call, std, 0, math.inf, "a standard deviation must not be negative")
    return add(mul(_randn(call, std), computing(std, call.dtype)), computing(mean, call.dtype))


@lowers("binary_cross_entropy.default")
def _binary_cross_entropy(call: Call, x: Node, target: Node, *_: object) -> Any:
    for name, values in (("input", x), ("target", target)):
        require_between(call, values, 0, 1, f"all elements of {name} should be between 0 and 1")
    return NotImplemented


@lowers("exponential.default")
def _exponential(call: Call, x: Node, rate: float) -> Node:
    require_between(call, rate, math.ulp(0), math.inf, "a rate must be positive")
    # Sampling divides by these, so none may be zero.
    chance = apply("maximum", uniform(call, call.shape, widened(call.dtype)), 2.0**-25)
    return mul(apply("log", chance), -1 / rate)


def _integers(call: Call, low: Operand, high: Operand) -> Node:
    if isinstance(low, int) and isinstance(high, int) and not 0 < high - low < 2**56:
        raise Unsupported("its range is empty, or too wide to sample evenly")
    bits = _logical_shift(_random_bits(call, call.shape), 1)
    return add(apply("fmod", bits, ops.sub(exactly(high, "int64"), low)), low)


@lowers("randint.default randint.generator randint.low randint.low_generator")
def _randint(call: Call, *args: Any) -> Node:
    return _integers(call, *(0, *args[:-1])[-2:])


@lowers("random.from random.to")
def _random(call: Call, x: Node, *bounds: Any) -> Node:
    if bounds[-1] is None:
        raise Unsupported("it has no upper bound")
    return _integers(call, *(0, *bounds)[-2:])


@lowers("randperm.default randperm.generator")
def _randperm(call: Call, _: object) -> Node:
    return ops.sort(_random_bits(call, call.shape), False, call.shape[0])[1]


@lowers("multinomial.default")
def _multinomial(call: Call, weights: Node, count: Size, replaces: bool) -> Node:
    classes, axis = weights.shape[-1], weights.rank - 1
    if weights.dtype not in FLOATS or at_least(0, count) or at_least(0, classes):
        raise Unsupported("it needs float probabilities, and must draw at least one sample")
    weights = ops.cast(weights, "float64")
    require_between(call, weights, 0, sys.float_info.max, "a probability is negative, inf or nan")
    require(
        call, apply("lt", 0, ops.reduce("maximum", weights, [axis])), "the probabilities sum to 0"
    )
    if replaces or count == 1:
        totals = ops.scan("add", weights, axis)
        drawn = mul(uniform(call, call.shape, "float64"), ops.narrow(totals, axis, classes - 1, 1))
        return apply("minimum", bisected(totals, drawn, right=True), classes - 1)
    if not at_least(classes, count):
        is_enough = apply("le", exactly(count, "int64"), classes)
        require(call, is_enough, "cannot draw more samples than classes without replacement")
    # Each class waits for an exponential time at the rate of its weight. The first ones are drawn.
    waits = apply("log", apply("maximum", uniform(call, weights.shape, "float64"), 2.0**-54))
    order = ops.sort(ops.div(weights, waits), False, minimum(count, classes))[1]
    return ops.pad_axis(order, axis, 0, count)


@lowers("native_dropout")
def _dropout(call: Call, x: Node, chance: float, train: bool | None) -> tuple[Operand, Operand]:
    if train is False:
        return x, True
    require_between(call, chance, 0, 1, "a probability must lie between 0 and 1")
    kept = apply("le", chance, uniform(call, x.shape))
    return mul(
        mul(x, ops.cast(kept, widened(x.dtype))), 1 / (1 - chance) if chance < 1 else 0
    ), kept
