"""The Relax ops that every model is lowered to, each with its constructor.

The vocabulary is small and means what PyTorch means. Two conventions hold throughout:

- Operands of an elementwise op have the result's rank or rank 0, and an extent of 1 broadcasts.
- Arithmetic takes 16-bit floats as they are and gives float32. Only `cast` rounds to 16 bits, so
  every sum accumulates in float32.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tvmcast.passes.ir.graph import Node, TensorType
from tvmcast.passes.ir.table import OPS, Fusion, named
from tvmcast.runtime.core.dtypes import FLOATS, integer_range, widened
from tvmcast.runtime.core.symbolic import Expr, Shape, Size

Scalar = bool | int | float | Expr
Operand = Node | Scalar

ELEMENTWISE, SOURCES, VIEWS = map(named, (Fusion.ELEMENTWISE, Fusion.SOURCE, Fusion.VIEW))


def make(
    op: str, args: Sequence[Node], shape: Sequence[Size] | None = None, /, **attrs: Any
) -> Node:
    """A node of the type that the op's entry gives it. `shape` is for an op with no rule."""
    entry = OPS[op]
    shape = entry.shape([arg.shape for arg in args], attrs) if entry.shape else shape
    assert shape is not None and entry.dtype is not None
    return Node(
        op, tuple(args), tuple(shape), entry.dtype([arg.dtype for arg in args], attrs), attrs
    )


def retyped(node: Node, args: tuple[Node, ...]) -> Node:
    """`node` on operands whose float types may have changed."""
    if node.op == "item":
        return item(args[0], node.attrs["index"])
    rule = OPS[node.op].dtype
    dtype = rule([arg.dtype for arg in args], node.attrs) if rule else node.dtype
    return node.with_args(*args) if dtype == node.dtype else replace(node, args=args, dtype=dtype)


def item(node: Node, index: int) -> Node:
    """One result of an op that has several."""
    return Node("item", (node,), *node.types[index], {"index": index})


def full(shape: Sequence[Size], value: Scalar, dtype: str) -> Node:
    if not isinstance(value, Expr):
        value = float(value) if dtype in FLOATS else bool(value) if dtype == "bool" else int(value)
    return Node("full", (), tuple(shape), dtype, {"value": value})


def iota(extent: Size, axis: int = 0, rank: int = 1) -> Node:
    """0, 1, 2, ... along `axis` of a tensor whose other extents are 1."""
    shape = tuple(extent if at == axis else 1 for at in range(rank))
    return Node("iota", (), shape, "int64", {"axis": axis})


def cast(
    x: Node, dtype: str, saturate_below: float | None = None, guard: str | None = None
) -> Node:
    """Converts `x`. A finite value below `saturate_below` does not overflow to minus infinity.

    With a `guard`, which lists the overrides that would cure it, an overflow makes the call raise.
    """
    if x.dtype == dtype:
        return x
    attrs = {"saturate_below": saturate_below, "guard": guard}
    return Node("cast", (x,), x.shape, dtype, {k: v for k, v in attrs.items() if v is not None})


def bitcast(x: Node, dtype: str) -> Node:
    return Node("bitcast", (x,), x.shape, dtype)


def copy(x: Node) -> Node:
    """`x` as a computed value: a kernel that reads it many times gets it dense, not as a view."""
    return make("copy", [x])


