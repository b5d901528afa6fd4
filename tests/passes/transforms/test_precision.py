"""The autocast pass."""

import pytest
import torch
from autocast_cases import HALVES, OPS, cuda_autocast_dtype
from checks import assert_same, check
from models import relative_error
from torch import nn, randn
from torch.nn import functional as F

import tvmcast
from tvmcast import Policy
from tvmcast.runtime.core.autocast_lists import GPU_RULES

CUDA = Policy.default("cuda", "float16")


@pytest.mark.parametrize("op", OPS)
def test_each_dtype_is_cuda_autocasts(op):
    def model(x):
        return OPS[op](x @ x, x)

    x = randn(4, 4)
    ours = tvmcast.compile(model, (x,), precision=CUDA).explain().ops[-1].dtype
    assert getattr(torch, ours) == cuda_autocast_dtype(model, torch.float16, x)


def test_the_gpu_list_is_pytorchs():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")
    names = {name.removeprefix("aten::").partition(".")[0] for name in registered}
    # CUDA autocast refuses the first, and the others exist only on a GPU.
    gpu_only = {name for name in names if "cudnn" in name or "miopen" in name}
    assert names - gpu_only - {"binary_cross_entropy"} <= GPU_RULES.keys()
    ours = {name for name in GPU_RULES if hasattr(torch.ops.aten, name)}
    assert ours - names == {"gru", "lstm", "rnn_relu", "rnn_tanh"}


@pytest.mark.parametrize("dtype", HALVES)
def test_the_cuda_policy_rounds_and_sums_in_float32(dtype):
    a, b = torch.rand(5, 3000), torch.rand(3000, 7)
    result = tvmcast.compile(torch.mm, (a, b), precision=Policy.default("cuda", dtype))(a, b)
    assert result.dtype == torch.float32
    assert torch.equal(result, (a.to(dtype).double() @ b.to(dtype).double()).to(dtype).float())


def test_only_the_cuda_policy_overflows():
    x = torch.full((2, 2), 300.0)
    assert tvmcast.compile(torch.mm, (x, x), precision=CUDA)(x, x).isinf().all()
    check(torch.mm, x, x, precision="float16")


def test_a_value_is_narrowed_once_and_weights_ahead_of_time():
    layers = [nn.Linear(8, 8, bias=False) for _ in range(3)]
    compiled = tvmcast.compile(lambda x: [f(x) for f in layers], (randn(4, 8),), precision=CUDA)
    assert (
        compiled.explain().weight_bytes
        == tvmcast.compile(lambda x: [f(x) for f in layers], (randn(4, 8),)).explain().weight_bytes
        // 2
    )
    main = compiled.source("optimized").partition("def main")[2].partition("def prepare")[0]
    narrowing = [line for line in main.splitlines() if "cast(" in line and "saturate" in line]
    assert len(narrowing) == 1 + len(layers)


@pytest.mark.parametrize("precision", ["float16", CUDA])
def test_a_weight_too_large_for_float16_stays_float32(precision):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).eval(), randn(3, 8)
    model[1].weight.data[0, 0] = 1e6
    compiled = tvmcast.compile(model, (x,), precision=precision)
    assert relative_error(compiled(x), model(x)) < 2e-3
    reasons = {origin.module: reason for origin, _, reason in compiled.explain().ops}
    assert "does not fit" in reasons["1"] and "does not fit" not in reasons["0"]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("target", ["llvm", "cuda"])
def test_a_finfo_min_mask_gives_no_nan(target, dtype):
    def model(x, visible, given):
        scores, least = x @ x.mT, torch.finfo(x.dtype).min
        return (
            (scores + (1 - visible.float()) * least).softmax(-1) @ x,
            scores.masked_fill(~visible, least).softmax(-1) @ x,
            F.scaled_dot_product_attention(x, x, x, given),
        )

    visible = torch.rand(1, 1, 6, 6) > 0.5
    visible[..., 0, :] = False
    args = randn(1, 2, 6, 8), visible, (1 - visible.float()) * torch.finfo().min
    actual = tvmcast.compile(model, args, precision=Policy.default(target, dtype))(*args)
    assert all(result.isfinite().all() for result in actual)
    assert relative_error(actual[:2], model(*args)[:2]) < 2e-2


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_a_model_that_is_partly_16_bit(dtype, precision):
    first, second = nn.Linear(8, 8).to(dtype), nn.Linear(8, 8)

    def model(x):
        hidden = first(x.to(dtype)).relu()
        return hidden, second(hidden.float())

    x = randn(4, 8)
    actual, expected = tvmcast.compile(model, (x,), precision=precision)(x), model(x)
    assert_same(actual[0], expected[0])
    assert actual[1].dtype == torch.float32 and relative_error(actual[1], expected[1]) < 5e-3


def test_autocast_inside_the_model_is_kept():
    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x

    check(model, randn(8, 8))


def test_overrides_pick_modules_and_ops():
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1)) for _ in range(2)]
    policy = CUDA.override(low=["softmax"]).override(fp32=["1.*"])
    compiled = tvmcast.compile(nn.Sequential(*blocks).eval(), (randn(2, 4),), precision=policy)
    assert [dtype for _, dtype, _ in compiled.explain().ops] == ["float16"] * 2 + ["float32"] * 2
