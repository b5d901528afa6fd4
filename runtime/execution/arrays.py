"""Any library's tensors as the memory that kernels read and write."""

import functools
import math
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tvmcast.runtime.core.dtypes import DTYPES, ITEMSIZE
from tvmcast.runtime.errors import AllocationError, ArgumentError
from tvmcast.runtime.execution import dlpack, threads
from tvmcast.runtime.execution.gpu import driver, memory
from tvmcast.runtime.execution.gpu.tensor import GpuTensor, gpu_of

Tensor: TypeAlias = Any
"""One of PyTorch's, a NumPy array, or a `GpuTensor`. PyTorch may not be installed."""
Types: TypeAlias = tuple[tuple[Sequence[int], object], ...]

_DLPACK_CPU = 1


class Array(NamedTuple):
    values: Tensor
    dtype: str
    """NumPy has no bfloat16, so a NumPy array then holds its bits."""


def numpy_dtype(dtype: str) -> np.dtype:
    return np.dtype(DTYPES[dtype].numpy or dtype)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@functools.cache
def _dtype_name(dtype: object) -> str:
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def plain_types(values: Sequence[Any]) -> Types:
    """Each shape and dtype, if all are PyTorch's tensors that a CPU kernel reads as they lie."""
    torch, found = sys.modules.get("torch"), []
    for x in values:
        is_dense = torch and type(x) is torch.Tensor and x.layout is torch.strided
        if not (is_dense and x.is_cpu and not x.is_nested and x.is_contiguous() and not x.is_neg()):
            return ()
        found.append((x.shape, x.dtype))
    return tuple(found)


def _require_dense(tensor: Tensor, name: str, allows_gpu: bool) -> None:
    if not (tensor.is_cpu or (allows_gpu and tensor.is_cuda)):
        places = "cpu or cuda" if allows_gpu else "cpu"
        raise ArgumentError(f"argument '{name}': expected device {places}, got {tensor.device}")
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested:
        found = "a nested tensor" if tensor.is_nested else tensor.layout
        raise ArgumentError(f"argument '{name}': expected a dense tensor, got {found}")


def _from_dlpack(value: Any, name: str, allows_gpu: bool) -> Array:
    if allows_gpu and (gpu := gpu_of(value)):
        tensor = value if isinstance(value, GpuTensor) else GpuTensor.from_dlpack(value, gpu)
        return Array(tensor, tensor.dtype)
    try:
        return as_array(np.from_dlpack(value), name)
    except (RuntimeError, BufferError):
        if value.__dlpack_device__()[0] != _DLPACK_CPU:
            raise
    # NumPy refuses bfloat16.
    return Array(*dlpack.unpacked(value.__dlpack__()))


def as_array(value: Any, name: str, allows_gpu: bool = False) -> Array:
    """Wraps any tensor as an Array over the same memory."""
    if is_torch(value):
        _require_dense(value, name, allows_gpu)
        return Array(value, _dtype_name(value.dtype))
    if isinstance(value, Array):
        return value
    if isinstance(value, np.ndarray | np.generic):
        values, dtype = np.asarray(value), _dtype_name(value.dtype)
        bits = DTYPES[dtype].numpy if dtype in DTYPES else None
        return Array(values.view(bits) if bits else values, dtype)
    if not hasattr(value, "__dlpack__"):
        raise ArgumentError(f"argument '{name}': expected a tensor, got {type(value).__name__}")
    try:
        array = _from_dlpack(value, name, allows_gpu)
    except (RuntimeError, BufferError, TypeError, ValueError) as error:
        raise ArgumentError(f"argument '{name}': expected a dense CPU tensor: {error}") from None
    if isinstance(array.values, GpuTensor) and not array.values.is_contiguous():
        raise ArgumentError(f"argument '{name}': expected a contiguous tensor on the GPU")
    return array


def is_on_gpu(values: Tensor) -> bool:
    return isinstance(values, GpuTensor) or getattr(values, "is_cuda", False)


def gpu_holding(values: Tensor) -> driver.Gpu:
    if isinstance(values, GpuTensor):
        return values.gpu
    return driver.gpus(driver.pytorch_kind())[values.device.index]


def address(values: Tensor) -> int:
    if isinstance(values, np.ndarray):
        return values.ctypes.data
    if isinstance(values, GpuTensor):
        return values.address()
    return (
        driver.GpuAddress(values.data_ptr(), gpu_holding(values))
        if values.is_cuda
        else values.data_ptr()
    )


