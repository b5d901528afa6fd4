"""`torch.compile(backend="tvmcast")`."""

import copy
import gc

import pytest
import torch
from checks import assert_same, graphs_needed, on_host, run_script
from torch import nn, randn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tvmcast
from tvmcast.runtime.execution import weights


@pytest.fixture(autouse=True)
def fresh():
    torch._dynamo.reset()
    tvmcast.metrics(reset=True)


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="tvmcast", dynamic=dynamic, options=options or None)


def test_the_backend_is_found_with_no_import():
    script = """
        import torch
        print(torch.compile(lambda x: x * 2 + 1, backend="tvmcast")(torch.ones(1)).item())
        import tvmcast
        print(tvmcast.metrics().executions, torch._C._get_privateuse1_backend_name())
    """
    assert run_script(script).split() == ["3.0", "1", "privateuseone"]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 2)

    def forward(self, x):
        hidden = self.first(x).tanh()
        hidden = hidden * 2 if hidden.sum() > 0 else -hidden
        return self.second(hidden).t()


@pytest.mark.parametrize("place", ["cpu", "tvm"])
def test_forward_and_backward_across_graph_breaks(device, place):
    model = Branching()
    ours = copy.deepcopy(model).to(place)
    for x in (randn(3, 6), -randn(3, 6), randn(5, 6), randn(9, 6)):
        actual, expected = compiled(ours)(x.to(place)), model(x)
        assert actual.device.type == place and actual.stride() == expected.stride()
        assert_same(on_host(actual), expected)
        actual.square().sum().backward()
        expected.square().sum().backward()
    assert_same(*(on_host([p.grad for p in m.parameters()]) for m in (ours, model)))
    assert tvmcast.metrics().executions >= 16 and not tvmcast.metrics().fallbacks


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_changed_weights_are_seen_unless_frozen(freeze, precision):
    models, x = [nn.Linear(8, 8).bfloat16().float() for _ in range(2)], randn(4, 8)
    for model in models:
        fast, before = compiled(model, freeze=freeze, precision=precision), model(x)
        assert_same(fast(x), before)
        model.weight.data.mul_(2)
        assert_same(fast(x), before if freeze else model(x))


def test_one_dynamic_graph_serves_every_size():
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    fast = compiled(lambda x: (model(x).flatten(0, 1), x.shape[1] * 2), dynamic=True)
    for shape in ((3, 5, 16), (2, 37, 16), (7, 2, 16)):
        x = randn(shape)
        with torch.no_grad():
            assert_same(fast(x), (model(x).flatten(0, 1), shape[1] * 2))
    assert graphs_needed() == 1 and not tvmcast.metrics().fallbacks


def test_writes_views_and_layouts():
    def model(x, image):
        x.add_(1)
        return x[1:], F.relu(image) * 2, torch.tensor([1.0, 2.0]) * x[:2, 0]

    args = randn(6, 4)[::2], randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    theirs = copy.deepcopy(args)
    actual, expected = compiled(model)(*args), model(*theirs)
    assert_same((actual, args), (expected, theirs))
    assert actual[1].stride() == expected[1].stride()
    assert actual[0].data_ptr() == args[0][1:].data_ptr()


@pytest.mark.filterwarnings("ignore::tvmcast.FallbackWarning")
def test_an_op_with_no_lowering_falls_back_alone():
    def model(x):
        return torch.linalg.inv(x @ x.t() + torch.eye(4)).t().relu()

    x = randn(4, 4)
    assert_same(compiled(model)(x), model(x), slack=5)
    assert tvmcast.metrics().fallbacks["aten.linalg_inv_ex.default"] == 1
    assert tvmcast.metrics().executions == 2
    with pytest.raises(tvmcast.UnsupportedOpError, match="linalg_inv_ex"):
        compiled(model, strict=True)(x)


def test_dropout_is_fresh_and_seeded():
    fast, x = compiled(lambda x: F.dropout(x)), torch.ones(200)
    torch.manual_seed(3)
    first, second = fast(x), fast(x)
    torch.manual_seed(3)
    assert torch.equal(fast(x), first) and not torch.equal(first, second)


def test_overrides_name_modules_as_the_model_does():
    model, x = Branching().eval(), randn(3, 6)
    policy = tvmcast.Policy.default("cuda", "bfloat16").override(fp32=["0.first"])
    whole = nn.Sequential(nn.ModuleDict({"first": model.first}))
    with torch.no_grad():
        assert_same(compiled(lambda x: whole[0]["first"](x), precision=policy)(x), model.first(x))


def test_an_unknown_option_lists_the_valid_ones():
    with pytest.raises(Exception, match="'frieze'; the valid ones are precision, target, freeze"):
        compiled(lambda x: x + 1, frieze=True)(randn(2))


@pytest.mark.parametrize("place", ["cpu", "tvm"])
def test_a_checkpointed_random_op_repeats_its_draw(place, device):
    def model(x):
        return checkpoint(lambda x: (x * torch.rand_like(x)).square(), x, use_reentrant=False)

    x = torch.ones(64).to(place).requires_grad_()
    result = torch.compile(model, backend="tvmcast")(x)
    between, state = torch.rand(64, device=device), torch.tvm.get_rng_state()
    result.sum().backward()
    assert_same(x.grad.cpu(), 2 * result.detach().cpu())
    assert torch.equal(torch.tvm.get_rng_state(), state) and not torch.equal(
        between.square().cpu(), result.cpu()
    )


@torch.no_grad()
def test_frozen_graphs_of_one_model_share_its_prepared_weights():
    model = nn.Linear(64, 96).eval()
    compiled = torch.compile(model, backend="tvmcast", dynamic=False, options={"freeze": True})
    counts = []
    for rows in (20, 30, 40):
        x = randn(rows, 64)
        assert_same(compiled(x), model(x))
        gc.collect()
        counts.append(len(weights._prepared))
    assert counts[0] == counts[1] == counts[2] > 0
