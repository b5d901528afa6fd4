"""The ops behind Mamba's scan and the gated delta rule."""

from collections.abc import Sequence
from typing import NamedTuple

from tvmcast.passes.ir.definition import Fusion, OpDef
from tvmcast.passes.ir.graph import Node, TensorType
from tvmcast.runtime.core.dtypes import widened
from tvmcast.runtime.core.symbolic import Size


class Operands(NamedTuple):
    """Those of "linear_recurrence", all float32. Each head keeps a matrix, and at each step

        state *= decay
        state += outer(key, gain * value), or with `delta`, of gain * (value - key @ state)
        output = query @ state

    Its results are the last state, and the outputs, shaped as `value`.
    """

    state: Node
    """[batch, heads, keys, values], or with `keys_last`, [batch, heads, values, keys]."""
    query: Node
    """[batch, steps, groups, keys], as is `key`. Neighbouring heads share a group."""
    key: Node
    value: Node
    """[batch, steps, heads, values]. `gain` broadcasts to that."""
    gain: Node
    decay: Node
    """Broadcasts to [batch, steps, heads, keys, values]."""
    rates: Node | None = None
    """[heads, keys, values]. With these the decay is exp(decay * rates), which is not stored."""


def linear_recurrence(operands: Sequence[Node], delta: bool, keys_last: bool) -> Node:
    state, _, _, value, *_ = operands
    attrs = {"delta": delta, "keys_last": keys_last}
    output = TensorType(value.shape, "float32")
    return Node(
        "linear_recurrence", tuple(operands), state.shape, "float32", attrs, further=(output,)
    )


def forward_substitution(lower: Node, given: Node, unit_diagonal: bool) -> Node:
    """The x of `lower @ x = given`. Nothing above the diagonal is read."""
    attrs = {"unit_diagonal": unit_diagonal}
    return Node("forward_substitution", (lower, given), given.shape, widened(given.dtype), attrs)


def _flops(node: Node) -> Size:
    return 2 * (2 + bool(node.attrs["delta"])) * node.numel * node.args[1].shape[1]


OPS = {
    "linear_recurrence": OpDef(
        Fusion.ALONE, range(6, 8), "delta keys_last", results=2, flops=_flops
    ),
    "forward_substitution": OpDef(Fusion.ALONE, 2, "unit_diagonal"),
}
