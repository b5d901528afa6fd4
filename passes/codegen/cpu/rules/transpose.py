"""A kernel whose operands are contiguous along other axes than its result.

A square of vectors is computed along the operands' axes, transposed in registers, and stored along
the result's. Both sides then use whole cache lines.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from tvmcast.passes.codegen.builder.code import Buffer, Value
from tvmcast.passes.codegen.builder.loops import divides
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.indexing import reshape_index
from tvmcast.runtime.core.dtypes import widened
from tvmcast.runtime.core.symbolic import Shape, Size, ceildiv, estimate, product, unflatten

_SMALLEST = 2048
_LONGEST_RUN = 3
# The code repeats each op once for every lane.
_MOST_OPS = 24
# Squares on each side of a task, which then covers whole lines in both directions.
_BLOCK = 4
# Rolled code is built in a third of the time, and runs at half the speed.
_LARGEST_ROLLED = 1 << 22


Run = Sequence[int]
"""Axes that are taken as one, the slowest first."""


def _index(shape: Shape, rest: Shape, runs: dict[Run, Size]) -> Shape:
    index = list(rest)
    for run, position in runs.items():
        for axis, at in zip(run, unflatten(position, tuple(shape[axis] for axis in run))):
            index[axis] = at
    return tuple(index)


def _length(shape: Shape, run: Run) -> Size:
    return product([shape[axis] for axis in run])


def _is_gathered(kernel: Kernel, source: Node, run: Run) -> bool:
    trial, shape = Kernel(kernel.graph, kernel.machine), source.shape
    rest = tuple(trial.index(trial.size(0), extent) for extent in shape)
    with trial.vector_at(trial.size(0), _length(shape, run), whole=True) as position:
        trial.value(source, _index(shape, rest, {run: position}))
    return trial.gathers > 0


def choose(kernel: Kernel, source: Node, trailing: list[range]) -> tuple[Run, Run] | None:
    """The axes to read along and those to write along, if no run suits both."""
    shape = source.shape
    permutes = any(node.op == "permute" for node in kernel.nodes)
    is_plain = source.dtype != "bool" and len(kernel.nodes) <= _MOST_OPS
    if not (permutes and is_plain and estimate(source.numel) >= _SMALLEST):
        return None

    def is_long(run: Run) -> bool:
        return estimate(_length(shape, run)) >= kernel.lanes

    writable = list(filter(is_long, trailing))
    if not all(_is_gathered(kernel, source, run) for run in writable):
        return None
    real = [axis for axis, extent in enumerate(shape) if extent != 1]
    runs: list[Run] = [
        range(real[first], real[last] + 1)
        for first, last in itertools.combinations_with_replacement(range(len(real)), 2)
        if last - first < _LONGEST_RUN
    ]
    runs += [(second, first) for first, second in itertools.pairwise(real)]
    for run in sorted(filter(is_long, runs), key=lambda run: -estimate(_length(shape, run))):
        after = [along for along in writable if along.start > max(run)]
        if after and not _is_gathered(kernel, source, run):
            return run, after[-1]
    return None


def _transposed_in(kernel: Kernel, memory: Buffer) -> Callable[[Value], Value]:
    """`Code.transpose` as a loop, to and fro between the two squares that `memory` holds."""
    lanes, half, rounds = kernel.lanes, kernel.lanes // 2, kernel.lanes.bit_length() - 1
    with kernel.loop(0, rounds) as step, kernel.loop(0, half) as row:
        source = (step & 1) * lanes
        pair = [memory.load((source + row + at) * lanes, lanes) for at in (0, half)]
        for at, vector in enumerate(kernel.interleave(*pair)):
            memory.store((lanes - source + row * 2 + at) * lanes, vector)
    return lambda row: memory.load((row + rounds % 2 * lanes) * lanes, lanes)


def emit(kernel: Kernel, source: Node, across: Run, along: Run) -> None:
    shape, lanes = source.shape, kernel.lanes
    once = kernel.runs_once and estimate(source.numel) <= _LARGEST_ROLLED
    height, width, side = _length(shape, across), _length(shape, along), _BLOCK * lanes
    others = [1 if axis in across or axis in along else extent for axis, extent in enumerate(shape)]
    tasks = (*others, ceildiv(height, side), ceildiv(width, side))
    with kernel.parallel(product(tasks), product(tasks) * side * _BLOCK * 4) as task:
        *rest, block_row, block_column = unflatten(task, tasks)
        following = unflatten(kernel.index(kernel.size(task + 1), product(tasks)), tasks)

        def stored(others: Sequence[Size], runs: dict[Run, Size]) -> Shape:
            return reshape_index(_index(shape, tuple(others), runs), shape, kernel.root.shape)

        def prefetch(top: Value, left: Value) -> None:
            """Prefetches the next task's square, whose rows are too many for the CPU."""
            *others, next_row, next_column = following
            top += kernel.size((next_row - block_row) * side)
            column = kernel.index(left + kernel.size((next_column - block_column) * side), width)
            with kernel.loop(top, top + lanes, lanes) as row:
                runs = {across: kernel.index(row, height), along: column}
                kernel.prefetch(kernel.root, stored(others, runs))

        def squares(block: Size, extent: Size) -> AbstractContextManager[Value]:
            first = kernel.size(block * _BLOCK)
            return kernel.loop(first, (first + _BLOCK).at_most(kernel.size(ceildiv(extent, lanes))))

        def each_lane() -> Iterator[Any]:
            """Yields each lane's number, or one loop's counter if the code is rolled."""
            if once:
                with kernel.loop(0, lanes, lanes) as lane:
                    yield lane
            else:
                yield from range(lanes)

        with squares(block_row, height) as down, squares(block_column, width) as right:
            top, left, vectors = down * lanes, right * lanes, []
            square = kernel.scratch(widened(source.dtype), 2 * lanes * lanes) if once else None
            with kernel.vector_at(top, height) as row:
                for lane in each_lane():
                    column = left + lane
                    column = (
                        column if divides(lanes, width) else column.at_most(kernel.size(width - 1))
                    )
                    at = _index(
                        shape, tuple(rest), {across: row, along: kernel.index(column, width)}
                    )
                    vectors.append(kernel.value(source, at).spread(lanes))
                    if square:
                        square.store(lane * lanes, vectors[-1])
            if kernel.exceeds_cache(source):
                prefetch(top, left)
            turned = (
                _transposed_in(kernel, square) if square else kernel.transpose(vectors).__getitem__
            )
            with kernel.vector_at(left, width) as column_vector:
                for lane in each_lane():
                    is_inside = top + (0 if divides(lanes, height) else lane) < kernel.size(height)
                    with kernel.when(is_inside):
                        runs = {across: kernel.index(top + lane, height), along: column_vector}
                        kernel.store(stored(rest, runs), turned(lane))
