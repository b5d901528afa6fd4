"""The accuracy that docs/precision.md states for the vector functions."""

import math

import pytest
import torch
from checks import assert_same
from torch.nn import functional as F

import tvmcast

# (largest error in units of the last place, the magnitude below which the unit stops shrinking)
LIMITS = {
    torch.exp: (2, 2.0**-126),
    torch.log: (2, 2.0**-126),
    torch.tanh: (3, 2.0**-126),
    torch.erf: (3, 2.0**-126),
    torch.sigmoid: (4, 2.0**-100),
    F.gelu: (3, 1.0),
}


@pytest.mark.parametrize("function", LIMITS, ids=lambda function: function.__name__)
def test_accuracy(function):
    any_bits = torch.randint(-(2**31), 2**31, (1 << 20,), dtype=torch.int32).view(torch.float32)
    edges = torch.tensor([math.inf, -math.inf, math.nan, 0.0, -0.0])
    x = torch.cat([edges, any_bits, torch.linspace(-110, 110, 1 << 19), torch.randn(1 << 20) * 2])
    actual, exact = tvmcast.compile(function, (x,))(x), function(x.double())
    finite = exact.float().isfinite()
    assert_same(actual[~finite], exact[~finite].float())
    limit, floor = LIMITS[function]
    unit = 2.0 ** (exact.abs().clamp(min=floor).log2().floor() - 23)
    assert ((actual - exact).abs() / unit)[finite].max() <= limit