def with_rank(x: Node, rank: int) -> Node:
    """`x` with leading extents of 1."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def apply(op: str, *operands: Operand) -> Node:
    """An elementwise op. Python numbers take the type of the tensors beside them."""
    values = operands[1:] if op == "where" else operands
    dtype = widened(next(value.dtype for value in values if isinstance(value, Node)))
    nodes = [x if isinstance(x, Node) else full((), x, dtype) for x in operands]
    rank = max(node.rank for node in nodes)
    return make(op, [with_rank(node, rank) if node.rank else node for node in nodes])


def add(left: Operand, right: Operand) -> Node:
    return apply("add", left, right)


def sub(left: Operand, right: Operand) -> Node:
    return apply("sub", left, right)


def mul(left: Operand, right: Operand) -> Node:
    return apply("mul", left, right)


def div(left: Operand, right: Operand) -> Node:
    """True division of floats, and truncating division of integers."""
    return apply("div", left, right)


def where(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    return apply("where", condition, chosen, otherwise)


def is_nan(x: Node) -> Node:
    return apply("not", apply("eq", x, x))


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    return x if x.shape == tuple(shape) else make("reshape", [x], shape)


def permute(x: Node, axes: Sequence[int]) -> Node:
    if list(axes) == list(range(x.rank)):
        return x
    return make("permute", [x], axes=tuple(axes))


def move_axis(x: Node, source: int, destination: int) -> Node:
    axes = list(range(x.rank))
    axes.insert(destination % x.rank, axes.pop(source))
    return permute(x, axes)


def transposed(x: Node) -> Node:
    """`x` with its last two axes swapped."""
    return move_axis(x, -1, -2)


def inverse(axes: Sequence[int]) -> list[int]:
    """The permutation that undoes `axes`."""
    return sorted(range(len(axes)), key=axes.__getitem__)


def broadcast(x: Node, shape: Sequence[Size]) -> Node:
    x = with_rank(x, len(shape))
    return x if x.shape == tuple(shape) else make("broadcast", [x], shape)


def replaced(values: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    """`values` with the entry at `axis` replaced by any number of others."""
    axis %= len(values)
    return (*values[:axis], *new, *values[axis + 1 :])


def narrow(x: Node, axis: int, start: Size, length: Size, step: int = 1) -> Node:
    """`length` entries of `axis`, from `start`, every `step`. A negative step runs backwards."""
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    shape = replaced(x.shape, axis, length)
    return make("slice", [x], shape, axis=axis % x.rank, start=start, step=step)


def flip(x: Node, axis: int) -> Node:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def window(x: Node, axis: int, count: Size, size: Size, stride: Size, dilation: Size = 1) -> Node:
    """`axis` as two: `count` windows, and the `size` entries of each."""
    shape = replaced(x.shape, axis, count, size)
    return make("window", [x], shape, axis=axis, stride=stride, dilation=dilation)


def reach(windows: Sequence[tuple[Size, Size, Size, Size]]) -> list[Size]:
    """The extent that each (count, size, stride, dilation) covers."""
    return [(count - 1) * step + (size - 1) * gap + 1 for count, size, step, gap in windows]


def pad(x: Node, before: Sequence[Size], shape: Sequence[Size], value: Scalar = 0) -> Node:
    """A tensor of `shape` that has `x` at the offsets `before`, and `value` around it."""
    if x.shape == tuple(shape) and all(offset == 0 for offset in before):
        return x
    if 0 in x.shape:
        return full(shape, value, x.dtype)
    return make("pad", [x], shape, before=tuple(before), value=value)


def pad_axis(x: Node, axis: int, before: Size, extent: Size, value: Scalar = 0) -> Node:
    return pad(x, replaced([0] * x.rank, axis, before), replaced(x.shape, axis, extent), value)


def concat(parts: Sequence[Node], axis: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return make("concat", parts, shape, axis=axis % len(shape))


def _coordinates(index: Sequence[Node | int]) -> tuple[list[Node], tuple[int, ...]]:
    tensors = [entry for entry in index if isinstance(entry, Node)]
    return tensors, tuple(-1 if isinstance(entry, Node) else entry for entry in index)


def gather(x: Node, index: Sequence[Node | int], shape: Sequence[Size]) -> Node:
    """Reads `x` at computed positions, which must be in range.

    `index` has an entry for each axis of `x`: an int64 tensor that broadcasts to `shape`, or the
    axis of the result whose coordinate is used as it is.
    """
    tensors, axes = _coordinates(index)
    return make("gather", [x, *tensors], shape, axes=axes)


def take(x: Node, axis: int, positions: Node) -> Node:
    """`x` with `axis` replaced by the axes of `positions`."""
    shape = replaced(x.shape, axis, *positions.shape)
    spread = reshape(positions, replaced([1] * x.rank, axis, *positions.shape))
    after = range(axis + positions.rank, len(shape))
    return gather(x, [*range(axis), spread, *after], shape)


def take_along(x: Node, axis: int, positions: Node) -> Node:
    return gather(x, replaced(range(x.rank), axis, positions), positions.shape)


def scatter(x: Node, index: Sequence[Node | int], values: Node, combine: str) -> Node:
    """`x` with `values` written, in order, where `gather` would read them.

    `combine` is "set" or the elementwise op that merges a value with what is there.
    """
    if 0 in values.shape:
        return x
    tensors, axes = _coordinates(index)
    return make("scatter", [x, values, *tensors], axes=axes, combine=combine)


def check(x: Node, valid: Node, error: str, message: str) -> Node:
    """`x`, once all of `valid` holds. Otherwise the call raises the built-in `error`."""
    return make("check", [x, broadcast(valid, x.shape)], error=error, message=message)


def identity(combine: str, dtype: str) -> float:
    """The value that folding with `combine` starts from."""
    low, high = (-math.inf, math.inf) if dtype in FLOATS else integer_range(dtype)
    return {"add": 0, "mul": 1, "maximum": low, "minimum": high}[combine]


def reduce(combine: str, x: Node, axes: Sequence[int]) -> Node:
    """Folds `axes` to an extent of 1 with "add", "mul", "maximum" or "minimum"."""
    folded = tuple(sorted(axis % x.rank for axis in axes if x.shape[axis] != 1))
    if not folded:
        return x
    node = make("reduce", [x], combine=combine, axes=folded)
    return full(node.shape, identity(combine, x.dtype), node.dtype) if 0 in x.shape else node


def scan(combine: str, x: Node, axis: int) -> Node:
    """The running fold along `axis`."""
    return make("scan", [x], combine=combine, axis=axis)


def sort(x: Node, descending: bool, count: Size, first: Size = 0) -> tuple[Node, Node]:
    """The values and positions of ranks `first` to `count`, stably along the last axis.

    NaN is greatest."""
    node = make("sort", [x], descending=descending, count=count, first=first)
    node = replace(node, further=(TensorType(x.shape, "int64"),))
    values, positions = (narrow(item(node, at), -1, first, count - first) for at in (0, 1))
    return values, positions


def together(values: Sequence[Node], op: str = "together") -> list[Node]:
    """Values that one kernel computes: elementwise ones of one shape, or any "side_by_side"."""
    further = tuple(TensorType(x.shape, x.dtype) for x in values[1:])
    node = replace(make(op, values), further=further)
    return [item(node, at) for at in range(len(values))]


def quantize_rows(x: Node, block: int, levels: int, offset: int) -> tuple[Node, Node]:
    """Rotates each row by blocks, and gives bytes and a scale: a value is (byte - offset) * scale.

    The row's greatest magnitude becomes `levels`. In a row with infinities only they count, and
    the scale is infinite. With NaN it is NaN.
    """
    node = make("quantize_rows", [x], block=block, levels=levels, offset=offset)
    node = replace(node, further=(TensorType((x.shape[0], 1), "float32"),))
    return item(node, 0), item(node, 1)


def round_rows(x: Node, block: int, levels: int) -> list[Node]:
    """As `quantize_rows` with no offset: the codes as bfloat16, as words of four, and the scale.

    The scale is over the GPU's `HEADROOM`, so that its product with a sum of codes is finite.
    """
    (rows, depth), node = x.shape, make("round_rows", [x], block=block, levels=levels)
    further = TensorType((rows, depth // 4), "int32"), TensorType((rows, 1), "float32")
    node = replace(node, further=further)
    return [item(node, at) for at in range(3)]


def round_group(values: Node, feedback: Node, bits: int) -> tuple[Node, Node]:
    """Rounds [group, outputs] to codes, and in 4 bits also gives [2, outputs] steps and offsets.

    From the last row up, row j first takes `feedback[j, i]` of the error of each row i below it.
    The grid is the one with the least sum of `feedback[j, j]` times each error's square.
    """
    node = make("round_group", [values, feedback], bits=bits)
    node = replace(node, further=(TensorType((2, values.shape[1]), "float32"),))
    return item(node, 0), item(node, 1)


def softmax(x: Node, axis: int) -> Node:
    """Stays one op until attention has been recognised."""
    return make("softmax", [x], axis=axis % x.rank)


def matmul(left: Node, right: Node) -> Node:
    """[..., M, K] by [..., K, N] of the same rank, or [..., K] by one [K, N] matrix."""
    node = make("matmul", [left, right])
    return full(node.shape, 0, node.dtype) if 0 in left.shape or 0 in right.shape else node


def expert_matmul(x: Node, weights: Node, ids: Node) -> Node:
    """[rows, K] by the [K, N] `weights` that `ids` [rows, choices] name, to [rows, choices, N].

    The ids must be in range.
    """
    node = make("expert_matmul", [x, weights, ids])
    return full(node.shape, 0, node.dtype) if 0 in (*weights.shape, *ids.shape) else node


def conv(x: Node, weight: Node, sizes: Sequence[Size], groups: int, **window: Shape) -> Node:
    """[N, *spatial, C] by [*kernel, C / groups, O], to the spatial `sizes`.

    `window` has `stride`, `dilation`, and `padding` before each spatial axis.
    """
    shape = (x.shape[0], *sizes, weight.shape[-1])
    return make("conv", [x, weight], shape, groups=groups, **window)


def pool(combine: str, x: Node, sizes: Sequence[Size], **window: Shape) -> Node:
    """Folds the part of each window that lies inside `x`. As `conv`, with a `kernel` size."""
    return make("pool", [x], (x.shape[0], *sizes, x.shape[-1]), combine=combine, **window)


class Mask(NamedTuple):
    """Added to the scores. Or, if it `replaces`, put in their place wherever it is not zero.

    After a target's packing it may be of bools, which stand for 0 and minus infinity.
    """

    values: Node
    replaces: bool = False


def attention(
    query: Node,
    key: Node,
    value: Node,
    masks: Sequence[Mask],
    *,
    scale: float,
    causal: bool,
    masked_rows_are_zero: bool,
) -> Node:
    """Softmax attention on [batch, length, heads, features] tensors.

    Keys and values may have fewer heads. The `masks` apply to the scaled scores in order, and
    broadcast to [batch, heads, keys, queries]. A row of only minus infinity gives zeros or NaN.
    """
    return make(
        "attention",
        [query, key, value, *(mask.values for mask in masks)],
        scale=scale,
        causal=causal,
        zero_rows=masked_rows_are_zero,
        replaces=tuple(mask.replaces for mask in masks),
    )


def attention_with_totals(attention: Node) -> tuple[Node, Node]:
    """Its result, and the logarithm of each softmax's divisor as [batch, heads, queries].

    A row of only minus infinity has 0 for that."""
    batch, queries, heads, _ = attention.shape
    totals = TensorType((batch, heads, queries), attention.dtype)
    node = replace(attention, op="attention_with_totals", further=(totals,))
    return item(node, 0), item(node, 1)


def attention_gradients(attention: Node, gradient: Node, totals: Node, dots: Node) -> list[Node]:
    """Those of its query, key and value. `dots`, shaped as `totals`, is gradient times result."""
    node = make("attention_gradients", [*attention.args, gradient, totals, dots], **attention.attrs)
    further = tuple(TensorType(x.shape, node.dtype) for x in attention.args[1:3])
    node = replace(node, further=further)
    return [item(node, at) for at in range(3)]


def masks_of(attention: Node) -> list[Mask]:
    return list(map(Mask, attention.args[3:], attention.attrs["replaces"]))


GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def recurrent(
    cell: str, inputs: Node, weight: Node, bias: Node, state: Node, reverse: bool
) -> Node:
    """Runs a cell over projected `inputs` [steps, batch, gates * hidden].

    `weight` [hidden, gates * hidden] and `bias` project the hidden state. `state` is
    [states, batch, hidden]: h, and then c for an LSTM. The result is [states, steps + 1, batch,
    hidden], which starts with the initial state, or ends with it when `reverse` is set.
    """
    shape = (state.shape[0], inputs.shape[0] + 1, *state.shape[1:])
    return make("recurrent", [inputs, weight, bias, state], shape, cell=cell, reverse=reverse)


def result(value: Node, dtype: str, operands: Sequence[Node], typing: str) -> Node:
    """Marks `value` as a float result of an ATen op, for the autocast pass to settle.

    `typing` says how PyTorch finds its dtype from `operands`: it is "fixed", that of the "first"
    one, or what they "promote" to.
    """
    return Node("result", (value, *operands), value.shape, dtype, {"typing": typing})
