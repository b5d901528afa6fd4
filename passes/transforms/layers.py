"""Each op in an integer tier as one kind of thing: rows times a matrix of weights."""

import hashlib
import math
from collections.abc import Mapping
from typing import NamedTuple

from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node, topological
from tvmcast.passes.transforms import contraction
from tvmcast.passes.transforms.codes import GROUP, QUAD, RUN
from tvmcast.runtime.core.symbolic import Size, estimate, product

DEEPEST = 1 << 16
"""Up to this depth, no sum of products leaves int32."""
_WIDEST_BLOCK = 1024
# With these, quantising each window as a row of its own takes little beside the product.
_FEWEST_OUTPUTS_FOR_ROWS = 128
_KEEP_SIGNS = ops.VIEWS | {"cast", "concat", "copy", "minimum", "pool"}


class Layer(NamedTuple):
    matrix: Node
    """[outputs, depth], or a stack of such for experts."""
    tier: str
    block: int
    """How many neighbours along the depth are rotated together."""
    rows: Node | None = None
    """[count, depth]. A table that is looked up has none."""
    is_unsigned: bool = False
    ids: Node | None = None
    """For a stack, the matrices that each row names."""
    conv: Node | None = None
    """The convolution whose windows the rows are, if it reads them in place."""
    in_pairs: bool = True
    """Whether its codes may be multiplied, and so must not saturate."""

    def key(self, checksums: Mapping[str, str]) -> str:
        """Equal in any graph for a matrix that is made in the same way from the same values."""
        numbers = {node: at for at, node in enumerate(topological([self.matrix]))}
        recipe = [
            (checksums.get(x.attrs["name"]), x.shape, x.dtype)
            if x.op == "weight"
            else (x.signature(), [numbers[arg] for arg in x.args])
            for x in numbers
        ]
        described = repr([recipe, self.tier, self.block, self.in_pairs])
        return hashlib.sha256(described.encode()).hexdigest()[:16]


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


def _padded(x: Node, multiple: int = GROUP, axis: int = -1) -> Node:
    return ops.pad_axis(x, axis, 0, x.shape[axis] + -x.shape[axis] % multiple)


def _block(depth: Size) -> int:
    """The larger it is, the further an outlier is spread. In a short row that gains little."""
    padded = estimate(depth + -depth % GROUP)
    return math.gcd(padded, _WIDEST_BLOCK if padded >= _WIDEST_BLOCK else RUN)


def _by_output(matrix: Node) -> Node:
    """[outputs, depth]. A linear layer's is then the very node that a tied embedding reads."""
    matrix = ops.reshape(matrix, matrix.shape[-2:])
    return matrix.args[0] if matrix.op == "permute" else ops.transposed(matrix)


def _linear(x: Node, matrix: Node, tier: str, is_unsigned: bool = False) -> Layer:
    rows = _padded(ops.reshape(x, [product(x.shape[:-1]), x.shape[-1]]))
    block = 1 if is_unsigned else _block(x.shape[-1])
    return Layer(_padded(matrix), tier, block, rows, is_unsigned)


def _matmul(node: Node, tier: str) -> Layer:
    left, right = node.args
    if node.attrs["weight"] == 1:
        return _linear(left, _by_output(right), tier)
    return _linear(ops.transposed(right), ops.reshape(left, left.shape[-2:]), tier)


def _experts(node: Node, tier: str) -> Layer:
    x, weights, ids = node.args
    is_stored_so = weights.op == "permute" and weights.attrs["axes"] == (0, 2, 1)
    by_output = weights.args[0] if is_stored_so else ops.transposed(weights)
    return Layer(_padded(by_output), tier, _block(x.shape[1]), _padded(x), ids=ids)


def _as_rows(conv: Node) -> tuple[Node, Node]:
    windows, matrix = contraction.windows(conv, ops.copy)
    return ops.reshape(windows, [product(conv.shape[:-1]), matrix.shape[1]]), _by_output(matrix)


def _conv(node: Node, tier: str) -> Layer:
    node = contraction.with_padding_absorbed(node)
    x, weight = node.args
    is_unsigned = _is_unsigned(x)
    if product(weight.shape[:-2]) == 1 and not any(node.attrs["padding"]):
        for axis, step in enumerate(node.attrs["stride"], start=1):
            x = ops.narrow(x, axis, 0, node.shape[axis], step)
        return _linear(x, _by_output(weight), tier, is_unsigned)
    if not is_unsigned and estimate(weight.shape[-1]) >= _FEWEST_OUTPUTS_FOR_ROWS:
        return _linear(*_as_rows(node), tier)
    node = node.with_args(_padded(x, QUAD), _padded(weight, QUAD, -2))
    rows, matrix = _as_rows(node)
    return Layer(matrix, "int8" if rows.shape[1] % GROUP else tier, 1, rows, is_unsigned, conv=node)


def _table(node: Node, tier: str) -> Layer:
    # Fixed rows are a position embedding: smooth, and never multiplied as codes.
    is_fixed = node.attrs["fixed"]
    block = 1 if is_fixed else _block(node.shape[-1])
    return Layer(_padded(node.args[0]), tier, block, in_pairs=not is_fixed)


def layer_of(node: Node) -> Layer:
    """For an op that autocast gave a `tier`."""
    form = {"matmul": _matmul, "expert_matmul": _experts, "conv": _conv, "gather": _table}[node.op]
    return form(node, node.attrs["tier"])
