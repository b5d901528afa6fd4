"""The accuracy that docs/precision.md states for the vector functions."""

import math

import pytest
import torch
from checks import assert_same, check
from torch.nn import functional as F

import tvmcast

# (largest error in units of the last place, the magnitude below which the unit stops shrinking)
LIMITS = {
    torch.exp: (2, 2.0**-126),
    torch.exp2: (2, 2.0**-126),
    torch.log: (2, 2.0**-126),
    torch.tanh: (3, 2.0**-126),
    torch.erf: (3, 2.0**-126),
    torch.sigmoid: (4, 2.0**-100),
    F.gelu: (3, 1.0),
}
RARER = "sin cos tan asin acos atan sinh cosh asinh acosh atanh expm1 log2 log10 erfc"
EDGES = torch.tensor([math.inf, -math.inf, math.nan, 0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, 1e-45])


def any_floats(count):
    return torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32).view(torch.float32)


def assert_within(actual, exact, limit, floor=2.0**-126):
    finite = exact.float().isfinite()
    assert_same(actual[~finite], exact[~finite].float())
    unit = 2.0 ** (exact.abs().clamp(min=floor).log2().floor() - 23)
    assert ((actual - exact).abs() / unit)[finite].max() <= limit


@pytest.mark.parametrize("function", LIMITS, ids=lambda function: function.__name__)
def test_accuracy(function):
    wide = torch.linspace(-110, 110, 1 << 19)
    x = torch.cat([EDGES, any_floats(1 << 20), wide, torch.randn(1 << 20) * 2])
    assert_within(tvmcast.compile(function, (x,))(x), function(x.double()), *LIMITS[function])


def check_rarer(names, *operands):
    def each(*operands):
        return [getattr(torch, name)(*operands) for name in names.split()]

    results = tvmcast.compile(each, operands)(*operands)
    for actual, exact in zip(results, each(*(x.double() for x in operands))):
        assert_within(actual, exact, 1)
        assert torch.equal(actual[exact == 0].signbit(), exact[exact == 0].signbit())


def test_the_rarer_functions():
    turns = (torch.arange(1 << 16).double() * 41 * math.pi / 2).float()
    check_rarer(RARER, torch.cat([EDGES, any_floats(1 << 16), turns, torch.randn(1 << 16) * 2]))


def test_lgamma_near_its_zeros_and_below_zero():
    near = torch.randn(1 << 12) * torch.logspace(-7, 0, 1 << 12)
    check_rarer("lgamma", torch.cat([EDGES, any_floats(1 << 16), near + 1, near + 2]).abs())
    check(torch.lgamma, torch.randn(50) * 3)


def test_the_rarer_functions_of_two_operands():
    plain = torch.randn(1 << 15, 2) * 9
    pairs = [
        torch.cartesian_prod(EDGES, EDGES),
        any_floats(1 << 16).view(-1, 2),
        plain,
        plain.round(),
    ]
    # PyTorch's own vector fmod gives NaN for a vast quotient, but not in float64.
    check_rarer("pow atan2 hypot fmod", *torch.cat(pairs).t().contiguous())
