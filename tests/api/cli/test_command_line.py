"""The `tvmcast` command, and the bundles that it writes."""

import json
import math
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from checks import FIXTURES, ROOT, assert_same, in_sweep
from torch import nn
from tvm.target import Target

import tvmcast
from tvmcast.cli import tensor_files
from tvmcast.cli.commands import main

AARCH64_PACKAGES = ROOT / "build" / "aarch64"
IDS = np.random.default_rng(0).integers(30, size=(3, 19))
SOURCE = """
import torch

def build():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(24, 2, 70, batch_first=True)
    return torch.nn.Sequential(torch.nn.Embedding(30, 24), layer).eval()

def with_example():
    return build(), (torch.zeros(1, 4, dtype=torch.int64),)
"""
DYNAMIC = ["--dynamic", "input:0=batch", "--dynamic", "input:1=length:..50"]


def expected():
    exec(SOURCE, names := {})
    with torch.no_grad():
        return names["build"]()(torch.from_numpy(IDS)).numpy()


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "wörk here").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("networks.py").write_text(SOURCE)
    np.save("ids.npy", IDS)

    def run(*arguments, fails=False):
        assert main([*map(str, arguments), "--json"]) == int(fails), capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if fails else json.loads(printed.out)

    return run


def test_compile_inspect_run_and_bench(command, capsys):
    command("compile", "networks:with_example", "-o", "m.tvmcast", *DYNAMIC)
    report = command("inspect", "m.tvmcast")
    assert [size["max"] for size in report["sizes"]] == [None, 50] and report["obstacle"] is None
    np.savez("ids.npz", input=IDS)
    safetensors.numpy.save_file({"input": IDS}, "ids.safetensors")
    safetensors.numpy.save_file({"input": IDS.astype("u2")}, "narrow.safetensors")
    for given, written, read in [
        ("narrow.safetensors", "out.npy", np.load),
        ("input=ids.npy", "out.npy", np.load),
        ("ids.npz", "out.safetensors", lambda path: safetensors.numpy.load_file(path)["output"]),
        ("ids.safetensors", "out.npz", lambda path: np.load(path)["output"]),
    ]:
        command("run", "m.tvmcast", given, "-o", written)
        np.testing.assert_allclose(read(written), expected(), atol=1e-5)
    assert command("bench", "m.tvmcast", "--runs", 3)["runs"] == 3
    assert (
        main(["inspect", "m.tvmcast"]) == 0 and "name input, dtype int64" in capsys.readouterr().out
    )


def test_compile_a_pt2_file_under_a_policy(command):
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    tvmcast.Policy.default("cuda", "bfloat16").save("policy.json")
    command("compile", "model.pt2", "-o", "m.tvmcast", "--policy", "policy.json")
    result = tvmcast.load("m.tvmcast")(x)
    assert torch.equal(result, result.bfloat16().float())
    torch.testing.assert_close(result, model(x), rtol=0, atol=3e-2)


def test_cache_and_doctor(command, monkeypatch):
    monkeypatch.setenv("TVMCAST_CACHE_DIR", "cache")
    command("compile", "networks.py:build", "--input", "ids.npy", "-o", "m.tvmcast")
    assert command("cache")["entries"] == len(os.listdir("cache")) > 0
    assert command("cache", "clear")["entries"] == len(os.listdir("cache")) == 0
    monkeypatch.setenv("PATH", "")
    host, *_ = command("doctor")["targets"]
    assert host["runs"] and not host["saves"] and "install a C compiler" in host["note"]


