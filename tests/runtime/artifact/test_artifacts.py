"""Saving and loading."""

import collections
import json
import os
import pickle
import random
import zlib
from pathlib import Path

import models
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
import tvm
from checks import FIXTURES, assert_same, run_script, slow
from torch import nn, randn
from torch.export import Dim

import tvmcast
from tvmcast import TvmcastError
from tvmcast.runtime.artifact import container
from tvmcast.runtime.execution import cpu_features, native

Pair = collections.namedtuple("Pair", "low high")


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 20), nn.GELU(), nn.Linear(20, 3)).eval()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("a földer") / "mödel one.tvmcast"
    compiled = tvmcast.compile(mlp(), (randn(1, 6),), dynamic_shapes=({0: Dim("n", max=40)},))
    compiled.save(path)
    return path, compiled


def round_trip(tmp_path, model, *args, **options):
    compiled = tvmcast.compile(model, args, **options)
    compiled.save(tmp_path / "model.tvmcast")
    return compiled, tvmcast.load(tmp_path / "model.tvmcast")


def rewritten(source, path, **changes):
    manifest, sections, _ = container.read(source)
    container.write(path, {**manifest, **changes}, {k: [v] for k, v in sections.items()})
    return path


class Foreign:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_tensor_gives_the_compiled_models_bits(saved):
    loaded, x = tvmcast.load(saved[0]), randn(6, 17).t()
    expected = saved[1](x)
    assert torch.equal(loaded(x), expected) and torch.equal(loaded(input=x), expected)
    for given in (x.numpy(), x.numpy().astype(">f4"), Foreign(x.numpy())):
        result = loaded(given)
        assert isinstance(result, np.ndarray) and np.array_equal(result, expected)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((randn(41, 6),), "at most 40"),
        ((randn(2, 7),), r"'input': expected shape \(n, 6\), got \(2, 7\)"),
        ((np.zeros((2, 6)),), "expected dtype float32, got float64"),
        (([1.0],), "expected a tensor, got list"),
        ((torch.empty(2, 6, device="meta"),), "expected device cpu, got meta"),
        ((), r"expected 1 \(input\), got 0"),
    ],
)
def test_a_wrong_call_is_named(saved, args, message):
    with pytest.raises(TvmcastError, match=message):
        tvmcast.load(saved[0])(*args)


def test_structure_constants_and_bfloat16(tmp_path):
    def model(batch, scale):
        x = batch["x"] * scale + batch["rest"][0]
        return {"pair": Pair(x.amin(), x.amax()), "all": [x, None, x.shape[0]], "top": x.max(0)}

    args = {"x": randn(4).bfloat16(), "rest": (randn(4).bfloat16(),)}, 2.0
    compiled, loaded = round_trip(tmp_path, model, *args)
    actual, expected = loaded(*args), compiled(*args)
    assert_same([actual["pair"].high, actual["all"]], [expected["pair"].high, expected["all"]])
    assert actual["top"].indices == expected["top"].indices
    assert [spec["name"] for spec in loaded.manifest["outputs"]][:3] == [
        "pair.low",
        "pair.high",
        "all.0",
    ]
    with pytest.raises(TvmcastError, match=r"expected 2\.0, which was compiled in"):
        loaded(args[0], 3.0)
    with pytest.raises(TvmcastError, match=r"expected dict with entries \['x'\], \['rest'\]"):
        loaded({"x": args[0]["x"]}, 2.0)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2))

    def forward(self, x):
        return self.total.add_(x.mul_(2)) + 0


def test_state_and_written_arguments(tmp_path):
    _, loaded = round_trip(tmp_path, Counter().eval(), torch.ones(2))
    x = np.ones(2, np.float32)
    assert [loaded(x).tolist() for _ in range(2)] == [[3, 3], [7, 7]] and x.tolist() == [4, 4]


def test_conditions_on_sizes_and_indices_are_still_checked(tmp_path):
    def model(x, at):
        return x[at] if x.shape[0] % 3 == 0 else x

    shapes = {"x": {0: Dim.DYNAMIC}, "at": None}
    _, loaded = round_trip(tmp_path, model, randn(6), torch.tensor([1]), dynamic_shapes=shapes)
    assert loaded(torch.arange(9.0), torch.tensor([8])).item() == 8
    with pytest.raises(TvmcastError, match="traced for sizes that satisfy"):
        loaded(randn(7), torch.tensor([1]))
    with pytest.raises(IndexError, match=Path(__file__).name):
        loaded(randn(9), torch.tensor([9]))


