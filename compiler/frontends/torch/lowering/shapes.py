"""Views, and ops that only move elements by rules that are known ahead."""

from collections.abc import Sequence

from tvmcast.compiler.frontends.torch.lowering.indexing import checked
from tvmcast.compiler.frontends.torch.lowering.table import (
    Call,
    at_least_1d,
    axes_of,
    computing,
    exactly,
    lowers,
)
from tvmcast.compiler.frontends.torch.sizes import Unsupported, size_of
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.ops import Operand, apply
from tvmcast.runtime.core.symbolic import Size, at_least, estimate, maximum, minimum


@lowers("view.default view_copy.default _unsafe_view reshape _reshape_alias flatten.using_ints")
@lowers("squeeze squeeze_copy unsqueeze unsqueeze_copy unflatten.int view_as reshape_as")
@lowers("prims::reshape prims::squeeze prims::split_dim prims::collapse_view")
def _reshape(call: Call, x: Node, *_: object) -> Node:
    return ops.reshape(x, call.shape)


@lowers("expand expand_copy expand_as")
def _expand(call: Call, x: Node, _: object) -> Node:
    return x


@lowers("prims::broadcast_in_dim")
def _broadcast_in_dim(call: Call, x: Node, _: object, axes: list[int]) -> Node:
    extents = dict(zip(axes, x.shape))
    return ops.reshape(x, [extents.get(axis, 1) for axis in range(len(call.shape))])


@lowers("permute permute_copy prims::transpose")
def _permute(call: Call, x: Node, dims: list[int]) -> Node:
    return ops.permute(x, axes_of(x, dims))


@lowers("transpose.int transpose_copy.int t t_copy")
def _transpose(call: Call, x: Node, first: int = 0, second: int = -1) -> Node:
    axes = list(range(x.rank))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return ops.permute(x, axes)


def _position(index: Size | Node, extent: Size) -> Size:
    """A Python index, counted from the front."""
    if isinstance(index, Node):
        raise Unsupported("a position depends on a tensor's values; use torch.compile")
    return index + extent * minimum(maximum(-index, 0), 1)


def _start(start: Size | None, extent: Size) -> Size:
    return maximum(_position(start or 0, extent), 0)


@lowers("slice.Tensor slice_copy.Tensor")
def _slice(call: Call, x: Node, dim: int, start: Size | None, _: object, step: int) -> Node:
    return ops.narrow(x, dim, _start(start, x.shape[dim]), call.shape[dim], step)


@lowers("select.int select_copy.int")
def _select(call: Call, x: Node, dim: int, index: Size | Node) -> Node:
    if isinstance(index, Node):
        return ops.take(x, dim % x.rank, checked(call, index, x.shape[dim], wraps=True))
    return ops.narrow(x, dim, _position(index, x.shape[dim]), 1)


def _consecutive_slices(x: Node, dim: int, lengths: Sequence[Size]) -> list[Node]:
    return [ops.narrow(x, dim, sum(lengths[:at]), length) for at, length in enumerate(lengths)]


@lowers("split.Tensor split.sizes split_copy split_with_sizes split_with_sizes_copy chunk")
@lowers("unsafe_split unsafe_split_with_sizes unsafe_chunk tensor_split.sections")
def _split(call: Call, x: Node, _: object, dim: int) -> list[Node]:
    return _consecutive_slices(x, dim, [shape[dim] for shape in call.shapes])


@lowers("tensor_split.indices")
def _split_at(call: Call, x: Node, starts: list[Size], dim: int) -> list[Node]:
    parts = zip([0, *starts], call.shapes)
    return [ops.narrow(x, dim, _start(at, x.shape[dim]), shape[dim]) for at, shape in parts]


@lowers("unbind.int unbind_copy.int")
def _unbind(call: Call, x: Node, dim: int) -> list[Node]:
    return _consecutive_slices(x, dim, [1] * len(call.shapes))


@lowers("cat concat concatenate prims::cat")
def _cat(call: Call, parts: list[Node], dim: int) -> Node:
    return ops.concat([computing(x, call.dtype) for x in parts if 0 not in x.shape], dim)


