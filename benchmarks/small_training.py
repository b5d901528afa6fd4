"""Warm training steps of two small language models, on the device against eager.

These are small enough for the cost of recording ops to show. Batches differ in length.
"""

import itertools
import statistics
from collections.abc import Callable

import results
import torch
from timing import in_turns, ratio
from torch import nn
from torch.nn import functional as F

import tvmcast

WORDS, WIDTH, BATCH, LENGTHS, ROUNDS = 1000, 128, 12, (64, 41, 57, 35, 48, 62, 29, 53), 9


class Lstm(nn.Module):
    def __init__(self, words: int = WORDS) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(words, WIDTH), nn.Linear(WIDTH, words)
        self.layers = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.words(ids))[0])


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = (y.unflatten(2, (4, -1)).transpose(1, 2) for y in self.project(x).split(WIDTH, 2))
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, words: int = WORDS) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(words, WIDTH), nn.Embedding(max(LENGTHS), WIDTH)
        self.layers = nn.Sequential(*(Block() for _ in range(4)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, words)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        positions = self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.layers(self.words(ids) + positions))


def epoch_of(kind: type[nn.Module], device: torch.device | str) -> Callable[[], float]:
    """A function that takes a step on a batch of each length, and returns the last loss."""
    torch.manual_seed(0)
    model = kind().to(device)
    batches = [torch.randint(WORDS, (2, BATCH, length)) for length in LENGTHS]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    def step(ids: torch.Tensor, targets: torch.Tensor) -> float:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(ids.to(device)).flatten(0, 1), targets.to(device).flatten())
        loss.backward()
        optimizer.step()
        return loss.item()

    return lambda: list(itertools.starmap(step, batches))[-1]


def main() -> None:
    device = tvmcast.device()
    for kind in (Lstm, Gpt):
        tvmcast.metrics(reset=True)
        epochs = [epoch_of(kind, place) for place in (device, "cpu")]
        losses = [epoch() for epoch in epochs]
        times = in_turns(epochs, ROUNDS)
        ours, eager = (1e3 * statistics.median(each) / len(LENGTHS) for each in times)
        metrics = tvmcast.metrics()
        figures = {
            "ms": ours,
            "eager, ms": eager,
            "speedup": ratio(*times[::-1]),
            "graphs": len(metrics.compile_reasons),
            "fallbacks": sum(metrics.fallbacks.values()),
            "loss difference": abs(losses[0] - losses[1]),
        }
        results.record("small_training", kind.__name__, figures)


if __name__ == "__main__":
    main()
