"""Rows as bytes with a scale each.

for row:                          shared by the threads
  for run of the row:             compute it, rotate it in registers, and keep it on the stack
  for block of several runs:      rotate it across them
  if the row is not finite:       rotate it again, with 1 or -1 for an infinity and 0 for the rest
  for vector of the row:          scale by the row's greatest magnitude, round, and store
"""

import math
from collections.abc import Callable

from tvmcast.passes.codegen.builder.code import Value, Variable
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.rules.reduction import across_lanes
from tvmcast.passes.ir.table import schedules
from tvmcast.passes.transforms.codes import GROUP, ROUNDER, RUN, SIGNS, TINIEST
from tvmcast.runtime.core.symbolic import estimate


def _signs(kernel: Kernel, bits: int, size: float = 1) -> Value:
    """A vector with `-size` in the lanes whose bit is set, and `size` in the others."""
    choices = [kernel.constant(sign, "float32").spread(kernel.lanes) for sign in (size, -size)]
    return kernel.shuffle(choices, [(bits >> at & 1) * kernel.lanes for at in range(kernel.lanes)])


def _across(vectors: list[Value]) -> list[Value]:
    for gap in (1 << power for power in range(len(vectors).bit_length() - 1)):
        vectors = [
            vectors[at ^ gap] - x if at & gap else x + vectors[at ^ gap]
            for at, x in enumerate(vectors)
        ]
    return vectors


def _rotated(kernel: Kernel, vectors: list[Value], share: float) -> list[Value]:
    """The fast Hadamard transform. Its order is the same at every width, and so is its result.

    It first takes a `share` of each value, so that no sum overflows.
    """
    lanes = kernel.lanes
    vectors = [x * _signs(kernel, SIGNS >> at * lanes, share) for at, x in enumerate(vectors)]
    for gap in (1 << power for power in range(lanes.bit_length() - 1)):
        signs = _signs(kernel, sum(1 << lane for lane in range(lanes) if lane & gap))
        partners = [lane ^ gap for lane in range(lanes)]
        vectors = [kernel.fma(x, signs, kernel.shuffle([x], partners)) for x in vectors]
    return _across(vectors)


def _signs_of_infinities(x: Value) -> Value:
    """Maps infinities to their signs and finite values to zero, and keeps NaN."""
    return ((x > -math.inf) & (x < math.inf)).select(0.0, x.at_most(1.0).at_least(-1.0))


@schedules("quantize_rows", "cpu")
def schedule(kernel: Kernel) -> None:
    node, lanes = kernel.root, kernel.lanes
    (x,), rows, depth = node.args, node.shape[0], estimate(node.shape[1])
    block, levels = node.attrs["block"], float(node.attrs["levels"])
    span, runs = min(max(block, GROUP), RUN), max(block // RUN, 1)
    with kernel.parallel(rows, rows * (depth // lanes) * (len(kernel.nodes) + 4)) as row:
        plain = kernel.scratch("float32", depth)
        kept = kernel.scratch("float32", depth) if block > 1 else plain
        # As integers, magnitudes keep their order, and NaN is the greatest.
        top = Variable(kernel.constant(0, "int32").spread(lanes))

        def store(starts: list[Value], vectors: list[Value], is_final: bool) -> None:
            for start, vector in zip(starts, vectors):
                kept.store(start, vector)
                if is_final:
                    top.set(top.get().at_least(vector.view("int32") & 0x7FFFFFFF))

        def keep(step: Value, changed: Callable[[Value], Value]) -> None:
            starts = [step * span + at for at in range(0, span, lanes)]
            vectors = [changed(plain.load(start, lanes)) for start in starts]
            store(starts, _rotated(kernel, vectors, 1 / block) if block > 1 else vectors, runs == 1)

        def rotate_across_runs() -> None:
            if runs > 1:
                with kernel.rolled(depth // block) as number, kernel.rolled(RUN // lanes) as part:
                    first = kernel.size(number * block + part * lanes)
                    starts = [first + at * RUN for at in range(runs)]
                    vectors = (kept.load(start, lanes) for start in starts)
                    signed = [x * -1.0 if SIGNS >> at & 1 else x for at, x in enumerate(vectors)]
                    store(starts, _across(signed), True)

        def greatest() -> Value:
            return across_lanes("maximum", top.get()).view("float32").at_least(TINIEST)

        with kernel.loop(0, depth // span, depth // span) as step:
            for part in kernel.side_by_side(span // lanes):
                start = step * span + part * lanes
                with kernel.vector_at(start, depth) as column:
                    plain.store(
                        start, kernel.value(x, (row, column)).convert("float32").spread(lanes)
                    )
            keep(step, lambda vector: vector)
        rotate_across_runs()
        found, unit = Variable(greatest()), Variable(kernel.constant(block, "float32"))
        with kernel.when(~(found.get() < math.inf), probability=1e-6):
            top.set(kernel.constant(0, "int32"))
            with kernel.rolled(depth // span) as again:
                keep(kernel.size(again), _signs_of_infinities)
            rotate_across_runs()
            found.set(greatest())
            unit.set(kernel.constant(math.inf, "float32"))
        largest = found.get()
        kernel.store((row, 0), largest / levels * unit.get(), result=1)
        inverse = levels / largest
        with kernel.loop(0, depth // GROUP, depth // GROUP) as step:
            scaled = kept.load(step * GROUP, GROUP) * inverse
            shifted = scaled.at_most(levels) + (ROUNDER + node.attrs["offset"])
            place = kernel.size(row * depth) + step * GROUP
            kernel.buffers[node].store(place, shifted.view("int32").convert("uint8"))
