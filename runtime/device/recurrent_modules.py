"""nn.LSTM, nn.GRU and nn.RNN: their layers and directions, over padded or packed sequences."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tvmcast.runtime.device import packed_sequences, recurrent_layer
from tvmcast.runtime.device.schemas import Op, is_on_device
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.torch_compat import DispatchKey, dispatcher

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


class _Padded:
    """As `packed_sequences.Steps`, for [steps, batch, features]."""

    def __init__(self, x: Tensor) -> None:
        self.batch = x.shape[1]

    def to_steps(self, x: Tensor, reverse: int) -> Tensor:
        return x.flip(0) if reverse else x

    from_steps = to_steps

    def final(self, steps: Tensor, last: Tensor) -> Tensor:
        return last


def _direction(
    cell: str, inputs: Tensor, weight: Tensor, bias: Tensor, state: list[Tensor], out: Tensor | None
) -> Sequence[Sequence[Tensor]]:
    """Runs one layer one way. `out` is the projection of an LSTM that has `proj_size`."""
    units = state[-1].shape[1]
    width, outputs = _GATES[cell] * units, units if out is None else len(out)
    shapes = inputs.shape[2], weight.shape, bias.shape, state[0].shape[1]
    if shapes != (width, (width, outputs), (width,), outputs):
        raise ArgumentError(f"{cell}: the weights and the hidden state do not fit each other")
    if out is None:
        return recurrent_layer.run(cell, inputs, weight, bias, state)
    # The steps carry the state from before the projection, which the initial one does not have.
    is_first = torch.arange(len(inputs), device=inputs.device)[:, None, None] == 0
    inputs = torch.where(is_first, inputs + F.linear(state[0], weight), inputs)
    state = [torch.zeros_like(state[1]), state[1]]
    results = recurrent_layer.run(cell, inputs, weight @ out, bias, state)
    return [(F.linear(hidden, out), memory) for hidden, memory in results]


def _layers(op: Op, /, *args: Any) -> tuple[Tensor, ...]:
    is_packed = op is op.overloadpacket.data
    x, initial, parameters, has_bias, layers, dropout, train, bidirectional, *rest = (
        (args[0], *args[2:]) if is_packed else args
    )
    cell, directions = op.overloadpacket.__name__, 1 + bidirectional
    states = [initial] if isinstance(initial, Tensor) else initial
    projects = cell == "lstm" and states[0].shape[-1:] != states[-1].shape[-1:]
    each = 2 + 2 * has_bias + projects
    is_regular = (
        len(parameters) == layers * directions * each > 0
        and (x.ndim, len(states)) == (3 - is_packed, 1 + (cell == "lstm"))
        and x.numel()
        and x.is_floating_point()
        and all(
            type(y) in (Tensor, torch.nn.Parameter) and y.dtype is x.dtype and is_on_device(y)
            for y in (x, *states, *parameters)
        )
    )
    # PyTorch's kernel goes step by step, and has its own errors for bad arguments.
    if not is_regular or dispatcher.is_transforming():
        return dispatcher.run_kernel(op, DispatchKey.CompositeImplicitAutograd, *args)
    batch_first = any(rest)
    x = x.transpose(0, 1).contiguous() if batch_first else x
    layout = packed_sequences.Steps(x, args[1]) if is_packed else _Padded(x)
    if any(state.shape[:-1] != (layers * directions, layout.batch) for state in states):
        raise ArgumentError(
            f"the hidden state does not fit these layers and {layout.batch} sequences"
        )
    finals = []
    for layer in range(layers):
        x = torch.dropout(x, dropout, train) if layer else x
        outputs = []
        for reverse, number in enumerate(range(layer * directions, (layer + 1) * directions)):
            input_weight, weight, *others = parameters[number * each :][:each]
            biases = others if has_bias else [weight.new_zeros(len(weight))] * 2
            inputs = layout.to_steps(F.linear(x, input_weight, biases[0]), reverse)
            state, out = [y[number] for y in states], others[-1] if projects else None
            after, last = _direction(cell, inputs, weight, biases[1], state, out)
            outputs.append(layout.from_steps(after[0], reverse))
            finals.append(list(map(layout.final, after, last)))
        x = torch.cat(outputs, -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals))


KERNELS: dict[Op, Callable[..., object]] = {
    op: functools.partial(_layers, op)
    for cell in _GATES
    for op in (getattr(torch.ops.aten, cell).input, getattr(torch.ops.aten, cell).data)
}
