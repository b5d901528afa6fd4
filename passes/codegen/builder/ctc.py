"""The forward recursion of the CTC loss. Each sequence is one task."""

import functools
import math

from tvmcast.passes.codegen.builder.code import Value
from tvmcast.passes.codegen.builder.elementwise import apply
from tvmcast.passes.codegen.builder.evaluator import Evaluator
from tvmcast.passes.ir.table import schedules


def _log_of_sum(logs: list[Value]) -> Value:
    largest = functools.reduce(Value.at_least, logs)
    shift = largest.equals(-math.inf).select(0.0, largest)
    total = functools.reduce(Value.__add__, (apply("exp", x - shift) for x in logs))
    return apply("log", total) + shift


@schedules("alignments", "cpu", "gpu", "plain")
def alignments(kernel: Evaluator) -> None:
    """Computes CTC's forward variables from the emissions [batch, frames, states].

    The second operand says whether each state may be reached by a skip.
    Gives the log-probability of all paths to each state after 0 to `frames` frames. Two states that
    are never reached come first, so that every state has two before it.
    """
    node = kernel.root
    emissions, skips = node.args
    batch, frames, states = emissions.shape
    never = kernel.constant(-math.inf, node.dtype)
    with kernel.parallel(batch, emissions.numel * 4) as row:
        with kernel.each(states + 2) as state:
            kernel.store((row, 0, state), kernel.size(state).equals(2).select(0.0, never))
        with kernel.each(frames) as frame:
            for state in (0, 1):
                kernel.store((row, frame + 1, state), never)
            for state in kernel.vectors(states):
                skip, move, stay = (kernel.load(node, (row, frame, state + at)) for at in range(3))
                skip = kernel.value(skips, (row, state)).select(skip, never)
                total = _log_of_sum([stay, move, skip])
                emission = kernel.value(emissions, (row, frame, state))
                kernel.store((row, frame + 1, state + 2), total + emission)
