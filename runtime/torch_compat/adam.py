"""Has Adam's default step on the device record one op for each parameter, and not eight."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

from tvmcast.runtime.core import versions
from tvmcast.runtime.torch_compat.naming import device_name

_NUMBERS = ("lr", "beta1", "beta2", "weight_decay", "eps")
_UNUSUAL = ("capturable", "differentiable", "grad_scale", "found_inf")


def _is_plain(x: torch.Tensor) -> bool:
    """In 16 bits the eight ops would each round, and a tensor subclass must see them."""
    is_wide = x.dtype in (torch.float32, torch.float64) and x.layout is torch.strided
    return (
        type(x) in (torch.Tensor, torch.nn.Parameter) and is_wide and x.device.type == device_name()
    )


def fuse_steps(fused: Callable[..., None]) -> None:
    """`fused` takes the kind of decay, and then the arguments of ATen's fused Adam."""
    module: Any = importlib.import_module("torch.optim.adam")
    versions.require("torch", module, "_multi_tensor_adam")
    stock = module._multi_tensor_adam

    @functools.wraps(stock)
    def step(*lists: list[torch.Tensor], **options: Any) -> None:
        if (
            torch.compiler.is_compiling()
            or any(options[name] is not None and options[name] is not False for name in _UNUSUAL)
            or any(isinstance(options[name], torch.Tensor) for name in _NUMBERS)
            or not (lists[0] and all(map(_is_plain, (*lists[0], *lists[1]))))
        ):
            return stock(*lists, **options)
        count = functools.cache(
            lambda n: torch.full((), n, dtype=torch.float64, device=device_name())
        )
        counts = [count(float(each.add_(1))) for each in lists[-1]]
        named = {name: options[name] for name in (*_NUMBERS, "amsgrad", "maximize")}
        kind = "decoupled" if options["decoupled_weight_decay"] else "coupled"
        return fused(kind, *lists[:-1], counts, **named)

    module._multi_tensor_adam = step
