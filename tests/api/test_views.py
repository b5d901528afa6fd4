"""The reports, as text and in a browser."""

import dataclasses
import functools
import json
import re
from collections import OrderedDict
from xml.etree import ElementTree

import models
import pytest
import torch
import transformers
from checks import SWEEP, in_sweep
from generators import CAUSAL, seeded
from torch import nn, randn

import tvmcast
from tvmcast.cli.commands import main

ODD_NAME = "<img src=x onerror=alert(1)>"
POLICY = tvmcast.Policy.default("cuda", "float16").override(fp32=[ODD_NAME])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, 16), nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(x + self.linear(x).relu())  # <b>not bold</b>


@pytest.fixture(scope="module")
def views():
    model, x = nn.Sequential(nn.Sequential(*(Block() for _ in range(12)))), randn(4, 16)
    model.add_module(ODD_NAME, nn.Linear(16, 8))
    compiled = tvmcast.compile(model.eval(), (x,), precision=POLICY)
    return {
        "model": compiled,
        "policy": POLICY,
        "explain": compiled.explain(),
        "line": compiled.explain().at(Block.forward.__code__.co_firstlineno + 1, "test_views.py"),
        "passes": compiled.passes(),
        "graph": compiled.graph(),
        "profile": compiled.profile(x),
        "timed graph": compiled.graph(),
        "numerics": tvmcast.numerics(model, (x,), precision=POLICY),
        "pending": tvmcast.pending(model.to(tvmcast.device())(x.to("tvm"))),
    }


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_every_view_draws_and_names_stay_text(views, show, theme):
    for name, view in views.items():
        page = show(view, theme)
        assert page.locator(".tvmcast").bounding_box()["height"] > 15 and repr(view)
        assert not page.locator("img, script, link, code b").count()
        assert (ODD_NAME in page.text_content(".tvmcast")) != (name in ("model", "line")), name


def test_the_explanation_folds_and_leads_to_the_code(views, show):
    page = show(views["explain"])
    assert (
        page.locator("b", has_text="0 to 11").count() == 1
        and page.get_by_text("(12 alike)").is_visible()
    )
    assert not page.get_by_text("on the low list").is_visible()
    page.locator("b", has_text="0 to 11").click()
    page.locator("b", has_text="linear").click()
    op = page.locator("details[open] details[open] details[open] > details").first
    assert op.locator(".cast").is_visible() and op.locator(".float16").is_visible()
    op.locator("summary").first.click()
    assert page.get_by_text("on the low list").is_visible()
    op.get_by_text("gemm").first.click()
    tir, machine_code = op.locator("details[open] pre").all_inner_texts()
    assert tir.splitlines()[1].startswith("while") and "fmuladd" in tir and "T." not in tir
    assert re.search("fma|fmla", machine_code)
    assert "[4, 16]" in op.locator("summary").first.inner_text()


def test_the_inner_loop_is_the_product_and_not_its_epilogue():
    def layer(x, weight):
        return nn.functional.gelu(x @ weight)

    line = tvmcast.compile(layer, (randn(64, 384), randn(384, 96))).explain()
    (code,) = (
        x
        for name, x in line.at(layer.__code__.co_firstlineno + 1).kernels.items()
        if "gemm" in name
    )
    (_, tir), (_, machine_code) = code.loops()
    assert "< 384" in tir.splitlines()[1]
    _, label, *body = machine_code.splitlines()
    assert label.endswith(":") and (label[:-1] in body[-1] or len(body) == 47)
    assert sum(bool(re.search("fmadd231|fmla", x)) for x in body) >= 8


def test_a_pass_opens_to_its_changes(views, show):
    page = show(views["passes"])
    page.get_by_text("fuse kernels").click()
    assert "gemm" in "".join(page.locator("details[open] ins").all_inner_texts())
    page = show(views["passes"])
    page.get_by_text("autocast").click()
    changed = page.locator("details[open] td[rowspan]").all_inner_texts()
    assert any(text.startswith("linear 0.") and "alike" in text for text in changed)
    assert not any(ODD_NAME in text and "add" in text for text in changed) and len(changed) < 12
    assert "cast(weight" in page.locator("details[open]").inner_text()


