"""Turns the ops that autocast gave an integer `tier` into ops on codes."""

import functools
from dataclasses import replace
from typing import Protocol

from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Graph, Node
from tvmcast.passes.transforms import codes, contraction
from tvmcast.passes.transforms.codes import GROUP, QUAD, Codes
from tvmcast.runtime.core.symbolic import Size, estimate, product

DEEPEST = 1 << 16
"""Up to this depth, no sum of products leaves int32."""
_BLOCK = 64
# With these, quantising each window as a row of its own takes little beside the product.
_FEWEST_OUTPUTS_FOR_ROWS = 128
_KEEP_SIGNS = ops.VIEWS | {"cast", "concat", "copy", "minimum", "pool"}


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


def weight_operand(node: Node, weights: set[Node]) -> int | None:
    """Which operand can be held as codes, if one can."""
    is_weight = [arg in weights and arg.dtype != "float64" and arg.numel != 0 for arg in node.args]
    if node.op == "gather":
        by_rows = node.attrs["axes"] == (-1, node.rank - 1) and node.args[1].shape[-1] == 1
        return 0 if is_weight[0] and by_rows else None
    if node.op == "conv":
        is_plain = (
            node.attrs["groups"] == 1 and estimate(product(node.args[1].shape[:-1])) <= DEEPEST
        )
        return 1 if is_weight[1] and is_plain else None
    if node.op == "expert_matmul":
        return 1 if is_weight[1] and contraction.at_most(node.args[0].shape[1], DEEPEST) else None
    if node.op == "matmul" and contraction.at_most(node.args[0].shape[-1], DEEPEST):
        return next((at for at in (1, 0) if is_weight[at] and _is_matrix(node.args[at])), None)
    return None


def _is_matrix(x: Node) -> bool:
    return x.rank >= 2 and product(x.shape[:-2]) == 1


def _is_unsigned(x: Node) -> bool:
    """Whether it is never negative, as after a ReLU, which leaves its codes another bit."""
    if x.op == "full":
        return isinstance(x.attrs["value"], float) and x.attrs["value"] >= 0
    if x.op == "maximum":
        return any(arg.op == "full" and _is_unsigned(arg) for arg in x.args)
    return x.op in _KEEP_SIGNS and all(map(_is_unsigned, x.args))


def _padded(x: Node, multiple: int, axis: int = -1) -> Node:
    return ops.pad_axis(x, axis, 0, x.shape[axis] + -x.shape[axis] % multiple)


def _block(depth: Size) -> int:
    return GROUP if (depth + -depth % GROUP) % _BLOCK else _BLOCK


def _by_output(matrix: Node) -> Node:
    """[outputs, depth]. A linear layer's is then the very node that a tied embedding reads."""
    matrix = ops.reshape(matrix, matrix.shape[-2:])
    return matrix.args[0] if matrix.op == "permute" else ops.transposed(matrix)


def quantize(graph: Graph, kernels: IntegerKernels) -> Graph:
    @functools.cache
    def encode(weight: Node, tier: str, block: int, multiple: int, in_pairs: bool) -> Codes:
        width = kernels.panel_width(estimate(weight.shape[0]))
        return codes.encode(_padded(weight, multiple), tier, block, width, in_pairs)

    def linear(x: Node, weight: Node, tier: str, is_unsigned: bool = False) -> Node:
        block = 1 if is_unsigned else _block(x.shape[-1])
        rows = _padded(ops.reshape(x, [product(x.shape[:-1]), x.shape[-1]]), GROUP)
        encoded = encode(weight, tier, block, GROUP, True)
        sums = kernels.multiply(rows, encoded, block, is_unsigned)
        return ops.reshape(sums, [*x.shape[:-1], weight.shape[0]])

    def matmul(node: Node, tier: str) -> Node:
        left, right = node.args
        if node.attrs["weight"] == 1:
            return linear(left, _by_output(right), tier)
        return ops.transposed(
            linear(ops.transposed(right), ops.reshape(left, left.shape[-2:]), tier)
        )

    def experts(node: Node, tier: str) -> Node:
        (x, weights, ids), block = node.args, _block(node.args[0].shape[1])
        is_stored_so = weights.op == "permute" and weights.attrs["axes"] == (0, 2, 1)
        by_output = weights.args[0] if is_stored_so else ops.transposed(weights)
        width = kernels.panel_width(estimate(weights.shape[2]))
        encoded = codes.encode_stack(_padded(by_output, GROUP), tier, block, width)
        return kernels.multiply(_padded(x, GROUP), encoded.chosen(ids), block, False, ids)

    def conv(node: Node, tier: str) -> Node:
        node = contraction.with_padding_absorbed(node)
        x, weight = node.args
        is_unsigned = _is_unsigned(x)
        if product(weight.shape[:-2]) == 1 and not any(node.attrs["padding"]):
            for axis, step in enumerate(node.attrs["stride"], start=1):
                x = ops.narrow(x, axis, 0, node.shape[axis], step)
            return linear(x, _by_output(weight), tier, is_unsigned)
        if not is_unsigned and estimate(weight.shape[-1]) >= _FEWEST_OUTPUTS_FOR_ROWS:
            windows, matrix = contraction.windows(node, ops.copy)
            return linear(
                ops.reshape(windows, [product(node.shape[:-1]), matrix.shape[1]]),
                _by_output(matrix),
                tier,
            )
        x, weight = _padded(x, QUAD), _padded(weight, QUAD, -2)
        matrix = ops.transposed(ops.reshape(weight, [product(weight.shape[:-1]), weight.shape[-1]]))
        encoded = encode(matrix, "int8" if matrix.shape[1] % GROUP else tier, 1, QUAD, True)
        return kernels.convolve(node.with_args(x, weight), encoded, is_unsigned)

    def gather(node: Node, tier: str) -> Node:
        (table, ids), depth = node.args, node.shape[-1]
        # Fixed rows are a position embedding: smooth, and never multiplied as codes.
        is_fixed = node.attrs["fixed"]
        block = 1 if is_fixed else _block(depth)
        encoded = encode(table, tier, block, GROUP, not is_fixed)
        ids = ops.reshape(ids, [ids.numel])
        rows = codes.decode(*(codes.rows_at(each, ids) for each in encoded.operands))
        scales = ops.reshape(ops.take(encoded.scales, 0, ids), [ids.numel, 1])
        plain = ops.mul(codes.rotated(ops.cast(rows, "float32"), block, undo=True), scales)
        return ops.cast(ops.narrow(plain, 1, 0, depth), node.dtype)

    def rewrite(node: Node, args: tuple[Node, ...]) -> Node:
        if "tier" not in node.attrs:
            return node.with_args(*args)
        form = {"matmul": matmul, "expert_matmul": experts, "conv": conv, "gather": gather}[node.op]
        return ops.reshape(form(replace(node, args=args), node.attrs["tier"]), node.shape)

    return graph.map(rewrite)
