"""int8 and int4: values, sizes, odd inputs, and the same sums on every instruction set."""

import dataclasses
import json
import math
import pickle

import pytest
import torch
import transformers
import tvm
from checks import check, in_sweep
from models import relative_error
from torch import nn, randn
from torch.export import Dim
from weighted_layers import LAYERS, after_relu

import tvmcast
from tvmcast import Policy, TvmcastError
from tvmcast.compiler.backends import targets

ERRORS = {"int8": (1e-3, 0.02), "int4": (0.03, 0.13)}
pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("tier", ERRORS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_its_tiers_error(name, tier):
    layer, x = LAYERS[name]()
    compiled = tvmcast.compile(layer.eval(), (x,), precision=tier)
    low, high = ERRORS[tier]
    assert low < relative_error(compiled(x), layer(x)) < high
    assert any(f"weights in {tier}" in op.reason for op in compiled.explain().ops)


@pytest.mark.parametrize("tier", ERRORS)
@pytest.mark.parametrize("name", ["odd sizes", "3x3", "embedding"])
def test_a_gpu_widens_the_same_codes(name, tier, schedule_for):
    layer, x = LAYERS[name]()
    compiled = tvmcast.compile(
        layer.eval(), (x,), target=schedule_for("cuda:sm_80"), precision=tier
    )
    on_cpu = tvmcast.compile(layer, (x,), precision=tier)
    assert relative_error(compiled(x), on_cpu(x)) < ERRORS["int8"][1]
    assert "int32" in {
        spec.dtype for spec in compiled._instance.program.functions["main"].plan.constants
    }


@pytest.mark.parametrize("name", ["odd sizes", "3x3", "strided 1x1", "windows as rows"])
def test_what_is_zero_or_not_finite_stays_where_it_is(name):
    layer, x = LAYERS[name]()
    x = x.repeat(4, *[1] * (x.ndim - 1))
    compiled = tvmcast.compile(layer.eval(), (x,), precision="int8")
    clean = compiled(x)
    x[0], x[1].view(-1)[0], x[2].view(-1)[-1], x[3] = 0, math.nan, math.inf, x[3] * 1e30
    actual, expected = compiled(x), layer(x)
    assert torch.equal(actual[0], expected[0]) and torch.equal(actual[4:], clean[4:])
    assert torch.equal(actual.isfinite(), expected.isfinite())
    for row in (1, 2, 3):
        if (finite := expected[row].isfinite()).any():
            assert relative_error(actual[row][finite], expected[row][finite]) < 0.02


def test_an_outlier_channel_is_spread_out():
    layer, x = nn.Linear(256, 64, bias=False).eval(), randn(20, 256)
    x[:, 5], layer.weight[:, 5] = 100, 0
    assert relative_error(tvmcast.compile(layer, (x,), precision="int8")(x), layer(x)) < 0.1


@pytest.mark.parametrize("depth", [1024, 1536, 1152])
def test_a_long_row_spreads_an_outlier_further_and_keeps_what_is_not_finite(depth):
    layer, x = nn.Linear(depth, 64, bias=False).eval(), randn(20, depth) + 3
    compiled, outlier = tvmcast.compile(layer, (x,), precision="int8"), torch.zeros_like(x)
    outlier[:, 5] = 1000
    rest = compiled(x + outlier) - compiled(outlier)
    assert relative_error(rest, layer(x)) < 1.3 / math.sqrt(math.gcd(depth, 1024))
    x[0, -1], x[1, 0], x[2] = math.inf, math.nan, x[2] * 1e35
    actual, expected = compiled(x), layer(x)
    assert torch.equal(actual.isfinite(), expected.isfinite()) and actual[1].isnan().all()
    is_large = layer.weight[:, -1].abs() > 0.1 * layer.weight.max()
    assert torch.equal(actual[0, is_large], expected[0, is_large])


def test_the_largest_codes_do_not_saturate():
    layer, x = after_relu(nn.Conv1d(4096, 4, 1, bias=False)).eval(), torch.ones(1, 4096, 7)
    layer[1].weight[:] = torch.tensor([1.0, -1, 1, -1])[:, None, None]
    for tier in ERRORS:
        assert relative_error(tvmcast.compile(layer, (x,), precision=tier)(x), layer(x)) < 0.02


PORTABLE = tvm.target.Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "x86-64"})


