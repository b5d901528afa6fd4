"""`torch.autocast("tvm")`: casts each op's operands by the rule that the policy gives it."""

import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tvmcast.runtime.core.origin import Origin
from tvmcast.runtime.device import backend, scope, trace
from tvmcast.runtime.device.nodes import map_leaves
from tvmcast.runtime.device.schemas import Op, is_on_device
from tvmcast.runtime.policy import Policy
from tvmcast.runtime.torch_compat import (
    DispatchKey,
    OpOverloadPacket,
    declaration,
    dispatcher,
    is_dispatched,
)
from tvmcast.runtime.torch_compat.naming import device_name

# A policy's overrides can match these, besides the elementwise ops and the reductions.
_LAYERS = """adaptive_avg_pool2d avg_pool1d avg_pool2d batch_norm cat dropout embedding
    instance_norm max_pool1d max_pool2d stack"""
default_policy = functools.cache(lambda dtype: backend.current().default_policy(dtype))


class _Regions(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[Policy | None, dict[Origin, str]]] = [(None, {})]
        """The open autocast regions, each with the rule of every op that has run in it."""


_regions = _Regions()


def _update_guard() -> None:
    policy, _ = _regions.open[-1]
    trace.local.guards_overflow = policy is not None and policy._guards


def enter(policy: Policy | None) -> None:
    _regions.open.append((policy, {}) if policy else _regions.open[-1])
    _update_guard()


def leave(reports: bool) -> None:
    region = policy, rules = _regions.open.pop()
    _update_guard()
    if reports and policy and rules and region is not _regions.open[-1]:
        policy._report_unmatched(rules)


def _rule(name: str, low: torch.dtype) -> str:
    policy, known = _regions.open[-1]
    origin = Origin(name, scope.here(is_exact=True).scope if policy and policy.overrides else "")
    if origin not in known:
        known[origin] = (policy or default_policy(low))._decide(origin)[0]
    return known[origin]


def _is_castable(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and value.dtype is not torch.float64 and is_on_device(value)


def _run(op: Op, /, *args: object, **kwargs: object) -> object:
    low = torch.get_autocast_dtype(device_name())
    rule = _rule(op.overloadpacket.__name__, low)
    dtype = low if rule == "low" else torch.float32
    if rule == "widest":
        found: list[Any] = []
        map_leaves([args, list(kwargs.values())], found.append)
        dtype = low if all(x.dtype is low for x in found if _is_castable(x)) else dtype

    def cast(value: Any) -> Any:
        return value.to(dtype) if _is_castable(value) else value

    with dispatcher.below_autocast():
        if rule == "follow" or any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values())):
            return op(*args, **kwargs)
        named = {name: map_leaves(value, cast) for name, value in kwargs.items()}
        return op(*map_leaves(args, cast), **named)


def _overloads(name: str) -> Iterator[Op]:
    packet = getattr(torch.ops.aten, name, None)
    for overload in packet.overloads() if isinstance(packet, OpOverloadPacket) else ():
        op = getattr(packet, overload)
        if not (declaration(op).is_mutable or op.is_view) and is_dispatched(op):
            yield op


@functools.cache
def _computing_ops() -> set[str]:
    names = {n[6:].partition(".")[0] for n in dispatcher.op_names() if n[:6] == "aten::"}
    tags = {torch.Tag.pointwise, torch.Tag.reduction}
    # Autocast looks inside a composite op that has no rule of its own.
    composite = DispatchKey.CompositeImplicitAutograd
    return set(_LAYERS.split()) | {
        name
        for name in names - {"clone"}
        for op in _overloads(name)
        if tags & set(op.tags) and not op.has_kernel_for_dispatch_key(composite)
    }


_covered: set[str] = set()


def new_kernels(policy: Policy) -> Iterator[tuple[Op, Callable[..., object]]]:
    """An autocast kernel for each op that `policy` may have a rule for, and that lacks one."""
    names = set(policy.rules)
    if policy.overrides or "*" in names:
        named = (
            pattern.rpartition(":")[2].removeprefix("aten.") for pattern, _ in policy.overrides
        )
        names |= _computing_ops() | set(filter(str.isidentifier, named))
    for name in sorted(names - _covered):
        _covered.add(name)
        yield from ((op, functools.partial(_run, op)) for op in _overloads(name))
