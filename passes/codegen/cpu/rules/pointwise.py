"""The generic schedule: parallel over rows, and vectorised along the cheapest axes."""

from collections.abc import Callable, Iterator

from tvmcast.passes.codegen.builder.loops import divides
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.rules import transpose
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.indexing import reshape_index, stride
from tvmcast.passes.ir.table import schedules
from tvmcast.passes.transforms.contraction import at_most
from tvmcast.passes.transforms.fusion import is_list
from tvmcast.runtime.core.symbolic import (
    Shape,
    Size,
    at_least,
    ceildiv,
    estimate,
    product,
    unflatten,
)

_BLOCK = 1024
_ROW_COST = 4
_SHORT_ROW, _BAND = 64, 8


def positions(
    kernel: Kernel, shape: Shape, along: range, parallel: bool = True, chains: int = 1
) -> Iterator[Shape]:
    """Visits `shape` with vectors that run along the axes in `along`, taken as one."""
    inner, outer = shape[along.start : along.stop], shape[: along.start] + shape[along.stop :]
    length = product(inner)
    blocks = 1 if isinstance(length, int) and length <= _BLOCK else ceildiv(length, _BLOCK)
    work = product(outer) * ceildiv(length, kernel.lanes) * len(kernel.nodes) if parallel else 0
    split = (*outer[: along.start], blocks, *outer[along.start :])
    with kernel.parallel(product(split), work) as task:
        at = unflatten(task, split)
        start = at[along.start] * _BLOCK
        for column in kernel.vectors(length, start, None if blocks == 1 else _BLOCK, chains):
            yield (*at[: along.start], *unflatten(column, inner), *at[along.start + 1 :])


def _swapped_axis(kernel: Kernel, shape: Shape) -> int | None:
    """The axis along which short rows are neighbours in the operand, if not so in the result."""
    last = len(shape) - 1
    is_short = last > 1 and at_most(shape[last], _SHORT_ROW) and divides(kernel.lanes, shape[last])
    for node in reversed(kernel.nodes) if is_short else ():
        if node.op == "permute" and node.shape == shape and node.attrs["axes"][last] == last:
            axis: int = node.attrs["axes"].index(last - 1)
            return axis if axis != last - 1 and shape[axis] != 1 else None
    return None


def _in_bands(kernel: Kernel, shape: Shape, swapped: int) -> Iterator[Shape]:
    """Visits a few rows at a time all the way along `swapped`, so both sides move in long runs."""
    *outer, rows, length = shape
    split = (*ops.replaced(outer, swapped, 1), ceildiv(rows, _BAND), shape[swapped])
    with kernel.parallel(product(split), ceildiv(product(shape), kernel.lanes) * 4) as task:
        *at, band, place = unflatten(task, split)
        first = kernel.size(band * _BAND)
        with kernel.loop(first, (first + _BAND).at_most(kernel.size(rows))) as step:
            row = kernel.index(step, rows)
            for column in kernel.vectors(length):
                yield (*ops.replaced(at, swapped, place), row, column)


