"""Each op means what it means in PyTorch, at the edges too."""

import math
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from checks import assert_same, check
from torch import nn, randn, tensor
from torch.nn import functional as F

import tvmcast

NAN, INF = math.nan, math.inf
torch.manual_seed(0)
EDGES = tensor([NAN, -INF, INF, -0.0, 0.0, -1.5, 2.5, 1e-40, 3e38])
SIGNED = tensor([-7, 7, -7, 7, 0, -6]), tensor([2, -2, -2, 2, -3, 3])
FLAGS = tensor([True, True, False, False]), tensor([True, False, True, False])


def written(x):
    y = x.clone()
    y[1:, ::2] += 1
    y[0].zero_()
    y.t()[1] = 7
    y[y < -1] = 0.5
    return y.relu_()


def rotated(x, angles):
    pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)


CASES = {
    "true division of integers": (lambda x: x / 2, tensor([3, 4, 5])),
    "floor division": (lambda a, b: (a // b, a.float() // b), *SIGNED),
    "trunc division": (lambda a, b: torch.div(a, b, rounding_mode="trunc"), *SIGNED),
    "remainders": (lambda a, b: (a % b, a.fmod(b), a.float() % b), *SIGNED),
    "relu of NaN": (torch.relu, EDGES),
    "extrema of NaN": (lambda x: (x.maximum(x.flip(0)), x.minimum(x.flip(0)), x.max()), EDGES),
    "clamp of NaN": (lambda x: x.clamp(-1, 1), EDGES),
    "no algebra on NaN": (lambda x: (x * 0, x - x, x == x, x / x), EDGES),
    "argmax of NaN": (lambda x: (x.argmax(), x.flip(0).argmin(), x.sort().values), EDGES),
    "bool comparisons": (lambda a, b: (a == b, a != b, a < b, a + b, a * b, ~a), *FLAGS),
    "bool sums": (lambda a: (a.sum(), a.cumsum(0), a.any(), a.all()), FLAGS[0]),
    "promotion": (lambda a, b: (a + b, a * 1.5, b + b[0].double()), SIGNED[0], randn(6).half()),
    "integer wrap": (lambda x: (x + 100, x * x, -x), tensor([100, -128, 127], dtype=torch.int8)),
    "float64": (lambda x: (x @ x.t()).softmax(-1).log().erf(), randn(5, 9).double()),
    "None in the output": (lambda x: (x + 1, None), randn(3)),
    "constants in the output": (lambda x: {"x": x, "name": "a", "n": x.shape[0]}, randn(3)),
    "0-dim": (lambda x: (x.sum(), x.softmax(0), x * x, x[None]), tensor(2.5)),
    "empty": (lambda x: (x.sum(0), x.sum(1), x.mean(), torch.cat([x, x]), x.t() @ x), randn(0, 3)),
    "negative indices": (lambda x, i: (x[i], x[:, -1], x[-2:]), randn(4, 3), tensor([-1, 0, -4])),
    "writes through views": (written, randn(4, 6)),
    "masks": (lambda x: x.masked_fill(x > 0, -INF).softmax(-1), randn(9, 2)),
    "repeated scatter": (lambda x, i: x.index_add(0, i, x), randn(3, 5), tensor([1, 1, 0])),
    "a value read as a number": (lambda x: x * x.max().item(), randn(4)),
    "circular padding": (lambda x: F.pad(x, (1, 2, 2, 0), mode="circular"), randn(1, 2, 4, 5)),
    "complex rotary positions": (rotated, randn(2, 5, 8), randn(5, 4)),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_eager(case):
    check(*CASES[case])


@pytest.mark.parametrize("length", [1, 5, 40])
@pytest.mark.parametrize("fill", [None, -INF, torch.finfo().min])
def test_attention_with_a_fully_masked_row(length, fill):
    visible = torch.rand(2, 1, length, length) > 0.3
    visible[0, 0, 0] = False
    mask = visible if fill is None else torch.zeros(visible.shape).masked_fill(~visible, fill)
    operands = [randn(2, 3, length, 8) for _ in range(3)]
    check(F.scaled_dot_product_attention, *operands, mask)
    check(lambda q, k, v, m: (q @ k.mT * 0.3 + m).softmax(-1) @ v, *operands, mask.float())


def test_batch_size_zero():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 2)
    check(nn.Sequential(*layers), randn(0, 3, 8, 8))
    check(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), randn(0, 5, 16))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", randn(3), persistent=False)
        self.register_buffer("calls", torch.zeros(()))
        self.plain = randn(3)

    def forward(self, x):
        self.calls += 1
        return x * self.plain + self.offset + self.calls


def test_buffers_are_read_and_carried_between_calls():
    model, x = Stateful().eval(), randn(3)
    compiled = tvmcast.compile(model, (x,))
    results = [compiled(x) for _ in range(3)]
    assert model.calls == 0
    assert_same(results, [model(x) for _ in range(3)])


def test_an_argument_that_is_written_to_changes():
    x, array = torch.ones(2, 3), np.ones((2, 3), np.float32)
    compiled = tvmcast.compile(lambda x: x.mul_(2).sum(), (x,))
    assert (compiled(x), compiled(x), compiled(array)) == (12, 24, 12)
    assert (x == 4).all() and (array == 2).all()


def test_a_write_to_an_argument_that_overlaps_another_is_refused():
    compiled = tvmcast.compile(lambda a, b: a.add_(1) + b, (randn(3), randn(3)))
    x = torch.zeros(6)
    for a, b in ((x[:3], x[:3]), (x[2:5], x[:3]), (x[::2], x[3:])):
        with pytest.raises(tvmcast.TvmcastError, match="'a' shares memory with 'b'"):
            compiled(a, b)
    assert not x.any()
    assert compiled(x[:3], x[3:]).tolist() == [1, 1, 1]


def test_one_tensor_as_two_examples_stays_two_arguments():
    x, y = randn(3), randn(3)
    assert_same(tvmcast.compile(lambda a, b: a - 2 * b, (x, x))(x, y), x - 2 * y)


def test_nested_arguments_and_keywords():
    Pair = namedtuple("Pair", "low high")

    def model(batch, scale=2.0, *, bias):
        total = batch["a"] * scale + batch["b"][1] + bias
        return OrderedDict(pair=Pair(total.min(), total.max()), rest=[batch["b"][0]])

    batch, bias = {"a": randn(3), "b": [randn(2), randn(3)]}, randn(3)
    compiled = tvmcast.compile(model, (batch, 3.0), {"bias": bias})
    assert_same(compiled(bias=bias, scale=3.0, batch=batch), model(batch, 3.0, bias=bias))


def test_numpy_in_gives_numpy_out():
    model, x = nn.Linear(4, 2).eval(), np.ones((4, 3), np.float32).T
    result = tvmcast.compile(model, (x,))(x)
    assert isinstance(result, np.ndarray)
    assert_same(torch.from_numpy(result), model(torch.from_numpy(x)))


def test_exported_program():
    model, x = nn.Sequential(nn.Linear(4, 2), nn.ReLU()).eval(), randn(3, 4)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("n")},))
    before, other = str(program), randn(7, 4)
    assert_same(tvmcast.compile(program, (x,))(other), model(other))
    assert str(program) == before


