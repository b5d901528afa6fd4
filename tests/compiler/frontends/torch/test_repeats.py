"""A call that repeats an earlier one is not traced again, and gives the same graph."""

import pytest
import torch
import transformers
from checks import assert_same
from torch import nn, randn
from torch.export import Dim
from torch.nn import functional as F

import tvmcast
from tvmcast.compiler.frontends.torch.capture import repeats
from tvmcast.compiler.frontends.torch.capture.tracing import Traced
from tvmcast.compiler.progress import Progress
from tvmcast.passes.ir import graph_json

BATCH = ({0: Dim("batch")},)


class Layer(nn.Linear):
    def __init__(self, step, number):
        super().__init__(8, 8)
        self.step, self.number = step, number
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        return self.step(self, super().forward(x))


def writes_through_a_view(layer, y):
    y.view(-1, 2, 4)[:, 0].mul_(2)
    return y


def writes_through_a_cast(layer, y):
    same = y.to(torch.float32)
    if layer.number == 2:
        same += 1
    return y


def keeps_state(layer, y):
    layer.total += y.sum(0)
    return y + layer.total


def changes_a_shape_in_place(layer, y):
    z = y.sum(1)
    if layer.number == 2:
        z.unsqueeze_(1)
    return y + (z * 2).reshape(-1, 1) * (z * 2).ndim


def has_regions(layer, y):
    z = y.tanh()
    with torch.autocast("cpu", enabled=False):
        w = z.sin() * y.cos()
    with torch.enable_grad():
        w = w.relu()
    return w + z


def with_known_values(layer, y):
    return y * (torch.tensor(layer.number) + 1).item()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 2


def past_the_modes(layer, y):
    z = y.tanh()
    with torch._C.DisableTorchFunction():
        z = z + y
    return Doubled.apply(z)


STEPS = {
    "a branch on its number": lambda layer, y: y.relu() if layer.number % 3 else y.tanh(),
    "numbers that only look equal": lambda layer, y: (
        (y * [0, 0.0, -0.0, False][layer.number]).reciprocal().sign()
    ),
    "one operand or two": lambda layer, y: y * (y if layer.number % 2 else y.tanh()),
    "several results": lambda layer, y: torch.cat(y.chunk(2, 1)[::-1], 1) + y.max(1, True).values,
    "sizes": lambda layer, y: y + torch.arange(y.shape[0] + 1)[1:, None] / (y.shape[0] * 2),
    "strides": lambda layer, y: (
        (y.t().contiguous().t() if layer.number % 2 else y).reshape(-1).view_as(y)
    ),
    "in place": lambda layer, y: F.silu(y, inplace=True).add_(y),
    "vmap": lambda layer, y: torch.vmap(torch.tanh)(y),
    **{
        step.__name__.replace("_", " "): step
        for step in (
            writes_through_a_view,
            writes_through_a_cast,
            keeps_state,
            changes_a_shape_in_place,
            has_regions,
            with_known_values,
            past_the_modes,
        )
    },
}


def layers(step):
    return nn.Sequential(*(Layer(step, number) for number in range(4))).eval()


def described(model, args, dims):
    """The lowered graph and its conditions, but for the names that tell nodes apart."""
    main = Traced(model, args, {}, dims, Progress(), smallest=2).functions["main"]
    document = graph_json.to_json(main.lowered.graph)
    for node in document["nodes"]:
        node["origin"] = node["origin"]._replace(node="")
    return document, main.interface.constraints.conditions, main.interface.writes


def assert_traced_as_without_repeats(monkeypatch, model, args, dims):
    repeated, stock = [], repeats._add_ops
    monkeypatch.setattr(repeats, "_add_ops", lambda *given: repeated.append(1) or stock(*given))
    ours = described(model, args, dims)
    monkeypatch.setattr(repeats.Tracer, "is_plain", lambda _: False)
    assert repeated and ours == described(model, args, dims)


@pytest.mark.parametrize("name", STEPS)
def test_the_graph_is_that_of_tracing_every_call(name, monkeypatch):
    assert_traced_as_without_repeats(monkeypatch, layers(STEPS[name]), (randn(3, 8),), BATCH)


def test_so_is_a_transformers(monkeypatch):
    config = transformers.GPT2Config(
        n_embd=8, n_head=2, n_layer=3, scale_attn_by_inverse_layer_idx=True, use_cache=False
    )
    model, dims = transformers.GPT2Model(config).eval(), ({0: Dim.AUTO, 1: Dim.AUTO},)
    assert_traced_as_without_repeats(monkeypatch, model, (torch.ones(2, 5).long(),), dims)


def test_a_deeper_model_runs_no_more_ops_on_fake_tensors(monkeypatch):
    counts, stock = [], torch.fx.experimental.proxy_tensor.proxy_call

    def counting(*given):
        counts[-1] += 1
        return stock(*given)

    monkeypatch.setattr(torch.fx.experimental.proxy_tensor, "proxy_call", counting)
    for depth in (2, 6):
        counts.append(0)
        model = nn.Sequential(*(Layer(STEPS["several results"], 0) for _ in range(depth)))
        described(model.eval(), (randn(3, 8),), BATCH)
    assert 0 < counts[0] == counts[1]


def test_one_repeated_layer_takes_an_override_of_its_own():
    model, x = layers(STEPS["in place"]), randn(3, 8)
    policy = tvmcast.Policy.default("cuda", "float16").override(fp32=["2"])
    decisions = tvmcast.compile(model, (x,), precision=policy).explain().ops
    dtypes = {origin.module: dtype for origin, dtype, _ in decisions if origin.op == "linear"}
    assert dtypes == {"0": "float16", "1": "float16", "2": "float32", "3": "float16"}


def test_inputs_that_vary_alike_are_still_apart():
    class Mixing(nn.Module):
        def forward(self, x, y, z):
            return x - 2 * y.add_(1) + 3 * z

    model = tvmcast.optimize(Mixing().eval())
    for rows in (3, 5):
        ours = [randn(rows, 4) for _ in range(3)]
        theirs = [x.clone() for x in ours]
        assert_same((model(*ours), ours), (Mixing()(*theirs), theirs))
    assert not tvmcast.metrics().fallbacks.get("Mixing.forward")


def test_a_model_that_uses_vmap_compiles():
    model, x = (
        layers(lambda _, y: torch.vmap(lambda row: row.reshape(-1) @ row.tanh())(y)[:, None] + y),
        randn(3, 8),
    )
    assert_same(tvmcast.compile(model, (x,))(x), model(x))