def test_the_weights_are_safetensors_and_the_graph_is_json(saved):
    manifest, sections, _ = container.read(saved[0])
    weights = safetensors.numpy.load(bytes(sections["weights"]))
    listed = {spec["name"]: tuple(spec["shape"]) for spec in manifest["plan"]["constants"]}
    assert {name: array.shape for name, array in weights.items()} == listed
    graphs = json.loads(zlib.decompress(sections["graph"]))
    assert len(graphs["prepare"]["results"]) == len(listed)
    assert tvm.__version__ == native.TVM_VERSION


def test_code_for_another_tvm_is_rebuilt_from_the_graph(saved, tmp_path):
    manifest, sections, _ = container.read(saved[0])
    stale = {
        name: [b"stale" if name in ("kernels", "program") else s] for name, s in sections.items()
    }
    container.write(tmp_path / "old", {**manifest, "versions": {"tvm": "0.1"}}, stale)
    x = randn(9, 6)
    assert torch.equal(tvmcast.load(tmp_path / "old")(x), saved[1](x))


@pytest.fixture(params=[False, True], ids=["as saved", "rebuilt"])
def stored(request, tmp_path):
    """Opens a fixture's artifact, with its own code or from its graph, and its cases."""

    def load(name):
        path = FIXTURES / f"{name}.tvmcast"
        path = rewritten(path, tmp_path / "old", abi=0) if request.param else path
        return tvmcast.load(path), np.load(FIXTURES / f"{name}.npz")

    return load


def test_version_1_files_still_open(stored):
    """These are never written again: every later release must open them as they are."""
    loaded, cases = stored("v1")
    np.testing.assert_allclose(loaded(cases["ids"]), cases["expected"], rtol=1e-5, atol=1e-6)
    policy = tvmcast.Policy.load(FIXTURES / "v1-policy.json")
    assert (policy.dtype, policy.storage, policy.rules["linear"]) == (
        "float16",
        "activations",
        "low",
    )
    assert policy.overrides == (("softmax", "low"), ("encoder.7.*", "fp32"))
    assert pickle.loads((FIXTURES / "v1-policy.pickle").read_bytes()) == policy


def test_version_1_kernels_and_state_are_migrated(stored):
    """Winograd, masked attention, a sort and a buffer, whose ops differ in version 2."""
    loaded, cases = stored("v1-kernels")
    for expected in cases["expected"]:
        actual = loaded(cases["x"], cases["bias"].astype("float32"))
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
        loaded = pickle.loads(pickle.dumps(loaded))


def test_version_2_files_still_open(stored):
    loaded, cases = stored("v2")
    for ids, name in ((cases["ids"], "expected"), (cases["ids"][:1], "then_first")):
        np.testing.assert_allclose(loaded(ids), cases[name], rtol=1e-5, atol=1e-6)


def test_integer_tiers_and_version_2_policies_still_open(stored):
    loaded, cases = stored("v2-integers")
    np.testing.assert_allclose(loaded(cases["ids"]), cases["expected"], rtol=1e-5, atol=1e-6)
    policy = tvmcast.Policy.load(FIXTURES / "v2-policy.json")
    assert (policy.dtype, policy.overrides) == ("int4", (("2", "int8"), ("3", "fp16")))
    assert policy.scales == {"1:linear": (0.5, 2.0) * 4}


def test_a_branch_and_a_loop_of_version_3_still_open(stored):
    loaded, cases = stored("v3-control")
    for x, expected in zip(cases["x"], cases["expected"]):
        np.testing.assert_allclose(loaded(x), expected, rtol=1e-5, atol=1e-6)


def test_a_generator_still_opens(stored):
    loaded, cases = stored("v2-generator")
    assert loaded.generate(cases["ids"], max_new_tokens=8).tolist() == cases["expected"].tolist()


