"""A whole block at work on one row: folding it, and rounding it to codes.

A wavefront rotates a span of the row in its registers. Each lane has four neighbours, and then four
more from each further `4 * wavefront` values, so only the gaps between those take shuffles.
"""

import functools
import math
from collections.abc import Iterator

from tvmcast.passes.codegen.builder.code import Buffer, Value, Variable
from tvmcast.passes.codegen.builder.elementwise import apply
from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.codegen.gpu.machine import THREADS
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.transforms.codes import QUAD, ROUNDER, RUN, SIGNS, TINIEST
from tvmcast.runtime.core.symbolic import Size, estimate, unflatten

HEADROOM = 2.0**24
"""Values are divided by this, so that no rotation and no sum with codes overflows."""
INFINITY = 2.0**117
"""Stands for one among such values. No rotation of finite ones reaches half of it."""
NUDGE = 2.0**-20
"""Added to a sum of codes, since one of 0 would turn an infinite scale into NaN."""
_MOST_HELD = 64
"""Beyond this many values for each thread, a row is rotated twice and not kept in registers."""


def across_block(kernel: Kernel, combine: str, value: Value) -> Value:
    """Folds one float32 from each thread, and gives all of them the result."""
    wavefront = kernel.gpu.wavefront
    lane, waves = kernel.thread & wavefront - 1, THREADS // wavefront
    for bit in range(wavefront.bit_length() - 1):
        value = apply(combine, value, kernel.from_lane(value, lane ^ (1 << bit)))
    memory = kernel.shared_memory("float32", waves)
    with kernel.when(lane.equals(0)):
        memory.store(kernel.thread / wavefront, value)
    kernel.barrier()
    return functools.reduce(functools.partial(apply, combine), map(memory.load, range(waves)))


def shares(kernel: Kernel, count: Size) -> Iterator[Size]:
    """Loops over this thread's share of `count` positions."""
    with kernel.loop(0, (kernel.size(count + THREADS - 1) - kernel.thread) / THREADS) as step:
        yield kernel.index(step * THREADS + kernel.thread, count)


def folded(kernel: Kernel, reduction: Node) -> Value:
    """The value of a reduction that has only one."""
    (x,), combine = reduction.args, reduction.attrs["combine"]
    total = Variable(kernel.identity(combine, reduction.dtype))
    for position in shares(kernel, x.numel):
        total.set(apply(combine, total.get(), kernel.value(x, unflatten(position, x.shape))))
    return across_block(kernel, combine, total.get())


def as_word(shifted: list[Value]) -> Value:
    """Packs the low bytes of four floats that `ROUNDER` has been added to."""
    a, b, c, d = (x.view("uint32") & 0xFF for x in shifted)
    return (a | b << 8 | c << 16 | d << 24).view("int32")


class Rounding:
    """One row of the op `round_rows`. Making this finds its `scale`."""

    def __init__(self, kernel: Kernel, node: Node, row: Size) -> None:
        self._kernel, (self._x,), self._row = kernel, node.args, row
        self._block, self._depth = node.attrs["block"], estimate(self._x.shape[1])
        wavefront, levels = kernel.gpu.wavefront, float(node.attrs["levels"])
        self._lane, self._wave = kernel.thread & wavefront - 1, kernel.thread / wavefront
        self._stride = QUAD * wavefront
        self._span, self._waves = max(self._block, self._stride), THREADS // wavefront
        self._count = self._span // wavefront
        self._rounds = -(-self._depth // (self._span * self._waves))
        is_held = self._rounds * self._count <= _MOST_HELD
        self._held = [self._rotated(at) for at in range(self._rounds * is_held)]
        top = Variable(kernel.constant(0, "float32"))
        for _, values in self._spans():
            magnitudes = (apply("abs", values.load(at)) for at in range(self._count))
            top.set(functools.reduce(functools.partial(apply, "maximum"), magnitudes, top.get()))
        found = across_block(kernel, "maximum", top.get())
        largest = found.at_least(TINIEST)
        scale = (found > INFINITY / 2).select(math.inf, largest / levels)
        self.scale = found.equals(0.0).select(0.0, scale)
        self._inverse = levels / largest

    def _spans(self) -> Iterator[tuple[Value, Buffer]]:
        yield from self._held
        if not self._held:
            with self._kernel.loop(0, self._rounds) as number:
                yield self._rotated(number)

    def _quad(self, start: Value) -> Iterator[Value]:
        """Four neighbours, with the signs that `codes.rotated` gives them."""
        kernel, block = self._kernel, self._block
        signs = kernel.constant(SIGNS * (block > 1), "int64")
        flips = signs >> (start & min(block, RUN) - 1)
        if block > RUN:
            flips = flips ^ (signs >> (start & block - 1) / RUN & 1) * 15
        flips, share = flips.convert("int32"), kernel.constant(1 / HEADROOM, "float32")
        run = kernel.clamped(start / QUAD, self._depth // QUAD)
        for at in range(QUAD):
            x = kernel.value(self._x, (self._row, run * QUAD + at)).convert("float32")
            x = x * (flips & 1 << at).equals(0).select(share, -1 / HEADROOM)
            x = x.at_most(INFINITY).at_least(-INFINITY)
            yield (start < self._depth).select(x, 0.0) if self._depth % self._span else x

    def _rotated(self, number: Value | int) -> tuple[Value, Buffer]:
        """Where this lane's values of a round start, and those values."""
        kernel, corner = self._kernel, (self._wave + number * self._waves) * self._span
        first, held = corner + self._lane * QUAD, kernel.zeros("float32", self._count)
        with kernel.when(corner < self._depth):
            starts = range(0, self._span, self._stride)
            values = [x for start in starts for x in self._quad(first + start)]
            for gap in (1 << power for power in range(self._block.bit_length() - 1)):
                if QUAD <= gap < self._stride:
                    other, one = self._lane ^ gap // QUAD, kernel.constant(1, "float32")
                    sign = (other > self._lane).select(one, -1.0)
                    values = [kernel.fma(x, sign, kernel.from_lane(x, other)) for x in values]
                else:
                    bit = gap if gap < QUAD else gap // kernel.gpu.wavefront
                    values = [
                        values[at ^ bit] - x if at & bit else x + values[at ^ bit]
                        for at, x in enumerate(values)
                    ]
            for at, value in enumerate(values):
                held.store(at, value)
        return first, held

    def quads(self) -> Iterator[tuple[Size, list[Value]]]:
        """The number of each of this thread's quads, and its codes with `ROUNDER` added."""
        kernel = self._kernel
        for first, values in self._spans():
            for at in range(0, self._count, QUAD):
                with kernel.when((start := first + at * kernel.gpu.wavefront) < self._depth):
                    codes = [values.load(at + k) * self._inverse + ROUNDER for k in range(QUAD)]
                    yield kernel.index(start / QUAD, self._depth // QUAD), codes
