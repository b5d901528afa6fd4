"""Attention in the integer tiers, with its products in int16."""

import math

import pytest
import torch
from checks import assert_same, in_sweep
from models import relative_error
from torch import randn
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attention

import tvmcast
from tvmcast.compiler.backends import targets

pytestmark = pytest.mark.skipif(
    targets.resolve("llvm").architecture != "x86_64", reason="only x86 gains by int16"
)
ROUNDED = 2e-5, 1.5e-3


def assert_rounded(actual, expected):
    assert ROUNDED[0] < relative_error(actual, expected) < ROUNDED[1]


def spelled_out(query, key, value):
    return (query @ key.mT / 7).softmax(-1) @ value


def grouped(query, key, value):
    return attention(query, key, value, enable_gqa=True)


@pytest.mark.parametrize("target", ["llvm", in_sweep("llvm:x86-64-v2")])
@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (attention, [(2, 3, 37, 64), (2, 3, 301, 64), (2, 3, 301, 64)]),
        (spelled_out, [(2, 192, 10), (2, 192, 10), (2, 192, 13)]),
        (grouped, [(1, 4, 3, 128), (1, 2, 700, 128), (1, 2, 700, 128)]),
    ],
)
def test_it_is_close_to_float32(model, shapes, target):
    inputs = tuple(map(randn, shapes))
    compiled = tvmcast.compile(model, inputs, target=target, precision="int8")
    assert_rounded(compiled(*inputs), model(*inputs))
    assert "pmaddwd" in (code := compiled.source("asm")) or "pdpwssd" in code


@pytest.mark.parametrize("target", ["llvm:x86-64-v3-vnni", "llvm:x86-64-v4-vnni"])
def test_it_builds_for_vnni(target):
    x = randn(1, 1, 192, 16)
    compiled = tvmcast.compile(attention, (x, x, x), target=target, precision="int8")
    assert "pmaddwd" in (code := compiled.source("asm")) or "pdpwssd" in code


def masked(query, key, value, mask):
    return attention(query, key, value, mask[:, None, None])


@pytest.fixture(scope="module")
def any_length():
    x, sizes = randn(2, 2, 150, 32), {0: Dim("batch", min=1), 2: Dim("length", min=3)}
    shapes = sizes, sizes, sizes, {0: sizes[0], 1: sizes[2]}
    args = x, x + 1, x + 2, torch.ones(2, 150, dtype=torch.bool)
    return tvmcast.compile(masked, args, precision="int8", dynamic_shapes=shapes)


def operands(length, batch=2):
    return *(randn(batch, 2, length, 32) for _ in range(3)), torch.ones(batch, length).bool()


def test_few_keys_stay_float32_at_any_size(any_length):
    assert_same(any_length(*(args := operands(191))), masked(*args))
    assert_rounded(any_length(*(args := operands(193))), masked(*args))


@pytest.mark.parametrize("length", [60, 221])
def test_a_row_depends_neither_on_its_padding_nor_on_its_batch(any_length, length):
    *tensors, mask = operands(300)
    mask[0, length:] = False
    for x in tensors:
        x[0, :, length:] *= 1000
    alone = any_length(*(x[:1, :, :length] for x in tensors), mask[:1, :length])
    assert torch.equal(any_length(*tensors, mask)[:1, :, :length], alone)


def test_padding_on_the_left_and_a_row_with_no_keys(any_length):
    *tensors, mask = operands(300)
    mask[0, :77], mask[1] = False, False
    actual = any_length(*tensors, mask)
    assert_rounded(actual[0], masked(*tensors, mask)[0])
    assert not actual[1].any()


@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf, 1e30])
@pytest.mark.parametrize("operand", range(3))
def test_what_is_huge_or_not_finite_goes_where_it_does_in_float32(any_length, operand, odd):
    args = operands(200)
    args[operand][0, 0, 5, 3] = odd
    query, key, value, _ = args
    expected, actual = (query @ key.mT / math.sqrt(32)).softmax(-1) @ value, any_length(*args)
    assert torch.equal(actual.isnan(), expected.isnan())
    finite = expected.isfinite()
    assert torch.equal(actual.isfinite(), finite)
    assert relative_error(actual[finite], expected[finite]) < ROUNDED[1]


def test_the_largest_codes_do_not_overflow(any_length):
    query, *_, mask = operands(400)
    ones = torch.ones_like(query)
    for args in ((ones, ones, ones), (ones, -ones, -ones), (0 * ones, 0 * ones, 1e-30 * ones)):
        assert relative_error(any_length(*args, mask), args[2]) < 1e-5


def test_a_sink_with_a_small_value_does_not_drown_the_other_keys(any_length):
    query, key, value, mask = operands(1000)
    query[..., 0], key[:, :, 0, 0], value[:, :, 0] = 8, 9, 1e-3
    assert_rounded(any_length(query, key, value, mask), masked(query, key, value, mask))


def test_causal_attention_and_an_override_stay_float32():
    x, positions = randn(1, 2, 200, 16), torch.arange(200)

    def causal(x, positions):
        mask = positions[:, None] >= positions
        return attention(x, x, x, is_causal=True), attention(x, x, x, mask)

    compiled = tvmcast.compile(causal, (x, positions), precision="int8")
    assert_same(compiled(x, positions), causal(x, positions))
    policy = tvmcast.Policy.default("llvm", "int8").override(fp32="scaled_dot_product_attention")
    compiled = tvmcast.compile(attention, (x, x, x), precision=policy)
    assert_same(compiled(x, x, x), attention(x, x, x))
