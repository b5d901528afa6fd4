"""Error budgets, the numerics report, and the controls of a policy."""

import math

import models
import pytest
import torch
import transformers
from checks import on_host, slow
from models import pretrained, relative_error
from torch import nn, randn

import tvmcast
from tvmcast import Policy, TvmcastError
from tvmcast.cli.commands import main

CUDA = Policy.default("cuda", "float16")
SEEN = [
    "Translate to German: the house is wonderful.",
    "What is the capital of Australia?",
    "Summarize: interest rates rose again this quarter, and borrowing became more expensive.",
    "Is this review positive? The soup was cold and the waiter was rude.",
]
UNSEEN = [
    "Why is the sky blue?",
    "Answer step by step: a train leaves at 9:15 and travels 240 km at 80 km/h. "
    "When does it arrive?",
    "def area(radius): return 3.14159 * radius ** 2",
    "Le chat dort sur le canapé depuis ce matin.",
]
FURTHER = [
    "Yes.",
    "!!! ??? ... --- ***",
    "1 2 3 4 5 6 7 8 9 10 11 12 13 14 15",
    "the the the the the the the the the the",
    "WARNING: DISK ALMOST FULL, 97% USED",
    "Der Zug nach München hat heute zwanzig Minuten Verspätung.",
    "SELECT name FROM users WHERE age > 30 ORDER BY name;",
    "Premise: all birds lay eggs. Hypothesis: a robin lays eggs. Does it follow?",
    "Write a short poem about the sea in winter.",
    "What is 17 times 23?",
    "Mix the flour and butter, add two eggs, and bake for forty minutes at 180 degrees.",
    "lol that was sooo good :)",
    "The tenant shall give written notice no later than thirty days before the term ends. " * 4,
    "Q: Which planet is largest? Options: (A) Mars (B) Jupiter (C) Venus. A:",
]


def encoded(name, sentences):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return [(tokenizer(sentence, return_tensors="pt").input_ids,) for sentence in sentences]


@torch.no_grad()
def outcome(model, policy, samples):
    """The worst error, and the share of FLOPs in 16 bits."""
    shapes = ({1: torch.export.Dim.DYNAMIC},)
    compiled = tvmcast.compile(model, samples[0], precision=policy, dynamic_shapes=shapes)
    worst = max(relative_error(compiled(*sample), model(*sample)) for sample in samples)
    return worst, compiled.explain().low_share


@slow
def test_t5_is_rescued(download):
    name = "google/flan-t5-small"
    model, samples = download(pretrained, transformers.T5EncoderModel, name), encoded(name, SEEN)
    report = tvmcast.numerics(model, samples[0], precision=CUDA)
    origin = report.first_overflow.origin
    assert origin.module.endswith(".wo") and origin.file.endswith("modeling_t5.py")
    assert report.error == math.inf and origin.module in repr(report)
    policy = tvmcast.fit_policy(model, samples, max_error=5e-3, start=CUDA)
    assert "float16's limit" in policy.reasons[f"{origin.module}:linear"]
    error, share = outcome(model, policy, encoded(name, UNSEEN))
    print(f"error {error:.1e}, with {share:.0%} in 16 bits")
    assert error <= 5e-3 and share >= 0.85


@slow
def test_a_fit_on_two_sentences_holds_on_twenty_others(download):
    name = "google/flan-t5-base"
    model = download(pretrained, transformers.T5EncoderModel, name)
    policy = tvmcast.fit_policy(model, encoded(name, SEEN[:2]), max_error=5e-3, start=CUDA)
    error, share = outcome(model, policy, encoded(name, [*SEEN[2:], *UNSEEN, *FURTHER]))
    print(f"error {error:.1e}, with {share:.0%} in 16 bits")
    assert error <= 5e-3


@slow
def test_tighter_budgets_keep_less_in_16_bits(download):
    model = download(pretrained, transformers.AutoModel, models.MINILM)
    samples, start = encoded(models.MINILM, SEEN), Policy.default("cuda", "bfloat16")
    shares = []
    for budget in (1.5e-2, 6e-3, 3e-3):
        policy = tvmcast.fit_policy(model, samples, budget, start)
        error, share = outcome(model, policy, encoded(models.MINILM, UNSEEN))
        print(f"budget {budget}: error {error:.1e}, with {share:.0%} in 16 bits")
        assert error <= budget
        shares.append(share)
    assert shares[0] > shares[1] > shares[2] > 0


def loud():
    model = nn.Sequential(
        nn.Conv1d(3, 8, 3), nn.ReLU(), nn.Conv1d(8, 8, 1), nn.Flatten(), nn.Linear(48, 4)
    )
    model[2].weight.data *= 3e4
    model[4].weight.data /= 30
    return model.eval()


