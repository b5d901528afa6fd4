"""A recurrent layer's backward pass: one launch for each step."""

from tvmcast.passes.codegen.builder import recurrent_gradients
from tvmcast.passes.codegen.builder.code import Variable
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.ir.table import schedules


@schedules("recurrent_adjoint", "gpu")
def start(kernel: Kernel) -> None:
    with kernel.thread_in(kernel.root.shape[2:]) as (row, unit):
        recurrent_gradients.start(kernel, row, unit)


@schedules("recurrent_adjoint", "gpu")
def step(kernel: Kernel) -> None:
    node = kernel.root
    (_, steps, batch, width), weight, hidden = node.args[1].shape, node.args[3], node.shape[3]
    kernel.repeats = steps
    time = steps - 1 - kernel.index(kernel.repeat, steps)
    with kernel.thread_in((batch, hidden)) as (row, unit):
        total = Variable(kernel.constant(0, node.dtype))
        with kernel.each(width // hidden) as gate, kernel.each(hidden) as k:
            term = recurrent_gradients.gate_gradient(kernel, time, row, gate, k)
            total.set(
                kernel.fma(term, kernel.value(weight, (gate * hidden + k, unit)), total.get())
            )
        recurrent_gradients.step_back(kernel, time, row, unit, total.get())
