"""The steps of scans, scatters, solves and recurrent cells that one thread takes in order."""

from collections.abc import Callable

from tvmcast.passes.codegen.builder.code import Value, Variable
from tvmcast.passes.codegen.builder.elementwise import apply
from tvmcast.passes.codegen.builder.evaluator import Evaluator
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.table import schedules
from tvmcast.runtime.core.symbolic import Shape, Size, ceildiv, product, unflatten


def scanned_in(node: Node) -> str:
    """The dtype that a scan accumulates in. PyTorch's running sums are float64 too."""
    return "float64" if node.dtype == "float32" else node.dtype


def scan_line(kernel: Evaluator, index_at: Callable[[Size], Shape], lanes: int) -> None:
    node, combine = kernel.root, kernel.root.attrs["combine"]
    dtype = scanned_in(node)
    total = Variable(kernel.identity(combine, dtype).spread(lanes))
    with kernel.each(node.shape[node.attrs["axis"]]) as step:
        term = kernel.value(node.args[0], index_at(step)).convert(dtype)
        total.set(apply(combine, total.get(), term))
        kernel.store(index_at(step), total.get().convert(node.dtype))


def scatter_one(kernel: Evaluator, index: Shape) -> None:
    node, combine = kernel.root, kernel.root.attrs["combine"]
    x, values, *tensors = node.args
    target = kernel.computed_index(node.attrs["axes"], tuple(tensors), x, index)
    value = kernel.value(values, index)
    if combine != "set":
        value = apply(combine, kernel.load(node, target), value)
    kernel.store(target, value)


@schedules("forward_substitution", "cpu", "gpu", "plain")
def forward_substitution(kernel: Evaluator) -> None:
    node = kernel.root
    (lower, given), (*batch, rows, columns) = node.args, node.shape
    tasks = (*batch, ceildiv(columns, kernel.lanes))
    with kernel.parallel(product(tasks), product(tasks) * rows * rows) as task:
        *matrix, vector = unflatten(task, tasks)
        start = kernel.size(vector * kernel.lanes)
        with kernel.vector_at(start, columns) as column, kernel.each(rows) as row:
            rest = Variable(kernel.value(given, (*matrix, row, column)).spread(kernel.lanes))
            with kernel.loop(0, kernel.size(row)) as step:
                earlier = kernel.index(step, rows)
                known = kernel.load(node, (*matrix, earlier, column))
                rest.set(rest.get() - kernel.value(lower, (*matrix, row, earlier)) * known)
            diagonal = (
                1 if node.attrs["unit_diagonal"] else kernel.value(lower, (*matrix, row, row))
            )
            kernel.store((*matrix, row, column), rest.get() / diagonal)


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


def times(node: Node, step: Size) -> tuple[Size, Size, Size]:
    """For a recurrent op's step: the input that it reads, and the states before and after it."""
    if not node.attrs["reverse"]:
        return step, step, step + 1
    time = node.args[0].shape[0] - 1 - step
    return time, time + 1, time


def advance_cell(kernel: Evaluator, step: Size, row: Size, unit: Size, sums: list[Value]) -> None:
    """Stores the next state, given each gate's product with the hidden state."""
    node = kernel.root
    inputs, _, bias, initial = node.args
    (states, _, hidden), (time, before, after) = initial.shape, times(node, step)
    assert isinstance(states, int)
    units = [hidden * gate + unit for gate in range(len(sums))]
    projected = [total + kernel.value(bias, (at,)) for total, at in zip(sums, units)]
    given = [kernel.value(inputs, (time, row, at)) for at in units]
    previous = [kernel.load(node, (state, before, row, unit)) for state in range(states)]
    for state, value in enumerate(_cell(node.attrs["cell"], given, projected, previous)):
        kernel.store((state, after, row, unit), value)
