"""`tvmcast.device`, `tvmcast.sync` and `tvmcast.pending`."""

import threading

import torch
import tvm

from tvmcast.compiler.backends import support, targets
from tvmcast.compiler.backends.gpu import GpuTarget
from tvmcast.compiler.frontends.torch.cpu_device import CpuBackend
from tvmcast.compiler.frontends.torch.dynamo import default_backend
from tvmcast.compiler.frontends.torch.gpu_device import GpuBackend
from tvmcast.reports.pending import PendingGraph
from tvmcast.runtime.device import backend, registration, trace
from tvmcast.runtime.device.nodes import Shape, in_order
from tvmcast.runtime.device.schemas import is_on_device
from tvmcast.runtime.device.storage import Pending, storage_of
from tvmcast.runtime.errors import ArgumentError, DeviceError
from tvmcast.runtime.torch_compat.naming import device_name

_lock = threading.Lock()


def device(
    target: str | tvm.target.Target | None = None, *, name: str | None = None
) -> torch.device:
    """The device. The first call registers it with PyTorch, and picks its hardware and name."""
    with _lock:
        name = device_name() if name is None else name
        chosen = targets.resolve(target or "llvm")
        if not backend.is_set():
            chosen.require_runnable()
            hardware = GpuBackend(chosen) if isinstance(chosen, GpuTarget) else CpuBackend(chosen)
            registration.register(hardware, name, support.device_identity(), default_backend)
        elif name != device_name():
            raise DeviceError(
                f"the device is already named {device_name()!r}, for the whole process"
            )
        elif target is not None and chosen.name != (first := backend.current().device.target):
            raise DeviceError(f"the {name} device already runs on {first}, for the whole process")
    return torch.device(name, 0)


def sync() -> None:
    """Runs all the work that is pending on the device."""
    if backend.is_set():
        trace.sync("tvmcast.sync() was called")


def pending(tensor: torch.Tensor) -> PendingGraph:
    """The ops that a device tensor is waiting for. Showing them runs nothing."""
    if not (isinstance(tensor, torch.Tensor) and backend.is_set() and is_on_device(tensor)):
        raise ArgumentError(f"expected a tensor on the {device_name()} device")
    with trace.lock:
        content = storage_of(tensor).content
    order = in_order([content.node] if isinstance(content, Pending) else [])
    rows = []
    for node, at in order.items():
        op, operands = node.origin.op or node.signature.op, (f"%{order[x]}" for x in node.operands)
        dtype, _, sizes = (
            repr(node.shape).partition("[") if isinstance(node.shape, Shape) else ("", "", "]")
        )
        call = f"%{at} = {getattr(op, '__name__', op)}({', '.join(operands)})"
        rows.append((call, dtype, f"[{sizes}", str(node.origin._replace(op="")).strip()))
    return PendingGraph(tuple(rows))
