"""Support for transformers, which is imported only for a model of its own, or for these names."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tvmcast.huggingface.trainer import (
        Seq2SeqTrainer,
        Seq2SeqTrainingArguments,
        Trainer,
        TrainingArguments,
    )

__all__ = ["Seq2SeqTrainer", "Seq2SeqTrainingArguments", "Trainer", "TrainingArguments"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.trainer"), name)