def test_weights_are_a_snapshot():
    model, x = nn.Linear(4, 4).eval(), randn(2, 4)
    compiled, expected = tvmcast.compile(model, (x,)), model(x)
    model.weight.data.zero_()
    model.bias.data.zero_()
    assert_same(compiled(x), expected)


def test_inference_mode_and_an_outer_autocast_change_nothing():
    model, x = nn.Linear(4, 4).eval(), randn(2, 4)
    with torch.inference_mode(), torch.autocast("cpu"):
        result = tvmcast.compile(model, (x,))(x)
    assert_same(result, model(x))


def test_dropout_is_fresh_on_each_call_and_follows_the_seed():
    x = torch.ones(10_000)
    compiled = tvmcast.compile(lambda x: F.dropout(x, 0.25), (x,))
    torch.manual_seed(1)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x), first) and not torch.equal(first, second)
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert first.mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize(
    "shape", [(1, 2, 9), (1, 2, 9, 7), (1, 2, 41, 37), (1, 5, 41, 37), (1, 5, 9, 7, 3)]
)
def test_a_fractional_factor_picks_eagers_pixels(shape, mode):
    """Whether eager rounds a factor to 1 or 2 depends on which of its kernels runs."""
    x = randn(shape).movedim(1, -1).contiguous().movedim(-1, 1)
    factors = 2 + 0.9 / shape[2], 1 + 0.9 / shape[2], 0.45
    check(lambda x: [F.interpolate(x, scale_factor=f, mode=mode) for f in factors], x)


@pytest.mark.parametrize(
    "model",
    [
        torch.bernoulli,
        lambda p: torch.empty(2).bernoulli_(p),
        lambda p: torch.normal(torch.zeros(2), p),
        lambda p: F.binary_cross_entropy(p, torch.ones(2)),
    ],
)
@pytest.mark.parametrize("bad", [-0.5, NAN])
def test_an_impossible_probability_raises(model, bad):
    compiled = tvmcast.compile(lambda p: model(p), (tensor([0.0, 1.0]),))
    assert compiled(tensor([0.0, 1.0])).isfinite().all()
    for run in (model, compiled):
        with pytest.raises(RuntimeError):
            run(tensor([0.5, bad]))


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_model_is_refused_as_such():
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.ReLU(), nn.LSTM(4, 4)).eval())
    with pytest.raises(tvmcast.UnsupportedOpError, match="is quantised \\('1"):
        tvmcast.compile(model, (randn(2, 4),))
