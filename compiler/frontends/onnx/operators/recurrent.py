"""Recurrent layers. PyTorch's own become one kernel, and any other form a loop over its steps."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tvmcast.compiler.frontends.onnx.graph import Node
from tvmcast.compiler.frontends.onnx.operators.indexing import reverse_sequence
from tvmcast.compiler.frontends.onnx.operators.table import converts
from tvmcast.compiler.frontends.torch.sizes import Unsupported
from tvmcast.runtime.torch_compat.control_flow import scan_op

_CELLS: dict[tuple[str, ...], Callable[..., tuple[Tensor, ...]]] = {
    ("LSTM", "sigmoid", "tanh", "tanh"): torch.lstm,
    ("GRU", "sigmoid", "tanh"): torch.gru,
    ("RNN", "tanh"): torch.rnn_tanh,
    ("RNN", "relu"): torch.rnn_relu,
}
"""By operator and activations. The first for each operator is its default."""
_GATE_ORDERS = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
"""Where ONNX keeps each of PyTorch's gates."""


def _step(
    cell: Sequence[str],
    projected: Tensor,
    states: list[Tensor],
    weight: Tensor,
    bias: Tensor,
    peepholes: Tensor | None,
    resets_last: bool,
) -> list[Tensor]:
    hidden = states[0]
    recurred = hidden @ weight.T + bias
    if cell[0] == "RNN":
        return [getattr(torch, cell[1])(projected + recurred)]
    if cell[0] == "GRU":
        reset, update, _ = (projected + recurred).sigmoid().chunk(3, 1)
        if resets_last:
            new = reset * recurred.chunk(3, 1)[2]
        else:
            new = (reset * hidden) @ weight.chunk(3)[2].T + bias.chunk(3)[2]
        return [(1 - update) * (projected.chunk(3, 1)[2] + new).tanh() + update * hidden]
    enter, forget, new, leave = (projected + recurred).chunk(4, 1)
    if peepholes is not None:
        enter, forget = (
            x + p * states[1] for x, p in zip((enter, forget), peepholes.chunk(3)[::2])
        )
    memory = forget.sigmoid() * states[1] + enter.sigmoid() * new.tanh()
    leave = leave if peepholes is None else leave + peepholes.chunk(3)[1] * memory
    return [leave.sigmoid() * memory.tanh(), memory]


@converts(
    "LSTM GRU RNN",
    direction=("forward", "reverse", "bidirectional"),
    input_forget=(0,),
    layout=(0, 1),
)
def _recurrent(
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: list[str] | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    node: Node,
) -> tuple[Tensor, ...]:
    order, (directions, rows, width) = _GATE_ORDERS[node.op], recurrences.shape
    x = x.transpose(0, 1) if layout else x
    initial = [
        x.new_zeros(directions, x.shape[1], width) if each is None else each.transpose(0, layout)
        for each in (hidden, memory)[: 1 + (node.op == "LSTM")]
    ]
    biases = x.new_zeros(directions, 2 * rows) if biases is None else biases
    default = next(cell for cell in _CELLS if cell[0] == node.op)[1:]

    def backwards(steps: Tensor) -> Tensor:
        return steps.flip(0) if lengths is None else reverse_sequence(steps, lengths)

    def forwards(at: int, steps: Tensor) -> list[Tensor]:
        """Every hidden state, and the last states, with the weights of direction `at`."""
        named = (activations or [])[at * len(default) :][: len(default)] or default
        cell, states = (node.op, *map(str.lower, named)), [each[at] for each in initial]
        if cell not in _CELLS:
            raise Unsupported(f"the activations {activations} are not supported")
        parameters = [
            torch.cat([each.chunk(len(order))[gate] for gate in order])
            for each in (weights[at], recurrences[at], *biases[at].chunk(2))
        ]
        if lengths is None and peepholes is None and (node.op != "GRU" or linear_before_reset):
            start = [each[None] for each in states] if node.op == "LSTM" else states[0][None]
            history, *last = _CELLS[cell](
                steps, start, parameters, True, 1, 0.0, False, False, False
            )
            return [history, *(each[0] for each in last)]
        own, (weight, bias) = None if peepholes is None else peepholes[at], parameters[1::2]

        def step(*values: Tensor) -> list[Tensor]:
            *old, projected, time = values
            new = _step(cell, projected, old, weight, bias, own, bool(linear_before_reset))
            is_on = torch.full((), True) if lengths is None else (time < lengths)[:, None]
            return [*(x.where(is_on, y) for x, y in zip(new, old)), new[0].where(is_on, 0)]

        given = [steps @ parameters[0].T + parameters[2], torch.arange(steps.shape[0])]
        *last, history = scan_op(step, states, given, ())
        return [history, *last]

    results = []
    for at in range(directions):
        is_reversed = at == 1 or direction == "reverse"
        history, *last = forwards(at, backwards(x) if is_reversed else x)
        results.append([backwards(history) if is_reversed else history, *last])
    histories, *finals = zip(*results)
    history = torch.stack(histories, 1)
    history = history.permute(2, 0, 1, 3) if layout else history
    return history, *(torch.stack(each, layout) for each in finals)
