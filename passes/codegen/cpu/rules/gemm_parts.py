"""How both schedules of a matrix product read its operands and write its result."""

from collections.abc import Callable
from typing import NamedTuple

from tvmcast.passes.codegen.builder import elementwise
from tvmcast.passes.codegen.builder.code import Buffer, Value
from tvmcast.passes.codegen.cpu import int8_dots, pairs
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.machine import Machine
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.transforms.experts import operands_of
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.symbolic import Size, estimate

Reader = Callable[[Value], Value]
"""The vector at an offset from some place in the panels, in the type of the sums."""


class Rows(NamedTuple):
    """The rows that one matrix of the panels multiplies."""

    matrix: Size
    length: Size
    place: Callable[[Size], tuple[Size, Size]]
    """For each, its batch and row in the left operand and in the result."""


def most_rows(anchor: Node, vectors: int, machine: Machine) -> int:
    """The height of the tallest register tile that is `vectors` wide.

    `pmaddubsw` needs a register for its pairs, and another for the ones that add them.
    """
    takes_two_steps = anchor.op == "integer_gemm" and machine.byte_dot == "pmadd"
    return machine.tile_rows(vectors, spare=3 if takes_two_steps else 1)


def is_in_groups(anchor: Node) -> bool:
    """Whether the weights are nibbles that are read by whole groups, which share a step."""
    a, _, *grid = operands_of(anchor)
    return anchor.op == "integer_gemm" and bool(grid) and a.shape[2] == 1


def left(kernel: Kernel, a: Node, index: tuple[Size, ...]) -> Value:
    """An element of the left operand, or a pair or a quad of them."""
    if a.rank == len(index):
        return kernel.value(a, index)
    parts = [kernel.value(a, (*index, at)) for at in range(estimate(a.shape[-1]))]
    return int8_dots.join(parts) if a.dtype == "uint8" else pairs.join(*parts)


def prefetch_weights(kernel: Kernel, anchor: Node, position: Value) -> None:
    """Prefetches the weights at `position`, which counts them as widened from any nibbles."""
    is_nibbles = anchor.op == "integer_gemm" and operands_of(anchor)[2:]
    kernel.buffers[anchor.args[1]].prefetch(position >> 1 if is_nibbles else position)


def weights(kernel: Kernel, anchor: Node, base: Value) -> Reader:
    _, panels, *grid = operands_of(anchor)
    if grid and anchor.op == "integer_gemm":
        return lambda offset: int8_dots.from_nibbles(kernel, panels, grid[0], base + offset)

    def read(offset: Value) -> Value:
        position, width = base + offset, estimate(panels.shape[3])
        vector = elementwise.from_storage(
            kernel.buffers[panels].load(position, kernel.lanes), panels.dtype
        )
        if ITEMSIZE[panels.dtype] > 1:
            return vector
        vector = vector.convert(anchor.dtype)
        if not grid:
            return vector
        group = position / (width * estimate(panels.shape[2] // grid[0].shape[2]))
        at = group * width + position % width
        zero, scale = (kernel.buffers[each].load(at, kernel.lanes) for each in grid)
        return (vector - zero) * scale

    return read


def finish(
    kernel: Kernel, anchor: Node, sums: Buffer, start: Value, at: tuple[Size, ...], span: int
) -> None:
    """Takes `span` columns through the epilogue. `at` is their batch, row and first column."""
    batch, row, first = at
    leading = (row, batch) if anchor.attrs["interleaved"] else (batch, row)
    origin = start - kernel.size(first)
    for column in kernel.vectors(anchor.shape[2], first, span, kernel.chains(anchor)):
        value = sums.load(origin + kernel.size(column), kernel.lanes)
        kernel.finish(anchor, (*leading, column), value)