def test_the_graph_draws_a_repeated_block_once(views, show):
    page = show(views["graph"])
    assert (
        page.locator(".module title").all_text_contents()[0]
        == "0.0\N{EN DASH}11 \N{MULTIPLICATION SIGN}12"
    )
    assert page.locator(".kernel, .folded").count() < 8 and page.locator(".narrows").count()
    assert "f32[4,16]" in page.locator(".edge text").all_text_contents()
    assert page.locator(".edge path[stroke-dasharray]").count() == 1
    boxes = [x.bounding_box() for x in page.locator("svg").first.locator(".kernel rect").all()]
    for box, text in zip(boxes, page.locator("svg").first.locator(".kernel").all()):
        assert text.bounding_box()["width"] <= box["width"] + 1
    assert " ms, " in repr(views["timed graph"]) and " ms, " not in repr(views["graph"])


def test_a_graph_is_saved_for_a_model_or_an_artifact(views, tmp_path, capsys):
    model = nn.Sequential(OrderedDict({"a\x07\\N]]>&": nn.Linear(3, 3), ODD_NAME: nn.Softmax(0)}))
    compiled = tvmcast.compile(model.eval(), (randn(3),))
    compiled.graph().save(tmp_path / "model.svg")
    texts = list(ElementTree.parse(tmp_path / "model.svg").getroot().itertext())
    assert ODD_NAME in texts and "a\N{REPLACEMENT CHARACTER}\\N]]>&" in texts
    compiled.save(artifact := tmp_path / "model.tvmcast")
    assert main(["inspect", str(artifact), "--graph", str(tmp_path / "stored.svg")]) == 0
    assert (tmp_path / "stored.svg").read_text() == (tmp_path / "model.svg").read_text()
    assert main(["inspect", str(artifact), "--graph", str(tmp_path / "stored.html")]) == 0
    assert "<svg" in (tmp_path / "stored.html").read_text()
    for options in (["model.png"], ["model.svg", "--function", "token"]):
        assert main(["inspect", str(artifact), "--graph", str(tmp_path / options[0]), *options[1:]])
    assert re.search(r"(?s)\.svg or \.html.*unknown function 'token'", capsys.readouterr().err)


def test_zero_is_drawn_at_zero_and_layers_have_labels(views, show):
    report = views["numerics"]
    ops = tuple(op._replace(error=at % 2 * 1e-3) for at, op in enumerate(report.ops))
    plot = show(dataclasses.replace(report, ops=ops)).locator("svg").nth(1)
    exact, inexact = (float(plot.locator("circle").nth(at).get_attribute("cy")) for at in (0, 1))
    zero = plot.locator("text[text-anchor=end]").first
    assert zero.text_content() == "0" and float(zero.get_attribute("y")) - 4 == exact > inexact
    assert "0.11" in plot.locator("text[text-anchor=middle]").all_text_contents()


def test_a_fit_shows_its_budget_and_why_each_op_was_promoted(show):
    model = nn.Sequential(*(nn.Linear(32 * n, 32 * n + 32) for n in range(1, 5))).eval()
    policy = tvmcast.fit_policy(model, [(randn(8, 32),)], 1e-4)
    assert "for a budget of 0.0001" in repr(policy)
    assert show(policy).locator("svg text", has_text="budget 0.0001").count() == 2
    assert len(set(policy.reasons.values())) == len(policy.reasons) > 2


