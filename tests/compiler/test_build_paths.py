"""What is shipped names no folder of the machine that built it."""

import dataclasses
import importlib
import json
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import tokenizers
import torch
import transformers
from checks import ROOT

import tvmcast
from tvmcast.runtime.artifact import container
from tvmcast.runtime.artifact.bundle import bundle

GUARDED = dataclasses.replace(tvmcast.Policy.default("cuda", "float16"), checks_overflow=True)
LAYERS = """def lookup(x, at):
    rows = x[at]
    return rows @ x.T
"""


def texts(contents):
    yield json.dumps(contents.manifest).encode()
    for name, section in contents.sections.items():
        if name.startswith("piece"):
            yield from texts(container.parse(section))
        yield zlib.decompress(section) if name in ("graph", "tokenizer") else bytes(section)


def folders_in(*contents):
    """Which of them are named: temporary folders, our own, and that of the installed packages."""
    temporary, root = Path(tempfile.gettempdir()), ROOT
    folders = [temporary / "tmp", temporary / "pytest-", root / "compiler", root / "tests"]
    folders.append(Path(torch.__file__).parents[1])
    return {folder for folder in folders for text in contents if bytes(folder) in text}


@pytest.fixture
def lookup(tmp_path, monkeypatch):
    (package := tmp_path / "shipped").mkdir()
    (package / "__init__.py").touch()
    (package / "layers.py").write_text(LAYERS)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("shipped.layers").lookup
    del sys.modules["shipped"], sys.modules["shipped.layers"]


def test_errors_and_profiles_name_the_file_in_its_package(lookup, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_RUN_PATH", str(tmp_path / "lib"))
    x, at = torch.randn(5, 4), torch.tensor([1, 2])
    compiled = tvmcast.compile(lookup, (x, at), precision=GUARDED)
    compiled.save(path := tmp_path / "model.tvmcast")
    assert not folders_in(*texts(container.read(path)))
    bundle(path, tmp_path / "bundle", None)
    files = [file for file in (tmp_path / "bundle").rglob("*") if file.is_file()]
    assert not folders_in(*(file.read_bytes() for file in files))
    loaded = tvmcast.load(path)
    with pytest.raises(IndexError, match=r"at shipped/layers\.py:2$"):
        loaded(x, at + 9)
    with pytest.raises(OverflowError, match=r"at shipped/layers\.py:3\."):
        loaded(x * 1e6, at)
    assert {each.origin.file for each in loaded.profile(x, at).kernels} == {"shipped/layers.py"}
    with pytest.raises(IndexError, match=f"at {tmp_path}/shipped/layers.py:2$"):
        compiled(x, at + 9)


@pytest.mark.parametrize("kind", ["cuda", "rocm"])
def test_gpu_code(lookup, tmp_path, toolchain, kind):
    toolchain(kind)
    compiled = tvmcast.compile(lookup, (torch.ones(5, 4), torch.tensor([1])), target=kind)
    compiled.save(path := tmp_path / "model.tvmcast")
    assert not folders_in(*texts(container.read(path)))


def test_an_onnx_file_in_pieces(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 18]>
        net (float[6] x, int64[2] shape) => (float[a, b] y) {
            positive = Relu(x)
            y = Reshape(positive, shape)
        }"""
    onnx.save(onnx.parser.parse_model(text), source := tmp_path / "net.onnx")
    compiled = tvmcast.compile(source, (np.ones(6, "f4"), np.array([2, 3])))
    compiled.save(path := tmp_path / "model.tvmcast")
    contents = container.read(path)
    assert contents.manifest["kind"] == "pieces" and not folders_in(*texts(contents))


def test_a_generator_and_its_tokenizer(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2}, "a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=3, num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    model = transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    tvmcast.compile(model).save(path := tmp_path / "model.tvmcast")
    contents = container.read(path)
    assert "tokenizer" in contents.sections and not folders_in(*texts(contents))
    assert b'"transformers/models/llama/modeling_llama.py"' in next(texts(contents))


def test_conditions_on_sizes(tmp_path):
    def model(x):
        return x[::2].squeeze(0).amax(-1) + x[1].sum()

    shapes = (dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),)
    compiled = tvmcast.compile(model, (torch.ones(6, 5),), dynamic_shapes=shapes)
    compiled.save(path := tmp_path / "model.tvmcast")
    assert not folders_in(*texts(container.read(path)))
    with pytest.raises(ValueError, match=r"at test_build_paths\.py:\d+"):
        tvmcast.load(path)(torch.ones(6, 0))
