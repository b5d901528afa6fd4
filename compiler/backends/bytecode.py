"""Writes the Relax VM bytecode that calls a plan's kernels."""

from collections.abc import Mapping

import tvm_ffi
from tvm import relax

from tvmcast.runtime.execution.plan import Plan


def bytecode(plans: Mapping[str, Plan]) -> tvm_ffi.Module:
    """A function for each plan, or for each of its blocks: `main.0`, `main.1` and so on."""
    builder = relax.ExecBuilder()
    for name, plan in plans.items():
        runs = {f"{name}.{at}": range(x.start, x.stop) for at, x in enumerate(plan.blocks)}
        for function, numbers in (runs or {name: range(len(plan.calls))}).items():
            with builder.function(function, num_inputs=1):
                for number in numbers:
                    kernel, positions = plan.calls[number]
                    arguments = map(builder.imm, (number, *positions))
                    builder.emit_call(kernel, [builder.r(0), *arguments])
                builder.emit_ret(builder.r(0))
    return builder.get().mod
