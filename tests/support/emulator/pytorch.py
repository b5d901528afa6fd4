"""Stands in for PyTorch's CUDA tensors, streams and allocator, which its CPU build lacks."""

import ctypes
import math
import types

import torch

import emulator


def allocate(nbytes, index, stream=None):
    emulator.install().emulator_allocate(
        ctypes.byref(address := ctypes.c_void_p()), ctypes.c_size_t(nbytes), index
    )
    return address.value


class _OnGpu(torch.Tensor):
    """A CPU tensor over the emulator's memory, which says that it is on a GPU."""

    is_cuda, is_cpu = True, False

    def cpu(self):
        return self.as_subclass(torch.Tensor).clone()


_KINDS = [type("OnGpu", (_OnGpu,), {"device": torch.device("cuda", at)}) for at in range(2)]


def _empty(shape, dtype, index):
    nbytes = math.prod(shape) * dtype.itemsize
    memory = (ctypes.c_char * (nbytes + 1)).from_address(allocate(nbytes + 1, index))
    raw = torch.frombuffer(memory, dtype=torch.uint8)[:nbytes]
    return raw.view(dtype).view(shape).as_subclass(_KINDS[index])


def to_gpu(tensor, index=0):
    return _empty(tensor.shape, tensor.dtype, index).copy_(tensor)


def install(monkeypatch, kind):
    """Gives the current stream, whose `cuda_stream` a test may set."""
    stock = torch.empty

    def empty(*sizes, **options):
        if getattr(device := options.get("device"), "type", None) != "cuda":
            return stock(*sizes, **options)
        shape = sizes if isinstance(sizes[0], int) else sizes[0]
        return _empty(tuple(shape), options.get("dtype", torch.float32), device.index)

    monkeypatch.setattr(torch, "empty", empty)
    return stand_in_for_the_runtime(monkeypatch, kind)


def stand_in_for_the_runtime(monkeypatch, kind):
    stream = types.SimpleNamespace(cuda_stream=0)
    monkeypatch.setattr(torch.version, "hip", "6.3" if kind == "rocm" else None)
    for name, function in {
        "is_initialized": lambda: True,
        "current_device": lambda: 0,
        "current_stream": lambda _: stream,
        "caching_allocator_alloc": allocate,
        "caching_allocator_delete": lambda _: None,
        "empty_cache": lambda: None,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    return stream
