"""Packed sequences. Their lengths become positions on the host, which are inputs of the graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tvmcast.runtime.device import recurrent_layer
from tvmcast.runtime.device.schemas import Op
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.torch_compat import DispatchKey, dispatcher

aten = torch.ops.aten


def _counts(name: str, counts: Tensor) -> Tensor:
    if not counts.is_cpu or counts.ndim != 1 or counts.dtype is not torch.int64:
        raise ArgumentError(f"'{name}' argument should be a 1D CPU int64 tensor")
    if not len(counts) or counts.min() < 1:
        raise ArgumentError(f"all of '{name}' have to be greater than 0")
    if (counts.diff() > 0).any():
        raise ArgumentError(
            f"'{name}' must be sorted in decreasing order; pack with enforce_sorted=False"
        )
    return counts


def _length_mask(counts: Tensor) -> Tensor:
    """For each count, a row that starts with that many True."""
    return torch.arange(int(counts[0]), device="cpu") < counts[:, None]


def _presence(data: Tensor, batch_sizes: Tensor) -> Tensor:
    """Whether each [step, sequence] has a row in `data`."""
    if _counts("batch_sizes", batch_sizes).sum() != len(data):
        raise ArgumentError(f"'batch_sizes' must add up to the {len(data)} rows of the data")
    return _length_mask(batch_sizes)


def _rows(x: Tensor, positions: Tensor) -> Tensor:
    return x.index_select(0, positions.flatten().to(x.device)).unflatten(0, positions.shape)


def _spread(data: Tensor, positions: Tensor, grid: Sequence[int], padding: float = 0) -> Tensor:
    padded = data.new_full((grid[0] * grid[1], *data.shape[1:]), padding)
    return padded.index_copy(0, positions.to(data.device), data).unflatten(0, grid)


def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    if x.ndim < 2 or not x.numel():
        raise ArgumentError("Cannot pack empty tensors, or those without a batch")
    x = x.transpose(0, 1) if batch_first else x
    if len(_counts("lengths", lengths)) != x.shape[1] or lengths[0] > x.shape[0]:
        raise ArgumentError(f"expected {x.shape[1]} lengths of at most {x.shape[0]}, got {lengths}")
    present = _length_mask(lengths).T
    return _rows(x.flatten(0, 1), present.flatten().nonzero()[:, 0]), present.sum(1)


def _pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, total_length: int
) -> tuple[Tensor, Tensor]:
    present = _presence(data, batch_sizes)
    steps, batch = present.shape
    if 0 < total_length < steps:
        raise ArgumentError(f"total_length is {total_length}, but a sequence has {steps} steps")
    positions = present.flatten().nonzero()[:, 0]
    padded = _spread(data, positions, (max(steps, total_length), batch), padding)
    return padded.transpose(0, 1) if batch_first else padded, present.sum(0)


def _layers(op: Op, /, *args: Any) -> tuple[Tensor, ...]:
    """Runs recurrent layers with each sequence, reversed or not, padded only at its end."""
    data, batch_sizes, initial, parameters, has_bias, layers, dropout, train, bidirectional = args
    cell, directions, each = op.overloadpacket.__name__, 1 + bidirectional, 2 + 2 * has_bias
    if len(parameters) != layers * directions * each:
        return dispatcher.run_kernel(op, DispatchKey.CompositeImplicitAutograd, *args)
    present = _presence(data, batch_sizes)
    (step, sequence), lengths, batch = present.nonzero().T, present.sum(0), present.shape[1]
    orders = step * batch + sequence, (lengths[sequence] - 1 - step) * batch + sequence
    ends = lengths * batch + torch.arange(batch, device="cpu")
    states = torch.stack([initial] if isinstance(initial, Tensor) else initial, 1)
    if states.shape != (layers * directions, 1 + (cell == "lstm"), batch, parameters[1].shape[1]):
        raise ArgumentError(f"the hidden state does not fit these layers and {batch} sequences")
    finals = []
    for layer in range(layers):
        data = torch.dropout(data, dropout, train) if layer else data
        outputs = []
        for number, order in enumerate(orders[:directions], layer * directions):
            input_weight, weight, *biases = parameters[number * each :][:each]
            biases = biases or [weight.new_zeros(len(weight))] * 2
            projected = torch.nn.functional.linear(data, input_weight, biases[0])
            inputs = _spread(projected, order, present.shape)
            history = recurrent_layer.history(cell, inputs, weight, biases[1], states[number])
            outputs.append(_rows(history[0].flatten(0, 1), order + batch))
            finals.append(history.flatten(1, 2).index_select(1, ends.to(data.device)))
        data = torch.cat(outputs, 1)
    return data, *(torch.stack(state) for state in zip(*finals))


KERNELS: dict[Op, Callable[..., object]] = {
    aten._pad_packed_sequence.default: _pad,
    **{
        op: functools.partial(_layers, op)
        for op in (aten.lstm.data, aten.gru.data, aten.rnn_tanh.data, aten.rnn_relu.data)
    },
}
