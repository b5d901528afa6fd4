"""Packed sequences. Their lengths become positions on the host, which are inputs of the graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tvmcast.runtime.errors import ArgumentError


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


def pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, total_length: int
) -> tuple[Tensor, Tensor]:
    present = _presence(data, batch_sizes)
    steps, batch = present.shape
    if 0 < total_length < steps:
        raise ArgumentError(f"total_length is {total_length}, but a sequence has {steps} steps")
    positions = present.flatten().nonzero()[:, 0]
    padded = _spread(data, positions, (max(steps, total_length), batch), padding)
    return padded.transpose(0, 1) if batch_first else padded, present.sum(0)


class Steps:
    """Lays out packed rows for recurrent layers: reversed or not, each is padded at its end."""

    def __init__(self, data: Tensor, batch_sizes: Tensor) -> None:
        present = _presence(data, batch_sizes)
        (step, sequence), lengths = present.nonzero().T, present.sum(0)
        self._grid, self.batch = present.shape, present.shape[1]
        self._orders = [x * self.batch + sequence for x in (step, lengths[sequence] - 1 - step)]
        self._ends = (lengths - 1) * self.batch + torch.arange(self.batch, device="cpu")

    def to_steps(self, rows: Tensor, reverse: int) -> Tensor:
        return _spread(rows, self._orders[reverse], self._grid)

    def from_steps(self, steps: Tensor, reverse: int) -> Tensor:
        return _rows(steps.flatten(0, 1), self._orders[reverse])

    def final(self, steps: Tensor, last: Tensor) -> Tensor:
        return _rows(steps.flatten(0, 1), self._ends)
