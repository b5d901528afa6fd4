"""Rounding with the error fed forward: its gain, its samples, and its sameness at each entrance."""

import copy
import json
import math
import pickle

import image_models
import pytest
import torch
import transformers
from checks import in_sweep, slow
from generators import CAUSAL, seeded
from models import relative_error
from onnx_models import model_of
from torch import nn, randn
from weighted_layers import LAYERS

import tvmcast
from tvmcast import Policy, TvmcastError
from tvmcast.compiler import progress
from tvmcast.compiler.precision import feedback

pytestmark = pytest.mark.usefixtures("no_grad")


def near(x, count=16):
    """Inputs that vary about `x`, and so have few large directions."""
    return [x + 0.3 * torch.randn_like(x) for _ in range(count)]


def errors(model, x, samples, precision="int4", **options):
    """The quick way's, and then the calibrated one."""
    compiled = (
        tvmcast.compile(model, (x,), precision=precision, calibration=each, **options)
        for each in (None, samples)
    )
    return [relative_error(each(x), model(x)) for each in compiled]


QUICK = ("odd sizes", "on the left", "unsigned 3x3", "windows as rows")


@pytest.mark.parametrize(("tier", "share"), [("int4", 0.7), ("int8", 0.92)])
@pytest.mark.parametrize(
    "name", [x if x in QUICK else in_sweep(x) for x in LAYERS if x != "embedding"]
)
def test_samples_lower_the_error_on_other_inputs(name, tier, share):
    layer, x = LAYERS[name]()
    x, *samples = near(x)
    quick, calibrated = errors(layer.eval(), x, samples, tier)
    assert calibrated < share * quick


def test_a_table_gets_the_best_of_several_grids():
    table, ids = LAYERS["embedding"]()
    quick, calibrated = errors(table.eval(), ids, [ids])
    assert 0.7 * quick < calibrated < 0.95 * quick


def test_a_smooth_table_of_positions_loses_nothing():
    table = nn.Embedding(256, 128).eval()
    table.weight[:] = (torch.arange(256)[:, None] * torch.logspace(0, -4, 128)).cos()
    x = torch.zeros(256, 128)
    quick, calibrated = errors(lambda x: x + table(torch.arange(256)), x, [x])
    assert 0.005 < calibrated <= quick


@pytest.mark.parametrize("tier", ["int4", "int8"])
def test_no_pair_of_codes_can_saturate(tier):
    rows, top = randn(400, 8) @ randn(8, 96), 127 if tier == "int8" else 62
    values = torch.full((20, 96), top / (1 + (tier == "int8"))) * randn(20, 1).sign() + randn(
        20, 96
    )
    steps = feedback.feedback_for(feedback.moments_of([rows], 96), 1)
    codes, grids = feedback._in_order(nn.functional.pad(values.T, (0, 12)), steps, tier)
    assert torch.equal(codes, codes.round()) and codes.abs().max() <= 127
    assert 120 < (codes[::2] + codes[1::2]).abs().max() <= 128
    if tier == "int4":
        levels = (codes.view(3, 32, -1) + grids[:, 1:]) / grids[:, :1]
        assert set(levels.unique().tolist()) <= set(range(16))


def test_moments_are_those_of_the_rows_in_every_band():
    rows = randn(50, 1100)
    expected = rows.T @ rows / rows.square().mean(1).median()
    difference = feedback.moments_of([rows.clone()], 1100) - expected
    assert difference.diagonal().min() > 0 and difference.fill_diagonal_(0).abs().max() < 1e-3


def mlp():
    layers = nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 96), nn.LayerNorm(96), nn.Linear(96, 40)
    x, *samples = near(randn(1, 64).repeat(20, 1))
    return nn.Sequential(*layers).eval(), x, samples


