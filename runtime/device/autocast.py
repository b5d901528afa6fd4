"""`torch.autocast("tvm")`: casts each op's operands by the rule that the policy gives it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tvmcast.runtime.device import backend
from tvmcast.runtime.device.nodes import map_leaves
from tvmcast.runtime.device.schemas import Op, is_ours
from tvmcast.runtime.origin import Origin

_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_default_policy = functools.cache(lambda dtype: backend.current().default_policy(dtype))


def _is_castable(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and value.dtype is not torch.float64 and is_ours(value)


def _kernel(op: Op) -> Callable[..., Any]:
    origin = Origin(op.overloadpacket.__name__)

    def run(*args: Any, **kwargs: Any) -> Any:
        low = torch.get_autocast_dtype("tvm")
        rule, _ = _default_policy(low)._decide(origin)
        dtype = low if rule == "low" else torch.float32
        if rule == "widest":
            found: list[Any] = []
            map_leaves([args, list(kwargs.values())], found.append)
            dtype = low if all(x.dtype is low for x in found if _is_castable(x)) else dtype

        def cast(value: Any) -> Any:
            return value.to(dtype) if _is_castable(value) else value

        with torch._C._ExcludeDispatchKeyGuard(_KEY):
            if rule == "fp32" and any(
                isinstance(x, torch.dtype) for x in (*args, *kwargs.values())
            ):
                return op(*args, **kwargs)
            named = {name: map_leaves(value, cast) for name, value in kwargs.items()}
            return op(*map_leaves(args, cast), **named)

    return run


def kernels() -> Iterator[tuple[Op, Callable[..., Any]]]:
    """One for each functional overload of each op that has a rule."""
    for name in _default_policy(torch.float16).rules:
        packet = getattr(torch.ops.aten, name)
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            if not op._schema.is_mutable and torch._C._dispatch_has_kernel(op.name()):
                yield op, _kernel(op)
