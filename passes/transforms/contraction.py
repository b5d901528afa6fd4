"""Matmul and convolution as one kind of product, for any target to pack."""

from collections.abc import Callable
from dataclasses import replace

from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.indexing import stride
from tvmcast.runtime.core.dtypes import HALVES
from tvmcast.runtime.core.symbolic import Shape, Size, at_least, product


def at_most(size: Size, limit: int) -> bool:
    return isinstance(size, int) and size <= limit


def as_stored(x: Node) -> Node:
    """An operand from before any cast that only widened it."""
    if x.op in ops.VIEWS:
        return ops.retyped(x, (as_stored(x.args[0]),))
    is_widened = x.op == "cast" and x.args[0].dtype in HALVES and x.dtype == "float32"
    return x.args[0] if is_widened else x


def batched(matmul: Node) -> tuple[Node, Node]:
    """The operands as [batch, rows, depth] and [batch, depth, columns]."""
    left, right = matmul.args
    depth, columns = right.shape[-2:]
    batch: Size = 1
    rows = product(left.shape[:-1])
    if product(right.shape[:-2]) != 1:
        left = ops.broadcast(left, (*matmul.shape[:-1], depth))
        right = ops.broadcast(right, (*matmul.shape[:-2], depth, columns))
        batch, rows = product(matmul.shape[:-2]), matmul.shape[-2]
    return ops.reshape(left, [batch, rows, depth]), ops.reshape(right, [batch, depth, columns])


def as_reduction(left: Node, right: Node) -> Node:
    """Matmul as a sum of products, in the orientation in which `right` is contiguous."""
    left = ops.reshape(left, (*left.shape[:-1], 1, left.shape[-1]))
    right = ops.reshape(right, (*right.shape[:-2], 1, *right.shape[-2:]))
    if stride(right, right.rank - 1) == 1:
        return ops.reduce("add", ops.mul(ops.transposed(left), right), [-2])
    return ops.reduce("add", ops.mul(left, ops.transposed(right)), [-1])


def is_depthwise(conv: Node) -> bool:
    channels, outputs = conv.args[1].shape[-2:]
    return channels == 1 and conv.attrs["groups"] == outputs != 1


def with_padding_absorbed(conv: Node) -> Node:
    """A model may pad with zeros itself, which the convolution does for less."""
    padded, weight = conv.args
    if padded.op != "pad" or padded.attrs["value"] != 0:
        return conv
    x, before = padded.args[0], padded.attrs["before"]
    after = [new - old - lead for new, old, lead in zip(padded.shape, x.shape, before)]
    is_spatial = not any((before[0], before[-1], after[0], after[-1]))
    if not is_spatial or not all(at_least(amount, 0) for amount in (*before, *after)):
        return conv
    padding = tuple(own + lead for own, lead in zip(conv.attrs["padding"], before[1:]))
    return replace(conv, args=(x, weight), attrs={**conv.attrs, "padding": padding})


def windows(conv: Node, if_unpadded: Callable[[Node], Node], zero: int = 0) -> tuple[Node, Node]:
    """A view [groups, N, *places, *taps, C] of the input, and weights [groups, depth, outputs]."""
    x, weight = conv.args
    *kernel, channels, outputs = weight.shape
    groups, sizes, spatial = conv.attrs["groups"], conv.shape[1:-1], conv.rank - 2
    steps = list(zip(sizes, kernel, conv.attrs["stride"], conv.attrs["dilation"]))
    reach = ops.reach(steps)
    if any(conv.attrs["padding"]) or not all(map(at_least, x.shape[1:], reach)):
        x = ops.pad(x, (0, *conv.attrs["padding"], 0), (x.shape[0], *reach, x.shape[-1]), zero)
    else:
        x = if_unpadded(x)
    x = ops.reshape(x, (*x.shape[:-1], groups, channels))
    for axis, step in enumerate(steps):
        x = ops.window(x, 1 + 2 * axis, *step)
    places, taps = range(1, 2 * spatial, 2), range(2, 2 * spatial + 1, 2)
    matrix = ops.reshape(weight, [product(weight.shape[:-1]), groups, outputs // groups])
    return ops.permute(x, [x.rank - 2, 0, *places, *taps, x.rank - 1]), ops.move_axis(matrix, 1, 0)


def as_runs(windows: Node, leading: Shape, depths: Shape) -> Node:
    """[*leading, outer, inner], whose inner axis takes as many of `depths` as are evenly spaced."""
    for outer in range(len(depths)):
        a = ops.reshape(windows, [*leading, product(depths[:outer]), product(depths[outer:])])
        if stride(a, 3) is not None:
            break
    return a
