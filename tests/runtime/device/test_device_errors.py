"""A program that catches an error on the device ends as it would on the CPU."""

import contextlib
import inspect

import pytest
import torch
from checks import assert_same, on_host
from torch import nn, tensor
from torch.nn import functional as F

import tvmcast

CHECKED = {
    "embedding": (lambda x, i: F.embedding(i, x), 2, 3),
    "negative embedding": (lambda x, i: F.embedding(i, x), 0, -1),
    "index": (lambda x, i: x[:, i], -4, -5),
    "strided index": (lambda x, i: x[torch.stack([i, i * 9], 1).cpu().to(x.device)[:, 0]], 2, 3),
    "shifted index": (lambda x, i: x.index_select(1, i + 1), 2, 3),
    "gather": (lambda x, i: x.gather(0, i[:, None].expand(2, 4)), 2, 3),
    "index_put_": (lambda x, i: x.clone().index_put_((i,), x[0]), -3, 3),
    "take": (lambda x, i: x.take(i), 11, 12),
    "one_hot": (lambda x, i: F.one_hot(i, 5), 4, 5),
    "labels": (lambda x, i: F.cross_entropy(x[:2], i), -100, -99),
    "bags": (lambda x, i: F.embedding_bag(i[None], x), 2, 3),
    "divisor": (lambda x, i: 12 // i, 5, 0),
}


@pytest.mark.filterwarnings("ignore::tvmcast.RecompileWarning")
@pytest.mark.parametrize("name", CHECKED)
def test_a_good_index_waits_and_a_bad_one_raises_at_once(device, name):
    function, good, bad = CHECKED[name]
    x = torch.arange(12.0).view(3, 4)
    ours, fine = x.to(device), tensor([1, good]).to(device)
    result = function(ours, fine)
    assert not [x for x in tvmcast.metrics().sync_reasons if "check" in x.reason]
    assert_same(result.cpu(), function(x, fine.cpu()))
    with pytest.raises((IndexError, ZeroDivisionError)):
        function(ours, tensor([1, bad]).to(device))
    tvmcast.sync()


def test_positions_that_are_in_range_by_their_nature_wait(device):
    scores, table = torch.randn(2, 5).to(device), torch.randn(5, 3).to(device)
    found = [scores.argmax(1), scores.topk(2).indices[:, 0], scores.long().clamp(0, 4)]
    found += [scores.max(1).indices, torch.randint(5, (2,), device=device)]
    rows = [table[positions] for positions in found]
    assert tvmcast.metrics().executions == 0
    del found, rows
    with pytest.raises(IndexError):
        table[torch.arange(10.0).to(device).view(2, 5).argmax()]


def test_an_error_names_its_line_and_leaves_every_other_write(device):
    def program(place):
        table, out = torch.arange(10.0).to(place), torch.empty(4, device=place)
        total, caught = torch.zeros(()).to(place), []
        for at, position in enumerate(tensor([1.0, 99.0, 2.0, 3.0]).to(place)):
            out[at] = -1
            try:
                value = table[position.long()[None]].sum()
                total += 1
                out[at] = value
            except IndexError as error:
                caught.append(error)
        return on_host([out, total]), caught

    actual, (error,) = program(device)
    assert_same(actual, program("cpu")[0])
    assert f"index at {__file__}:{inspect.getsourcelines(program)[1] + 6}" in str(error)


def test_a_write_through_a_bad_index_leaves_its_target_usable(device):
    out = torch.empty(3, device=device)
    with pytest.raises(IndexError):
        out[tensor([3]).to(device)] = 1
    out[tensor([0, 1, 2]).to(device)] = 2
    assert out.tolist() == [2, 2, 2]


def test_a_probability_out_of_range_is_no_step(device):
    weight = nn.Parameter(torch.ones(2).to(device))
    optimizer = torch.optim.Adam([weight])
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        F.binary_cross_entropy(weight * 2, torch.ones(2).to(device)).backward()
        optimizer.step()
    assert weight.grad is None and not optimizer.state


@pytest.fixture
def guarded(device):
    """A layer, and a call of it under a fitted policy, which checks for overflow late."""
    model = nn.Linear(2, 1).eval()
    nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
    policy = tvmcast.fit_policy(model, [(torch.ones(1, 2),)])
    model.to(device)

    def call(value):
        with tvmcast.autocast("tvm", policy=policy):
            return model(torch.full((1, 2), value).to(device)).float().sum()

    return model, call


def test_a_late_overflow_keeps_later_writes(device, guarded):
    out, total = torch.zeros(3).to(device), torch.zeros(()).to(device)
    with torch.no_grad():
        for at, value in enumerate([1.0, 6e4, 3.0]):
            out[at] = result = guarded[1](value)
            total += result
    with pytest.raises(OverflowError):
        tvmcast.sync()
    assert out.tolist() == [2, 0, 6]
    with pytest.raises(OverflowError, match="has no value"):
        total.item()


def test_a_late_overflow_is_no_step(guarded):
    model, call = guarded
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for value in (6e4, 1.0, 6e4):
        with contextlib.suppress(OverflowError):
            call(value).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert model.bias.grad is None and optimizer.state[model.bias]["step"] == 1
    assert model.bias.item() == pytest.approx(-0.01)