def test_mistakes_get_one_line(command):
    command("compile", "networks:with_example", "-o", "m.tvmcast", *DYNAMIC)
    np.save("far.npy", IDS + 30)
    Path("text.npy").write_text("1 2 3")
    Path("text.pt2").write_text("1 2 3")
    header = json.dumps({"input": {"dtype": "I64", "shape": [1, 1], "data_offsets": [8, 16]}})
    Path("gap.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header.encode() + bytes(16)
    )
    for arguments, message in [
        ("compile nowhere:build -o x", "No module named 'nowhere'"),
        ("compile networks:build -o x", "give them with --input"),
        ("compile text.pt2 -o x", "not a file that torch.export.save wrote"),
        ("compile networks:with_example -o x --target gpu", "the valid ones are llvm"),
        ("compile networks:with_example -o x --dynamic input", "expected INPUT:AXIS=NAME"),
        ("compile networks:with_example -o no/x", "does not exist"),
        ("inspect missing", "No such file"),
        ("inspect ids.npy", "not a tvmcast artifact"),
        ("run m.tvmcast", "expected the inputs input; got none"),
        ("run m.tvmcast far.npy", "index out of range"),
        ("run m.tvmcast text.npy", "cannot read text.npy"),
        ("run m.tvmcast ids.npy -o out.txt", "ends in .npy, .npz"),
        ("run m.tvmcast gap.safetensors", "cannot read gap.safetensors"),
        ("bundle m.tvmcast -o .", "already exists"),
        ("bundle m.tvmcast n.tvmcast -o both", "n.tvmcast is one too many"),
    ]:
        printed = command(*arguments.split(), fails=True)
        assert message in printed and printed.count("\n") == 1


def test_a_bundle_runs_with_only_numpy(command):
    command("compile", "networks:with_example", "-o", "m.tvmcast", *DYNAMIC)
    assert command("bundle", "m.tvmcast", "-o", "bündle")["bytes"] < 20e6
    Path("site").mkdir()
    for folder in Path(np.__file__).parent.parent.glob("numpy*"):
        Path("site", folder.name).symlink_to(folder)
    script = """if True:
        import importlib.util, numpy, tvmcast
        assert not importlib.util.find_spec("torch") and not importlib.util.find_spec("tvm")
        numpy.save("../out.npy", tvmcast.load("model.tvmcast")(numpy.load("../ids.npy")))
    """
    bare = {"PYTHONPATH": "../site", "PATH": ""}
    subprocess.run([sys.executable, "-S", "-c", script], cwd="bündle", env=bare, check=True)
    np.testing.assert_allclose(np.load("out.npy"), expected(), atol=1e-5)


def test_a_bundle_fills_the_working_folder(command, monkeypatch):
    artifact = FIXTURES / "v2.tvmcast"
    command("bundle", artifact, "-o", "new")
    names = sorted(path.relative_to("new") for path in Path("new").rglob("*"))
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    command("bundle", artifact, "-o", ".")
    assert sorted(Path().rglob("*")) == names
    assert Path("model.tvmcast").read_bytes() == artifact.read_bytes()


def test_generate_escapes_only_what_steers_a_terminal(monkeypatch, capsys):
    text = "日本\u3000語\u00a0👩\u200d🔧 می\u200cرود\u200f \U0001fae8\n\t"
    generator = mock.MagicMock(manifest={"generation": {}}, _generation={"settings": {}})
    generator.stream.return_value = [text, "\x1b[2J\x9b\r\x07\x7f"]
    monkeypatch.setattr(tvmcast, "load", lambda path: generator)
    assert main(["generate", "m.tvmcast", "hello"]) == 0
    assert capsys.readouterr().out == text + r"\x1b[2J\x9b\r\x07\x7f" + "\n"


def test_any_damage_to_a_tensor_file_is_one_error_or_harmless(tmp_path):
    values, chance = np.arange(3000, dtype="f4").reshape(60, 50), random.Random(0)
    np.save(tmp_path / "x.npy", values)
    np.savez(tmp_path / "x.npz", values)
    np.savez_compressed(tmp_path / "small.npz", values)
    safetensors.numpy.save_file({"0": values}, tmp_path / "x.safetensors")
    for path in list(tmp_path.iterdir()):
        whole, refused = path.read_bytes(), 0
        damaged = [whole.replace(b"60, 50", b"10, 50"), whole[:-1], whole[:20], b""]
        # Only an archive has a checksum for its values.
        places = [*range(200), *range(-80, 0)] if path.suffix == ".npz" else range(64)
        damaged += [whole[:at] + chance.randbytes(1) + whole[at:][1:] for at in places]
        for content in damaged:
            path.write_bytes(content)
            try:
                unnamed, named = tensor_files.read([str(path)])
            except tvmcast.TvmcastError as error:
                assert path.name in str(error) and "\n" not in str(error)
                refused += 1
            else:
                for array in [*unnamed, *named.values()]:
                    assert array.values.tobytes() == values.tobytes()
        assert refused > 50


