"""Guesses the next tokens from what followed the last few earlier in the same sequence."""

import itertools
import operator

SHORTEST_RUN = 10
"""Fewer tokens in a step take the attention kernel of one token. A prompt's runs are no shorter,
so that its scores do not depend on where it is cut."""
_KEY, _LONGEST_MATCH = 3, 12


class Drafts:
    """A wrong guess costs time: a longer match guesses more, and a miss asks for a longer one."""

    def __init__(self, most: int, longest: int) -> None:
        """It guesses `most` tokens at a time, and none past the `longest` sequence."""
        self._most, self._longest = min(most, SHORTEST_RUN - 2), longest
        # In free text, the first match of a few tokens is nearly always chance.
        self._shortest_match = _KEY + 2
        self._after: dict[tuple[int, ...], int] = {}
        """For each run of `_KEY` tokens, the position that last followed it."""
        self._indexed = _KEY
        self._last: tuple[int, list[int]] = 0, []

    def _learn(self, tokens: list[int]) -> None:
        for at in range(self._indexed, len(tokens)):
            self._after[tuple(tokens[at - _KEY : at])] = at
        self._indexed, (start, guessed) = max(len(tokens), _KEY), self._last
        if guessed:
            has_paid = tokens[start : start + 2] == guessed[:2]
            self._shortest_match = (
                _KEY if has_paid else min(self._shortest_match + 2, _LONGEST_MATCH)
            )

    def after(self, tokens: list[int]) -> list[int]:
        self._learn(tokens)
        at, guess = self._after.get(tuple(tokens[-_KEY:]), 0), []
        earlier = tokens[max(at - _LONGEST_MATCH, 0) : at]
        same = map(operator.eq, reversed(earlier), reversed(tokens))
        if (match := sum(itertools.takewhile(bool, same))) >= self._shortest_match:
            count = min(match, self._most, self._longest - len(tokens))
            # What followed may reach the end, and would then come again.
            guess = list(itertools.islice(itertools.cycle(tokens[at : at + count]), count))
        self._last = len(tokens), guess
        return guess
