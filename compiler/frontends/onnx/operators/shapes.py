"""Operators that read shapes, or move elements by rules that are known ahead."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tvmcast.compiler.frontends.onnx.graph import Node
from tvmcast.compiler.frontends.onnx.operators.elementwise import cast, signed
from tvmcast.compiler.frontends.onnx.operators.table import Setting, converts
from tvmcast.compiler.frontends.onnx.values import Known, Value, as_tensor, single_number

_ENDLESS = 2**31 - 1
"""Exporters write this or more for a slice with no end."""


def is_number(size: object, value: int) -> bool:
    """Compares without a guard, so that the trace does not depend on a symbolic size."""
    return not isinstance(size, torch.SymInt) and size == value


def axis_of(x: Value, axis: int, added: int = 0) -> int:
    """`axis` counted from the front, in a tensor that has `added` more axes than `x`."""
    rank = len(x.shape) + added
    if not -rank <= axis < rank:
        raise IndexError(f"a tensor of rank {rank} has no axis {axis}")
    return int(axis) % rank


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along `axis`."""
    return vector.reshape([vector.numel() if at == axis % rank else 1 for at in range(rank)])


@converts("Shape")
def _shape(x: Value, *, start: int = 0, end: int | None = None) -> Known:
    return Known.of(list(x.shape)[start:end])


@converts("Size")
def _size(x: Value) -> Known:
    return Known.of(math.prod(x.shape))


def reshaped(old: Sequence[Any], shape: Any, allowzero: int) -> list[Any]:
    return [old[at] if is_number(n, 0) and not allowzero else n for at, n in enumerate(shape)]


@converts("Reshape")
def _reshape(x: Tensor, shape: Setting, *, allowzero: int = 0) -> Tensor:
    sizes = reshaped(x.shape, shape, allowzero)
    rest = math.prod(n for n in sizes if not is_number(n, -1))
    # PyTorch would refuse -1 wherever a dynamic size beside it is 0.
    return x.reshape([x.numel() // rest if is_number(n, -1) else n for n in sizes])


@converts("Flatten")
def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@converts("Squeeze")
def _squeeze(x: Tensor, axes: Setting | None = None) -> Tensor:
    dropped = [axis_of(x, axis) for axis in axes or ()]
    dropped = dropped or [axis for axis, size in enumerate(x.shape) if size == 1]
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@converts("Unsqueeze")
def _unsqueeze(x: Tensor, axes: Setting) -> Tensor:
    for axis in sorted(axis_of(x, axis, len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@converts("Transpose")
def _transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


@converts("Expand")
def _expand(x: Tensor, shape: Setting) -> Tensor:
    sizes = [1] * (x.ndim - len(shape)) + shape
    own = [1] * (len(sizes) - x.ndim) + list(x.shape)
    return x.expand([old if is_number(new, 1) else new for old, new in zip(own, sizes)])


@converts("Tile")
def _tile(x: Tensor, repeats: Setting) -> Tensor:
    return x.repeat(list(repeats))


@converts("Concat")
def _concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


@converts("Split")
def _split(
    x: Tensor, split: Setting | None = None, *, axis: int = 0, num_outputs: int = 0, node: Node
) -> tuple[Tensor, ...]:
    count = len(node.outputs)
    each = (x.shape[axis] + count - 1) // count
    even = [each] * (count - 1) + [x.shape[axis] - each * (count - 1)]
    return tuple(x.split_with_sizes(list(split or even), axis))


@converts("Slice")
def _slice(
    x: Tensor,
    starts: Setting,
    ends: Setting,
    axes: Setting | None = None,
    steps: Setting | None = None,
) -> Tensor:
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        axis, step = axis_of(x, axis), int(step)
        if step < 0:
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
            # Unlike in NumPy, a backward slice from before the first element has that element.
            if not isinstance(start, int) or start > 0:
                start = torch.sym_min(start, torch.sym_max(x.shape[axis] - 1, 0))
        is_endless = isinstance(end, int) and end >= _ENDLESS
        x = torch.ops.aten.slice(x, axis, start, None if is_endless else end, min(step, _ENDLESS))
    return x


def padded(x: Tensor, before: Sequence[Any], after: Sequence[Any], value: Any = 0) -> Tensor:
    """With `value` around its last axes. A negative amount crops."""
    amounts = [n for pair in reversed(list(zip(before, after))) for n in pair]
    crops = [n if isinstance(n, int) and n < 0 else 0 for n in amounts]
    # PyTorch crops first, and so cannot crop what the other side adds.
    for each in ([n - crop for n, crop in zip(amounts, crops)], crops):
        x = x if all(is_number(n, 0) for n in each) else functional.pad(x, each, value=value)
    return x


def _border(size: Any, before: Any, after: Any, mode: str) -> Tensor:
    """The position that each element of a padded axis is read from."""
    places = torch.arange(size + before + after) - before
    if mode == "edge":
        return places.clamp(0, size - 1)
    if mode == "wrap":
        return places % size
    return size - 1 - (places % torch.sym_max(2 * size - 2, 1) - (size - 1)).abs()


@converts("Pad", mode=("constant", "reflect", "edge", "wrap"))
def _pad(
    x: Tensor,
    pads: Setting,
    value: Value | float | None = None,
    axes: Setting | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    before, after = [0] * x.ndim, [0] * x.ndim
    listed = [axis_of(x, axis) for axis in axes] if axes else range(x.ndim)
    for axis, *amounts in zip(listed, pads[: len(listed)], pads[len(listed) :], strict=True):
        before[axis], after[axis] = amounts
    if mode == "constant":
        number = single_number(value) if isinstance(value, Value) else value or 0
        if number is not None:
            return padded(x, before, after, number)
        inside = padded(torch.ones_like(x, dtype=torch.bool), before, after)
        fill = signed(as_tensor(value)).reshape(())
        return cast(torch.where(inside, padded(signed(x), before, after), fill), x.dtype)
    for axis, amounts in enumerate(map(list, zip(before, after))):
        if not all(is_number(n, 0) for n in amounts):
            kept = padded(x.movedim(axis, -1), *([torch.sym_min(n, 0)] for n in amounts))
            added = (torch.sym_max(n, 0) for n in amounts)
            positions = _border(kept.shape[-1], next(added), next(added), mode)
            x = kept.movedim(-1, axis).index_select(axis, positions)
    return x


@converts("Trilu")
def _trilu(x: Tensor, k: Value | None = None, *, upper: int = 1) -> Tensor:
    offsets = torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]
    diagonal = 0 if k is None else as_tensor(k)
    kept = offsets >= diagonal if upper else offsets <= diagonal
    return torch.where(kept, x, x.new_zeros(()))


@converts("DepthToSpace", mode=("DCR", "CRD"))
def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2)
    blocks = x.reshape(batch, channels // blocksize**2, blocksize, blocksize, height, width)
    return blocks.permute(0, 1, 4, 2, 5, 3).flatten(4).flatten(2, 3)


@converts("SpaceToDepth", mode=("DCR", "CRD"))
def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    blocks = x.unflatten(3, (-1, blocksize)).unflatten(2, (-1, blocksize))
    return blocks.permute(0, *((3, 5, 1) if mode == "DCR" else (1, 3, 5)), 2, 4).flatten(1, 3)
