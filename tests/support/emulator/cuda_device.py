"""Gives PyTorch's CPU build a "cuda" device over the emulator's memory, for a whole process.

Its tensors are plain ones, so models move to it and are traced as on a GPU. Ops run as the CPU's.
"""

import ctypes
import functools
import subprocess
import tempfile
import types
from pathlib import Path

import numpy as np
import torch
from torch.utils import _pytree as pytree

import emulator
from emulator import pytorch

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ONLY_METADATA = ("as_strided", "view", "_reshape_alias", "unfold", "set_", "is_set_to", "resize_")
_COMPOSITES = ("arange", "convolution", "copy_")
"""These would otherwise look for kernels that only a CUDA build has."""
_library = torch.library.Library("aten", "IMPL")


def _on_host(x):
    """The same memory. Reading its address leaves a copy-on-write mark alone."""
    if not x.is_cuda:
        return x
    start = x.const_data_ptr() - x.storage_offset() * x.itemsize
    if not x.numel():
        return torch.empty(x.shape, dtype=x.dtype)
    memory = (ctypes.c_ubyte * x.untyped_storage().nbytes()).from_address(start)
    raw = torch.from_numpy(np.ctypeslib.as_array(memory))
    return raw.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def _on_gpu(x):
    result = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0")
    ctypes.memmove(result.data_ptr(), x.data_ptr(), result.untyped_storage().nbytes())
    return result


def _as_on_the_cpu(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    if name in _ONLY_METADATA:
        return op.redispatch(_CPU, *args, **kwargs)
    given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if "index" not in name and name != "copy_" and any(x.is_cpu and x.ndim for x in given):
        raise RuntimeError(f"{op} expected all tensors to be on the same device")
    if "out" in kwargs and not kwargs["out"].numel():
        plain = op.overloadpacket(*args, **{k: x for k, x in kwargs.items() if k != "out"})
        return kwargs["out"].resize_(plain.shape).copy_(plain)
    if name == "histc" and not args[0].is_floating_point():
        return op(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    twins = {id(x): _on_host(x) for x in given}
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: twins[id(x)], (args, kwargs))
    results = op(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
    written = {id(twins[id(x)]): x for x in given}

    def result(x):
        if id(x) not in written:
            return _on_gpu(x)
        # To ask for a writable pointer is what makes a write known.
        written[id(x)].data_ptr()
        return written[id(x)]

    return pytree.tree_map_only(torch.Tensor, result, results)


def _load_allocator():
    root, source = Path(torch.__file__).parent, emulator.HERE / "cuda_device.cpp"
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
        library = f"{folder}/device.so"
        subprocess.run(["g++", *flags, source, "-lc10", "-ltorch_cpu", "-o", library], check=True)
        ctypes.CDLL(library)


def install(target, monkeypatch):
    emulator.stand_in_for(target, monkeypatch)
    _load_allocator()
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in (x for x in torch._C._dispatch_get_all_op_names() if x.startswith("aten::")):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if (has_kernel(name, "CPU") or packet in _COMPOSITES) and not has_kernel(name, "CUDA"):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            _library.impl(op, functools.partial(_as_on_the_cpu, op), "CUDA")
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    properties = types.SimpleNamespace(major=9, minor=0, memory_clock_rate=1, memory_bus_width=8)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: properties)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    # Python cannot make a storage there.
    stock = torch.Tensor.__deepcopy__
    monkeypatch.setattr(
        torch.Tensor, "__deepcopy__", lambda x, memo: x.clone() if x.is_cuda else stock(x, memo)
    )
    pytorch.stand_in_for_the_runtime(monkeypatch, target[:4])
