"""One direction of a recurrent layer, whose graph is the same size for any number of steps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tvmcast.runtime.device import own_ops
from tvmcast.runtime.torch_compat import dispatcher

Tensors = Sequence[Tensor]


def _jacobians(
    cell: str, from_input: Tensor, from_hidden: Tensor, before: Tensors, after: Tensors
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
    output = after[0][None]
    gates = 1 - output * output if cell == "rnn_tanh" else (output > 0).to(output.dtype)
    return gates, gates, zero[None, None]


def _unrolled_adjoint(gradient: Tensor, gates: Tensor, states: Tensor, weight: Tensor) -> Tensor:
    """`own_ops.recurrent_adjoint` in ops that PyTorch can differentiate and batch."""
    totals = [gradient[:, -1]]
    for time in reversed(range(gates.shape[1])):
        spread = totals[-1].repeat(1, 1, weight.shape[0] // weight.shape[1])
        hidden, *rest = gradient[:, time] + (totals[-1][:, None] * states[:, :, time]).sum(0)
        totals.append(torch.stack([hidden + (spread * gates[:, time]).sum(0) @ weight, *rest]))
    return torch.stack(totals[::-1], 1)


def gradients(
    cell: str,
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor,
    state: Tensors,
    after: Tensors,
    given: Sequence[Tensor | None],
    adjoint: Callable[..., Tensor] = own_ops.recurrent_adjoint,
) -> list[Tensor]:
    """What `own_ops.recurrent_backward` is made of. `given` has a gradient for each result."""
    dtype = torch.promote_types(inputs.dtype, torch.float32)
    inputs, weight, bias = (x.to(dtype) for x in (inputs, weight, bias))
    after = [x.to(dtype) for x in after]
    before = [torch.cat([x[None].to(dtype), later])[:-1] for x, later in zip(state, after)]
    from_hidden = torch.nn.functional.linear(before[0], weight, bias)
    by_input, by_hidden, by_states = _jacobians(cell, inputs, from_hidden, before, after)
    direct = []
    for each, last in zip(given, given[len(state) :]):
        total = inputs.new_zeros(inputs.shape[0] + 1, *state[0].shape)
        total = total if each is None else torch.cat([total[:1], each.to(dtype)])
        if last is not None:
            total = total + torch.cat([torch.zeros_like(after[0]), last[None].to(dtype)])
        direct.append(total)
    totals = adjoint(torch.stack(direct), by_hidden, by_states, weight)
    spread = totals[:, 1:].repeat(1, 1, 1, weight.shape[0] // weight.shape[1])
    input_grad = (spread * by_input).sum(0)
    hidden_grad = input_grad if by_hidden is by_input else (spread * by_hidden).sum(0)
    rows = hidden_grad.reshape(-1, weight.shape[0])
    found = input_grad, rows.t() @ before[0].flatten(0, 1), rows.sum(0), *totals[:, 0]
    return [x.to(state[0].dtype) for x in found]


_unrolled_gradients = functools.partial(gradients, adjoint=_unrolled_adjoint)


class _Steps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: str, *operands: Tensor) -> tuple[Tensor, ...]:
        results = own_ops.recurrent(cell, *operands[:3], operands[3:])
        ctx.cell = cell
        ctx.save_for_backward(*operands, *results[: len(results) // 2])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(given) // 2
        args: Any = ctx.cell, *saved[:3], saved[3:-count], saved[-count:], given
        is_batched = any(x is not None and dispatcher.is_batched(x) for x in given)
        if torch.is_grad_enabled() or is_batched or dispatcher.is_transforming():
            return None, *_unrolled_gradients(*args)
        return None, *own_ops.recurrent_backward(*args)


def run(
    cell: str, inputs: Tensor, weight: Tensor, bias: Tensor, state: Tensors
) -> tuple[Tensors, Tensors]:
    """Each state after every step of the projected `inputs`, and each after the last."""
    results = _Steps.apply(cell, inputs, weight, bias, *state)
    return results[: len(state)], results[len(state) :]
