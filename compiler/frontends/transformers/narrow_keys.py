"""Stores a generator's keys and values in 16 bits, where its policy has no more."""

import torch
from torch import Tensor

from tvmcast.compiler.frontends.torch.lowering.table import Call, lowers
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.runtime.generation.state import KeysSpec, Spec
from tvmcast.runtime.policy import KV_CACHE, Policy


@torch.library.custom_op(f"tvmcast::{KV_CACHE}", mutates_args=())
def stored(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast that raises if a value does not fit float16."""
    return x.to(dtype, copy=True)


stored.register_fake(lambda x, dtype: torch.empty_like(x, dtype=dtype))


@lowers(f"tvmcast::{KV_CACHE}")
def _stored(call: Call, x: Node, _: object) -> Node:
    return ops.cast(x, call.dtype, guard=repr([KV_CACHE]) if call.dtype == "float16" else None)


def narrowed(spec: Spec, policy: Policy | None) -> Spec:
    if not (policy and isinstance(spec, KeysSpec) and spec.dtype == "float32"):
        return spec
    if policy._keeps_keys_wide:
        return spec
    return spec._replace(dtype="bfloat16" if policy.dtype == "bfloat16" else "float16")
