"""Rows as codes with a scale each: a block for each row."""

from tvmcast.passes.codegen.gpu import rows
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.ir.table import schedules
from tvmcast.passes.transforms.codes import QUAD, ROUNDER


@schedules("round_rows", "gpu")
def schedule(kernel: Kernel) -> None:
    (row,) = kernel.block_in(kernel.root.shape[:1])
    rounding = rows.Rounding(kernel, kernel.root, row)
    for number, codes in rounding.quads():
        kernel.store((row, number), rows.as_word(codes), result=1)
        for at, code in enumerate(codes):
            kernel.store((row, number * QUAD + at), code - ROUNDER)
    with kernel.when(kernel.thread.equals(0)):
        kernel.store((row, 0), rounding.scale, result=2)
