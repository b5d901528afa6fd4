"""One sequence of tokens, and how far the model has read it."""

import collections
import dataclasses
from typing import Self

import numpy as np

from tvmcast.runtime.generation.drafts import Drafts
from tvmcast.runtime.generation.images import Placed
from tvmcast.runtime.generation.state import Past, State


@dataclasses.dataclass(eq=False)
class Sequence:
    """Its owner appends tokens, and the engine reads them and sets `scores`."""

    tokens: list[int]
    placed: Placed | None = None
    source: np.ndarray | None = None
    """What an encoder reads, if `tokens` are a decoder's."""
    shares_prefixes: bool = False
    drafts: Drafts | None = None

    def __post_init__(self) -> None:
        self.prompt = len(self.tokens)
        """How many of the tokens came as a prompt."""
        self.scores: np.ndarray | None = None
        self.wants_only_best, self.first_scored = False, 0
        """If it does, `scores` may have only that token's. They start with `first_scored`'s."""
        self.length = self.reused = self.row = 0
        """How many tokens `state` holds, how many of them another sequence read, and its row."""
        self.state: State | None = None
        self.encoded: list[np.ndarray] = []
        """The state of cross-attention, which never changes."""
        self.ahead: collections.deque[tuple[int, np.ndarray]] = collections.deque()
        """Drafts that `state` holds after `length`, each with the scores that follow it."""
        self.checkpoints: list[int] = []
        """The lengths at which a copy of a state that cannot be trimmed is worth keeping."""
        self.parent: Sequence | None = None
        self.runs_alone = False

    @property
    def next_scores(self) -> np.ndarray:
        assert self.scores is not None
        return self.scores

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.first_scored = 0
        if self.ahead and self.ahead[0][0] == token:
            self.length, self.scores = self.length + 1, self.ahead.popleft()[1]
        else:
            self.drop_drafts()
            self.scores = None

    def drop_drafts(self) -> None:
        if self.state and self.ahead:
            self.state.trim(self.length)
        self.ahead.clear()

    def forget(self) -> None:
        """Frees its state. The engine will read its tokens again."""
        self.state, self.length, self.row, self.encoded, self.scores = None, 0, 0, [], None
        self.ahead.clear()
        self.first_scored = 0

    def fork(self) -> Self:
        """A sequence with the same tokens. The engine gives it a copy of this one's state."""
        twin = dataclasses.replace(self, tokens=list(self.tokens), drafts=None)
        twin.prompt, twin.parent = self.prompt, self
        return twin

    def past(self, length: int) -> Past:
        assert self.state
        return self.state.past(self.row, self.length, length)

    def go_on_from(self, other: "Sequence", length: int) -> None:
        """Takes a copy of what `other` holds after `length` tokens."""
        assert other.state
        self.state = other.state.fork([other.past(length)])
        self.length, self.row, self.encoded = length, 0, other.encoded

    def take_over(self, other: "Sequence", length: int) -> None:
        """As `go_on_from` with no copy, for an `other` that has its state alone and is dropped."""
        assert other.state
        other.state.trim(length)
        self.state, self.length, self.row = other.state, length, 0
