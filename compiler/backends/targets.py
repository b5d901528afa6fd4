"""Finds the target that a name means: a backend, and the code generator for its hardware."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import tvm

from tvmcast.compiler.backends.cpu import CpuTarget
from tvmcast.compiler.backends.cuda import CudaTarget
from tvmcast.compiler.backends.generic import GenericTarget
from tvmcast.compiler.backends.rocm import RocmTarget
from tvmcast.compiler.backends.target import Target
from tvmcast.runtime.core import backends
from tvmcast.runtime.errors import TargetError

TargetLike: TypeAlias = str | tvm.target.Target
KINDS: dict[str, type[Target]] = {each.kind: each for each in (CpuTarget, CudaTarget, RocmTarget)}
"""The hardware that has tuned kernels and a runtime here."""


def names() -> list[str]:
    others = (name for name in backends.known() if name not in KINDS)
    return [*(name for each in KINDS.values() for name in each.names()), *others]


def resolve(target: TargetLike) -> Target:
    is_tvms = isinstance(target, tvm.target.Target)
    name = target.kind.name if is_tvms else str(target)  # type: ignore[union-attr]
    family = name.partition(":")[0]
    backend = backends.known().get(family if family in KINDS else name)
    if not (backend and isinstance(target, TargetLike)) or (is_tvms and family not in KINDS):
        valid = ", ".join(dict.fromkeys([*names(), *KINDS]))
        raise TargetError(
            f"unknown target {target!r}; the valid ones are {valid}, or a tvm.target.Target for "
            "one of those. tvmcast.extend.register_backend adds any other of TVM's"
        )
    generator = GenericTarget if backend.runtime else KINDS.get(backend.kind, GenericTarget)
    if family in KINDS:
        return replace(generator.resolve(target), backend=backend)
    given = (
        tvm.target.Target(backend.target) if isinstance(backend.target, dict) else backend.target
    )
    return replace(generator.resolve(given), backend=backend, name=name)


def saved_as(described: Mapping[str, Any]) -> Target:
    """The target that an artifact describes. The name of one of TVM's own is its JSON."""
    if "backend" in described:
        backends.described(described["backend"])
    name = described["name"]
    return resolve(tvm.target.Target(name) if name.startswith("{") else name)