def everywhere(model, args, precision, calibration):
    """The model's result at each entrance."""
    torch._dynamo.reset()
    given = {"precision": precision, "calibration": calibration}
    compiled = (
        tvmcast.compile(model, args, **given),
        tvmcast.optimize(copy.deepcopy(model), **given),
        torch.compile(model, backend="tvmcast", options={**given, "freeze": True}),
    )
    return [each(*args) for each in compiled]


@pytest.mark.filterwarnings("error::tvmcast.FallbackWarning")
def test_each_entrance_gives_the_same_bits_again_and_again():
    model, x, samples = mlp()
    state = torch.get_rng_state()
    first, *others = everywhere(model, (x,), "int4", samples)
    assert all(torch.equal(first, other) for other in others)
    assert torch.equal(torch.get_rng_state(), state)
    quick = tvmcast.compile(model, (x,), precision="int4")
    assert relative_error(first, model(x)) < 0.6 * relative_error(quick(x), model(x))


def test_the_callers_default_dtype_and_autocast_change_no_code():
    model, x, samples = mlp()
    expected = tvmcast.compile(model, (x,), precision="int4", calibration=samples)(x)
    torch.set_default_dtype(torch.float64)
    try:
        compiled = tvmcast.compile(model, (x,), precision="int4", calibration=samples)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(compiled(x), expected)
    with torch.autocast("cpu"):
        optimised = tvmcast.optimize(copy.deepcopy(model), "int4", samples)
    assert relative_error(optimised(x), model(x)) < 1.2 * relative_error(expected, model(x))


def test_moments_that_float32_cannot_factor_feed_nothing_forward():
    within = feedback.feedback_for(torch.ones(32, 32), 1).within
    assert torch.equal(within[0], torch.eye(32))


def test_the_codes_survive_files_and_copies_and_serve_a_gpu(tmp_path, schedule_for):
    model, x, samples = mlp()
    compiled = tvmcast.compile(model, (x,), precision="int4", calibration=samples)
    compiled.save(tmp_path / "model.tvmcast")
    optimised = tvmcast.optimize(copy.deepcopy(model), "int4", samples)
    copies = [pickle.loads(pickle.dumps(each)) for each in (compiled, optimised)]
    for other in (tvmcast.load(tmp_path / "model.tvmcast"), copy.deepcopy(optimised), *copies):
        assert torch.equal(other(x), compiled(x))
    assert "quantize" in repr(compiled.passes()) and "int4" in repr(compiled.explain())
    target = schedule_for("cuda:sm_80")
    on_gpu = tvmcast.compile(model, (x,), target=target, precision="int4", calibration=samples)
    assert relative_error(on_gpu(x), compiled(x)) < 0.025


def test_an_onnx_file_is_calibrated_too():
    model, x, samples = mlp()
    text = "g (float[n, 64] x) => (float[n, 96] y) { y = MatMul(x, w) }"
    file = model_of(text, w=model[0].weight.T.numpy())
    quick, calibrated = (
        tvmcast.compile(file, precision="int4", calibration=each)(x)[0] for each in (None, samples)
    )
    expected = x @ model[0].weight.T
    assert relative_error(calibrated, expected) < 0.6 * relative_error(quick, expected)


def test_a_small_layer_that_matters_gets_8_bits():
    model = nn.Sequential(nn.Linear(64, 640), nn.Linear(640, 64), nn.Linear(64, 4)).eval()
    x, *samples = near(randn(20, 64))
    compiled = tvmcast.compile(model, (x,), precision="int4", calibration=samples)
    reasons = [op.reason for op in compiled.explain().ops]
    assert [reason[-4:] for reason in reasons] == ["int4", "int4", "int8"]
    assert "times the mean" in reasons[2]


def test_a_weight_that_changes_afterwards_is_rounded_afresh():
    model, x, samples = mlp()
    eager = copy.deepcopy(model)
    before = tvmcast.optimize(model, "int4", samples)(x)
    for each in (model, eager):
        each[4].weight.neg_()
    assert relative_error(model(x), eager(x)) < 0.13
    model[4].weight.neg_()
    assert torch.equal(model(x), before)


