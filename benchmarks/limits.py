"""The most that this machine can do, and the least time in which it could run a model."""

from collections.abc import Callable

import timing
import torch
from models import Case
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

import tvmcast
from tvmcast.compiler import limits

# Weights up to this size may stay in the last cache from one call to the next.
_CACHED_BYTES = 64 << 20


def _best_seconds(run: Callable[[], object]) -> float:
    return min(timing.seconds(run) for _ in range(12))


def peak_flops() -> float:
    return max(limits.flops_a_second() for _ in range(5))


def peak_bytes_per_second() -> float:
    values = torch.ones(1 << 14, 1 << 14)
    layer = torch.nn.Linear(*values.shape).eval()
    ours = tvmcast.compile(layer, (values[:1],))
    readers = values.sum, lambda: values @ values[0], lambda: ours(values[:1])
    return max(values.nbytes / min(map(_best_seconds, readers)), limits.bytes_a_second())


def work(case: Case) -> dict[str, int]:
    """The FLOPs of the model's matmuls and convolutions, and the bytes that must be streamed."""
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    counted = {attention: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v)}
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=counted) as counter:
        case.runner(case.model)()
    layers = (m for m in case.model.modules() if not isinstance(m, torch.nn.Embedding))
    nbytes = sum(weight.nbytes for layer in layers for weight in layer.parameters(recurse=False))
    return {"flops": counter.get_total_flops(), "streamed_bytes": nbytes * (nbytes > _CACHED_BYTES)}
