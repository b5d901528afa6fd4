"""Rotary embeddings whose table depends on the length of the sequence."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

_ORIGINAL = "original_max_position_embeddings"


def _tables(config: Any) -> list[Mapping[str, Any]]:
    """The rope parameters of each kind of layer."""
    parameters = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    return [x for x in parameters.values() if isinstance(x, Mapping)] or [parameters]


def _is_dynamic(table: Mapping[str, Any]) -> bool:
    return "dynamic" in (table.get("rope_type") or "")


def is_dynamic(config: Any) -> bool:
    return any(map(_is_dynamic, _tables(config)))


def scaled_limit(config: Any, limit: int) -> int:
    """Extends `limit` by the rope's scaling, unless that is dynamic and so not in the graph."""
    tables = (table for table in _tables(config) if not _is_dynamic(table))
    return max(
        [limit, *(int((x.get(_ORIGINAL) or limit) * (x.get("factor") or 1)) for x in tables)]
    )


def switches(config: Any) -> list[int]:
    """The lengths past which longrope takes its other table."""
    return sorted({x[_ORIGINAL] for x in _tables(config) if x.get("rope_type") == "longrope"})


def rereads(model: PreTrainedModel, switch: int) -> bool:
    """Whether `generate` drops the cache as a sequence grows past `switch`, and reads it again."""
    cache, keys = DynamicCache(), torch.zeros(1, 1, switch, 1)
    cache.update(keys, keys, 0)
    tokens = torch.zeros(1, switch + 1, dtype=torch.int64)
    step = model.prepare_inputs_for_generation(tokens, cache=cache, next_sequence_length=1)
    return step.get("cache") is None


def _longrope_prefixes(module: torch.nn.Module) -> list[str]:
    kind = vars(module).get("rope_type")
    if isinstance(kind, Mapping):
        return [f"{layer}_" for layer, each in kind.items() if each == "longrope"]
    return [""] if kind == "longrope" else []


@contextlib.contextmanager
def with_scratch_tables(model: torch.nn.Module) -> Iterator[None]:
    """Keeps longrope from changing its module, whose attributes are the trace's own.

    Each call copies one of two tables into a buffer before it reads it, and keeps the long one.
    """
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            for prefix in _longrope_prefixes(module):
                table, long = f"{prefix}inv_freq", f"{prefix}long_inv_freq"
                undo.callback(setattr, module, table, getattr(module, table))
                setattr(module, table, torch.zeros_like(getattr(module, table)))
                if long not in vars(module):
                    undo.callback(vars(module).pop, long, None)
        yield
