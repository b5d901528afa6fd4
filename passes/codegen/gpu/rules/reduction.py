"""Reductions, softmax, the norms and matrix-vector products: a group of threads for each row.

Neighbouring threads take neighbouring terms if the row ends the tensor, and else neighbouring rows.
"""

from collections.abc import Iterator

from tvmcast.passes.codegen.builder import elementwise
from tvmcast.passes.codegen.builder.code import Value, Variable, storage_dtype
from tvmcast.passes.codegen.builder.loops import LONGEST_RUN
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.codegen.gpu.machine import THREADS
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.table import schedules
from tvmcast.runtime.core.symbolic import Shape, at_least, ceildiv, estimate, product, unflatten

_TERMS_PER_THREAD = 4


def _power_of_two(at_least: int) -> int:
    return 1 << (max(at_least, 1) - 1).bit_length()


class _ThreadGroups:
    def __init__(self, kernel: Kernel, first: Node) -> None:
        self.kernel, self.shape, self.kept = kernel, first.args[0].shape, first.shape
        axes = first.attrs["axes"]
        self.folded = tuple(n if axis in axes else 1 for axis, n in enumerate(self.shape))
        rows, self.terms = product(self.kept), product(self.folded)
        self.in_row = max(axis for axis, n in enumerate(self.shape) if n != 1) in axes
        abreast = 1 if self.in_row else min(kernel.gpu.wavefront, _power_of_two(estimate(rows)))
        wanted = _power_of_two(estimate(self.terms) // _TERMS_PER_THREAD)
        # A lone row has the block to itself anyway.
        self.size = (
            THREADS
            if rows == 1 and not isinstance(self.terms, int)
            else min(THREADS // abreast, wanted)
        )
        self.count, thread = THREADS // self.size, kernel.thread
        self.group, self.member = thread & self.count - 1, thread / self.count
        if self.in_row:
            self.group, self.member = thread / self.size, thread & self.size - 1
        (block,) = kernel.block_in((ceildiv(rows, self.count),))
        # Threads past the last row repeat it, because all must reach each barrier.
        position = kernel.size(block * self.count) + self.group
        self.is_real = position < kernel.size(rows)
        self.row = unflatten(kernel.clamped(position, rows), self.kept)

    def _share(self) -> Value:
        """How many terms this thread takes."""
        return (self.kernel.size(self.terms + self.size - 1) - self.member) / self.size

    def positions(self, first: Value | int = 0, count: Value | None = None) -> Iterator[Shape]:
        kernel = self.kernel
        with kernel.loop(first, (count or self._share()) + first) as step:
            term = unflatten(kernel.index(step * self.size + self.member, self.terms), self.folded)
            yield tuple(a + b for a, b in zip(self.row, term))

    def _together(self, combine: str, value: Value) -> Value:
        kernel, wavefront = self.kernel, self.kernel.gpu.wavefront
        shuffled = min(self.size, wavefront) if self.in_row and value.dtype == "float32" else 1
        for bit in range(shuffled.bit_length() - 1):
            other = kernel.from_lane(value, (kernel.thread & wavefront - 1) ^ (1 << bit))
            value = elementwise.apply(combine, value, other)
        parts = self.size // shuffled
        if parts == 1:
            return value
        memory = kernel.shared_memory(storage_dtype(value.dtype), parts * self.count)
        with kernel.when((self.member & shuffled - 1).equals(0)):
            stored = elementwise.to_storage(value, value.dtype)
            memory.store(self.member / shuffled * self.count + self.group, stored)
        kernel.barrier()
        total = Variable(kernel.identity(combine, value.dtype))
        with kernel.loop(0, parts) as part:
            partial = elementwise.from_storage(
                memory.load(part * self.count + self.group), value.dtype
            )
            total.set(elementwise.apply(combine, total.get(), partial))
        return total.get()

    def _folded(self, node: Node, terms: Iterator[Value]) -> Value:
        combine = node.attrs["combine"]
        total = Variable(self.kernel.identity(combine, node.dtype))
        for term in terms:
            total.set(elementwise.apply(combine, total.get(), term))
        return total.get()

    def fold(self, node: Node) -> Value:
        def run(*span: Value) -> Value:
            terms = (self.kernel.value(node.args[0], index) for index in self.positions(*span))
            return self._folded(node, terms)

        if node.attrs["combine"] != "add" or at_least(LONGEST_RUN * self.size, self.terms):
            return self._together(node.attrs["combine"], run())
        runs = (run(*span) for span in self.kernel.runs(self._share()))
        return self._together("add", self._folded(node, runs))


@schedules("reduce", "gpu")
def schedule(kernel: Kernel) -> None:
    reductions = [node for node in kernel.nodes if node.op == "reduce"]
    groups = _ThreadGroups(kernel, reductions[0])
    for node in reductions:
        kernel.given[node] = groups.fold(node)
    with kernel.when(groups.is_real):
        if kernel.root.numel == product(groups.kept):
            with kernel.when(groups.member.equals(0)):
                kernel.write(groups.row, groups.kept)
        else:
            for index in groups.positions():
                kernel.write(index, groups.shape)
