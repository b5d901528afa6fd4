"""A GPU's kernels for a few rows and for a few queries, and its products of codes."""

import math
from dataclasses import replace

import emulator
import pytest
import torch
from checks import assert_same, check, in_sweep, kernels, needs_emulator
from models import relative_error
from torch import nn, randn
from torch.export import Dim
from torch.nn import functional as F

import tvmcast
from tvmcast.passes.codegen.gpu.rules import streamed_product
from tvmcast.runtime.errors import PrecisionOverflowError

NVIDIA, AMD = "cuda:sm_80", "rocm:gfx942"


class Block(nn.Module):
    """A norm, projections of one input, a gate, and sizes that fill no panel."""

    def __init__(self, depth, norm=nn.RMSNorm):
        super().__init__()
        self.norm, self.down = norm(depth), nn.Linear(96, 5)
        self.gate, self.up, self.other = (nn.Linear(depth, n) for n in (96, 96, 70))

    def forward(self, x):
        x = self.norm(x)
        return self.down(F.silu(self.gate(x)) * self.up(x)), self.other(x).tanh()


@pytest.mark.parametrize(
    ("name", "rows", "depth", "dtype"),
    [
        (NVIDIA, 1, 1048, torch.float32),
        (AMD, 1, 512, torch.float16),
        (NVIDIA, 3, 40, torch.bfloat16),
        (AMD, 16, 36, torch.float32),
    ],
    ids=str,
)
def test_floats(name, rows, depth, dtype, schedule_for, monkeypatch, no_grad):
    monkeypatch.setattr(streamed_product, "_MOST_BLOCKS", 2)
    model, x = Block(depth, nn.LayerNorm).to(dtype).eval(), randn(rows, depth).to(dtype)
    compiled = tvmcast.compile(model, (x,), target=schedule_for(name))
    assert_same(compiled(x), model(x), 3)
    assert sum("streamed" in kernel for kernel in kernels(compiled)) == 2
    assert len(kernels(compiled)) == 2 + (rows > 1)


def test_weights_that_are_inputs_or_narrower_than_the_row(schedule_for):
    def products(x, weight, narrow):
        stored_so = F.linear(x[:, 8:], weight), x[:, 8:] @ weight[3:].T, x[:, :9] @ weight
        return *stored_so, F.linear(x, narrow.float())

    args = randn(2, 48), randn(9, 40), randn(33, 48).half()
    assert any(
        "streamed" in x for x in kernels(check(products, *args, target=schedule_for(NVIDIA)))
    )


def on_both(model, x, tier, target, **options):
    return (
        tvmcast.compile(model.eval(), (x,), target=each, precision=tier, **options)
        for each in (target, "llvm")
    )


@pytest.mark.parametrize(
    ("name", "rows", "depth", "tier"),
    [
        (NVIDIA, 1, 2048, "int4"),
        (AMD, 1, 1280, "int8"),
        (NVIDIA, 11, 70, "int4"),
        (AMD, 17, 3072, "int4"),
        (NVIDIA, 2, 17408, "int8"),
        in_sweep(AMD, 1, 16384, "int4"),
        in_sweep("rocm:gfx1100", 70, 96, "int8"),
        in_sweep("cuda:sm_75", 70, 96, "int4"),
    ],
)
def test_codes_give_the_cpus_result(name, rows, depth, tier, schedule_for):
    layer, x = nn.Linear(depth, 37), randn(rows, depth)
    ours, on_cpu = on_both(layer, x, tier, schedule_for(name))
    # A value that lies between two codes may get the other.
    assert relative_error(ours(x), on_cpu(x)) < 5e-4
    assert len(kernels(ours)) == 1 or rows > 1


def test_any_number_of_rows_of_codes(schedule_for):
    layer, x, dims = nn.Linear(64, 40), randn(70, 64), {"dynamic_shapes": ({0: Dim("rows")},)}
    ours, on_cpu = on_both(layer, x, "int4", schedule_for(NVIDIA), **dims)
    whole = ours(x)
    assert relative_error(whole, on_cpu(x)) < 5e-4
    for rows in (0, 1, 9, 16, 17):
        assert torch.equal(ours(x[:rows]), whole[:rows])


