"""After `optimize` a module behaves as the module, whatever is changed and whoever changes it."""

import contextlib
import copy
import cProfile
import functools
import gc
import itertools
import logging
import pickle
import random
import signal
import sys
import time
import weakref

import differential_changes
import numpy as np
import peft
import pytest
import torch
import transformers
from checks import FIXTURES, SWEEP, assert_same, graphs_needed
from torch import nn, randn
from torch.nn import functional as F

import tvmcast
from tvmcast.compiler.frontends.torch.capture.reads import HasEffects, Reads
from tvmcast.compiler.jit import writes
from tvmcast.runtime.torch_compat import layouts

pytestmark = pytest.mark.filterwarnings("ignore::tvmcast.FallbackWarning")
RUN_IN_PYTORCH = ("hook", "global hook", "model.is_logging = v == 2", "model.norm.train(v == 2)")


@pytest.fixture(autouse=True)
def inference():
    tvmcast.metrics(reset=True)
    with torch.no_grad():
        yield


def fallbacks():
    return sum(tvmcast.metrics().fallbacks.values())


class Running(nn.Linear):
    """Runs `step(self, y)` on its product."""

    def __init__(self, step, **attributes):
        super().__init__(8, 8)
        vars(self.eval()).update(attributes, step=step)

    def forward(self, x):
        return self.step(self, super().forward(x))


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=32, num_hidden_layers=1, initializer_range=1.0, eos_token_id=None, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.filterwarnings("ignore::tvmcast.RecompileWarning")
@pytest.mark.parametrize("change", differential_changes.CHANGES)
def test_it_follows_a_change_and_the_way_back(change):
    steps = [(change, value, "block.linear.weight", 3) for value in (2.0, 1.0)]
    results = differential_changes.compare(steps)
    assert ("same, in PyTorch" in results) == (change in RUN_IN_PYTORCH)
    if change in differential_changes.WRITES and change != "unread":
        assert graphs_needed() == 1


@pytest.mark.filterwarnings("ignore::tvmcast.RecompileWarning")
@pytest.mark.parametrize("seed", range(40 if SWEEP else 4))
def test_it_follows_random_changes(seed):
    assert differential_changes.run(seed)[0] == "same"


def test_a_patched_function_of_pytorchs_is_seen(monkeypatch):
    model, x = tvmcast.optimize(nn.Sequential(nn.ReLU()).eval()), randn(3, 8)
    model(x)
    with monkeypatch.context() as patch:
        patch.setattr(F, "relu", lambda y, inplace: y.tanh())
        assert_same(model(x), x.tanh())
    assert_same(model(x), x.relu())
    assert (graphs_needed(), fallbacks()) == (2, 0)


def test_pytorchs_settings_and_a_tensors_attributes_are_seen():
    def step(self, y):
        scale = getattr(self.weight, "scale", 1)
        return y * scale + torch.is_grad_enabled(), torch.ones(1)

    model, x = tvmcast.optimize(Running(step)).requires_grad_(False), randn(3, 8)
    y = F.linear(x, model.weight, model.bias)
    model(x)
    model.weight.scale = 3
    assert_same(model(x)[0], y * 3)
    with torch.enable_grad():
        assert_same(model(x)[0], y * 3 + 1)
    torch.set_default_dtype(torch.float64)
    try:
        assert model(x)[1].dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_what_an_argument_holds_is_seen():
    class Taking(nn.Module):
        def forward(self, x, function, layer):
            return layer(function(x))

    model, x, gains, layer = tvmcast.optimize(Taking().eval()), randn(3, 8), [1], nn.Linear(8, 8)
    scale = lambda x: x * gains[0]  # noqa: E731
    model(x, scale, layer)
    gains[0], layer.bias.data[0] = 2, 9
    assert_same(model(x, scale, layer), layer(x * 2))
    assert not fallbacks()


def test_adapters_go_back_to_their_graphs():
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    eager = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8)), config, "a")
    eager.add_adapter("b", config)
    fast, x = tvmcast.optimize(copy.deepcopy(eager.eval())), randn(3, 8)
    for name in ["a", "b", None] * 2:
        with contextlib.ExitStack() as stack:
            for model in (fast, eager):
                model.set_adapter(name) if name else stack.enter_context(model.disable_adapter())
            assert_same(fast(x), eager(x))
    assert (graphs_needed(), fallbacks()) == (3, 0)


def counts(self, y):
    self.calls += 1
    return y


def counts_past_the_module(self, y):
    object.__setattr__(self, "calls", self.calls + 1)
    return y * self.calls


def counts_deep_inside(self, y):
    functools.reduce(lambda x, _: x[0], range(10), self.deep)[0] += 1
    return y


@pytest.mark.parametrize("step", [counts, counts_past_the_module, counts_deep_inside])
def test_bookkeeping_runs_once_for_each_call(step):
    deep = functools.reduce(lambda x, _: [x], range(10), [0])
    eager, x = Running(step, calls=0, deep=deep), randn(3, 8)
    fast = tvmcast.optimize(copy.deepcopy(eager))
    for _ in range(20):
        assert_same(fast(x), eager(x))
        assert (fast.calls, fast.deep) == (eager.calls, eager.deep)


