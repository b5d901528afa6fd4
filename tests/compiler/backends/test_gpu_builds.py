"""The real toolchains accept the kernels. `make sweep` builds every benchmark model."""

import gzip
import itertools
import json
import os
import re
import subprocess
import sys

import emulator
import gpu_code
import models
import pytest
import torch
from checks import HAS_GPU, ROOT, SWEEP, in_sweep, run_script, slow
from gpu_cases import bert, edges, resnet

import tvmcast
from tvmcast import TvmcastError
from tvmcast.compiler.backends import cuda, gpu
from tvmcast.compiler.backends.target import kernels_of
from tvmcast.runtime.artifact import container

TARGETS = [
    "cuda:sm_80",
    "cuda:sm_89",
    "cuda:sm_90",
    "rocm:gfx90a",
    "rocm:gfx950",
    "rocm:gfx1100",
    "rocm:gfx1201",
]
PRECISIONS = ["float32", "float16", "bfloat16"]
SMALL = {"bert": bert, "resnet": resnet}


def builds():
    if SWEEP:
        return [(m, t, p) for m in models.PRETRAINED for t in TARGETS for p in PRECISIONS]
    return [
        ("bert", "cuda:sm_90", "bfloat16"),
        ("bert", "rocm:gfx1201", "float16"),
    ]


@pytest.mark.parametrize(("name", "target", "precision"), builds())
def test_matrix_units_are_used_and_nothing_spills(
    name, target, precision, toolchain, download, capfd
):
    kind, _, architecture = target.partition(":")
    toolchain(kind)
    case = models.Case(*SMALL[name]()) if name in SMALL else download(models.CASES[name])
    compiled = tvmcast.compile(case.model, case.args, target=target, precision=precision)
    assembly = compiled.source("asm")
    assert "AMD codegen" not in capfd.readouterr().err
    # GPT-2 takes one token, and the kernels for a few rows stream their weights instead.
    has_tiles = precision != "float32" and name != "gpt2"
    assert bool(re.search(r"mma\.sync|v_mfma|v_wmma", assembly)) == has_tiles
    if kind == "cuda":
        options = "--cubin", "-Xptxas=--warn-on-spills,--warning-as-error"
        kernels = kernels_of("main", compiled._stages["main"].functions("fused")).items()
        functions = [f for kernel in kernels for f in compiled._target.schedule(*kernel)]
        cuda.nvcc(cuda.cuda_source(functions), architecture, *options)
    else:
        assert set(re.findall(r"\.[sv]gpr_spill_count: (\d+)", assembly)) == {"0"}
        wavefronts = set(re.findall(r"\.wavefront_size: (\d+)", assembly))
        assert wavefronts == {"32" if architecture.startswith("gfx1") else "64"}
        assert set(re.findall(r"\.max_flat_workgroup_size: (\d+)", assembly)) == {"256"}
        assert ".amdhsa_code_object_version 5" in assembly


@pytest.fixture
def disassembler(toolchain):
    def require(target):
        toolchain(target[:4])
        if not (tool := gpu_code.CUOBJDUMP if "cuda" in target else gpu_code.OBJDUMP).find():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(tool.advice)

    return require


@pytest.mark.parametrize(
    ("target", "most"), [("cuda:sm_80", 4), ("cuda:sm_90", 4), ("rocm:gfx942", 8)]
)
@slow
def test_the_main_loops_are_lean(target, most, disassembler):
    """`make gpu-code` prints these, and more."""
    disassembler(target)
    product = gpu_code.figures("a @ b", target)
    assert product.per_matrix_instruction <= most
    assert product.spilled_bytes == gpu_code.figures("attention, 128", target).spilled_bytes == 0


@pytest.mark.parametrize(
    ("target", "precision", "depth"),
    [
        case if case[1:] == ("int4", 4096) and case[0][-2:] in ("90", "42") else in_sweep(*case)
        for case in itertools.product(gpu_code.TARGETS, gpu_code.TIERS, (4096, 14336))
    ],
)
def test_one_row_streams_its_weights(target, precision, depth, disassembler):
    disassembler(target)
    stream = gpu_code.one_row(precision, target, depth)
    assert stream.load_bytes == {16} and stream.spilled_bytes == 0
    assert stream.per_weight <= (3 if precision == "float16" else 1.5)


