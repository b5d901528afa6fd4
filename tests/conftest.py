import os
import shutil

# Workers share the cores, where a thread that spins while it waits holds the other worker up.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch
from checks import HAS_GPU

import tvmcast

os.environ.setdefault("TVMCAST_VERIFY", "1")


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    os.environ["TVMCAST_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def device():
    """The device, with fresh metrics."""
    device = tvmcast.device()
    tvmcast.sync()
    tvmcast.metrics(reset=True)
    return device


@pytest.fixture
def download():
    """Loads a pretrained model. Offline the test is skipped, except in CI."""

    def load(loader, *args):
        try:
            return loader(*args)
        except OSError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"the pretrained model cannot be downloaded: {error}"[:200])

    return load


@pytest.fixture(scope="module")
def show():
    """Renders a report in a browser with no network, and fails on any request or dialog."""
    from playwright.sync_api import sync_playwright

    themes = {"light": "background:#fff;color:#111", "dark": "background:#111;color:#eee"}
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
            page.set_content(f'<body style="{themes[theme]}">{view._repr_html_()}')
            return page

        yield render
        browser.close()
    assert not events


@pytest.fixture
def toolchain():
    """Skips the test if a GPU's compiler is missing, except in CI."""
    from tvmcast.compiler.backends import targets

    def require(kind):
        if advice := targets.resolve(kind).missing_tools():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(advice)

    return require


@pytest.fixture
def schedule_for(monkeypatch):
    """A target that runs the named architecture's schedules here."""
    import emulator

    def prepare(name):
        if HAS_GPU:
            return name if name.startswith("cuda") else pytest.skip("it needs the emulator")
        if torch.version.cuda:
            pytest.skip("the emulator cannot load beside PyTorch's CUDA runtime")
        emulator.stand_in_for(name, monkeypatch)
        return name

    return prepare
