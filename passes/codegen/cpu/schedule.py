"""Turns each kernel function into scheduled TIR."""

from tvm import tirx

from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.rules import pointwise
from tvmcast.passes.ir.table import rules_for


def schedule(name: str, kernel: Kernel) -> tirx.PrimFunc:
    is_foreign = kernel.root.op == "tir"
    if kernel.root.numel != 0 or is_foreign:
        for rule in rules_for(kernel.graph, "cpu") or [pointwise.schedule]:
            rule(kernel)
    attrs = {"global_symbol": name, "tvmcast.parallel": kernel.is_parallel}
    return kernel.function().with_attr(attrs | ({"s_tir": True} if is_foreign else {}))
