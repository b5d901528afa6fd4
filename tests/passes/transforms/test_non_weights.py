"""What no precision may round, and integer tiers on values that are huge or not finite."""

import dataclasses
import math

import pytest
import torch
from models import relative_error
from torch import nn, randn
from torch.nn import functional as F
from weighted_layers import LAYERS

import tvmcast
from tvmcast import Policy

pytestmark = pytest.mark.usefixtures("no_grad")
POLICIES = {
    "int4": "int4",
    "bfloat16": "bfloat16",
    "cuda": Policy.default("cuda", "bfloat16"),
    "O2": Policy.default("cuda", "float16", level="O2"),
}
RATES = 1e4 ** -torch.linspace(0, 1, 32)
ANGLES = torch.arange(64.0)[:, None] * RATES
HIDDEN = torch.ones(64, 64).triu(1)


def rounded(compiled):
    """The modules whose weights are stored in fewer bits."""
    return {op.origin.module for op in compiled.explain().ops if "weights in" in op.reason}


@pytest.mark.parametrize("policy", POLICIES)
def test_rates_and_positions_reach_sin_and_cos_unrounded(policy):
    stored, frequencies = torch.arange(3000.0)[:, None], randn(32, 48) * 20

    def model(positions, rates, features):
        outer = RATES[None, :, None] @ positions[:, None].float()
        return (
            torch.cat([outer, outer], 1).cos(),
            outer,
            (positions[0, :, None] * RATES).sin(),
            torch.einsum("i,j->ij", positions[0].float(), RATES).sin(),
            (stored @ rates).sin(),
            F.embedding(positions % 64, ANGLES).cos(),
            (features @ frequencies).cos(),
        )

    args = torch.arange(2990, 3000)[None], RATES[None].clone(), randn(3, 32)
    compiled = tvmcast.compile(model, args, precision=POLICIES[policy])
    torch.testing.assert_close(compiled(*args), model(*args), atol=1e-3, rtol=0)


@pytest.mark.parametrize("entrance", ["optimize", "torch.compile"])
def test_every_entrance_leaves_rates_and_masks_alone(entrance):
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.rates, self.mask = nn.Linear(1, 32), nn.Embedding.from_pretrained(HIDDEN * -1e9)

        def forward(self, ids):
            return self.rates(ids[:, None] * 50.0).cos(), self.mask(ids)

    model, ids = Tables().eval(), torch.tensor([3, 60])
    expected, options = model(ids), {"precision": "int8", "freeze": True}
    if entrance == "optimize":
        fast = tvmcast.optimize(model, precision="int8")
    else:
        fast = torch.compile(model, backend="tvmcast", options=options)
    before = tvmcast.metrics()
    torch.testing.assert_close(fast(ids), expected, atol=1e-3, rtol=0)
    after = tvmcast.metrics()
    assert after.compiles + after.cache_hits > before.compiles + before.cache_hits


def test_a_gpus_16_bit_attention_reads_a_stored_mask_as_it_is(schedule_for):
    table = torch.arange(64.0) * 0.77 - 3000 - 1e9 * HIDDEN

    def model(x):
        return F.scaled_dot_product_attention(x, x, x, table)

    x, target = randn(1, 2, 64, 16), schedule_for("cuda:sm_80")
    compiled = tvmcast.compile(model, (x,), target=target, precision="float16")
    assert relative_error(compiled(x), model(x)) < 3e-3


class Periodic(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.cosines = nn.Embedding(64, 32), nn.Embedding.from_pretrained(ANGLES.cos())
        self.first, self.second, self.phase, self.head = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, ids):
        x = self.first(self.words(ids)) * self.cosines(ids)
        x = x + x.sin() ** 2
        return self.head(x).softmax(-1), self.phase(self.second(x).relu()).sin()


def test_the_layers_around_them_are_still_rounded():
    compiled = tvmcast.compile(Periodic().eval(), (torch.arange(5),), precision="int8")
    assert rounded(compiled) == {"words", "first", "second", "head"}


