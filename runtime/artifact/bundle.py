"""A folder that runs an artifact with no install: from Python with NumPy, or from C."""

import itertools
import platform
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tvm_ffi
import typing_extensions

from tvmcast.runtime.artifact import loading, safetensors
from tvmcast.runtime.artifact import manifest as manifests
from tvmcast.runtime.artifact.container import Contents
from tvmcast.runtime.core import atomic, formulas
from tvmcast.runtime.core.symbolic import Atom, Binary, Size, Symbol, terms
from tvmcast.runtime.errors import ArtifactError
from tvmcast.runtime.execution import native
from tvmcast.runtime.execution.constraints import Constraints, linear_form
from tvmcast.runtime.execution.plan import Plan

ARTIFACT = "model.tvmcast"
_CODE = {"kernels": "so", "program": "bin"}
_UNUSED = "__pycache__ device torch_compat src 3rdparty share testing stub *.pyi *.pyx *.pxi"


def _in_c(size: Size, symbols: Mapping[str, str]) -> str:
    def factor(atom: Atom) -> str:
        if isinstance(atom, Binary):
            sides = (_in_c(side, symbols) for side in (atom.left, atom.right))
            return f"size_{atom.kind}({', '.join(sides)})"
        if atom.key in symbols:
            return symbols[atom.key]
        formula = formulas.as_text(
            formulas.BY_NAME[atom.key], lambda name: f"(double){symbols[name]}"
        )
        return f"(int64_t){formula}"

    products = (" * ".join([f"{scale:d}LL", *map(factor, atoms)]) for atoms, scale in terms(size))
    return " + ".join(products) or "0"


def _function_in_c(contents: Contents, name: str, offsets: Mapping[str, int]) -> list[str]:
    """Runs this function if it holds for the sizes `s`, which are in the terms of `main`."""
    manifest = contents.manifest
    document, main = manifests.functions_of(manifest)[name], Constraints.from_json(manifest)
    plan, own = Plan.from_json(document["plan"]), Constraints.from_json(document)
    given = {symbol: f"s[{at}]" for at, symbol in enumerate(manifest["example_sizes"])}
    extents = [
        (size, _in_c(extent, given))
        for ours, theirs in zip(own.inputs, main.inputs)
        for size, extent in zip(ours.shape, theirs.shape)
    ]
    symbols: dict[str, str] = {}
    for size, extent in extents:
        if form := linear_form(size):
            symbols.setdefault(form[0], f"size_floordiv({extent} - {form[2]:d}, {form[1]:d})")
    tests = [f"{value} >= 0" for value in given.values()]
    tests += [f"{_in_c(size, symbols)} == {extent}" for size, extent in extents if name != "main"]
    for symbol, (low, high) in own.ranges.items():
        tests += [f"{symbols[symbol]} >= {low:d}"] + (
            [] if high is None else [f"{symbols[symbol]} <= {high:d}"]
        )
    for condition in own.conditions:
        waivers = (f"{symbols[symbol]} < 2 || " for symbol in condition.waived_by)
        tests.append(f"({''.join(waivers)}{_in_c(condition.margin, symbols)} > 0)")
    lists: dict[str, Sequence[Size]] = {
        "sizes": [Symbol(symbol).expr for symbol in plan.symbols],
        "inputs": [spec.nbytes for spec in plan.inputs],
        "outputs": [spec.nbytes for spec in plan.outputs],
        "scratch": plan.slots,
        "state": [offsets[spec["name"]] for spec in manifest["state"]],
        "weights": [offsets[key] for key in document["constants"]],
        "blocks": [n for x in plan.blocks for n in (-1 if x.test is None else x.test, x.target)],
    }
    fields = [
        f".{key} = LIST({', '.join(['0', *(_in_c(n, symbols) for n in sizes)])})"
        for key, sizes in lists.items()
    ]
    fields.append(f'.suffix = "{_suffix(manifest, name)}"')
    return [
        f"if ({' && '.join(tests) or 1})",
        f"  return run(&(Function){{{', '.join(fields)}}}, paths);",
    ]


def _suffix(manifest: manifests.Document, name: str) -> str:
    """The suffix of the files that hold a function's code."""
    return str(list(manifests.functions_of(manifest)).index(name) or "")


def _code_files(contents: Contents) -> dict[str, memoryview]:
    """Each function's code, by its path in the bundle."""
    manifest = contents.manifest
    pairs = itertools.product(manifests.functions_of(manifest), _CODE.items())
    return {
        f"lib/{kind}{_suffix(manifest, name)}.{extension}": contents.sections[
            manifests.section_name(kind, name)
        ]
        for name, (kind, extension) in pairs
    }


