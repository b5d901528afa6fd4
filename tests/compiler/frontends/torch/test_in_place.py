"""In-place ops are rewritten with no second trace, and give eager's values."""

import pytest
import torch
from checks import assert_same
from torch.export import Dim, ExportedProgram

import tvmcast


def through_views(x, y):
    z = x * 2
    earlier, halves = z[:, 1], z.split(2, dim=1)
    z[:, 1:3] = y[:, :2]
    before = earlier + 0
    z.transpose(0, 1)[1].mul_(3)
    z.view(-1, 2, 2).unsqueeze(0)[..., 0].add_(y[:, 2:]).relu_()
    z.view(-1, 2, 2).permute(1, -1, 0)[0].sub_(x[:, :2].t())
    z.topk(2).values.div_(3)
    return z, before, earlier, halves[1]


def into_arguments(x, y):
    row = x[0]
    x[:, :2].copy_(x[:, 2:] + y[:, :2])
    y.masked_fill_(x > 0, 7).sub_(row)
    x.index_copy_(1, torch.arange(1) + 3, y[:, :1])
    return row * y


def into_a_copy(x, y):
    copy, same = x.t().contiguous(), y.float().contiguous()
    copy[0].zero_()
    same[:, 1].fill_(5)
    return copy, x + y


def in_repeated_calls(x, y):
    results = []
    for _ in range(3):
        x = x + 1
        part = x[1:, 1:3]
        x.add_(y)
        x[0, :2] = 0
        results.append(part.sum())
    return x, results


@pytest.mark.parametrize(
    "function", [through_views, into_arguments, into_a_copy, in_repeated_calls]
)
def test_writes_are_seen_where_eager_sees_them(function, monkeypatch):
    monkeypatch.delattr(ExportedProgram, "run_decompositions")
    rows = {0: Dim("rows", min=3)}
    compiled = tvmcast.compile(
        function, (torch.randn(5, 4), torch.randn(5, 4)), dynamic_shapes=[rows, rows]
    )
    ours = [torch.randn(7, 4), torch.randn(7, 4)]
    theirs = [x.clone() for x in ours]
    assert_same((compiled(*ours), ours), (function(*theirs), theirs))
