"""Reductions, running sums and sorting."""

import math
from collections.abc import Callable, Sequence

from tvmcast.compiler.frontends.torch.lowering.table import (
    Call,
    at_least_1d,
    axes_of,
    computing,
    exactly,
    lowers,
)
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.ops import Operand, apply, div, mul, sub
from tvmcast.runtime.core.dtypes import FLOATS, widened
from tvmcast.runtime.core.symbolic import Size, at_least, product

Dims = int | Sequence[int] | None


def _count(x: Node, axes: Sequence[int]) -> Size:
    return product(x.shape[axis] for axis in axes)


def mean(x: Node, axes: Sequence[int]) -> Node:
    return div(ops.reduce("add", x, axes), _count(x, axes))


def moments(x: Node, axes: Sequence[int]) -> tuple[Node, Node, Node]:
    """The mean, the deviations from it, and the biased variance."""
    center = mean(x, axes)
    deviations = sub(x, center)
    return center, deviations, mean(mul(deviations, deviations), axes)


def _rounded_operand(call: Call, x: Node) -> Node:
    """`x`, converted as an op's `dtype=` asks."""
    return x if call.dtype == widened(x.dtype) else ops.cast(x, call.dtype)


def _require_elements(call: Call, x: Node, axes: Sequence[int]) -> None:
    """Has the call raise if a dynamic axis is empty. Tracing refuses a fixed one."""
    if not at_least(_count(x, axes), 1):
        some = apply("lt", 0, ops.full((), _count(x, axes), "int64"))
        message = "expected the reduced dimensions to have elements"
        call.effects.keep(ops.check(some, some, "IndexError", message))


def _folding(combine: str) -> Callable[..., Node]:
    def lower(call: Call, x: Node, dims: Dims = None, *_: object) -> Node:
        if combine in ("maximum", "minimum"):
            _require_elements(call, x, axes_of(x, dims))
        return ops.reduce(combine, _rounded_operand(call, x), axes_of(x, dims))

    return lower


lowers("sum.default sum.dim_IntList prims::sum")(_folding("add"))
lowers("prod.default prod.dim_int prims::prod")(_folding("mul"))
lowers("amax max.default prims::amax")(_folding("maximum"))
lowers("amin min.default prims::amin")(_folding("minimum"))


@lowers("any.default any.dim any.dims all.default all.dim all.dims")
def _any_or_all(call: Call, x: Node, dims: Dims = None, *_: object) -> Node:
    combine = "maximum" if "any" in call.op.name() else "minimum"
    return ops.reduce(combine, ops.cast(x, "bool"), [] if dims == [] else axes_of(x, dims))


@lowers("mean.default mean.dim")
def _mean(call: Call, x: Node, dims: Dims = None, *_: object) -> Node:
    return mean(computing(x, call.dtype), axes_of(x, dims))


@lowers("var.correction var_mean.correction std.correction std_mean.correction")
def _variance(call: Call, x: Node, dims: Dims, *, correction: float | None) -> tuple[Node, Node]:
    axes = axes_of(x, dims)
    center, deviations, _ = moments(x, axes)
    count = ops.full((), _count(x, axes), deviations.dtype)
    freedom = apply("maximum", sub(count, 1 if correction is None else correction), 0)
    spread = div(ops.reduce("add", mul(deviations, deviations), axes), freedom)
    return apply("sqrt", spread) if "std" in call.op.name() else spread, center


@lowers("linalg_vector_norm")
def vector_norm(call: Call, x: Node, order: float, dims: Dims, _: bool) -> Node:
    axes, magnitude = axes_of(x, dims), apply("abs", computing(x, call.dtype))
    if math.isinf(order):
        return ops.reduce("maximum" if order > 0 else "minimum", magnitude, axes)
    if order == 0:
        return ops.reduce("add", ops.cast(ops.cast(x, "bool"), magnitude.dtype), axes)
    if order == 1:
        return ops.reduce("add", magnitude, axes)
    if order == 2:
        return apply("sqrt", ops.reduce("add", mul(magnitude, magnitude), axes))
    return apply("pow", ops.reduce("add", apply("pow", magnitude, order), axes), 1 / order)


def _gaps(left: Node, right: Node) -> Node:
    rows = ops.reshape(left, ops.replaced(left.shape, -1, 1, left.shape[-1]))
    return sub(rows, ops.reshape(right, ops.replaced(right.shape, -2, 1, right.shape[-2])))


@lowers("_cdist_forward")
def _distances(call: Call, left: Node, right: Node, order: float, _: int | None) -> Node:
    return vector_norm(call, _gaps(left, right), order, [-1], False)


