"""Measures how far results are from float32's, and how large they are."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tvmcast.passes.transforms.autocast import MASK_THRESHOLD
from tvmcast.runtime.torch_compat import pytree


def relative_error(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """The relative L2 error, the worst over the tensors. What is not finite must be equal."""
    worst = 0.0
    for ours, theirs in zip(actual, expected):
        ours, theirs = ours.double(), theirs.double()
        is_mask = (theirs < MASK_THRESHOLD) & (ours < -6e4)
        counted = ~(is_mask | (ours.isnan() & theirs.isnan()) | (theirs.isinf() & (ours == theirs)))
        gap, size = (float(x[counted].norm()) for x in (ours - theirs, theirs))
        worst = max(worst, gap / (size or 1.0) if math.isfinite(gap) else math.inf)
    return worst


def magnitude(values: torch.Tensor) -> float:
    """The largest finite magnitude among the values, leaving out a mask's."""
    if not values.numel():
        return 0.0
    low, high = map(float, values.detach().aminmax())
    if not (low > MASK_THRESHOLD and high < math.inf):
        return magnitude(values.detach()[values.isfinite() & (values.float() > MASK_THRESHOLD)])
    return max(-low, high)


def copied(arguments: Any) -> Any:
    """Clones each tensor, because a model may write to its arguments."""
    return pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
