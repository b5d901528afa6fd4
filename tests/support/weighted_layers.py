"""Layers whose weights the integer tiers quantise, each with an input."""

import torch
from torch import nn, randn


class OnTheLeft(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(19, 70))

    def forward(self, x):
        return self.weight @ x


def after_relu(layer):
    return nn.Sequential(nn.ReLU(), layer)


LAYERS = {
    "linear": lambda: (nn.Linear(128, 96), randn(3, 11, 128)),
    "one row": lambda: (nn.Linear(2048, 40), randn(2048)),
    "odd sizes": lambda: (nn.Linear(67, 29), randn(13, 67)),
    "two outputs": lambda: (nn.Linear(96, 2, bias=False), randn(50, 96)),
    "deep": lambda: (nn.Linear(9000, 33), randn(17, 9000)),
    "on the left": lambda: (OnTheLeft(), randn(2, 70, 9)),
    "embedding": lambda: (nn.Embedding(77, 70), torch.randint(77, (3, 9))),
    "3x3": lambda: (nn.Conv2d(32, 21, 3, padding=1), randn(2, 32, 9, 7)),
    "unsigned 3x3": lambda: (after_relu(nn.Conv2d(64, 16, 3, 2, 2, 2)), randn(1, 64, 9, 9)),
    "strided 1x1": lambda: (after_relu(nn.Conv2d(40, 24, 1, 2)), randn(2, 40, 7, 7)),
    "patches": lambda: (nn.Conv2d(3, 20, 8, 8), randn(2, 3, 16, 24)),
    "windows as rows": lambda: (nn.Conv2d(5, 130, 3, 2, 1), randn(2, 5, 9, 7)),
    "1-D": lambda: (nn.Conv1d(32, 12, 5, padding=4), randn(32, 30)),
    "transposed": lambda: (nn.ConvTranspose2d(32, 8, 4, 2, 1), randn(1, 32, 5, 5)),
}
