import json
import pkgutil
import re
import subprocess
import sys

import publish
import pytest
import snippets
from checks import slow

from tvmcast.runtime.core.backends import ENTRY_POINTS

PAGES = [*sorted(publish.ROOT.glob("*.md")), *sorted(publish.ROOT.glob("docs/*.md"))]


def test_published_figures_are_those_of_the_result_file():
    for path, text in publish.published().items():
        assert path.read_text() == text, f"run benchmarks/publish.py: {path.name} is out of date"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([\w-]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_names_and_files_exist(page):
    text = page.read_text()
    for module, names in re.findall(r"from (tvmcast[\w.]*) import ([\w, ]+)", text):
        text += "".join(f" {module}.{name.strip()}" for name in names.split(","))
    # Relax prints our ops as R.tvmcast.add, and artifacts are named model.tvmcast.
    text = text.replace(f'entry-points."{ENTRY_POINTS}"', "")
    for name in set(re.findall(r"(?<![\w./])tvmcast(?:\.\w+)+", text)):
        pkgutil.resolve_name(name)
    sources = [
        f"/{path.relative_to(publish.ROOT)}"
        for folder in ("api", "compiler", "passes", "runtime", "tests", "benchmarks", "examples")
        for path in (publish.ROOT / folder).rglob("*.py")
    ]
    for file in re.findall(r"`(?:\.\./)?([\w/]+\.py)`", text):
        assert any(source.endswith(f"/{file}") for source in sources), file


def test_each_example_has_a_setup():
    pages = (str(page.relative_to(publish.ROOT)) for page in PAGES)
    counts = {page: len(found) for page in pages if (found := snippets.examples(page))}
    assert counts == {page: len(setups) for page, setups in snippets.SETUPS.items()}


@slow
@pytest.mark.parametrize(
    ("page", "number"),
    [
        (page, number)
        for page, setups in snippets.SETUPS.items()
        for number, setup in enumerate(setups)
        if setup is not None
    ],
)
def test_an_example_runs_as_printed(page, number, tmp_path):
    command = [sys.executable, snippets.__file__, page, str(number)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize(
    "path", sorted(publish.ROOT.glob("notebooks/*.ipynb")), ids=lambda x: x.name
)
def test_a_notebook_has_small_outputs_and_no_paths(path):
    text = path.read_text()
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    assert all(cell["execution_count"] for cell in cells), "run `make notebooks`"
    assert sum(bool(cell["outputs"]) for cell in cells) >= len(cells) // 2 and len(text) < 400_000
    assert not re.search(r"/(tmp|home|root|work|Users)/|site-packages", text)
