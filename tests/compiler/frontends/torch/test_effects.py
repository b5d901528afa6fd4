"""State and effects are kept, or the model is refused by name. Bookkeeping is no obstacle."""

import copy
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from checks import assert_same, check, kernels
from torch import nn, randn
from torch.nn import functional as F

import tvmcast
from tvmcast import TvmcastError


class Holder(nn.Module):
    """Runs `step(self, x)`, with each kind of state at hand."""

    def __init__(self, step):
        super().__init__()
        self.register_buffer("total", torch.ones(3))
        self.register_buffer("other", torch.arange(3.0))
        self.weight, self.plain = nn.Parameter(torch.full((3,), 2.0)), torch.ones(3)
        self.pair, self.history = (torch.zeros(3), torch.ones(3)), []
        self.calls, self.cache, self.is_first, self.step = 0, None, True, step
        self.eval()

    def forward(self, x):
        return self.step(self, x) * 1


def rebinds_a_buffer(self, x):
    before, self.total = self.total, self.total * 0.5 + x
    return before


def rebinds_an_attribute(self, x):
    self.plain = self.plain + x
    return self.plain


def rebinds_a_tuple(self, x):
    self.pair = self.pair[1] + x, self.pair[0] * 2
    return self.pair[0]


def swaps_buffers(self, x):
    self.total, self.other = self.other, self.total + x
    return self.total


def writes_and_rebinds(self, x):
    self.total = self.total.add_(x) * 2
    self.other.add_(self.total)
    return self.other


def assigns_data(self, x):
    self.weight.data = self.weight.data * 0.5 + x
    self.total.data.add_(1)
    return self.weight + self.total


def counts(self, x):
    self.calls += 1
    self.history.append(x.mean())
    self.cache, self.total = x * 2, x.sin()
    self.other.add_(self.calls * 0)
    if self.calls % 1000 == 0:
        self.history.clear()
    return x + 1


def memoises_a_constant(self, x):
    if self.cache is None:
        self.cache = torch.arange(3.0) * self.weight
    return x + self.cache


KEPT = [rebinds_a_buffer, rebinds_an_attribute, rebinds_a_tuple, swaps_buffers, writes_and_rebinds]
KEPT += [assigns_data, counts, memoises_a_constant]


@pytest.mark.parametrize("step", KEPT)
@torch.no_grad()
def test_state_is_carried_through_calls_copies_and_files(step, tmp_path):
    model, inputs = Holder(step), randn(5, 3)
    compiled = tvmcast.compile(model, (inputs[0],))
    assert_same([compiled(x) for x in inputs[:2]], [model(x) for x in inputs[:2]])
    compiled.save(tmp_path / "model.tvmcast")
    loaded = tvmcast.load(tmp_path / "model.tvmcast")
    assert_same([compiled(inputs[2]), loaded(inputs[2])], [model(inputs[2])] * 2)
    copies = [
        f(each)
        for each in (compiled, loaded)
        for f in (copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)))
    ]
    expected = [model(x) for x in inputs[3:]]
    for each in (compiled, loaded, *copies):
        assert_same([each(x) for x in inputs[3:]], expected)


def test_bookkeeping_costs_no_kernel_and_leaves_the_model_alone():
    model = Holder(counts)
    assert len(kernels(tvmcast.compile(model, (randn(3),)))) == 1
    assert (model.calls, model.history, model.cache) == (0, [], None)


def uses_a_counter(self, x):
    self.calls += 1
    return x * self.calls


def warms_up(self, x):
    self.calls += 1
    return x * 2 if self.calls > 50 else x


def does_something_once(self, x):
    was_first, self.is_first = self.is_first, False
    return x + was_first


def remembers_an_input(self, x):
    self.cache = x if self.cache is None else self.cache
    return x - self.cache


def remembers_noise(self, x):
    self.cache = torch.rand(3) if self.cache is None else self.cache
    return x + self.cache


def grows_a_buffer(self, x):
    self.total = torch.cat([self.total, x])
    return self.total.sum()


def grows_a_list(self, x):
    self.history.append(x)
    return sum(self.history)


def binds_two_names(self, x):
    self.other = self.total.add_(x)
    return self.other


def reshapes_a_buffer(self, x):
    return self.total.unsqueeze_(0) + x


def reshapes_an_argument(self, x):
    return x.unsqueeze_(0)


def assigns_an_arguments_data(self, x):
    x.data = x * 2
    return x


def seeds_itself(self, x):
    torch.manual_seed(0)
    return x + torch.rand(3)


def forks_the_generator(self, x):
    with torch.random.fork_rng(devices=[]):
        noise = torch.rand(3)
    return noise - torch.rand(3)


