"""ONNX files as people have them, against ONNX Runtime. `make sweep` runs these."""

from pathlib import Path

import models
import numpy as np
import onnx
import onnxruntime
import pytest
from checks import slow
from huggingface_hub import hf_hub_download

import tvmcast

pytestmark = slow
MINILM = "Xenova/all-MiniLM-L6-v2"
LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


def in_onnx_runtime(path, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Without this, its products of bytes saturate on a CPU that lacks VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options).run(None, feeds)


def distance(results, expected):
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in expected]
    return max(np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(results, expected))


def error_of(compiled, path, feeds):
    return distance(compiled(**feeds), in_onnx_runtime(path, feeds))


def sentence(length):
    ids, mask = (x.numpy() for x in models.tokens(models.MINILM, length))
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}


def test_minilm(download):
    compiled = tvmcast.compile(path := download(hf_hub_download, MINILM, "onnx/model.onnx"))
    assert all(error_of(compiled, path, sentence(length)) < 1e-4 for length in (3, 16, 128))


def test_quantised_minilm(download):
    """One code that rounds the other way spreads, so ONNX Runtime does not match itself on long
    inputs. There both must be as near to the float file."""
    names = ("onnx/model_quantized.onnx", "onnx/model.onnx")
    path, in_floats = (download(hf_hub_download, MINILM, name) for name in names)
    compiled, feeds = tvmcast.compile(path), sentence(128)
    assert error_of(compiled, path, sentence(3)) < 1e-4
    allowed = distance(in_onnx_runtime(path, feeds), in_onnx_runtime(in_floats, feeds))
    assert error_of(compiled, in_floats, feeds) < 1.1 * allowed


@pytest.mark.parametrize("path", sorted(LIGHT.glob("*.onnx")), ids=lambda path: path.stem)
def test_onnxs_own_models(path):
    graph = onnx.load(path).graph
    (given,) = (x for x in graph.input if x.name not in {w.name for w in graph.initializer})
    shape = [size.dim_value for size in given.type.tensor_type.shape.dim]
    feeds = {given.name: np.random.default_rng(0).random(shape, "float32")}
    assert error_of(tvmcast.compile(path), path, feeds) < 1e-4


def test_a_piper_voice(download):
    file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    compiled = tvmcast.compile(path := download(hf_hub_download, "rhasspy/piper-voices", file))
    for length in (21, 45):
        ids = np.random.default_rng(0).integers(3, 60, (1, length))
        scales = np.array([0, 1, 0], "float32")
        feeds = {"input": ids, "input_lengths": np.array([length]), "scales": scales}
        assert error_of(compiled, path, feeds) < 1e-3
