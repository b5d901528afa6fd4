"""Rewrites the heavy ops into the forms that the CPU kernels take.

Matmul and convolution both become `gemm(a, panels)`. `a` is a view [batch, rows, outer, inner]
whose last two axes are summed over, which for a convolution is its windows, never copied.
`panels` is [batch, panel, outer * inner, width], so that a register tile reads it in one stream.
For a CPU's bfloat16 dot products, `a` has a last axis of 2 and the panels hold such pairs as int32.
Packing is ordinary ops on the right operand: when that is a weight, they end up in `prepare`.
"""

import math
from collections.abc import Callable

from tvmcast.passes.codegen.builder.loops import divides
from tvmcast.passes.codegen.cpu import attention_codes, winograd
from tvmcast.passes.codegen.cpu.machine import EXPERT_BLOCK, Machine
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Graph, Node
from tvmcast.passes.ir.indexing import stride
from tvmcast.passes.transforms import contraction, experts, prequantised
from tvmcast.passes.transforms.attention import FOR_TRAINING, has_few_queries
from tvmcast.passes.transforms.codes import rows_at
from tvmcast.passes.transforms.contraction import at_most
from tvmcast.runtime.core.dtypes import ITEMSIZE, widened
from tvmcast.runtime.core.symbolic import Size, ceildiv, estimate, product

# Each panel passes over the left operand. If every step there is a cache miss, a copy is quicker.
_MOST_STRIDED_PASSES = 2
# From this length on, a head's keys and values are streamed, so they should be contiguous.
_LONG = 384
_SHARED_TOTAL, _LONG_ROW = 1 << 16, 128
_BAND = 8


def _widen(x: Node) -> Node:
    """Casts a 16-bit operand to float32 ahead of its kernel.

    Kernels broadcast these operands element by element, where converting would be slow.
    """
    if x.op in ops.VIEWS:
        return ops.retyped(x, (_widen(x.args[0]),))
    return ops.cast(x, widened(x.dtype))


def _regular(x: Node, *axes: int) -> Node:
    x = _widen(x)
    return x if all(stride(x, axis) is not None for axis in axes) else ops.copy(x)


def _goes_in_pairs(a: Node, b: Node, machine: Machine) -> bool:
    is_narrow = a.dtype == b.dtype == "bfloat16"
    return is_narrow and machine.bfloat16_dot is not None and divides(2, a.shape[-1])