@lowers("stack")
def _stack(call: Call, parts: list[Node], dim: int) -> Node:
    return _cat(call, [ops.reshape(x, ops.replaced(call.shape, dim, 1)) for x in parts], dim)


@lowers("flip prims::rev")
def _flip(call: Call, x: Node, dims: list[int]) -> Node:
    for axis in axes_of(x, dims) if dims else ():
        x = ops.flip(x, axis)
    return x


@lowers("repeat")
def _repeat(call: Call, x: Node, repeats: list[Size]) -> Node:
    x = ops.with_rank(x, len(repeats))
    spaced = ops.reshape(x, [size for extent in x.shape for size in (1, extent)])
    return ops.broadcast(spaced, [size for pair in zip(repeats, x.shape) for size in pair])


@lowers("roll")
def _roll(call: Call, x: Node, shifts: list[Size], dims: list[int]) -> Node:
    if not dims or not x.rank:
        x, dims = ops.reshape(x, [x.numel]), [0]
    for shift, dim in zip(shifts, dims):
        moved = shift % x.shape[dim]
        if moved != 0:
            x = ops.concat(_consecutive_slices(x, dim, [x.shape[dim] - moved, moved])[::-1], dim)
    return x


@lowers("unfold unfold_copy")
def _unfold(call: Call, x: Node, dim: int, size: Size, step: Size) -> Node:
    x = at_least_1d(x)
    axis = dim % x.rank
    return ops.move_axis(ops.window(x, axis, call.shape[axis], size, step), axis + 1, -1)