REFUSED = {
    uses_a_counter: "'calls'",
    warms_up: "'calls'",
    does_something_once: "'is_first'",
    remembers_an_input: "'cache'",
    remembers_noise: "'cache'",
    grows_a_buffer: "'total'",
    grows_a_list: "'history'",
    binds_two_names: "binds 'other'",
    reshapes_a_buffer: "strides of 'total'",
    reshapes_an_argument: "strides of 'x'",
    assigns_an_arguments_data: r"x\.data",
    seeds_itself: "seed",
    forks_the_generator: "fork_rng",
    (lambda self, x: x * random.random()): "'random'",
}


@pytest.mark.parametrize("step", REFUSED)
def test_what_cannot_be_kept_is_named(step):
    x, model = randn(3), Holder(step)
    generator = torch.get_rng_state()
    with pytest.raises(TvmcastError, match=REFUSED[step]):
        tvmcast.compile(model, (x,))
    assert torch.equal(torch.get_rng_state(), generator) and model.calls == 0


def counts_in_an_array(array):
    array += 1
    return float(array[0])


def counts_in_its_class(instance):
    type(instance).calls += 1
    return instance.calls


@pytest.mark.parametrize(
    ("source", "draw"),
    [
        (np.zeros(2), counts_in_an_array),
        (itertools.count(), next),
        (random.Random(0), random.Random.random),
        (np.random.default_rng(0), np.random.Generator.random),
        (np.random.RandomState(0), np.random.RandomState.rand),
        (type("Counted", (), {"calls": 0})(), counts_in_its_class),
    ],
)
def test_a_source_of_changing_numbers_is_named_only_if_it_matters(source, draw):
    used = Holder(lambda self, x: x * draw(self.cache))
    unused = Holder(lambda self, x: (draw(self.cache), x + 1)[1])
    used.cache = unused.cache = source
    with pytest.raises(TvmcastError, match="'cache"):
        tvmcast.compile(used, (randn(3),))
    assert_same(tvmcast.compile(unused, (x := randn(3),))(x), x + 1)


def test_torch_compile_takes_a_number_from_random():
    chance = random.Random(0)
    scaled = torch.compile(lambda x: x * chance.random(), backend="tvmcast")
    assert_same(scaled(torch.ones(2)), torch.full((2,), random.Random(0).random()))


def test_state_in_a_closure_is_carried_or_named():
    total, calls = torch.zeros(3), 0

    def accumulate(x):
        nonlocal total
        total = total + x
        return total

    def count(x):
        nonlocal calls
        calls += 1
        return x * calls

    compiled = tvmcast.compile(accumulate, (randn(3),))
    assert [compiled(torch.ones(3))[0] for _ in range(3)] == [1, 2, 3] and not total.any()
    with pytest.raises(TvmcastError, match="'calls'"):
        tvmcast.compile(count, (randn(3),))


def test_tensors_that_share_memory_are_named_if_one_is_written():
    model = Holder(lambda self, x: self.total.add_(x) + self.plain.sum())
    model.plain = model.total[1:]
    with pytest.raises(
        TvmcastError, match=r"'(total|plain)', which shares memory with '(plain|total)'"
    ):
        tvmcast.compile(model, (randn(3),))


@pytest.mark.parametrize("layer", [nn.Dropout(0.4).eval(), nn.Dropout(0), nn.AlphaDropout().eval()])
def test_a_dropout_that_drops_nothing_returns_its_input(layer):
    def model(x):
        hidden = x * 2
        layer(hidden).add_(1)
        return hidden

    torch._dynamo.reset()
    x = randn(4)
    for compiled in (tvmcast.compile(model, (x,)), torch.compile(model, backend="tvmcast")):
        assert_same(compiled(x), x * 2 + 1)


def test_autograd_notices_what_a_loaded_model_writes(tmp_path):
    def model(cache, x):
        return cache.index_copy_(0, torch.tensor([1]), F.relu(x, inplace=True)).sum()

    tvmcast.compile(model, (randn(3), randn(1))).save(tmp_path / "model.tvmcast")
    cache, x = randn(3), randn(1)
    tvmcast.load(tmp_path / "model.tvmcast")(cache, x)
    assert cache._version > 0 and x._version > 0


class Residual(nn.Module):
    def __init__(self, keeps_view):
        super().__init__()
        self.conv, self.norm, self.keeps_view = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), keeps_view

    def forward(self, x):
        y = self.norm(self.conv(x))
        view = y[0] if self.keeps_view else x[0]
        y += x
        return y.relu_(), view * 2


@pytest.mark.parametrize("keeps_view", [False, True])
def test_an_op_in_place_keeps_its_name(keeps_view):
    compiled = check(Residual(keeps_view), torch.randn(2, 3, 4, 4))
    assert {"batch_norm", "add_", "relu_"} <= {op.origin.op for op in compiled.explain().ops}
