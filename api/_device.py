"""`tvmcast.device` and `tvmcast.sync`."""

import threading

import torch
import tvm

from tvmcast._backend import CpuBackend
from tvmcast.compiler import support, targets
from tvmcast.runtime.device import backend, registration, trace
from tvmcast.runtime.errors import DeviceError

_lock = threading.Lock()


def device(target: str | tvm.target.Target | None = None) -> torch.device:
    """The "tvm" device. The first call registers it with PyTorch, and picks its hardware."""
    with _lock:
        chosen = targets.resolve(target or "llvm")
        if not backend.is_set():
            chosen.require_runnable()
            registration.register(CpuBackend(chosen), support.device_identity())
        elif target is not None and chosen.name != (first := backend.current().device.target):
            raise DeviceError(f"the tvm device already runs on {first}, for the whole process")
    return torch.device("tvm", 0)


def sync() -> None:
    """Runs all the work that is pending on the device."""
    if backend.is_set():
        trace.sync("tvmcast.sync() was called")