def strides(values: Tensor) -> Sequence[int]:
    """A tensor's strides, in elements."""
    if isinstance(values, np.ndarray):
        return [step // values.itemsize for step in values.strides]
    return values.strides if isinstance(values, GpuTensor) else values.stride()


def as_bytes(values: Tensor) -> np.ndarray:
    """Views a tensor's memory as bytes, for finding overlaps. A GPU's is never read."""
    if isinstance(values, np.ndarray):
        return values
    size = values.itemsize
    layout = {"shape": (*values.shape, size), "typestr": "|u1", "version": 3}
    steps = (*(step * size for step in strides(values)), 1)
    interface = {**layout, "strides": steps, "data": (values.data_ptr() or 1, True)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))


def span(values: Tensor) -> tuple[int, int]:
    """The address of its first byte, and the one after its last."""
    if is_torch(values) and values.is_contiguous():
        return (start := values.data_ptr()), start + values.nbytes
    raw = as_bytes(values)
    reaches = [max(size - 1, 0) * step for size, step in zip(raw.shape, raw.strides)]
    start = raw.ctypes.data + sum(min(reach, 0) for reach in reaches)
    return start, start + sum(map(abs, reaches)) + raw.itemsize


def empty(shape: Sequence[int], dtype: str, like: Tensor) -> Tensor:
    """Row-major memory from the library of `like`, and on its device."""
    if isinstance(like, GpuTensor):
        return GpuTensor.empty(shape, dtype, like.gpu)
    try:
        if isinstance(like, np.ndarray):
            return np.empty(shape, numpy_dtype(dtype))
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, dtype), device=like.device)
    except (MemoryError, ValueError, RuntimeError) as error:
        nbytes = math.prod(shape) * ITEMSIZE[dtype]
        raise AllocationError(
            f"cannot allocate {nbytes:,} bytes for shape {tuple(shape)}"
        ) from error


def _copy(target: Tensor, source: Tensor) -> None:
    """Copies a tensor. In a forked child, `copy_` would wait for ever for its parent's threads."""
    target, source, torch = target.detach(), source.detach(), sys.modules["torch"]
    if threads.was_forked() and target.is_cpu and not (target.is_neg() or source.is_neg()):
        to, of = (x.view(torch.int16) if x.dtype is torch.bfloat16 else x for x in (target, source))
        np.copyto(to.numpy(), of.numpy())
        torch.autograd.graph.increment_version(target)
    else:
        target.copy_(source)


def dense(values: Tensor, dtype: str | None = None) -> Tensor:
    """Row-major, aligned, and in this machine's byte order. It is converted if `dtype` is given."""
    if isinstance(values, np.ndarray):
        return np.require(values, dtype or values.dtype.newbyteorder("="), ["C", "A"])
    if not is_torch(values) or (values.is_contiguous() and not values.is_neg() and not dtype):
        return values
    result = empty(values.shape, dtype or _dtype_name(values.dtype), values)
    _copy(result, values)
    return result


def _copy_to_gpu(target: GpuTensor, source: Tensor) -> None:
    gpu, nbytes = target.gpu, math.prod(target.shape) * target.itemsize
    if not is_on_gpu(source):
        memory.transfer(gpu, "upload", target.address(), address(source), nbytes)
    elif nbytes:
        memory.copy(gpu, target.address(), address(source), nbytes)


def is_writable(values: Tensor) -> bool:
    return values.flags.writeable if isinstance(values, np.ndarray) else True


def write(target: Tensor, values: Tensor) -> None:
    """Stores `values` in `target`, which they may already be. On the host they share a library."""
    if not is_torch(target):
        if target is values:
            return
        if isinstance(target, GpuTensor):
            _copy_to_gpu(target, values)
        else:
            target[...] = values
    elif target is values:
        sys.modules["torch"].autograd.graph.increment_version(target)
    else:
        _copy(target, values)


def zeros(shape: Sequence[int], dtype: str, like: Tensor) -> Tensor:
    values = np.zeros(shape, numpy_dtype(dtype))
    if isinstance(like, GpuTensor):
        return GpuTensor.uploaded(values, dtype, like.gpu)
    return to_torch(Array(values, dtype)).to(like.device) if is_torch(like) else values


def on_host(values: Tensor) -> Tensor:
    return values.numpy() if isinstance(values, GpuTensor) else values


def to_numpy(array: Array) -> Tensor:
    """Converts to NumPy, with bfloat16 as float32. What is on a GPU stays there."""
    if array.dtype != "bfloat16" or is_on_gpu(array.values):
        return array.values
    return np.asarray(array.values.astype("int32") << 16).view("float32")


def to_torch(array: Array) -> Tensor:
    torch, values = sys.modules["torch"], array.values
    if not isinstance(values, np.ndarray):
        return values if is_torch(values) else torch.from_dlpack(values)
    native = np.require(values, values.dtype.newbyteorder("="), ["A", "W"])
    ordered = native.copy() if min(native.strides, default=0) < 0 else native
    return torch.from_numpy(ordered).view(getattr(torch, array.dtype))
