"""Rewrites matmul and convolution for a GPU's two kinds of product.

`tiled_product(a, b)` takes views, which its kernel stages. `streamed_product` takes a few dense
rows and a dense matrix, and gives [rows, choices, columns]. Its attribute `operands` names them.
"""

from collections.abc import Container
from dataclasses import replace

from tvmcast.passes.codegen.builder.loops import divides
from tvmcast.passes.codegen.gpu import spreading, tiling
from tvmcast.passes.codegen.gpu.rows import HEADROOM, NUDGE
from tvmcast.passes.codegen.gpu.staging import VECTOR
from tvmcast.passes.codegen.gpu.subwarp_attention import splits_keys
from tvmcast.passes.ir import ops, prim_funcs
from tvmcast.passes.ir.graph import Graph, Node
from tvmcast.passes.transforms import contraction, experts, prequantised
from tvmcast.passes.transforms.codes import Codes
from tvmcast.passes.transforms.launches import STREAMED
from tvmcast.runtime.core.dtypes import HALVES, ITEMSIZE, widened
from tvmcast.runtime.core.symbolic import Size, estimate, product
from tvmcast.runtime.policy import KV_CACHE

# A tile of 64 would be nearly all padding.
_THINNEST = 4
# Even one row then gives enough tiles to fill a GPU, and a matrix unit hides their padding.
_WIDE = 8192
_MOST_HALF_ROWS = 4
"""Beyond this many, a matrix unit multiplies 16-bit rows faster than a stream does."""
_IMAGE_HEADROOM, _IMAGE_INFINITY = 2.0**32, 2.0**112
"""As in `rows`, for a sum of floats times codes. The stand-in overflows again at the end."""
_SPREAD = {
    "reduce": spreading.in_two_levels,
    "scatter": spreading.with_targets_sorted,
}


def _tiled(operands: list[Node], columns: Size, interleaved: bool = False, **attrs: str) -> Node:
    """[batch, rows, columns], or with the rows first if `interleaved`."""
    batch, rows, depth = operands[0].shape
    shape = (rows, batch, columns) if interleaved else (batch, rows, columns)
    parts = 1 if "may_stream" in attrs else tiling.parts_for((batch, rows, columns), depth)
    sums = ops.make(
        "tiled_product", operands, (parts, *shape), interleaved=interleaved, parts=parts, **attrs
    )
    return ops.reshape(ops.reduce("add", sums, [0]), shape)


def _routed(operands: list[Node], columns: Size, ids: Node, **attrs: str) -> Node:
    """[rows, choices, columns], by the matrices that `ids` name."""
    shape = (1, *operands[0].shape[:2], columns)
    sums = ops.make("tiled_product", operands, shape, interleaved=False, parts=1, **attrs)
    return experts.routed(sums, ids, tiling.SMALL, may_stream=False)


def _along_depth(weight: Node) -> Node:
    """A weight in the layout that matrix units read fastest."""
    view = ops.transposed(ops.copy(ops.transposed(weight)))
    # Otherwise the view is what would be stored.
    return replace(view, attrs={**view.attrs, "at_run_time": True})


def _product(a: Node, b: Node, is_weight: bool, interleaved: bool = False) -> Node:
    if is_weight:
        return _tiled([a, _along_depth(b)], b.shape[2], interleaved, fixed="")
    return _tiled([a, b], b.shape[2], interleaved)


def _is_dense(x: Node) -> bool:
    return prim_funcs.stored(x).op not in (*ops.VIEWS, *ops.SOURCES)


def _streamed(columns: Size, depth: Size, **operands: Node | None) -> Node:
    given = {name: x for name, x in operands.items() if x}
    shape = given["left"].shape[0], given["ids"].shape[1] if "ids" in given else 1, columns
    return ops.make(STREAMED, list(given.values()), shape, operands=" ".join(given), depth=depth)


def _has_few_rows(x: Node, most: int, ids: Node | None, matrices: Size) -> bool:
    if ids:
        return x.shape[0] == 1 or experts.are_few(ids, matrices)
    return matrices == 1 and contraction.at_most(x.shape[0], most)


