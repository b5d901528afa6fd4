"""Generation with state other than plain keys and values, and steps that are not one graph."""

import copy
import functools

import pytest
import torch
import transformers
from checks import assert_same, graphs_needed, in_sweep, slow
from generators import CAUSAL, assert_same_tokens, prompts, seeded

import tvmcast

pytestmark = pytest.mark.filterwarnings("error::tvmcast.FallbackWarning")
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 3.0, 4.0, 5.0],
    "original_max_position_embeddings": 12,
}
LATENT = {"kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
SHARED = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 4,
    "vocab_size_per_layer_input": CAUSAL["vocab_size"],
    "hidden_size_per_layer_input": 8,
    "laurel_rank": 4,
    "activation_sparsity_pattern": [0.0] * 4,
}


@pytest.fixture(autouse=True)
def inference():
    tvmcast.metrics(reset=True)
    with torch.no_grad():
        yield


def with_a_convolution():
    return seeded(transformers.Lfm2Config(**CAUSAL, layer_types=["conv", "full_attention"]))


def with_longrope():
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 12}
    config = CAUSAL | lengths | {"num_hidden_layers": 1}
    return seeded(transformers.Phi3Config(**config, rope_parameters=dict(LONGROPE)))


def with_latent_attention():
    config = CAUSAL | LATENT | {"num_key_value_heads": 4, "head_dim": 4, "q_lora_rank": 16}
    return seeded(transformers.DeepseekV3Config(**config, first_k_dense_replace=2))


def with_shared_keys():
    return seeded(transformers.Gemma3nTextConfig(**CAUSAL | SHARED))


def test_a_recurrent_state_follows_what_transformers_does_to_its_cache():
    eager = with_a_convolution()
    fast = tvmcast.optimize(copy.deepcopy(eager))
    assert_same_tokens(fast, eager, **prompts(1, 7))
    assert_same_tokens(fast, eager, **prompts(2, 6, 2), num_beams=2)
    assert graphs_needed() == 3

    ids, found = prompts(1, 9)["input_ids"], []
    for model in (fast, eager):
        cache = transformers.DynamicCache(config=eager.config)
        step = functools.partial(model, use_cache=True, logits_to_keep=1)
        step(ids[:, :6], cache=cache)
        branch = copy.deepcopy(cache)
        logits = [step(ids[:, at, None], cache=cache).logits for at in (6, 7)]
        logits.append(step(ids[:, 8:], cache=branch).logits)
        # PyTorch goes on from what either left.
        logits.append(eager(ids[:, 7:], cache=cache).logits)
        logits.append(step(ids[:, :1], cache=cache).logits)
        held = cache.layers[0].conv_states[0].clone(), int(cache.get_seq_length())
        cache.reset()
        found.append([logits, held, step(ids[:, 2:], cache=cache).logits])
    assert_same(*found, slack=5)


def test_an_artifact_keeps_a_recurrent_state_over_a_long_prompt(tmp_path):
    eager = with_a_convolution()
    tvmcast.compile(eager).save(tmp_path / "model.tvmcast")
    loaded = tvmcast.load(tmp_path / "model.tvmcast")
    for sizes in [(1, 1), (1, 2), (3, 9, 2), (1, 513), (1, 530)]:
        assert_same_tokens(loaded, eager, **prompts(*sizes))
    inside = prompts(1, 5)
    inside["attention_mask"][0, 2] = 0
    with pytest.raises(tvmcast.TvmcastError, match="padding on the inside"):
        loaded.generate(**inside)


@slow
def test_a_recurrent_state_on_the_gpu(schedule_for, toolchain):
    toolchain("cuda")
    eager = with_a_convolution()
    generator = tvmcast.compile(eager, target=schedule_for("cuda:sm_80"))
    assert_same_tokens(generator, eager, **prompts(2, 5, 1), max_new_tokens=4)


@slow
def test_a_model_that_cannot_go_on_from_its_state_reads_a_prompt_whole():
    eager = seeded(transformers.MambaConfig(**CAUSAL, state_size=8))
    generator = tvmcast.compile(eager)
    for sizes in [(1, 530), (2, 5, 1)]:
        assert_same_tokens(generator, eager, **prompts(*sizes))


def test_longrope_switches_its_table_with_no_fallback():
    eager = with_longrope()
    fast = tvmcast.optimize(copy.deepcopy(eager))
    for sizes in [(1, 7), (1, 15), (1, 3)]:
        assert_same_tokens(fast, eager, **prompts(*sizes))


@pytest.mark.parametrize(
    "build", [in_sweep(x) for x in (with_longrope, with_latent_attention, with_shared_keys)]
)
def test_other_attention_gives_transformers_tokens(build):
    eager = build()
    for ours in (tvmcast.optimize(copy.deepcopy(eager)), tvmcast.compile(eager)):
        assert_same_tokens(ours, eager, **prompts(1, 7))
        # A generator refuses a padded prompt that grows past longrope's switch.
        is_limited = build is with_longrope and not isinstance(ours, torch.nn.Module)
        assert_same_tokens(ours, eager, **prompts(2, 6, 2), max_new_tokens=6 if is_limited else 12)


def test_attention_that_is_causal_only_under_a_mask_is_refused():
    config = transformers.GemmaConfig(**CAUSAL, use_bidirectional_attention=True)
    ids = prompts(1, 5)["input_ids"]
    with pytest.raises(tvmcast.TvmcastError, match="causal only in a padded batch"):
        tvmcast.compile(seeded(config), (ids,), {"use_cache": False})


class Branching(torch.nn.Module):
    def forward(self, x):
        return x.tanh() if x.sum() > 0 else x.relu()


@pytest.mark.parametrize("obstacle", ["a branch", in_sweep("a static cache")])
def test_the_products_of_a_step_that_is_not_one_graph_keep_their_tier(obstacle, monkeypatch):
    monkeypatch.setattr("tvmcast.runtime.core.metrics._warned", set())
    eager = seeded(transformers.LlamaConfig(**CAUSAL | {"num_hidden_layers": 1}))
    options = prompts(1, 5) | {"max_new_tokens": 4}
    if obstacle == "a branch":
        eager.model.layers[0].input_layernorm = Branching().eval()
    else:
        options["cache_implementation"] = "static"
    fast = tvmcast.optimize(copy.deepcopy(eager), "float16")
    options |= {"output_logits": True, "return_dict_in_generate": True}
    with pytest.warns(tvmcast.FallbackWarning, match="compiled one by one"):
        ours, theirs = (torch.cat(x.generate(**options).logits) for x in (fast, eager))
    assert 1e-5 < (ours - theirs).norm() / theirs.norm() < 2e-2
    # Four projections, the MLP as one, the embedding and the head.
    assert tvmcast.metrics().executions == 7 * 4
    assert set(tvmcast.metrics().fallbacks) == {
        f"Llama{name}.forward" for name in ("ForCausalLM", "Model", "DecoderLayer", "Attention")
    }
