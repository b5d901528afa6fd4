"""Allows only the tokens that keep an answer within a JSON schema, by llguidance."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvmcast.runtime.errors import ArgumentError, ArtifactError, CheckError

# With any amount of white space allowed, a small model may write nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _llguidance() -> Any:
    try:
        import llguidance
    except ImportError:
        raise ArtifactError("json_schema needs the llguidance package; pip install it") from None
    return llguidance


@functools.lru_cache(maxsize=4)
def _vocabulary(tokenizer: str, ends: tuple[int, ...]) -> Any:
    try:
        return _llguidance().LLTokenizer(tokenizer, eos_token=list(ends))
    except ValueError as error:
        raise ArgumentError(f"json_schema: llguidance cannot read the tokenizer: {error}") from None


class Follower:
    """Follows one answer through the schema."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        """Bans, in place, the tokens that cannot come next."""
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(scores)]
        if self._matcher.is_error():
            raise CheckError(f"json_schema: {self._matcher.get_error()}")
        scores[: len(allowed)][allowed == 0] = scores[len(allowed) :] = -np.inf
        return scores

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


class Schema:
    def __init__(self, schema: Mapping[str, Any], tokenizer: str, ends: Sequence[int]) -> None:
        if not ends:
            raise ArgumentError("json_schema needs an eos_token_id, with which an answer ends")
        kind, vocabulary = _llguidance().LLMatcher, _vocabulary(tokenizer, tuple(ends))
        try:
            grammar = kind.grammar_from_json_schema(dict(schema), defaults=_SPACING)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"json_schema: {error}") from None
        self._matcher = kind(vocabulary, grammar, log_level=0)
        if self._matcher.is_error():
            raise ArgumentError(f"json_schema: {self._matcher.get_error():.300}")

    def follower(self) -> Follower:
        return Follower(self._matcher.deep_copy())