def test_a_damaged_weight_in_a_pt2_file_is_refused(command):
    model = nn.Linear(4, 3)
    torch.export.save(torch.export.export(model, (torch.ones(4),)), path := Path("model.pt2"))
    weight = model.weight.detach().numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, bytes(len(weight))))
    printed = command("compile", path, "-o", "m.tvmcast", fails=True)
    assert "model.pt2 is damaged" in printed and printed.count("\n") == 1


def c_example(command, is_aarch64):
    """Bundles m.tvmcast, and returns a function that runs it from C and gives its complaints."""
    compiler, emulator, packages = "cc", [], []
    if is_aarch64:
        compiler, emulator = (
            "aarch64-linux-gnu-gcc",
            ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"],
        )
        packages = ["--packages", AARCH64_PACKAGES]
    command("bundle", "m.tvmcast", "-o", "bundle", *packages)
    os.chdir("bundle")
    flags = "-Wall -Werror -Itvm_ffi/include -Ltvm_ffi/lib -ltvm_ffi -ldl -lm"
    flags += " -Wl,-rpath,$ORIGIN/tvm_ffi/lib"
    subprocess.run([compiler, "run_bundle.c", "-o", "run", *flags.split()], check=True)

    def run(ids):
        ids.tofile("ids.raw")
        arguments = [*emulator, "./run", *map(str, ids.shape), "ids.raw", "out.raw"]
        return subprocess.run(arguments, capture_output=True, text=True, timeout=120).stderr

    return run


def require_aarch64_tools():
    tools = "aarch64-linux-gnu-gcc", "qemu-aarch64"
    if not (all(map(shutil.which, tools)) and AARCH64_PACKAGES.exists()):
        reason = "needs qemu-user, g++-aarch64-linux-gnu and `make build/aarch64`"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def test_arms_bfloat16_dot_products_give_pytorchs_values(command):
    require_aarch64_tools()
    table, weight = torch.randn(30, 46).bfloat16(), torch.randn(46, 70).bfloat16()

    def model(ids):
        return (table[ids] @ weight).float()

    ids = torch.from_numpy(IDS)
    target = Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mattr": ["+neon", "+bf16"]})
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    compiled = tvmcast.compile(model, (ids,), target=target, dynamic_shapes=(sizes,))
    assert "bfdot" in compiled.source("asm")
    compiled.save("m.tvmcast")
    assert c_example(command, is_aarch64=True)(IDS) == ""
    actual = torch.from_numpy(np.fromfile("out.raw", "f4"))
    assert_same(actual.bfloat16(), model(ids).ravel().bfloat16())


