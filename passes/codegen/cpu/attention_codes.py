"""Keys and values as int16 in pairs, which x86 multiplies twice as fast as float32.

Each key and each value has a scale of its own, so neither padding nor a batch mate changes it.
"""

import math
from typing import NamedTuple

from tvmcast.passes.codegen.builder.loops import divides
from tvmcast.passes.codegen.cpu.machine import Machine
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node, topological
from tvmcast.passes.ir.ops import apply
from tvmcast.passes.transforms.codes import ROUNDER, TINIEST
from tvmcast.passes.transforms.contraction import at_most
from tvmcast.runtime.core.symbolic import estimate, minimum

FEWEST_KEYS = 192
"""With fewer, rounding them takes as long as it saves."""
MOST_IN_BLOCK, WEIGHT_LEVELS, VALUE_LEVELS = 128, 8191, 2047
"""The product of these fits int32."""


class AttentionCodes(NamedTuple):
    keys: Node
    """int32 [batch, heads, keys, pairs of features]"""
    key_scales: Node
    """[batch, heads, keys, 1], and not finite if the key is not."""
    values: Node
    """int32 [batch, heads, pairs of keys, features]"""
    value_scales: Node


def key_levels(features: int) -> int:
    """The greatest code of a query or a key, with which their product fits int32."""
    return min(math.isqrt((2**31 - 1) // features), 2**15 - 1)


def of(attention: Node) -> AttentionCodes | None:
    further = attention.args[3 + len(attention.attrs["replaces"]) :]
    return AttentionCodes(*further) if further else None


def _rounded(x: Node, levels: int, axis: int) -> tuple[Node, Node]:
    """The codes in pairs along `axis`, and their scales."""
    # As integers, magnitudes keep their order, and NaN is the greatest.
    largest = ops.reduce("maximum", ops.bitcast(apply("abs", x), "int32"), [3])
    scales = ops.div(apply("maximum", ops.bitcast(largest, "float32"), TINIEST), float(levels))
    count = (x.shape[axis] + 1) // 2

    def half(of: Node, first: int) -> Node:
        if of.shape[axis] == 1:
            return of
        return ops.narrow(ops.pad_axis(of, axis, 0, 2 * count, 1), axis, first, count, 2)

    low, high = (
        ops.bitcast(ops.add(ops.div(half(x, at), half(scales, at)), ROUNDER), "int32")
        for at in (0, 1)
    )
    return apply("or", apply("and", low, 0xFFFF), apply("shl", high, 16)), scales


def _is_causal(attention: Node) -> bool:
    """Whether it compares the positions of queries and keys, as a language model's does."""
    steps = topological(mask.values for mask in ops.masks_of(attention))
    compared = (x for x in steps if x.op in ("lt", "le"))
    is_outer = any(all(arg.shape != x.shape for arg in x.args) for x in compared)
    return is_outer or attention.attrs["causal"] or "over_state" in attention.attrs


def operands(attention: Node, machine: Machine) -> tuple[Node, ...]:
    """The codes, where they are allowed and pay.

    A language model has none, so that a prompt, its steps and a remembered prefix all agree.
    """
    key, value = (ops.permute(ops.cast(x, "float32"), [0, 2, 1, 3]) for x in attention.args[1:3])
    (count, features), is_x86 = key.shape[2:], machine.byte_dot in ("pmadd", "vnni")
    is_allowed = attention.op == "attention" and "integers" in attention.attrs
    fits = attention.dtype == "float32" and divides(2, features)
    if (
        not (is_allowed and fits and is_x86)
        or at_most(count, FEWEST_KEYS - 1)
        or _is_causal(attention)
    ):
        return ()
    # A call with few keys rounds none.
    used = count * minimum(count // FEWEST_KEYS, 1)
    key, value = (ops.narrow(x, 2, 0, used) for x in (key, value))
    levels = key_levels(estimate(features))
    return AttentionCodes(*_rounded(key, levels, 3), *_rounded(value, VALUE_LEVELS, 2))
