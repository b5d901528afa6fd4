"""LSTM, GRU and plain RNN layers: one kernel for all steps, each shared by the threads."""

from tvmcast.passes.codegen.builder import serial
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.machine import even_rows
from tvmcast.passes.codegen.cpu.rules.pointwise import positions
from tvmcast.passes.codegen.cpu.tile import Tile
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.table import schedules
from tvmcast.runtime.core.symbolic import ceildiv, product, unflatten


@schedules("recurrent", "cpu")
def schedule(kernel: Kernel) -> None:
    node, lanes = kernel.root, kernel.lanes
    inputs, panels, _, initial = node.args
    steps, (_, batch, hidden) = inputs.shape[0], initial.shape
    kind, reverse = node.attrs["cell"], node.attrs["reverse"]
    gates = ops.GATES[kind]

    for state, row, unit in positions(kernel, initial.shape, range(2, 3), parallel=False):
        value = kernel.value(initial, (state, row, unit))
        kernel.store((state, steps if reverse else 0, row, unit), value)

    rows = even_rows(batch, kernel.machine.tile_rows(gates))
    tasks = (panels.shape[0], ceildiv(batch, rows))
    work = product(tasks) * hidden * gates * (rows + 2)
    with kernel.each(steps) as step, kernel.parallel(product(tasks), work) as task:
        before = serial.times(node, step)[1]
        panel, group = unflatten(task, tasks)
        first, last = kernel.size(group * rows), kernel.size(batch - 1)
        members = [kernel.index((first + row).at_most(last), batch) for row in range(rows)]
        tile = Tile(kernel, rows, gates)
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
            totals = [sums.load((member * gates + gate) * lanes, lanes) for gate in range(gates)]
            serial.advance_cell(kernel, step, row, unit, totals)
