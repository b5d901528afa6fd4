"""Makes transformers' mixtures of experts trace as `expert_matmul`.

Its own implementations loop over the experts in Python, or copy each token's rows or weights.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

from tvmcast.compiler.frontends.torch.expert_matmul import expert_matmul
from tvmcast.runtime.core import versions

_STOCK = (None, "eager", "auto", "batched_mm", "grouped_mm")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PRIVATE = "_apply_gate _is_expert_parallel config._experts_implementation"


def _project(experts: Any, name: str, x: Tensor, ids: Tensor) -> Tensor:
    weights = getattr(experts, name)
    weights = weights if experts.is_transposed else weights.transpose(1, 2)
    rows = expert_matmul(x.to(weights.dtype), weights, ids).flatten(0, 1)
    return rows + getattr(experts, f"{name}_bias")[ids.flatten()] if experts.has_bias else rows


def _forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if experts.has_gate:
        rows = experts._apply_gate(_project(experts, "gate_up_proj", hidden_states, top_k_index))
    else:
        rows = experts.act_fn(_project(experts, "up_proj", hidden_states, top_k_index))
    rows = _project(experts, "down_proj", rows, top_k_index.reshape(-1, 1))
    if experts.has_post_expert_norm:
        rows = experts._apply_post_expert_norm(rows, top_k_index.flatten())
    weighted = rows.view(*top_k_index.shape, rows.shape[1]) * top_k_weights.unsqueeze(-1)
    return weighted.sum(1).to(hidden_states.dtype)


def _is_replaceable(module: Any) -> bool:
    """Whether `use_experts_implementation` gave it its `forward`, which picks a stock one."""
    code = getattr(type(module).forward, "__code__", None)
    if code is None or code.co_filename != moe.__file__ or "forward" in vars(module):
        return False
    versions.require("transformers", module, _PRIVATE)
    # Quantised experts have implementations of their own, under the same names.
    is_plain = getattr(getattr(module, "down_proj", None), "dtype", None) in _FLOATS
    is_stock = module.config._experts_implementation in _STOCK
    return is_plain and is_stock and not module._is_expert_parallel


@contextlib.contextmanager
def replaced(model: torch.nn.Module) -> Iterator[None]:
    """Gives each module of experts our `forward`. No other thread sees a trace's attributes."""
    found = list(filter(_is_replaceable, model.modules()))
    try:
        for module in found:
            module.forward = functools.partial(_forward, module)
        yield
    finally:
        for module in found:
            vars(module).pop("forward", None)
