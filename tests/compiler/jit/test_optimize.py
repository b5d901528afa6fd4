"""`optimize`: the model stays itself, and never answers from a stale graph."""

import collections
import copy
import inspect
import io
import threading

import pytest
import torch
from checks import assert_same, graphs_needed
from torch import nn, randn

import tvmcast
from tvmcast.compiler.jit import variants

pytestmark = pytest.mark.filterwarnings("ignore::tvmcast.FallbackWarning")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.gain = nn.Linear(32, 32), nn.Linear(32, 4), 2.0

    def forward(self, x, shift=None):
        """The model's own words."""
        y = self.second(self.first(x).relu()) * self.gain
        return y if shift is None else y + shift

    def describe(self):
        return "a net"


@pytest.fixture(autouse=True)
def inference():
    tvmcast.metrics(reset=True)
    with torch.no_grad():
        yield


def agrees(model, *args, **kwargs):
    """Compares a call with the class's own `forward`, and gives the fallbacks that it made."""
    before = collections.Counter(tvmcast.metrics().fallbacks)
    actual = model(*args, **kwargs)
    fallbacks = collections.Counter(tvmcast.metrics().fallbacks) - before
    plain = copy.deepcopy(model)
    for module in plain.modules():
        vars(module).pop("forward", None)
    assert_same(actual, plain(*args, **kwargs))
    return dict(fallbacks)


def test_the_model_stays_itself():
    model = Net().eval()
    keys, signature = list(model.state_dict()), inspect.signature(model.forward)
    assert tvmcast.optimize(model) is model
    assert (type(model), model.describe(), list(model.state_dict())) == (Net, "a net", keys)
    assert inspect.signature(model.forward) == signature
    with pytest.raises(ValueError, match="expected a Module, got function"):
        tvmcast.optimize(agrees)


def test_batch_and_sequence_vary_from_the_first_call_and_keywords_come_and_go():
    model = tvmcast.optimize(Net().eval())
    for batch, length in [(1, 1), (3, 7), (1, 50), (8, 1), (0, 4)]:
        assert not agrees(model, randn(batch, length, 32))
        assert not agrees(model, x=randn(batch, length, 32), shift=None)
    assert graphs_needed() == 1
    for batch in (2, 5, 1):
        assert not agrees(model, randn(batch, 3, 32), shift=randn(batch, 3, 4))
        assert not agrees(model, randn(batch, 3, 32))
    assert graphs_needed() == 2
    assert not agrees(model, randn(4, 3, 32), randn(1, 1, 4))


def test_a_size_that_changes_becomes_symbolic():
    model = tvmcast.optimize(nn.Conv2d(3, 4, 3).eval())
    for side in (8, 10, 13, 20, 9):
        assert not agrees(model, randn(2, 3, side, side))
    assert graphs_needed() == 2


def replace_row(model):
    weight = model.first.weight.clone()
    weight[3] += 1
    model.first.weight = nn.Parameter(weight)


