"""A backend from outside the package: the OpenCL example on PoCL, and ones of a test's own."""

import json
import os
from contextlib import nullcontext

import models
import pytest
import torch
import transformers
from checks import ROOT, SWEEP, assert_same, check, in_sweep, run_script
from generators import CAUSAL, assert_same_tokens, prompts, seeded
from plain_cases import NAMES, build, minilm, resnet18
from torch import nn, randn
from torch.export import Dim
from tvm import relax

import tvmcast
from tvmcast import TvmcastError, extend
from tvmcast.runtime.core import backends

INSTALLED = ROOT / "build" / "opencl"
pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(autouse=True)
def own_table(monkeypatch):
    monkeypatch.setattr(backends, "_backends", dict(backends.known()))


@pytest.fixture
def opencl(monkeypatch):
    """The example, as if it were installed: in this process, and in those that it starts."""
    if not (INSTALLED.exists() and os.path.exists("/etc/OpenCL/vendors")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs PoCL and `make build/opencl`")
    monkeypatch.syspath_prepend(INSTALLED)
    monkeypatch.setenv("PYTHONPATH", str(INSTALLED))
    monkeypatch.setattr(backends, "_has_looked", False)
    return "ocl"


@pytest.mark.parametrize("case", NAMES)
def test_every_op_runs_on_opencl(case, opencl):
    with (
        pytest.raises(TvmcastError, match="ocl has no float16")
        if case == "transposition"
        else nullcontext()
    ):
        check(*build(case), target=opencl)


def small_network(_):
    layers = nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.ReLU(), nn.Flatten(), nn.Linear(80, 7)
    return nn.Sequential(*layers).eval(), (randn(2, 3, 6, 6),)


@pytest.mark.parametrize("make", [small_network, in_sweep(minilm), in_sweep(resnet18)])
def test_a_model_matches_compiled_from_an_artifact_and_on_the_device(
    make, opencl, download, tmp_path
):
    model, args = make(download)
    expected = torch.utils._pytree.tree_leaves(model(*args))
    fast = tvmcast.compile(model, args, target=opencl)
    assert "__kernel void" in fast.source("asm") and fast.profile(*args).kernels
    assert models.relative_error(fast(*args), expected) < 1e-5
    fast.save(tmp_path / "model")
    torch.save((model, args), tmp_path / "given")
    script = f"""
        import sys, torch, tvmcast
        model, args = torch.load("{tmp_path}/given", weights_only=False)
        loaded = tvmcast.load("{tmp_path}/model")(*args)
        assert "tvm" not in sys.modules
        device = tvmcast.device("ocl", name="ocl")
        tvmcast.set_strict(True)
        with torch.no_grad():
            found = model.to(device)(*(x.to(device) for x in args))
        both = loaded, found
        leaves = [[y.cpu()] if torch.is_tensor(y) else [y[0].cpu(), y[1].cpu()] for y in both]
        torch.save(leaves, "{tmp_path}/found")
    """
    run_script(script, timeout=500)
    for found in torch.load(tmp_path / "found"):
        assert models.relative_error(found, expected) < 1e-5


def test_a_model_trains_on_the_plug_ins_device(opencl):
    script = """
        import copy, json, torch, tvmcast
        from torch import nn
        device = tvmcast.device("ocl", name="ocl")
        tvmcast.set_strict(True)
        model = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 9))
        ids, losses = torch.arange(12) % 9, []
        for own, x in ((copy.deepcopy(model).to(device), ids.to(device)), (model, ids)):
            optimizer = torch.optim.SGD(own.parameters(), 0.3)
            for _ in range(4):
                optimizer.zero_grad()
                (loss := nn.functional.cross_entropy(own(x), x)).backward()
                optimizer.step()
                losses.append(loss.item())
        x = torch.ones(1, 1, 4, device=device)
        with torch.autocast("ocl"):
            results = nn.functional.linear(x, x[0]), nn.functional.conv1d(x, x)
        dtypes = *torch.ocl.get_amp_supported_dtype(), *(each.dtype for each in results)
        print(json.dumps([losses, list(map(str, dtypes))]))
    """
    losses, dtypes = json.loads(run_script(script))
    assert losses[:4] == pytest.approx(losses[4:], rel=1e-5) and losses[3] < losses[0]
    assert dtypes == ["torch.bfloat16", "torch.bfloat16", "torch.float32"]


def test_its_own_policy_changes_the_casts(opencl):
    model, args = small_network(None)
    own, cudas = (
        tvmcast.compile(model, args, target=opencl, precision=precision)
        for precision in ("bfloat16", tvmcast.Policy.default("cuda", "bfloat16"))
    )
    assert 0 < own.source("autocast").count("bfloat16") < cudas.source("autocast").count("bfloat16")
    errors = [models.relative_error(x(*args), [model(*args)]) for x in (own, cudas)]
    assert 1e-4 < errors[0] < errors[1] < 2e-2
    for precision in ("float16", "int8"):
        with pytest.raises(TvmcastError, match=f"no {precision}; use"):
            tvmcast.compile(model, args, target=opencl, precision=precision)


def test_sizes_branches_and_checks_on_a_plug_ins_runtime(opencl):
    table = randn(5, 3)

    def model(ids):
        rows = table[ids]
        return torch.cond(rows.sum() > 0, lambda x: x.cumsum(0), lambda x: -x, (rows,))

    fast = tvmcast.compile(
        model, (torch.arange(4),), target=opencl, dynamic_shapes=({0: Dim("n")},)
    )
    for ids in (*(torch.full((300,), at) for at in range(5)), torch.arange(3), torch.arange(0)):
        assert_same(fast(ids), model(ids))
    with pytest.raises(IndexError, match="out of range"):
        fast(torch.tensor([1, 5]))


def test_torch_compile_and_a_generator_take_a_plug_in(opencl):
    model, (x,) = small_network(None)
    tvmcast.metrics(reset=True)
    expected, options = model(x), {"target": opencl}
    assert_same(torch.compile(model, backend="tvmcast", options=options)(x), expected)
    assert tvmcast.metrics().executions == 1 and not tvmcast.metrics().fallbacks
    if SWEEP:
        model = seeded(transformers.LlamaConfig(**CAUSAL))
        assert_same_tokens(
            tvmcast.compile(model, **options), model, **prompts(1, 5), max_new_tokens=6
        )


def test_loading_without_the_plug_in_says_what_to_install(opencl, monkeypatch, tmp_path):
    tvmcast.compile(torch.sin, (randn(3),), target=opencl).save(tmp_path / "model")
    monkeypatch.delitem(backends._backends, opencl)
    with pytest.raises(TvmcastError, match=r"backend 'ocl', version 1\.0: install tvmcast-opencl"):
        tvmcast.load(tmp_path / "model")


def test_a_backend_on_tuned_kernels_has_its_passes_and_its_version(tmp_path):
    def compiles(version):
        backend = extend.Backend(
            "acme", "llvm", passes=[relax.transform.LegalizeOps()], version=version
        )
        extend.register_backend(backend)
        tvmcast.metrics(reset=True)
        fast = check(torch.cosh, randn(3), target="acme")
        assert "R.call_tir" in fast.source("autocast") and "for acme" in repr(fast)
        fast.save(tmp_path / "model")
        return tvmcast.metrics().compiles

    assert [compiles(version) for version in (1, 1, 2)] == [1, 0, 1]
    del backends._backends["acme"]
    loaded = tvmcast.load(tmp_path / "model")
    assert loaded.manifest["target"]["backend"]["version"] == "2"
    assert_same(loaded(x := randn(3)), x.cosh())


@pytest.mark.parametrize(("kind", "word"), [("metal", "kernel void"), ("webgpu", "@compute")])
def test_a_target_with_no_runtime_builds_and_says_why_it_cannot_run(kind, word):
    extend.register_backend(extend.Backend("acme", kind))
    fast = tvmcast.compile(nn.Linear(4, 5).eval(), (x := randn(3, 4),), target="acme")
    assert word in fast.source("asm")
    with pytest.raises(TvmcastError, match="'acme' has no runtime"):
        fast(x)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"name": "cuda"}, "of tvmcast's own"),
        ({"name": "A:b"}, "lowercase identifier"),
        ({"amp_dtypes": [torch.int8]}, "float16 or bfloat16"),
        ({"runtime": 3}, "expected a function"),
        ({"target": "nonsense"}, "no target 'nonsense'"),
        ({"target": "c"}, "give an llvm target"),
        ({"passes": [print]}, "expected tvm.transform.Pass"),
        ({"policy": lambda dtype: None}, "not a Policy"),
    ],
)
def test_a_bad_backend_is_named(given, message):
    with pytest.raises(TvmcastError, match=message):
        extend.register_backend(extend.Backend(**{"name": "acme", "target": "llvm"} | given))
        tvmcast.compile(torch.sin, (randn(3),), target="acme", precision="float16")


def test_a_broken_plug_in_is_a_warning_and_spoils_no_other(tmp_path, monkeypatch):
    (record := tmp_path / "broken-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[tvmcast.backends]\nbroken = no_such_module:go\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(backends, "_has_looked", False)
    monkeypatch.setattr(backends, "_failures", [])
    with pytest.warns(RuntimeWarning, match="no_such_module:go failed to load"):
        check(torch.sin, randn(3))