def _word_sum(file: memoryview) -> int:
    """A checksum that takes one line of C: the sum of the file's 64-bit words."""
    count = len(file) // 8
    total = int(np.frombuffer(file, "<u8", count).sum())
    return (total + int.from_bytes(file[8 * count :], "little")) % 2**64


def _header(contents: Contents) -> str:
    """The manifest's numbers, for the C example. None of its text gets in."""
    manifest, weights = contents.manifest, contents.sections["weights"]
    start = contents.offsets["weights"] - manifests.address_of(weights)
    stored = safetensors.parse(weights).items()
    offsets = {name: start + manifests.address_of(x.data) if x.data else 0 for name, x in stored}
    choices = (
        line
        for name in manifests.functions_of(manifest)
        for line in _function_in_c(contents, name, offsets)
    )
    own = (ARTIFACT, f"lib/{native.RUNTIME_LIBRARY}", *_code_files(contents))
    lines = [
        "/* Written by `tvmcast bundle`. */",
        f"#define SIZES {len(manifest['example_sizes'])}",
        f"#define INPUTS {len(manifest['inputs'])}",
        f"#define OUTPUTS {len(manifest['outputs'])}",
        f"#define ARTIFACT_BYTES {len(contents.file)}LL",
        f"#define ARTIFACT_SUM {_word_sum(contents.file)}ULL",
        "#define OWN_FILES " + ", ".join(f'"{path}"' for path in own),
        " \\\n  ".join(["#define RUN_THE_FUNCTION_THAT_FITS(s, paths)", *choices]),
    ]
    return "\n".join(lines) + "\n"


def copy_loader(folder: Path, packages: Path | None) -> None:
    ours, unused = Path(*sys.modules["tvmcast"].__path__), shutil.ignore_patterns(*_UNUSED.split())
    shutil.copytree(Path(__file__).parents[1], folder / "tvmcast" / "runtime", ignore=unused)
    for name in ("__init__.py", "_load.py", "extend.py"):
        shutil.copy(ours / name, folder / "tvmcast")
    ffi = packages / "tvm_ffi" if packages else Path(tvm_ffi.__file__).parent
    runtime = (
        packages / "tvm/lib" / native.RUNTIME_LIBRARY if packages else native.runtime_library()
    )
    shutil.copytree(ffi, folder / "tvm_ffi", ignore=unused)
    # tvm_ffi finds its library through its own record of installed files.
    for record in ffi.parent.glob("apache_tvm_ffi-*.dist-info"):
        # That one says from where on this machine it was installed.
        shutil.copytree(record, folder / record.name, ignore=lambda *_: ["direct_url.json"])
    shutil.copy(typing_extensions.__file__, folder)
    (folder / "lib").mkdir(exist_ok=True)
    shutil.copy(runtime, folder / "lib")


def bundle(source: Path, folder: Path, packages: Path | None) -> None:
    """`packages` holds TVM's wheels for the artifact's machine, if that is not like this one."""
    atomic.remove_abandoned(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ArtifactError(f"{folder} already exists; remove it, or name another folder")
    with loading.reading(source) as contents:
        manifest = contents.manifest
        runs_from_c = not manifest["gpu"] and manifest.keys().isdisjoint(["generation", "script"])
        header = _header(contents) if runs_from_c else ""
    if not loading.is_current(manifest):
        raise ArtifactError(
            f"{source} is for another TVM; bundle it with the tvmcast that wrote it"
        )
    architecture = manifest["target"]["architecture"]
    if packages is None and not manifest["gpu"] and architecture != platform.machine():
        raise ArtifactError(
            f"{source} is for {architecture}, so it needs TVM's libraries for that machine. "
            f"Pass --packages DIR, after: pip install --no-deps --target DIR --platform "
            f"manylinux_2_28_{architecture} apache-tvm=={native.TVM_VERSION} "
            f"apache-tvm-ffi=={tvm_ffi.__version__}"
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with atomic.filling(folder) as partial:
        (partial / "lib").mkdir()
        (partial / ARTIFACT).write_bytes(contents.file)
        if runs_from_c:
            for path, code in _code_files(contents).items():
                (partial / path).write_bytes(code)
            (partial / "model.h").write_text(header)
            shutil.copy(Path(__file__).with_name("run_bundle.c"), partial)
        copy_loader(partial, packages)
