"""Rounds a matrix so that its products with typical rows change least, as GPTQ does.

With the rows' second moments H = L Lᵀ, an error E in the weights costs |E L|². L is triangular, so
from the last column to the first, each can make up for the errors of those that are already fixed.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.nn import functional

from tvmcast.compiler.precision.stepping import Subgraph
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.transforms.codes import GROUP, QUAD, rotated
from tvmcast.runtime.core.symbolic import Symbol

# A language model's first token has values thousands of times the others'. They must count, or it
# is ruined, but in full they would leave float32 no digits for the rest.
_HEAVIEST_ROW = 256
# Rows fewer than several times their length would be overfitted. So for each column there are this
# many made-up rows of typical size, and as many again whose channels have the sizes that were seen.
_PRIOR, _DAMPING = 0.6, 0.01
_BAND, _BLOCK, _STRIP, _WIDEST_VECTOR = 1024, 256, 4096, 16


def moments_of(batches: Iterable[torch.Tensor], depth: int) -> torch.Tensor:
    """The second moments of rows, damped the more, the fewer rows there are."""
    total, count, typical = torch.zeros(depth, depth, dtype=torch.float32), 0, 0.0
    for rows in batches:
        squares = rows.square().mean(1)
        if (is_usable := (squares > 1e-25) & (squares < 1e25)).any():
            rows, squares = rows[is_usable], squares[is_usable]
            median = float(squares.median())
            rows *= (_HEAVIEST_ROW * median / squares).clamp(max=1).sqrt()[:, None]
            count, typical = count + len(rows), typical + median * len(rows)
            for start in range(0, depth, _BAND):
                band = slice(start, start + _BAND)
                total[band, : band.stop].addmm_(rows[:, band].T, rows[:, : band.stop])
    for start in range(_BAND, depth, _BAND):
        total[:start, start : start + _BAND] = total[start : start + _BAND, :start].T
    total /= typical / count if count else 1
    total.diagonal().mul_(1 + _PRIOR * depth / max(count, depth)).add_(
        _DAMPING * count + _PRIOR * depth
    )
    return total


class Feedback(NamedTuple):
    order: torch.Tensor
    """The columns, from the least important to the most. Groups and pairs stay together."""
    between: torch.Tensor
    """[column, column]: the share of one's error that goes into one of an earlier group."""
    within: torch.Tensor
    """[group, column, column], as `ops.round_group` takes it."""


@functools.cache
def _rotation(depth: int, block: int) -> Subgraph:
    rows = Node("input", (), (Symbol("rows").expr, depth), "float32")
    return Subgraph([rows], [rotated(rows, block)], {})


def feedback_for(moments: torch.Tensor, block: int) -> Feedback:
    """For rows that are rotated by blocks. It leaves nothing of use in `moments`."""
    for band in (*moments.split(_BAND), *moments.T.split(_BAND)) if block > 1 else ():
        band.copy_(*_rotation(len(moments), block)([band.contiguous()], {"rows": len(band)}))
    if padding := -len(moments) % GROUP:
        moments = torch.block_diag(moments, moments.diagonal().min().expand(padding).diag())
    pairs = moments.diagonal().log().view(-1, GROUP // 2, 2).sum(2)
    groups = pairs.sum(1).argsort(stable=True)
    firsts = groups[:, None] * GROUP + 2 * pairs[groups].argsort(stable=True)
    order = torch.stack([firsts, firsts + 1], 2).flatten()
    torch.index_select(factor := moments[order], 1, order, out=moments)
    # The transposes are in LAPACK's layout, so nothing is copied.
    failure = torch.empty((), dtype=torch.int32)
    torch.linalg.cholesky_ex(moments.T, out=(factor.T, failure))
    if failure:
        # float32 has too few digits for them, so each column is rounded by itself.
        factor = torch.eye(len(moments), dtype=torch.float32)
    between, importance = factor.T, factor.diagonal().clone()
    between /= importance
    blocks = between.unfold(0, GROUP, GROUP).unfold(1, GROUP, GROUP).diagonal().permute(2, 0, 1)
    inverses = torch.linalg.solve_triangular(blocks, torch.eye(GROUP).to(blocks), upper=False)
    for columns, inverse in zip(between.split(GROUP, 1), inverses):
        columns.copy_(columns @ inverse)
    within = (-inverses.mT).contiguous()
    importance = importance.view(-1, GROUP)
    within.diagonal(0, 1, 2).copy_((importance / importance.amax(1, keepdim=True)).square())
    return Feedback(order, between, within)


@functools.cache
def _kernel(tier: str) -> Subgraph:
    shapes = (GROUP, _WIDEST_VECTOR * Symbol("vectors").expr), (GROUP, GROUP)
    operands = [Node("input", (), shape, "float32") for shape in shapes]
    return Subgraph(operands, ops.round_group(operands[0], operands[1], int(tier[3:])), {})


def _in_order(values: torch.Tensor, feedback: Feedback, tier: str) -> list[torch.Tensor]:
    """From [depth, outputs] to such codes, and [group, 2, outputs] steps and offsets."""
    (depth, outputs), between = values.shape, feedback.between
    codes, errors = torch.empty_like(values), torch.empty_like(values)
    grids, sizes = (
        values.new_empty(depth // GROUP, 2, outputs),
        {"vectors": outputs // _WIDEST_VECTOR},
    )
    for first in reversed(range(0, depth, _BLOCK)):
        stop = min(first + _BLOCK, depth)
        wanted = torch.addmm(values[first:stop], between[stop:, first:stop].T, errors[stop:])
        for start in reversed(range(first, stop, GROUP)):
            group, done = slice(start, start + GROUP), slice(start + GROUP, stop)
            own = wanted[start - first :][:GROUP].addmm_(between[done, group].T, errors[done])
            operands = own, feedback.within[start // GROUP]
            codes[group], grids[start // GROUP] = _kernel(tier)(operands, sizes)
            torch.sub(values[group], codes[group], out=errors[group])
    return [codes, grids]


def _strip(values: torch.Tensor, feedback: Feedback, tier: str) -> dict[str, torch.Tensor]:
    (outputs, depth), undo = values.shape, feedback.order.argsort()
    padded = functional.pad(values.T, (0, -outputs % _WIDEST_VECTOR, 0, -depth % GROUP))
    codes, grids = _in_order(padded.contiguous()[feedback.order], feedback, tier)
    codes, grids = codes[undo[:depth], :outputs], grids[undo[::GROUP] // GROUP, :, :outputs]
    parts = {"totals": codes.sum(0).int()}
    if tier == "int8":
        return parts | {"words": codes.to(torch.int8).T}
    step, offset = grids[:, :1], grids[:, 1:]
    nibbles = (codes.view(-1, GROUP, outputs) + offset) / step
    low, high = nibbles.view(-1, 2, QUAD, outputs).unbind(1)
    words = torch.add(low, high, alpha=16).to(torch.uint8).view(-1, outputs)
    return parts | {"words": words.T, "steps": (step + 256 * offset)[:, 0].short().T}


def rounded(values: torch.Tensor, feedback: Feedback, tier: str) -> list[dict[str, torch.Tensor]]:
    """From [outputs, depth] in units of the codes, to strips of a `Rounded` but its scales."""
    return [_strip(strip, feedback, tier) for strip in values.split(_STRIP)]
