"""torch.compile's default backend, torch.func, flex_attention and events, on the device."""

import copy
import time

import pytest
import torch
from checks import assert_same, on_host
from torch import func, nn, randn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tvmcast

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def no_fallbacks(device):
    torch.compiler.reset()
    yield
    assert not tvmcast.metrics().fallbacks


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 3))


def compile_reasons():
    return [reason for reason, _, _ in tvmcast.metrics().compile_reasons]


def test_plain_torch_compile_trains_and_infers(device):
    def trained(model, x):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            return on_host([model(x), *model.parameters()])

    model, x = network(), randn(5, 4)
    actual = trained(torch.compile(copy.deepcopy(model).to(device)), x.to(device))
    assert_same(actual, trained(model, x))
    assert "torch.compile traced a new backward graph" in compile_reasons()


def test_inductor_keeps_only_the_graphs_that_are_off_the_device(device, monkeypatch):
    seen = []

    def inductor(graph, *_, **__):
        seen.append(graph)
        return graph.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", inductor)
    moved = torch.compile(lambda x: x.to(device) + 1, mode="max-autotune")
    assert moved(torch.ones(2)).tolist() == [2, 2] and not seen
    assert torch.compile(lambda x: x + 2)(torch.ones(2)).tolist() == [3, 3] and len(seen) == 1


TRANSFORMS = {
    "grad": lambda f, w, x: func.grad_and_value(f)(w, x),
    "vjp": lambda f, w, x: func.vjp(f, w, x)[1](x.new_tensor(2.0)),
    "jacrev": lambda f, w, x: func.jacrev(func.grad(f, 1), 1)(w, x[0]),
    "vmap of grad": lambda f, w, x: func.vmap(func.grad(f), (None, 0))(w, x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_reverse_mode_transforms_match_eager(name, device):
    model, x = network(), randn(5, 4)

    def loss(weights, x):
        return func.functional_call(model, weights, x).square().sum()

    def on(place):
        weights = {key: value.detach().to(place) for key, value in model.named_parameters()}
        return TRANSFORMS[name](loss, weights, x.to(place))

    assert_same(on_host(on(device)), on("cpu"))


def test_grad_goes_through_batch_norm_with_running_statistics(device):
    def on(place):
        model = nn.BatchNorm1d(4).eval().to(place)
        return func.grad(lambda x: model(x).square().sum())(x.to(place))

    x = randn(5, 4)
    assert_same(on(device).cpu(), on("cpu"))


@pytest.mark.parametrize("prepare", [lambda f: f, torch.compile], ids=["eager", "compiled"])
def test_flex_attention_and_its_gradients_match_masked_attention(prepare, device):
    leaves = [*(randn(1, 2, 6, 4) for _ in range(3)), randn(2)]
    *operands, slopes = ours = [x.to(device).requires_grad_() for x in leaves]
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 6, 6, device=device)
    actual = prepare(flex_attention)(
        *operands, lambda score, b, h, q, k: score + slopes[h] * (k - q), mask
    )
    theirs = [x.requires_grad_() for x in leaves]
    distance = torch.arange(6) - torch.arange(6)[:, None]
    bias = (theirs[3][:, None, None] * distance).masked_fill(distance > 0, -torch.inf)
    expected = F.scaled_dot_product_attention(*theirs[:3], bias)
    assert_same(
        on_host([actual, torch.autograd.grad(actual.square().sum(), ours)]),
        [expected, torch.autograd.grad(expected.square().sum(), theirs)],
    )


def test_flex_attention_follows_autocast(device):
    x = randn(1, 2, 6, 4)
    with torch.autocast("tvm", torch.bfloat16):
        actual = flex_attention(*[x.to(device)] * 3)
    assert_same(actual.cpu(), flex_attention(*[x.bfloat16()] * 3))


@pytest.mark.parametrize("kind", [lambda: torch.Event, lambda: torch.tvm.Event], ids=["any", "tvm"])
def test_timed_events_measure_the_work_between_them(kind, device):
    start, end = kind()(enable_timing=True), kind()(enable_timing=True)
    x, began = torch.ones(3).to(device), time.perf_counter()
    start.record()
    y = x + 1
    time.sleep(0.02)
    with pytest.raises(RuntimeError, match="and recorded"):
        start.elapsed_time(end)
    torch.accelerator.current_stream().record_event(end)
    assert tvmcast.metrics().executions == 1
    assert 20 <= start.elapsed_time(end) <= 1000 * (time.perf_counter() - began)
    assert isinstance(end, torch.Event) and end.query() and y.tolist() == [2, 2, 2]


def test_an_untimed_event_runs_nothing_and_has_no_time(device):
    event, y = torch.Event(), torch.ones(3, device=device) + 1
    event.record()
    assert "add" in str(tvmcast.pending(y))
    with pytest.raises(RuntimeError, match="enable_timing=True"):
        event.elapsed_time(event)
    torch.accelerator.current_stream().synchronize()
    assert tvmcast.metrics().executions == 1


def test_the_device_has_a_name_and_properties(device):
    properties = torch.tvm.get_device_properties(0)
    assert properties.name == torch.tvm.get_device_name(device)
    assert properties.name.startswith("tvm (llvm")
    assert properties.total_memory == torch.accelerator.get_memory_info()[1]
    assert torch.bfloat16 in torch.accelerator.get_device_capability()["supported_dtypes"]
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.tvm.get_device_name(1)


def test_the_device_keeps_its_first_name(device):
    assert tvmcast.device(name="tvm") == device
    with pytest.raises(RuntimeError, match="already named 'tvm'"):
        tvmcast.device(name="acme")
