"""Changes a model's scores as transformers' logits processors do, in their order."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.generation.settings import Settings


def require_in_vocabulary(settings: Settings, size: int) -> None:
    """Refuses a token that is to be forced or biased, and that the model cannot give."""
    named = {
        "forced_bos_token_id": [settings.forced_bos_token_id],
        "forced_eos_token_id": [settings.forced_eos_token_id],
        "bad_words_ids": settings.bad_words_ids,
        "sequence_bias": list(settings.sequence_bias or ()),
    }
    for name, phrases in named.items():
        if others := [token for phrase in phrases for token in phrase if not 0 <= token < size]:
            raise ArgumentError(
                f"{name}: token {others[0]} is not among the model's {size:,}; pass {name}=None "
                "to turn it off"
            )


def log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores.astype(np.float32) - scores.max()
    return shifted - np.log(np.exp(shifted).sum())


def guided(scores: np.ndarray, unprompted: np.ndarray, scale: float) -> np.ndarray:
    """Classifier-free guidance: moves log-probabilities away from those without the prompt."""
    with_prompt, without = log_softmax(scores), log_softmax(unprompted)
    return without + scale * (with_prompt - without)


def _known(tokens: Sequence[int], scores: np.ndarray) -> list[int]:
    return [token for token in tokens if 0 <= token < len(scores)]


def _ban(scores: np.ndarray, tokens: Sequence[int]) -> None:
    if tokens:
        scores[_known(tokens, scores)] = -np.inf


def _penalise(scores: np.ndarray, tokens: Sequence[int], penalty: float) -> None:
    if penalty != 1:
        tokens = _known(tokens, scores)
        seen = scores[tokens]
        scores[tokens] = np.where(seen < 0, seen * penalty, seen / penalty)


def _bias(
    scores: np.ndarray, tokens: Sequence[int], biases: Mapping[tuple[int, ...], float]
) -> None:
    for (*before, last), bias in biases.items():
        if not before or tokens[-len(before) :] == before:
            scores[last] += bias


def _force(scores: np.ndarray, tokens: Sequence[int]) -> None:
    if tokens:
        scores[:] = -np.inf
        scores[tokens] = 0


def _repeats(earlier: Sequence[int], tokens: Sequence[int], size: int) -> list[int]:
    """The tokens that, after `tokens`, would end an n-gram of `earlier`."""
    if not size or len(earlier) < size or len(tokens) < size - 1:
        return []
    grams = np.lib.stride_tricks.sliding_window_view(np.array(earlier), size)
    return grams[(grams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(1), -1].tolist()


@dataclasses.dataclass(frozen=True)
class Processor:
    """For one sequence. Lengths count its padding, as transformers' do."""

    settings: Settings
    source: Sequence[int]
    """The prompt's tokens, or none for sound or an image."""
    padding: int
    """How many tokens of padding the sequence starts with."""
    start: int
    """Its length before the first new token."""
    stop: int
    """The length at which it must end."""
    first_free: int
    """Its length at the step to which `begin_suppress_tokens` applies."""

    def __call__(self, scores: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        """The scores for the token after `tokens`."""
        settings, length, ends = self.settings, len(tokens), self.settings.eos_token_id
        scores = scores.astype(np.float32)
        _bias(scores, tokens, settings.sequence_bias or {})
        _penalise(scores, self.source, 1 / settings.encoder_repetition_penalty)
        _penalise(scores, tokens[self.padding :], settings.repetition_penalty)
        if settings.presence_penalty or settings.frequency_penalty:
            new, counts = np.unique(np.array(tokens[self.start :], int), return_counts=True)
            scores[new] -= settings.presence_penalty + settings.frequency_penalty * counts
        _ban(scores, _repeats(tokens, tokens, settings.no_repeat_ngram_size))
        _ban(scores, _repeats(self.source, tokens, settings.encoder_no_repeat_ngram_size))
        bad = (x for x in settings.bad_words_ids if len(x) > 1 or x[0] not in ends)
        _bias(scores, tokens, dict.fromkeys(bad, -np.inf))
        fewest = settings.min_new_tokens
        if length < (settings.min_length if fewest is None else self.start + fewest):
            _ban(scores, ends)
        if length == 1:
            _force(scores, settings.forced_bos_token_id)
        if length == self.stop - 1:
            _force(scores, settings.forced_eos_token_id)
        if settings.remove_invalid_values:
            np.nan_to_num(scores, copy=False)
        if settings.exponential_decay_length_penalty:
            self._favour_ending(scores, length, *settings.exponential_decay_length_penalty)
        _ban(scores, settings.suppress_tokens)
        if length == self.first_free:
            _ban(scores, settings.begin_suppress_tokens)
        return scores

    def _favour_ending(self, scores: np.ndarray, length: int, after: float, factor: float) -> None:
        if (late := length - self.start - after) > 0:
            ends = [x for x in _known(self.settings.eos_token_id, scores) if np.isfinite(scores[x])]
            with np.errstate(over="ignore"):
                scores[ends] += np.abs(scores[ends]) * np.float32(np.power(factor, late) - 1)
