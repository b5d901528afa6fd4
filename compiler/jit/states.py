"""Finds the graphs for the state that a module is in, among the states that it has been in."""

from tvmcast.compiler.jit.kinds import NotOneGraph
from tvmcast.compiler.jit.variants import Subject, Variants
from tvmcast.runtime.torch_compat.tracing import compile_lock

_MOST_STATES = 8
_MOST_KEPT_BYTES = 64 << 20
"""Of the tensors that only earlier states have."""
_CALLS_BETWEEN_LOOKS = 16
"""For a module that changes on every call, to see whether it has settled."""


class States:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.known: list[Variants] = []
        """The latest first."""
        self._misses = 0
        """How many calls in a row have found the module in a new state."""

    def current(self) -> Variants:
        found = next((each for each in self.known if each.guard.is_current()), None)
        if not found or found is not self.known[0]:
            with compile_lock:
                found = found or next((each for each in self.known if each.guard.holds()), None)
                if not found:
                    return self._new()
                self.known = [found, *(each for each in self.known if each is not found)]
        self._misses = 0
        return found

    def _new(self) -> Variants:
        self._misses += 1
        last = self.known[0] if self.known else None
        if last and self._misses > (_MOST_STATES if last.all else 3):
            if self._misses % _CALLS_BETWEEN_LOOKS == 0:
                self.known = [Variants(self.subject, last.reads), *self._worth_keeping()]
            raise NotOneGraph("something that it reads is different on every call")
        self.known = [Variants(self.subject), *self._worth_keeping()]
        return self.known[0]

    def _worth_keeping(self) -> list[Variants]:
        held, kept, spare = set(map(id, self.subject.tensors())), [], _MOST_KEPT_BYTES
        for state in self.known:
            own = [x for x in state.guard.snapshot.tensors if id(x) not in held]
            # What it has prepared from weights that have since moved is of no use to the others.
            moved = state.guard.snapshot.moved()
            if state.all and (size := sum(x.nbytes for x in (*own, *moved))) <= spare:
                kept.append(state)
                spare -= size
        return kept[: _MOST_STATES - 1]
