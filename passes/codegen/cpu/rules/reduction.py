"""Reductions, softmax and the norms: each row is folded, perhaps several times, then written.

Vectors run along the row if it ends the tensor, and across neighbouring rows otherwise.
"""

import functools
from collections.abc import Iterator

from tvmcast.passes.codegen.builder import elementwise
from tvmcast.passes.codegen.builder.code import Value, Variable
from tvmcast.passes.codegen.cpu.kernel import CHAINS, Kernel
from tvmcast.passes.codegen.cpu.rules.pointwise import cheapest, trailing_axes
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.table import schedules
from tvmcast.runtime.core.dtypes import FLOATS
from tvmcast.runtime.core.symbolic import Shape, Size, ceildiv, product, unflatten

# A float32 accumulator that takes more terms than this loses digits that PyTorch keeps.
_LONGEST_FLOAT32_SUM = 512
# These also look for NaN, and no order changes their result.
_TWO_STEPS = ("maximum", "minimum")


def across_lanes(combine: str, vector: Value) -> Value:
    if vector.dtype == "bool":
        return vector.any() if combine in ("add", "maximum") else ~(~vector).any()
    while vector.lanes > 1:
        half = vector.lanes // 2
        sides = (vector.code.shuffle([vector], range(at, at + half)) for at in (0, half))
        vector = elementwise.apply(combine, *sides)
    return vector


def _emit(kernel: Kernel, reductions: list[Node], along: range, chains: int) -> None:
    shape, kept, axes = (
        reductions[0].args[0].shape,
        reductions[0].shape,
        reductions[0].attrs["axes"],
    )
    in_row = along.start in axes
    inner, length = shape[along.start :], product(shape[along.start :])
    outer_kept = kept[: along.start]
    outer_folded = tuple(shape[axis] if axis in axes else 1 for axis in range(along.start))
    terms = product(outer_folded) * (ceildiv(length, kernel.lanes) if in_row else 1)

    def row_positions(row: Shape, chains: int) -> Iterator[Shape]:
        with kernel.each(product(outer_folded)) as step:
            head = [a + b for a, b in zip(row, unflatten(step, outer_folded))]
            if in_row:
                for column in kernel.vectors(length, chains=chains):
                    yield (*head, *unflatten(column, inner))
            else:
                yield (*head, *row[along.start :])

    def fold(node: Node, row: Shape) -> Value:
        combine, dtype = node.attrs["combine"], node.dtype
        is_short = isinstance(terms, int) and terms <= _LONGEST_FLOAT32_SUM
        if combine == "add" and dtype == "float32" and not is_short:
            dtype = "float64"
        identity = kernel.identity(combine, dtype)
        totals = [Variable(identity.spread(kernel.lanes)) for _ in range(chains if in_row else 1)]
        for index in row_positions(row, chains):
            term = kernel.value(node.args[0], index).convert(dtype)
            if in_row and kernel.mask is not None:
                term = kernel.mask.select(term, identity)
            totals[kernel.chain].set(elementwise.apply(combine, totals[kernel.chain].get(), term))
        total = functools.reduce(
            functools.partial(elementwise.apply, combine), map(Variable.get, totals)
        )
        return (across_lanes(combine, total) if in_row else total).convert(node.dtype)

    def process(row: Shape) -> None:
        for node in reductions:
            kernel.given[node] = fold(node, row)
        if kernel.root.numel == product(kept):
            kernel.write(row, kept)
        else:
            for index in row_positions(row, min(chains, kernel.chains())):
                kernel.write(index, shape)

    columns: Size = 1 if in_row else ceildiv(length, kernel.lanes)
    tasks = (*outer_kept, columns)
    with kernel.parallel(product(tasks), product(tasks) * terms * len(kernel.nodes)) as task:
        *row, column = unflatten(task, tasks)
        if in_row:
            process((*row, *[0] * len(inner)))
        else:
            with kernel.vector_at(kernel.size(column * kernel.lanes), length) as position:
                process((*row, *unflatten(position, inner)))


@schedules("reduce", "cpu")
def schedule(kernel: Kernel) -> None:
    reductions = [node for node in kernel.nodes if node.op == "reduce"]
    shape, axes = reductions[0].args[0].shape, reductions[0].attrs["axes"]
    real = [axis for axis, extent in enumerate(shape) if extent != 1]
    unlike_last = [axis for axis in real if (axis in axes) != (real[-1] in axes)]
    choices = trailing_axes(shape, max(unlike_last, default=-1) + 1, kernel.lanes)

    def emit(target: Kernel, along: range, chains: int = 1) -> None:
        _emit(target, reductions, along, chains)

    # One chain is the shortest code, but it would change the rounding of floats.
    is_exact = not any(node.dtype in FLOATS for node in reductions)
    chains = 1 if kernel.runs_once and is_exact else CHAINS
    if not kernel.runs_once and all(x.attrs["combine"] in _TWO_STEPS for x in reductions):
        chains *= 2
    emit(kernel, cheapest(kernel, shape, choices, emit), chains)