class Twice(nn.Module):
    """One layer serves two steps, another lies in a branch, and the model draws and counts."""

    def __init__(self):
        super().__init__()
        self.shared, self.inside, self.last = (nn.Linear(64, 64) for _ in range(3))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x = self.shared(self.shared(x).tanh()) + 0 * torch.rand_like(x) * self.calls
        return self.last(x + torch.cond(x.sum() > -1e9, self.inside, torch.sin, (x,)) / 10)


def test_shared_layers_branches_state_and_samples_of_any_size():
    model, centre = Twice().eval(), randn(1, 64)
    x, *samples = (centre + 0.3 * randn(rows, 64) for rows in (9, 1, 40, 200, 7))
    quick, calibrated = errors(model, x, samples)
    assert calibrated < 0.6 * quick and model.calls == 2


@pytest.mark.parametrize("odd", [0.0, 1e-30, 1e-22, 1e30, math.nan, math.inf])
def test_useless_samples_do_no_harm(odd):
    model, x, _ = mlp()
    quick, calibrated = errors(model[:1].eval(), x, [torch.full_like(x, odd)])
    assert calibrated < 1.1 * quick


def test_an_enormous_row_is_served_and_so_are_the_rest():
    model, x, samples = mlp()
    for each in (x, *samples):
        each[0] = 1e4 * torch.eye(64)[3]
    compiled = tvmcast.compile(model[:1].eval(), (x,), precision="int4", calibration=samples)
    for rows in (slice(1), slice(1, None)):
        assert relative_error(compiled(x)[rows], model[0](x)[rows]) < 0.04


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(randn(3, 64, 50))

    def forward(self, x, ids):
        return torch.bmm(x[:, None], self.weights[ids])


def test_an_expert_that_no_sample_reaches_stays_sound():
    model, centres = Experts().eval(), randn(3, 64)

    def call(ids):
        return centres[ids] + 0.3 * randn(len(ids), 64), ids

    x, ids = call(torch.arange(300) % 3)
    x[ids > 0] = randn(200, 64)
    samples = [call(torch.tensor([0] * 298 + [1] * 2))]
    quick, calibrated = (
        tvmcast.compile(model, (x, ids), precision="int4", calibration=each)(x, ids)
        for each in (None, samples)
    )
    for expert, share in enumerate([0.5, 1, 1]):
        rows, expected = ids == expert, model(x, ids)[ids == expert]
        assert relative_error(calibrated[rows], expected) < share * relative_error(
            quick[rows], expected
        )


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ("yes", 'expected "auto", None or a list'),
        (16, 'expected "auto", None or a list'),
        (randn(3, 64), "list of argument tuples, got Tensor"),
        ([], "at least one sample"),
        ([randn(3, 5)], "5"),
    ],
)
def test_bad_samples_are_refused_by_name(calibration, message):
    model, x, _ = mlp()
    with pytest.raises(TvmcastError, match=message):
        tvmcast.compile(model, (x,), precision="int4", calibration=calibration)


def test_a_fitted_policy_carries_its_moments_and_none_of_its_samples(tmp_path):
    model, x, samples = mlp()
    policy = tvmcast.fit_policy(model, samples, 0.5, "int4")
    policy.save(path := tmp_path / "policy.json")
    assert not policy.overrides and Policy.load(path) == policy == pickle.loads(
        pickle.dumps(policy)
    )
    first, *others = everywhere(model, (x,), path, None)
    assert all(torch.equal(first, other) for other in others)
    quick = tvmcast.compile(model, (x,), precision="int4")
    assert relative_error(first, model(x)) < 0.6 * relative_error(quick(x), model(x))
    few = tvmcast.fit_policy(model, [x[:3]], 0.9, "int4")
    assert len(few.moments["0:linear"]) < 1.4 * 2 * 64
    other = nn.Sequential(nn.Linear(160, 8)).eval()
    with pytest.raises(TvmcastError, match="another model"):
        tvmcast.compile(other, (randn(160),), precision=path)
    document = json.loads(path.read_text())
    path.write_text(json.dumps(document | {"moments": {"0:linear": "not base64"}}))
    with pytest.raises(TvmcastError, match="moments of '0:linear' are damaged"):
        Policy.load(path)


