"""When the device runs its work, what it compiles, and what it reports."""

import copy
import inspect
import warnings

import pytest
import torch
import transformers
from checks import assert_same, graphs_needed, run_script, slow
from models import pretrained, tokens
from torch import nn, randn

import tvmcast
from tvmcast.runtime.device import graph_cache, trace


def test_work_waits_for_a_read_and_says_why_it_ran(device):
    y = (torch.ones(3, device=device) * 2).sum()
    assert tvmcast.metrics().executions == 0
    assert y.item() == 6
    line = inspect.currentframe().f_lineno - 1
    report = tvmcast.metrics()
    assert report.executions == 1 and report.sync_reasons == (("a value was read", __file__, line),)
    assert f"{__file__}:{line}" in repr(report)


def test_changing_numbers_and_offsets_compile_once(device):
    data = randn(40, 3)
    ours = data.to(device)
    for step in range(8):
        actual, expected = (
            (x[step * 5 :][:5] * (step / 4)).clamp(max=step).add(step, alpha=-0.5 * step)
            for x in (ours, data)
        )
        assert_same(actual.cpu(), expected)
    assert graphs_needed() <= 1


@slow
def test_the_hash_tells_wiring_and_scalars_apart_in_every_process():
    script = """
        import torch, tvmcast
        device = tvmcast.device()
        from tvmcast.runtime.device import lowering_context, storage
        a, b = torch.ones(2).to(device), torch.ones(2).to(device)
        n = torch.ones(2, dtype=torch.int64).to(device)
        results = [a - b, a - a, (a - b) - a, (a - b) - b, n + 1, n + 1.0, n + True]
        results += [a.pow(x) for x in (1, 1.0, True, 0.0, -0.0)]
        graphs = [lowering_context.LoweringContext([storage.read(x)]) for x in results]
        print(*(graph.hash().hex() for graph in graphs))
    """
    hashes = run_script(script).split()
    assert len(set(hashes)) == 12 and hashes == run_script(script).split()


def test_a_loop_that_never_reads_is_cut_into_equal_graphs(device, monkeypatch):
    monkeypatch.setattr(trace, "MOST_OPS", 50)
    total = torch.zeros(4, device=device)
    for step in range(300):
        total = (total + step).neg().neg()
    assert tvmcast.metrics().executions >= 10 and graphs_needed() <= 3
    assert total.tolist() == [sum(range(300))] * 4


def test_the_cache_is_bounded(device, monkeypatch):
    monkeypatch.setattr(graph_cache, "CAPACITY", 2)
    x = torch.ones(13).to(device)
    for op in (torch.sin, torch.cos, torch.tan, torch.sin):
        op(x).cpu()
    assert graphs_needed() == 4


def test_a_growing_length_stops_compiling(device):
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    ours = copy.deepcopy(model).to(device)
    for length in (*range(11, 30, 2), 3, 64):
        x = randn(2, length, 8)
        with torch.no_grad():
            assert_same(ours(x.to(device))[:, 1:].cpu(), model(x)[:, 1:])
    assert graphs_needed() <= 3


def test_a_loop_that_keeps_recompiling_is_warned_of(device):
    x = torch.ones(3).to(device)
    with pytest.warns(tvmcast.RecompileWarning, match="arguments of pow") as caught:
        for power in range(5, 15):
            x.pow(power).cpu()
    assert len(caught) == 1 and caught[0].filename == __file__


def test_prepared_weights_follow_every_change(device):
    model, x = nn.Linear(20, 30).to(device).requires_grad_(False), randn(4, 20)
    for change in (lambda w: w, lambda w: w.mul_(2), lambda w: w.data.copy_(randn(30, 20))):
        change(model.weight)
        tvmcast.sync()
        expected = x @ model.weight.cpu().t() + model.bias.cpu()
        assert_same(model(x.to(device)).cpu(), expected)


def test_a_fallback_warns_once_is_counted_and_can_be_refused(device):
    x = randn(5, 5)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert_same(x.to(device).matrix_exp().cpu(), x.matrix_exp())
    assert [(w.category, w.filename) for w in caught] == [(tvmcast.FallbackWarning, __file__)]
    assert tvmcast.metrics().fallbacks == {"aten.linalg_matrix_exp.default": 3}
    tvmcast.set_strict(True)
    try:
        with pytest.raises(tvmcast.UnsupportedOpError, match="matrix_exp"):
            x.to(device).matrix_exp()
    finally:
        tvmcast.set_strict(False)


@slow
def test_generation_gives_the_cpus_tokens_and_stops_compiling(device, download):
    name = "distilbert/distilgpt2"
    model, ids = download(pretrained, transformers.AutoModelForCausalLM, name), tokens(name, 6)[0]

    def generate(count, **options):
        lengths = {"max_new_tokens": count, "min_new_tokens": count}
        return model.generate(ids.to(model.device), do_sample=False, **lengths, **options).cpu()

    expected = generate(64)
    model.to(device).train().eval()
    assert torch.equal(generate(12), expected[:, :18])
    needed = []
    for count in (8, 64):
        tvmcast.metrics(reset=True)
        assert torch.equal(generate(count, cache_implementation="static"), expected[:, : 6 + count])
        needed.append(graphs_needed())
    assert needed[1] <= needed[0] and not tvmcast.metrics().fallbacks


def test_an_op_is_named_by_the_model_that_ran_it(device):
    layer, x = nn.ReLU(), torch.ones(2).to(device)
    inner = nn.Sequential(nn.Identity(), layer)
    for model, path in ((inner, "1"), (inner, "1"), (nn.Sequential(inner), "0.1"), (inner, "1")):
        assert f"in module '{path}' at {__file__}" in repr(tvmcast.pending(model(x)))


def test_batch_norm_sees_new_statistics_and_checks_them(device):
    model, x = nn.BatchNorm1d(5), randn(6, 5)
    ours = copy.deepcopy(model).to(device)
    with torch.no_grad():
        for is_training in (False, True, False):
            assert_same(ours.train(is_training)(x.to(device)).cpu(), model.train(is_training)(x))
        one = torch.ones(1).to(device)
        with pytest.raises(RuntimeError, match="should contain 5 elements"):
            torch.nn.functional.batch_norm(x.to(device), one, one)


def test_a_number_that_turns_from_int_to_float_compiles_nothing(device):
    def step(place, number):
        weight = torch.nn.Parameter(torch.arange(3.0).to(place))
        loss = (weight.clamp(max=number) * weight).sum() * number + (weight > number).sum()
        loss.backward()
        with torch.no_grad():
            weight.sub_(weight.grad, alpha=number)
        torch.optim.SGD([weight], lr=number).step()
        return weight.detach().cpu()

    for number in (1, 0.5, 3):
        assert_same(step(device, number), step("cpu", number))
        assert graphs_needed() == 1
    # Integers keep all their digits.
    assert (torch.tensor(2**60).to(device) + 1).item() == 2**60 + 1
