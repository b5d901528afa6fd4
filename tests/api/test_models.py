"""Whole models, pretrained ones as they are loaded."""

import models
import pytest
import torch
import transformers
from checks import SWEEP, assert_same, in_sweep, slow
from models import pretrained, relative_error, tokens
from torch.export import Dim

import tvmcast

T5 = "google/flan-t5-small"


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", models.CASES if SWEEP else ["minilm-16", "unet", "llama-block"])
def test_benchmark_model_in_float32(name, download):
    case = download(models.CASES[name])
    actual = tvmcast.compile(case.model, case.args)(*case.args)
    assert relative_error(actual, case.model(*case.args)) <= 1e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["minilm-16", in_sweep("gpt2")])
def test_16_bit_error_is_near_autocasts(name, dtype, download):
    """`make bench` reports the same for the models that autocast is very slow on."""
    case = download(models.CASES[name])
    expected = case.model(*case.args)
    with torch.autocast("cpu", dtype):
        allowed = 1.5 * relative_error(case.model(*case.args), expected)
    actual = tvmcast.compile(case.model, case.args, precision=dtype)(*case.args)
    assert 1e-5 < relative_error(actual, expected) <= allowed


@slow
def test_one_minilm_build_serves_every_length(download):
    model = download(pretrained, transformers.AutoModel, models.MINILM)
    ids, mask = tokens(models.MINILM, 512)
    dims = {0: Dim("batch"), 1: Dim("length", max=512)}
    example = {"input_ids": ids[:, :8], "attention_mask": mask[:, :8]}
    compiled = tvmcast.compile(model, (), example, dynamic_shapes=dict.fromkeys(example, dims))
    for batch, length in [(1, 1), (1, 2), (3, 7), (2, 100), (1, 129), (1, 511), (1, 512)]:
        given = {"input_ids": ids[:, :length].repeat(batch, 1)}
        given["attention_mask"] = mask[:, :length].repeat(batch, 1)
        given["attention_mask"][1:, length // 2 :] = 0
        actual, expected = compiled(**given), model(**given)
        assert type(actual) is type(expected)
        assert relative_error(actual, expected) <= 1e-4


@slow
def test_t5_matches_in_float32_and_overflows_under_the_cuda_policy(download):
    model = download(pretrained, transformers.T5EncoderModel, T5)
    args = tokens(T5, 24)
    assert relative_error(tvmcast.compile(model, args)(*args), model(*args)) <= 1e-4
    with torch.autocast("cpu", torch.float16):
        assert model(*args).last_hidden_state.isnan().any()
    policy = tvmcast.Policy.default("cuda", "float16")
    assert tvmcast.compile(model, args, precision=policy)(*args).last_hidden_state.isnan().any()


def test_a_causal_model_returns_its_cache():
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=50)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (1, 6))
    actual, expected = tvmcast.compile(model, (ids,))(ids), model(ids)
    assert_same(actual.logits, expected.logits)
    ours, theirs = (model(ids[:, :1], cache=each.cache) for each in (actual, expected))
    assert_same(ours.logits, theirs.logits)
