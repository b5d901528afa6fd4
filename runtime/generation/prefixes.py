"""Keeps the state of sequences that have ended, for prompts that start as they did."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable

from tvmcast.runtime.generation.drafts import SHORTEST_RUN
from tvmcast.runtime.generation.sequence import Sequence

_MOST_KEPT, _SHORTEST = 16, 16
_COPIES_IN_A_READ = 32
"""How many tokens' keys are copied to new memory in the time that a model reads one."""


def _common(first: Sequence, second: list[int]) -> int:
    differences = itertools.compress(itertools.count(), map(operator.ne, first.tokens, second))
    return min(next(differences, len(second)), first.length)


def _can_trim(sequence: Sequence, length: int) -> bool:
    return sequence.state is not None and sequence.state.can_trim(sequence.length, length)


class Prefixes:
    def __init__(self, most_bytes: Callable[[int], int]) -> None:
        self._most_bytes = functools.lru_cache(2 * _MOST_KEPT)(most_bytes)
        self.kept: list[Sequence] = []
        """The one that was used last comes last."""

    def fit(self, room: int) -> None:
        """Drops those that were used longest ago, until the rest take at most `room` bytes."""
        while self.kept and sum(self._most_bytes(entry.length) for entry in self.kept) > room:
            del self.kept[0]

    def keep(self, sequence: Sequence) -> None:
        """Keeps a copy of its state, or the state itself if no other sequence has a row in it."""
        if not sequence.state or sequence.length < _SHORTEST:
            return
        entry = Sequence(sequence.tokens[: sequence.length])
        entry.state, entry.length, entry.row = sequence.state, sequence.length, sequence.row
        if sequence.state.rows > 1 or sequence.checkpoints:
            entry.go_on_from(entry, entry.length)

        def is_inside(old: Sequence) -> bool:
            return _common(old, entry.tokens) == old.length and _can_trim(entry, old.length)

        self.kept = [*itertools.filterfalse(is_inside, self.kept), entry][-_MOST_KEPT:]

    def resume(self, sequence: Sequence, running: Iterable[Sequence], trims: bool) -> None:
        """Starts a sequence from the longest prefix of it that has been read.

        Unless every state `trims`, it also plans where to keep copies of its own.
        """
        wanted = sequence.tokens[:-SHORTEST_RUN]
        common = {other: _common(other, wanted) for other in (*running, *self.kept)}
        usable = (x for x, length in common.items() if length >= _SHORTEST and _can_trim(x, length))
        if best := max(usable, key=common.__getitem__, default=None):
            # To read the end of it again, should that be needed, takes less than to copy the rest.
            lost = best.length - common[best]
            if (
                trims
                and best in self.kept
                and lost <= SHORTEST_RUN + best.length // _COPIES_IN_A_READ
            ):
                self.kept.remove(best)
                sequence.take_over(best, common[best])
            else:
                sequence.go_on_from(best, common[best])
                self.kept.sort(key=lambda entry: entry is best)
            sequence.reused = min(sequence.length, sequence.prompt)
        if not trims:
            # Where callers' prompts have parted, and before a chat template's last few tokens.
            for length in max(common.values(), default=0), len(wanted):
                if length >= max([sequence.length, *sequence.checkpoints]) + _SHORTEST:
                    sequence.checkpoints.append(length)
