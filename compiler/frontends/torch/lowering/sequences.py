"""The CTC loss, and the device's recurrent layers."""

import math
from typing import Any, NamedTuple

from tvmcast.compiler.frontends.torch.lowering.table import (
    Call,
    computing,
    lowers,
    require,
    require_between,
)
from tvmcast.compiler.frontends.torch.sizes import Unsupported
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.ops import add, apply, mul, sub
from tvmcast.runtime.core.symbolic import Size


class _Lattice(NamedTuple):
    """A target's states are its labels, with a blank before, between and after them."""

    log_probs: Node
    """[batch, frames, classes]"""
    labels: Node
    """[batch, 1, states]"""
    frames: Node
    """[batch, 1, 1], as is `last`, the number of the final state."""
    last: Node


def _within(x: Node, last: Size) -> Node:
    return apply("minimum", apply("maximum", x, 0), last)


def _lattice(
    call: Call, x: Node, targets: Node, frames: Node, lengths: Node, longest: Size, blank: int
) -> _Lattice:
    steps, batch, classes = x.shape
    frames, lengths = (ops.reshape(ops.cast(n, "int64"), (batch, 1, 1)) for n in (frames, lengths))
    require_between(call, frames, 0, steps, "input_lengths must lie between 0 and the frames")
    message = "target_lengths must not be negative, nor reach beyond the targets"
    require_between(call, lengths, 0, targets.shape[-1], message)
    if targets.rank == 1:
        starts = sub(ops.scan("add", lengths, 0), lengths)
        is_whole = apply("eq", ops.reduce("add", lengths, [0]), targets.numel)
        require(call, is_whole, "target_lengths must add up to the length of the targets")
    else:
        starts = mul(ops.iota(batch, 0, 3), targets.shape[1])
    state, last = ops.iota(2 * longest + 1, 2, 3), mul(lengths, 2)
    flat = ops.reshape(ops.cast(targets, "int64"), [targets.numel])
    flat = ops.pad_axis(flat, 0, 0, targets.numel + 1)
    given = ops.take(flat, 0, _within(add(starts, apply("shr", state, 1)), targets.numel))
    is_label = apply("and", apply("eq", apply("and", state, 1), 1), apply("lt", state, last))
    labels = ops.where(is_label, given, blank)
    require_between(call, labels, 0, classes - 1, "each target must be one of the classes")
    log_probs = ops.move_axis(computing(x, call.dtype), 0, 1)
    return _Lattice(log_probs, _within(labels, classes - 1), _within(frames, steps), last)


def _paths(lattice: _Lattice, times: Node | int = 1) -> tuple[Node, Node]:
    """The emissions at `times`, and what the "alignments" op makes of them."""
    labels, (batch, frames, _) = lattice.labels, lattice.log_probs.shape
    states = labels.shape[2]
    emissions = ops.gather(lattice.log_probs, [0, times, labels], (batch, frames, states))
    repeats = apply(
        "eq", labels, ops.take(labels, 2, _within(sub(ops.iota(states), 2), states - 1))
    )
    skips = ops.reshape(apply("not", repeats), (batch, states))
    return emissions, ops.make("alignments", [emissions, skips], (batch, frames + 1, states + 2))


def _loss(lattice: _Lattice, paths: Node) -> Node:
    final = paths.shape[2] - 1
    blank, label = (
        ops.gather(
            paths, [0, lattice.frames, _within(add(lattice.last, at), final)], lattice.last.shape
        )
        for at in (2, 1)
    )
    larger = apply("maximum", blank, label)
    shift = ops.where(apply("eq", larger, -math.inf), 0, larger)
    total = add(apply("exp", sub(blank, shift)), apply("exp", sub(label, shift)))
    loss = apply("neg", add(apply("log", total), shift))
    return ops.where(apply("lt", final - 2, lattice.last), math.inf, loss)


@lowers("tvmcast::ctc")
def _ctc(call: Call, *args: Any) -> Node:
    lattice = _lattice(call, *args)
    return _loss(lattice, _paths(lattice)[1])


@lowers("tvmcast::ctc_gradient")
def _ctc_gradient(call: Call, *args: Any) -> Node:
    """As PyTorch's, which takes `log_probs` to come from a softmax."""
    lattice = _lattice(call, *args)
    emissions, forward = _paths(lattice)
    _, frames, states = shape = emissions.shape
    time, state = ops.iota(frames, 1, 3), ops.iota(states, 2, 3)
    # The paths from a state to the end are those to it when frames and labels are reversed.
    mirrored_time = _within(sub(sub(lattice.frames, 1), time), frames - 1)
    mirrored_state = _within(sub(lattice.last, state), states - 1)
    labels = ops.take_along(lattice.labels, 2, mirrored_state)
    _, backward = _paths(lattice._replace(labels=labels), mirrored_time)
    before = ops.narrow(ops.narrow(forward, 1, 1, frames), 2, 2, states)
    after = ops.gather(backward, [0, add(mirrored_time, 1), add(mirrored_state, 2)], shape)
    loss, log_probs = _loss(lattice, forward), lattice.log_probs
    share = apply("exp", sub(add(add(before, after), loss), emissions))
    share = ops.where(apply("le", state, lattice.last), share, 0)
    used = ops.scatter(
        ops.full(log_probs.shape, 0, share.dtype), [0, 1, lattice.labels], share, "add"
    )
    is_undefined = apply("or", apply("eq", loss, math.inf), apply("eq", log_probs, -math.inf))
    gradient = ops.where(is_undefined, math.nan, sub(apply("exp", log_probs), used))
    return ops.move_axis(ops.where(apply("lt", time, lattice.frames), gradient, 0), 0, 1)


@lowers("tvmcast::recurrent")
def _recurrent(
    call: Call, cell: str, inputs: Node, weight: Node, bias: Node, state: list[Node]
) -> list[Node]:
    inputs, weight, bias, *state = (
        computing(x, call.dtype) for x in (inputs, weight, bias, *state)
    )
    initial, steps = ops.concat([ops.with_rank(x, 3) for x in state], 0), inputs.shape[0]
    history = ops.recurrent(cell, inputs, ops.transposed(weight), bias, initial, False)
    return [
        ops.narrow(ops.narrow(history, 0, at, 1), 1, *span)
        for span in ((1, steps), (steps, 1))
        for at in range(len(state))
    ]


@lowers("tvmcast::recurrent_adjoint")
def _recurrent_adjoint(call: Call, *operands: Node) -> Node:
    if not all(isinstance(size, int) for size in (call.shape[0], *operands[3].shape)):
        raise Unsupported("it needs a fixed number of hidden units")
    return ops.make("recurrent_adjoint", operands)
