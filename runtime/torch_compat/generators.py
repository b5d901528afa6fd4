"""`torch.Generator("tvm")`, which PyTorch offers only to a device that is written in C++.

Such a generator is a CPU one that names the device. The CPU's kernels therefore refuse it.
"""

import ctypes
from typing import Any

import torch

from tvmcast.runtime.errors import DeviceError
from tvmcast.runtime.torch_compat import native_types
from tvmcast.runtime.torch_compat.naming import device_name

_LONGEST_HEAD = 16
_CPU, _OURS = b"\x00\xff", b"\x14\x00"
"""A c10::Device: its type and its index."""


def _moved_to_device(generator: Any) -> torch.Generator:
    """Rewrites a CPU generator's device, which is the word before its dispatch keys in C++."""
    words = (ctypes.c_void_p * _LONGEST_HEAD).from_address(generator._cdata)
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU).raw_repr()
    for at in range(1, _LONGEST_HEAD):
        device = (ctypes.c_char * 2).from_buffer(words, (at - 1) * native_types.WORD)
        if words[at] == keys and device.raw == _CPU:
            device.raw = _OURS
            return generator
    raise DeviceError("this build of PyTorch cannot make a generator for the device")


def _restored(state: torch.Tensor) -> torch.Generator:
    return torch.Generator(device_name()).set_state(state.cpu())


def allow_on_device() -> None:
    kind: Any = torch.Generator
    construct = native_types.constructor(kind)
    stock_clone, stock_reduce = kind.clone_state, kind.__reduce__

    def create(cls: type, device: Any = "cpu") -> torch.Generator:
        if device is None or (named := torch.device(device)).type != device_name():
            return construct(cls, (device,), {})
        if named.index:
            raise DeviceError(
                f"invalid device ordinal: {named} does not exist, only {named.type}:0 does"
            )
        return _moved_to_device(construct(cls, ("cpu",), {}))

    def clone_state(self: torch.Generator) -> torch.Generator:
        return (
            _restored(self.get_state()) if self.device.type == device_name() else stock_clone(self)
        )

    def reduce(self: torch.Generator) -> object:
        return (
            (_restored, (self.get_state(),))
            if self.device.type == device_name()
            else stock_reduce(self)
        )

    native_types.set_methods(
        kind, __new__=staticmethod(create), clone_state=clone_state, __reduce__=reduce
    )