def cheapest(
    kernel: Kernel, shape: Shape, choices: list[range], emit: Callable[..., None]
) -> range:
    """The axes to vectorise, found by writing the kernel each way and counting its accesses."""

    def cost(along: range) -> float:
        trial = Kernel(kernel.graph, kernel.machine)
        emit(trial, along)
        length = product(shape[along.start : along.stop])
        count = estimate(length) or 1
        vectors = -(-count // kernel.lanes)
        bodies = (
            1
            if isinstance(length, int) and count < kernel.lanes
            else 1 + (not divides(kernel.lanes, length))
        )
        return ((trial.access_cost / bodies + len(kernel.nodes)) * vectors + _ROW_COST) / count

    return choices[0] if len(choices) == 1 else min(choices, key=cost)


def trailing_axes(shape: Shape, first: int, lanes: int) -> list[range]:
    """The runs of axes that end `shape` and start at or after `first`, until one is long enough."""
    choices = []
    for axis in reversed(range(first, len(shape))):
        if shape[axis] != 1:
            choices.append(range(axis, len(shape)))
            length = product(shape[axis:])
            if isinstance(length, int) and length >= 8 * lanes:
                break
    return choices or [range(len(shape), len(shape))]


def fill(kernel: Kernel, source: Node) -> None:
    """Stores `source` as the kernel's result, which may be any reshape of it."""
    shape = source.shape

    def emit(target: Kernel, along: range, chains: int = 1) -> None:
        for index in positions(target, shape, along, chains=chains):
            _copy(target, source, index)

    choices = trailing_axes(shape, 0, kernel.lanes)
    if runs := transpose.choose(kernel, source, choices):
        transpose.emit(kernel, source, *runs)
        return
    if (swapped := _swapped_axis(kernel, shape)) is not None:
        for index in _in_bands(kernel, shape, swapped):
            _copy(kernel, source, index)
        return
    if estimate(product(shape[choices[0].start :])) < kernel.lanes:
        choices += [range(run.start, run.start + 1) for run in choices[1:]]
    emit(kernel, cheapest(kernel, shape, choices, emit), kernel.chains())


def _unmerged(root: Node) -> Node:
    """A copied permutation, before any of its axes were merged."""
    if root.op == "copy" and root.args[0].op == "reshape":
        (source,) = root.args[0].args
        return source if source.op == "permute" else root
    return root


def _interleaved_axis(source: Node) -> int | None:
    """A short axis whose elements lie between those of the last, as a filter's taps do."""
    *outer, length = source.shape
    for axis, extent in enumerate(outer) if at_most(length, _SHORT_ROW) else ():
        is_between = stride(source, axis) in (1, -1) and stride(source, len(outer)) == extent
        if is_between and at_most(extent, _SHORT_ROW):
            return axis
    return None


def _with_innermost(kernel: Kernel, shape: Shape, axis: int) -> Iterator[Shape]:
    outer = ops.replaced(shape[:-1], axis, 1)
    with kernel.parallel(product(outer), product(shape)) as task, kernel.each(shape[axis]) as at:
        for column in kernel.vectors(shape[-1]):
            yield (*ops.replaced(unflatten(task, outer), axis, at), column)


def _copy(kernel: Kernel, source: Node, index: Shape) -> None:
    kernel.store(reshape_index(index, source.shape, kernel.root.shape), kernel.value(source, index))


def _part_by_part(kernel: Kernel) -> None:
    axis, start = kernel.root.attrs["axis"], 0
    for part in kernel.root.args:
        with kernel.each(part.numel) as position:
            index = unflatten(position, part.shape)
            kernel.store(ops.replaced(index, axis, index[axis] + start), kernel.value(part, index))
        start += estimate(part.shape[axis])


def _joins_rows(kernel: Kernel) -> bool:
    """Whether the result's rows are long parts side by side, each read along its own rows."""
    root = kernel.root
    if root.op != "concat" or root.attrs["axis"] != root.rank - 1 or kernel.find("permute"):
        return False
    longest = max(estimate(part.shape[-1]) for part in root.args)
    return longest >= kernel.lanes and estimate(product(root.shape[:-1])) >= _BAND


def _row_by_row(kernel: Kernel) -> None:
    """Concatenates with a loop for each part, so that no vector tests which part it lies in."""
    outer, work = kernel.root.shape[:-1], ceildiv(kernel.root.numel, kernel.lanes) * 4
    with kernel.parallel(product(outer), work) as task:
        row = unflatten(task, outer)
        start: Size = 0
        for part in kernel.root.args:
            for column in kernel.vectors(part.shape[-1], chains=kernel.chains()):
                kernel.store((*row, column + start), kernel.value(part, (*row, column)))
            start += part.shape[-1]


def _pads_rows(kernel: Kernel) -> bool:
    """Whether the result is a stored tensor whose rows are padded, and nowhere cut."""
    root = kernel.root
    if root.op != "pad" or root.args[0].op != "input" or root.rank < 2:
        return False
    x, before = root.args[0], root.attrs["before"]
    margins = [*before, *(new - old - lead for new, old, lead in zip(root.shape, x.shape, before))]
    is_long = estimate(x.shape[-1]) >= kernel.lanes and root.shape[-1] != x.shape[-1]
    return is_long and all(at_least(margin, 0) for margin in margins)


def _fill_and_copy(kernel: Kernel) -> None:
    """Pads each row by filling it, and then copying over that."""
    root, (x,) = kernel.root, kernel.root.args
    (*outer, length), (*before, lead) = root.shape, root.attrs["before"]
    with kernel.parallel(product(outer), ceildiv(root.numel, kernel.lanes) * 4) as task:
        row, inside = unflatten(task, outer), kernel.constant(True, "bool")
        for column in kernel.vectors(length):
            kernel.store((*row, column), kernel.literal(root.attrs["value"], root.dtype))
        places = [kernel.size(at - offset) for at, offset in zip(row, before)]
        for place, extent in zip(places, x.shape):
            inside &= (place >= 0) & (place < kernel.size(extent))
        with kernel.when(inside):
            source = list(map(kernel.index, places, x.shape))
            for column in kernel.vectors(x.shape[-1]):
                kernel.store((*row, column + lead), kernel.value(x, (*source, column)))


def schedule(kernel: Kernel) -> None:
    source = _unmerged(kernel.root)
    if is_list(source):
        _part_by_part(kernel)
    elif _pads_rows(kernel):
        _fill_and_copy(kernel)
    elif _joins_rows(kernel):
        _row_by_row(kernel)
    elif source is not kernel.root and (axis := _interleaved_axis(source)) is not None:
        for index in _with_innermost(kernel, source.shape, axis):
            _copy(kernel, source, index)
    else:
        fill(kernel, source)


@schedules("together", "cpu")
def _together(kernel: Kernel) -> None:
    shape = kernel.root.shape

    def emit(target: Kernel, along: range) -> None:
        for index in positions(target, shape, along):
            target.write_each(index)

    emit(kernel, cheapest(kernel, shape, trailing_axes(shape, 0, kernel.lanes), emit))
