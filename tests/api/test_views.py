"""The reports, as text and in a browser."""

import json
import os
import shutil

import pytest
import torch
from playwright.sync_api import sync_playwright
from torch import nn, randn

import tvmcast

ODD_NAME = "<img src=x onerror=alert(1)>"
POLICY = tvmcast.Policy.default("cuda", "float16").override(fp32=[ODD_NAME])
THEMES = {"light": "background:#fff;color:#111", "dark": "background:#111;color:#eee"}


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
        "profile": compiled.profile(x),
        "numerics": tvmcast.numerics(model, (x,), precision=POLICY),
        "pending": tvmcast.pending(model.to(tvmcast.device())(x.to("tvm"))),
    }


@pytest.fixture(scope="module")
def show():
    """Renders a view with no network, and fails on any request or dialog."""
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, chromium_sandbox=os.getuid() != 0
        )
        page, events = browser.new_context(offline=True).new_page(), []
        page.on("request", events.append)
        page.on("dialog", events.append)

        def render(view, theme="light"):
            page.set_content(f'<body style="{THEMES[theme]}">{view._repr_html_()}')
            return page

        yield render
        browser.close()
    assert not events


@pytest.mark.parametrize("theme", THEMES)
def test_every_view_draws_and_names_stay_text(views, show, theme):
    for name, view in views.items():
        page = show(view, theme)
        assert page.locator(".tvmcast").bounding_box()["height"] > 15 and repr(view)
        assert not page.locator("img, script, link, code b").count()
        is_named = name in ("policy", "explain", "profile", "numerics", "pending")
        assert (ODD_NAME in page.text_content(".tvmcast")) == is_named, name


def test_the_graph_folds_and_leads_to_the_code(views, show):
    page = show(views["explain"])
    assert page.get_by_text("0 to 11").count() == 1 and page.get_by_text("(12 alike)").is_visible()
    assert not page.get_by_text("on the low list").is_visible()
    page.get_by_text("0 to 11").click()
    page.locator("b", has_text="linear").click()
    op = page.locator("details[open] details[open] details[open] > details").first
    assert op.locator(".cast").is_visible() and op.locator(".float16").is_visible()
    op.locator("summary").first.click()
    assert page.get_by_text("on the low list").is_visible()
    op.get_by_text("gemm").first.click()
    assert "# lines" in op.locator("details[open] pre").inner_text()


def test_a_pass_opens_to_its_changes(views, show):
    page = show(views["passes"])
    page.get_by_text("fuse kernels").click()
    assert "gemm" in "".join(page.locator("details[open] ins").all_inner_texts())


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
