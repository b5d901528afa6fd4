"""Rewrites matmul and convolution as `tiled_product(a, b)` on views, which its kernel stages."""

from dataclasses import replace

from tvmcast.passes.codegen.gpu import spreading, tiling
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Graph, Node
from tvmcast.passes.transforms import codes, contraction, experts, prequantised
from tvmcast.passes.transforms.codes import Codes
from tvmcast.runtime.core.dtypes import HALVES
from tvmcast.runtime.core.symbolic import Size, estimate, product

# A tile of 64 would be nearly all padding.
_THINNEST = 4
# Even one row then gives enough tiles to fill a GPU, and a matrix unit hides their padding.
_WIDE = 8192
_HEADROOM = 2.0**32
"""A rotation and a sum with codes grow a value by less than this."""
_INFINITY = 2.0**112
"""Stands for one in such a sum. It overflows again once the headroom is taken back."""
_SPREAD = {"reduce": spreading.in_two_levels, "scatter": spreading.with_targets_sorted}


def _tiled(operands: list[Node], columns: Size, interleaved: bool = False, **attrs: str) -> Node:
    """[batch, rows, columns], or with the rows first if `interleaved`."""
    batch, rows, depth = operands[0].shape
    shape = (rows, batch, columns) if interleaved else (batch, rows, columns)
    parts = tiling.parts_for((batch, rows, columns), depth)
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
    return _tiled([a, _along_depth(b) if is_weight else b], b.shape[2], interleaved)


def _pack(node: Node, is_weight: bool) -> Node:
    if node.op == "expert_matmul":
        x, b, ids = node.args
        if experts.are_few(ids, b.shape[0]):
            return experts.as_reduction(node)
        return _routed([ops.with_rank(x, 3), _along_depth(b) if is_weight else b], b.shape[2], ids)
    if node.op == "matmul":
        a, b = contraction.batched(node)
        if is_weight and (weight := prequantised.find(node.args[1])):
            return _tiled([a, weight.codes, *weight.grid], b.shape[2], weight="prequantised")
        is_vector = a.shape[1] == 1 and (a.dtype not in HALVES or estimate(b.shape[2]) < _WIDE)
        is_thin = is_vector or contraction.at_most(b.shape[2], _THINNEST)
        return contraction.as_reduction(a, b) if is_thin else _product(a, b, is_weight)
    node = contraction.with_padding_absorbed(node)
    if contraction.is_depthwise(node):
        return node
    windows, b = contraction.windows(node, lambda x: x)
    a = ops.reshape(windows, [b.shape[0], product(node.shape[:-1]), b.shape[1]])
    return _product(a, b, is_weight, interleaved=True)


def _with_headroom(x: Node) -> Node:
    """Activations that neither a rotation nor a sum with codes can make NaN."""
    shrunk = ops.mul(x, 1 / _HEADROOM)
    return ops.apply("maximum", ops.apply("minimum", shrunk, _INFINITY), -_INFINITY)


class GpuKernels:
    """The integer tiers' products on a GPU.

    Activations stay floats. The codes stay packed, and are widened as a tile is staged.
    """

    def panel_width(self, outputs: int) -> int:
        return tiling.SMALL

    def _sums(self, a: Node, weight: Codes, ids: Node | None = None) -> Node:
        operands, columns = [a, *weight.operands], weight.scales.shape[-1]
        if ids is None:
            sums = _tiled(operands, columns, weight="codes")
        else:
            sums = _routed(operands, columns, ids, weight="codes")
        return ops.mul(sums, ops.mul(weight.scales, _HEADROOM))

    def multiply(
        self, rows: Node, weight: Codes, block: int, is_unsigned: bool, ids: Node | None = None
    ) -> Node:
        return self._sums(ops.with_rank(codes.rotated(_with_headroom(rows), block), 3), weight, ids)

    def convolve(self, conv: Node, weight: Codes, is_unsigned: bool) -> Node:
        x, taps = conv.args
        windows, b = contraction.windows(conv.with_args(_with_headroom(x), taps), lambda x: x)
        a = ops.reshape(windows, [1, product(conv.shape[:-1]), b.shape[1]])
        return ops.reshape(self._sums(a, weight), conv.shape)


def pack(graph: Graph) -> Graph:
    """Rewrites the heavy ops for GPU kernels, except those on weights, which the host runs."""
    static = graph.static_nodes()

    def rewrite(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op in _SPREAD and node not in static:
            return _SPREAD[node.op](node.with_args(*args))
        if node.op not in ("matmul", "expert_matmul", "conv") or node in static:
            return node.with_args(*args)
        return ops.reshape(_pack(node.with_args(*args), node.args[1] in static), node.shape)

    return graph.map(rewrite)
