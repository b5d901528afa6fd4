"""A matmul whose rows each name their weights, in each form that a model may write it."""

import math

import pytest
import torch
from checks import assert_same, check, in_sweep, kernels
from models import relative_error
from torch import nn, randn
from torch.export import Dim
from torch.nn.functional import grouped_mm

import tvmcast
from tvmcast import Policy
from tvmcast.compiler.frontends.torch.expert_matmul import expert_matmul

ERRORS = {
    "float32": (0, 1e-6),
    "float16": (1e-5, 1e-3),
    "bfloat16": (1e-4, 6e-3),
    "int8": (1e-3, 0.02),
    "int4": (0.03, 0.13),
}
ROWS = {0: Dim("rows")}


class Experts(nn.Module):
    def __init__(self, count=6, depth=70, width=100):
        super().__init__()
        self.weight, self.bias = nn.Parameter(randn(count, width, depth)), randn(count, width)

    def forward(self, x, ids):
        return expert_matmul(x, self.weight.mT, ids) + self.bias[ids]

    def expected(self, x, ids):
        return torch.einsum("rk,rcnk->rcn", x, self.weight[ids]) + self.bias[ids]


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 8)
        self.stack = nn.Parameter(randn(8, 32, 32))

    def forward(self, x):
        hidden = x + self.first(x)
        scores, ids = self.second(hidden).sigmoid().max(-1)
        return torch.bmm(hidden[:, None], self.stack[ids])[:, 0] * scores[:, None], ids


def routes(rows):
    """One expert has a choice of every row, and another has none."""
    ids = torch.randint(5, (rows, 3))
    ids[:, 0] = 2
    return randn(rows, 70), ids


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


@pytest.mark.parametrize(
    "precision", ["float32", "int4", *map(in_sweep, ["float16", "bfloat16", "int8"])]
)
def test_any_number_of_rows_has_the_tiers_error(precision, no_grad):
    layer, (low, high) = Experts().eval(), ERRORS[precision]
    token = tvmcast.compile(layer, routes(1), precision=precision)
    prompt = tvmcast.compile(layer, routes(9), precision=precision, dynamic_shapes=(ROWS, ROWS))
    assert not any(name.startswith("sort") for name in kernels(token))
    for compiled, rows in [(token, 1), *((prompt, n) for n in (1, 2, 7, 150, 401))]:
        given = routes(rows)
        assert low <= relative_error(compiled(*given), layer.expected(*given)) < high
    assert prompt(*routes(0)).shape == (0, 3, 100)
    x, ids = routes(50)
    clean = prompt(x, ids)
    assert torch.equal(prompt(x[7:8], ids[7:8]), clean[7:8])
    x[0, 0], x[1, 5] = math.nan, math.inf
    assert torch.equal(prompt(x, ids)[2:], clean[2:]) and not prompt(x, ids)[:2].isfinite().any()
    for wrong in (-1, 6):
        with pytest.raises(IndexError, match="out of range"):
            prompt(x, ids.index_fill(0, torch.tensor(3), wrong))


@pytest.mark.parametrize(
    ("target", "precision", "rows"),
    [
        ("cuda:sm_80", "float16", 70),
        ("cuda:sm_80", "int4", 70),
        in_sweep("cuda:sm_80", "float32", 1),
        in_sweep("cuda:sm_80", "int8", 1),
        in_sweep("rocm:gfx942", "float32", 70),
        in_sweep("rocm:gfx942", "bfloat16", 70),
    ],
)
def test_a_gpu_groups_the_rows_too(target, precision, rows, schedule_for, no_grad):
    layer, given, (low, high) = Experts().eval(), routes(rows), ERRORS[precision]
    compiled = tvmcast.compile(layer, given, target=schedule_for(target), precision=precision)
    assert low <= relative_error(compiled(*given), layer.expected(*given)) < high


def test_the_op_has_the_gradients_of_indexing():
    layer, (x, ids) = Experts(), routes(9)
    leaves = x.requires_grad_(), layer.weight
    results = (f(x, ids).square().sum() for f in (layer, layer.expected))
    assert_same(*(torch.autograd.grad(result, leaves) for result in results))


@pytest.mark.parametrize(
    "product",
    [
        lambda x, stack, ids: torch.bmm(stack[ids], x[..., None]),
        in_sweep(lambda x, stack, ids: x[:, None] @ stack[ids].mT),
    ],
)
@pytest.mark.parametrize("rows", [2, 9])
def test_indexing_a_stack_for_a_product_copies_no_matrix(product, rows):
    compiled = check(product, randn(rows, 16), randn(4, 20, 16), torch.randint(-4, 4, (rows,)))
    assert "expert_matmul" in compiled.module("relax").script()


@pytest.mark.parametrize(
    "shapes", [((12, 8), (4, 8, 20)), ((8, 12), (12, 20)), in_sweep(((4, 20, 8), (8, 12)))]
)
def test_grouped_mm_is_pytorchs(shapes):
    left, right = map(randn, shapes)
    compiled = check(
        lambda a, b, ends: grouped_mm(a, b, offs=ends), left, right, offsets(4, 4, 8, 12)
    )
    skewed = offsets(0, 0, 12, 12)
    assert_same(compiled(left, right, skewed), torch._grouped_mm(left, right, skewed))
    with pytest.raises(tvmcast.TvmcastError, match="offs must not"):
        compiled(left, right, offsets(8, 4, 8, 12))


@pytest.mark.parametrize("dtype", [torch.float32, *map(in_sweep, [torch.float16, torch.bfloat16])])
def test_histc_puts_edges_where_pytorch_does(dtype):
    def histograms(x, odd):
        return x.histc(7), x[:1].histc(4), x.histc(30, -1, 2), odd.histc(32, 0, 31)

    odd = torch.tensor([*range(-1, 34), math.nan, math.inf])
    given = (torch.arange(-20, 30) / 10).to(dtype), odd.to(dtype)
    compiled = tvmcast.compile(histograms, given)
    assert all(map(torch.equal, compiled(*given), histograms(*given)))
    with pytest.raises(tvmcast.TvmcastError, match="not finite"):
        compiled(given[0] / 0, given[1])


@pytest.mark.parametrize("precision", ["int4", Policy.default("cuda", level="O2")])
def test_only_the_router_keeps_float32(precision, no_grad):
    report = tvmcast.compile(Mixture().eval(), (randn(2, 32),), precision=precision).explain()
    routing = {(x.module, x.op) for x, _, why in report.ops if why == "chooses among experts"}
    assert routing == {("second", "linear"), ("", "sigmoid"), ("", "max")}
    assert 0.85 < report.low_share < 0.9
