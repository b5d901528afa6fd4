"""Reuses an op's inference for other sizes, which is some fifty times faster than repeating it.

That is sound for ops that only ask which sizes are equal, and whose results take their sizes from
among those. Each new batch shape meets hundreds of them.
"""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch

from tvmcast.runtime.device import views
from tvmcast.runtime.device.inference import InferredOp, infer, inferred_op, is_liftable
from tvmcast.runtime.device.nodes import Signature, size_parameters
from tvmcast.runtime.device.schemas import Schema
from tvmcast.runtime.device.views import Layout

_MOST_PATTERNS = 1 << 14
_COPY_SIZES = """_log_softmax _log_softmax_backward_data _safe_softmax _softmax
    _softmax_backward_data _to_copy addmm baddbmm bernoulli bmm clone embedding
    embedding_dense_backward fill flip full full_like gelu gelu_backward layer_norm
    linalg_vector_norm linear linear_backward masked_fill matmul mean mm native_dropout
    native_dropout_backward native_layer_norm native_layer_norm_backward nll_loss_backward
    nll_loss_forward ones ones_like recurrent recurrent_backward rms_norm sum tril triu zero zeros
    zeros_like _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward"""
_known: dict[Hashable, tuple[InferredOp, list[int]]] = {}


@functools.cache
def _copies_sizes(schema: Schema) -> bool:
    op = schema.functional
    if op is None or schema.outs:
        return False
    return torch.Tag.pointwise in op.tags or op.overloadpacket.__name__ in _COPY_SIZES.split()


def _pattern(
    schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Hashable, list[int]]:
    """The arguments with each size above 1 replaced by its place in a list, and that list."""
    places: dict[int, int] = {}

    def size(value: int) -> int:
        return value if value < 2 else places.setdefault(value, len(places) + 2)

    def describe(value: Any, holds_sizes: bool) -> Hashable:
        if isinstance(value, torch.Tensor):
            sizes, strides = tuple(value.shape), value.stride()
            order = sorted({0, *strides})
            ranks = tuple(map(order.index, strides))
            return tuple(map(size, sizes)), ranks, views.is_dense(sizes, strides), value.dtype
        if isinstance(value, list | tuple):
            return tuple(describe(item, holds_sizes) for item in value)
        return size(value) if holds_sizes and type(value) is int else repr(value)

    described = [
        (key, type(value))
        if schema.lifts_numbers and is_liftable(value)
        else (key, describe(value, key in size_parameters(schema.functional)))
        for key, value in (*enumerate(args), *kwargs.items())
    ]
    return (schema, torch.get_default_dtype(), *described), list(places)


def _resized(layout: Layout, new_size: Mapping[int, int]) -> Layout:
    """A dense layout with the same order of axes."""
    old, strides, _, dtype = layout
    sizes = tuple(new_size.get(size, size) for size in old)
    inside = ([n for n, other in zip(sizes, strides) if other < step] for step in strides)
    return sizes, tuple(map(math.prod, inside)), 0, dtype


def infer_cached(
    schema: Schema, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> InferredOp | str:
    """As `infer`, from an earlier call with the same pattern of equal sizes, if there was one."""
    if not _copies_sizes(schema):
        return infer(schema, args, kwargs)
    pattern, sizes = _pattern(schema, args, kwargs)
    if known := _known.get(pattern):
        like, new_size = known[0], dict(zip(known[1], sizes))
        signature = Signature(like.signature.op, *like.signature.resized(new_size.__getitem__))
        layouts = [_resized(x.layout, new_size) if x else None for x in like.factories]
        return inferred_op(schema, signature, layouts, like.container, args, like.checks_values)
    inferred = infer(schema, args, kwargs)
    if isinstance(inferred, InferredOp) and set(inferred.signature.extents) <= set(sizes):
        if len(_known) >= _MOST_PATTERNS:
            _known.clear()
        if all(_resized(x.layout, {}) == x.layout for x in inferred.factories if x):
            _known[pattern] = inferred, sizes
    return inferred
