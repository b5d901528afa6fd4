"""Every private API of PyTorch's that tvmcast uses, each with its reason.

Here are those for ops and tensors. `tracing` has the front end's, `dispatcher` the device's, and
`patches` what the device changes inside PyTorch. A missing name raises `VersionError` on import.
"""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from types import FrameType

import torch

from tvmcast.runtime.core import versions

with versions.private_names("torch"):
    # What `functional.grouped_mm` calls, and so what a trace sees of it.
    from torch import _grouped_mm as stock_grouped_mm

    # Every op's type, and the flattening of nested arguments that export and Dynamo use.
    from torch._ops import HigherOrderOperator, OperatorBase, OpOverload, OpOverloadPacket
    from torch.utils import _pytree as pytree
    from torch.utils._device import DeviceContext

CHECKED = """_C.DispatchKey _C.DispatchKeySet _C.DisableTorchFunction _C.StorageBase._write_file
    _C._AutoDispatchBelowAutograd _C._DisableAutocast _C._DisableFuncTorch _C._is_tracing
    _C._ExcludeDispatchKeyGuard _C._ForceDispatchKeyGuard _C._acc.create_empty_tensor _C._set_conj
    _C._are_functorch_transforms_active _C._construct_storage_from_data_pointer _C._set_neg
    _C._current_autograd_node _C._current_graph_task_id _C._dispatch_get_all_op_names _lazy_clone
    _C._dispatch_has_kernel _C._dispatch_has_kernel_for_dispatch_key _C._dispatch_key_parse
    _C._dispatch_keys _C._functorch.peek_interpreter_stack _C._get_privateuse1_backend_name
    _C._is_cow_tensor _C._len_torch_dispatch_stack _C._profiler._RecordFunctionFast
    _C._should_allow_numbers_as_tensors _C._storage_Use_Count _C._dynamo.guards.dict_version
    _C._DisablePythonDispatcher _C._get_dispatch_mode _C._is_any_autocast_enabled
    _C._nn._parse_to
    _C._TorchDispatchModeKey.FAKE SymInt.__sym_max__ SymInt.__sym_min__ random.default_generator
    _tensor_str._tensor_str Generator._cdata Tensor._cdata Tensor._neg_view Tensor._use_count
    Tensor._version Tensor.const_data_ptr UntypedStorage._cdata UntypedStorage._set_from_file
    UntypedStorage._swap_data_ptr_ autograd.Variable._execution_engine autograd._engine_run_backward
    autograd.forward_ad._current_level autograd.graph._engine_run_backward nn.Module._call_impl
    nn.Module._wrapped_call_impl nn.modules.module._global_forward_hooks
    nn.modules.module._global_forward_pre_hooks overrides._get_current_function_mode_stack
    _C._functorch.is_legacy_batchedtensor _assert_async"""
"""The private names under `torch` that are used or patched, and not imported."""
versions.require("torch", torch, CHECKED)
versions.require("torch", torch.ops.aten.add.Tensor, "_schema _op_dk _handle.redispatch_boxed")

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket", "OperatorBase", "pytree"]
__all__ += ["stock_grouped_mm"]

INTERNAL_PACKAGES = ("torch._", "torch.fx.")
"""Packages whose objects hold only caches, and never a model's state."""
NATIVE_MODULE = "torch._C"
"""The `__module__` of PyTorch's functions that are written in C++."""
_TRACED_CALL = "module_call_wrapper"
"""The name of the function that replaces `Module.__call__` while any thread traces."""

DEVICE_TAKERS = (torch.device, torch.Tensor.to, torch._C._nn._parse_to)
"""The functions that take a device by position. The last reads the arguments of `Module.to`."""

DispatchKey = torch._C.DispatchKey
without_autocast = torch._C._DisableAutocast
"""Turns autocast off for every kind of device at once."""


def declaration(op: OpOverload) -> torch.FunctionSchema:
    """The op's parameters, its overload's name, and what it writes to."""
    return op._schema


def written_operands(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[torch.Tensor]:
    parameters = op._schema.arguments if op._schema.is_mutable else []
    given = dict(zip((p.name for p in parameters), args), **kwargs)
    written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return [x for x in pytree.tree_leaves(written) if isinstance(x, torch.Tensor)]


def is_dispatched(op: OpOverload) -> bool:
    """Whether the dispatcher knows the op. Some exist only in TorchScript."""
    return torch._C._dispatch_has_kernel(op.name())


def storage_id(tensor: torch.Tensor) -> int:
    """Identifies the tensor's storage, even for a fake tensor, which has no address."""
    return tensor.untyped_storage()._cdata


read_address: Callable[[torch.Tensor], int] = torch.Tensor.const_data_ptr  # type: ignore[attr-defined]
"""A tensor's address. `data_ptr` would count as a write to a copy-on-write storage."""

write_count = operator.attrgetter("_version")
"""`writes_to` at less cost, for a tensor that is not an inference tensor."""


def writes_to(tensor: torch.Tensor) -> int:
    """How often the tensor has been changed in place. An inference tensor does not count."""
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
versions.require("torch", torch.nn.Module(), " ".join(MEMBER_TABLES + FORWARD_HOOK_TABLES))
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