@pytest.mark.parametrize(
    "features", [in_sweep(["+neon"]), ["+neon", "+dotprod"]], ids=["portable", "sdot"]
)
def test_arm_gives_this_cpus_integer_sums(command, features):
    require_aarch64_tools()
    table, first, second = torch.randn(30, 70), torch.randn(70, 46), torch.randn(21, 46, 3)

    def model(ids):
        return torch.nn.functional.conv1d((table[ids] @ first).relu().mT, second, padding=1)

    ids, sizes = (
        torch.from_numpy(IDS),
        {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")},
    )
    options = {
        "precision": tvmcast.Policy.default("llvm", "int8").override(int4="matmul"),
        "dynamic_shapes": (sizes,),
    }
    target = Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mattr": features})
    tvmcast.compile(model, (ids,), target=target, **options).save("m.tvmcast")
    assert c_example(command, is_aarch64=True)(IDS) == ""
    actual = torch.from_numpy(np.fromfile("out.raw", "f4"))
    assert torch.equal(actual, tvmcast.compile(model, (ids,), **options)(ids).ravel())


def test_the_command_line_takes_an_integer_tier(command):
    command("compile", "networks:with_example", "-o", "m.tvmcast", "--precision", "int4", *DYNAMIC)
    actual = tvmcast.load("m.tvmcast")(IDS)
    assert 0.01 < np.linalg.norm(actual - expected()) / np.linalg.norm(expected()) < 0.2
    options = "--precision", "int4", "--sample", "ids.npy", *DYNAMIC
    command("compile", "networks:with_example", "-o", "m.tvmcast", *options)
    calibrated = tvmcast.load("m.tvmcast")(IDS)
    assert np.linalg.norm(calibrated - expected()) < 0.9 * np.linalg.norm(actual - expected())
    assert "ids.npy" in command(
        "compile", "networks:with_example", "-o", "ids.npy", *options, fails=True
    )


@pytest.mark.parametrize("target", ["llvm:x86-64-v2", "llvm:aarch64"])
def test_the_c_example_runs_a_bundle(command, target):
    if is_aarch64 := target == "llvm:aarch64":
        require_aarch64_tools()
    command("compile", "networks:with_example", "-o", "m.tvmcast", "--target", target, *DYNAMIC)
    run = c_example(command, is_aarch64)
    assert run(IDS) == ""
    np.testing.assert_allclose(np.fromfile("out.raw", "f4"), expected().ravel(), atol=1e-5)
    assert "index out of range" in run(IDS + 30) and "outside" in run(np.tile(IDS, 3))
    Path("out.raw").unlink()
    for name in ("ids.raw", "model.tvmcast", "lib/kernels.so"):
        Path("out.raw").symlink_to(name)
        assert f"would overwrite the input {name}" in run(IDS)
        Path("out.raw").unlink()
    whole = Path("model.tvmcast").read_bytes()
    Path("model.tvmcast").write_bytes(whole[:-8] + b"changed!")
    assert "model.tvmcast has changed" in run(IDS)


def test_the_c_example_takes_branches_and_loops(command):
    def model(ids):
        def halve(x):
            return (torch.cond(x.max() > 9, lambda x: x / 2, lambda x: x - 1, (x,)),)

        return torch.while_loop(lambda x: x.max() > 2, halve, (ids.float(),))[0]

    sizes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    tvmcast.compile(model, (torch.from_numpy(IDS),), dynamic_shapes=(sizes,)).save("m.tvmcast")
    run = c_example(command, is_aarch64=False)
    for ids, values in (([[20, 4], [0, 8]], [2, -2, -3, -1]), ([[1, 2], [0, 1]], [1, 2, 0, 1])):
        assert run(np.array(ids)) == "" and np.fromfile("out.raw", "f4").tolist() == values


def test_the_c_example_picks_the_function_for_its_sizes(command):
    def model(ids):
        kept = ids[:, : math.floor(ids.shape[1] * 0.7) + 1].float()
        return kept * 2 if ids.shape[0] > 1 else kept - 1

    sizes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    tvmcast.compile(model, (torch.from_numpy(IDS),), dynamic_shapes=(sizes,)).save("m.tvmcast")
    run = c_example(command, is_aarch64=False)
    for ids in (IDS[:2, :10].copy(), IDS[:1]):
        assert run(ids) == ""
        assert (
            np.fromfile("out.raw", "f4").tolist() == model(torch.from_numpy(ids)).ravel().tolist()
        )


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
def test_a_repositorys_code_is_neither_run_nor_asked_about(command, monkeypatch, file):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=3, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    Path("model/own.py").write_text("open('ran', 'w')")
    classes = {"AutoConfig": "own.Config", "AutoTokenizer": ["own.Tokenizer", None]}
    own = {"model_type": "own", "tokenizer_class": "Tokenizer", "auto_map": classes}
    Path("model", file).write_text(json.dumps(own))
    monkeypatch.setattr("builtins.input", asked := mock.Mock(return_value="n"))
    command("compile", "model", "-o", "m.tvmcast", fails=file == "config.json")
    assert not asked.called and not Path("ran").exists()
