"""Gives finished answers the forms that transformers' `generate` returns."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from tvmcast.runtime.artifact.nesting import Record
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arrays import Array
from tvmcast.runtime.generation.answers import Answer
from tvmcast.runtime.generation.settings import Settings


def like(given: object) -> Callable[[Any], Any]:
    """Makes tensors on the device of one of PyTorch's, and otherwise NumPy arrays."""

    def to_torch(values: Any) -> Any:
        array = np.asarray(values)
        return arrays.to_torch(Array(array, array.dtype.name)).to(given.device)  # type: ignore[attr-defined]

    return to_torch if arrays.is_torch(given) else np.asarray


def padded(answers: list[Answer], settings: Settings) -> list[list[int]]:
    # transformers' beam search takes a pad token of 0 for none.
    pad = settings.pad_token_id or None if settings.num_beams > 1 else settings.pad_token_id
    fill = [*settings.eos_token_id, 0][0] if pad is None else pad
    sequences = [answer.before + answer.tokens for answer in answers]
    width = max(map(len, sequences))
    return [tokens + [fill] * (width - len(tokens)) for tokens in sequences]


def _by_step(rows: list[list[np.ndarray]], in_library: Any) -> tuple[Any, ...]:
    """An array for each step, with a row for each sequence. One that has ended gets zeros."""
    steps = itertools.zip_longest(*rows, fillvalue=np.zeros_like(rows[0][0]))
    return tuple(in_library(np.stack(step)) for step in steps)


def record(answers: list[Answer], settings: Settings, in_library: Any, **fields: Any) -> Any:
    """What `return_dict_in_generate` asks for, or None."""
    if not settings.return_dict_in_generate:
        return None
    if settings.num_beams > 1:
        fields["sequences_scores"] = in_library(np.array([x.beam_score for x in answers], "f4"))
    for name in (name for name in ("scores", "logits") if getattr(answers[0], name)):
        fields[name] = _by_step([getattr(answer, name) for answer in answers], in_library)
    if settings.logprobs is not None:
        fields["logprobs"] = [answer.logprobs for answer in answers]
        fields["top_logprobs"] = [answer.top_logprobs for answer in answers]
    fields["finish_reasons"] = [answer.finish_reason for answer in answers]
    return Record(**fields, reused_tokens=[answer.reused for answer in answers])
