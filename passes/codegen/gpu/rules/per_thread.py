"""Kernels in which each thread works alone, on one element or one line of them."""

import contextlib

from tvmcast.passes.codegen.builder import elementwise, serial
from tvmcast.passes.codegen.builder.code import Variable
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.table import schedules
from tvmcast.runtime.errors import TargetError


def pointwise(kernel: Kernel) -> None:
    with kernel.thread_in(kernel.root.shape) as index:
        kernel.write(index, kernel.root.shape)


@schedules("together", "gpu")
def together(kernel: Kernel) -> None:
    with kernel.thread_in(kernel.root.shape) as index:
        kernel.write_each(index)


@schedules("tir", "gpu")
def prim_func(kernel: Kernel) -> None:
    raise TargetError(
        f"the PrimFunc {kernel.root.attrs['label']} cannot be built for cuda or rocm. For a custom "
        "op, register a decomposition, and give its kernel target='llvm'"
    )


@schedules("check", "gpu")
def check(kernel: Kernel) -> None:
    """Checks values, and zeroes those that fail, so that later kernels stay in bounds."""
    x, valid = kernel.root.args
    with kernel.thread_in(x.shape) as index:
        holds = kernel.value(valid, index)
        kernel.note_failure(~holds)
        kernel.store(index, holds.select(kernel.value(x, index), 0))


@schedules("conv pool", "gpu")
def stencil(kernel: Kernel) -> None:
    """Pooling and depthwise convolution."""
    anchor = kernel.find("conv", "pool")
    assert anchor is not None
    (x, *weights), attrs = anchor.args, anchor.attrs
    extents, combine = (
        weights[0].shape[:-2] if weights else attrs["kernel"],
        attrs.get("combine", "add"),
    )
    with kernel.thread_in(anchor.shape) as index:
        total = Variable(kernel.identity(combine, anchor.dtype))
        with contextlib.ExitStack() as loops:
            taps, source = [], []
            for axis, extent in enumerate(extents):
                taps.append(loops.enter_context(kernel.each(extent)))
                start = index[axis + 1] * attrs["stride"][axis] - attrs["padding"][axis]
                at = kernel.size(start + taps[-1] * attrs["dilation"][axis])
                loops.enter_context(kernel.when((at >= 0) & (at < kernel.size(x.shape[axis + 1]))))
                source.append(kernel.index(at, x.shape[axis + 1]))
            value = kernel.value(x, (index[0], *source, index[-1]))
            for weight in weights:
                value = value * kernel.value(weight, (*taps, 0, index[-1]))
            total.set(elementwise.apply(combine, total.get(), value))
        kernel.finish(anchor, index, total.get())


@schedules("recurrent", "gpu")
def start_recurrent(kernel: Kernel) -> None:
    node = kernel.root
    initial, first = node.args[3], node.shape[1] - 1 if node.attrs["reverse"] else 0
    with kernel.thread_in(initial.shape) as (state, row, unit):
        kernel.store((state, first, row, unit), kernel.value(initial, (state, row, unit)))


@schedules("recurrent", "gpu")
def recurrent(kernel: Kernel) -> None:
    """Advances a recurrent layer by one step. It is launched once for each."""
    node = kernel.root
    inputs, weight, _, initial = node.args
    (_, batch, hidden), kernel.repeats = initial.shape, inputs.shape[0]
    step = kernel.index(kernel.repeat, kernel.repeats)
    with kernel.thread_in((batch, hidden)) as (row, unit):
        sums = [
            Variable(kernel.constant(0, node.dtype)) for _ in range(ops.GATES[node.attrs["cell"]])
        ]
        with kernel.each(hidden) as k:
            state = kernel.load(node, (0, serial.times(node, step)[1], row, k))
            for gate, total in enumerate(sums):
                total.set(
                    kernel.fma(state, kernel.value(weight, (k, hidden * gate + unit)), total.get())
                )
        serial.advance_cell(kernel, step, row, unit, [total.get() for total in sums])