@pytest.mark.parametrize("kind", ["compiled", "loaded"])
def test_a_pickled_model_still_opens(kind, tmp_path):
    """It had been called once, and its state counts calls."""
    model = pickle.loads((FIXTURES / f"v2-{kind}.pickle").read_bytes())
    cases = np.load(FIXTURES / "v2-pickles.npz")
    if kind == "compiled":
        assert {op.origin.module for op in model.explain().ops} >= {"mix", "head"}
        model.save(tmp_path / "model.tvmcast")
        saved = tvmcast.load(tmp_path / "model.tvmcast")(cases["ids"], 2.0)
        np.testing.assert_allclose(saved["scores"], cases["expected"][0], rtol=1e-5)
    for expected in cases["expected"]:
        actual = model(cases["ids"], 2.0)
        np.testing.assert_allclose(actual["scores"], expected, rtol=1e-5)
        np.testing.assert_allclose(actual["best"], expected.max(-1), rtol=1e-5)


def test_a_pickled_fitted_policy_still_opens():
    policy = pickle.loads((FIXTURES / "v2-policy.pickle").read_bytes())
    assert policy.overrides == (("0:linear", "int8"), ("2:linear", "fp16"))
    assert policy.reasons["2:linear"].startswith("ranks 3 of 6")
    assert policy.scales["0:linear"][:2] == (0.98, 1.1) and policy.trials[-1].weight_bytes == 13568
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)).eval(), randn(9, 64)
    actual = tvmcast.compile(model, (x,), precision=policy)(x)
    assert 1e-3 < (actual - model(x)).norm() / model(x).norm() < 0.03


def test_writing_into_its_file_does_not_reach_a_loaded_model(saved, tmp_path):
    """In a process of its own, because the failure is a bus error."""
    script = f"""
        import pickle, shutil, numpy as np, tvmcast
        path = {str(tmp_path / "live")!r}
        def answer(model):
            if "generation" in model.manifest:
                return model.generate(np.array([[3, 4]]), max_new_tokens=6).tolist()
            return model(np.ones((2, 6), "f4")).tolist()
        for source in ({str(saved[0])!r}, {str(FIXTURES / "v2-generator.tvmcast")!r}):
            expected = answer(tvmcast.load(source))
            for content in (b"\\x3f" * 10**6, b""):
                model = tvmcast.load(shutil.copyfile(source, path))
                with open(path, "wb") as file:
                    file.write(content)
                print(answer(model) == answer(pickle.loads(pickle.dumps(model))) == expected)
    """
    assert run_script(script).split() == ["True"] * 4


def test_large_sections_are_read_whole(tmp_path):
    sections = {"a": random.Random(0).randbytes(25 << 20), "b": b"", "c": b"x" * (8 << 20)}
    container.write(tmp_path / "large", {}, {name: [data] for name, data in sections.items()})
    contents = container.read(tmp_path / "large")
    assert all(bytes(contents.sections[name]) == data for name, data in sections.items())


@pytest.mark.parametrize(("size", "message"), [(None, "'weights' is damaged"), (9, "truncated")])
def test_a_file_that_changes_while_it_loads_is_refused(tmp_path, monkeypatch, size, message):
    weights = bytes(container.LARGEST_MANIFEST + 10**6)
    container.write(path := tmp_path / "live", {}, {"weights": [weights]})
    check_limits = container._check_limits

    def change(text):
        with path.open("r+b") as file:
            file.seek(-1, os.SEEK_END)
            file.write(b"?")
            file.truncate(size)
        check_limits(text)

    monkeypatch.setattr(container, "_check_limits", change)
    with pytest.raises(TvmcastError, match=message):
        container.read(path)


def header(text):
    return container.MAGIC + len(text).to_bytes(8, "little") + bytes(32) + text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"PK\3\4" + data, "not a tvmcast artifact"),
        (lambda data: data[:-1] + b"?", "'weights' is damaged or altered"),
        (lambda data: data.replace(b'"float32"', b'"float64"'), "manifest is damaged or altered"),
        (lambda data: data.replace(b'"format_version": 3', b'"format_version": 4'), "version is 4"),
        (lambda data: header(b"[" * 10**6), "nested deeper than the limit of 64"),
        (lambda data: header(b" " * 2**25), "larger than the limit"),
    ],
)
def test_a_bad_file_is_refused_by_name(saved, tmp_path, monkeypatch, damage, message):
    monkeypatch.setattr(native, "load", lambda *_: pytest.fail("its code was loaded"))
    (path := tmp_path / "bad.tvmcast").write_bytes(damage(saved[0].read_bytes()))
    with pytest.raises(TvmcastError, match=f"bad.tvmcast: .*{message}"):
        tvmcast.load(path)