@pytest.mark.parametrize("start", [CUDA, "bfloat16"], ids=["activations", "weights"])
def test_a_custom_metric_on_a_convolutional_model(start, tmp_path):
    def metric(actual, expected):
        return (actual - expected).abs().max() / expected.abs().max()

    model, samples = loud(), [randn(2, 3, 8) * 30 for _ in range(3)]
    tvmcast.fit_policy(model, samples, 2e-3, start, metric).save(tmp_path / "fitted.json")
    policy = Policy.load(tmp_path / "fitted.json")
    assert policy.overrides and all(policy.reasons[pattern] for pattern, _ in policy.overrides)
    compiled = tvmcast.compile(model, (samples[0],), precision=tmp_path / "fitted.json")
    assert all(metric(compiled(x), model(x)) <= 2e-3 for x in samples)


def test_the_report_counts_what_happened():
    x = torch.tensor([[300.0, 1e-5, 1.0]])
    report = tvmcast.numerics(lambda x: (y := x.t() @ x) - y, (x,), precision=CUDA)
    product, difference = report.ops
    assert (product.infinities, product.underflows, product.largest, product.magnitude) == (
        1,
        1,
        300,
        9e4,
    )
    assert difference.nans == 1 and report.first_overflow is product


@pytest.mark.parametrize(
    ("samples", "budget", "message"),
    [
        ([], 1e-3, "at least one"),
        ([torch.full((2, 3, 8), math.nan)], 1e-3, "sample 0: .* not finite"),
        *(([randn(2, 3, 8)], bad, "a positive number") for bad in (0, -1, math.nan, "1e-3")),
        ([randn(2, 3, 8)], 1e-12, "even float32 misses the budget"),
    ],
)
def test_what_cannot_be_fitted_is_named(samples, budget, message):
    with pytest.raises(TvmcastError, match=message):
        tvmcast.fit_policy(loud(), samples, budget)


def test_the_command_line_fits_a_policy(tmp_path):
    source, fitted = tmp_path / "model.pt2", tmp_path / "fitted.json"
    torch.export.save(torch.export.export(loud(), (randn(2, 3, 8) * 30,)), source)
    assert (
        main(["fit-policy", str(source), "--max-error=2e-3", "--target=cuda", f"-o{fitted}"]) == 0
    )
    assert ("2:conv1d", "fp32") in Policy.load(fitted).overrides


class Steps(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Sequential(nn.Linear(16, 16), nn.Tanh())

    def forward(self, x):
        low = self.first(x)
        return low, low.tanh(), x.tanh(), low.softmax(-1), low.tan(), self.second(low)


@pytest.mark.parametrize(
    ("policy", "lows"),
    [
        (Policy.default("cuda", "bf16", "O0"), "------"),
        (Policy.default("cuda", "bf16", "OD"), "L-----"),
        (Policy.default("cuda", "bf16", "o1"), "LL---L"),
        (Policy.default("cuda", "bf16", "O2"), "LLL-LL"),
        (Policy.default("cuda", "bf16").override(fp32=["second.1"], low=["softmax"]), "LL-L--"),
        (Policy.default("cuda", "bf16").override(fp32=[":tanh", "second.0:linear"]), "L-----"),
    ],
)
@pytest.mark.filterwarnings("error::tvmcast.PolicyWarning")
@torch.no_grad()
def test_one_policy_means_the_same_at_every_entrance(policy, lows, device):
    def marks(results):
        return "".join("L" if torch.equal(y, y.bfloat16().to(y.dtype)) else "-" for y in results)

    torch._dynamo.reset()
    model, x = Steps().eval(), randn(4, 16)
    assert marks(tvmcast.compile(model, (x,), precision=policy)(x)) == lows
    assert marks(torch.compile(model, backend="tvmcast", options={"precision": policy})(x)) == lows
    with tvmcast.autocast(policy=policy):
        assert marks(on_host(model.to(device)(x.to(device)))) == lows


def test_a_name_that_matches_nothing_is_reported(device):
    model, x = Steps().eval(), randn(4, 16)
    for typo, run in {
        "secnd": lambda policy: tvmcast.compile(model, (x,), precision=policy),
        "secon": lambda p: torch.compile(model, backend="tvmcast", options={"precision": p})(x),
        "econd": lambda p: tvmcast.autocast(policy=p)(model.to(device).__call__)(x.to(device)),
    }.items():
        with pytest.warns(tvmcast.PolicyWarning, match=f"'{typo}' matches no .* is 'second'"):
            run(CUDA.override(fp32=[typo]))


def test_autocast_takes_torchs_arguments_and_names(device):
    x = torch.empty(2, 2, device=device)
    for args, dtype in [
        (("tvm", "bf16"), torch.bfloat16),
        ((), torch.float16),
        (("tvm", "half", False), x.dtype),
    ]:
        with tvmcast.autocast(*args):
            assert (x @ x).dtype == dtype
    with pytest.raises(TvmcastError, match="the policy's is float16"):
        tvmcast.autocast("tvm", "bfloat16", policy=CUDA)
    with pytest.raises(TvmcastError, match="the valid ones are O0, OD, O1, O2"):
        Policy.default("cuda", "float16", "O3")
