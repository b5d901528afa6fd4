"""PyTorch tensors as the memory that kernels read and write."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from tvmcast.runtime.errors import AllocationError


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` in the row-major form that kernels read."""
    if tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return allocate(tensor.shape, tensor.dtype).copy_(tensor.detach())


def allocate(
    shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None
) -> torch.Tensor:
    """Row-major memory of `shape`, whose axes are the tensor's in `order`."""
    try:
        if order is not None:
            sizes = [shape[order.index(axis)] for axis in range(len(order))]
            return torch.empty_permuted(sizes, order, dtype=dtype, device="cpu")
        return torch.empty(shape, dtype=dtype, device="cpu")
    except RuntimeError as error:
        size = math.prod(shape) * dtype.itemsize
        raise AllocationError(f"cannot allocate {size:,} bytes for shape {tuple(shape)}") from error


def as_bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().resolve_neg().unsqueeze(-1).view(torch.uint8).numpy()
