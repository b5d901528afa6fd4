"""Makes "cuda" mean the device, for scripts that know no other accelerator."""

import functools
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tvmcast.runtime.core.origin import is_users_file
from tvmcast.runtime.device import module
from tvmcast.runtime.torch_compat import DEVICE_TAKERS
from tvmcast.runtime.torch_compat.naming import device_name

_SHARED_NAMES = {x for x in vars(module).keys() & torch.cuda.__all__ if callable(vars(module)[x])}
_BEFORE_CUDA = 19
"""A priority among `torch.load`'s devices. CUDA's is 20."""


def _renamed(value: Any) -> Any:
    if isinstance(value, str) and value.partition(":")[0] == "cuda":
        return device_name() + value[4:]
    return value


class _Placing(TorchFunctionMode):
    """Renames the device in calls that make or move a tensor."""

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if kwargs and "device" in kwargs:
            kwargs = {**kwargs, "device": _renamed(kwargs["device"])}
        if function in DEVICE_TAKERS:
            args = [_renamed(x) for x in args]
        elif function is torch.Tensor.cuda:
            return _moved(*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


def _moved(
    tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **options: Any
) -> torch.Tensor:
    place = torch.device(device_name(), device or 0) if isinstance(device, int | None) else device
    return tensor.to(_renamed(place), non_blocking=non_blocking, **options)


def _is_library_asking(frame: FrameType, name: str) -> bool:
    """Whether an installed package spells out `name`. Dynamo does not, as it reads for a script."""
    code = frame.f_code
    is_installed = "/site-packages/" in code.co_filename or "/dist-packages/" in code.co_filename
    is_library = is_installed or not is_users_file(code.co_filename)
    is_main = frame.f_globals.get("__name__") == "__main__"
    return is_library and not is_main and (name in code.co_names or name in code.co_consts)


class _Cuda(ModuleType):
    """`torch.cuda`, which is the device's module to a script's own code. An installed library
    gets the truth, or it would reach for CUDA's own kernels."""

    def __getattribute__(self, name: str) -> Any:
        if name in _SHARED_NAMES and not _is_library_asking(sys._getframe(1), name):
            return getattr(module, name)
        return super().__getattribute__(name)


def _rename_first_argument(kind: Any, keyword: str) -> None:
    stock: Callable[..., None] = kind.__init__

    @functools.wraps(stock)
    def initialise(self: object, *args: Any, **kwargs: Any) -> None:
        first = args[0] if args else kwargs.pop(keyword, "cuda")
        stock(self, _renamed(first), *args[1:], **kwargs)

    kind.__init__ = initialise


def _restore(storage: Any, location: str) -> Any:
    renamed = _renamed(location)
    return None if renamed == location else storage.to(device=torch.device(renamed))


def apply() -> None:
    """Lasts for the rest of the process. Calls are renamed on this thread alone."""
    torch.cuda.__class__ = _Cuda
    _rename_first_argument(torch.autocast, "device_type")
    _rename_first_argument(torch.amp.GradScaler, "device")
    torch.serialization.register_package(_BEFORE_CUDA, lambda _: None, _restore)
    _Placing().__enter__()
