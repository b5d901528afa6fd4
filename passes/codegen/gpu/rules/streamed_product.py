"""Matmul on a few rows, or on the experts that one row has chosen.

if the kernel computes its row: fold, round and leave it in shared memory
for each of the block's panels:
  stream it, for each product of that row
  the epilogue, and store
"""

from tvmcast.passes.codegen.builder import elementwise
from tvmcast.passes.codegen.builder.code import Buffer, Value, storage_dtype
from tvmcast.passes.codegen.gpu import rows
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.codegen.gpu.staging import VECTOR
from tvmcast.passes.codegen.gpu.streaming import Reader, Stream, Weights, reader
from tvmcast.passes.codegen.gpu.tiling import PANEL
from tvmcast.passes.ir import prim_funcs
from tvmcast.passes.ir.graph import Node, topological
from tvmcast.passes.ir.table import schedules
from tvmcast.passes.transforms.launches import STREAMED, operands_of
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.symbolic import ceildiv, estimate

_MOST_BLOCKS = 512
"""With more panels than this a block takes several, and so computes its row less often."""


def _staged(kernel: Kernel, left: Node, scales: Node | None) -> Buffer:
    """Computes the one row into shared memory."""
    for node in topological([left]):
        if node.op == "reduce":
            kernel.given[node] = rows.folded(kernel, node)
    memory = kernel.shared_memory(storage_dtype(left.dtype), estimate(left.shape[1]))
    if scales:
        rounding = rows.Rounding(kernel, left.args[0], 0)
        kernel.given[scales] = rounding.scale
        for number, codes in rounding.quads():
            memory.store(kernel.size(number), rows.as_word(codes))
    else:
        for at in rows.shares(kernel, left.shape[1]):
            value = elementwise.to_storage(kernel.value(left, (0, at)), left.dtype)
            memory.store(kernel.size(at), value)
    kernel.barrier()
    return memory


def _shared_reader(kernel: Kernel, memory: Buffer) -> Reader:
    def read(_: int, offset: Value) -> list[Value]:
        registers = kernel.scratch(memory.dtype, count := VECTOR // ITEMSIZE[memory.dtype])
        source = memory.address(0), offset.convert("int32")
        kernel.call("get", "int32", registers.address(0), *source)
        return [registers.load(at) for at in range(count)]

    return read


@schedules(STREAMED, "gpu")
def schedule(kernel: Kernel) -> None:
    anchors = [node for node in kernel.nodes if node.op == STREAMED]
    operands, (count, choices, columns) = operands_of(anchors[0]), anchors[0].shape
    left, scales, ids = operands["left"], operands.get("scales"), operands.get("ids")
    panels = estimate(ceildiv(columns, PANEL))
    blocks = -(-panels // -(-panels // _MOST_BLOCKS))
    # A row that names its matrices has blocks of its own for each.
    first, choice, block = kernel.block_in((count if ids else 1, choices, blocks))
    matrix = ids and kernel.index(kernel.value(ids, (first, choice)), operands["right"].shape[0])
    if prim_funcs.stored(left).op == "input":
        read = reader(kernel, left, first)
    else:
        read = _shared_reader(kernel, _staged(kernel, left, scales))
    stream = Stream(kernel, left, 1 if ids else count, read)
    weights = [Weights(x["right"], x.get("steps")) for x in map(operands_of, anchors)]
    with kernel.loop(0, kernel.size(panels + blocks - 1 - block) / blocks) as step:
        panel = step * blocks + kernel.size(block)
        for row, column, totals in stream.results(weights, matrix or 0, panel, columns):
            for anchor, total in zip(anchors, totals):
                scale = scales and kernel.value(scales, (first + row, 0))
                kernel.given[anchor] = (total + rows.NUDGE) * scale if scale else total
            kernel.write((first + row, choice, column), anchors[0].shape)
