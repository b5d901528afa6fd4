"""Finds an op's result shapes, and whether the backend can compile it. Slow, so done once each."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import torch

from tvmcast.runtime.device import backend, views
from tvmcast.runtime.device.lowering_context import LoweringContext
from tvmcast.runtime.device.nodes import (
    OPERAND,
    Node,
    Shape,
    Signature,
    map_leaves,
    number,
    signature_of,
)
from tvmcast.runtime.device.schemas import Schema
from tvmcast.runtime.device.storage import Factory
from tvmcast.runtime.device.views import Layout
from tvmcast.runtime.torch_compat import dispatcher
from tvmcast.runtime.torch_compat.tracing import FakeTensorMode

_mode = FakeTensorMode(allow_fallback_kernels=False)
_mode.cache_enabled = False


@dataclass(frozen=True)
class InferredOp:
    """What recording an op needs, for operands of given shapes, strides and dtypes."""

    signature: Signature
    factories: Sequence[Factory | None]
    parts: Sequence[Signature | None] | None
    """The signature of each result, unless the op returns one tensor."""
    container: type
    replaces: Factory | None
    """The tensor that an in-place op writes to, if it is dense and of the result's dtype."""
    checks_values: bool
    """Whether the op raises for some values of its operands."""
    takes_floats: bool
    """Whether the op lifts numbers and computes in floats, so that 1 and 1.0 mean the same."""


def _layout(tensor: torch.Tensor | None) -> Layout | None:
    """A result's layout, with the CPU's strides if dense: a later `view` may depend on them."""
    if tensor is None:
        return None
    sizes, strides = tuple(tensor.shape), tensor.stride()
    dense = strides if views.is_dense(sizes, strides) else views.row_major(sizes)
    return sizes, dense, 0, tensor.dtype


def _fake_results(schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    def fake(value: object) -> object:
        if isinstance(value, torch.Tensor):
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cpu")
        return torch.device("cpu") if isinstance(value, torch.device) else value

    assert schema.functional is not None
    with _mode, dispatcher.quiet_shape_rules():
        args = map_leaves(args, fake)
        kwargs = {name: map_leaves(value, fake) for name, value in kwargs.items()}
        result = schema.functional(*args, **schema.functional_kwargs(kwargs))
        if schema.is_in_place:
            if result.shape != args[0].shape or not torch.can_cast(result.dtype, args[0].dtype):
                raise ValueError("the result does not fit the tensor that it is written to")
        elif schema.outs:
            schema.op(*args, **kwargs)
        return result


def infer(schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]) -> InferredOp | str:
    """Infers the op's results, or gives the reason why PyTorch must run it, or raise."""
    operands: list[Node] = []

    def template(value: object) -> object:
        if isinstance(value, torch.Tensor):
            operands.append(Node(signature_of("input", Shape(value.dtype, tuple(value.shape)))))
            return OPERAND
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def argument(value: object) -> object:
        if schema.lifts_numbers and is_liftable(value):
            operands.append(number(value))
            return OPERAND
        return map_leaves(value, template)

    if schema.functional is None:
        return "it writes to its operands"
    with dispatcher.plain_pytorch():
        try:
            result = _fake_results(schema, args, kwargs)
        except Exception:
            return "the shape of its result is not known before it runs"
        is_single = isinstance(result, torch.Tensor)
        results = [result] if is_single else result
        if result is None or not isinstance(results, list | tuple):
            return "it does not return tensors"
        if not all(r is None or getattr(r, "layout", None) is torch.strided for r in results):
            return "it does not return dense tensors"
        layouts = list(map(_layout, results))
        shapes = [layout and Shape(layout[3], layout[0]) for layout in layouts]
        given: list[Any] = list(results)
        map_leaves([args, list(kwargs.values())], given.append)
        dtypes = {value.dtype for value in given if isinstance(value, torch.Tensor)}
        if foreign := dtypes - backend.current().dtypes:
            return f"the dtype {foreign.pop()} is not supported"
        signature = Signature(
            schema.functional,
            list(map(argument, args)),
            {name: argument(value) for name, value in schema.functional_kwargs(kwargs).items()},
            shapes[0] if is_single and shapes[0] else shapes,
        )
        inferred = inferred_op(schema, signature, layouts, type(result), args, checks_values=False)
        node = Node(signature, operands + [number(0)] * schema.is_random)
        trial = [node] if is_single else [Node(x, [node]) for x in inferred.parts or () if x]
        verdict = backend.current().examine(LoweringContext(trial).computation(_mode))
        return verdict.obstacle or replace(inferred, checks_values=verdict.checks_values)


def inferred_op(
    schema: Schema,
    signature: Signature,
    layouts: Sequence[Layout | None],
    container: type,
    args: Sequence[Any],
    checks_values: bool,
) -> InferredOp:
    parts = replaces = None
    if not isinstance(signature.shapes, Shape):
        shapes = enumerate(signature.shapes)
        parts = [
            shape and signature_of(operator.getitem, shape, OPERAND, at) for at, shape in shapes
        ]
    elif schema.is_in_place and (target := args[0]).dtype is signature.shapes.dtype:
        sizes, strides = tuple(target.shape), target.stride()
        if target.numel() and views.is_dense(sizes, strides):
            replaces = Factory((sizes, strides, 0, target.dtype))
    factories = [x and Factory(x) for x in layouts]
    dtypes = (getattr(x, "dtype", torch.bool) for x in (signature.shapes, *args[:1]))
    takes_floats = schema.lifts_numbers and any(x.is_floating_point for x in dtypes)
    return InferredOp(signature, factories, parts, container, replaces, checks_values, takes_floats)


def is_liftable(value: object) -> TypeGuard[float]:
    """Whether a value is a number that can become an input of the graph."""
    return type(value) in (float, bool) or (type(value) is int and -(2**63) <= value < 2**63)
