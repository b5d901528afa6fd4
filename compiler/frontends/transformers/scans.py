"""Makes transformers' recurrences over a sequence trace as our ops."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def replaced(model: torch.nn.Module) -> Iterator[None]:
    yield