def language_model():
    """It has a few large channels, as trained ones do."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes["initializer_range"] = 0.05
    model = seeded(transformers.LlamaConfig(**CAUSAL | sizes, tie_word_embeddings=True))
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight[::16] = 6
    return model, torch.randint(3, CAUSAL["vocab_size"], (1, 40))


def test_a_language_model_writes_its_own_samples(monkeypatch):
    (model, ids), shown, advance = language_model(), [], progress.Progress.advance

    def showing(self, count=1):
        advance(self, count)
        shown.append(self.text())

    monkeypatch.setattr(progress.Progress, "advance", showing)
    generator = tvmcast.compile(model, precision="int4")
    assert "writing samples 50%, about 0:00:0" in "".join(shown)
    assert "calibrating 100%, about 0:00:00 left" in shown
    expected, actual = model(ids).logits, generator(ids).logits
    optimised = tvmcast.optimize(copy.deepcopy(model), "int4", "auto")
    assert relative_error(optimised(ids).logits, actual) < 1e-2
    quick = tvmcast.optimize(copy.deepcopy(model), "int4")(ids).logits
    assert relative_error(actual, expected) < 0.85 * relative_error(quick, expected)
    functions = generator._instance.program.functions.values()
    first, *others = (set(f.constants) for f in functions)
    assert all(len(first & other) >= 8 * 4 for other in others)


@pytest.mark.parametrize("calibration", [None, in_sweep("auto"), in_sweep([torch.arange(50) % 30])])
def test_a_language_model_has_the_same_numbers_at_each_entrance(calibration):
    model, ids = language_model()
    model.config.use_cache = False
    first, *others = (x.logits for x in everywhere(model, (ids,), "int4", calibration))
    # Under `optimize` the length is symbolic, which changes float32's last bits in any precision.
    assert all((first - other).abs().median() < 1e-6 for other in others)
    unscaled = tvmcast.compile(lambda x: model(x).logits, (ids,), precision="int4")(ids)
    assert relative_error(first, model(ids).logits) < relative_error(unscaled, model(ids).logits)


@slow
def test_a_chat_model_takes_texts_and_chats(download):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = download(transformers.AutoModelForCausalLM.from_pretrained, name).float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text, chat = json.__doc__[:600], [{"role": "user", "content": "Hello"}]
    calibrated, quick = (
        tvmcast.compile(model, precision="int4", calibration=x) for x in ([text, chat], None)
    )

    def divergence(generator, ids):
        ours, theirs = (x(ids).logits[0].log_softmax(-1) for x in (generator, model))
        return (theirs.exp() * (theirs - ours)).sum(-1).mean()

    for tokens in tokenizer(text), tokenizer.apply_chat_template(chat, return_dict=True):
        ids = torch.tensor([tokens["input_ids"]])
        assert divergence(calibrated, ids) < divergence(quick, ids)


@slow
@pytest.mark.filterwarnings("error::tvmcast.PolicyWarning")
@pytest.mark.parametrize("kind", ["hybrid", "images"])
def test_other_language_models_write_samples_too(kind):
    if kind == "images":
        model = image_models.seeded(next(iter(image_models.FAMILIES)))
    else:
        model = seeded(transformers.Lfm2Config(**CAUSAL, layer_types=["conv", "full_attention"]))
    generator, ids = tvmcast.compile(model, precision="int4"), torch.randint(3, 50, (1, 20))
    for stages in map(generator._stages.get, ("main", "token")):
        names = [x.attrs["name"] for x in stages.functions("optimized")["prepare"].params]
        assert sum(name.endswith("_words") for name in names) >= 10
    assert relative_error(generator(ids).logits, model(input_ids=ids).logits) < 0.6
