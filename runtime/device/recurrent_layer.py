"""One direction of a recurrent layer, whose graph is the same size for any number of steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tvmcast.runtime.device import own_ops
from tvmcast.runtime.errors import UnsupportedOpError

history = own_ops.recurrent


def _jacobians(
    cell: str, from_input: Tensor, from_hidden: Tensor, before: Tensor, after: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The derivatives of each state after a step: by the input's projection, by the hidden
    state's projection, and directly by each state before the step."""
    zero = torch.zeros_like(before[0])
    if cell == "lstm":
        logits = (from_input + from_hidden).chunk(4, -1)
        input_gate, forget_gate, output_gate = (logits[gate].sigmoid() for gate in (0, 1, 3))
        candidate, tanh_cell = logits[2].tanh(), after[1].tanh()
        by_cell = output_gate * (1 - tanh_cell * tanh_cell)
        inner = [
            candidate * input_gate * (1 - input_gate),
            before[1] * forget_gate * (1 - forget_gate),
            input_gate * (1 - candidate * candidate),
        ]
        of_hidden = [*(by_cell * x for x in inner), tanh_cell * output_gate * (1 - output_gate)]
        gates = torch.stack([torch.cat(of_hidden, -1), torch.cat([*inner, zero], -1)])
        states = torch.stack([zero, by_cell * forget_gate, zero, forget_gate]).unflatten(0, (2, 2))
        return gates, gates, states
    if cell == "gru":
        inputs, hidden = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
        reset, update = ((inputs[gate] + hidden[gate]).sigmoid() for gate in (0, 1))
        candidate = (inputs[2] + reset * hidden[2]).tanh()
        by_candidate = (1 - update) * (1 - candidate * candidate)
        shared = [
            by_candidate * hidden[2] * reset * (1 - reset),
            (before[0] - candidate) * update * (1 - update),
        ]
        sides = (torch.cat([*shared, x], -1)[None] for x in (by_candidate, by_candidate * reset))
        return next(sides), next(sides), update[None, None]
    gates = 1 - after * after if cell == "rnn_tanh" else (after > 0).to(after.dtype)
    return gates, gates, zero[None, None]


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.cell = inputs[0]
    ctx.save_for_backward(*inputs[1:4], output)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    from_input, weight, bias, states = (x.to(dtype) for x in ctx.saved_tensors)
    before, after = states[:, :-1], states[:, 1:]
    from_hidden = torch.nn.functional.linear(before[0], weight, bias)
    by_input, by_hidden, by_states = _jacobians(ctx.cell, from_input, from_hidden, before, after)
    totals = own_ops.recurrent_adjoint(gradient.to(dtype), by_hidden, by_states, weight)
    spread = totals[:, 1:].repeat(1, 1, 1, weight.shape[0] // weight.shape[1])
    input_grad = (spread * by_input).sum(0)
    hidden_grad = input_grad if by_hidden is by_input else (spread * by_hidden).sum(0)
    rows = hidden_grad.flatten(0, 1)
    return None, input_grad, rows.T @ before[0].flatten(0, 1), rows.sum(0), totals[:, 0]


def _refuse(*_: object) -> None:
    raise UnsupportedOpError("a recurrent layer on a packed sequence has no second derivative")


torch.library.register_autograd(history, _backward, setup_context=_save)
torch.library.register_autograd(own_ops.recurrent_adjoint, _refuse)
