"""A tensor on a GPU that needs no library: one that came by DLPack, or a result, state or cache."""

import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.execution import dlpack
from tvmcast.runtime.execution.gpu import driver, memory

_KINDS = {vendor.dlpack_type: kind for kind, vendor in driver.VENDORS.items()}
_NO_WAIT, _CUDA_DEFAULT_STREAM = -1, 1
"""Two of DLPack's names for streams."""


def gpu_of(value: Any) -> driver.Gpu | None:
    code, index = value.__dlpack_device__()
    return driver.gpus(_KINDS[code])[index] if code in _KINDS else None


class _Loan:
    """Lives for as long as any view of another library's tensor does."""


class GpuTensor:
    def __init__(self, phantom: np.ndarray, dtype: str, gpu: driver.Gpu, stream: int) -> None:
        self._phantom = phantom
        """Has the layout and keeps the memory alive. Its elements must never be read."""
        self.dtype, self.gpu, self._stream = dtype, gpu, stream
        self.shape, self.itemsize = phantom.shape, phantom.itemsize
        self.strides = tuple(step // phantom.itemsize for step in phantom.strides)

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: str, gpu: driver.Gpu) -> Self:
        block = memory.Block(gpu, math.prod(shape) * ITEMSIZE[dtype])
        phantom = dlpack.array_at(block.address, shape, None, dtype, block)
        return cls(phantom, dtype, gpu, gpu.callers_stream())

    @classmethod
    def uploaded(cls, values: np.ndarray, dtype: str, gpu: driver.Gpu) -> Self:
        tensor = cls.empty(values.shape, dtype, gpu)
        memory.transfer(gpu, "upload", tensor.data_ptr(), values.ctypes.data, values.nbytes)
        return tensor

    @classmethod
    def from_dlpack(cls, value: Any, gpu: driver.Gpu) -> Self:
        """Takes another library's tensor, for which the caller's stream then waits."""
        stream = gpu.callers_stream()
        named = stream or (_CUDA_DEFAULT_STREAM if gpu.kind == "cuda" else 0)
        lent, dtype = dlpack.unpacked(value.__dlpack__(stream=named))
        # Its library may reuse the memory as soon as it has it back, while our kernels are queued.
        weakref.finalize(loan := _Loan(), gpu.retire, lambda: lent).atexit = False
        strides = [step // lent.itemsize for step in lent.strides]
        return cls(
            dlpack.array_at(lent.ctypes.data, lent.shape, strides, dtype, loan), dtype, gpu, stream
        )

    def data_ptr(self) -> int:
        return self._phantom.ctypes.data

    def is_contiguous(self) -> bool:
        return self._phantom.flags.c_contiguous

    def _ready_on(self, stream: int) -> None:
        if stream != self._stream:
            with self.gpu.in_use():
                if not self.gpu.is_capturing(stream):
                    self.gpu.order(self._stream, stream)

    def address(self) -> driver.GpuAddress:
        """For use on the caller's stream, which waits for the one that used it last."""
        self._ready_on(stream := self.gpu.callers_stream())
        self._stream = stream
        return driver.GpuAddress(self.data_ptr(), self.gpu)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.gpu.vendor.dlpack_type, self.gpu.index

    def __dlpack__(self, *, stream: int | None = None, **options: object) -> object:
        if options.get("copy") or options.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError("a tensor on the GPU is only handed over where it is")
        if stream != _NO_WAIT:
            self._ready_on(0 if stream in (None, _CUDA_DEFAULT_STREAM) else stream or 0)
        return dlpack.packed(self._phantom, self.dtype, self.__dlpack_device__())

    def numpy(self) -> np.ndarray:
        """A copy on the host. bfloat16 comes as its bits."""
        if not self.is_contiguous():
            return np.stack([row.numpy() for row in self])
        result = np.empty(self.shape, self._phantom.dtype)
        memory.transfer(self.gpu, "download", result.ctypes.data, self.address(), result.nbytes)
        return result

    def __getitem__(self, index: Any) -> Self:
        parts = [x for x in (index if isinstance(index, tuple) else (index,)) if x is not ...]
        if index is not ... and not all(isinstance(x, int | slice) for x in np.index_exp[index]):
            raise TypeError("a tensor on the GPU takes only integers and slices as indices")
        return type(self)(self._phantom[(*parts, ...)], self.dtype, self.gpu, self._stream)

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(self.shape[0]))

    def __setitem__(self, index: Any, source: "GpuTensor | int") -> None:
        self.address()
        target = self[index]
        if isinstance(source, int):
            filled = np.full(target.shape, source, self._phantom.dtype)
            source = self.uploaded(filled, self.dtype, self.gpu)
        if (target.shape, target.dtype, target.gpu) != (source.shape, source.dtype, source.gpu):
            raise ValueError(f"cannot copy {source} into {target}")
        if not (target.is_contiguous() and source.is_contiguous()):
            for row, values in zip(target, source):
                row[...] = values
        elif nbytes := target._phantom.nbytes:
            memory.copy(self.gpu, target.address(), source.address(), nbytes)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self.gpu}>"
