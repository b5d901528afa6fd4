"""Every private API of PyTorch's that tvmcast uses, each with its reason.

Here are those for ops and tensors. `tracing` has the front end's, `dispatcher` the device's, and
`patches` what the device changes inside PyTorch.
"""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from types import FrameType

import torch

# Every op's type, and the flattening of nested arguments that export and Dynamo use.
from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket", "OperatorBase", "pytree"]

INTERNAL_PACKAGES = ("torch._", "torch.fx.")
"""Their objects fill caches as they are used, and hold nothing of a model's."""
_TRACED_CALL = "module_call_wrapper"
"""What stands for `Module.__call__` while any thread traces."""

DispatchKey = torch._C.DispatchKey
without_autocast = torch._C._DisableAutocast
"""Turns autocast off for every kind of device at once."""


def declaration(op: OpOverload) -> torch.FunctionSchema:
    """The op's parameters, its overload's name, and what it writes to."""
    return op._schema


def written_operands(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[torch.Tensor]:
    parameters = op._schema.arguments
    given = dict(zip((p.name for p in parameters), args), **kwargs)
    written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return [x for x in pytree.tree_leaves(written) if isinstance(x, torch.Tensor)]


def is_dispatched(op: OpOverload) -> bool:
    """Whether the dispatcher knows the op. Some exist only in TorchScript."""
    return torch._C._dispatch_has_kernel(op.name())


def storage_id(tensor: torch.Tensor) -> int:
    """Tells storages apart without an address, which a traced tensor lacks."""
    return tensor.untyped_storage()._cdata


read_address: Callable[[torch.Tensor], int] = torch.Tensor.const_data_ptr  # type: ignore[attr-defined]
"""As `data_ptr`, which would count as a write to a storage that is marked copy-on-write."""

write_count = operator.attrgetter("_version")
"""`writes_to` at less cost, for a tensor that is not an inference tensor."""


def writes_to(tensor: torch.Tensor) -> int:
    """How often it has been changed in place. An inference tensor does not count."""
    return 0 if tensor.is_inference() else tensor._version


def is_intercepted() -> bool:
    """Whether a tracer, a dispatch mode or a transform like `vmap` expects this thread's ops."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch._C._is_tracing()
        or torch.autograd.forward_ad._current_level >= 0
    )


MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
FORWARD_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
HOOK_TABLES = frozenset(
    name for name, x in vars(torch.nn.Module()).items() if isinstance(x, dict | set)
).difference(MEMBER_TABLES)
"""A module's other tables: its hooks, and the buffers that it does not save."""


def has_global_hooks() -> bool:
    """Whether something runs around the `forward` of every module."""
    module, call = torch.nn.modules.module, torch.nn.Module.__call__
    name = getattr(getattr(call, "__code__", None), "co_name", "")
    is_stock = call is torch.nn.Module._wrapped_call_impl or name == _TRACED_CALL
    return bool(module._global_forward_hooks or module._global_forward_pre_hooks) or not is_stock


def calling_module(frame: FrameType) -> torch.nn.Module | None:
    """The module whose `__call__` this frame is a part of, if any."""
    is_call = frame.f_code.co_qualname.startswith("Module._call_impl")
    return frame.f_locals["self"] if is_call else None


def function_modes() -> list[object]:
    """This thread's `TorchFunctionMode`s. The one for a default device is given as that device."""
    modes = torch.overrides._get_current_function_mode_stack()
    return [mode.device if type(mode) is DeviceContext else mode for mode in modes]


def forward_hooks(module: torch.nn.Module) -> list[object]:
    """What runs before and after the module's `forward`. PyTorch has no way to list them."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def profiler_span(what: str) -> contextlib.AbstractContextManager[object]:
    """Names a span for `torch.profiler`. The public way costs microseconds even when off."""
    return torch._C._profiler._RecordFunctionFast(f"tvmcast::{what}")
