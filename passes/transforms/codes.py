"""A weight matrix as 8-bit or 4-bit codes, in the one layout that every target reads.

Each output has a float scale, and 8-bit codes of which no pair of neighbours sums beyond 128. A
pair's product with two unsigned bytes then fits 16 bits, so x86's `pmaddubsw` never saturates.

In 4 bits each group of 32 has a step and an offset, and `nibble * step - offset` is again such an
8-bit code. Both tiers therefore share one exact integer product.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.ops import apply
from tvmcast.runtime.core.symbolic import Shape, Size, ceildiv, estimate, product

QUAD, GROUP = 4, 32
"""How many 8-bit codes share a word, and how many 4-bit ones a step."""
NARROW = 64
"""Codes up to this magnitude never saturate, whichever are neighbours."""
TINIEST = 1e-35
"""A smaller range would make the inverse of its scale infinite."""
ROUNDER = 1.5 * 2**23
"""Added to a float32, this leaves the nearest integer in the low bits."""
RUN = 64
"""The most inputs that one Hadamard matrix takes."""
SIGNS = 0x5C93_A61F_3B48_D275
"""Bit k flips its input k. Without that, a rotation would turn a mean into an outlier."""
_LARGEST_STEP = 8
_DEEPEST_SHARING = 4096
COVERAGE = 0.97
"""Clipping a group's extremes slightly gives the rest a finer grid."""


class Rounded(NamedTuple):
    """A matrix as codes, with a row for each output. `Codes` explains the parts."""

    words: Node
    steps: Node | None
    scales: Node
    totals: Node


class Codes(NamedTuple):
    panels: Node
    """int32 [1, panel, word, width]: `width` outputs side by side, for each word of the depth."""
    steps: Node | None
    """For 4 bits, uint16 [1, panel, group, width]: the step, and in the high byte the offset."""
    scales: Node
    totals: Node
    """The sum of each output's codes, by which an offset in the activations is taken out."""

    @property
    def operands(self) -> list[Node]:
        return [self.panels, *[self.steps] * (self.steps is not None)]  # type: ignore[list-item]

    def chosen(self, ids: Node, depth: Size, tier: str) -> "Codes":
        """A stack's codes, with the scales and totals of the experts that `ids` name."""
        if not shares_words((*self.scales.shape, depth), tier):
            return Codes(self.panels, self.steps, *(ops.take(x, 0, ids) for x in self[2:]))
        bits = _total_bits(depth)
        low = (1 << bits) - 1
        high = apply("and", ops.bitcast(self.scales, "int32"), ~low)
        words = ops.take(apply("or", high, apply("and", self.totals, low)), 0, ids)
        scales = ops.bitcast(apply("and", words, ~low), "float32")
        totals = apply("shr", apply("shl", words, 32 - bits), 32 - bits)
        return Codes(self.panels, self.steps, scales, totals)


def _hadamard(x: Node, size: int, undo: bool) -> Node:
    """Multiplies the last axis, which has that size."""
    row, column = (ops.iota(size, axis, 2) for axis in (0, 1))
    parity = apply("and", row, column)
    for shift in (4, 2, 1):
        parity = apply("xor", parity, apply("shr", parity, shift))
    is_odd = apply("and", apply("xor", parity, apply("shr", SIGNS, row)), 1)
    matrix = ops.cast(ops.sub(1, ops.mul(is_odd, 2)), "float32")
    return ops.matmul(x, ops.transposed(matrix) if undo else matrix)