def _as_pairs(b: Node) -> Node:
    """Each two rows of bfloat16 as one row of int32."""
    rows = (ops.narrow(b, 1, half, b.shape[1] // 2, 2) for half in (0, 1))
    low, high = (ops.bitcast(ops.cast(x, "float32"), "int32") for x in rows)
    return ops.apply("or", ops.apply("and", ops.apply("shr", low, 16), 0xFFFF), high)


def _panels(b: Node, machine: Machine, lanes: int, taps: Size = 1) -> Node:
    batch, depth, columns = b.shape
    width = machine.tile_vectors(columns, lanes) * lanes
    count = ceildiv(columns, width)
    # PyTorch stores the taps innermost. As an axis of their own, they can be read in that order.
    runs = (taps, depth // taps) if isinstance(depth, int) and depth else (1, depth)
    split = [batch, *runs, count, width]
    ordered = ops.permute(ops.reshape(ops.pad_axis(b, 2, 0, count * width), split), [0, 3, 1, 2, 4])
    return ops.copy(ops.reshape(ordered, [batch, count, depth, width]))


def _gemm_on_codes(a: Node, weight: prequantised.Prequantised, machine: Machine) -> Node:
    """Multiplies by a weight that the model stores as integer codes.

    The kernel widens the codes as it reads them, to the very values that the model computes.
    """
    outputs, lanes = weight.codes.shape[0], machine.lanes(a.dtype)
    matrices = (
        ops.reshape(x, [1, outputs, x.numel // outputs]) for x in (weight.codes, *weight.grid)
    )
    panels = [_panels(ops.transposed(x), machine, lanes) for x in matrices]
    return ops.make("gemm", [_regular(a, 3), *panels], (*a.shape[:2], outputs), interleaved=False)


def _gemm(a: Node, b: Node, machine: Machine, interleaved: bool = False, taps: Size = 1) -> Node:
    """[batch, rows, outer, inner] by [batch, depth, columns], whose depth is `taps` equal runs.

    The result is [batch, rows, columns], or [rows, batch, columns] if it is `interleaved`.
    """
    lanes, is_paired = machine.lanes(b.dtype), _goes_in_pairs(a, b, machine)
    b = _as_pairs(b) if is_paired else b
    panels = _panels(b, machine, lanes, taps)
    (batch, _, columns), count = b.shape, panels.shape[1]
    leading = (a.shape[1], batch) if interleaved else (batch, a.shape[1])
    if is_paired:
        a = ops.reshape(_dense_channels(a), (*a.shape[:3], a.shape[3] // 2, 2))
    else:
        a = _regular(a, 3)
        if not at_most(count, _MOST_STRIDED_PASSES) and not at_most(stride(a, 3) or 0, lanes * 8):
            a = ops.copy(a)
    return ops.make("gemm", [a, panels], (*leading, columns), interleaved=interleaved)


def _pack_matmul(node: Node, is_weight: bool, machine: Machine) -> Node:
    left, right = contraction.batched(node)
    (batch, rows, depth), columns = left.shape, right.shape[2]
    lanes = machine.lanes(node.dtype)
    if is_weight and (weight := prequantised.find(node.args[1])):
        a = ops.reshape(left, [1, rows, 1, depth])
        return ops.reshape(_gemm_on_codes(a, weight, machine), node.shape)
    if at_most(columns, lanes // 8 or 1) and not at_most(depth, lanes - 1):
        right = ops.transposed(ops.copy(ops.transposed(right))) if columns != 1 else right
        return ops.reshape(contraction.as_reduction(left, right), node.shape)
    if not is_weight and at_most(rows, 2):
        # Packing would take longer than the product.
        return ops.reshape(contraction.as_reduction(left, right), node.shape)
    return ops.reshape(
        _gemm(ops.reshape(left, [batch, rows, 1, depth]), right, machine), node.shape
    )


def _pack_expert_matmul(node: Node, is_weight: bool, machine: Machine) -> Node:
    x, weights, ids = node.args
    if not is_weight and experts.are_few(ids, weights.shape[0]):
        return experts.as_reduction(node)
    gemm = _gemm(ops.reshape(x, [1, x.shape[0], 1, x.shape[1]]), weights, machine)
    return experts.routed(gemm, ids, EXPERT_BLOCK, may_stream=True)


def _source(x: Node) -> tuple[Node, str]:
    """A matrix before any cast or transposition, and the dtype that it ends in."""
    dtype = x.dtype
    while x.op in ("cast", "permute"):
        x = x.args[0]
    return x, dtype


def _pack_tied_lookup(node: Node, weight: Node, machine: Machine) -> Node:
    """Reads an embedding's rows from the panels of the layer that shares its weight."""
    table, ids, *others = node.args
    by_rows = not others and node.attrs["axes"] == (-1, node.rank - 1) and ids.shape[-1] == 1
    is_transposed = weight.shape == table.shape[::-1] != table.shape
    if not (by_rows and is_transposed) or (table.dtype == "bfloat16" and machine.bfloat16_dot):
        return node
    panels = _panels(ops.with_rank(weight, 3), machine, machine.lanes(table.dtype))
    return ops.reshape(rows_at(panels, ids), node.shape)


def _pack_conv(node: Node, is_weight: bool, machine: Machine) -> Node:
    node = contraction.with_padding_absorbed(node)
    x, weight = node.args
    if side := winograd.tile_side(node, is_weight):
        node = node.with_args(_dense_channels(x), weight)
        return winograd.convolve(node, side, lambda a, b: _gemm(a, b, machine))
    if contraction.is_depthwise(node):
        return node.with_args(_dense_channels(x), ops.copy(weight))
    in_pairs = _goes_in_pairs(x, weight, machine) and divides(2, weight.shape[-2])
    x = x if in_pairs else _widen(x)
    windows, b = contraction.windows(node.with_args(x, weight), _dense_channels)
    leading, depths = (b.shape[0], product(node.shape[:-1])), weight.shape[:-1]
    a = contraction.as_runs(windows, leading, depths)
    taps = 1 if _goes_in_pairs(a, b, machine) else product(depths[:-1])
    return ops.reshape(_gemm(a, b, machine, interleaved=True, taps=taps), node.shape)


def _dense_channels(x: Node) -> Node:
    return x if stride(x, x.rank - 1) in (0, 1) else ops.copy(x)


def _pack_pool(node: Node, _: bool, machine: Machine) -> Node:
    return node.with_args(_dense_channels(node.args[0]))


def _as_bools(mask: Node) -> Node | None:
    """The bools that an additive mask was made from, if any: they take a quarter of the cache."""
    if mask.op in ops.VIEWS:
        source = _as_bools(mask.args[0])
        return source and ops.retyped(mask, (source,))
    fills = [x.attrs["value"] for x in mask.args[1:] if x.op == "full"]
    is_choice = mask.op == "where" and fills == [0, -math.inf]
    return mask.args[0] if is_choice and mask.args[0].shape == mask.shape else None


def _pack_attention(node: Node, _: bool, machine: Machine) -> Node:
    query, key, value, *rest = node.args
    if node.op == "attention" and has_few_queries(node):
        operands = [query, contraction.as_stored(key), contraction.as_stored(value)]
        return node.with_args(*map(_dense_channels, operands), *rest)
    codes = attention_codes.operands(node, machine)
    if (
        not codes
        and isinstance(key.shape[1], int)
        and min(map(estimate, (key.shape[1], query.shape[1]))) >= _LONG
    ):
        by_head = [0, 2, 1, 3]
        key, value = (ops.permute(ops.copy(ops.permute(x, by_head)), by_head) for x in (key, value))
    operands = [_dense_channels(query), _regular(key, 1, 3), _regular(value, 1, 3)]
    if node.attrs["replaces"] == (False,):
        rest[0] = _as_bools(rest[0]) or rest[0]
    return node.with_args(*operands, *map(_dense_channels, rest), *codes)


def _pack_recurrent(node: Node, _: bool, machine: Machine) -> Node:
    """Packs a recurrent weight in panels that each hold every gate of one vector of units."""
    inputs, weight, bias, state = node.args
    hidden, gates, lanes = state.shape[2], ops.GATES[node.attrs["cell"]], machine.lanes(node.dtype)
    count = ceildiv(hidden, lanes)
    padded = ops.pad_axis(ops.reshape(weight, [hidden, gates, hidden]), 2, 0, count * lanes)
    panels = ops.permute(ops.reshape(padded, [hidden, gates, count, lanes]), [2, 0, 1, 3])
    return node.with_args(inputs, ops.copy(panels), bias, state)


def _pack_reduce(node: Node, _: bool, machine: Machine) -> Node:
    """Folds the columns of a large tensor in bands of rows first, which are read in order.

    A total takes each row first, so that the threads share it."""
    (x,), combine, axes = node.args, node.attrs["combine"], node.attrs["axes"]
    rows, columns = product(x.shape[: axes[-1] + 1]), product(x.shape[axes[-1] + 1 :])
    is_total = node.numel == 1 and len(axes) > 1 and isinstance(x.numel, int)
    if is_total and estimate(x.numel) >= _SHARED_TOTAL and estimate(x.shape[axes[-1]]) >= _LONG_ROW:
        return ops.reduce(combine, ops.reduce(combine, x, axes[-1:]), axes)
    if node.numel != columns or not isinstance(x.numel, int):
        return node
    is_large = x.numel * ITEMSIZE[x.dtype] > machine.level2_bytes and estimate(rows) > 4 * _BAND
    if not is_large or estimate(rows) % _BAND or at_most(columns, machine.lanes(x.dtype)):
        return node
    bands = ops.reduce(combine, ops.reshape(x, [rows // _BAND, _BAND, columns]), [1])
    return ops.reshape(ops.reduce(combine, bands, [0]), node.shape)


_PACKERS: dict[str, Callable[[Node, bool, Machine], Node]] = {
    "matmul": _pack_matmul,
    "expert_matmul": _pack_expert_matmul,
    "conv": _pack_conv,
    "pool": _pack_pool,
    **dict.fromkeys(["attention", *FOR_TRAINING], _pack_attention),
    "recurrent": _pack_recurrent,
    "reduce": _pack_reduce,
}


def pack(graph: Graph, machine: Machine, only_static: bool = False) -> Graph:
    static = graph.static_nodes()

    weights = (x.args[1] for x in graph.nodes() if x.op == "matmul" and x.args[1] in static)
    multiplied = {
        _source(x): x for x in weights if _source(x)[0].op == "weight" and not only_static
    }

    def rewrite(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "gather" and node not in static and _source(args[0]) in multiplied:
            return _pack_tied_lookup(node.with_args(*args), multiplied[_source(args[0])], machine)
        if node.op not in _PACKERS or (only_static and node not in static):
            return node.with_args(*args)
        return _PACKERS[node.op](node.with_args(*args), node.args[:2][-1] in static, machine)

    return graph.map(rewrite)
