"""Turns each kernel function into scheduled TIR."""

from tvm import tirx

from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.rules import pointwise
from tvmcast.passes.ir.table import rules_for


def schedule(name: str, kernel: Kernel) -> tirx.PrimFunc:
    kernel.symbol = name
    if any(x.numel != 0 for x in kernel.results):
        for rule in rules_for(kernel.graph, "cpu") or [pointwise.schedule]:
            rule(kernel)
    attrs = {"global_symbol": name, "tvmcast.parallel": kernel.is_parallel}
    return kernel.function().with_attr(
        attrs | ({"tvmcast.callee": kernel.callee} if kernel.callee else {})
    )
