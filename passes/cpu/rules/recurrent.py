"""LSTM, GRU and plain RNN layers: one kernel for all steps, each shared by the threads."""

from tvmcast.passes import ops
from tvmcast.passes.cpu.code import Value
from tvmcast.passes.cpu.elementwise import apply
from tvmcast.passes.cpu.kernel import Kernel
from tvmcast.passes.cpu.machine import even_rows
from tvmcast.passes.cpu.rules.pointwise import positions
from tvmcast.passes.cpu.tile import Tile
from tvmcast.runtime.symbolic import ceildiv, product, unflatten


def _cell(kind: str, inputs: list[Value], hidden: list[Value], state: list[Value]) -> list[Value]:
    """The next state, from each gate's projection of the input and of the hidden state."""
    if kind == "gru":
        reset, update = (apply("sigmoid", inputs[gate] + hidden[gate]) for gate in (0, 1))
        candidate = apply("tanh", inputs[2] + reset * hidden[2])
        return [(state[0] - candidate) * update + candidate]
    gates = [x + h for x, h in zip(inputs, hidden)]
    if kind == "lstm":
        admit, forget, release = (apply("sigmoid", gates[gate]) for gate in (0, 1, 3))
        memory = forget * state[1] + admit * apply("tanh", gates[2])
        return [release * apply("tanh", memory), memory]
    return [apply("tanh", gates[0]) if kind == "rnn_tanh" else gates[0].at_least(0.0)]


def schedule(kernel: Kernel) -> None:
    node, lanes = kernel.root, kernel.lanes
    inputs, panels, bias, initial = node.args
    steps, (states, batch, hidden) = inputs.shape[0], initial.shape
    kind, reverse = node.attrs["cell"], node.attrs["reverse"]
    gates, zero = ops.GATES[kind], kernel.constant(0, node.dtype)
    assert isinstance(states, int)

    for state, row, unit in positions(kernel, initial.shape, range(2, 3), shared=False):
        value = kernel.value(initial, (state, row, unit))
        kernel.store((state, steps if reverse else 0, row, unit), value)

    rows = even_rows(batch, kernel.machine.tile_rows(gates))
    tasks = (panels.shape[0], ceildiv(batch, rows))
    work = product(tasks) * hidden * gates * (rows + 2)
    with kernel.each(steps) as step, kernel.shared(product(tasks), work) as task:
        time = steps - 1 - step if reverse else step
        before, after = (time + 1, time) if reverse else (time, time + 1)
        panel, group = unflatten(task, tasks)
        first, last = kernel.size(group * rows), kernel.size(batch - 1)
        members = [kernel.index((first + row).at_most(last), batch) for row in range(rows)]
        tile = Tile(kernel, rows, gates, lambda *_: zero)
        with kernel.each(hidden) as k, kernel.vector_at(kernel.size(0), lanes) as lane:
            weights = [kernel.value(panels, (panel, k, gate, lane)) for gate in range(gates)]
            tile.accumulate(lambda row: kernel.load(node, (0, before, members[row], k)), weights)
        sums = kernel.scratch(node.dtype, rows * gates * lanes)
        tile.spill(sums, kernel.size(0))
        with (
            kernel.loop(0, (last + 1 - first).at_most(rows)) as member,
            kernel.vector_at(kernel.size(panel * lanes), hidden) as unit,
        ):
            row = kernel.index(first + member, batch)
            units = [hidden * gate + unit for gate in range(gates)]
            projected = [
                sums.load((member * gates + gate) * lanes, lanes) + kernel.value(bias, (at,))
                for gate, at in enumerate(units)
            ]
            given = [kernel.value(inputs, (time, row, at)) for at in units]
            previous = [kernel.load(node, (state, before, row, unit)) for state in range(states)]
            for state, value in enumerate(_cell(kind, given, projected, previous)):
                kernel.store((state, after, row, unit), value)