def test_an_artifact_for_another_machine_is_refused(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(native, "load", lambda *_: pytest.fail("its code was loaded"))
    target = container.read(saved[0]).manifest["target"]
    for changes, message in [
        ({"target": {**target, "architecture": "riscv64"}}, "it is for riscv64"),
        ({"gpu": {"kind": "rocm", "architecture": "gfx90a"}}, "needs a gfx90a GPU"),
        ({"inputs": None}, "manifest is not valid"),
    ]:
        with pytest.raises(TvmcastError, match=message):
            tvmcast.load(rewritten(saved[0], tmp_path / "other", **changes))
    monkeypatch.setattr(cpu_features, "_flags", set)
    with pytest.raises(TvmcastError, match=f"lacks: {target['features'][0]}"):
        tvmcast.load(saved[0])


def test_any_damage_is_refused_or_harmless(saved, tmp_path):
    whole, x, chance = saved[0].read_bytes(), randn(3, 6), random.Random(0)
    refused = 0
    for number in range(600):
        at = chance.randrange(len(whole) if number % 2 else 4000)
        length = chance.choice([1, 1, 2, 8, 300])
        replacement = chance.choice(
            [b"", bytes(length), chance.randbytes(length), b"9" * 2 * length]
        )
        data = whole[:at] + replacement + (whole[at + length :] if number % 10 else b"")
        (path := tmp_path / str(number)).write_bytes(data)
        try:
            assert torch.equal(tvmcast.load(path)(x), saved[1](x))
        except TvmcastError:
            refused += 1
    assert refused > 400


def test_a_failed_or_killed_save_leaves_the_earlier_file(saved, tmp_path):
    (path := tmp_path / "model.tvmcast").write_bytes(whole := saved[0].read_bytes())
    script = f"""
        import os, resource, signal, torch, tvmcast
        model = tvmcast.compile(torch.nn.Linear(700, 700).eval(), (torch.ones(700),))
        if not (child := os.fork()):
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            model.save({str(path)!r})
        print(os.waitpid(child, 0)[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
        try:
            model.save({str(path)!r})
        except OSError as error:
            print(os.path.basename(error.filename))
    """
    assert run_script(script).split() == ["9", "model.tvmcast"]
    assert path.read_bytes() == whole and list(tmp_path.iterdir()) == [path]


def test_with_no_c_compiler_compile_runs_and_save_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    x = randn(3, 11)
    compiled = tvmcast.compile(lambda x: x.softmax(0) * 1.75, (x,))
    assert_same(compiled(x), x.softmax(0) * 1.75)
    with pytest.raises(TvmcastError, match="install a C compiler"):
        compiled.save(tmp_path / "model.tvmcast")


@slow
def test_one_minilm_artifact_serves_every_size(tmp_path, download):
    model = download(models.pretrained, transformers.AutoModel, models.MINILM)
    ids, mask = models.tokens(models.MINILM, 512)
    dims = {0: Dim("batch", max=32), 1: Dim("length", max=512)}
    sizes = {}
    for precision in ("float16", "float32"):
        options = {"precision": precision, "dynamic_shapes": (dims, dims)}
        compiled, loaded = round_trip(tmp_path, model, ids[:, :1], mask[:, :1], **options)
        sizes[precision] = (tmp_path / "model.tvmcast").stat().st_size
    assert sizes["float16"] <= 0.55 * sizes["float32"]
    for batch, length in [(1, 1), (32, 5), (3, 100), (1, 512)]:
        args = ids[:, :length].repeat(batch, 1), mask[:, :length].repeat(batch, 1)
        actual = loaded(*args)
        assert torch.equal(actual.last_hidden_state, compiled(*args).last_hidden_state)
        assert models.relative_error(actual.to_tuple(), model(*args).to_tuple()) <= 1e-4
