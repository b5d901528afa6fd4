"""What a caller holds while the engine works on its request."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Self

import numpy as np

from tvmcast.runtime.generation.engine import Engine, Job


@dataclasses.dataclass
class Answer:
    """One returned sequence. Each list grows by an entry for each new token."""

    before: list[int] = dataclasses.field(default_factory=list)
    """The prompt with any padding, or the tokens that a decoder opens with."""
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)
    logits: list[np.ndarray] = dataclasses.field(default_factory=list)
    scores: list[np.ndarray] = dataclasses.field(default_factory=list)
    finish_reason: str | None = None
    """One of "eos", "stop_string", "length", "limit" and "time"."""
    beam_score: float | None = None
    reused: int = 0
    """How many of the prompt's tokens had been read before."""


class Request:
    """Jobs, each with the answers that it writes. Closing it cancels those that have not ended."""

    def __init__(self, engine: Engine, jobs: list[tuple[Job, list[Answer]]]) -> None:
        self._engine = engine
        self.answers = [answer for _, answers in jobs for answer in answers]
        self._jobs = [job for job, answers in jobs for _ in answers]
        for job, _ in jobs:
            engine.submit(job)

    def before(self, at: int) -> list[int]:
        """Waits until an answer's prompt has been read, and returns its tokens."""
        answer = self.answers[at]
        self._engine.wait(self._jobs[at], lambda: bool(answer.before))
        return answer.before

    def tokens(self, at: int) -> Iterator[int]:
        """Gives each new token of an answer as it comes."""
        answer, given = self.answers[at], 0
        while True:
            self._engine.wait(self._jobs[at], lambda: len(answer.tokens) > given)  # noqa: B023
            if len(answer.tokens) == given:
                break
            yield answer.tokens[given]
            given += 1
        if answer.finish_reason == "limit":
            count = len(answer.before) + given
            warnings.warn(
                f"generation ended at the model's limit of {count:,} tokens", stacklevel=3
            )

    def close(self) -> None:
        """Any thread may call it."""
        for job in self._jobs:
            job.is_cancelled = True
        self._engine.sweep()

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
