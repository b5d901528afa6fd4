"""Random runs on the device against the CPU, of two sorts.

`Batches` meets a layer with sizes that vary, and that keep colliding with the layer's own.
`Mistakes` trains on batches of which some have a bad index, and catches the errors. The programs
are few and small, so that most seeds find their code in the disk cache.
"""

import copy
import functools
import random
from typing import NamedTuple

import torch
from checks import on_host
from torch import nn
from torch.nn import functional as F

import tvmcast
from tvmcast.runtime.device import graph_cache

COUNTS, LENGTHS = (2, 3, 4), (3, 4, 6, 7)


class Program(nn.Module):
    """`function(x, *parts)` on x of [count, 4, length]."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function = function
        self.parts = nn.ParameterList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def _attend(x, scale):
    heads = (x.mT * scale).unflatten(2, (2, 2)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)


def _classify(x, head):
    labels = torch.arange(len(x) * x.shape[2], device=x.device) % 3
    return F.cross_entropy(head(x.mT).flatten(0, 1), labels, ignore_index=2)


def _filters_from_the_batch(x, bias):
    filters = x.detach()[:, :, :2].clone().requires_grad_()
    return F.conv1d(x, filters, bias[: len(x)])


LAYERS = {
    "strided convolution": lambda: nn.Conv1d(4, 3, 3, stride=2),
    "grouped convolution": lambda: nn.Conv1d(4, 6, 2, groups=2),
    "transposed convolution": lambda: nn.ConvTranspose1d(4, 3, 2, stride=2),
    "image convolution": lambda: nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv2d(1, 4, 3)),
    "filters from the batch": lambda: Program(_filters_from_the_batch, torch.randn(4)),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "layer norm": lambda: Program(lambda x, norm: norm(x.mT), nn.LayerNorm(4)),
    "classifier": lambda: Program(_classify, nn.Linear(4, 3)),
    "attention": lambda: Program(_attend, torch.randn(4)),
    "positions": lambda: Program(lambda x, rows: x.mT * rows[: x.shape[2]], torch.randn(7, 4)),
    "prefix": lambda: Program(
        lambda x, first: torch.cat([first.expand(len(x), 4, 3), x], 2)[..., 2:6], torch.randn(4, 3)
    ),
    "pooling": lambda: nn.Sequential(nn.PReLU(4), nn.MaxPool1d(3, 2, 1)),
    "resizing": lambda: Program(lambda x: F.interpolate(x, 6, mode="linear")),
    "regrouping": lambda: Program(lambda x: x.reshape(-1, 2, 2).sum(1).view(len(x), -1)[:, 2]),
    "shifts": lambda: Program(lambda x: F.pad(x.roll(3, 2), (2, 3)).tril(3).flip(2)),
}
OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1),
    "Adam": functools.partial(torch.optim.Adam, eps=1e-2),
    "fused AdamW": functools.partial(torch.optim.AdamW, eps=1e-2, fused=True),
    "Adagrad": functools.partial(torch.optim.Adagrad, eps=1e-2, lr_decay=0.5),
}
MISTAKES = ("token", "label", "computed position", "slot", "divisor")


class Batches(NamedTuple):
    entrance: str
    layer: str
    sizes: list[tuple[int, int]]
    """Each batch's count and length."""

    def states(self, place):
        """The result, the gradients and the buffers after each batch."""
        model = forward = LAYERS[self.layer]()
        if place != "cpu" and self.entrance == "torch.compile":
            torch._dynamo.reset()
            forward, place = torch.compile(lambda x: model(x), backend="tvmcast"), "cpu"
        # What a graph is compiled for depends on the sizes that the process has seen.
        for cache in (graph_cache._programs, graph_cache._bound_programs, graph_cache._families):
            cache.entries.clear()
        model.to(place)
        for count, length in self.sizes:
            x = torch.randn(count, 4, length).to(place).requires_grad_()
            model.zero_grad()
            y = forward(x)
            y.sin().mean().backward()
            yield [y, x.grad, *(p.grad for p in model.parameters()), *model.buffers()]


class Mistakes(NamedTuple):
    optimizer: str
    scales: bool
    accumulates: bool
    mistakes: list[str | None]
    """What is wrong with each batch."""

    def states(self, place):
        """All that the program keeps, at its end. It reads nothing before then."""
        model = nn.ModuleList([nn.Embedding(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)]).to(place)
        optimizer = OPTIMIZERS[self.optimizer](model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        scaler = torch.amp.GradScaler(place, 4.0, growth_interval=2, enabled=self.scales)
        log, seen = torch.zeros(6).to(place), torch.tensor(0).to(place)
        done = []

        def batch(mistake):
            def given(kind, good, bad):
                return torch.tensor([*good[:-1], bad if mistake == kind else good[-1]]).to(place)

            tokens = torch.randperm(6)[:4].tolist()
            hidden = model[1](model[0](given("token", tokens, 6)))
            seen.add_(1)
            hidden = hidden[(given("computed position", [0.2, 0.7, 1.2, 1.7], 2.2) * 2).long()]
            labels = given("label", [0, 1, 2, 4], 6) // given("divisor", [1, 1, 1, 2], 0)
            loss = F.cross_entropy(model[2](hidden), labels)
            log.index_add_(0, given("slot", [len(done)], 6), loss.detach()[None])
            scaler.scale(loss).backward()
            if not self.accumulates or len(done) % 2:
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                optimizer.zero_grad()

        for at, mistake in enumerate(self.mistakes):
            try:
                batch(mistake)
            except (IndexError, RuntimeError):
                assert mistake, f"batch {at} is good, and raised"
            else:
                done.append(at)
        yield {
            "model": dict(model.state_dict()),
            "gradients": [p.grad for p in model.parameters()],
            "optimizer": optimizer.state_dict()["state"],
            "rate": scheduler.get_last_lr(),
            "scale": scaler.get_scale(),
            "written": [log, seen],
            "done": done,
        }


def draw(seed):
    chance = random.Random(seed)
    if chance.random() < 0.4:
        mistakes = [chance.choice(MISTAKES) if chance.random() < 0.4 else None for _ in range(6)]
        flags = chance.random() < 0.5, chance.random() < 0.3
        return Mistakes(chance.choice(list(OPTIMIZERS)), *flags, mistakes)
    entrance = "torch.compile" if chance.random() < 0.1 else "device"
    # One first batch, as its graph is for those sizes alone. The count often stays for a while.
    sizes = [(2, 7)]
    for _ in range(3):
        count = sizes[-1][0] if chance.random() < 0.5 else chance.choice(COUNTS)
        sizes.append((count, chance.choice(LENGTHS)))
    return Batches(entrance, chance.choice(list(LAYERS)), sizes)


def run(seed):
    """What came of each comparison. A wrong value raises AssertionError."""
    case, found = draw(seed), []
    for place in ("cpu", tvmcast.device().type):
        torch.manual_seed(seed)
        with torch.enable_grad():
            found.append([copy.deepcopy(on_host(state)) for state in case.states(place)])
    expected, actual = found
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    return ["same"] * len(expected)