@pytest.mark.parametrize("policy", POLICIES)
def test_a_mask_table_is_known_by_where_it_goes(policy):
    slopes = (torch.arange(64.0) * 7.77).repeat(64, 1)
    table, segments = slopes - 5000 * HIDDEN, slopes.round()

    def model(ids, x):
        bias, zeros = F.embedding(ids, table), torch.zeros(1, 64, 8)
        return (
            (bias + x).softmax(-1),
            F.scaled_dot_product_attention(zeros[:, :3], zeros, torch.eye(64)[None], bias),
            (F.embedding(ids, segments) == 412).float(),
        )

    args = torch.tensor([2, 40, 63]), torch.zeros(3, 64)
    actual, expected = tvmcast.compile(model, args, precision=POLICIES[policy])(*args), model(*args)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=1e-2)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_a_mask_table_is_known_by_its_values(precision):
    tables = [HIDDEN * 0.3, HIDDEN * -1e4 - RATES.repeat(2), (1 - HIDDEN).log()]

    def model(ids):
        return [F.embedding(ids, table) for table in tables]

    compiled = tvmcast.compile(model, (ids := torch.tensor([0, 17]),), precision=precision)
    assert all(map(torch.equal, compiled(ids), model(ids)))


@pytest.mark.parametrize("value", [-math.inf, math.nan, 3e38])
def test_a_layer_whose_weight_has_no_code_stays_float32(value):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8), nn.Sigmoid()).eval(), randn(3, 64)
    model[1].weight[2, 5] = value
    compiled = tvmcast.compile(model, (x,), precision="int8")
    assert rounded(compiled) == {"0"}
    torch.testing.assert_close(compiled(x), model(x), atol=0.02, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "tier", "target"),
    [
        ("linear", "int8", "llvm"),
        ("odd sizes", "int4", "llvm"),
        ("strided 1x1", "int8", "llvm"),
        ("3x3", "int4", "llvm"),
        ("unsigned 3x3", "int8", "llvm"),
        ("1-D", "int8", "llvm"),
        ("linear", "int4", "cuda:sm_80"),
        ("3x3", "int8", "cuda:sm_80"),
    ],
)
def test_huge_and_infinite_inputs_give_float32s_limits(name, tier, target, schedule_for):
    layer, x = LAYERS[name]()
    for weight in layer.parameters():
        # Rounding then changes no weight's sign.
        weight.copy_(weight.sign() * weight.abs().max() / 2 + weight / 4)
    target = target if target == "llvm" else schedule_for(target)
    compiled = tvmcast.compile(layer.eval(), (x,), target=target, precision=tier)
    for value in (math.inf, -math.inf, math.nan, 3e38, -1e37):
        given = x.clone()
        given.view(-1)[0] = value
        actual, expected = compiled(given), layer(given)
        assert torch.equal(actual.isnan(), expected.isnan())
        assert torch.equal(actual.isinf(), expected.isinf())
        assert torch.equal(actual[actual.isinf()], expected[expected.isinf()])
        finite = expected.isfinite()
        assert relative_error(actual[finite].double(), expected[finite].double()) < 0.15
    assert compiled(x * 1e37).isfinite().all()


def test_an_infinity_that_meets_a_code_of_zero_is_no_nan():
    layer, x = nn.Sequential(nn.ReLU(), nn.Conv1d(32, 4, 1), nn.Sigmoid()).eval(), randn(1, 32, 3)
    layer[1].weight[:, 7], x[0, 7, 1] = 1e-6, math.inf
    assert relative_error(tvmcast.compile(layer, (x,), precision="int8")(x), layer(x)) < 0.02


def test_channel_scales_do_not_make_a_huge_input_infinite():
    layer, x = nn.Sequential(nn.Linear(32, 8)).eval(), randn(2, 32)
    policy = Policy.default("llvm", "int8")
    policy, x[0, 0] = dataclasses.replace(policy, scales={"0:linear": [0.125, 1] * 16}), 3e38
    assert tvmcast.compile(layer, (x,), precision=policy)(x).isfinite().all()
