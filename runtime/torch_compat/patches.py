"""Patches the places where PyTorch assumes that a device is written in C++.

docs/device.md lists them for users.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from tvmcast.runtime.core import versions
from tvmcast.runtime.errors import DeviceError
from tvmcast.runtime.torch_compat.dispatcher import is_called_by_autograd
from tvmcast.runtime.torch_compat.naming import device_name

Grow = Callable[[torch.UntypedStorage, int], None]
AroundBackward = Callable[[Any], contextlib.AbstractContextManager[None]]

_PRIVATE_USE_1 = 20
# The methods of c10's DeviceGuardImplInterface that return the type, the device or its stream.
_IDENTITY_METHODS = (0, 1, 2, 5, 6, 7, 8, 9)
# The method of ATen's AcceleratorHooksInterface that returns the allocator of pinned memory.
_PINNED_ALLOCATOR_METHOD = 12
_TABLE_HEAD, _TABLE_LENGTH = 2, 32
_MEMORY_FUNCTIONS = """empty_cache get_memory_info memory_stats reset_accumulated_memory_stats
    reset_peak_memory_stats"""


def _replace_methods(instance: int, replacements: dict[int, int]) -> None:
    """Gives the C++ object at an address its own table of virtual methods, with some replaced."""
    methods = ctypes.c_void_p.from_address(instance)
    head = _TABLE_HEAD * ctypes.sizeof(ctypes.c_void_p)
    kind = ctypes.c_void_p * (_TABLE_HEAD + _TABLE_LENGTH)
    table = kind(*kind.from_address((methods.value or 0) - head))
    for method, function in replacements.items():
        table[_TABLE_HEAD + method] = function
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))
    methods.value = ctypes.addressof(table) + head


def _make_guard_native(identity: int) -> None:
    """Answers the device guard's questions with the native function `identity`. Asking Python
    from a destructor, while an exception unwinds, would abort the process."""
    registry = (ctypes.c_void_p * (_PRIVATE_USE_1 + 1)).in_dll(
        ctypes.CDLL("libc10.so"), "_ZN3c104impl26device_guard_impl_registryE"
    )
    _replace_methods(registry[_PRIVATE_USE_1] or 0, dict.fromkeys(_IDENTITY_METHODS, identity))


def _run_backward_on_the_calling_thread(around: AroundBackward) -> None:
    """Avoids autograd's device threads, which may have started before this device existed."""
    run = torch.autograd.graph._engine_run_backward

    @functools.wraps(run)
    def run_here(t_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False), around(t_outputs):
            return run(t_outputs, *args, **kwargs)

    torch.autograd._engine_run_backward = torch.autograd.graph._engine_run_backward = run_here


def _allocate_storages_through_tensors(grow: Grow) -> None:
    """Replaces the methods of `UntypedStorage` that need a C++ allocator, as there is none."""
    kind, base = torch.UntypedStorage, torch._C.StorageBase

    def create(cls: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if device is None or torch.device(device).type != device_name():
            placed = kwargs if device is None else {**kwargs, "device": device}
            return base.__new__(cls, *args, **placed)
        (content,) = (*args, *kwargs.values()) or (0,)
        make = torch.empty if isinstance(content, int) else torch.tensor
        return make(content, dtype=torch.uint8, device=device).untyped_storage()

    def on_device(name: str, replacement: Any) -> None:
        stock = getattr(kind, name)

        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return (replacement if self.device.type == device_name() else stock)(
                self, *args, **kwargs
            )

        setattr(kind, name, method)

    def resize(self: torch.UntypedStorage, nbytes: int) -> torch.UntypedStorage:
        if nbytes and nbytes < self.nbytes():
            raise DeviceError(f"a storage on {self.device} can shrink only to nothing")
        grow(self, nbytes)
        return self

    def refuse(self: torch.UntypedStorage, *_: object) -> None:
        raise DeviceError(f"a storage on {self.device} has no host memory; call .cpu() first")

    kind.__new__ = staticmethod(create)  # type: ignore[method-assign]
    on_device("new", lambda self: kind(device=self.device))
    on_device("resize_", resize)
    on_device("_write_file", lambda self, *args: self.cpu()._write_file(*args))
    on_device("_set_from_file", lambda self, *args: self.copy_(self.cpu()._set_from_file(*args)))
    for name in ("_byteswap", "_share_fd_cpu_", "_share_filename_cpu_"):
        on_device(name, refuse)


def _print_from_the_host() -> None:
    """Formats a device tensor from a host copy, which saves compiling a dozen small graphs."""
    stock = torch._tensor_str._tensor_str

    def format_values(tensor: torch.Tensor, indent: int) -> str:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        return stock(
            tensor.detach().cpu() if is_plain and tensor.device.type == device_name() else tensor,
            indent,
        )

    torch._tensor_str._tensor_str = format_values


def _pin_by_copying() -> None:
    """Makes pinned memory plain memory: PyTorch asks the accelerator, which needs none."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
    # DDP's reducer asserts that the memory which it has just asked for is pinned.
    library.impl("is_pinned", lambda tensor, device=None: is_called_by_autograd(), "CPU")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    hooks = ctypes.CDLL("libtorch_cpu.so")._ZN2at6detail19getPrivateUse1HooksEv
    hooks.restype = ctypes.c_void_p
    plain = ctypes.cast(ctypes.CDLL("libc10.so")._ZN3c1015GetCPUAllocatorEv, ctypes.c_void_p)
    _replace_methods(hooks(), {_PINNED_ALLOCATOR_METHOD: plain.value or 0})


def _answer_for_the_accelerator(module: ModuleType) -> None:
    """Points `torch.accelerator`'s functions at `torch.tvm`'s, as there is no C++ allocator."""
    for name in _MEMORY_FUNCTIONS.split():
        for namespace in (torch.accelerator, torch.accelerator.memory):
            setattr(namespace, name, getattr(module, name))
    torch.accelerator.synchronize = module.synchronize
    torch.accelerator.get_device_capability = module._capability


def _make_gloo_the_default() -> None:
    """Makes a default group serve the CPU too, for the host buffers, and not just the device."""
    versions.require("torch", dist, "distributed_c10d.BackendConfig Work.boxed Work.unbox")
    config = dist.distributed_c10d.BackendConfig
    stock = config.__init__

    def configure(self: Any, backend: Any) -> None:
        stock(self, dist.Backend("gloo") if backend == dist.Backend.UNDEFINED else backend)
        if device_name() in self.device_backend_map:
            self.device_backend_map.setdefault("cpu", self.device_backend_map[device_name()])

    config.__init__ = configure  # type: ignore[method-assign]
    dist.Backend.default_device_backend_map[device_name()] = "gloo"
    dist.Backend.backend_capability["gloo"].append(device_name())


def require_known_layouts() -> None:
    """Refuses an untested PyTorch, whose C++ tables may have their methods in other slots."""
    versions.require_tested("torch", "the tvm device patches PyTorch's C++ tables by position")


def apply(module: ModuleType, identity: int, grow: Grow, around: AroundBackward) -> None:
    """Makes every patch. `module` is `torch.tvm`, `grow` enlarges a storage, and `around` is
    entered for each backward pass, with the tensors that it starts from."""
    _make_guard_native(identity)
    _run_backward_on_the_calling_thread(around)
    _allocate_storages_through_tensors(grow)
    _print_from_the_host()
    _pin_by_copying()
    _answer_for_the_accelerator(module)
    _make_gloo_the_default()
