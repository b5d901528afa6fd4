"""Models with short convolutions, Mamba's scan or the delta rule, against transformers."""

import copy
import functools
import threading

import pytest
import torch
import transformers
from checks import assert_same, check, graphs_needed, in_sweep, kernels, on_host
from torch import randn
from torch.export import Dim
from transformers.models.qwen3_5 import modeling_qwen3_5

import tvmcast
from tvmcast.compiler.frontends.transformers import scans

SMALL = {"vocab_size": 60, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
HYBRID = SMALL | {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
BOTH = {"layer_types": ["linear_attention", "full_attention"]}
DELTA = HYBRID | BOTH | {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA = HYBRID | {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 6, "mamba_chunk_size": 4}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "lfm2": HYBRID | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": DELTA | {"head_dim": 8},
    "qwen3_next": DELTA
    | EXPERTS
    | {"head_dim": 8, "num_experts": 4, "shared_expert_intermediate_size": 16},
    "olmo_hybrid": DELTA,
    "kimi_linear": HYBRID
    | BOTH
    | EXPERTS
    | {"num_key_value_heads": 4, "num_local_experts": 4, "kv_lora_rank": 16, "v_head_dim": 8}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "linear_head_dim": 8, "linear_num_heads": 4},
    "mamba": SMALL | {"state_size": 6},
    "jamba": HYBRID
    | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 6},
    "mamba2": SMALL
    | {"num_heads": 8, "head_dim": 8, "n_groups": 2, "state_size": 6, "chunk_size": 4},
    "falcon_h1": MAMBA | {"head_dim": 8, "mamba_d_ssm": 64},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "granitemoehybrid": MAMBA | BOTH | {"num_local_experts": 4, "shared_intermediate_size": 16},
    "nemotron_h": HYBRID
    | {"layers_block_type": ["linear_attention", "full_attention", "mlp"], "num_hidden_layers": 3}
    | {"head_dim": 8, "mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2}
    | {"ssm_state_size": 6, "chunk_size": 4},
    "zamba2": HYBRID
    | {"layers_block_type": ["linear_attention", "hybrid"], "mamba_d_state": 6, "chunk_size": 4},
}


def make(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def families(*quick, among=FAMILIES):
    return pytest.mark.parametrize("family", [x if x in quick else in_sweep(x) for x in among])


def tokens(rows, length):
    return torch.randint(3, 60, (rows, length))


def assert_generates_as(fast, model):
    tvmcast.metrics(reset=True)
    for rows, length, padding in ((1, 11, 0), (2, 10, 3)):
        mask = torch.ones(rows, length, dtype=torch.int64)
        mask[0, :padding] = 0
        given = {"input_ids": tokens(rows, length) * mask, "attention_mask": mask}
        given["max_new_tokens"] = 9
        assert torch.equal(torch.as_tensor(fast.generate(**given)), model.generate(**given))
    assert not tvmcast.metrics().fallbacks


@families("mamba2")
def test_optimize_gives_eagers_tokens(family, no_grad):
    assert_generates_as(tvmcast.optimize(make(family)), make(family))


@families("qwen3_5_text")
def test_an_artifact_gives_eagers_tokens(family, tmp_path, no_grad):
    model = make(family)
    tvmcast.compile(model).save(tmp_path / "model.tvmcast")
    loaded = tvmcast.load(tmp_path / "model.tvmcast")
    assert_generates_as(loaded, model)
    # A long prompt is read in runs, each from the state that the last one left.
    prompt = tokens(1, 515)
    assert_same(torch.as_tensor(loaded(prompt).logits), model(prompt).logits, slack=20)


class Hidden(torch.nn.Module):
    def __init__(self, family, **changes):
        super().__init__()
        self.model = make(family, **changes).base_model
        self.eval()

    def forward(self, ids):
        return self.model(ids, use_cache=False).last_hidden_state


@families("mamba", among=["mamba", "mamba2", "lfm2", "qwen3_5_text", "kimi_linear", "falcon_h1"])
def test_one_forward_pass_serves_every_length(family, no_grad):
    model, sizes = Hidden(family), [{0: Dim("rows"), 1: Dim("length")}]
    compiled = tvmcast.compile(model, (tokens(2, 5),), dynamic_shapes=sizes)
    assert family == "lfm2" or any("linear_recurrence" in name for name in kernels(compiled))
    for ids in (tokens(3, 2), tokens(2, 8), tokens(1, 71)):
        assert_same(compiled(ids), model(ids), slack=10)


@families(among=["mamba", "mamba2", "lfm2", "qwen3_5_text", "falcon_h1"])
def test_a_training_step_on_the_device_gives_eagers_gradients(family, device):
    model, ids = make(family).train(), tokens(2, 6)
    moved = copy.deepcopy(model).to(device)
    for each, given in ((model, ids), (moved, ids.to(device))):
        each(given, labels=given, use_cache=False).loss.backward()
    gradients = ([x.grad for x in each.parameters()] for each in (moved, model))
    assert_same(*map(on_host, gradients), slack=50)
    assert not tvmcast.metrics().fallbacks


def test_no_policy_rounds_the_state(no_grad):
    """Each step adds 2^-12 to a state of 1, which 16 bits would lose."""

    def last_state(state, ones):
        zeros = torch.zeros(1, 16, 2)
        return modeling_qwen3_5.torch_chunk_gated_delta_rule(
            ones, ones, ones * 2, zeros, zeros + 2**-15, 64, state, True
        )[1]

    model, given = make("qwen3_5_text"), (torch.ones(1, 2, 4, 4), torch.ones(1, 16, 2, 4))
    model.forward = last_state
    policy = tvmcast.Policy.default("cuda", "bfloat16", level="O2")
    compiled = tvmcast.compile(model, given, precision=policy)
    assert_same(compiled(*given), last_state(*given))


def test_a_nan_reaches_only_later_steps_of_its_own_head(no_grad):
    def outputs(x, value, gate):
        rule = modeling_qwen3_5.torch_recurrent_gated_delta_rule
        return rule(x, x, value, gate * 30, -gate, None, True, True)

    model, x, value = make("qwen3_5_text"), randn(2, 11, 2, 4), randn(2, 11, 2, 5)
    x[0, 3, 0, 1], value[1, 10, 1, 2], model.forward = torch.nan, torch.nan, outputs
    check(model, x, value, -torch.rand(2, 11, 2))


class Counted(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += "linear_recurrence" in str(function)
        return function(*args, **kwargs or {})


def recurrences_in(call):
    with Counted() as mode:
        call()
    return mode.count


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_replacements_give_the_same_scores_and_state(family, dtype, no_grad):
    """In PyTorch, over a prompt and then a token."""
    model, ids = make(family, initializer_range=0.05).to(dtype), tokens(2, 7)

    def run():
        first = model(ids[:, :-1], use_cache=True)
        cache = next(x for x in first.values() if isinstance(x, transformers.Cache))
        second = model(ids[:, -1:], cache=cache).logits
        fields = (
            vars(x).get(f"{k}_states", {}) for x in cache.layers for k in ("conv", "recurrent")
        )
        return [first.logits, second], [list(field.values()) for field in fields]

    with scans.replaced(model):
        assert recurrences_in(run) >= 2 or family == "lfm2"
        ours = run()
    slack = 10 if dtype == torch.float32 else 5000
    for got, want in zip(*map(torch.utils._pytree.tree_leaves, (ours, run())), strict=True):
        assert_same(got, want, slack if want is None or want.dtype == torch.float32 else 10)


def test_other_threads_and_later_calls_get_the_stock_functions(no_grad):
    model, before, counts = make("qwen3_5_text"), dict(vars(modeling_qwen3_5)), []
    call = functools.partial(model, tokens(1, 5))
    with pytest.raises(KeyError), scans.replaced(model):
        thread = threading.Thread(target=lambda: counts.append(recurrences_in(call)))
        thread.start()
        thread.join()
        counts.append(recurrences_in(call))
        raise KeyError
    assert counts == [0, 1] and vars(modeling_qwen3_5) == before


@pytest.mark.parametrize("name", ["torch_chunk_gated_delta_rule", "l2norm"])
def test_a_patched_function_or_helper_is_kept(name, monkeypatch, no_grad):
    model, stock = make("qwen3_5_text"), getattr(modeling_qwen3_5, name)
    patch = functools.wraps(stock)(lambda x, *args, **kwargs: stock(x.flip(-1), *args, **kwargs))
    monkeypatch.setattr(modeling_qwen3_5, name, patch)
    with scans.replaced(model):
        assert recurrences_in(functools.partial(model, tokens(1, 5))) == 0


def test_optimize_sees_a_helper_that_is_patched_later(monkeypatch, no_grad):
    def step(x, gate):
        rule = modeling_qwen3_5.torch_recurrent_gated_delta_rule
        return rule(x, x, x, gate, gate, use_qk_l2norm_in_kernel=True)[0]

    model, given = make("qwen3_5_text"), (randn(1, 1, 2, 4), -torch.rand(1, 1, 2))
    model.forward = step
    fast = tvmcast.optimize(model)
    tvmcast.metrics(reset=True)
    assert_same(fast(*given), step(*given))
    monkeypatch.setattr(modeling_qwen3_5, "l2norm", lambda x, **_: x * 3)
    assert_same(fast(*given), step(*given))
    assert graphs_needed() == 2 and not tvmcast.metrics().fallbacks


def test_arguments_that_the_op_does_not_take_go_to_the_stock_function(no_grad):
    x, gate = randn(1, 5, 2, 4), -torch.rand(1, 5, 2)
    with scans.replaced(make("qwen3_5_text")):
        rule = functools.partial(modeling_qwen3_5.torch_chunk_gated_delta_rule, x, x)
        assert recurrences_in(lambda: rule(x, gate, gate)) == 1
        assert recurrences_in(lambda: rule(x.double(), gate, gate)) == 0
        assert recurrences_in(lambda: rule(x, gate, gate[..., :1])) == 0
        with pytest.raises(ValueError, match="packed sequences"):
            rule(x, gate, gate, cu_seqlens=torch.tensor([0, 2, 5]))
