"""A generator on a GPU: its tokens against the CPU's, and what each costs on the emulator."""

import emulator
import gpu_token
import numpy as np
import pytest
import torch
import transformers
from checks import assert_same, in_sweep, needs_emulator
from generators import CAUSAL, assert_same_tokens, prompts, seeded
from gpu_token import SETTINGS
from models import relative_error

import tvmcast
from tvmcast.runtime.execution.gpu import driver
from tvmcast.runtime.execution.gpu.tensor import GpuTensor

SCORES = {"return_dict_in_generate": True, "output_logits": True}


def layers_of(generator):
    """How many kernels each layer's modules have in a token's step."""
    plan = generator._instance.program.functions["token"].plan
    return np.bincount([int(x.module.split(".")[2]) for x in plan.origins if "layers" in x.module])


@needs_emulator
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("cuda:sm_80", "int4"),
        ("rocm:gfx942", "float16"),
        in_sweep("cuda:sm_80", "float16"),
        in_sweep("rocm:gfx942", "int4"),
    ],
)
def test_a_token_is_one_graph_of_few_launches(name, precision, schedule_for):
    model, options = gpu_token.llama(2, 128), {"precision": precision, "calibration": None}
    ours = tvmcast.compile(model, target=schedule_for(name), **options)
    counts = gpu_token.token(model, ours, precision, 6, counts_bytes=False).counts
    kernels = counts.pop("kernels")
    # The token, the cache's length and capacity, and the next token with its score.
    assert {k: n for k, n in counts.items() if n} == {
        "graph_launches": 1,
        "synchronisations": 1,
        "copied_bytes": 32,
    }
    assert kernels == len(ours._instance.program.functions["token"].plan.calls)
    assert layers_of(ours)[1] == 7
    prompt = [[3, 9, 27, 1, 5, 8]]
    scored = ours.generate(prompt, **SETTINGS, **SCORES)
    assert scored.sequences.tolist() == ours.generate(prompt, **SETTINGS).tolist()
    expected = tvmcast.compile(model, **options)(torch.tensor(scored.sequences)[:, :-1]).logits
    actual = torch.tensor(np.stack(scored.logits, 1))
    assert relative_error(actual, expected[:, 5:]) < (0.02 if precision == "int4" else 3e-3)


@needs_emulator
@pytest.mark.parametrize("precision", ["float16", in_sweep("int4")])
def test_a_token_reads_each_weight_and_key_once(precision, schedule_for):
    model = gpu_token.llama(1, 256 if precision == "float16" else 1024)
    options = {"target": schedule_for("cuda:sm_80"), "precision": precision, "calibration": None}
    counts, needed = gpu_token.token(model, tvmcast.compile(model, **options), precision, 130, True)
    assert needed <= counts["bytes_read"] <= 1.1 * needed


FAMILIES = {
    "llama": CAUSAL,
    "mistral": CAUSAL | {"sliding_window": 4},
    "qwen3_moe": CAUSAL | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "lfm2": CAUSAL | {"layer_types": ["conv", "full_attention"]},
}


@needs_emulator
@pytest.mark.parametrize("family", ["llama", *map(in_sweep, list(FAMILIES)[1:])])
def test_batches_and_long_answers_give_eagers_tokens(family, schedule_for, tmp_path, no_grad):
    eager = seeded(transformers.AutoConfig.for_model(family, **FAMILIES[family]))
    tvmcast.compile(eager, target=schedule_for("cuda:sm_80")).save(tmp_path / "chat")
    ours = tvmcast.load(tmp_path / "chat")
    assert 0.49 < ours.memory_budget / driver.current("cuda").free_and_total_bytes()[0] <= 0.5
    assert_same_tokens(ours, eager, **prompts(1, 7), repetition_penalty=1.5)
    assert_same_tokens(ours, eager, **prompts(1, 7), num_beams=2)
    assert_same_tokens(ours, eager, **prompts(3, 6, 2))
    ids = prompts(1, 5)["input_ids"]
    # The cache moves once.
    with emulator.counting("graph_launches", "graph_builds") as counted:
        long = ours.generate(ids, **SETTINGS | {"max_new_tokens": 140})
    assert counted["graph_builds"] <= 2 and counted["graph_launches"] >= 137
    assert_same(long, eager.generate(ids, max_new_tokens=140))
    there = GpuTensor.uploaded(ids.numpy(), "int64", driver.current("cuda"))
    assert_same(torch.as_tensor(ours.generate(there, **SETTINGS)), ours.generate(ids, **SETTINGS))


def test_a_greedy_token_is_not_chosen_from_nan(schedule_for):
    model = seeded(transformers.LlamaConfig(**CAUSAL | {"num_hidden_layers": 1}))
    first = model.generate(torch.tensor([[3, 4]]), max_new_tokens=1)[0, -1]
    assert first not in (3, 4)
    model.model.embed_tokens.weight.data[first] = torch.nan
    with pytest.raises(tvmcast.TvmcastError, match="the best score is nan"):
        tvmcast.compile(model, target=schedule_for("cuda:sm_80")).generate([[3, 4]], **SETTINGS)