@pytest.mark.parametrize("tier", ERRORS)
@pytest.mark.parametrize("name", ["odd sizes", "unsigned 3x3"])
def test_every_instruction_set_gives_the_same_bits(name, tier):
    """Without a bias, which a CPU may add in one step with the scale."""
    layer, x = LAYERS[name]()
    list(layer.modules())[-1].bias = None
    names = ("llvm:x86-64-v4", "llvm:x86-64-v3-vnni", "llvm:x86-64-v4-vnni")
    newer = [each for each in names if not targets.resolve(each).lacking]
    first, *others = (
        tvmcast.compile(layer.eval(), (x,), target=target, precision=tier)(x)
        for target in ("llvm", "llvm:x86-64-v2", "llvm:x86-64-v3", PORTABLE, *newer)
    )
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("target", "instruction", "feature"),
    [
        ("llvm:x86-64-v4", "vpmaddubsw", "avx512bw"),
        ("llvm:x86-64-v3-vnni", "vpdpbusd", "avxvnni"),
        ("llvm:x86-64-v4-vnni", "vpdpbusd", "avx512vnni"),
        ("llvm:aarch64-dotprod", "sdot", "dotprod"),
    ],
)
def test_each_cpu_gets_its_instruction(target, instruction, feature):
    assert feature in targets.resolve(target).required_features()
    layer, x = LAYERS["linear"]()
    for tier in ERRORS:
        compiled = tvmcast.compile(layer.eval(), (x,), target=target, precision=tier)
        assert instruction in compiled.source("asm")


@pytest.mark.parametrize(("tier", "share"), [("int8", 0.27), in_sweep("int4", 0.16)])
def test_a_tied_language_model_is_stored_once_and_takes_any_length(tier, share, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        vocab_size=4000, tie_word_embeddings=True, use_cache=False, num_attention_heads=4, **sizes
    )
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(4000, (1, 23))
    shapes = ({1: Dim("length", max=99)},)
    compiled = tvmcast.compile(model, (ids,), precision=tier, dynamic_shapes=shapes)
    compiled.save(tmp_path / "model.tvmcast")
    loaded = tvmcast.load(tmp_path / "model.tvmcast")
    size = loaded.manifest["sections"]["weights"]["size"]
    assert size < share * sum(weight.nbytes for weight in model.parameters())
    for given in (ids, ids[:, :1], ids[:, :4]):
        assert torch.equal(loaded(given).logits, compiled(given).logits)
        assert relative_error(loaded(given).logits, model(given).logits) < 2.5 * ERRORS[tier][1]


@pytest.mark.parametrize("dtype", [torch.float16, in_sweep(torch.bfloat16)])
def test_a_scaled_table_of_16_bits_is_not_narrowed_before_it_is_scaled_back(dtype):
    model = nn.Sequential(nn.Embedding(100, 64), nn.LayerNorm(64), nn.Linear(64, 100, bias=False))
    model[2].weight = model[0].weight
    model[0].weight.mul_(1000)
    policy = dataclasses.replace(Policy.default("llvm", "int8"), scales={"2:64": [1] + [64] * 63})
    model[1].weight.mul_(0.01)
    model, ids = model.to(dtype).eval(), torch.randint(100, (2, 5))
    actual = tvmcast.compile(model, (ids,), precision=policy)(ids)
    assert relative_error(actual, model(ids)) < 0.1


def test_a_table_that_is_read_whole_stays_codes():
    table = nn.Embedding(256, 256).eval()

    def model(x):
        return x + table(torch.arange(256))

    compiled = tvmcast.compile(model, (x := randn(256, 256),), precision="int8")
    assert relative_error(compiled(x), model(x)) < ERRORS["int8"][1]
    assert compiled.explain().weight_bytes < 0.4 * table.weight.nbytes


def mlp():
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))).eval(), randn(5, 64)


def test_overrides_choose_each_ops_tier_and_survive_a_file(tmp_path):
    policy = Policy.default("llvm", "int4").override(int8=["1"], fp16=["2"], fp32=["3"])
    policy = dataclasses.replace(policy, scales={"0:linear": [0.8, 1.25] * 32, "Other:mm": [1]})
    policy.save(path := tmp_path / "policy.json")
    assert Policy.load(path) == policy == pickle.loads(pickle.dumps(policy))
    assert json.loads(path.read_text())["version"] == 2
    model, x = mlp()
    compiled = tvmcast.compile(model, (x,), precision=path)
    tiers = [op.reason.partition("weights in ")[2] for op in compiled.explain().ops]
    assert tiers == ["int4", "int8", "float16", ""]
    assert relative_error(compiled(x), model(x)) < ERRORS["int4"][1]
    assert torch.equal(pickle.loads(pickle.dumps(compiled))(x), compiled(x))
    with pytest.raises(TvmcastError, match="fitted to another model"):
        tvmcast.compile(nn.Sequential(nn.Linear(3, 3)).eval(), (randn(3),), precision=policy)


def test_a_16_bit_policy_takes_an_integer_override():
    model, x = mlp()
    policy = Policy.default("cuda", "bfloat16").override(int8=["2"])
    compiled = tvmcast.compile(model, (x,), precision=policy)
    assert relative_error(compiled(x), model(x)) < 0.02
    assert [op.dtype for op in compiled.explain().ops] == ["bfloat16"] * 2 + ["float32", "bfloat16"]


