"""The steps of `recurrent_adjoint`, which carries a recurrent layer's gradients back in time.

It gives its first operand plus all that reaches each state from later steps. The operands are:

- the gradient of the layer's history, [states, steps + 1, batch, hidden]
- each state's slope by the gates, [states, steps, batch, gates * hidden]
- its slope by each state before it, [states, states, steps, batch, hidden]
- the weight, [gates * hidden, hidden]
"""

import functools

from tvmcast.passes.codegen.builder.code import Value
from tvmcast.passes.codegen.builder.evaluator import Evaluator
from tvmcast.runtime.core.symbolic import Size


def states(kernel: Evaluator) -> range:
    count = kernel.root.shape[0]
    assert isinstance(count, int)
    return range(count)


def start(kernel: Evaluator, row: Size, unit: Size) -> None:
    """Copies the gradients of the last states, to which no later step adds."""
    for state in states(kernel):
        index = (state, kernel.root.shape[1] - 1, row, unit)
        kernel.store(index, kernel.value(kernel.root.args[0], index))


def gate_gradient(kernel: Evaluator, time: Size, row: Size, gate: Size, unit: Size) -> Value:
    node = kernel.root
    terms = (
        kernel.load(node, (state, time + 1, row, unit))
        * kernel.value(node.args[1], (state, time, row, gate * node.shape[3] + unit))
        for state in states(kernel)
    )
    return functools.reduce(Value.__add__, terms)


def step_back(kernel: Evaluator, time: Size, row: Size, unit: Size, through_gates: Value) -> None:
    node = kernel.root
    direct, _, slopes, _ = node.args
    for state in states(kernel):
        total = kernel.value(direct, (state, time, row, unit))
        for later in states(kernel):
            slope = kernel.value(slopes, (later, state, time, row, unit))
            total = kernel.fma(kernel.load(node, (later, time + 1, row, unit)), slope, total)
        kernel.store((state, time, row, unit), total if state else total + through_gates)
