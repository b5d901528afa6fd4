"""Rewrites the heavy ops into the forms that the CPU kernels take.

Matmul and convolution both become `gemm(a, panels)`. `a` is a view [batch, rows, outer, inner]
whose last two axes are summed over, which for a convolution is its windows, never copied.
`panels` is [batch, panel, outer * inner, width], so that a register tile reads it in one stream.
Packing is ordinary ops on the right operand: when that is a weight, they end up in `prepare`.
"""

from collections.abc import Callable
from dataclasses import replace

from tvmcast.passes import ops
from tvmcast.passes.attention import expand_attention
from tvmcast.passes.cpu import winograd
from tvmcast.passes.cpu.machine import Machine
from tvmcast.passes.graph import Graph, Node
from tvmcast.passes.indexing import stride
from tvmcast.runtime.dtypes import widened
from tvmcast.runtime.symbolic import Size, at_least, ceildiv, estimate, product

_LARGEST_FUSED_HEAD = 512
# Each panel passes over the left operand. If every step there is a cache miss, a copy is quicker.
_MOST_STRIDED_PASSES = 2
# From this length on, a head's keys and values are streamed, so they should be contiguous.
_LONG = 384


def _at_most(size: Size, limit: int) -> bool:
    return isinstance(size, int) and size <= limit


def _widen(x: Node) -> Node:
    """Kernels broadcast these operands element by element, where converting would be slow."""
    if x.op in ops.VIEWS:
        return ops.retyped(x, (_widen(x.args[0]),))
    return ops.cast(x, widened(x.dtype))


def _regular(x: Node, *axes: int) -> Node:
    x = _widen(x)
    return x if all(stride(x, axis) is not None for axis in axes) else ops.copy(x)


def _gemm(a: Node, b: Node, machine: Machine, interleaved: bool = False) -> Node:
    """[batch, rows, outer, inner] by [batch, depth, columns].

    The result is [batch, rows, columns], or [rows, batch, columns] if it is `interleaved`.
    """
    batch, depth, columns = b.shape
    lanes = machine.lanes(b.dtype)
    width = machine.tile_vectors(columns, lanes) * lanes
    count = ceildiv(columns, width)
    split = ops.reshape(ops.pad_axis(b, 2, 0, count * width), [batch, depth, count, width])
    panels = ops.copy(ops.permute(split, [0, 2, 1, 3]))
    leading = (a.shape[1], batch) if interleaved else (batch, a.shape[1])
    a = _regular(a, 3)
    if not _at_most(count, _MOST_STRIDED_PASSES) and not _at_most(stride(a, 3) or 0, lanes * 8):
        a = ops.copy(a)
    return ops.make("gemm", [a, panels], (*leading, columns), interleaved=interleaved)


def _as_reduction(left: Node, right: Node) -> Node:
    """Matmul as a sum of products, in the orientation in which `right` is contiguous."""
    left = ops.reshape(left, (*left.shape[:-1], 1, left.shape[-1]))
    right = ops.reshape(right, (*right.shape[:-2], 1, *right.shape[-2:]))
    if stride(right, right.rank - 1) == 1:
        return ops.reduce("add", ops.mul(ops.transposed(left), right), [-2])
    return ops.reduce("add", ops.mul(left, ops.transposed(right)), [-1])


