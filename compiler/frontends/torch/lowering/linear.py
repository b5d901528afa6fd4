"""Matrix products and recurrent layers."""

from collections.abc import Sequence
from typing import Any

from tvmcast.compiler.frontends.torch.lowering.creation import uniform
from tvmcast.compiler.frontends.torch.lowering.table import (
    Call,
    computing,
    lowers,
    require_one_dtype,
)
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.ops import Operand, add, mul
from tvmcast.passes.transforms.contraction import at_most
from tvmcast.runtime.core.dtypes import FLOATS, widened
from tvmcast.runtime.core.symbolic import product

# With more matrices than this, or such small ones, grouping the rows costs more than it saves.
_MOST_EXPERTS, _SMALL = 1024, 255


def _chosen(matrices: Node) -> tuple[Node, Node] | None:
    """The stack and the ids, if these are `stack[ids]` or its transpose."""
    node, is_transposed = matrices, False
    while node.op == "result" or (node.op == "permute" and node.attrs["axes"] == (0, 2, 1)):
        if node.dtype != matrices.dtype:
            return None
        node, is_transposed = node.args[0], is_transposed ^ (node.op == "permute")
    if node.op != "gather" or node.attrs["axes"] != (-1, 1, 2) or node.dtype != matrices.dtype:
        return None
    stack, ids = node.args
    if ids.shape[1:] != (1, 1) or stack.shape[1:] != node.shape[1:] or node.dtype not in FLOATS:
        return None
    if not at_most(stack.shape[0], _MOST_EXPERTS) or at_most(product(node.shape[1:]), _SMALL):
        return None
    return ops.transposed(stack) if is_transposed else stack, ops.reshape(ids, (ids.numel, 1))


def _by_chosen(rows: Node, matrices: Node) -> Node | None:
    """[batch, 1, K] by `stack[ids]`, with no copy of the matrices."""
    is_one_each = rows.shape[:-1] == (matrices.shape[0], 1)
    if not is_one_each or not (found := _chosen(matrices)):
        return None
    return ops.expert_matmul(ops.reshape(rows, rows.shape[::2]), *found)


def _product(left: Node, right: Node) -> Node:
    """torch.matmul, but for extents of 1 that it would drop."""
    require_one_dtype(left, right)
    if left.rank == right.rank == 3:
        if found := _by_chosen(left, right):
            return found
        if found := _by_chosen(ops.transposed(right), ops.transposed(left)):
            return ops.transposed(found)
    if right.rank == 1:
        right = ops.reshape(right, (*right.shape, 1))
    if right.rank > 2:
        rank = max(left.rank, right.rank)
        left, right = ops.with_rank(left, rank), ops.with_rank(right, rank)
    return ops.matmul(ops.with_rank(left, max(left.rank, 2)), right)


@lowers("matmul mm.default bmm.default mv dot vdot")
def _matmul(call: Call, left: Node, right: Node) -> Node:
    return _product(left, right)


@lowers("_int_mm.default")
def _int_mm(call: Call, left: Node, right: Node) -> Node:
    return ops.matmul(ops.cast(left, "int32"), ops.cast(right, "int32"))


@lowers("_weight_int8pack_mm")
def _int8_linear(call: Call, x: Node, codes: Node, scales: Node) -> Node:
    return mul(ops.matmul(x, ops.cast(ops.transposed(codes), widened(x.dtype))), scales)


def _project(x: Node, weight: Node, bias: Node | None) -> Node:
    projected = _product(x, ops.transposed(weight) if weight.rank == 2 else weight)
    return projected if bias is None else add(projected, bias)


@lowers("linear")
def _linear(call: Call, x: Node, weight: Node, bias: Node | None) -> Node:
    return _project(x, weight, bias)


@lowers("linear_backward")
def _linear_backward(call: Call, x: Node, gradient: Node, weight: Node, _: object) -> Any:
    if 0 in (*x.shape, *gradient.shape):
        return [0, 0, 0]
    x, gradient = (ops.reshape(y, (product(y.shape[:-1]), y.shape[-1])) for y in (x, gradient))
    by_weight = _product(ops.transposed(gradient), x)
    return [_product(gradient, weight), by_weight, ops.reduce("add", gradient, [0])]


@lowers("addmm.default baddbmm.default addmv addbmm")
def _add_product(
    call: Call, base: Node, left: Node, right: Node, *, beta: Operand, alpha: Operand
) -> Node:
    result = _product(left, right)
    if "addbmm" in call.op.name() and "badd" not in call.op.name():
        result = ops.reduce("add", result, [0])
    result = mul(ops.reshape(result, call.shape), computing(alpha, call.dtype))
    # With beta = 0, PyTorch does not read the base, whose NaNs must not spread.
    return result if beta == 0 else add(result, mul(base, computing(beta, call.dtype)))


@lowers("lstm.input gru.input rnn_tanh.input rnn_relu.input")
def _recurrent(
    call: Call,
    x: Node,
    initial: Node | list[Node],
    parameters: Sequence[Node],
    has_bias: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    cell, directions = call.op.name().removeprefix("aten::").partition(".")[0], 1 + bidirectional
    each = 4 if has_bias else 2
    if len(parameters) != layers * directions * each:
        return NotImplemented
    states = [initial] if isinstance(initial, Node) else initial
    x = ops.move_axis(x, 0, 1) if batch_first else x
    steps, finals = x.shape[0], []
    for layer in range(layers):
        if layer and train and dropout:
            kept = ops.apply("le", dropout, uniform(call, x.shape))
            x = ops.where(kept, mul(x, 1 / (1 - dropout) if dropout < 1 else 0), 0)
        outputs = []
        for reverse in range(directions):
            number = layer * directions + reverse
            input_weight, hidden_weight, *biases = parameters[number * each :][:each]
            biases = biases or [ops.full(hidden_weight.shape[:1], 0, x.dtype)] * 2
            state = ops.concat([ops.narrow(part, 0, number, 1) for part in states], 0)
            projected, weight = _project(x, input_weight, biases[0]), ops.transposed(hidden_weight)
            history = ops.recurrent(cell, projected, weight, biases[1], state, bool(reverse))
            hidden = ops.narrow(ops.narrow(history, 0, 0, 1), 1, 1 - reverse, steps)
            outputs.append(ops.reshape(hidden, hidden.shape[1:]))
            finals.append(ops.narrow(history, 1, 0 if reverse else steps, 1))
        x = ops.concat(outputs, 2)
    last = ops.concat(finals, 1)
    x = ops.move_axis(x, 0, 1) if batch_first else x
    return [x, *(ops.narrow(last, 0, part, 1) for part in range(len(states)))]
