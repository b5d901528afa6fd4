"""A faster form of an op gives the plain form's answer, on data that is not ordinary too."""

import math

import pytest
import torch
from checks import assert_same, check, kernels
from torch import nn, randn
from torch.nn import functional as F

import tvmcast

NAN, INF = math.nan, math.inf


@pytest.fixture(params=["llvm", "cuda:sm_80"])
def target(request, schedule_for):
    return request.param if request.param == "llvm" else schedule_for(request.param)


MASKINGS = {
    "filled": lambda s, hidden, bias: s.masked_fill(hidden, -INF),
    "filled with a finite value": lambda s, hidden, bias: torch.where(~hidden, s, -1e4),
    "filled, then biased": lambda s, hidden, bias: s.masked_fill(hidden, -3e38) + bias,
    "biased, then filled": lambda s, hidden, bias: (s + bias).masked_fill(hidden, -INF),
    "added, which leaks": lambda s, hidden, bias: s + torch.where(hidden, -INF, bias),
}


@pytest.mark.parametrize("masking", MASKINGS)
def test_a_masked_key_is_hidden_exactly_where_eager_hides_it(masking, target):
    def attend(q, k, v, hidden, bias):
        return MASKINGS[masking](q @ k.mT * 0.5, hidden, bias).softmax(-1) @ v

    (q, k, v), hidden = randn(3, 2, 2, 21, 8), torch.arange(21) % 7 == 3
    k[0, :, 3], k[1, 0, 10], k[1, 1, 17], v[:, :, 3] = NAN, INF, 3e37, 1e30
    compiled = check(attend, q, k, v, hidden, randn(21, 21), target=target)
    assert any(name.startswith("attention") for name in kernels(compiled))


@pytest.mark.parametrize("queries", [1, 70])
def test_skipping_hidden_keys_gives_eagers_answer(queries):
    q, (k, v) = randn(2, 2, queries, 8), randn(2, 2, 2, 600, 8)
    seen = (torch.arange(600) < torch.arange(queries)[:, None] * 5 + 9).repeat(2, 1, 1, 1)
    seen[1, 0, 0], v[0, 0, 599, 1], k[0, 1, 598] = False, NAN, NAN
    check(F.scaled_dot_product_attention, q, k, v, seen)


@pytest.mark.parametrize("odd", [NAN, INF, -1e30, 1e6])
@pytest.mark.parametrize("size", [9, 23], ids=["small tiles", "large tiles"])
def test_winograd_keeps_an_odd_pixel_to_those_that_see_it(size, odd):
    model, x = nn.Sequential(nn.Conv2d(49, 50, 3, padding=1), nn.ReLU()), randn(1, 49, size, size)
    x[0, 7, 5, 6] = x[0, 0, 0, size - 1] = odd
    compiled = tvmcast.compile(model.eval(), (x,))
    assert any(name.startswith("from_tiles") for name in kernels(compiled))
    actual, expected = compiled(x), model.double()(x.double()).detach().float()
    assert torch.equal(actual.isnan(), expected.isnan())
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("options", [{"stride": 2}, {"dilation": 2}, {"stride": 4, "dilation": 2}])
def test_a_transposed_convolution_keeps_nan_to_those_that_see_it(options, target):
    x = randn(1, 3, 5, 6)
    x[0, 1, 2, 3] = NAN
    check(nn.ConvTranspose2d(3, 4, 3, **options), x, target=target)


def drift(actual, exact):
    return float(((actual - exact) / exact).abs().max())


@pytest.mark.parametrize(("rows", "depth"), [(3, 2_000_000), (20, 1_000_000)])
def test_a_deep_product_does_not_drift(rows, depth):
    a, b = torch.rand(rows, depth), torch.rand(depth, 5)
    shapes = ({1: torch.export.Dim.DYNAMIC}, {0: torch.export.Dim.DYNAMIC})
    for options in ({}, {"dynamic_shapes": shapes}):
        assert (
            drift(tvmcast.compile(torch.mm, (a, b), **options)(a, b), a.double() @ b.double())
            < 1e-5
        )


def test_long_sums_do_not_drift(target):
    def model(a, b, q, k):
        return a @ b, b.sum(0), F.scaled_dot_product_attention(q, k, k)

    shapes = (5, 70_000), (70_000, 33), (1, 3, 2), (1, 70_000, 2)
    args = tuple(torch.full(shape, 0.1) for shape in shapes)
    exact = model(*(x.double() for x in args))
    assert max(map(drift, tvmcast.compile(model, args, target=target)(*args), exact)) < 5e-5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_scatters_sum_in_float32(dtype, target):
    def model(zeros, at, ones):
        return (
            zeros.scatter_add(0, at, ones),
            zeros.index_add(0, at, ones),
            zeros.index_put((at,), ones, accumulate=True),
            zeros.scatter_reduce(0, at, ones, "mean", include_self=False),
        )

    args = torch.zeros(2), torch.zeros(5120, dtype=torch.int64), torch.ones(5120)
    narrow = tuple(x.to(dtype) if x.is_floating_point() else x for x in args)
    expected = tuple(x.to(dtype) for x in model(*args))
    assert_same(tvmcast.compile(model, narrow, target=target)(*narrow), expected, slack=0)


def test_a_dynamic_sum_of_no_terms_is_zero(target):
    def model(queries, keys):
        return keys.mT @ keys, (queries @ keys.mT / 2).softmax(-1) @ keys, keys.sum(1)

    queries, shapes = torch.randn(2, 20, 16), (None, {1: torch.export.Dim.DYNAMIC})
    example = queries, torch.randn(2, 9, 16)
    compiled = tvmcast.compile(model, example, target=target, dynamic_shapes=shapes)
    assert compiled(*example)[0].any()
    assert not any(result.any() for result in compiled(queries, torch.empty(2, 0, 16)))
