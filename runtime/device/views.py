"""Reads and writes through a tensor's strides, as ops that the compiler can see through."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tvmcast.runtime.device.nodes import Node, Shape, Signature, derived, signature_of

aten = torch.ops.aten
Sizes = tuple[int, ...]
Layout = tuple[Sizes, Sizes, int, torch.dtype]
"""A tensor's sizes, strides, offset and dtype. A plain tuple, because every op makes several."""


def layout_of(tensor: torch.Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype  # type: ignore[return-value]


@functools.lru_cache(maxsize=1 << 14)
def row_major(sizes: Sizes) -> Sizes:
    return tuple(math.prod(max(n, 1) for n in sizes[at + 1 :]) for at in range(len(sizes)))


def _stepping_axes(sizes: Sizes, strides: Sizes) -> list[int]:
    """The axes that move through memory, slowest first."""
    axes = [axis for axis, size in enumerate(sizes) if size > 1 and strides[axis]]
    return sorted(axes, key=lambda axis: -strides[axis])


def span(sizes: Sizes, strides: Sizes) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 0 if 0 in sizes else 1 + sum((n - 1) * step for n, step in zip(sizes, strides))


@functools.lru_cache(maxsize=1 << 14)
def is_dense(sizes: Sizes, strides: Sizes) -> bool:
    """Whether the elements fill a run of memory, in any order of the axes."""
    axes = _stepping_axes(sizes, strides)
    packed = row_major(tuple(sizes[axis] for axis in axes))
    fills = span(sizes, strides) == math.prod(sizes)
    return 0 in sizes or (fills and packed == tuple(strides[axis] for axis in axes))


def reshaped(node: Node, sizes: Sequence[int]) -> Node:
    if node.shape.sizes == tuple(sizes):
        return node
    shape = Shape(node.shape.dtype, tuple(sizes))
    source = node.operands[0] if node.signature.op is aten.reshape.default else node
    if shape == source.shape:
        return source
    return derived(aten.reshape.default, shape, [source], shape.sizes)


def _permuted(node: Node, order: Sequence[int]) -> Node:
    if list(order) == sorted(order):
        return node
    shape = Shape(node.shape.dtype, tuple(node.shape.sizes[axis] for axis in order))
    return derived(aten.permute.default, shape, [node], tuple(order))


def expanded(node: Node, sizes: Sequence[int]) -> Node:
    shape = Shape(node.shape.dtype, tuple(sizes))
    return node if shape == node.shape else derived(aten.expand.default, shape, [node], shape.sizes)


@functools.lru_cache(maxsize=1 << 14)
def memory_order(sizes: Sizes, strides: Sizes) -> Sizes:
    """All axes, slowest first. Those of size 1 stay where they are."""
    moving = sorted(
        (axis for axis, size in enumerate(sizes) if size != 1), key=lambda axis: -strides[axis]
    )
    return tuple(axis if size == 1 else moving.pop(0) for axis, size in enumerate(sizes))


def in_memory_order(node: Node, strides: Sizes) -> Node:
    if strides == row_major(node.shape.sizes):
        return node
    return _permuted(node, memory_order(node.shape.sizes, strides))


def from_memory_order(node: Node, sizes: Sizes, strides: Sizes) -> Node:
    """The tensor with these sizes and strides, from its distinct elements in memory order."""
    distinct = tuple(size if stride else 1 for size, stride in zip(sizes, strides))
    order = memory_order(distinct, strides)
    stored = reshaped(node, [distinct[axis] for axis in order])
    return expanded(_permuted(stored, sorted(range(len(order)), key=order.__getitem__)), sizes)


class _Slice(NamedTuple):
    axis: int
    start: int
    stop: int
    step: int


@functools.lru_cache(maxsize=1 << 14)
def _as_slices(
    total: int, sizes: Sizes, strides: Sizes, offset: int
) -> tuple[list[int], list[_Slice]] | None:
    """A shape for `total` elements, and the slices of it that a view is, if it is any."""
    grid: list[int] = []
    cuts, above = [], total
    steps = [(sizes[axis], strides[axis]) for axis in _stepping_axes(sizes, strides)]
    for size, stride in [*steps, (1, 1)]:
        unit = math.gcd(above, stride)
        extent, start, step = above // unit, offset % above // unit, stride // unit
        stop = start + (size - 1) * step + 1
        if stop > extent:
            return None
        if size != extent:
            cuts.append(_Slice(len(grid), start, stop, step))
        grid += [extent] * (extent != 1)
        above = unit
    return grid, cuts


def _sliced(node: Node, cut: _Slice) -> Node:
    sizes = list(node.shape.sizes)
    sizes[cut.axis] = len(range(*cut[1:]))
    return derived(aten.slice.Tensor, Shape(node.shape.dtype, tuple(sizes)), [node], *cut)


def _input_shape(sizes: Sizes, strides: Sizes, dtype: torch.dtype) -> Shape:
    """The shape in which to pass a view's memory to a graph, from its first element on.

    It may end beyond the storage, where the view never reads.
    """
    if is_dense(sizes, strides):
        return Shape(dtype, tuple(sizes[axis] for axis in memory_order(sizes, strides)))
    reach = span(sizes, strides)
    whole = max(reach, *(size * stride for size, stride in zip(sizes, strides) if size > 1))
    return Shape(dtype, (whole if _as_slices(whole, sizes, strides, 0) else reach,))


def _read(memory: Node, sizes: Sizes, strides: Sizes, offset: int) -> Node:
    """The view of `memory`, whose row-major elements are a storage's."""
    total = memory.shape.numel
    if strides == row_major(sizes) and math.prod(sizes) == total:
        return reshaped(memory, sizes)
    slices = _as_slices(total, sizes, strides, offset)
    if slices is None:
        flat, shape = reshaped(memory, [total]), Shape(memory.shape.dtype, tuple(sizes))
        return derived(aten.as_strided.default, shape, [flat], shape.sizes, strides, offset)
    grid, cuts = slices
    chosen = functools.reduce(_sliced, cuts, reshaped(memory, grid)) if cuts else memory
    return from_memory_order(chosen, sizes, strides)


def _steps_to(node: Node) -> tuple[Signature, ...]:
    return (*_steps_to(node.operands[0]), node.signature) if node.operands else ()


@functools.lru_cache(maxsize=1 << 14)
def steps_between(
    value: Shape, value_strides: Sizes, sizes: Sizes, strides: Sizes, offset: int
) -> tuple[Signature, ...]:
    """The ops that lead from the tensor that fills a storage to a view of that storage."""
    memory = in_memory_order(Node(signature_of("input", value)), value_strides)
    return _steps_to(_read(memory, sizes, strides, offset))


@functools.lru_cache(maxsize=1 << 14)
def steps_from_memory(
    sizes: Sizes, strides: Sizes, dtype: torch.dtype
) -> tuple[Signature, tuple[Signature, ...]]:
    """The graph input that a view's memory is, and the ops that lead from it to the view."""
    source = signature_of("input", _input_shape(sizes, strides, dtype))
    return source, _steps_to(_read(Node(source), sizes, strides, 0))


def _spliced(whole: Node, part: Node, cuts: Sequence[_Slice]) -> Node:
    if not cuts:
        return reshaped(part, whole.shape.sizes)
    inner = _spliced(_sliced(whole, cuts[0]), part, cuts[1:])
    return derived(aten.slice_scatter.default, whole.shape, [whole, inner], *cuts[0])


def write(memory: Node, value: Node, strides: Sizes, offset: int) -> Node:
    """`memory` with `value` written through a view."""
    total, sizes = memory.shape.numel, value.shape.sizes
    slices = _as_slices(total, sizes, strides, offset)
    if slices is None or any(size > 1 and not step for size, step in zip(sizes, strides)):
        flat, op = reshaped(memory, [total]), aten.as_strided_scatter.default
        return derived(op, flat.shape, [flat, value], sizes, strides, offset)
    return _spliced(reshaped(memory, slices[0]), in_memory_order(value, strides), slices[1])
