"""Rewrites sums, scatters and attention that would leave most of a GPU idle."""

from dataclasses import replace

from tvmcast.passes.codegen.gpu.subwarp_attention import splits_keys
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.transforms.contraction import at_most
from tvmcast.runtime.core.symbolic import ceildiv, estimate, product

_TERMS_PER_BLOCK, _MOST_TERMS_IN_ONE_BLOCK, _FEW_ROWS = 4096, 32768, 16
_MOST_IN_TURN = 64
_BLOCKS_OF_KEYS, _MOST_PARTS, _FEWEST_KEYS, _USUAL_BATCH = 256, 32, 256, 4


def _with_axes_last(x: Node, axes: list[int]) -> Node:
    """Moves `axes` into one further axis. They keep their places, with an extent of 1."""
    kept = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    moved = ops.permute(x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])
    return ops.reshape(moved, [*kept, product(x.shape[axis] for axis in axes)])


def in_two_levels(node: Node) -> Node:
    """Many blocks each fold a part of a long row, and one then folds theirs."""
    rows, combine = _with_axes_last(node.args[0], list(node.attrs["axes"])), node.attrs["combine"]
    terms = rows.shape[-1]
    is_few = at_most(node.numel, _FEW_ROWS if isinstance(terms, int) else 1)
    if not is_few or at_most(terms, _MOST_TERMS_IN_ONE_BLOCK):
        return node
    parts = ceildiv(terms, _TERMS_PER_BLOCK)
    padded = ops.pad_axis(rows, -1, 0, parts * _TERMS_PER_BLOCK, ops.identity(combine, node.dtype))
    partial = ops.reduce(combine, ops.reshape(padded, [node.numel, parts, _TERMS_PER_BLOCK]), [2])
    return ops.reshape(ops.reduce(combine, partial, [1]), node.shape)


def with_keys_in_parts(node: Node) -> Node:
    """Many blocks each attend to a part of the keys, and a second kernel joins what they found.

    Each part has two values after its features: its largest score, and the sum of its weights.
    """
    (batch, queries, heads, features), (_, keys, shared, _) = node.shape, node.args[1].shape
    lines = (batch if isinstance(batch, int) else _USUAL_BATCH) * queries * shared
    parts = min(_BLOCKS_OF_KEYS // max(estimate(lines), 1), _MOST_PARTS)
    parts = min(parts, keys // _FEWEST_KEYS) if isinstance(keys, int) else parts
    if not splits_keys(node) or parts < 2:
        return node
    found = replace(node, op="attention_parts", shape=(parts, batch, queries, heads, features + 2))
    return ops.make("join_parts", [found], node.shape, keys=keys, zero_rows=node.attrs["zero_rows"])


def with_targets_sorted(node: Node) -> Node:
    """Gives a scatter two more operands: its targets in a stable order, and that order."""
    (x, values, *tensors), axes = node.args, node.attrs["axes"]
    in_turn = [axis for axis in range(values.rank) if axis not in axes]
    count = product(values.shape[axis] for axis in in_turn)
    # A cache takes a few new rows at each step, however its sizes are named.
    is_short = node.attrs["combine"] == "set" and not isinstance(count, int)
    if is_short or not tensors or at_most(count, _MOST_IN_TURN):
        return node
    targets, *others = tensors
    for index, extent in zip(others, [n for n, axis in zip(x.shape, axes) if axis == -1][1:]):
        targets = ops.add(ops.mul(targets, extent), index)
    own = ops.with_rank(targets, values.rank).shape
    shape = [values.shape[axis] if axis in in_turn else n for axis, n in enumerate(own)]
    ranked = ops.sort(_with_axes_last(ops.broadcast(targets, shape), in_turn), False, count)
    return replace(node, args=(*node.args, *ranked), attrs={**node.attrs, "is_sorted": True})
