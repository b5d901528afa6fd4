"""Traces transformers' models. Only this file is imported for a model that is not theirs."""

import sys
from typing import Any

import torch


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(f"transformers.{module}"), name, ()))


def is_pretrained(model: object) -> bool:
    """Whether it is one of transformers' models. Asking imports nothing."""
    return _is_instance(model, "modeling_utils", "PreTrainedModel")


def language_model_in(model: object) -> tuple[str, Any] | None:
    """The outermost of transformers' models inside that continues a text, and its path."""
    owner = getattr(model, "__self__", model)
    for path, x in owner.named_modules() if isinstance(owner, torch.nn.Module) else ():
        if is_pretrained(x) and x.can_generate():
            is_causal = x.main_input_name == "input_ids" and not x.config.is_encoder_decoder
            return (path, x) if is_causal else None
    return None


def is_sentence_model(model: object) -> bool:
    """Whether it is one of sentence-transformers' models. Asking imports nothing."""
    library = sys.modules.get("sentence_transformers.base.model")
    return isinstance(model, getattr(library, "BaseModel", ()))


def is_cache(value: object) -> bool:
    """Whether it is one of transformers' caches. Asking imports nothing."""
    return _is_instance(value, "cache_utils", "Cache")
