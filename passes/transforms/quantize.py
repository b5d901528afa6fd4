"""Turns the ops that autocast gave an integer `tier` into ops on codes."""

import json
from dataclasses import replace
from typing import Protocol

from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Graph, Node
from tvmcast.passes.transforms import codes
from tvmcast.passes.transforms.codes import Codes
from tvmcast.passes.transforms.layers import Layer, layer_of
from tvmcast.runtime.core.symbolic import estimate


class IntegerKernels(Protocol):
    """A target's products with codes. Each gives float32, finite where a float product is."""

    def panel_width(self, outputs: int) -> int: ...

    def multiply(
        self, rows: Node, weight: Codes, block: int, is_unsigned: bool, ids: Node | None = None
    ) -> Node:
        """[rows, depth], which is yet to be rotated, to [rows, outputs].

        With `ids` [rows, choices] the weight is a stack, and the result has those axes first.
        """

    def convolve(self, conv: Node, weight: Codes, is_unsigned: bool) -> Node: ...


def _looked_up(node: Node, table: Codes, block: int) -> Node:
    ids = ops.reshape(node.args[1], [node.args[1].numel])
    rows = codes.decode(*(codes.rows_at(each, ids) for each in table.operands))
    scales = ops.reshape(ops.take(table.scales, 0, ids), [ids.numel, 1])
    plain = ops.mul(codes.rotated(ops.cast(rows, "float32"), block, undo=True), scales)
    return ops.cast(ops.narrow(plain, 1, 0, node.shape[-1]), node.dtype)


def quantize(graph: Graph, kernels: IntegerKernels) -> Graph:
    """A matrix that was calibrated becomes further weights, and any other is rounded in the graph.

    The attribute `calibrated` has the checksum of each weight, and the keys of those layers.
    """
    checksums, keys = json.loads(graph.attrs.get("calibrated", "[[], []]"))
    checksums, keys = dict(zip(weight_names(graph), checksums)), set(keys)
    given: dict[str, codes.Rounded] = {}

    def encode(layer: Layer) -> Codes:
        matrix, leading = layer.matrix, layer.matrix.shape[:-1]
        if keys and (key := layer.key(checksums)) in keys:
            rounded = given.setdefault(key, codes.as_weights(key, matrix.shape, layer.tier))
        else:
            rounded = codes.nearest(matrix, layer.tier, layer.block, layer.in_pairs)
        return codes.in_panels(rounded, leading, kernels.panel_width(estimate(leading[-1])))

    def computed(node: Node) -> Node:
        weight = encode(layer := layer_of(node))
        if layer.rows is None:
            return _looked_up(node, weight, layer.block)
        if layer.conv:
            return kernels.convolve(layer.conv, weight, layer.is_unsigned)
        weight = weight.chosen(layer.ids, layer.rows.shape[1], layer.tier) if layer.ids else weight
        sums = kernels.multiply(layer.rows, weight, layer.block, layer.is_unsigned, layer.ids)
        if node.op == "matmul" and node.attrs["weight"] == 0:
            return ops.transposed(ops.reshape(sums, ops.transposed(node).shape))
        return sums

    def rewrite(node: Node, args: tuple[Node, ...]) -> Node:
        node = node.with_args(*args)
        return ops.reshape(computed(node), node.shape) if "tier" in node.attrs else node

    graph = graph.map(rewrite)
    further = (x for rounded in given.values() for x in rounded if x)
    return replace(graph, params=(*graph.params, *further))


def weight_names(graph: Graph) -> list[str]:
    return [x.attrs["name"] for x in graph.params if x.op == "weight"]
