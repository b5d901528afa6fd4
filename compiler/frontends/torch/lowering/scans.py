"""Mamba's scan and the gated delta rule, as one op, and triangular systems."""

import torch
from torch import Tensor

from tvmcast.compiler.frontends.torch.lowering.table import Call, lowers, require_one_dtype
from tvmcast.passes.ir import ops, scans
from tvmcast.passes.ir.graph import Node


def _in_pytorch(
    state: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gain: Tensor,
    log_decay: Tensor,
    rates: Tensor | None,
    delta: bool,
    keys_last: bool,
) -> tuple[Tensor, Tensor]:
    shared = value.shape[2] // key.shape[2]
    query, key = (x.repeat_interleave(shared, 2)[..., None] for x in (query, key))
    state, output = state.mT if keys_last else state, value.new_empty(value.shape)
    for step in range(value.shape[1]):
        state = state * (log_decay[:, step] * (1 if rates is None else rates)).exp()
        known = (key[:, step] * state).sum(-2) if delta else 0
        state = state + key[:, step] * (gain[:, step] * (value[:, step] - known))[..., None, :]
        output[:, step] = (query[:, step] * state).sum(-2)
    return (state.mT if keys_last else state).clone(memory_format=torch.contiguous_format), output


_library = torch.library.Library("tvmcast", "FRAGMENT")
_library.define("linear_recurrence" + torch.library.infer_schema(_in_pytorch, mutates_args=()))
_library.impl("linear_recurrence", _in_pytorch, "CompositeExplicitAutograd")
torch.library.register_fake(
    "tvmcast::linear_recurrence",
    lambda state, query, key, value, *_: tuple(x.new_empty(x.shape) for x in (state, value)),
    lib=_library,
)
linear_recurrence = torch.ops.tvmcast.linear_recurrence.default
"""As `scans.Operands` describes it, but with the decay's logarithm."""


@lowers("tvmcast::linear_recurrence")
def _linear_recurrence(
    call: Call,
    state: Node,
    query: Node,
    key: Node,
    value: Node,
    gain: Node,
    log_decay: Node,
    rates: Node | None,
    delta: bool,
    keys_last: bool,
) -> list[Node]:
    # A rate for each element goes step by step, which is quicker with the values last.
    transposes = keys_last and rates is not None and value.shape[1] != 1
    keys_last &= not transposes
    state = ops.copy(ops.transposed(state)) if transposes else state
    if rates is None:
        decay = [ops.apply("exp", log_decay)]
    else:
        dense = ops.transposed(ops.copy(ops.transposed(rates))) if keys_last else ops.copy(rates)
        decay = [log_decay, dense]
    node = scans.linear_recurrence([state, query, key, value, gain, *decay], delta, keys_last)
    state, output = ops.item(node, 0), ops.item(node, 1)
    return [ops.transposed(state) if transposes else state, output]


@lowers("linalg_solve_triangular")
def _solve_triangular(
    call: Call, a: Node, b: Node, *, upper: bool, left: bool, unitriangular: bool
) -> Node:
    """transformers trains the delta rule through this."""
    require_one_dtype(a, b)
    a, b = ops.with_rank(a, len(call.shape)), ops.broadcast(b, call.shape)
    a, b = (a, b) if left else (ops.transposed(a), ops.transposed(b))
    if upper != left:
        x = scans.forward_substitution(a, b, unitriangular)
    else:
        a, b = ops.flip(ops.flip(a, -1), -2), ops.flip(b, -2)
        x = ops.flip(scans.forward_substitution(a, b, unitriangular), -2)
    return x if left else ops.transposed(x)
