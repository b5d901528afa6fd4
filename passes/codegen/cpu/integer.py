"""The CPU's products with codes: activations become bytes, and the sums are exact in int32.

A row has a scale of its own, found at run time. So has an image, if a window spans its pixels.
"""

import math
from dataclasses import dataclass

from tvmcast.passes.codegen.cpu.machine import EXPERT_BLOCK, Machine
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.indexing import stride
from tvmcast.passes.ir.ops import apply
from tvmcast.passes.transforms import contraction, experts
from tvmcast.passes.transforms.codes import QUAD, ROUNDER, TINIEST, Codes
from tvmcast.runtime.core.symbolic import product


@dataclass(frozen=True)
class CpuKernels:
    machine: Machine

    def panel_width(self, outputs: int) -> int:
        """The columns in a panel: a power of two, so that shifts find a code's place."""
        lanes, vectors = self.machine.lanes("int32"), self.machine.registers // 8
        while vectors > 1 and -outputs % (vectors * lanes) >= max(outputs // 4, lanes):
            vectors //= 2
        return vectors * lanes

    def _range(self, is_unsigned: bool) -> tuple[int, int]:
        """The greatest code of an activation, and what is added to it to make a byte."""
        levels, offset = (255, 0) if is_unsigned else (127, 128)
        return levels, offset - 128 * self.machine.takes_signed_bytes

    def _sums(self, a: Node, weight: Codes, offset: int, ids: Node | None = None) -> Node:
        """The int32 product of the weight and `a` [1, rows, outer, inner], four bytes at a time."""
        quads = ops.reshape(a, [*a.shape[:3], a.shape[3] // QUAD, QUAD])
        shape = (*a.shape[:2], weight.scales.shape[-1])
        sums = ops.make("integer_gemm", [quads, *weight.operands], shape, interleaved=False)
        sums = experts.routed(sums, ids, EXPERT_BLOCK, may_stream=True) if ids else sums
        sums = ops.sub(sums, ops.mul(weight.totals, offset)) if offset else sums
        return ops.mul(ops.cast(sums, "float32"), weight.scales)

    def multiply(
        self, rows: Node, weight: Codes, block: int, is_unsigned: bool, ids: Node | None = None
    ) -> Node:
        levels, offset = self._range(is_unsigned)
        rows = rows if stride(rows, 1) in (0, 1) else ops.copy(rows)
        codes, scales = ops.quantize_rows(rows, block, levels, offset)
        a = ops.reshape(codes, [1, rows.shape[0], 1, rows.shape[1]])
        scales = ops.reshape(scales, [rows.shape[0], 1, 1]) if ids else scales
        # A sum that rounding has made 0 would turn an infinite scale into NaN.
        nudge = ops.where(apply("lt", scales, math.inf), ops.full((), 0, "float32"), TINIEST)
        return ops.mul(ops.add(self._sums(a, weight, offset, ids), nudge), scales)

    def convolve(self, conv: Node, weight: Codes, is_unsigned: bool) -> Node:
        (x, taps), (levels, offset) = conv.args, self._range(is_unsigned)
        x = ops.cast(x, "float32")
        # As integers, magnitudes keep their order, and NaN is the greatest.
        bits = ops.reduce("maximum", ops.bitcast(apply("abs", x), "int32"), [-1])
        pixels = ops.bitcast(bits, "float32")
        finite = ops.where(apply("lt", pixels, math.inf), pixels, 0.0)
        largest = apply("maximum", ops.reduce("maximum", finite, range(1, x.rank)), TINIEST)

        def as_bytes(values: Node) -> Node:
            scaled = ops.mul(values, ops.div(float(levels), largest))
            # The minimum also keeps the product from the sum, which only some CPUs would fuse.
            shifted = ops.add(apply("minimum", scaled, float(levels)), ROUNDER + offset)
            return ops.cast(ops.bitcast(shifted, "int32"), "uint8")

        windows, _ = contraction.windows(conv.with_args(as_bytes(x), taps), ops.copy, offset % 256)
        a = contraction.as_runs(windows, (1, product(conv.shape[:-1])), taps.shape[:-1])
        sums = ops.reshape(self._sums(a, weight, offset), conv.shape)
        scaled = ops.mul(sums, ops.div(largest, float(levels)))
        return ops.add(scaled, _non_finite_terms(conv.with_args(x, taps), pixels, weight))


def _non_finite_terms(conv: Node, pixels: Node, weight: Codes) -> Node:
    """What infinities and NaN add to each sum, given the greatest magnitude in each pixel.

    A window that meets one has a row of its own in a table. All others read its first, of zeros.
    """
    (x, taps), count = conv.args, product(conv.shape[:-1])
    window = {name: conv.attrs[name] for name in ("stride", "dilation", "padding")}
    window["kernel"] = taps.shape[:-2]
    spoilt = ops.pool("add", ops.mul(pixels, 0.0), conv.shape[1:-1], **window)
    rows = ops.where(ops.is_nan(spoilt), ops.reshape(ops.add(ops.iota(count), 1), spoilt.shape), 0)
    shape = (count + 1, conv.shape[-1])
    table = ops.make("non_finite_terms", [x, rows, *weight.operands], shape, **window)
    return ops.gather(table, [rows, conv.rank - 1], conv.shape)