def test_frozen_torch_compile_gives_the_same_bits():
    model, x = mlp()
    frozen = torch.compile(model, backend="tvmcast", options={"precision": "int8", "freeze": True})
    assert torch.equal(frozen(x), tvmcast.compile(model, (x,), precision="int8")(x))


def test_training_is_refused_by_name():
    model, x = mlp()
    with pytest.raises(TvmcastError, match=r"int8.* inference"):
        tvmcast.autocast(policy="int8")
    torch._dynamo.reset()
    with torch.enable_grad(), pytest.raises(Exception, match=r"int8.* inference"):
        torch.compile(model, backend="tvmcast", options={"precision": "int8"})(x)


def test_numerics_finds_the_op_with_the_most_error():
    model, x = mlp()
    report = tvmcast.numerics(
        model, (x,), precision=Policy.default("llvm", "int8").override(int4="2")
    )
    assert [op.dtype for op in report.ops] == ["int8", "int8", "int4", "int8"]
    assert max(report.ops, key=lambda op: op.error).origin.module == "2"


class Uneven(nn.Module):
    """Nearly all of the result passes through `main`, whose inputs differ widely in size."""

    def __init__(self):
        super().__init__()
        self.main, self.side = nn.Linear(128, 64), nn.Linear(128, 64)
        self.sizes = torch.logspace(-1, 1, 128)

    def forward(self, x):
        return self.main(x * self.sizes) + self.side(x) / 1000


@pytest.mark.parametrize(("budget", "rule"), [(0.06, "int8"), (3e-3, "fp16")])
def test_a_fit_promotes_what_matters_only_as_far_as_it_must(budget, rule):
    model, samples = Uneven().eval(), [randn(n, 128) for n in (30, 41)]
    policy = tvmcast.fit_policy(model, samples, budget, "int4")
    assert policy.overrides == (("main:linear", rule),) and "main:linear" in policy.moments
    compiled = tvmcast.compile(model, (x := randn(50, 128),), precision=policy)
    assert relative_error(compiled(x), model(x)) < budget
    chosen = policy.trials[-1]
    assert chosen.error < budget and chosen.weight_bytes == compiled.explain().weight_bytes
    assert str(chosen) in repr(policy) and policy._repr_html_().count("<circle") > 2


def test_a_fit_to_the_users_own_score_on_other_sizes():
    model, data = Uneven().eval(), [randn(n, 128) for n in (300, 7, 211)]
    labels = torch.cat([model(x).argmax(1) for x in data])

    def accuracy(run):
        return (torch.cat([run(x).argmax(1) for x in data]) == labels).float().mean()

    policy = tvmcast.fit_policy(model, data[:1], score=accuracy, max_drop=0.05, start="int4")
    assert policy.overrides == (("main:linear", "int8"),)
    assert policy.trials[-1].error <= 0.05 < policy.trials[0].error
    with pytest.raises(TvmcastError, match="score and max_drop"):
        tvmcast.fit_policy(model, data, score=accuracy)


CODES = torch.arange(40 * 96).mul(37).remainder(256).sub(128).to(torch.int8).view(40, 96)
SCALES, ZEROS = torch.linspace(0.01, 0.02, 120).view(40, 3, 1), CODES[:, :3, None] // 16
PREQUANTISED = {
    "by channel": lambda x: x @ CODES.t().float() * SCALES[:, 0, 0],
    "by group": lambda x: nn.functional.linear(
        x, ((CODES.view(40, 3, 32).float() - ZEROS.float()) * SCALES).view(40, 96)
    ),
    "packed": lambda x: torch._weight_int8pack_mm(x, CODES, SCALES[:, 0, 0].contiguous()),
    "integer product": lambda x: torch._int_mm((x * 50).clamp(-128, 127).to(torch.int8), CODES.t()),
}


@pytest.mark.parametrize(("rows", "target"), [(1, "llvm"), (29, "llvm"), (29, "cuda:sm_80")])
@pytest.mark.parametrize("name", PREQUANTISED)
def test_a_models_own_integers_stay_integers(name, rows, target, schedule_for):
    target = target if target == "llvm" else schedule_for(target)
    compiled = check(PREQUANTISED[name], randn(rows, 96), target=target)
    assert compiled.explain().weight_bytes < 1.7 * CODES.numel()


def test_another_kind_of_quantised_weight_is_refused_with_advice():
    weight = randn(4, 4).to(torch.float8_e4m3fn)
    with pytest.raises(tvmcast.UnsupportedOpError, match="before quantisation, with precision"):
        tvmcast.compile(lambda x: x @ weight.float(), (randn(4),))