def test_a_profile_adds_up_modules_and_knows_the_limits(views):
    profile = views["profile"]
    inside = sum(x.seconds for x in profile.kernels if x.origin.module.endswith(".linear"))
    assert re.search(rf"{inside * 1e3:.3f} .*\*\.\*\.linear", repr(profile))
    limits = profile.limits[profile.kernels[-1].name]
    # The input, the padded weight and bias, and the result.
    assert 4 * (4 * 16 + 17 * 8 + 4 * 8) <= limits.nbytes <= 4 * (4 * 16 + 17 * 16 + 4 * 8)
    assert limits.flops_a_second > 0 and limits.bytes_a_second > 0 and "of limit" in repr(profile)


def test_a_lookup_moves_only_its_rows():
    ids = torch.tensor([3, 5])
    profile = tvmcast.compile(nn.Embedding(1000, 64).eval(), (ids,)).profile(ids)
    assert profile.limits[profile.kernels[-1].name].nbytes == 16 + 2 * 2 * 64 * 4


def test_an_optimised_model_reports_on_its_last_call(show, no_grad):
    model = tvmcast.optimize(seeded(transformers.LlamaConfig(**CAUSAL)))
    with pytest.raises(ValueError, match="has not run as one graph"):
        model.forward.graph()
    model(ids := torch.ones(1, 5, dtype=torch.int64), cache=(cache := transformers.DynamicCache()))
    profile = model.forward.profile(ids[:, :1], cache=cache)
    assert cache.get_seq_length() == 5 and profile.sizes["length"] == 6 and profile.limits
    for report in (profile, model.forward.graph(), model.forward.explain(), model.forward.passes()):
        assert "self_attn" in show(report).text_content(".tvmcast")
    assert " ms, " in repr(model.forward.graph())
    assert tvmcast.numerics(model, (ids,), {"use_cache": False}).error < 0.01


def minilm(download):
    case = download(models.CASES["minilm-16"])
    return case.model, case.args, case.args, "float16"


def resnet(download):
    case = download(models.CASES["resnet-50"])
    return case.model, case.args, case.args, "int8"


def smollm(download):
    name, kind = "HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM
    model = download(functools.partial(kind.from_pretrained, name, dtype=torch.float32))
    return model.eval(), None, (torch.arange(3, 19)[None],), "int4"


def mixture(_):
    experts = {
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 24 if SWEEP else 2,
    }
    model = seeded(transformers.GraniteMoeConfig(**CAUSAL | experts))
    return model, None, (torch.arange(3, 19)[None],), "int8" if SWEEP else "float16"


@pytest.mark.parametrize("load", [minilm, mixture, in_sweep(resnet), in_sweep(smollm)])
def test_reports_at_real_size(load, download, show, no_grad):
    model, example, args, precision = load(download)
    fast = tvmcast.compile(model, example, precision=precision, calibration=None)
    reports = [fast.graph(), fast.explain(), fast.passes(), fast.profile(*args), fast.graph()]
    for report in (*reports, tvmcast.numerics(model, args, precision=precision)):
        assert len(report._repr_html_().encode()) < 2e6
        assert 30 < show(report).locator(".tvmcast").bounding_box()["height"] < 5000
    page = show(reports[-1])
    for picture in page.locator("svg").all():
        assert 0 < picture.locator(".kernel, .folded").count() <= 40
    assert "\N{MULTIPLICATION SIGN}" in page.text_content(".tvmcast")
    assert ElementTree.fromstring(reports[-1].svg()).tag.endswith("svg")


def test_profiles(views, tmp_path):
    views["profile"].save_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (
        sum(event["args"]["flops"] for event in events if "gemm" in event["name"]) == 8 * 16 * 200
    )
    with torch.profiler.profile() as profiler:
        views["model"](randn(4, 16))
    assert "tvmcast::compiled model" in [event.name for event in profiler.events()]


def test_showing_a_pending_graph_runs_nothing(device):
    y = torch.ones(3, device=device).exp()
    assert "%1 = exp(%0)" in repr(tvmcast.pending(y)) and tvmcast.metrics().executions == 0
    tvmcast.sync()
    assert repr(tvmcast.pending(y)) == "nothing is pending"
