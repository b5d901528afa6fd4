"""Arithmetic on shapes, done while tracing, so that it gives symbolic sizes and no kernels."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tvmcast.compiler.frontends.onnx.graph import Node
from tvmcast.compiler.frontends.onnx.operators import shapes
from tvmcast.compiler.frontends.onnx.values import SYMBOLIC, Known, torch_dtype

_MOST_ELEMENTS = 256
"""Anything larger is data, and not a shape."""
_DTYPES = (torch.bool, torch.int32, torch.int64, torch.float32, torch.float64)
_SHORT_FRACTION = 256
Array = np.ndarray


class _NotFolded(Exception):
    """The node is left to its operator."""


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*arrays: Array) -> Any:
        _require_small(np.broadcast_shapes(*(x.shape for x in arrays)))
        return np.frompyfunc(function, len(arrays), 1)(*arrays)

    return apply


def _require_small(shape: Sequence[Any]) -> None:
    if not all(type(n) is int and n >= 0 for n in shape) or math.prod(shape) > _MOST_ELEMENTS:
        raise _NotFolded


def _exact(function: Callable[..., Any]) -> Callable[..., Any]:
    """Folds `function`, unless a symbolic float would miss rounding to float32, as at 0.7 * n."""

    def apply(*numbers: Any) -> Any:
        rounds = any(isinstance(x, float) and x * _SHORT_FRACTION % 1 for x in numbers)
        if rounds and any(isinstance(x, SYMBOLIC) for x in numbers):
            raise _NotFolded
        return function(*numbers)

    return _each(apply)


def _truncated_quotient(a: Any, b: Any) -> Any:
    a, b, sign = (-a, b, -1) if a < 0 else (a, b, 1)
    return sign * (a // b) if b > 0 else -sign * (a // -b)


def _gather(x: Array, indices: Array, axis: int = 0) -> Any:
    if indices.dtype == object:
        raise _NotFolded
    return np.take(x, indices, axis)


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    index = [slice(None)] * x.ndim
    for at, axis in enumerate(range(len(starts)) if axes is None else axes):
        bounds = starts[at], ends[at], 1 if steps is None else steps[at]
        if any(isinstance(bound, SYMBOLIC) for bound in bounds):
            raise _NotFolded
        # NumPy would not clamp the start of a backward slice to the first element.
        index[axis] = slice(max(bounds[0], -x.shape[axis]), *bounds[1:])
    return x[tuple(index)]


def _filled(shape: Array, value: Array) -> Array:
    _require_small(shape.tolist())
    return np.broadcast_to(value, np.broadcast_shapes(value.shape, shape.tolist()))


def _range(start: Array, limit: Array, delta: Array) -> Array:
    if any(x.dtype.kind != "i" for x in (start, limit, delta)):
        raise _NotFolded
    numbers = range(start.item(), limit.item(), delta.item())
    _require_small([len(numbers)])
    return np.array(numbers, np.int64)


def _split(x: Array, split: Any = None, axis: int = 0, **_: int) -> list[Array]:
    if split is None:
        raise _NotFolded
    return np.split(x, np.cumsum(split)[:-1], axis)


def _reduction(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def apply(x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        if x.ndim != 1 or not x.size or noop_with_empty_axes:
            raise _NotFolded
        return np.array(functools.reduce(function, x.tolist()), object).reshape([1] * keepdims)

    return apply


def _variadic(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def apply(*numbers: Any) -> Any:
        if any(isinstance(x, float) and math.isnan(x) for x in numbers):
            return math.nan
        return functools.reduce(function, numbers)

    return _each(apply)


def _rounding(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return _each(lambda x: x if isinstance(x, torch.SymInt) else function(x))


def _modulo(a: Array, b: Array, fmod: int = 0) -> Any:
    if fmod:
        raise _NotFolded
    return _exact(operator.mod)(a, b)


def _converted(x: Known, dtype: torch.dtype) -> Any:
    if not x.is_symbolic or dtype.is_floating_point:
        return x.array
    return _each(lambda n: bool(n != 0) if dtype is torch.bool else torch.sym_int(n))(x.array)


def _quotient(a: Known, b: Known) -> Any:
    divide = operator.truediv if a.dtype.is_floating_point else _truncated_quotient
    return _exact(divide)(a.array, b.array)


_TESTS = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": operator.not_,
}
_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    **{op: _each(lambda *xs, test=test: bool(test(*xs))) for op, test in _TESTS.items()},
    "Add": _exact(operator.add),
    "Sub": _exact(operator.sub),
    "Mul": _exact(operator.mul),
    "Mod": _modulo,
    "Neg": _each(operator.neg),
    "Abs": _each(abs),
    "Floor": _rounding(math.floor),
    "Ceil": _rounding(math.ceil),
    "Sqrt": _each(torch.sym_sqrt),
    "Reciprocal": _each(lambda x: 1 / x),
    "Max": _variadic(torch.sym_max),
    "Min": _variadic(torch.sym_min),
    "Where": _each(lambda condition, x, y: x if condition else y),
    "ReduceProd": _reduction(operator.mul),
    "Identity": lambda x: x,
    "Gather": _gather,
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Reshape": lambda x, shape, allowzero=0: x.reshape(shapes.reshaped(x.shape, shape, allowzero)),
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes)),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
    "Expand": lambda x, shape: _filled(shape, x),
    "Range": _range,
}
FOLDED = {*_ON_ARRAYS, "Cast", "CastLike", "ConstantOfShape", "Div"}


def _folded(node: Node, inputs: Sequence[Any]) -> tuple[Any, torch.dtype]:
    if node.op in ("Cast", "CastLike"):
        dtype = torch_dtype(node.attrs["to"]) if node.op == "Cast" else inputs[1].dtype
        return _converted(inputs[0], dtype), dtype
    if node.op == "ConstantOfShape":
        value = node.attrs.get("value", np.zeros((), np.float32))
        return _filled(inputs[0].array, value.reshape(())), torch_dtype(value.dtype.name)
    if node.op == "Div":
        return _quotient(*inputs), inputs[0].dtype
    result = _ON_ARRAYS[node.op](*(x and x.array for x in inputs), **node.attrs)
    return result, torch.bool if node.op in _TESTS else inputs[node.op == "Where"].dtype


def fold(node: Node, inputs: Sequence[object]) -> list[Known] | None:
    """The node's outputs, if its inputs are a few known numbers."""
    read = inputs[:1] if node.op == "CastLike" else inputs
    if node.op not in FOLDED or not all(
        x is None
        or (isinstance(x, Known) and x.array.size <= _MOST_ELEMENTS and x.dtype in _DTYPES)
        for x in read
    ):
        return None
    try:
        with np.errstate(all="ignore"):
            result, dtype = _folded(node, inputs)
            parts = result if isinstance(result, list) else [result]
            return [Known.of(part, dtype) for part in parts] if dtype in _DTYPES else None
    # A kernel gives an infinity or NaN there, or raises an error that names the node.
    except (_NotFolded, ArithmeticError, ValueError, IndexError):
        return None
