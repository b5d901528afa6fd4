"""Policies as data, and their files."""

import json
import pickle

import pytest
import torch

from tvmcast import Policy, TvmcastError

POLICY = Policy.default("cuda:sm_90", torch.float16).override(fp32=["encoder.7.*"], low=["softmax"])


@pytest.fixture
def path(tmp_path):
    POLICY.save(tmp_path / "policy.json")
    return tmp_path / "policy.json"


def test_round_trip(path):
    assert Policy.load(path) == POLICY == pickle.loads(pickle.dumps(POLICY))
    assert json.loads(path.read_text())["version"] == 2


def test_a_file_as_people_save_it(path):
    text = path.read_text().replace('"float16"', '"FP16"').replace('"dtype"', '"Dtype"')
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
        assert Policy.load(path) == POLICY


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 2', '"version": 3', "its version is 3"),
        (
            '"version": 2',
            '"version": "1"',
            "its version is '1', and this tvmcast reads the numbers",
        ),
        ('"dtype"', '"dtpye"', "unknown key 'dtpye'; the valid ones are version, dtype"),
        ('"linear": "low"', '"linear": "lo"', "'linear'.*'lo'; the valid ones are low, fp32"),
        ('"float16"', '"int2"', "the valid ones are float16, bfloat16"),
        ('"storage"', '"dtype"', "'dtype' appears twice"),
        ("{", "", "not a valid policy file"),
    ],
)
def test_a_mistake_is_named(path, old, new, message):
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(TvmcastError, match=message):
        Policy.load(path)


def test_a_null_reason_is_no_reason(path):
    path.write_text(path.read_text().replace('"rule": "low"', '"rule": "low", "reason": null'))
    assert Policy.load(path) == POLICY


def test_a_name_in_both_lists_is_refused():
    with pytest.raises(TvmcastError, match="both fp32 and low"):
        POLICY.override(fp32=["linear"], low=["linear"])
