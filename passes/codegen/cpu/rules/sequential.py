"""Ops whose order matters: scans, scatters, and checks that may raise."""

from tvmcast.passes.codegen.builder import serial
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.rules.pointwise import fill, positions
from tvmcast.passes.ir.table import schedules
from tvmcast.runtime.core.symbolic import ceildiv, product, unflatten

# The part of a scattered row that one task takes.
_RUN = 128


@schedules("check", "cpu")
def check(kernel: Kernel) -> None:
    """Checks values in parallel, and raises on the calling thread, which alone can."""
    node = kernel.root
    x, valid = node.args
    for index in positions(kernel, node.shape, range(max(node.rank - 1, 0), node.rank)):
        wrong = ~kernel.value(valid, index)
        kernel.note_failure((wrong if kernel.mask is None else wrong & kernel.mask).any())
        kernel.store(index, kernel.value(x, index))
    kernel.require(kernel.failure_word().load(0) < 0, node.attrs["error"], node.attrs["message"])


@schedules("scan", "cpu")
def scan(kernel: Kernel) -> None:
    node = kernel.root
    axis = node.attrs["axis"]
    inner = node.shape[axis + 1 :]
    length = product(inner)
    tasks = (*node.shape[:axis], ceildiv(length, kernel.lanes))
    with kernel.parallel(product(tasks), product(tasks) * node.shape[axis] * 4) as task:
        *outer, column = unflatten(task, tasks)
        with kernel.vector_at(kernel.size(column * kernel.lanes), length) as position:
            rest = unflatten(position, inner)
            lanes = 1 if length == 1 else kernel.lanes
            serial.scan_line(kernel, lambda step: (*outer, step, *rest), lanes)


@schedules("scatter", "cpu")
def scatter(kernel: Kernel) -> None:
    """Writes in order, so that repeated positions give PyTorch's result. It may work in place."""
    node = kernel.root
    x, values, *tensors = node.args
    axes, last = node.attrs["axes"], values.rank - 1
    if x.op == "input":
        with kernel.when(~kernel.addresses[x].equals(kernel.addresses[node])):
            fill(kernel, x)
    else:
        fill(kernel, x)
    writes_runs = last >= 0 and last in axes and all(t.shape[last] == 1 for t in tensors)
    # Values that differ along an axis which is used as it is never meet.
    outer = values.shape[:last] if writes_runs else values.shape
    apart = [n if at in axes else 1 for at, n in enumerate(outer)]
    in_turn = [1 if at in axes else n for at, n in enumerate(outer)]
    length = values.shape[last] if writes_runs else 1
    span = _RUN if isinstance(length, int) and length > _RUN else None
    tasks = (*apart, ceildiv(length, span) if span else 1)
    work = ceildiv(values.numel, kernel.lanes if writes_runs else 1)
    with kernel.parallel(product(tasks), work) as task, kernel.each(product(in_turn)) as step:
        *own, run = unflatten(task, tasks)
        index = [a + b for a, b in zip(own, unflatten(step, in_turn))]
        for column in kernel.vectors(length, run * _RUN, span):
            serial.scatter_one(kernel, (*index, column) if writes_runs else tuple(index))