def rotated(x: Node, block: int, undo: bool = False) -> Node:
    """Multiplies each `block` of the last axis by a Hadamard matrix, which spreads outliers.

    A block of several runs is multiplied along each run, and then across them.
    """
    if block == 1:
        return x
    run, leading = min(block, RUN), x.shape[:-1]
    runs = _hadamard(
        ops.reshape(ops.cast(x, "float32"), [*leading, x.shape[-1] // run, run]), run, undo
    )
    if block > run:
        blocks = ops.reshape(runs, [*leading, x.shape[-1] // block, block // run, run])
        runs = ops.transposed(_hadamard(ops.transposed(blocks), block // run, undo))
    return ops.reshape(runs, x.shape)


def _in_runs(x: Node, length: int) -> Node:
    return ops.reshape(x, [x.shape[0], x.shape[1] // length, length])


def _largest(x: Node) -> Node:
    return apply("maximum", ops.reduce("maximum", apply("abs", x), [1]), TINIEST)


def _rounded(x: Node, low: ops.Operand, high: ops.Operand) -> Node:
    """Rounds to a code. NaN gets a value too, since converting it to an integer is undefined."""
    nearest = apply("round", x)
    return apply("minimum", ops.where(apply("lt", low, nearest), nearest, low), high)


def _words(fields: Node, shifts: list[int]) -> Node:
    runs = _in_runs(fields, len(shifts))
    parts = (apply("shl", ops.narrow(runs, 2, at, 1), shift) for at, shift in enumerate(shifts))
    return ops.reshape(functools.reduce(functools.partial(apply, "or"), parts), runs.shape[:2])


def _panels(x: Node, leading: Shape, width: int) -> Node:
    """From a row for each of the `leading` outputs, or experts and outputs."""
    (*stack, outputs), depth = leading, x.shape[1]
    padded = ops.pad_axis(
        ops.reshape(ops.copy(x), [*leading, depth]), -2, 0, outputs + -outputs % width
    )
    split = [product(stack), ceildiv(outputs, width), width, depth]
    return ops.copy(ops.transposed(ops.reshape(padded, split)))


def _shifts(is_nibbles: bool) -> list[int]:
    """Where each code lies in its word. The low nibbles are one quad, and the high the next."""
    return [8 * at + half for half in (0, 4)[: 1 + is_nibbles] for at in range(QUAD)]


def _total_bits(depth: Size) -> int:
    """Those of an output's total, with its sign. No pair adds more than 128."""
    return (64 * estimate(depth)).bit_length() + 1


def shares_words(shape: Shape, tier: str) -> bool:
    """Whether each scale and total share a word, as they do beside the short rows of experts."""
    return len(shape) == 3 and tier == "int4" and estimate(shape[2]) <= _DEEPEST_SHARING


def in_units(
    weight: Node, tier: str, block: int, in_pairs: bool, is_narrow: bool = False
) -> tuple[Node, Node]:
    """[outputs, depth], or a stack of such, as rows of codes yet to be rounded, and their `scales`.

    They are for activations that are `rotated` likewise. Codes that will only be looked up, and not
    multiplied `in_pairs`, can use their whole range. Those that are `is_narrow` never saturate.
    """
    rows = ops.reshape(weight, [product(weight.shape[:-1]), weight.shape[-1]])
    rows = rotated(ops.cast(rows, "float32"), block)
    largest = _largest(rows)
    if in_pairs and not is_narrow:
        even, odd = (ops.narrow(rows, 1, at, rows.shape[1] // 2, 2) for at in (0, 1))
        largest = apply("maximum", largest, _largest(ops.add(even, odd)))
    scales = ops.div(largest, 7.5 * _LARGEST_STEP / COVERAGE if is_narrow else 127.0)
    if shares_words(weight.shape, tier):
        spare = (1 << _total_bits(rows.shape[1])) - 1
        bits = apply("and", ops.add(ops.bitcast(scales, "int32"), spare), ~spare)
        scales = ops.where(apply("lt", scales, math.inf), ops.bitcast(bits, "float32"), scales)
    # A rotation on each side multiplies by `block`.
    return ops.div(rows, scales), ops.reshape(ops.div(scales, float(block)), rows.shape[:1])


def _in_8_bits(values: Node) -> tuple[Node, None]:
    codes = ops.cast(_rounded(values, -127.0, 127.0), "int32")
    return _words(apply("and", codes, 0xFF), _shifts(False)), None


def _in_4_bits(values: Node) -> tuple[Node, Node]:
    groups = _in_runs(values, GROUP)
    low, high = (ops.reduce(combine, groups, [2]) for combine in ("minimum", "maximum"))
    step = _rounded(ops.mul(ops.sub(high, low), COVERAGE / 15), 1.0, float(_LARGEST_STEP))
    centred = ops.sub(ops.mul(step, 7.5), ops.mul(ops.add(low, high), 0.5))
    offset = _rounded(centred, ops.sub(ops.mul(step, 15.0), float(NARROW)), float(NARROW))
    nibbles = _rounded(ops.div(ops.add(groups, offset), step), 0.0, 15.0)
    words = _words(ops.reshape(ops.cast(nibbles, "int32"), values.shape), _shifts(True))
    both = ops.cast(ops.cast(ops.add(step, ops.mul(offset, 256.0)), "int32"), "uint16")
    return words, ops.reshape(both, groups.shape[:2])


def nearest(weight: Node, tier: str, block: int, in_pairs: bool) -> Rounded:
    values, scales = in_units(weight, tier, block, in_pairs, is_narrow=tier == "int4")
    words, steps = _in_4_bits(values) if tier == "int4" else _in_8_bits(values)
    totals = ops.reduce("add", decode(words, steps), [1])
    return Rounded(words, steps, scales, ops.reshape(totals, scales.shape))


def as_weights(key: str, shape: Shape, tier: str) -> Rounded:
    """Parameters for the codes of a matrix that is rounded elsewhere."""
    outputs, depth, is_nibbles = product(shape[:-1]), shape[-1], tier == "int4"

    def part(name: str, dtype: str, *extents: Size) -> Node:
        return Node("weight", (), (outputs, *extents), dtype, {"name": f"{key}_{name}"})

    words = part("words", "int32", depth // len(_shifts(is_nibbles)))
    steps = part("steps", "uint16", depth // GROUP) if is_nibbles else None
    return Rounded(words, steps, part("scales", "float32"), part("totals", "int32"))


def in_panels(rounded: Rounded, leading: Shape, width: int) -> Codes:
    """`leading` is (outputs,), or for a stack (experts, outputs)."""
    words, steps, *vectors = rounded
    panels = _panels(words, leading, width), steps and _panels(steps, leading, width)
    return Codes(*panels, *(ops.reshape(x, leading) for x in vectors))


def as_panels(codes: Node, width: int) -> Node:
    """`Codes.panels` for int32 [outputs, depth] that are 8-bit codes already."""
    return _panels(_words(apply("and", codes, 0xFF), _shifts(False)), codes.shape[:1], width)


def decode(words: Node, steps: Node | None = None) -> Node:
    """The int32 codes [outputs, depth] in rows of words, and of steps if they are nibbles."""
    (outputs, count), each = words.shape, len(_shifts(steps is not None))
    words, place = ops.reshape(words, [outputs, count, 1]), ops.cast(ops.iota(each), "int32")
    if steps is None:
        signed = apply("shr", apply("shl", words, ops.sub(24, ops.mul(place, 8))), 24)
        return ops.reshape(signed, [outputs, count * each])
    shift = ops.add(ops.mul(apply("and", place, 3), 8), apply("and", place, 4))
    nibbles = ops.reshape(apply("and", apply("shr", words, shift), 15), [*steps.shape, GROUP])
    both = ops.reshape(ops.cast(steps, "int32"), [*steps.shape, 1])
    offset = apply("shr", apply("shl", both, 16), 24)
    codes = ops.sub(ops.mul(nibbles, apply("and", both, 0xFF)), offset)
    return ops.reshape(codes, [outputs, count * each])


def as_rows(panels: Node) -> Node:
    """A view of panels with a row for each output, those that pad the last panel included."""
    matrices, count, depth, width = panels.shape
    return ops.reshape(ops.transposed(panels), [matrices * count * width, depth])


def rows_at(panels: Node, outputs: Node) -> Node:
    """`as_rows` for a vector of outputs. Gathering from the view would store it."""
    _, _, depth, width = panels.shape
    at, first = ops.reshape(outputs, [outputs.numel, 1]), ops.full((1, 1), 0, "int64")
    index: list[Node | int] = [first, ops.div(at, width), 1, apply("fmod", at, width)]
    rows = ops.gather(panels, index, [outputs.numel, depth])
    # Even fixed rows, such as those of a position embedding, are then stored as codes.
    return replace(rows, attrs={**rows.attrs, "at_run_time": True})
