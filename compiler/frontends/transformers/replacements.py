"""Swaps the parts of a transformers model that would trace badly, while it is traced."""

import contextlib
from collections.abc import Iterator

import torch

from tvmcast.compiler.frontends.transformers import experts, rope, scans


@contextlib.contextmanager
def in_place(model: torch.nn.Module) -> Iterator[None]:
    with experts.replaced(model), scans.replaced(model), rope.with_scratch_tables(model):
        yield