def test_printing_clocks_and_draws_happen_on_each_call(capsys):
    x, numbers = randn(3, 8), itertools.count()
    printing = tvmcast.optimize(Running(lambda _, y: print(type(y).__name__) or y))
    [printing(x) for _ in range(3)]
    assert capsys.readouterr().out == "Tensor\n" * 3
    for draw in (time.perf_counter_ns, random.random, np.random.rand, lambda: next(numbers)):
        model = tvmcast.optimize(Running(lambda _, y, draw=draw: (y, draw())))
        assert len({model(x)[1] for _ in range(4)}) == 4


@pytest.mark.parametrize("where", ["attribute", "lru_cache"])
def test_a_cache_is_filled_by_pytorch_and_then_compiled_in(where):
    table = functools.cache(lambda: torch.arange(8.0))

    def step(self, y):
        if where == "attribute" and self.table is None:
            self.table = torch.arange(8.0)
        return y + (self.table if where == "attribute" else table())

    model, x = tvmcast.optimize(Running(step, table=None)), randn(3, 8)
    expected = F.linear(x, model.weight, model.bias) + torch.arange(8.0)
    assert_same([model(x) for _ in range(3)], [expected] * 3)
    assert fallbacks() == 1 and type(table()) is torch.Tensor


@pytest.mark.filterwarnings("ignore::tvmcast.RecompileWarning")
def test_a_setting_that_never_settles_stops_the_tracing_until_it_does():
    model, x = tvmcast.optimize(Running(lambda self, y: y * (self.gain > 0), gain=0)), randn(3, 8)
    for gain in range(1, 30):
        model.gain = gain
        model(x)
    assert graphs_needed() == 8
    [model(x) for _ in range(16)]
    tvmcast.metrics(reset=True)
    assert_same(model(x), F.linear(x, model.weight, model.bias))
    assert not fallbacks()


