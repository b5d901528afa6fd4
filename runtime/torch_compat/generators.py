"""`torch.Generator("tvm")`, which PyTorch offers only to a device that is written in C++.

Such a generator is a CPU one that names the device. The CPU's kernels therefore refuse it.
"""

import ctypes
from typing import Any

import torch

from tvmcast.runtime.errors import DeviceError

_WORD = ctypes.sizeof(ctypes.c_void_p)
_FLAGS_WORD, _IMMUTABLE = 21, 1 << 8
"""Where a Python type has its flags, and the one that forbids setting its attributes."""
_NEW_SLOT = 65
_LONGEST_HEAD = 16
_CPU, _OURS = b"\x00\xff", b"\x14\x00"
"""A c10::Device: its type and its index."""


def _moved_to_device(generator: Any) -> torch.Generator:
    """Rewrites a CPU generator's device, which is the word before its dispatch keys in C++."""
    words = (ctypes.c_void_p * _LONGEST_HEAD).from_address(generator._cdata)
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU).raw_repr()
    for at in range(1, _LONGEST_HEAD):
        device = (ctypes.c_char * 2).from_buffer(words, (at - 1) * _WORD)
        if words[at] == keys and device.raw == _CPU:
            device.raw = _OURS
            return generator
    raise DeviceError("this build of PyTorch cannot make a generator for the tvm device")


def _restored(state: torch.Tensor) -> torch.Generator:
    return torch.Generator("tvm").set_state(state.cpu())


def allow_on_device() -> None:
    kind: Any = torch.Generator
    slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    construct = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 4)(
        slot(("PyType_GetSlot", ctypes.pythonapi))(kind, _NEW_SLOT)
    )
    stock_clone, stock_reduce = kind.clone_state, kind.__reduce__

    def create(cls: type, device: Any = "cpu") -> torch.Generator:
        if device is None or (named := torch.device(device)).type != "tvm":
            return construct(cls, (device,), {})
        if named.index:
            raise DeviceError(f"invalid device ordinal: {named} does not exist, only tvm:0 does")
        return _moved_to_device(construct(cls, ("cpu",), {}))

    def clone_state(self: torch.Generator) -> torch.Generator:
        return _restored(self.get_state()) if self.device.type == "tvm" else stock_clone(self)

    def reduce(self: torch.Generator) -> object:
        return (_restored, (self.get_state(),)) if self.device.type == "tvm" else stock_reduce(self)

    flags = ctypes.c_ulong.from_address(id(kind) + _FLAGS_WORD * _WORD)
    if flags.value != kind.__flags__:
        return
    flags.value &= ~_IMMUTABLE
    kind.__new__, kind.clone_state, kind.__reduce__ = staticmethod(create), clone_state, reduce
    flags.value |= _IMMUTABLE