@pytest.mark.parametrize("target", ["cuda:sm_75", "rocm:gfx942", "rocm:gfx1100"])
def test_every_math_function_and_dtype_builds(target, toolchain):
    toolchain(target[:4])

    def model(x, n):
        unary = "acos acosh asin asinh atan atanh cos cosh erf erfc exp expm1 lgamma log log10 log2"
        binary = "atan2 copysign fmod hypot nextafter pow"
        both = [
            torch.stack(
                [getattr(y, name)() for name in f"{unary} sin sinh tan tanh trunc ceil".split()]
                + [getattr(y, name)(y.flip(0)) for name in binary.split()]
            )
            for y in (x, x.double())
        ]
        return edges(x, n), both, [y[:, None] @ y.expand(9, 9)[:1] for y in (n, x.double())]

    compiled = tvmcast.compile(model, (torch.ones(9), torch.arange(9)), target=target)
    assert len(compiled.explain().kernels) > 20


def test_mistakes_are_named(monkeypatch):
    def build(**options):
        return tvmcast.compile(torch.sinh, (torch.ones(77),), **options)

    with pytest.raises(TvmcastError, match="'sm_9'; the known ones are sm_80"):
        build(target="cuda:sm_9")
    with pytest.raises(TvmcastError, match="sm_75 has no bfloat16"):
        build(target="cuda:sm_75", precision="bfloat16")
    monkeypatch.setattr(gpu.Tool, "find", lambda _: None)
    with pytest.raises(TvmcastError, match="install the CUDA toolkit"):
        build(target="cuda:sm_80")
    with pytest.raises(TvmcastError, match=r"install lld.*rocm-device-libs"):
        build(target="rocm")


@pytest.mark.skipif(HAS_GPU, reason="this machine has a GPU")
def test_without_its_gpu_a_model_says_so_and_can_be_saved(toolchain, tmp_path):
    toolchain("cuda"), toolchain("rocm")
    script = f"""
        import torch, tvmcast
        for kind in ("rocm", "cuda"):
            compiled = tvmcast.compile(torch.relu, (torch.ones(3),), target=kind)
            compiled.save(path := {str(tmp_path / "model")!r})
            for call in (lambda: compiled(torch.ones(3)), lambda: tvmcast.load(path)):
                try:
                    call()
                except tvmcast.TvmcastError as error:
                    print(error)
    """
    lines = run_script(script).splitlines()
    assert len(lines) == 4 and all("needs a gfx942 GPU, and " in line for line in lines[:2])
    assert all("needs a sm_80 GPU, and there is no GPU driver" in line for line in lines[2:])
    image = bytes(container.read(tmp_path / "model").sections["gpu"])
    assert image.startswith(emulator.EMPTY_FAT_BINARY[:4]) and b"__global__" in image
    assert re.search(rb"// Built by CUDA \d+\.\d+\n", image)


@slow
def test_the_kit_runs(toolchain, tmp_path):
    toolchain("cuda")
    maker = ROOT / "benchmarks" / "gpu_kit.py"
    subprocess.run([sys.executable, maker, tmp_path / "kit", "--small"], check=True)
    assert sum(f.stat().st_size for f in tmp_path.rglob("*") if f.is_file()) < 50e6
    environment = {**os.environ, **({} if HAS_GPU else emulator.environment())}
    command = [sys.executable, tmp_path / "kit" / "run.py", "--rounds=1", "--no-torch-compile"]
    printed = subprocess.check_output(command, env=environment, text=True)
    assert str(tmp_path) in printed
    cases = json.loads((tmp_path / "kit" / "result.json").read_text())["cases"]
    assert len(cases) == 11 and all(case["is_right"] and case["ms"] for case in cases)
    (tmp_path / "kit" / "encoder-float32.tvmcast.gz").write_bytes(gzip.compress(b"damaged"))
    (sanitizer := tmp_path / "compute-sanitizer").write_text('#!/bin/sh\nshift 6\nexec "$@"\n')
    sanitizer.chmod(0o755)
    environment["PATH"] += f"{os.pathsep}{tmp_path}"
    again = subprocess.run([*command, "encoder", "matmul"], env=environment, capture_output=True)
    document = json.loads((tmp_path / "kit" / "result.json").read_text())
    first, second = document["cases"]
    assert again.returncode == 1 and "cannot load" in first["failure"] and second["ms"]
    assert [x["is_clean"] for x in document["sanitizer"].values()] == [True, True]
