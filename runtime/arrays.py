"""Any library's tensors as NumPy arrays over the same memory, and back."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tvmcast.runtime.errors import AllocationError, ArgumentError
from tvmcast.runtime.symbolic import Shape, evaluate


class Array(NamedTuple):
    values: np.ndarray
    dtype: str
    """NumPy has no bfloat16, so `values` then holds its bits."""


def numpy_dtype(dtype: str) -> np.dtype:
    return np.dtype("int16" if dtype == "bfloat16" else dtype)


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any, name: str) -> Array:
    if isinstance(value, Array):
        return value
    if isinstance(value, np.ndarray | np.generic):
        values, dtype = np.asarray(value), value.dtype.name
        return Array(values.view("int16") if dtype == "bfloat16" else values, dtype)
    if not hasattr(value, "__dlpack__"):
        raise ArgumentError(f"argument '{name}': expected a tensor, got {type(value).__name__}")
    try:
        if not is_torch(value):
            return as_array(np.from_dlpack(value), name)
        tensor, dtype = value.detach().resolve_neg(), str(value.dtype).removeprefix("torch.")
        bits = tensor.view(sys.modules["torch"].int16) if dtype == "bfloat16" else tensor
        return Array(bits.numpy(), dtype)
    except (RuntimeError, BufferError, TypeError) as error:
        raise ArgumentError(f"argument '{name}': expected a dense CPU tensor: {error}") from None


def dense(array: Array) -> np.ndarray:
    """Row-major, aligned, and in this machine's byte order."""
    return np.require(array.values, numpy_dtype(array.dtype), ["C", "A"])


def empty(symbolic: Shape, dtype: str, sizes: Mapping[str, int]) -> Array:
    shape = [evaluate(size, sizes) for size in symbolic]
    try:
        return Array(np.empty(shape, numpy_dtype(dtype)), dtype)
    except (MemoryError, ValueError) as error:
        raise AllocationError(f"cannot allocate shape {tuple(shape)}: {error}") from None


def to_numpy(array: Array) -> np.ndarray:
    """bfloat16 becomes float32."""
    if array.dtype != "bfloat16":
        return array.values
    return np.asarray(array.values.astype("int32") << 16).view("float32")


def to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    return torch.from_numpy(array.values).view(getattr(torch, array.dtype))
