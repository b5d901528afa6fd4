"""The private APIs behind a device that is written in Python."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad

from tvmcast.runtime.core import versions
from tvmcast.runtime.torch_compat import DispatchKey, OpOverload, without_autocast

with versions.private_names("torch"):
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy
    from torch.utils._python_dispatch import _disable_current_modes

_Keys = torch._C.DispatchKeySet
_AUTOCAST = _Keys(torch._C._dispatch_key_parse("AutocastPrivateUse1"))
_USUAL = _Keys(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView)

MODULE_CALL = torch.nn.Module._call_impl.__code__
"""Marks a module's call on the stack. A global forward hook would slow every module down."""
create_tensor = torch._C._acc.create_empty_tensor
"""Makes a tensor on the device without an allocator."""
op_names = torch._C._dispatch_get_all_op_names
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
takes_numbers_as_tensors = torch._C._should_allow_numbers_as_tensors
is_batched = torch._C._functorch.is_legacy_batchedtensor
"""Whether a gradient stands for many, as under `is_grads_batched` or a vectorised Jacobian."""
below_autograd = torch._C._AutoDispatchBelowAutograd
backward_pass_id = torch._C._current_graph_task_id
"""The running backward pass's number, or -1 outside one."""
after_backward_pass = torch.autograd.Variable._execution_engine.queue_callback
"""Has the running pass call a function at its end, before those that are queued later."""
_ENGINE_CALL = torch.autograd.graph._engine_run_backward.__code__


def is_computing_gradients() -> bool:
    """Whether a backward pass is running, and has not yet come to its last callbacks."""
    return torch._C._current_autograd_node() is not None


def is_called_by_autograd() -> bool:
    """Whether the function that asks was called from C++ in a backward pass, as by DDP."""
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_code is _ENGINE_CALL


def run_kernel(op: OpOverload, key: DispatchKey, /, *args: object, **kwargs: object) -> Any:
    """Runs an op's kernel for one dispatch key, from inside ours for the same op."""
    return op._op_dk(key, *args, **kwargs)


def cpu_kernel(op: OpOverload) -> Callable[..., torch.Tensor]:
    """The op's CPU kernel for operands on any device, which is safe if it only sets metadata."""
    return functools.partial(op._handle.redispatch_boxed, _Keys(DispatchKey.CPU))


def set_memory(storage: Any, address: int, device: torch.device, nbytes: int) -> None:
    """Gives an empty storage a size and an address, which is never read."""
    storage._swap_data_ptr_(torch._C._construct_storage_from_data_pointer(address, device, nbytes))


def clear_memory(storage: Any) -> None:
    storage._swap_data_ptr_(torch.UntypedStorage(device=storage.device))


def with_conj_and_neg_of(view: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """`view`, conjugated or negated lazily as `tensor` is."""
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


def is_transforming() -> bool:
    """Whether a dispatch mode, forward-mode autograd or torch.func needs to see each op."""
    has_mode = torch._C._len_torch_dispatch_stack() > 0
    return has_mode or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def hidden_from_dynamo(kernel: Callable[..., object]) -> Callable[..., object]:
    """Makes Dynamo skip a kernel, which it would trace as the user's code after a graph break."""
    function = kernel.func if isinstance(kernel, functools.partial) else kernel
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return kernel


def below_autocast() -> contextlib.AbstractContextManager[object]:
    """Turns off the device's autocast, so that an autocast kernel can call its own op."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


@contextlib.contextmanager
def quiet_shape_rules() -> Iterator[None]:
    """Keeps fake tensors from logging the traceback of an error that they also raise."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@contextlib.contextmanager
def plain_pytorch() -> Iterator[None]:
    """Keeps the caller's modes away from the ops that the device runs for its own ends."""
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        # Inside a mode's handler, PyTorch has turned off dispatch keys that tracing needs.
        torch._C._ForceDispatchKeyGuard(_USUAL, _Keys(DispatchKey.Undefined)),
        without_autocast(),
        torch._C._DisableFuncTorch(),
        torch.no_grad(),
    ):
        yield
