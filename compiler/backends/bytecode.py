"""Writes the Relax VM bytecode that calls a plan's kernels."""

from collections.abc import Mapping

import tvm_ffi
from tvm import relax

from tvmcast.runtime.execution.plan import Plan


def bytecode(plans: Mapping[str, Plan]) -> tvm_ffi.Module:
    builder = relax.ExecBuilder()
    for name, plan in plans.items():
        with builder.function(name, num_inputs=1):
            for number, (kernel, positions) in enumerate(plan.calls):
                builder.emit_call(kernel, [builder.r(0), *map(builder.imm, (number, *positions))])
            builder.emit_ret(builder.r(0))
    return builder.get().mod