@lowers("constant_pad_nd")
def _constant_pad(call: Call, x: Node, amounts: list[Size], value: Operand) -> Node:
    if isinstance(value, Node):
        return NotImplemented
    before = [0] * (x.rank - len(amounts) // 2) + list(amounts[::2])[::-1]
    return ops.pad(x, before, call.shape, value)


def bordered(call: Call, amounts: Sequence[Size], shape: Sequence[Size], x: Node) -> Node:
    """`x` reflected or replicated out to `shape`, as one gather."""
    index: list[Node | int] = list(range(x.rank))
    for axis, before in zip(reversed(range(x.rank)), amounts[::2]):
        position, last = ops.sub(ops.iota(shape[axis], axis, x.rank), before), x.shape[axis] - 1
        if "reflection" in call.op.name():
            position = ops.sub(last, apply("abs", ops.sub(last, apply("abs", position))))
        if before != 0 or shape[axis] != x.shape[axis]:
            index[axis] = apply("minimum", apply("maximum", position, 0), last)
    return ops.gather(x, index, shape)


@lowers("reflection_pad1d reflection_pad2d reflection_pad3d")
@lowers("replication_pad1d replication_pad2d replication_pad3d")
def _border_pad(call: Call, x: Node, amounts: list[Size]) -> Node:
    (left, right, *others), width = amounts, x.shape[-1]
    if not all(isinstance(amount, int) and amount > 0 for amount in (left, right)):
        return bordered(call, amounts, call.shape, x)
    # Apart from its borders, the middle of a row is read in whole vectors.
    parts = (left, left), (0, width), (-width, right)
    return ops.concat(
        [bordered(call, [at, 0, *others], (*call.shape[:-1], n), x) for at, n in parts], -1
    )


@lowers("pad _pad_circular")
def _circular_pad(
    call: Call, x: Node, amounts: list[Size], mode: str = "circular", *_: object
) -> Node:
    if mode != "circular":
        return NotImplemented
    for axis, before, after in zip(reversed(range(x.rank)), amounts[::2], amounts[1::2]):
        # A negative amount crops, and only what is left wraps around.
        first = maximum(-before, 0)
        kept = x.shape[axis] - first - maximum(-after, 0)
        shifted = ops.add(ops.iota(call.shape[axis]), kept - maximum(before, 0))
        x = ops.take(x, axis, ops.add(apply("fmod", shifted, kept), first))
    return x


@lowers("tril triu")
def _triangle(call: Call, x: Node, diagonal: Size) -> Node:
    sides = [ops.iota(x.shape[-1], 1, 2), ops.add(ops.iota(x.shape[-2], 0, 2), diagonal)]
    kept = apply("le", *(sides if "tril" in call.op.name() else reversed(sides)))
    return ops.where(kept, x, exactly(0, x.dtype))


def _splice(x: Node, part: Node, axis: int, start: Size) -> Node:
    length = part.shape[axis]
    front, _, back = _consecutive_slices(x, axis, [start, length, x.shape[axis] - start - length])
    return ops.concat([piece for piece in (front, part, back) if 0 not in piece.shape], axis)


@lowers("slice_scatter")
def _slice_scatter(
    call: Call, x: Node, part: Node, dim: int, start: Size | None, _: object, step: int
) -> Node:
    if 0 in part.shape:
        return x
    axis, first, part = dim % x.rank, _start(start, x.shape[dim]), computing(part, call.dtype)
    if step == 1 and not x.size_symbols():
        return _splice(x, part, axis, first)
    positions = ops.add(ops.mul(ops.iota(part.shape[axis], axis, x.rank), step), first)
    return ops.scatter(x, ops.replaced(range(x.rank), axis, positions), part, "set")


@lowers("select_scatter")
def _select_scatter(call: Call, x: Node, part: Node, dim: int, index: Size) -> Node:
    part = ops.reshape(part, ops.replaced(x.shape, dim, 1))
    return _slice_scatter(call, x, part, dim, index, None, 1)


@lowers("diagonal.default diagonal_copy")
def _diagonal(call: Call, x: Node, offset: int, first: int, second: int) -> Node:
    return ops.gather(x, _diagonal_index(x, call.shape[-1], offset, first, second), call.shape)


@lowers("diagonal_scatter")
def _diagonal_scatter(
    call: Call, x: Node, part: Node, offset: int, first: int, second: int
) -> Node:
    index = _diagonal_index(x, part.shape[-1], offset, first, second)
    return ops.scatter(x, index, computing(part, call.dtype), "set")


def _diagonal_index(
    x: Node, length: Size, offset: int, first: int, second: int
) -> list[Node | int]:
    steps, others = ops.iota(length, x.rank - 2, x.rank - 1), iter(range(x.rank))
    starts = {first % x.rank: max(-offset, 0), second % x.rank: max(offset, 0)}
    return [ops.add(steps, starts[a]) if a in starts else next(others) for a in range(x.rank)]


@lowers("as_strided as_strided_copy prims::as_strided")
def _as_strided(call: Call, x: Node, _: object, strides: list[Size], offset: Size | None) -> Node:
    traced = call.traced_args[0]
    order = sorted(range(x.rank), key=lambda axis: -estimate(size_of(traced.stride(axis))))
    start = 0 if offset is None else offset - size_of(traced.storage_offset())
    last = start + sum((extent - 1) * step for extent, step in zip(call.shape, strides))
    is_inside = at_least(start, 0) and at_least(x.numel - 1, last)
    if not (is_inside and traced.permute(order).is_contiguous()):
        raise Unsupported("it may read memory that is not part of its operand")
    position = _strided_positions(call.shape, strides, start)
    return ops.gather(ops.reshape(ops.permute(x, order), [x.numel]), [position], call.shape)


def _strided_positions(shape: Sequence[Size], strides: Sequence[Size], start: Size) -> Node:
    position = ops.full([1] * len(shape), start, "int64")
    for axis, (extent, step) in enumerate(zip(shape, strides)):
        position = ops.add(position, ops.mul(ops.iota(extent, axis, len(shape)), step))
    return position


@lowers("as_strided_scatter")
def _as_strided_scatter(
    call: Call, x: Node, part: Node, sizes: list[Size], strides: list[Size], offset: Size | None
) -> Node:
    traced = call.traced_args[0]
    if not traced.is_contiguous() or size_of(traced.storage_offset()) != 0:
        raise Unsupported("it may write memory that is not part of its operand")
    position = _strided_positions(sizes, strides, offset or 0)
    return ops.scatter(ops.reshape(x, [x.numel]), [position], computing(part, call.dtype), "set")
