"""No command writes its output over one of its inputs."""

import py_compile
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper

import tvmcast
from tvmcast.cli.commands import main

SOURCE = """
import safetensors.torch, torch
from sizes_of_net import WIDTH

def build():
    model = torch.nn.Linear(WIDTH, 3).eval()
    model.load_state_dict({**torch.load("weight.pt"), **safetensors.torch.load_file("bias")})
    return model, (torch.ones(2, WIDTH),)
"""
FIT = "--max-error 0.1 --sample x.npy"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    model, x = torch.nn.Linear(4, 3).eval(), torch.ones(2, 4)
    (folder / "small_net.py").write_text(SOURCE)
    (folder / "sizes_of_net.py").write_text("WIDTH = 4")
    torch.save({"weight": model.weight}, folder / "weight.pt")
    safetensors.torch.save_file({"bias": model.bias}, folder / "bias")
    np.save(folder / "x.npy", x.numpy())
    torch.export.save(torch.export.export(model, (x,)), folder / "net.pt2")
    tvmcast.Policy.default().save(folder / "policy.json")
    tvmcast.compile(model, (x,)).save(folder / "artifact.npz")
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        "net",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, (2, 4))],
        [helper.make_empty_tensor_value_info("y")],
        [numpy_helper.from_array(np.ones((4, 3), "f4"), "w")],
    )
    outside = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
    onnx.save(helper.make_model(graph), folder / "net.onnx", **outside)
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=0, num_attention_heads=1
    )
    transformers.BertModel(config).save_pretrained(folder / "bert")
    (folder / "bert" / "README.md").write_text("Nothing reads this.")
    np.save(folder / "ids.npy", np.ones((1, 3), "i8"))
    return folder


@pytest.fixture(autouse=True)
def folder(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "work"))
    monkeypatch.setattr(sys, "path", sys.path[:])
    py_compile.compile("sizes_of_net.py")
    yield
    for name in ("small_net", "sizes_of_net"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("command", "victim"),
    [
        ("compile net.pt2", "net.pt2"),
        ("compile net.pt2 --policy policy.json", "policy.json"),
        ("compile net.pt2 --input input=x.npy", "x.npy"),
        ("compile net.onnx", "net.onnx"),
        ("compile net.onnx", "net.data"),
        ("compile small_net.py:build", "small_net.py"),
        ("compile small_net:build", "small_net.py"),
        ("compile small_net:build", "sizes_of_net.py"),
        ("compile small_net:build", "weight.pt"),
        ("compile small_net:build", "bias"),
        ("compile bert -i ids.npy", "bert/config.json"),
        ("compile bert -i ids.npy", "bert/model.safetensors"),
        ("compile bert -i ids.npy", "bert/README.md"),
        (f"fit-policy net.pt2 {FIT}", "x.npy"),
        (f"fit-policy net.pt2 {FIT} --start policy.json", "policy.json"),
        (f"fit-policy net.onnx {FIT}", "net.data"),
        ("run artifact.npz x.npy", "x.npy"),
        ("run artifact.npz -i input=x.npy", "x.npy"),
        ("run artifact.npz x.npy", "artifact.npz"),
    ],
)
def test_an_input_is_not_overwritten(command, victim, capsys):
    before = Path(victim).read_bytes()
    Path("soft.npz").symlink_to(victim)
    Path("hard.npz").hardlink_to(victim)
    for output in (victim, "soft.npz", "hard.npz"):
        assert main([*command.split(), "-o", output]) == 1
        assert "name another output" in capsys.readouterr().err
        assert Path(output).read_bytes() == before


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("compile small_net:build", "net.data"),
        ("compile bert -i ids.npy", "bert/model.tvmcast"),
        ("fit-policy bert --max-error 0.1 --sample ids.npy", "bert/policy.json"),
        ("run artifact.npz x.npy", "ids.npy"),
    ],
)
def test_any_other_file_is_replaced(command, output):
    for _ in range(2):
        before = Path(output).stat().st_ino if Path(output).exists() else None
        assert main([*command.split(), "-o", output]) == 0
        assert Path(output).stat().st_ino != before