@lowers("_cdist_backward")
def _distances_backward(
    call: Call, gradient: Node, left: Node, right: Node, order: float, distances: Node
) -> Operand:
    if order == 0 or 0 in gradient.shape:
        return 0
    gaps = _gaps(left, right)
    gradient, distances = (ops.reshape(x, (*x.shape, 1)) for x in (gradient, distances))
    sizes = apply("abs", gaps)
    if math.isinf(order):
        slopes = ops.cast(apply("eq", sizes, distances), sizes.dtype)
    else:
        ratios = div(sizes, distances)
        slopes = ratios if order == 2 else apply("pow", ratios, order - 1)
    slopes = ops.where(apply("eq", gaps, 0), 0, apply("copysign", slopes, gaps))
    return ops.reduce("add", mul(gradient, slopes), [-2])


def extreme_and_position(combine: str, x: Node, axis: int) -> tuple[Node, Node]:
    """The greatest or least value along `axis`, or NaN, and where it first appears."""
    extreme = ops.reduce(combine, x, [axis])
    is_it = apply("or", apply("eq", x, extreme), ops.is_nan(x))
    positions = ops.where(is_it, ops.iota(x.shape[axis], axis, x.rank), x.shape[axis] - 1)
    return extreme, ops.reduce("minimum", positions, [axis])


@lowers("max.dim min.dim")
def _extreme(call: Call, x: Node, dim: int | None, _: bool) -> tuple[Node, Node]:
    x = ops.reshape(x, [x.numel]) if dim is None or not x.rank else x
    combine = "maximum" if "max" in call.op.name() else "minimum"
    _require_elements(call, x, [dim or 0])
    return extreme_and_position(combine, x, (dim or 0) % x.rank)


@lowers("argmax argmin")
def _position_of_extreme(call: Call, x: Node, dim: int | None, keepdim: bool) -> Node:
    return _extreme(call, x, dim, keepdim)[1]


@lowers("cumsum.default cumprod.default")
def _cumulative(call: Call, x: Node, dim: int) -> Node:
    x = at_least_1d(_rounded_operand(call, x))
    return ops.scan("add" if "sum" in call.op.name() else "mul", x, dim % x.rank)


@lowers("cummax.default cummin.default")
def _running_extreme(call: Call, x: Node, dim: int) -> tuple[Node, Node]:
    x = at_least_1d(x)
    axis = dim % x.rank
    running = ops.scan("maximum" if "max" in call.op.name() else "minimum", x, axis)
    is_new = apply("or", apply("eq", x, running), ops.is_nan(x))
    positions = ops.where(is_new, ops.iota(x.shape[axis], axis, x.rank), 0)
    return running, ops.scan("maximum", positions, axis)


def _ordered(
    x: Node, dim: int, descending: bool, count: Size | None, first: Size = 0
) -> tuple[Node, Node]:
    rows = ops.move_axis(at_least_1d(x), dim, -1)
    values, order = ops.sort(rows, descending, rows.shape[-1] if count is None else count, first)
    return ops.move_axis(values, -1, dim), ops.move_axis(order, -1, dim)


@lowers("sort.default")
def _sort(call: Call, x: Node, dim: int, descending: bool) -> tuple[Node, Node]:
    return _ordered(x, dim, descending, None)


@lowers("sort.stable")
def _stable_sort(call: Call, x: Node, *, dim: int, descending: bool) -> tuple[Node, Node]:
    return _ordered(x, dim, descending, None)


@lowers("topk")
def _topk(call: Call, x: Node, count: Size, dim: int, largest: bool, _: bool) -> tuple[Node, Node]:
    return _ordered(x, dim, largest, count)


@lowers("kthvalue.default")
def _kthvalue(call: Call, x: Node, rank: Size, dim: int, _: bool) -> tuple[Node, Node]:
    return _ordered(x, dim, False, rank, rank - 1)


@lowers("median.default median.dim")
def _median(call: Call, x: Node, dim: int | None = None, *_: object) -> Sequence[Operand]:
    if 0 in x.shape:
        return [exactly(math.nan if x.dtype in FLOATS else 0, x.dtype)]
    x, dim = (ops.reshape(x, [x.numel]), 0) if dim is None or not x.rank else (x, dim % x.rank)
    middle = _kthvalue(call, x, (x.shape[dim] + 1) // 2, dim, True)
    poisoned = extreme_and_position("maximum", x, dim)
    return [ops.where(ops.is_nan(poisoned[0]), *pair) for pair in zip(poisoned, middle)]


@lowers("nanmedian.default nanmedian.dim")
def _nanmedian(call: Call, x: Node, dim: int | None = None, *_: object) -> Sequence[Operand]:
    if 0 in x.shape:
        return _median(call, x)
    x, dim = (ops.reshape(x, [x.numel]), 0) if dim is None or not x.rank else (x, dim % x.rank)
    numbers = ops.reduce("add", ops.cast(apply("eq", x, x), "int64"), [dim])
    middle = ops.div(apply("maximum", sub(numbers, 1), 0), 2)
    return [ops.take_along(part, dim, middle) for part in _ordered(x, dim, False, None)]
