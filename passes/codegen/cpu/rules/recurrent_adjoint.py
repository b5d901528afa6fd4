"""A recurrent layer's backward pass: each task takes a few sequences through all steps."""

from tvmcast.passes.codegen.builder import recurrent_gradients
from tvmcast.passes.codegen.builder.code import Variable
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.machine import even_rows
from tvmcast.passes.ir.table import schedules
from tvmcast.runtime.core.symbolic import ceildiv

_ROWS = 8


@schedules("recurrent_adjoint", "cpu")
def schedule(kernel: Kernel) -> None:
    node, lanes = kernel.root, kernel.lanes
    (_, steps, batch, width), weight, hidden = node.args[1].shape, node.args[3], node.shape[3]
    assert isinstance(width, int) and isinstance(hidden, int)
    rows = even_rows(batch, _ROWS)
    with kernel.parallel(ceildiv(batch, rows), node.numel * width) as group:
        first = kernel.size(group * rows)
        count = (kernel.size(batch) - first).at_most(rows)
        gates = kernel.scratch(node.dtype, rows * width + lanes)
        sums = kernel.scratch(node.dtype, rows * lanes)
        with kernel.loop(0, count) as member:
            for unit in kernel.vectors(hidden):
                recurrent_gradients.start(kernel, kernel.index(first + member, batch), unit)
        with kernel.each(steps) as step:
            time = steps - 1 - step
            with kernel.loop(0, rows) as member, kernel.each(width // hidden) as gate:
                row = kernel.index(first + member.at_most(count - 1), batch)
                for unit in kernel.vectors(hidden):
                    value = recurrent_gradients.gate_gradient(kernel, time, row, gate, unit)
                    gates.store(member * width + kernel.size(gate * hidden + unit), value)
            for unit in kernel.vectors(hidden):
                zero = kernel.constant(0, node.dtype).spread(lanes)
                totals = [Variable(zero) for _ in range(rows)]
                with kernel.each(width) as k:
                    factor = kernel.value(weight, (k, unit))
                    for at, total in enumerate(totals):
                        term = gates.load(kernel.size(k + at * width))
                        total.set(kernel.fma(term, factor, total.get()))
                for at, total in enumerate(totals):
                    sums.store(at * lanes, total.get())
                with kernel.loop(0, count) as member:
                    row, summed = (
                        kernel.index(first + member, batch),
                        sums.load(member * lanes, lanes),
                    )
                    recurrent_gradients.step_back(kernel, time, row, unit, summed)
