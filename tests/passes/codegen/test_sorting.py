"""Sorts and selections of rows that are long enough to be partitioned."""

import math

import pytest
import torch
from checks import in_sweep
from torch.export import Dim

import tvmcast


def rows(dtype, length):
    """Few distinct values, values in order either way, one value, and the dtype's extremes."""
    limits = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    extremes = [limits.min, limits.max, 0, 1]
    if dtype.is_floating_point:
        extremes += [math.nan, -math.nan, math.inf, -math.inf, -0.0, limits.tiny]
    rising = torch.linspace(0, 100, length)
    plain = [torch.randint(-5, 5, (length,)), rising, rising.flip(0), torch.ones(length)]
    odd = torch.tensor(extremes, dtype=dtype)[torch.randint(len(extremes), (length,))]
    return torch.stack([*(x.to(dtype) for x in plain), (torch.randn(length) * 40).to(dtype), odd])


def orders(x):
    ranked = x.sort(stable=True), x.sort(stable=True, descending=True)
    return *map(tuple, ranked), x.topk(2).values, x.kthvalue(2).values, x.median(1).values


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        torch.int64,
        *map(in_sweep, (torch.float64, torch.bfloat16, torch.uint8, torch.int8)),
    ],
    ids=str,
)
def test_rows_of_any_length(dtype):
    compiled = tvmcast.compile(
        orders, (rows(dtype, 40),), dynamic_shapes=({1: Dim("length", min=2)},)
    )
    for length in (2, 15, 16, 17, 33, 700, 5000):
        x = rows(dtype, length)
        torch.testing.assert_close(compiled(x), orders(x), rtol=0, atol=0, equal_nan=True)
