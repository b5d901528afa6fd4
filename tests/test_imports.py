"""Imports run one way, and cost little."""

import ast
import functools
import graphlib
import re
from pathlib import Path

from checks import run_script

ROOT = Path(__file__).parent.parent
LAYERS = ["runtime", "passes", "compiler", "api"]


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(["tvmcast", *parts[parts[0] == "api" :]]).removesuffix(".__init__")


@functools.cache
def imports():
    """For each source file, those that it imports anywhere, inside its functions too."""
    files = {module_name(path): path for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}

    def imported(node):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            return [name if name in files else node.module for name in names]
        return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []

    def of(path):
        names = (name for node in ast.walk(ast.parse(path.read_text())) for name in imported(node))
        return {files[name] for name in names if name in files}

    return {path: of(path) for path in files.values()}


def test_imports_run_one_way():
    def depth(path):
        return LAYERS.index(path.relative_to(ROOT).parts[0])

    assert [(a, b) for a, found in imports().items() for b in found if depth(b) > depth(a)] == []


def test_no_files_import_each_other_in_a_circle():
    assert imports()[ROOT / "api/_compile.py"] >= {ROOT / "api/huggingface/compiling.py"}
    # Its CycleError lists the files.
    graphlib.TopologicalSorter(imports()).prepare()


def test_importing_loads_neither_torch_nor_tvm():
    script = "import sys, tvmcast; print(sorted({'torch', 'tvm'} & sys.modules.keys()))"
    assert run_script(script) == "[]"


def test_only_a_model_of_transformers_imports_it():
    script = """
        import sys, tvmcast
        tvmcast.compile, tvmcast.optimize, tvmcast.fit_policy, tvmcast.numerics
        print("transformers" in sys.modules)
    """
    assert run_script(script) == "False"


def test_the_runtime_needs_no_torch_and_no_compiler():
    script = """
        import sys
        sys.modules["torch"] = None
        import tvmcast._load
        print("tvm" in sys.modules)
    """
    assert run_script(script) == "False"


def test_private_apis_of_pytorch_are_in_one_folder():
    private = r"torch(\.[a-z]\w*)*\._(?!_)|torch\S* import _|\._(schema|version|cdata|op_dk)\b"
    for layer in ("api", "compiler", "passes", "runtime"):
        for path in (ROOT / layer).rglob("*.py"):
            source = path.read_text().replace("torch.ops.", "")
            assert "torch_compat" in path.parts or not re.search(private, source), path
