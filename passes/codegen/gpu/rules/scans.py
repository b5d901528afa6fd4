"""Linear recurrences: each thread takes one column of a head's state through all steps."""

from tvmcast.passes.codegen.builder.scans import Steps
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.ir.scans import Operands
from tvmcast.passes.ir.table import schedules


@schedules("linear_recurrence", "gpu")
def schedule(kernel: Kernel) -> None:
    batch, _, heads, values = Operands(*kernel.root.args).value.shape
    with kernel.thread_in((batch, heads, values)) as (row, head, column):
        Steps(kernel, (row, head), [column]).emit()
