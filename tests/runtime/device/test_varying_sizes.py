"""Batches of every shape stop compiling on the device, and keep eager's values."""

import functools
import warnings

import pytest
import torch
from checks import assert_same, graphs_needed, on_host
from torch import nn, randn
from torch.nn import functional as F

import tvmcast


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 16), nn.Linear(16, 20)

    def forward(self, source, target):
        keys, queries = (
            self.words(x).unflatten(2, (2, 8)).transpose(1, 2) for x in (source, target)
        )
        mixed = F.scaled_dot_product_attention(queries, keys, keys, source[:, None, None] > 0)
        logits = self.head(mixed.transpose(1, 2).flatten(2))
        return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def test_three_sizes_that_vary_apart_with_accumulation_and_evaluation(device):
    def epoch(model, optimizer, place, sizes):
        batches = [[torch.randint(20, (count, n)) for n in lengths] for count, *lengths in sizes]
        for at, batch in enumerate(batches):
            loss = model(*(x.to(place) for x in batch))
            loss.backward()
            if at % 2 or at == len(batches) - 1:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
            yield loss.item()
        with torch.no_grad():
            for batch in batches[-2:]:
                yield model(*(x.to(place) for x in batch)).item()

    def train(place):
        torch.manual_seed(1)
        model = Translator().to(place)
        run = functools.partial(epoch, model, torch.optim.AdamW(model.parameters(), 0.1), place)
        yield from run([(4, 9, 7), (4, 11, 5), (4, 6, 10), (4, 13, 7), (3, 7, 5)])
        assert graphs_needed() <= 8
        tvmcast.metrics(reset=True)
        # Sizes that coincide with each other, and with the model's own.
        yield from run([(4, 4, 4), (2, 8, 2), (5, 16, 20), (2, 2, 3), (3, 40, 2)])

    assert list(train("cpu")) == pytest.approx(list(train(device)), rel=1e-4)
    assert not tvmcast.metrics().compile_reasons and not tvmcast.metrics().fallbacks


def test_the_norm_of_many_gradients(device):
    tensors = [randn(300, 250), *(randn(3, 2) for _ in range(12))]
    actual = nn.utils.get_total_norm([x.to(device) for x in tensors]).cpu()
    assert_same(actual, nn.utils.get_total_norm(tensors))


CALLS = {
    "merged and split": lambda x: (x.reshape(-1, 4) @ x[0, :4].t()).view(len(x), -1).tanh(),
    "shifted": lambda x: (x[:, 1:] - x[:, :-1]).cumsum(1)[:, ::2],
    "squared": lambda x: (x @ x.mT).softmax(-1).tril().mean((0, 2)),
    "positions": lambda x: (
        torch.cat([x, x], 1).sum(2) / (1 + x.shape[1])
        + torch.arange(2 * x.shape[1], device=x.device)
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_sizes_that_were_equal_may_part(device, name):
    for sizes in ((4, 4), (5, 5), (5, 6), (3, 9), (6, 5), (2, 30), (7, 7), (9, 12)):
        x = randn(*sizes, 4)
        assert_same(on_host(CALLS[name](x.to(device))), CALLS[name](x), slack=5)
    assert graphs_needed() <= 4


def test_a_compile_gives_its_true_reason(device):
    def reason(function, x):
        function(x.to(device)).cpu()
        return tvmcast.metrics().compile_reasons[-1].reason

    with warnings.catch_warnings(action="ignore"):
        assert "first graph" in reason(torch.asinh, randn(3, 17))
        assert "[3, 17] to float32[3, 19]" in reason(torch.asinh, randn(3, 19))
        assert "has cosh" in reason(lambda x: x.asinh().cosh(), randn(3, 23))
        assert "float32[3, 17] to float64[3, 17]" in reason(torch.asinh, randn(3, 17).double())