def _float_stream(x: Node, b: Node, is_weight: bool, ids: Node | None = None) -> Node | None:
    """[rows, depth] by [matrices, depth, columns], if their sizes and layouts allow it."""
    (matrices, depth, columns), sizes = b.shape, [ITEMSIZE[x.dtype], ITEMSIZE[b.dtype]]
    most = _MOST_HALF_ROWS if max(sizes) == 2 else tiling.MOST_STREAMED
    is_fixed = isinstance(depth, int) and isinstance(columns, int)
    fits = is_fixed and widened(b.dtype) == "float32" and divides(VECTOR // min(sizes), depth)
    if not (fits and _has_few_rows(x, most, ids, matrices)):
        return None
    if is_weight:
        right = ops.copy(ops.transposed(b))
    else:
        view = prim_funcs.stored(b)
        is_swap = view.op == "permute" and view.shape[-2:] == (depth, columns)
        if not (is_swap and view.attrs["axes"] == ops.transposed(view.args[0]).attrs["axes"]):
            return None
        right = ops.reshape(view.args[0], [matrices, columns, depth])
    left = x if _is_dense(x) else ops.copy(x)
    return _streamed(columns, depth, left=left, right=right, ids=ids) if _is_dense(right) else None


def _pack(node: Node, is_weight: bool) -> Node:
    if node.op == "expert_matmul":
        x, b, ids = node.args
        if streamed := _float_stream(x, b, is_weight, ids):
            return streamed
        if experts.are_few(ids, b.shape[0]):
            return experts.as_reduction(node)
        if is_weight:
            return _routed([ops.with_rank(x, 3), _along_depth(b)], b.shape[2], ids, fixed="")
        return _routed([ops.with_rank(x, 3), b], b.shape[2], ids)
    if node.op == "matmul":
        a, b = contraction.batched(node)
        if is_weight and (weight := prequantised.find(node.args[1])):
            return _tiled([a, weight.codes, *weight.grid], b.shape[2], weight="prequantised")
        if b.shape[0] == 1 and (rows := _float_stream(ops.reshape(a, a.shape[1:]), b, is_weight)):
            return rows
        is_vector = a.shape[1] == 1 and (a.dtype not in HALVES or estimate(b.shape[2]) < _WIDE)
        is_thin = is_vector or contraction.at_most(b.shape[2], _THINNEST)
        return contraction.as_reduction(a, b) if is_thin else _product(a, b, is_weight)
    node = contraction.with_padding_absorbed(node)
    if contraction.is_depthwise(node):
        return node
    windows, b = contraction.windows(node, lambda x: x)
    a = ops.reshape(windows, [b.shape[0], product(node.shape[:-1]), b.shape[1]])
    return _product(a, b, is_weight, interleaved=True)


class GpuKernels:
    """The integer tiers' products on a GPU.

    Rows become codes, as on the CPU. A few are multiplied as integers. For more, both operands are
    staged as bfloat16, which holds a code exactly, and go to the matrix unit.
    """

    def panel_width(self, outputs: int) -> int:
        return tiling.PANEL

    def multiply(
        self, rows: Node, weight: Codes, block: int, is_unsigned: bool, ids: Node | None = None
    ) -> Node:
        values, words, scales = ops.round_rows(rows, block, 255 if is_unsigned else 127)
        (count, depth), columns = rows.shape, weight.scales.shape[-1]
        by_column = ops.mul(weight.scales, HEADROOM)
        if not is_unsigned and _has_few_rows(
            rows, tiling.MOST_STREAMED, ids, weight.panels.shape[0]
        ):
            right = {"right": weight.panels, "steps": weight.steps}
            sums = _streamed(columns, depth, left=words, **right, scales=scales, ids=ids)
            return ops.mul(sums, by_column)
        operands = [ops.with_rank(values, 3), *weight.operands]
        if ids:
            sums = _routed(operands, columns, ids, weight="codes")
            scales = ops.reshape(scales, [count, 1, 1])
        elif isinstance(count, int) or is_unsigned:
            sums = _tiled(operands, columns, weight="codes")
        else:
            sums = _tiled([*operands, words], columns, weight="codes", may_stream="")
        return ops.mul(ops.mul(ops.add(sums, NUDGE), scales), by_column)

    def convolve(self, conv: Node, weight: Codes, is_unsigned: bool) -> Node:
        """Its activations are only rounded to bfloat16, which is finer than a code."""
        shrunk, taps = ops.mul(conv.args[0], 1 / _IMAGE_HEADROOM), conv.args[1]
        x = ops.apply("maximum", ops.apply("minimum", shrunk, _IMAGE_INFINITY), -_IMAGE_INFINITY)
        windows, b = contraction.windows(conv.with_args(ops.cast(x, "bfloat16"), taps), lambda x: x)
        a = ops.reshape(windows, [1, product(conv.shape[:-1]), b.shape[1]])
        sums = _tiled([a, *weight.operands], conv.shape[-1], weight="codes")
        return ops.reshape(ops.mul(sums, ops.mul(weight.scales, _IMAGE_HEADROOM)), conv.shape)


def _attention(node: Node) -> Node:
    """Reads a 16-bit cache where it lies. An integer tier's queries are rounded to meet it."""
    query, key, value = node.args[0], *map(contraction.as_stored, node.args[1:3])
    is_narrow = key.dtype == value.dtype and key.dtype in HALVES
    if is_narrow and {"integers", "over_state"} <= node.attrs.keys() and not splits_keys(node):
        query = ops.cast(
            query, key.dtype, guard=repr([KV_CACHE]) if key.dtype == "float16" else None
        )
    return spreading.with_keys_in_parts(node.with_args(query, key, value, *node.args[3:]))


def _in_tf32(packed: Node) -> Node:
    """Marks the product that `packed` is a view or a sum of."""
    if packed.op == "tiled_product":
        return replace(packed, attrs={**packed.attrs, "tf32": ""})
    return (
        packed.with_args(_in_tf32(packed.args[0])) if packed.op in ("reshape", "reduce") else packed
    )


def pack(graph: Graph, in_tf32: Container[str]) -> Graph:
    """Rewrites the heavy ops for GPU kernels, except those on weights, which the host runs."""
    static = graph.static_nodes()

    def rewrite(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "attention" and node not in static:
            return _attention(node.with_args(*args))
        if node.op in _SPREAD and node not in static:
            return _SPREAD[node.op](node.with_args(*args))
        if node.op not in ("matmul", "expert_matmul", "conv") or node in static:
            return node.with_args(*args)
        packed = ops.reshape(_pack(node.with_args(*args), node.args[1] in static), node.shape)
        is_wide = all(x.dtype == "float32" for x in args[:2])
        return _in_tf32(packed) if is_wide and node.op in in_tf32 else packed

    return graph.map(rewrite)