@pytest.mark.parametrize("rows", [1, 20])
def test_what_is_zero_or_not_finite_stays_so(rows, schedule_for, no_grad):
    layer, x = nn.Linear(128, 40, bias=False), randn(rows, 128)
    compiled = tvmcast.compile(layer.eval(), (x,), target=schedule_for(NVIDIA), precision="int8")
    for scale, value in ((0, 0), (1e30, 0), (1e-25, 0), (1, math.inf), (1, math.nan)):
        given = x * scale
        given[0, 5] = value
        actual, expected = compiled(given), layer(given)
        assert torch.equal(actual.isnan(), expected.isnan())
        assert torch.equal(actual.isinf(), expected.isinf())
        if scale != 1:
            difference = (actual - expected).double().norm()
            assert difference <= 0.02 * expected.double().norm()


def test_an_overflow_in_a_shared_launch_names_its_own_layer(schedule_for):
    model, x = Block(64).eval(), randn(1, 64)
    model.other.weight.data.fill_(1e4)
    policy = replace(tvmcast.Policy.default("cuda", "float16"), checks_overflow=True)
    compiled = tvmcast.compile(model, (x,), target=schedule_for(NVIDIA), precision=policy)
    with pytest.raises(PrecisionOverflowError, match="'other'"):
        compiled(x.abs())


@pytest.mark.parametrize("target", ["cuda:sm_80", in_sweep("rocm:gfx942")])
def test_codes_go_to_the_matrix_unit(target, toolchain):
    toolchain(target[:4])
    for layer, x in ((nn.Linear(64, 64), randn(64, 64)), (nn.Conv2d(32, 8, 3), randn(1, 32, 9, 9))):
        assembly = tvmcast.compile(layer.eval(), (x,), target=target, precision="int4").source(
            "asm"
        )
        assert "mma.sync" in assembly or "v_mfma" in assembly


def attend(query, key, value, mask):
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)


@pytest.mark.parametrize(
    ("name", "heads", "features", "dtype"),
    [(NVIDIA, 6, 72, torch.float16), (AMD, 18, 10, torch.float32)],
    ids=str,
)
def test_a_long_cache_is_split_across_blocks(name, heads, features, dtype, schedule_for):
    def arguments(length):
        key, value = randn(2, 2, 2, length, features).to(dtype)
        mask = torch.rand(2, 1, 2, length) > 0.3
        mask[1, :, 0] = False
        return randn(2, heads, 2, features).to(dtype), key, value, mask

    length = Dim("length")
    dims = {"dynamic_shapes": (None, {2: length}, {2: length}, {3: length})}
    compiled = tvmcast.compile(attend, arguments(9), target=schedule_for(name), **dims)
    assert any("attention_parts" in kernel for kernel in kernels(compiled))
    for args in map(arguments, (2, 2100)):
        assert_same(compiled(*args), attend(*args), 4)


@needs_emulator
def test_heads_that_share_a_cache_read_it_once(schedule_for, monkeypatch):
    monkeypatch.setenv("EMULATOR_COUNTS", "1")
    args = randn(1, 4, 1, 64).half(), *randn(2, 1, 1, 2048, 64).half()
    compiled = tvmcast.compile(lambda *xs: attend(*xs, None), args, target=schedule_for(NVIDIA))
    with emulator.counting("bytes_read_by_blocks", "uncoalesced_loads") as counted:
        compiled(*args)
    assert 1 <= counted["bytes_read_by_blocks"] / (2 * args[1].nbytes) <= 1.1


@needs_emulator
def test_a_matrix_unit_that_flushes_gets_no_small_gradient(schedule_for, no_grad):
    target, (a, b) = schedule_for("rocm:gfx90a"), randn(2, 64, 64).half()
    check(torch.matmul, a * 1e-6, b * 1e3, target=target)
    layer = nn.Linear(64, 64, bias=False).half().eval()
    # As in PyTorch, inference keeps the unit.
    assert not tvmcast.compile(layer, (a,), target=target)(a * 1e-6).any()
