"""Opens torch.compile's default backend and `flex_attention` to the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention import flex_attention

from tvmcast.runtime.core import versions
from tvmcast.runtime.torch_compat import DispatchKey, dispatcher, pytree
from tvmcast.runtime.torch_compat.naming import device_name

with versions.private_names("torch"):
    from torch import _TorchCompileInductorWrapper
    from torch._higher_order_ops.flex_attention import flex_attention as flex_op
    from torch._higher_order_ops.flex_attention import flex_attention_backward
versions.require("torch", flex_attention, "_validate_device")

Compiler = Callable[[torch.fx.GraphModule, Sequence[object]], Callable[..., object]]


def replace_inductor(compiler: Compiler) -> None:
    """Gives `compiler` the graphs that touch the device, for which Inductor has no code."""
    stock = _TorchCompileInductorWrapper.__call__

    def compile_graph(self: Any, module: Any, examples: Any, **options: Any) -> Any:
        values = pytree.tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
        tensors = (x for x in (*examples, *values) if isinstance(x, torch.Tensor))
        if any(x.device.type == device_name() for x in tensors):
            return compiler(module, examples)
        return stock(self, module, examples, **options)

    _TorchCompileInductorWrapper.__call__ = compile_graph  # type: ignore[method-assign, assignment]


def _uncast(op: Callable[..., object]) -> Callable[..., object]:
    def run(*args: object) -> object:
        with dispatcher.below_autocast():
            return op(*args)

    return run


def _cast_flex_attention(*args: Any) -> object:
    """Casts the query, key and value, as CUDA's autocast does."""
    low = torch.get_autocast_dtype(device_name())
    cast = (x if x.dtype is torch.float64 else x.to(low) for x in args[:3])
    return _uncast(flex_op)(*cast, *args[3:])


def allow_flex_attention() -> None:
    """Lets it run its unfused form, which is plain ops, on a device that it does not list."""
    stock, name = flex_attention._validate_device, device_name()

    def validate(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if query.device.type != name:
            stock(query, key, value)

    flex_attention._validate_device = validate
    autocast: DispatchKey = torch._C._dispatch_key_parse("AutocastPrivateUse1")
    flex_op.py_impl(autocast)(_cast_flex_attention)
    flex_attention_backward.py_impl(autocast)(_uncast(flex_attention_backward))
