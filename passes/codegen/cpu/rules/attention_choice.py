"""Shares attention between the threads, in the schedule that suits its queries and operands."""

from tvmcast.passes.codegen.cpu import attention_codes
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.rules import few_queries
from tvmcast.passes.codegen.cpu.rules.attention import QueryBlock
from tvmcast.passes.codegen.cpu.rules.integer_attention import IntegerBlock
from tvmcast.passes.ir.table import schedules
from tvmcast.passes.transforms.attention import has_few_queries
from tvmcast.runtime.core.symbolic import ceildiv, product, unflatten
from tvmcast.runtime.generation.drafts import SHORTEST_RUN


@schedules("attention attention_with_totals", "cpu")
def schedule(kernel: Kernel) -> None:
    anchor = kernel.find("attention") or kernel.root
    if anchor.op == "attention" and has_few_queries(anchor):
        few_queries.schedule(kernel, anchor)
        return
    batches, queries, heads, features = anchor.shape
    has_codes = bool(attention_codes.of(anchor))
    # A product of integers needs a register of its own, which a wider tile would not leave.
    is_tight = has_codes and kernel.machine.registers == 16
    vectors = 2 if is_tight else kernel.machine.tile_vectors(queries, kernel.lanes)
    tasks = (batches, heads, ceildiv(queries, vectors * kernel.lanes))
    work = product(tasks) * anchor.args[1].shape[1] * features * 2 * vectors
    with kernel.parallel(product(tasks), work) as task:
        at = unflatten(task, tasks)
        if not anchor.attrs.get("over_state") or isinstance(queries, int):
            (IntegerBlock if has_codes else QueryBlock)(kernel, anchor, vectors, at).emit()
            return
        # Drafts get the very sums that their tokens would get one by one, and sooner.
        are_drafts = kernel.size(queries) < SHORTEST_RUN
        with kernel.when(~are_drafts):
            QueryBlock(kernel, anchor, vectors, at).emit()
        with kernel.when(are_drafts & kernel.size(at[2]).equals(0)), kernel.each(queries) as query:
            few_queries.Query(kernel, anchor, (*at[:2], query)).emit()
