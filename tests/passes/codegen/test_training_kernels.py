"""Attention's backward pass in blocks, and the optimizers' updates."""

import copy
import functools

import pytest
import torch
from checks import assert_same, check, in_sweep, kernels, on_host
from models import relative_error
from torch import nn, randn
from torch.nn import functional as F

import tvmcast

aten = torch.ops.aten


def some_rows_hidden():
    mask = torch.rand(2, 1, 9, 21) < 0.7
    mask[1, :, 4] = False
    return mask


ATTENTION = {
    "long and causal": ((1, 2, 300, 20), (1, 2, 300, 20), lambda: {"is_causal": True}),
    "shared heads": ((2, 6, 37, 32), (2, 2, 5, 32), lambda: {"enable_gqa": True, "scale": 0.3}),
    "masked": ((2, 3, 9, 5), (2, 3, 21, 5), lambda: {"attn_mask": some_rows_hidden()}),
    "one query": ((2, 1, 1, 72), (2, 1, 400, 72), lambda: {"attn_mask": randn(1, 400)}),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in ATTENTION), ("masked", torch.float64)],
    ids=str,
)
def test_attention_gradients(device, name, dtype):
    def gradients(place):
        leaves = [x.to(place, copy=True).requires_grad_() for x in operands]
        moved = {k: v.to(place) if torch.is_tensor(v) else v for k, v in options.items()}
        output = F.scaled_dot_product_attention(*leaves, **moved)
        assert "FlashAttention" in output.grad_fn.name()
        return on_host([output, *torch.autograd.grad(output, leaves, seed.to(place))])

    queries, keys, options = ATTENTION[name]
    *operands, seed = (randn(shape, dtype=dtype) for shape in (queries, keys, keys, queries))
    options = options()
    assert_same(gradients(device), gradients("cpu"), slack=2)
    assert not tvmcast.metrics().fallbacks


def forward_and_backward(query, key, value, gradient):
    output, totals = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, True)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return totals, backward(gradient, query, key, value, output, totals, 0.0, True)


def test_training_stores_no_scores():
    compiled = check(forward_and_backward, *(randn(1, 2, 512, 8) for _ in range(4)))
    assert any(name.startswith("attention_gradients") for name in kernels(compiled))
    assert "512, 512" not in compiled.source("fused")


def test_a_head_too_large_for_the_kernels_is_spelled_out():
    query, key = (1, 4, 3, 520), (1, 2, 3, 520)
    compiled = check(forward_and_backward, *map(randn, (query, key, key, query)))
    assert not any(name.startswith("attention") for name in kernels(compiled))


def test_attention_has_second_derivatives(device):
    def curvature(x):
        y = F.scaled_dot_product_attention(*[x.requires_grad_()] * 3, is_causal=True)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return on_host(torch.autograd.grad(slope.square().sum(), x))

    x = randn(1, 2, 4, 3)
    actual = curvature(x.to(device))
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert_same(actual, curvature(x), slack=5)


FOREACH = {
    "add": lambda x, y: torch._foreach_add(x, y, alpha=2),
    "mul by a tensor": lambda x, y: torch._foreach_mul(x, y[2]),
    "div by numbers": lambda x, y: torch._foreach_div(x, [2, 0.5, 3]),
    "sub_": lambda x, y: torch._foreach_sub_(x, 1.5),
    "lerp_": lambda x, y: torch._foreach_lerp_(x, y, 0.25),
    "addcmul_": lambda x, y: torch._foreach_addcmul_(x, y, y),
    "addcdiv": lambda x, y: torch._foreach_addcdiv(x, x, y, [1, -2, 0.5]),
    "norm": lambda x, y: torch._foreach_norm(x, torch.inf),
    "zero_": lambda x, y: torch._foreach_zero_(x),
}


def test_foreach_ops(device):
    def results(place):
        found = {}
        for name, op in FOREACH.items():
            x, y = ([tensor.to(place, copy=True) for tensor in side] for side in sides)
            found[name] = op(x, y), x
        return on_host(found)

    sides = [[randn(3, 5).t(), randn(4).half(), randn(())] for _ in range(2)]
    assert_same(results(device), results("cpu"))
    assert not tvmcast.metrics().fallbacks


def test_foreach_refuses_what_pytorch_refuses(device):
    x = torch.ones(3, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="length"):
        torch._foreach_add([x.detach()] * 2, [1.0])
    y = x.square().sum()
    with torch.no_grad():
        torch._foreach_mul_([x], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(torch.optim.SGD, momentum=0.9, dampening=0.2, maximize=True),
        functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
        functools.partial(torch.optim.Adam, maximize=True, lr=torch.tensor(0.01)),
    ],
)
def test_fused_optimizers_under_a_scaler(device, make):
    def train(model, x):
        optimizer, scaler = (
            make(model.parameters(), fused=True),
            torch.amp.GradScaler(x.device.type),
        )
        for factor in (1, torch.inf, 1):
            optimizer.zero_grad()
            scaler.scale(model(x).square().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return on_host(list(model.parameters()))

    model, x = nn.Linear(5, 3), randn(4, 5)
    assert_same(train(copy.deepcopy(model).to(device), x.to(device)), train(model, x))
    assert not tvmcast.metrics().fallbacks


def test_a_weight_and_its_moments_share_a_kernel():
    def step(weight, mean, square, gradient):
        mean, square = mean.lerp(gradient, 0.1), square.lerp(gradient * gradient, 0.01)
        return weight - mean / square.sqrt(), mean, square.bfloat16(), square

    assert len(kernels(check(lambda *x: step(*x)[:2], *torch.rand(4, 9, 33)))) == 1
    check(step, *torch.rand(4, 9, 33))


def gradients_of(options, query, key, value, gradient, mask=None):
    flash, operands = aten._scaled_dot_product_flash_attention_for_cpu, (query, key, value)
    output, totals = flash(*operands, 0.0, *options, attn_mask=mask)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(gradient, *operands, output, totals, 0.0, *options, attn_mask=mask)


@pytest.mark.parametrize(
    ("target", "queries", "keys", "is_causal", "dtype"),
    [
        ("cuda:sm_80", (1, 2, 200, 20), (1, 2, 200, 20), True, torch.float16),
        ("rocm:gfx942", (2, 4, 9, 72), (2, 2, 70, 72), False, torch.bfloat16),
        in_sweep("cuda:sm_80", (2, 4, 3, 128), (2, 2, 70, 128), False, torch.bfloat16),
        in_sweep("rocm:gfx1100", (1, 2, 150, 64), (1, 1, 140, 64), True, torch.float16),
        in_sweep("rocm:gfx1201", (2, 2, 9, 40), (2, 2, 70, 40), False, torch.float16),
    ],
    ids=str,
)
def test_a_gpu_stores_no_scores(target, queries, keys, is_causal, dtype, schedule_for):
    args = [randn(shape).to(dtype) for shape in (queries, keys, keys, queries)]
    if not is_causal:
        is_seen = torch.rand(2, 1, queries[2], keys[2]) < 0.7
        is_seen[1, :, 2] = False
        args.append(is_seen.log().to(dtype))
    function = functools.partial(gradients_of, (is_causal,))
    compiled = tvmcast.compile(function, tuple(args), target=schedule_for(target))
    assert any(name.startswith("attention_gradients") for name in kernels(compiled))
    assert not any("product" in name for name in kernels(compiled))
    for ours, theirs in zip(compiled(*args), function(*(x.float() for x in args))):
        assert relative_error(ours.float(), theirs) < (1e-3 if dtype is torch.float16 else 8e-3)
