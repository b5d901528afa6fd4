"""Softmax and the normalisation layers."""

from collections.abc import Sequence
from typing import Any

from tvmcast.compiler.frontends.torch.lowering.reductions import mean, moments
from tvmcast.compiler.frontends.torch.lowering.table import (
    Call,
    along,
    at_least_1d,
    computing,
    lowers,
)
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.ops import add, apply, div, mul, sub
from tvmcast.runtime.core.dtypes import widened
from tvmcast.runtime.core.symbolic import Size, product

_EPSILON = {"float32": 2.0**-23, "float64": 2.0**-52}


@lowers("softmax.int _softmax")
def _softmax(call: Call, x: Node, dim: int, _: object) -> Node:
    return ops.softmax(at_least_1d(computing(x, call.dtype)), dim)


@lowers("log_softmax.int _log_softmax")
def _log_softmax(call: Call, x: Node, dim: int, _: object) -> Node:
    x = at_least_1d(computing(x, call.dtype))
    shifted = sub(x, ops.reduce("maximum", x, [dim]))
    return sub(shifted, apply("log", ops.reduce("add", apply("exp", shifted), [dim])))


def _inverse_deviation(variance: Node, eps: float) -> Node:
    return div(1, apply("sqrt", add(variance, eps)))


def _affine(x: Node, weight: Node | None, bias: Node | None) -> Node:
    x = x if weight is None else mul(x, computing(weight, x.dtype))
    return x if bias is None else add(x, computing(bias, x.dtype))


def _per_channel(x: Node, *vectors: Node | None) -> list[Any]:
    return [vector and along(computing(vector, x.dtype), 1, x.rank) for vector in vectors]


@lowers("layer_norm native_layer_norm")
def _layer_norm(
    call: Call, x: Node, shape: Sequence[Size], weight: Node, bias: Node, eps: float, *_: object
) -> tuple[Node, ...]:
    center, deviations, variance = moments(x, range(x.rank - len(shape), x.rank))
    scale = _inverse_deviation(variance, eps)
    return _affine(mul(deviations, scale), weight, bias), center, scale


@lowers("rms_norm")
def _rms_norm(call: Call, x: Node, shape: Sequence[Size], weight: Node, eps: float | None) -> Node:
    power = mean(mul(x, x), range(x.rank - len(shape), x.rank))
    scale = _inverse_deviation(power, _EPSILON[widened(x.dtype)] if eps is None else eps)
    return _affine(mul(x, scale), weight, None)


@lowers("group_norm")
def _group_norm(
    call: Call, x: Node, groups: int, weight: Node, bias: Node, eps: float, *_: object
) -> tuple[Node, ...]:
    batch, channels, *spatial = x.shape
    axes = range(2, x.rank)

    def group_mean(values: Node) -> Node:
        # Channel by channel first, which suits any layout of the large tensor.
        grouped = ops.reshape(ops.reduce("add", values, axes), [batch, groups, channels // groups])
        return div(mean(grouped, [2]), product(spatial))

    def per_channel(values: Node) -> Node:
        spread = ops.broadcast(values, [batch, groups, channels // groups])
        return ops.reshape(spread, [batch, channels, *[1] * len(spatial)])

    center = group_mean(x)
    deviations = sub(x, per_channel(center))
    scale = _inverse_deviation(group_mean(mul(deviations, deviations)), eps)
    weight, bias = _per_channel(x, weight, bias)
    return _affine(deviations, _affine(per_channel(scale), weight, None), bias), center, scale


@lowers("native_group_norm")
def _native_group_norm(call: Call, x: Node, weight: Node, bias: Node, *rest: Any) -> Any:
    return _group_norm(call, x, rest[-2], weight, bias, rest[-1])


@lowers("_native_batch_norm_legit_no_training")
def _frozen_batch_norm(
    call: Call,
    x: Node,
    weight: Node,
    bias: Node,
    center: Node,
    variance: Node,
    _: object,
    eps: float,
) -> tuple[Node | None, ...]:
    weight, bias, center, variance = _per_channel(x, weight, bias, center, variance)
    scale = _affine(_inverse_deviation(variance, eps), weight, None)
    shift = _affine(apply("neg", mul(center, scale)), None, bias)
    return _affine(x, scale, shift), None, None


@lowers("instance_norm")
def _instance_norm(
    call: Call, x: Node, weight: Node, bias: Node, center: Node, variance: Node, *rest: Any
) -> Any:
    uses_input, _, eps, _ = rest
    if not uses_input:
        return _frozen_batch_norm(call, x, weight, bias, center, variance, None, eps)
    if center is not None:
        return NotImplemented
    _, deviations, spread = moments(x, range(2, x.rank))
    normalized = mul(deviations, _inverse_deviation(spread, eps))
    return _affine(normalized, *_per_channel(x, weight, bias))


@lowers("_weight_norm_interface_backward")
def _weight_norm_backward(
    call: Call, gradient: Node, direction: Node, length: Node, norm: Node, dim: int
) -> tuple[Node, Node]:
    gradient, direction = computing(gradient, call.dtype), computing(direction, call.dtype)
    length, norm = (along(computing(x, call.dtype), dim, direction.rank) for x in (length, norm))
    others = [axis for axis in range(direction.rank) if axis != dim]
    by_length = div(ops.reduce("add", mul(gradient, direction), others), norm)
    return mul(div(length, norm), sub(gradient, mul(direction, div(by_length, norm)))), by_length
