"""A PyTorch op for a matmul whose rows each name their weights.

It has a lowering. The kernels here are for where a traced graph runs in PyTorch, as in a fit.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def _by_expert(ids: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    for expert in ids.unique().tolist():
        rows, choices = (ids == expert).nonzero(as_tuple=True)
        yield expert, rows, choices


@torch.library.custom_op("tvmcast::expert_matmul", mutates_args=())
def expert_matmul(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """[rows, K] by the [K, N] `weights` that `ids` [rows, choices] name, to [rows, choices, N]."""
    result = _result_like(x, weights, ids)
    for expert, rows, choices in _by_expert(ids):
        result[rows, choices] = (x[rows] @ weights[expert]).to(x.dtype)
    return result


def _result_like(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    return x.new_empty(*ids.shape, weights.shape[2])


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
    x, weights, ids = ctx.saved_tensors
    of_x, of_weights = torch.zeros_like(x), torch.zeros_like(weights)
    for expert, rows, choices in _by_expert(ids):
        of_x.index_add_(0, rows, gradient[rows, choices] @ weights[expert].T)
        of_weights[expert] = x[rows].T @ gradient[rows, choices]
    return of_x, of_weights, None


expert_matmul.register_fake(_result_like)
expert_matmul.register_autograd(_gradients, setup_context=_save)
