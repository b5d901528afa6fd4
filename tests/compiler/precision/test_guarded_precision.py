"""Low precision keeps to the model's own regions, and a fitted policy reports an overflow."""

import ast
import dataclasses
import json
import re

import pytest
import torch
import transformers
from checks import assert_same, on_host
from models import relative_error
from torch import nn, randn

import tvmcast
from tvmcast import Policy

CUDA = Policy.default("cuda", "float16")


class Waves(nn.Module):
    def __init__(self):
        super().__init__()
        self.rates, self.mix = nn.Parameter(torch.rand(1, 16)), nn.Linear(16, 16)
        # Neither this line nor the `with` below says that it turns autocast off.
        self.settings = {"device_type": "cpu", "enabled": False}

    def forward(self, steps):
        with torch.autocast(**self.settings), torch.no_grad():
            waves = (steps @ self.rates).sin()
        return waves, self.mix(waves)


def exported(model, args, precision):
    return tvmcast.compile(torch.export.export(model, args), args, precision=precision)


ENTRANCES = {
    "compile": lambda model, args, policy: tvmcast.compile(model, args, precision=policy),
    "exported": exported,
    "torch.compile": lambda model, _, policy: torch.compile(
        model, backend="tvmcast", options={"precision": policy}
    ),
}


@pytest.mark.parametrize("policy", ["bfloat16", Policy.default("cuda", "bf16", "O2")])
@pytest.mark.parametrize("entrance", ENTRANCES)
@torch.no_grad()
def test_a_region_without_autocast_stays_float32(entrance, policy):
    torch._dynamo.reset()
    model, steps = Waves().eval(), torch.arange(3000.0, 3008).view(8, 1)
    actual, expected = ENTRANCES[entrance](model, (steps,), policy)(steps), model(steps)
    assert_same(actual[0], expected[0])
    assert 1e-4 < relative_error(actual[1:], expected[1:]) < 2e-2


@pytest.mark.parametrize("entrance", ["compile", "torch.compile"])
@torch.no_grad()
def test_hugging_faces_rotary_embedding_stays_float32(entrance):
    torch._dynamo.reset()
    config = transformers.LlamaConfig(hidden_size=32, num_attention_heads=2)
    model = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config).eval()
    args = randn(1), torch.arange(1500, 1508)[None]
    assert_same(
        ENTRANCES[entrance](model, args, Policy.default("cuda", "bf16"))(*args), model(*args)
    )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(20, 20, bias=False) for _ in range(3))
        self.norm, self.head = nn.LayerNorm(20), nn.Linear(20, 4)

    def forward(self, x):
        return self.head(self.norm(self.down(self.gate(x).relu() * self.up(x))))


def fitted():
    model, x = Block().eval(), randn(9, 20)
    return model, x, tvmcast.fit_policy(model, [(x,)], 1e-2, CUDA)


def test_a_fitted_policy_has_a_factor_of_8_to_spare():
    model, x = (
        nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 2, bias=False)).eval(),
        randn(4, 8),
    )
    model[0].weight.data *= 9000 / model[0](x).abs().max().item()
    policy = tvmcast.fit_policy(model, [(x,)], 1e-2, CUDA)
    compiled = tvmcast.compile(model, (x,), precision=policy)
    assert relative_error(compiled(8 * x), model(8 * x)) < 1e-2


@pytest.mark.parametrize("target", ["llvm", "cuda:sm_80"])
@torch.no_grad()
def test_an_overflow_names_its_op_and_the_override_that_cures_it(target, schedule_for, tmp_path):
    (model, x, policy), target = fitted(), target if target == "llvm" else schedule_for(target)
    policy.save(tmp_path / "policy.json")
    compiled = tvmcast.compile(model, (x,), target=target, precision=tmp_path / "policy.json")
    compiled.save(tmp_path / "model.tvmcast")
    loaded = tvmcast.load(tmp_path / "model.tvmcast")
    for each, file in ((compiled, __file__), (loaded, "test_guarded_precision.py")):
        with pytest.raises(OverflowError, match=f"float16 in mul at {file}") as raised:
            each(x * 1000)
        assert relative_error(each(x), model(x)) < 1e-2
        assert each(x * torch.inf).isnan().all(), "what was not finite before is no overflow"
    cure = ast.literal_eval(re.search(r"fp32=(\[.*?\])", str(raised.value))[1])
    assert cure == [":mul", "down:linear"]
    cured = tvmcast.compile(model, (x,), target=target, precision=policy.override(fp32=cure))
    assert relative_error(cured(x * 1000), model(x * 1000)) < 1e-2


@torch.no_grad()
def test_an_overflow_raises_under_torch_compile_and_on_the_device(device):
    torch._dynamo.reset()
    model, x, policy = fitted()
    with pytest.raises(tvmcast.TvmcastError, match="overflows float16 in mul"):
        torch.compile(model, backend="tvmcast", options={"precision": policy})(x * 1000)
    model.to(device)
    for checks in (False, True):
        with tvmcast.autocast(policy=dataclasses.replace(policy, checks_overflow=checks)):
            assert on_host(model(x.to(device))).isfinite().all()
            large = model(x.to(device) * 1000)
        if checks:
            with pytest.raises(OverflowError, match=r"in mul .*override\(fp32=\['mul'\]\)"):
                large.cpu()
        else:
            assert large.cpu().isnan().any()


def test_numerics_reports_an_overflow_under_a_fitted_policy():
    model, x, policy = fitted()
    assert tvmcast.numerics(model, (x * 1000,), precision=policy).first_overflow.origin.op == "mul"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"rules": {"sofmax": "fp32"}},
            "rule for 'sofmax' names no op; the nearest name is 'softmax'",
        ),
        (
            {"rules": {"aten.linear": "low"}},
            "'aten.linear' names no op; the nearest name is 'linear'",
        ),
        (
            {"overrides": [{"match": "haed", "rule": "fp32", "reason": "why"}]},
            "'haed' .* is 'head'",
        ),
    ],
)
def test_a_typo_in_a_policy_file_is_reported(change, message, tmp_path):
    CUDA.save(path := tmp_path / "policy.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.warns(tvmcast.PolicyWarning, match=message):
        tvmcast.compile(Block().eval(), (randn(2, 20),), precision=path)
