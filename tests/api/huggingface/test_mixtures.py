"""transformers' mixtures of experts, at each entrance."""

import copy
import threading

import pytest
import torch
import transformers
from checks import assert_same, graphs_needed, in_sweep, on_host, slow
from generators import CAUSAL, assert_same_tokens, prompts, seeded
from models import relative_error

import tvmcast

pytestmark = pytest.mark.filterwarnings("error::tvmcast.FallbackWarning")
ROUTED = CAUSAL | {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8}
GROUPS = {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "moe_intermediate_size": 16}
HEADS = {"num_key_value_heads": 4, "head_dim": 4, "v_head_dim": 8}
FAMILIES = {
    "Mixtral": ROUTED,
    "Qwen3Moe": ROUTED | {"moe_intermediate_size": 16},
    "GptOss": ROUTED | {"sliding_window": 4},
    "DeepseekV3": ROUTED | LATENT | GROUPS | HEADS | {"num_local_experts": 8},
    "GraniteMoe": ROUTED | {"num_local_experts": 6, "num_experts_per_tok": 3},
}


def mixture(family, implementation="grouped_mm", **options):
    model = seeded(getattr(transformers, f"{family}Config")(**FAMILIES[family] | options))
    model.set_experts_implementation(implementation)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    return model


def block(family="GptOss", implementation="grouped_mm"):
    return mixture(family, implementation, num_hidden_layers=1).model.layers[0].mlp


@pytest.mark.parametrize(
    ("family", "entrance"),
    [
        (family, entrance)
        if (family, entrance) == ("GptOss", "artifact")
        else in_sweep(family, entrance)
        for family in FAMILIES
        for entrance in ("optimize", "artifact")
    ],
)
def test_a_mixture_gives_eagers_tokens(family, entrance, tmp_path, no_grad):
    eager = mixture(family)
    if entrance == "optimize":
        ours = tvmcast.optimize(copy.deepcopy(eager))
    else:
        tvmcast.compile(eager).save(tmp_path / "model.tvmcast")
        ours = tvmcast.load(tmp_path / "model.tvmcast")
    assert_same_tokens(ours, eager, **prompts(1, 7))
    assert_same_tokens(ours, eager, **prompts(2, 6, 2))


@slow
def test_experts_that_loop_in_python_generate_with_no_fallback(no_grad):
    eager = mixture("Mixtral", "eager", num_hidden_layers=1)
    for ours in (tvmcast.optimize(copy.deepcopy(eager)), tvmcast.compile(eager)):
        assert_same_tokens(ours, eager, **prompts(1, 7))


@pytest.mark.parametrize("implementation", ["eager", in_sweep("batched_mm")])
def test_a_trace_leaves_the_experts_as_other_threads_know_them(implementation, no_grad):
    model, x = block("Mixtral", implementation), torch.randn(1, 2, 32)
    experts, expected = model.experts, model(x)

    def gate(rows):
        seen = []
        other = threading.Thread(target=lambda: seen.append(set(vars(experts))))
        other.start()
        other.join()
        assert seen == [names]
        return type(experts)._apply_gate(experts, rows)

    experts._apply_gate = gate
    names = set(vars(experts))
    assert_same(tvmcast.compile(model, (x,))(x), expected)
    assert set(vars(experts)) == names
    del experts._apply_gate
    fast = tvmcast.optimize(model)
    tvmcast.metrics(reset=True)
    assert_same([fast(x), fast(x)], [expected] * 2)
    assert graphs_needed() == 1


def test_an_implementation_of_the_users_own_is_the_one_that_runs(monkeypatch, no_grad):
    eager, x = block("Mixtral"), torch.randn(1, 2, 32)
    interface = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS
    monkeypatch.setitem(interface, "doubling", lambda experts, rows, *routes: rows * 2)
    eager.experts.config._experts_implementation = "doubling"
    assert_same(tvmcast.compile(eager, (x,))(x), x * 2)


@pytest.mark.parametrize("implementation", ["grouped_mm", in_sweep("batched_mm")])
def test_torch_compile_runs_a_mixture_and_its_gradients(implementation):
    eager, x, found = block(implementation=implementation), torch.randn(2, 5, 32), []
    for model in (torch.compile(copy.deepcopy(eager), backend="tvmcast", fullgraph=True), eager):
        result = model(x)[0]
        found.append([result, torch.autograd.grad(result.square().sum(), [*model.parameters()])])
    assert_same(*found, slack=5)


def test_a_mixture_trains_on_the_device_in_one_graph(device):
    eager, found = block(), []
    moved = copy.deepcopy(eager).to(device)
    for x in (torch.randn(2, 5, 32), torch.randn(2, 5, 32)):
        for model, given in ((moved, x.to(device)), (eager, x)):
            model.zero_grad()
            (result := model(given)[0]).square().sum().backward()
            tvmcast.sync()
            found.append(on_host([result, [x.grad for x in model.parameters()]]))
        assert_same(*found[-2:], slack=5)
    assert graphs_needed() == 1 and not tvmcast.metrics().fallbacks


@slow
def test_a_fit_and_the_reports_see_the_experts_products(no_grad):
    eager, samples = block("Mixtral"), [(torch.randn(1, 2, 32),) for _ in range(3)]
    policy = tvmcast.fit_policy(eager, samples, max_error=5e-3, start="int8")
    assert "experts:grouped_mm" in policy.reasons
    compiled = tvmcast.compile(eager, samples[0], precision=policy)
    assert relative_error(compiled(*samples[0]), eager(*samples[0])) < 5e-3
    products = [x for x in compiled.explain().ops if x.origin.op == "grouped_mm"]
    assert len(products) == 2 and all("weights in float16" in x.reason for x in products)
    assert "grouped_mm" in repr(compiled.profile(*samples[0]))
    measured = tvmcast.numerics(eager, samples[0], precision="int4").ops
    assert all(x.error > 0.03 for x in measured if x.origin.op == "grouped_mm")
