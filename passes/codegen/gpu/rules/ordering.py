"""Sorts, scans and scatters in parallel. None uses atomics, so each run gives the same result."""

from tvmcast.passes.codegen.builder import elementwise, serial
from tvmcast.passes.codegen.builder.code import Buffer, Value, Variable, storage_dtype
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.codegen.gpu.machine import THREADS
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.table import schedules
from tvmcast.runtime.core.symbolic import (
    Shape,
    Size,
    estimate,
    flatten,
    minimum,
    product,
    unflatten,
)

_POSITION_BITS = 32
_ENOUGH_LINES = 1024
"""From here on, a thread for each line of a scan keeps a GPU busy."""


def _merges(extent: Size) -> Size:
    """The logarithm of `extent`, rounded up."""
    return sum(minimum((extent - 1) // 2**bit, 1) for bit in range(_POSITION_BITS))


def _precedes(kernel: Kernel, row: Shape, a: Value, b: Value) -> Value:
    """Whether a sort puts the row's position `a` before `b`."""
    node = kernel.root
    keys = [kernel.value(node.args[0], (*row, kernel.index(at, node.shape[-1]))) for at in (a, b)]
    x, y = reversed(keys) if node.attrs["descending"] else keys
    x_is_nan, y_is_nan = (~elementwise.apply("eq", key, key) for key in (x, y))
    ties = elementwise.apply("eq", x, y) | (x_is_nan & y_is_nan)
    return ties.select(a < b, elementwise.apply("lt", x, y) | y_is_nan)


class _Order:
    """A row's positions. Merges read one half of each int64, and write the other."""

    def __init__(self, kernel: Kernel, row: Shape, merges: Value) -> None:
        self._first, self._merges = kernel.size(flatten((*row, 0), kernel.root.shape)), merges
        self._halves: Buffer = kernel.memory(
            "halves", kernel.addresses[kernel.results[1]], "uint32"
        )

    def _half(self, place: Value, merges: Value) -> Value:
        return (self._first + place) * 2 + (merges & 1)

    def at(self, place: Value) -> Value:
        stored = self._halves.load(self._half(place, self._merges)).convert("int64")
        return self._merges.equals(0).select(place, stored)

    def move(self, position: Value, place: Value) -> None:
        self._halves.store(self._half(place, self._merges + 1), position.convert("uint32"))


@schedules("sort", "gpu")
def merge(kernel: Kernel) -> None:
    """Each launch merges pairs of runs: every entry searches the other run for its place.

    Only the first `count` of a run are kept, so a top-k soon has little left to do.
    """
    node = kernel.root
    kernel.repeats, width = _merges(node.shape[-1]), kernel.size(1) << kernel.repeat
    length, count = kernel.size(node.shape[-1]), kernel.size(node.attrs["count"])
    with kernel.thread_in(node.shape) as (*row, index):
        place, order = kernel.size(index), _Order(kernel, tuple(row), kernel.repeat)
        rank = place & width - 1
        with kernel.when(rank < count):
            own, other = order.at(place), (place - rank) ^ width
            size = (length - other).at_most(width).at_most(count)
            low, high = Variable(kernel.size(0)), Variable(size)
            with kernel.loop(0, kernel.repeat + 1), kernel.when(low.get() < high.get()):
                middle = low.get() + high.get() >> 1
                is_after = _precedes(kernel, tuple(row), order.at(other + middle), own)
                low.set(is_after.select(middle + 1, low.get()))
                high.set(is_after.select(high.get(), middle))
            order.move(own, (place & ~(width * 2 - 1)) + rank + low.get())


@schedules("sort", "gpu")
def gather_sorted(kernel: Kernel) -> None:
    node, extent = kernel.root, kernel.root.shape[-1]
    kept = (*node.shape[:-1], minimum(node.attrs["count"], extent))
    with kernel.thread_in(kept) as (*row, index):
        position = _Order(kernel, tuple(row), kernel.size(_merges(extent))).at(kernel.size(index))
        source = (*row, kernel.index(position, extent))
        kernel.store((*row, index), kernel.value(node.args[0], source))
        # As an int64, a compiler could move this ahead of the read.
        halves = kernel.memory("whole", kernel.addresses[kernel.results[1]], "uint32")
        first = kernel.size(flatten((*row, index), node.shape)) * 2
        halves.store(first, position.convert("uint32"))
        halves.store(first + 1, kernel.constant(0, "uint32"))


def _scan_in_spans(kernel: Kernel, lines: Shape) -> None:
    """A block for each line. A thread folds its span, and then scans it from those before it."""
    node, axis, combine = kernel.root, kernel.root.attrs["axis"], kernel.root.attrs["combine"]
    line, extent = kernel.block_in(lines), node.shape[axis]
    dtype, span = serial.scanned_in(node), kernel.size((extent + THREADS - 1) // THREADS)
    start = kernel.thread * span
    stop, total = (
        (start + span).at_most(kernel.size(extent)),
        Variable(kernel.identity(combine, dtype)),
    )

    def fold(stores: bool) -> None:
        with kernel.loop(start, stop) as step:
            index = ops.replaced(line, axis, kernel.index(step, extent))
            term = kernel.value(node.args[0], index).convert(dtype)
            total.set(elementwise.apply(combine, total.get(), term))
            if stores:
                kernel.store(index, total.get().convert(node.dtype))

    fold(stores=False)
    totals = kernel.shared_memory(storage_dtype(dtype), THREADS)
    totals.store(kernel.thread, elementwise.to_storage(total.get(), dtype))
    kernel.barrier()
    total.set(kernel.identity(combine, dtype))
    with kernel.loop(0, kernel.thread) as earlier:
        term = elementwise.from_storage(totals.load(earlier), dtype)
        total.set(elementwise.apply(combine, total.get(), term))
    fold(stores=True)


@schedules("scan", "gpu")
def scan(kernel: Kernel) -> None:
    node, axis = kernel.root, kernel.root.attrs["axis"]
    lines, extent = ops.replaced(node.shape, axis, 1), node.shape[axis]
    is_long = not isinstance(extent, int) or extent >= THREADS
    # A span's own product could overflow where the running one, after a zero, does not.
    if is_long and estimate(product(lines)) < _ENOUGH_LINES and node.attrs["combine"] != "mul":
        _scan_in_spans(kernel, lines)
        return
    with kernel.thread_in(lines) as line:
        serial.scan_line(kernel, lambda step: ops.replaced(line, axis, step), lanes=1)


@schedules("scatter", "gpu")
def copy_base(kernel: Kernel) -> None:
    """Copies a scatter's base to its result, unless they share memory, as in a cache."""
    base = kernel.root.args[0]
    with kernel.thread_in(base.shape) as index:
        if base.op != "input":
            kernel.store(index, kernel.value(base, index))
            return
        kernel.copies.append((kernel.position_of(base), kernel.position_of(kernel.root)))
        with kernel.when(~kernel.addresses[base].equals(kernel.addresses[kernel.root])):
            kernel.store(index, kernel.value(base, index))


@schedules("scatter", "gpu")
def scatter(kernel: Kernel) -> None:
    """Scatters with one thread for all values that meet, in order, as the CPU does."""
    node = kernel.root
    shape, axes = node.args[1].shape, node.attrs["axes"]
    apart = tuple(n if axis in axes else 1 for axis, n in enumerate(shape))
    in_turn = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    count = product(in_turn)

    def take(line: Shape, step: Size) -> None:
        serial.scatter_one(kernel, tuple(a + b for a, b in zip(line, unflatten(step, in_turn))))

    if not node.attrs.get("is_sorted"):
        with kernel.thread_in(apart) as line, kernel.each(count) as step:
            take(line, step)
        return
    with kernel.thread_in((count, *apart)) as index:
        rank, line, (targets, order) = index[0], index[1:], node.args[-2:]

        def read(x: Node, place: Value) -> Value:
            return kernel.value(x, (*line, kernel.clamped(place.at_least(0), count)))

        place, running = Variable(kernel.size(rank)), kernel.scratch("uint8", 1)
        target = read(targets, place.get())
        is_first = place.get().equals(0) | ~read(targets, place.get() - 1).equals(target)
        running.store(0, is_first.convert("uint8"))
        with kernel.while_set(running):
            take(line, kernel.index(read(order, place.get()), count))
            place.set(following := place.get() + 1)
            goes_on = (following < kernel.size(count)) & read(targets, following).equals(target)
            running.store(0, goes_on.convert("uint8"))
