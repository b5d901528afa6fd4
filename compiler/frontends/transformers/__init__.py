"""Traces transformers' models. Only this file is imported for a model that is not theirs."""

import sys


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(f"transformers.{module}"), name, ()))


def is_pretrained(model: object) -> bool:
    """Whether it is one of transformers' models. Asking imports nothing."""
    return _is_instance(model, "modeling_utils", "PreTrainedModel")


def is_sentence_model(model: object) -> bool:
    """Whether it is one of sentence-transformers' models. Asking imports nothing."""
    library = sys.modules.get("sentence_transformers.base.model")
    return isinstance(model, getattr(library, "BaseModel", ()))


def is_cache(value: object) -> bool:
    """Whether it is one of transformers' caches. Asking imports nothing."""
    return _is_instance(value, "cache_utils", "Cache")
