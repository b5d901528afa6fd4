"""Keeps the sequences that take a token together in the rows of one state."""

from tvmcast.runtime.generation.sequence import Sequence
from tvmcast.runtime.generation.state import State

_SLACK = 128


def rows_for(count: int) -> int:
    """How many rows a new batch gets, so that a few more sequences can join."""
    return count + count // 2


def _is_roomy(state: State, members: list[Sequence]) -> bool:
    longest = max(member.length for member in members)
    has_rows = len(members) <= state.rows <= 2 * rows_for(len(members))
    return has_rows and longest <= state.length <= longest + longest // 4 + _SLACK


def arrange(members: list[Sequence]) -> list[Sequence]:
    """Moves them into the first rows of one state, and returns them in that order.

    Joining costs a copy of one sequence, and so does leaving, as another fills the row.
    """
    state = max((member.state for member in members if member.state), key=lambda x: x.rows)
    if _is_roomy(state, members):
        placed = {x.row: x for x in members if x.state is state and x.row < len(members)}
        free = (row for row in range(len(members)) if row not in placed)
        for member, row in zip([x for x in members if placed.get(x.row) is not x], free):
            state.put(row, member.past(member.length))
            placed[row] = member
        members = [placed[row] for row in range(len(members))]
    else:
        state = state.fork([x.past(x.length) for x in members], rows_for(len(members)))
    state.batch = len(members)
    for row, member in enumerate(members):
        member.state, member.row = state, row
    return members
