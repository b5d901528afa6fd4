"""What the inputs that bytes cannot hold add to an integer convolution: infinities and NaN.

for window that meets one:        shared by the threads. Usually there is none.
  for such an input in it:
    for output:                   add the input, with the sign of its weight's code
"""

import math

from tvmcast.passes.codegen.builder.elementwise import apply
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.table import schedules
from tvmcast.passes.transforms import codes, contraction
from tvmcast.runtime.core.symbolic import Size, product


@schedules("non_finite_terms", "cpu")
def schedule(kernel: Kernel) -> None:
    node, zero = kernel.root, kernel.constant(0, "float32")
    (x, rows, *panels), outputs, window = node.args, node.shape[1], dict(node.attrs)
    taps = ops.full((*window.pop("kernel"), x.shape[-1], outputs), 0, "float32")
    conv, depth = ops.conv(x, taps, rows.shape[1:-1], 1, **window), product(taps.shape[:-1])
    inputs = ops.reshape(contraction.windows(conv, lambda x: x)[0], [rows.numel, depth])
    weight, rows = codes.decode(*map(codes.as_rows, panels)), ops.reshape(rows, [rows.numel])

    def clear(row: Size) -> None:
        with kernel.rolled(outputs) as output:
            kernel.store((row, output), zero)

    clear(0)
    with (
        kernel.parallel(rows.numel, rows.numel // kernel.lanes) as at,
        kernel.when(kernel.value(rows, (at,)) > 0, probability=1e-6),
    ):
        clear(at + 1)
        with kernel.rolled(depth) as tap:
            value = kernel.value(inputs, (at, tap))
            with kernel.when(~(apply("abs", value) < math.inf)), kernel.rolled(outputs) as output:
                term = (kernel.value(weight, (output, tap)) < 0).select(zero - value, value)
                kernel.store((at + 1, output), kernel.load(node, (at + 1, output)) + term)