CHANGES = {
    "load_state_dict": (lambda m: m.load_state_dict(Net().state_dict()), 0),
    "one element": (lambda m: m.first.weight[0, 0].add_(5), 0),
    "through .data": (lambda m: m.second.weight.data.mul_(2), 0),
    "assign=True": (lambda m: m.load_state_dict(Net().state_dict(), assign=True), 1),
    "a new parameter": (replace_row, 1),
    "a new module": (lambda m: setattr(m, "second", nn.Linear(32, 4).eval()), 1),
    "an attribute": (lambda m: setattr(m, "gain", 3.0), 1),
    "an attribute that is not read": (lambda m: setattr(m, "note", "x"), 0),
    "train and back": (lambda m: m.train().eval(), 0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_it_follows_a_change(name):
    (change, traces), model, x = CHANGES[name], tvmcast.optimize(Net().eval()), randn(3, 32)
    model(x)
    change(model)
    assert not agrees(model, x)
    assert graphs_needed() == 1 + traces


def test_to_changes_the_dtype_or_hands_the_model_back():
    model, x = tvmcast.optimize(Net().eval()), randn(3, 32)
    model(x)
    assert not agrees(model.to(torch.float64), x.double())
    assert model.to("meta")(x.double().to("meta")).is_meta
    assert tvmcast.metrics().fallbacks == {"Net.forward": 1}


def test_training_and_gradients_run_in_pytorch_and_their_updates_are_seen():
    model, x = tvmcast.optimize(Net().eval(), "float32"), randn(3, 32)
    before, optimizer = model(x), torch.optim.SGD(model.parameters(), lr=0.1)
    with torch.enable_grad():
        for mode in (False, True):
            model.train(mode)(x).sum().backward()
            optimizer.step()
        model.eval().requires_grad_(False)
        assert model(x.clone().requires_grad_()).requires_grad
        assert tvmcast.metrics().fallbacks == {"Net.forward": 3}
        assert not agrees(model, x)
    assert graphs_needed() == 1 and not torch.allclose(model(x), before)
    with torch.autocast("cpu", torch.bfloat16):
        assert agrees(model, x) == {"Net.forward": 1}


def test_copies_are_optimised_and_apart():
    model, x, file = tvmcast.optimize(Net().eval()), randn(3, 32), io.BytesIO()
    expected = model(x)
    torch.save(model, file)
    for other in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        other.second.bias.add_(1)
        assert_same(other(x), expected + 2)
    assert_same(model(x), expected)
    assert tvmcast.metrics().executions == 4


class Branching(Net):
    def __init__(self):
        super().__init__()
        self.rest = nn.ModuleList([nn.Linear(32, 32)])

    def forward(self, x):
        return self.first(x) if x.sum() > 0 else self.rest[0](x)


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(32))

    def forward(self, x):
        return self.first(x) + self.total.add_(1)


def test_what_is_not_one_graph_runs_in_counted_modules():
    model, x = tvmcast.optimize(Branching().eval()), randn(3, 32).abs()
    for given in (x, -x, -x):
        assert agrees(model, given) == {"Branching.forward": 1}
    assert (graphs_needed(), tvmcast.metrics().executions) == (2, 3)
    tvmcast.set_strict(True)
    try:
        with pytest.raises(tvmcast.UnsupportedOpError, match="depends on a tensor's values"):
            model(x)
    finally:
        tvmcast.set_strict(False)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


@pytest.mark.parametrize(
    ("function", "fallbacks", "is_retried"),
    [
        (lambda x, edges: x.digamma(), {"Calling.forward": 1}, False),
        (lambda x, edges: x[x > 1], {"Calling.forward": 1}, False),
        (lambda x, edges: torch.bucketize(x, edges).digamma(), {"Calling.forward": 1}, False),
        (torch.bucketize, {}, True),
    ],
    ids=["no lowering", "a size from values", "one of each", "needs a fixed size"],
)
def test_other_shapes_are_tried_only_if_they_could_help(
    function, fallbacks, is_retried, monkeypatch
):
    traces, stock = [], variants.Traced
    monkeypatch.setattr(variants, "Traced", lambda *args: traces.append(None) or stock(*args))
    model = tvmcast.optimize(Calling(function).eval())
    assert agrees(model, randn(3, 5).abs() + 0.5, torch.arange(4.0)) == fallbacks
    assert (len(traces) > 1) == is_retried


def test_a_policy_names_inner_modules_from_the_whole_model():
    policy = tvmcast.Policy.default("llvm", "int4").override(fp32=["rest.0"])
    model, x = Branching().eval(), randn(3, 32).abs()
    rough, exact = model(x), model(-x)
    assert_same(tvmcast.optimize(model, policy)(-x), exact)
    assert 1e-2 < (model(x) - rough).norm() / rough.norm() < 0.2


def test_buffers_and_hooks_have_their_effects():
    counting, hooked, seen = tvmcast.optimize(Counting().eval()), tvmcast.optimize(Net().eval()), []
    hooked(randn(3, 32))
    hooked.first.register_forward_hook(lambda _, args, output: seen.append(output.shape))
    for _ in range(2):
        counting(randn(3, 32))
        hooked(randn(3, 32))
    assert counting.total.tolist() == [2] * 32 and seen == [(3, 32)] * 2


@pytest.mark.parametrize("kind", [dict, collections.UserDict])
def test_a_model_may_add_to_the_mapping_that_it_is_given(kind):
    class Stage(Net):
        def forward(self, features):
            features["y"] = self.first(features["x"]) + features.pop("shift")
            return features

    model, x = tvmcast.optimize(Stage().eval()), randn(3, 32)
    features = kind(x=x, shift=x + 1, modality="text")
    assert model(features) is features and features["x"] is x
    assert_same(dict(features), {"x": x, "modality": "text", "y": model.first(x) + (x + 1)})
    assert not tvmcast.metrics().fallbacks


def test_bad_input_gets_pytorchs_error_and_spoils_nothing():
    model = tvmcast.optimize(Net().eval())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(randn(3, 5))
    assert not agrees(model, randn(3, 32))


def test_a_number_that_keeps_changing_stops_the_compiling(monkeypatch):
    # Each line warns once in a process, and other tests call from the same one.
    monkeypatch.setattr("tvmcast.runtime.core.metrics._warned", set())
    model, x = tvmcast.optimize(Net().eval()), randn(3, 32)
    with pytest.warns(tvmcast.RecompileWarning):
        for shift in range(20):
            agrees(model, x, shift)
    assert graphs_needed() == 16 + 2


def test_threads_share_one_graph():
    model, x, results = Net().eval(), randn(3, 32), []
    expected = model(x)
    tvmcast.optimize(model)
    call = torch.no_grad()(lambda: results.append(model(x)))
    threads = [threading.Thread(target=call) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_same(results, [expected] * 4)
    assert graphs_needed() == 1


def test_other_tracers_see_the_models_own_forward():
    model, x = tvmcast.optimize(Net().eval()), randn(3, 32)
    expected = model(x)
    assert_same(tvmcast.compile(model, (x,))(x), expected)
    assert_same(torch.export.export(model, (x,)).module()(x), expected)
    assert_same(torch.compile(model, backend="eager")(x), expected)
    assert_same(torch.vmap(model)(x), expected)
