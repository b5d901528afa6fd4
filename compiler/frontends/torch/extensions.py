"""Registers a user's decomposition or kernel for an op, at every entrance."""

from collections.abc import Callable

from tvmcast.compiler.frontends.torch.lowering import custom, decomposition
from tvmcast.passes.transforms.choices import ANY_TARGET
from tvmcast.runtime.device import custom_ops
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.torch_compat import OpOverload, declaration


def _overload(op: object, function: object) -> OpOverload:
    names = op.overloads() if hasattr(op, "overloads") else []
    op = getattr(op, names[0]) if len(names) == 1 else op
    if not isinstance(op, OpOverload):
        raise ArgumentError(
            f"op: expected an overload such as torch.ops.mine.ramp.default, got {op!r}"
        )
    if declaration(op).is_mutable or op.is_view:
        raise ArgumentError(
            f"op: {op} writes to an operand or returns a view; give a functional op"
        )
    if not callable(function):
        raise ArgumentError(f"expected a function for {op}, got {type(function).__name__}")
    custom_ops.record_whole(op)
    return op


def add_decomposition(op: object, function: Callable[..., object]) -> None:
    decomposition.REGISTERED[_overload(op, function)] = function


def add_kernel(op: object, compute: Callable[..., object], target: str | None) -> None:
    if not isinstance(target, str | None):
        raise ArgumentError(f"target: expected a backend's name or None, got {target!r}")
    custom.KERNELS.setdefault(_overload(op, compute), {})[target or ANY_TARGET] = compute
