"""Brings a tile of an operand from memory to shared memory, 16 bytes at a time.

A tile is 64 bytes deep, and lies as the operand does, so nothing is transposed on the way:

    along the depth:  [line][4 vectors]             vector v of a line is at v ^ (line / 2 % 4)
    along the lines:  [depth][vectors of lines]     vector v at depth k is at v ^ spread(k)

Those swizzles put the rows that a wavefront reads together in different banks.
"""

from typing import NamedTuple

from tvmcast.passes.codegen.builder import elementwise
from tvmcast.passes.codegen.builder.code import Buffer, Value, storage_dtype
from tvmcast.passes.codegen.builder.loops import divides
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.codegen.gpu.machine import THREADS
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.indexing import broadcast_index, is_tangled, operand_index, stride
from tvmcast.runtime.core.dtypes import HALVES, ITEMSIZE
from tvmcast.runtime.core.symbolic import Shape, Size, Symbol, ceildiv, flatten, symbols
from tvmcast.runtime.execution.gpu.code import ALIGNMENT

VECTOR, DEPTH_BYTES = ALIGNMENT, 64


class Operand(NamedTuple):
    node: Node
    place: Shape
    """An index whose entries at the two axes below do not matter."""
    line_axis: int
    """Rows on the left of a product, and columns on the right."""
    depth_axis: int


def _in_memory(node: Node, index: Shape) -> tuple[Node, Size] | None:
    """The kernel's operand that `node` is a view of, and the position there."""
    while node.op in ops.VIEWS:
        node, index = node.args[0], operand_index(node, broadcast_index(index, node))
        if any(map(is_tangled, index)):
            return None
    return (node, flatten(broadcast_index(index, node), node.shape)) if node.op == "input" else None


def address_of(kernel: Kernel, node: Node, index: Shape) -> Value:
    """For a node that `lies_in_vectors`."""
    found = _in_memory(node, index)
    assert found is not None
    return kernel.addresses[found[0]] + kernel.size(found[1]) * ITEMSIZE[node.dtype]


def lies_in_vectors(node: Node, axis: int, length: int) -> bool:
    """Whether each run of `length` along `axis` is contiguous in memory, and aligned."""
    if not divides(length, node.shape[axis]):
        return False
    index = [Symbol(f"#{at}", extent).expr for at, extent in enumerate(node.shape)]
    run, step = Symbol("#run", node.shape[axis] // length), Symbol("#step", length)
    found = _in_memory(node, ops.replaced(index, axis, run.expr * length + step.expr))
    start = found[1] - step.expr if found else step.expr
    return step not in symbols(start) and divides(length, start)


class Stager:
    """Each thread `fetch`es its vectors of a tile, does other work, and then `put`s them."""

    def __init__(
        self,
        kernel: Kernel,
        operand: Operand,
        lines: int,
        dtype: str,
        for_unit: bool,
        along_depth: bool | None,
    ) -> None:
        """With no `along_depth`, the operand's own layout decides."""
        self.kernel, self.operand, self.lines, self.dtype = kernel, operand, lines, dtype
        self._unit = kernel.gpu.matrix_unit if for_unit else None
        self.length, node = VECTOR // ITEMSIZE[dtype], operand.node
        self.depth, self.nbytes = DEPTH_BYTES // ITEMSIZE[dtype], lines * DEPTH_BYTES
        self.along_depth = (
            stride(node, operand.line_axis) != 1 if along_depth is None else along_depth
        )
        self.pitch = DEPTH_BYTES if self.along_depth else lines * ITEMSIZE[dtype]
        self._axes = (operand.line_axis, operand.depth_axis)[:: 1 if self.along_depth else -1]
        self.is_direct = node.dtype == dtype and lies_in_vectors(node, self._axes[1], self.length)
        self._in_background = self.is_direct and kernel.gpu.copies_in_background
        each, thread = self.pitch // VECTOR, kernel.thread.convert("int32")
        shares = (thread + start for start in range(0, self.nbytes // VECTOR, THREADS))
        self._places = [(at >> each.bit_length() - 1, at & each - 1) for at in shares]
        held = () if self._in_background else self._places
        self._held = [kernel.scratch(storage_dtype(dtype), self.length) for _ in held]
        for registers in self._held:
            self._clear(registers)

    def _clear(self, registers: Buffer) -> None:
        for at in range(self.length):
            registers.store(at, self.kernel.constant(0, registers.dtype))

    def offset(self, row: Value, vector: Value | int) -> Value:
        """In bytes. A row is a line if the tile lies along the depth, and else a depth."""
        unit = self._unit
        if self.along_depth:
            vector = (row >> 1 & 3) ^ vector
        elif unit and self.dtype == "float32":
            vector = (row & 3) * 2 ^ vector
        elif unit:
            vector = (row & 7 if unit.name == "mma" else ((row >> 1) ^ (row >> 2)) & 2) ^ vector
        return row * self.pitch + vector * VECTOR

    def _index(self, across: Size, along: Size) -> Shape:
        index = list(self.operand.place)
        index[self._axes[0]], index[self._axes[1]] = across, along
        return tuple(index)

    def _gather(self, registers: Buffer, row: Value, first: Value) -> None:
        kernel, node = self.kernel, self.operand.node
        rows, extent = (node.shape[axis] for axis in self._axes)
        across, is_inside = kernel.clamped(row, rows), row < kernel.size(rows)
        # As one index, the values of a vector share what they load, such as a word of codes.
        is_whole = divides(self.length, extent)
        run = kernel.clamped(first >> self.length.bit_length() - 1, ceildiv(extent, self.length))
        for at in range(self.length):
            along = run * self.length + at if is_whole else kernel.clamped(first + at, extent)
            value = kernel.value(node, self._index(across, along))
            value = value.convert("float32" if self.dtype in HALVES else self.dtype)
            value = (is_inside & (first + at < kernel.size(extent))).select(value, 0)
            registers.store(at, elementwise.to_storage(value, self.dtype))

    def _source(self, row: Value, first: Value) -> tuple[Value, Value]:
        """A vector's address, and whether there is one."""
        kernel, node = self.kernel, self.operand.node
        rows, extent = (node.shape[axis] for axis in self._axes)
        run = kernel.index(first >> self.length.bit_length() - 1, extent // self.length)
        address = address_of(kernel, node, self._index(kernel.index(row, rows), run * self.length))
        return address, kernel.is_inside(row, rows) & kernel.is_inside(first, extent)

    def fetch(self, memory: Buffer, start: Value | int, line: Value, depth: Value) -> None:
        """The tile whose corner is (line, depth), with zeros beyond the operand's ends."""
        kernel, corner = self.kernel, (line, depth)[:: 1 if self.along_depth else -1]
        for at, (row, vector) in enumerate(self._places):
            place = (
                corner[0] + row.convert("int64"),
                corner[1] + (vector * self.length).convert("int64"),
            )
            if not self.is_direct:
                self._gather(self._held[at], *place)
                continue
            address, exists = self._source(*place)
            if self._in_background:
                target = memory.address(0), self.offset(row, vector) + start
                kernel.call(
                    "copy_async", "int32", *target, address, exists.convert("int32") * VECTOR
                )
            else:
                self._clear(self._held[at])
                with kernel.when(exists):
                    kernel.call("fetch", "int32", self._held[at].address(0), address)

    def put(self, memory: Buffer, start: Value | int) -> None:
        for registers, (row, vector) in zip(self._held, self._places):
            target = memory.address(0), self.offset(row, vector) + start
            self.kernel.call("put", "int32", *target, registers.address(0))
