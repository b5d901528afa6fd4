"""Decides which kernel each op runs on the device, and registers them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tvmcast.runtime.device import (
    attention,
    autocast,
    composite_ops,
    memory_ops,
    optimizers,
    recording,
    sparse_rows,
    trace,
)
from tvmcast.runtime.device.schemas import Op, schema_of
from tvmcast.runtime.device.storage import storage_of
from tvmcast.runtime.policy import Policy
from tvmcast.runtime.torch_compat import DispatchKey, declaration, dispatcher

aten = torch.ops.aten
_libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "_")}

# Composite ops that are quicker to record, or to run, than their decompositions.
_KEPT_WHOLE = (aten.matmul, aten.layer_norm, aten.rms_norm, aten.group_norm)
_LINEAR = aten.linear.default
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, int, float, bool, type(None)})
# PyTorch's portable kernels for these only handle metadata, or call ops that we record.
_PORTABLE = """_foreach_ _unsafe_view unsafe_split resize_as _resize_output as_strided_scatter sym_
    _new_zeros_with_same _has_same_storage is_same_size is_pinned _pin_memory lift _test_ _nested_
    _make_dual _fw_primal dense_dim sparse_dim empty_permuted is_coalesced _assert_scalar
    _assert_tensor_metadata _functional_ _print set_ _lazy_clone"""


def _has_kernel(name: str, *keys: DispatchKey) -> bool:
    return any(dispatcher.has_kernel(name, key) for key in keys)


def _needs_our_kernel(name: str) -> bool:
    """Whether a portable kernel would outrank our fallback, and end in an `out=` variant."""
    portable = (
        DispatchKey.CompositeExplicitAutograd,
        DispatchKey.CompositeExplicitAutogradNonFunctional,
    )
    base, _, overload = name.removeprefix("aten::").partition(".")
    if not _has_kernel(name, *portable) or base.startswith(tuple(_PORTABLE.split())):
        return False
    op = getattr(getattr(aten, base), overload or "default")
    is_view = op.is_view or {torch.Tag.view_copy, torch.Tag.inplace_view} & set(op.tags)
    names = {parameter.name for parameter in declaration(op).arguments}
    return not is_view and not {"self", "device"} <= names


def _is_tracked(values: Sequence[Any], has_grad: bool) -> bool:
    """Whether any is a tensor subclass, or needs a gradient."""
    for value in values:
        kind = type(value)
        if kind is torch.Tensor or kind is torch.nn.Parameter:
            if has_grad and value.requires_grad:
                return True
        elif _is_tracked(value, has_grad) if kind is list else issubclass(kind, torch.Tensor):
            return True
    return False


def _kept_whole(op: Op) -> Callable[..., object]:
    """Records a composite op as it is, unless autograd or a mode needs to see its parts."""
    schema = schema_of(op)

    def run(*args: object, **kwargs: object) -> object:
        has_grad = torch.is_grad_enabled()
        may_be_tracked = has_grad or not _PLAIN.issuperset(map(type, args))
        is_watched = dispatcher.is_transforming() or (
            may_be_tracked and _is_tracked(args, has_grad)
        )
        result = "" if is_watched else recording.try_recording(schema, args, kwargs)
        if type(result) is str:
            return dispatcher.run_kernel(op, DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return result

    return run


def _linear() -> Callable[..., object]:
    """Trains a linear layer with one op each way. Its parts are a dozen, most of them views."""
    whole = _kept_whole(_LINEAR)

    def run(x: Any, weight: Any, bias: Any = None) -> object:
        # Autograd's kernel saves both operands, as the parts do only if both need a gradient.
        is_regular = (
            weight.requires_grad
            and x.requires_grad
            and _PLAIN.issuperset(map(type, (x, weight, bias)))
            and weight.ndim == 2 <= x.ndim
            and (bias is None or bias.shape == weight.shape[:1])
            and x.layout is weight.layout is torch.strided
            and x.is_floating_point()
            and x.is_contiguous()
        )
        if is_regular and not dispatcher.is_transforming():
            return dispatcher.run_kernel(_LINEAR, DispatchKey.Autograd, x, weight, bias)
        return whole(x, weight, bias)

    return run


def _linear_below_autograd(*args: object) -> object:
    result = recording.try_recording(schema_of(_LINEAR), args, {})
    if type(result) is str:
        return dispatcher.run_kernel(_LINEAR, DispatchKey.CompositeImplicitAutograd, *args)
    return result


def _batch_norm() -> Callable[..., object]:
    """Records batch norm as one op where it updates no statistics."""
    op = aten.batch_norm.default
    whole = _kept_whole(op)

    def run(*args: Any) -> Any:
        mean, variance, is_training = args[3:6]
        if is_training or mean is None or variance is None or mean.is_cpu or variance.is_cpu:
            return dispatcher.run_kernel(op, DispatchKey.CompositeImplicitAutograd, *args)
        storage_of(mean).is_weight = storage_of(variance).is_weight = True
        return whole(*args)

    return run


def _attention() -> Callable[..., object]:
    whole = _kept_whole(aten.scaled_dot_product_attention.default)

    def run(*args: Any, **kwargs: Any) -> object:
        is_plain = not (dispatcher.is_transforming() or _is_tracked(args, has_grad=False))
        trains = is_plain and _is_tracked(args, torch.is_grad_enabled())
        result = attention.flash_attention(*args, **kwargs) if trains else None
        return whole(*args, **kwargs) if result is None else result

    return run


def _record(op: Op, /, *args: object, **kwargs: object) -> object:
    return recording.record(schema_of(op), *args, **kwargs)


def _register(op: Op, kernel: Callable[..., object], *keys: str) -> None:
    for key in keys:
        _libraries["aten"].impl(op, dispatcher.hidden_from_dynamo(kernel), key)


def register() -> None:
    own = {**memory_ops.KERNELS, **composite_ops.KERNELS, **optimizers.KERNELS}
    own |= sparse_rows.GRADIENTS
    for name in dispatcher.op_names():
        if name.startswith("aten::") and _needs_our_kernel(name):
            base, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, base), overload or "default")
            own.setdefault(op, functools.partial(_record, op))
    for op, kernel in own.items():
        _register(op, kernel, "PrivateUse1")
    _libraries["_"].fallback(dispatcher.hidden_from_dynamo(_record), "PrivateUse1")
    for op, kernel in sparse_rows.KERNELS.items():
        _register(op, kernel, "SparsePrivateUse1")
    for key in ("SparsePrivateUse1", "SparseCsrPrivateUse1"):
        _libraries["_"].fallback(dispatcher.hidden_from_dynamo(sparse_rows.refuse), key)
    whole = {op.default: _kept_whole(op.default) for op in _KEPT_WHOLE}
    whole[aten.batch_norm.default] = _batch_norm()
    whole[aten.scaled_dot_product_attention.default] = _attention()
    for op, kernel in (whole | composite_ops.DIFFERENTIABLE).items():
        _register(op, kernel, "PrivateUse1", "AutogradPrivateUse1")
    for op, kernel in composite_ops.BEFORE_AUTOGRAD.items():
        _register(op, kernel, "AutogradPrivateUse1")
    _register(_LINEAR, _linear(), "AutogradPrivateUse1")
    _register(_LINEAR, _linear_below_autograd, "PrivateUse1")
    _register(attention.BACKWARD, attention.backward, "AutogradPrivateUse1")
    _libraries["_"].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    register_autocast(autocast.default_policy(torch.float16))


def register_autocast(policy: Policy) -> None:
    with trace.lock:
        for op, kernel in autocast.new_kernels(policy):
            _register(op, kernel, "AutocastPrivateUse1")