def _pack_matmul(node: Node, is_weight: bool, machine: Machine) -> Node:
    left, right = node.args
    depth, columns = right.shape[-2:]
    if product(right.shape[:-2]) == 1:
        batch: Size = 1
        rows = product(left.shape[:-1])
    else:
        left = ops.broadcast(left, (*node.shape[:-1], depth))
        right = ops.broadcast(right, (*node.shape[:-2], depth, columns))
        batch, rows = product(node.shape[:-2]), node.shape[-2]
    lanes = machine.lanes(node.dtype)
    if _at_most(columns, lanes // 8 or 1) and not _at_most(depth, lanes - 1):
        right = ops.transposed(ops.copy(ops.transposed(right))) if columns != 1 else right
        return ops.reshape(_as_reduction(left, right), node.shape)
    if not is_weight and _at_most(rows, 2):
        # Packing would take longer than the product.
        return ops.reshape(_as_reduction(left, right), node.shape)
    a = ops.reshape(left, [batch, rows, 1, depth])
    return ops.reshape(_gemm(a, ops.reshape(right, [batch, depth, columns]), machine), node.shape)


def _with_padding_absorbed(conv: Node) -> Node:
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


def _pack_conv(node: Node, is_weight: bool, machine: Machine) -> Node:
    node = _with_padding_absorbed(node)
    if winograd.applies(node, is_weight):
        return winograd.convolve(node, lambda a, b: _gemm(a, b, machine))
    x, weight = node.args
    *kernel, channels, outputs = weight.shape
    groups, sizes, spatial = node.attrs["groups"], node.shape[1:-1], node.rank - 2
    if channels == 1 and groups == outputs and groups > 1:
        return node.with_args(_dense_channels(x), ops.copy(weight))
    steps = list(zip(sizes, kernel, node.attrs["stride"], node.attrs["dilation"]))
    x = _widen(x)
    reach = ops.reach(steps)
    if any(node.attrs["padding"]) or not all(map(at_least, x.shape[1:], reach)):
        x = ops.pad(x, (0, *node.attrs["padding"], 0), (x.shape[0], *reach, x.shape[-1]))
    else:
        x = _dense_channels(x)
    x = ops.reshape(x, (*x.shape[:-1], groups, channels))
    for axis, step in enumerate(steps):
        x = ops.window(x, 1 + 2 * axis, *step)
    places, taps = range(1, 2 * spatial, 2), range(2, 2 * spatial + 1, 2)
    windows = ops.permute(x, [x.rank - 2, 0, *places, *taps, x.rank - 1])
    rows, depths = product(node.shape[:-1]), (*kernel, channels)
    # The innermost loop takes as many of the summed axes as are evenly spaced in memory.
    for outer in range(len(depths)):
        a = ops.reshape(windows, [groups, rows, product(depths[:outer]), product(depths[outer:])])
        if stride(a, 3) is not None:
            break
    b = ops.permute(ops.reshape(weight, [product(depths), groups, outputs // groups]), [1, 0, 2])
    return ops.reshape(_gemm(a, b, machine, interleaved=True), node.shape)


def _dense_channels(x: Node) -> Node:
    return x if stride(x, x.rank - 1) in (0, 1) else ops.copy(x)


def _pack_pool(node: Node, _: bool, machine: Machine) -> Node:
    return node.with_args(_dense_channels(node.args[0]))


def _pack_attention(node: Node, _: bool, machine: Machine) -> Node:
    query, key, value, *masks = node.args
    if (
        isinstance(key.shape[1], int)
        and min(map(estimate, (key.shape[1], query.shape[1]))) >= _LONG
    ):
        by_head = [0, 2, 1, 3]
        key, value = (ops.permute(ops.copy(ops.permute(x, by_head)), by_head) for x in (key, value))
    operands = [_dense_channels(query), _regular(key, 1, 3), _regular(value, 1, 3)]
    return node.with_args(*operands, *map(_dense_channels, masks))


def _pack_recurrent(node: Node, _: bool, machine: Machine) -> Node:
    """Each panel holds every gate of one vector of hidden units."""
    inputs, weight, bias, state = node.args
    hidden, gates, lanes = state.shape[2], ops.GATES[node.attrs["cell"]], machine.lanes(node.dtype)
    count = ceildiv(hidden, lanes)
    padded = ops.pad_axis(ops.reshape(weight, [hidden, gates, hidden]), 2, 0, count * lanes)
    panels = ops.permute(ops.reshape(padded, [hidden, gates, count, lanes]), [2, 0, 1, 3])
    return node.with_args(inputs, ops.copy(panels), bias, state)


_PACKERS: dict[str, Callable[[Node, bool, Machine], Node]] = {
    "matmul": _pack_matmul,
    "conv": _pack_conv,
    "pool": _pack_pool,
    "attention": _pack_attention,
    "recurrent": _pack_recurrent,
}


def expand_unfusable_attention(graph: Graph) -> Graph:
    """The fused kernel gives each query a vector lane, and keeps a head's features on the stack."""

    def expand(node: Node, args: tuple[Node, ...]) -> Node:
        node = node.with_args(*args)
        if node.op != "attention":
            return node
        fits = all(_at_most(x.shape[3], _LARGEST_FUSED_HEAD) for x in args[:3])
        return node if fits and not _at_most(node.shape[1], 2) else expand_attention(node)

    return graph.map(expand)


def pack(graph: Graph, machine: Machine) -> Graph:
    static = graph.static_nodes()

    def rewrite(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op not in _PACKERS:
            return node.with_args(*args)
        return _PACKERS[node.op](node.with_args(*args), node.args[-1] in static, machine)

    return graph.map(rewrite)