@pytest.mark.parametrize(
    "view", [torch.Tensor.numpy, np.from_dlpack, lambda x: np.from_dlpack(x.detach())]
)
@pytest.mark.parametrize("rows", [8, 4096, 2 * writes.MOST_EXPOSED // 32])
def test_a_write_through_an_earlier_view_is_seen(view, rows):
    model, ids = nn.Embedding(rows, 8).eval().requires_grad_(False), torch.tensor([1, 5])
    array = view(model.weight)
    tvmcast.optimize(model)(ids)
    array[5, 3] = 7
    assert model(ids)[1, 3] == 7
    assert fallbacks() == (2 if array.nbytes > writes.MOST_EXPOSED else 0)
    del array
    tvmcast.metrics(reset=True)
    assert model(ids)[1, 3] == 7 and not fallbacks()


def test_a_checkpoints_weights_are_watched_and_its_file_is_left_alone(tmp_path):
    rows, path = 2 * writes.MOST_EXPOSED // 32, tmp_path / "weights.pt"
    torch.save(nn.Embedding(rows, 8).state_dict(), path)
    model, ids, state = nn.Embedding(rows, 8).eval(), torch.tensor([5]), torch.load(path, mmap=True)
    model.load_state_dict(state, assign=True)
    tvmcast.optimize(model)(ids)
    state["weight"].data[5, 3] = 7
    assert model(ids)[0, 3] == 7 and not fallbacks()
    assert torch.load(path)["weight"][5, 3] != 7


def test_a_write_is_seen_by_every_graph_and_in_inference_mode():
    with torch.inference_mode():
        model = tvmcast.optimize(nn.Linear(8, 8).eval().requires_grad_(False))
        inputs = [randn(3, 8), randn(2, 3, 8)]
        for _ in range(2):
            expected = [F.linear(x, model.weight, model.bias) for x in inputs]
            assert_same([model(x) for x in inputs], expected)
            model.weight[2, 2] += 1
    assert (graphs_needed(), fallbacks()) == (2, 0)


def test_a_look_at_a_weight_does_not_prepare_it_again():
    model, x = tvmcast.optimize(nn.Linear(8, 8).eval()), randn(3, 8)
    model(x)
    (variant,) = model.forward._states.current().all
    prepared = variant.model()
    model.weight.numpy()
    assert variant.model() is prepared


def test_changes_during_generate_are_seen():
    def tokens(model):
        def steer(ids, scores):
            if ids.shape[1] == 6:
                model.lm_head.weight.data[3] = model.lm_head.weight.data[ids[0, -1]] * 3
            if ids.shape[1] == 9:
                model.model.layers[0].self_attn.scaling = -2.0
            return scores

        ids = torch.tensor([[3, 4, 5, 6]])
        options = {"output_logits": True, "return_dict_in_generate": True}
        return model.generate(ids, max_new_tokens=9, logits_processor=[steer], **options).logits

    fast = tvmcast.optimize(llama())
    assert_same(tokens(fast), tokens(llama()), slack=10)
    assert not fallbacks()
    assert_same(pickle.loads(pickle.dumps(fast)).state_dict(), fast.state_dict())


def test_learning_a_caches_layout_leaves_no_mark():
    class Counting(transformers.LlamaForCausalLM):
        def forward(self, input_ids, cache=None, **options):
            self.steps.add_(1)
            self.lengths.append(input_ids.shape[1])
            return super().forward(input_ids, cache=cache, **options)

    model = Counting(llama().config).eval()
    model.steps, model.lengths = nn.Buffer(torch.zeros(())), []
    tvmcast.optimize(model)(torch.tensor([[3, 4]]), cache=transformers.DynamicCache())
    assert (model.steps, model.lengths) == (1, [2])


def test_a_released_pickle_opens():
    model, x, expected = pickle.loads((FIXTURES / "v2-optimized.pickle").read_bytes())
    assert_same(model(x), expected)
    assert tvmcast.metrics().executions == 1


def test_memory_goes_with_the_model_and_with_replaced_weights():
    other, model = (tvmcast.optimize(nn.Linear(8, 8).eval()) for _ in range(2))
    other(randn(3, 8)), model(randn(3, 8))
    scratch = weakref.ref(model.forward._scratch)
    del model
    gc.collect()
    assert scratch() is None

    model, ids = tvmcast.optimize(nn.Embedding(1 << 21, 9).eval()), torch.tensor([1, 2])
    model(ids)
    old, model.weight = weakref.ref(model.weight), nn.Parameter(randn(4, 9))
    model(ids)
    gc.collect()
    assert old() is None


def test_a_profiler_goes_on_after_a_trace():
    with cProfile.Profile() as profile:
        before = sys.getprofile()
        tvmcast.optimize(nn.Linear(8, 8).eval())(randn(3, 8))
        assert sys.getprofile() is before
    assert profile.getstats()


def test_this_python_and_pytorch_have_the_layouts_that_make_guards_cheap():
    assert layouts._tensor_layout() and layouts._module_layout()
    assert layouts._dicts_have_versions() or sys.version_info >= (3, 12)


@pytest.mark.parametrize("change", [".data", "transposed", "model.gain = v", "class"])
def test_guards_hold_without_those_layouts(change, monkeypatch):
    monkeypatch.setattr(layouts, "_tensor_layout", lambda: None)
    monkeypatch.setattr(layouts, "_module_layout", lambda: None)
    monkeypatch.setattr(layouts, "_dicts_have_versions", lambda: False)
    assert differential_changes.compare([(change, 2.0, "words.weight", 3)]) == ["same"] * 2


def equals(self, y):
    return y * (1 + torch.equal(self.held, torch.ones(3)))


@pytest.mark.parametrize(
    ("step", "held", "change"),
    [
        (equals, torch.ones(3), lambda model: model.held.zero_()),
        (lambda m, y: y * m.held.tolist()[1], torch.ones(3), lambda m: m.held.fill_(2)),
        (
            lambda m, y: y * (1 + (m.bias.grad is None)),
            None,
            lambda m: setattr(m.bias, "grad", m.bias * 1),
        ),
        (
            lambda m, y: y * (1 + m.held.initial_seed() % 2),
            torch.Generator().manual_seed(0),
            lambda m: m.held.manual_seed(1),
        ),
        (
            lambda m, y: y * (1 + m.held.isEnabledFor(10)),
            logging.getLogger("live"),
            lambda m: m.held.setLevel(10),
        ),
    ],
)
def test_state_that_only_a_call_shows_is_seen(step, held, change):
    model, x = tvmcast.optimize(Running(step, held=held)), randn(3, 8)
    before = model(x)
    change(model)
    assert_same(model(x), step(model, F.linear(x, model.weight, model.bias)))
    assert not torch.equal(model(x), before)


class Lazy(dict):
    """As transformers' registries are, whose entries are imported when they are listed."""

    def keys(self):
        raise ImportError("an entry needs a package that is missing")

    items = values = __iter__ = keys


def test_a_dict_of_a_class_that_cannot_be_listed_is_guarded():
    model = tvmcast.optimize(Running(lambda m, y: y * m.held["gain"], held=Lazy(gain=2.0)))
    x = randn(3, 8)
    for gain in (2.0, 3.0):
        model.held["gain"] = gain
        assert_same(model(x), F.linear(x, model.weight, model.bias) * gain)
    assert not fallbacks()


def test_finalisers_and_signal_handlers_during_a_trace_are_not_the_models_effects():
    ran = set()

    def note(what, *_):
        time.time()
        ran.add(what)

    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            note("finaliser")

    reads, callbacks = Reads(refuses_effects=True), [*gc.callbacks, lambda *_: note("callback")]
    before = signal.signal(signal.SIGUSR1, functools.partial(note, "handler"))
    gc.callbacks.append(callbacks[-1])
    try:
        with reads.recording():
            Garbage()
            gc.collect()
            signal.raise_signal(signal.SIGUSR1)
        assert ran == {"finaliser", "callback", "handler"} and gc.callbacks == callbacks
        with pytest.raises(HasEffects, match="it calls time"), reads.recording():
            note("the model")
    finally:
        gc.callbacks.remove(callbacks[-1])
        signal.signal(signal.SIGUSR1, before)
