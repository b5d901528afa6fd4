"""Ops whose order matters: scans, scatters, sorts, and checks that may raise."""

from tvmcast.passes.cpu import elementwise
from tvmcast.passes.cpu.code import Value, Variable
from tvmcast.passes.cpu.kernel import Kernel
from tvmcast.passes.cpu.rules.pointwise import fill, positions
from tvmcast.runtime.symbolic import Size, ceildiv, product, unflatten


def check(kernel: Kernel) -> None:
    """Runs on the calling thread, where an error can be raised."""
    node = kernel.root
    x, valid = node.args
    failed = Variable(kernel.constant(False, "bool"))
    along = range(max(node.rank - 1, 0), node.rank)
    for index in positions(kernel, node.shape, along, shared=False):
        wrong = ~kernel.value(valid, index)
        failed.set(failed.get() | (wrong if kernel.mask is None else wrong & kernel.mask).any())
        kernel.store(index, kernel.value(x, index))
    kernel.fail_unless(~failed.get(), node.attrs["error"], node.attrs["message"])


def scan(kernel: Kernel) -> None:
    node = kernel.root
    axis, combine = node.attrs["axis"], node.attrs["combine"]
    inner = node.shape[axis + 1 :]
    length = product(inner)
    tasks = (*node.shape[:axis], ceildiv(length, kernel.lanes))
    # PyTorch's running sums are in double precision too.
    dtype = "float64" if node.dtype == "float32" else node.dtype
    with kernel.shared(product(tasks), product(tasks) * node.shape[axis] * 4) as task:
        *outer, column = unflatten(task, tasks)
        with kernel.vector_at(kernel.size(column * kernel.lanes), length) as position:
            total = Variable(
                kernel.identity(combine, dtype).spread(1 if length == 1 else kernel.lanes)
            )
            with kernel.each(node.shape[axis]) as step:
                index = (*outer, step, *unflatten(position, inner))
                term = kernel.value(node.args[0], index).convert(dtype)
                total.set(elementwise.apply(combine, total.get(), term))
                kernel.store(index, total.get().convert(node.dtype))


def scatter(kernel: Kernel) -> None:
    """Writes in order, so that repeated positions give PyTorch's result. It may work in place."""
    node = kernel.root
    x, values, *tensors = node.args
    axes, combine, last = node.attrs["axes"], node.attrs["combine"], values.rank - 1
    if x.op == "input":
        with kernel.when(~kernel.addresses[x].equals(kernel.addresses[node])):
            fill(kernel, x)
    else:
        fill(kernel, x)
    writes_runs = last >= 0 and last in axes and all(t.shape[last] == 1 for t in tensors)
    along = range(last, last + 1) if writes_runs else range(values.rank, values.rank)
    for index in positions(kernel, values.shape, along, shared=False):
        target = kernel.computed_index(axes, tuple(tensors), x, index)
        value = kernel.value(values, index)
        if combine != "set":
            merged = elementwise.apply(combine, kernel.load(node, target), value)
            value = elementwise.cast(merged, node.dtype)
        kernel.store(target, value)


def argsort(kernel: Kernel) -> None:
    """Heapsort of each row's positions, stopping after `count`.

    The heap is stored backwards, so that each position taken from its top lands in its final place.
    """
    node = kernel.root
    *leading, extent = node.shape
    rows = product(leading)
    with kernel.shared(rows, rows * extent * 16) as task:
        row, length = unflatten(task, leading), kernel.size(extent)

        def slot(place: Value) -> tuple[Size, ...]:
            return (*row, kernel.index(length - 1 - place, extent))

        def precedes(a: Value, b: Value) -> Value:
            keys = [kernel.value(node.args[0], (*row, kernel.index(at, extent))) for at in (a, b)]
            x, y = reversed(keys) if node.attrs["descending"] else keys
            x_is_nan, y_is_nan = (~elementwise.apply("eq", key, key) for key in (x, y))
            ties = elementwise.apply("eq", x, y) | (x_is_nan & y_is_nan)
            return ties.select(a < b, elementwise.apply("lt", x, y) | y_is_nan)

        def sink(entry: Value, start: Value, size: Value) -> None:
            place, running = Variable(start), kernel.scratch("uint8", 1)
            running.store(0, (start * 2 + 1 < size).convert("uint8"))
            with kernel.while_set(running):
                left = place.get() * 2 + 1
                right = (left + 1).at_most(size - 1)
                first, second = kernel.load(node, slot(left)), kernel.load(node, slot(right))
                takes_right = precedes(second, first)
                child, winner = takes_right.select(right, left), takes_right.select(second, first)
                rises = precedes(winner, entry)
                with kernel.when(rises):
                    kernel.store(slot(place.get()), winner)
                    place.set(child)
                running.store(0, (rises & (child * 2 + 1 < size)).convert("uint8"))
            kernel.store(slot(place.get()), entry)

        with kernel.loop(0, length) as step:
            sink(step, length - 1 - step, length)
        with kernel.loop(0, kernel.size(node.attrs["count"]).at_most(length - 1)) as step:
            top, size = kernel.size(0), length - 1 - step
            displaced = kernel.load(node, slot(size))
            kernel.store(slot(size), kernel.load(node, slot(top)))
            sink(displaced, top, size)
