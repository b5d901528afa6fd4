"""What was true while tracing is checked when running: sizes, strides, objects and aliasing."""

import copy
import dataclasses
import math
import pickle

import numpy as np
import pytest
import torch
import transformers
from checks import assert_same
from torch import nn, randn
from torch.export import Dim
from torch.nn import functional as F

import tvmcast
from tvmcast import TvmcastError

ROWS = ({0: Dim.DYNAMIC},)


@pytest.fixture(params=["compiled", "loaded"])
def build(request, tmp_path):
    def make(model, *args, **options):
        compiled = tvmcast.compile(model, args, **options)
        if request.param == "compiled":
            return compiled
        compiled.save(tmp_path / "model.tvmcast")
        return tvmcast.load(tmp_path / "model.tvmcast")

    return make


OWN_FUNCTIONS = {
    "a branch": lambda x: x * 2 if x.shape[0] > 1 else x - 5,
    "a branch on emptiness": lambda x: x.sum() / len(x.T[:1]) if x.numel() else x.new_ones(()),
    "a guarded divisor": lambda x: (x.sum() + 1) / max(x.shape[0], 1),
    "a flag that is always set from 2 on": lambda x: x.sum() + (x.shape[0] >= 1),
    "a slice that is cut short": lambda x: x[:2] + 1,
    "a slice from the end": lambda x: (x[-2:], x[1:]),
    "squeeze": lambda x: x.squeeze(),
    "a diagonal": lambda x: x[:, :2].diagonal(),
    "a size that is 1 from 2 on, broadcast": lambda x: x.diagonal(1)[1:] + 1,
}


@pytest.mark.parametrize("case", OWN_FUNCTIONS)
def test_sizes_of_0_and_1_get_the_graph_that_eager_takes(case, build):
    model = OWN_FUNCTIONS[case]
    compiled = build(model, randn(5, 3), dynamic_shapes=ROWS)
    for x in (randn(rows, 3) for rows in (7, 2, 1, 0)):
        assert_same(compiled(x), model(x))


def test_a_small_size_that_eager_refuses_is_refused_by_name(build):
    compiled = build(lambda x: x[1] * 2, randn(5, 3), dynamic_shapes=({0: Dim("rows")},))
    for rows in (0, 1):
        with pytest.raises(TvmcastError, match=f"rows != {rows}, as select.*axis 0 of 'x'"):
            compiled(randn(rows, 3))


def test_two_sizes_that_are_small_together_stay_in_bounds(build):
    compiled = build(
        lambda a, b: torch.cat([a, b])[3] + 1, randn(5), randn(6), dynamic_shapes=ROWS * 2
    )
    assert compiled(torch.zeros(1), torch.ones(3)) == 2
    with pytest.raises(TvmcastError, match=r"in bounds \(.*b.shape\[0\] = 2"):
        compiled(randn(1), randn(2))


def test_functions_share_weights_and_only_a_differing_graph_gets_one(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=500, num_hidden_layers=1, use_cache=False, **sizes)
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(500, (3, 9))
    compiled = tvmcast.compile(
        model, (ids,), dynamic_shapes=({0: Dim("batch"), 1: Dim("length", max=99)},)
    )
    compiled.save(path := tmp_path / "model.tvmcast")
    loaded = tvmcast.load(path)
    # The model branches on a batch of one, and on a single token.
    assert len(loaded.manifest["other_functions"]) == 3
    assert loaded.manifest["sections"]["weights"]["size"] < 1.1 * compiled.explain().weight_bytes
    assert [size[0][1] for size in loaded.manifest["inputs"][0]["shape"]] == ["batch", "length"]
    for given in (ids[:1, :1], ids[:, :1], ids[:1], ids):
        assert_same(loaded(given).logits, model(given).logits.detach())


def test_an_exported_program_refuses_a_small_size_at_which_its_graph_is_wrong():
    class Front(nn.Module):
        def forward(self, x):
            return x[:2] + 1

    compiled = tvmcast.compile(
        torch.export.export(Front(), (randn(5),), dynamic_shapes=ROWS), (randn(5),)
    )
    with pytest.raises(TvmcastError, match=r"x.shape\[0\] != 1, as slice"):
        compiled(randn(1))


SIZE_ARITHMETIC = {
    "round": lambda x: x + round(x.shape[0] / 2) + round(x.shape[0] * 0.3),
    "trunc of a negative": lambda x: (
        x + math.trunc((x.shape[0] - 20) / 3) + math.trunc(5 - x.shape[0] * 0.7)
    ),
    "a fraction as a length": lambda x: x[: math.floor(x.shape[0] * 0.7)],
    "a square root as a length": lambda x: x.new_ones(math.ceil(torch.sym_sqrt(x.shape[0]))),
    "comparisons": lambda x: x * (x.shape[0] > 11) + (x.shape[0] % 3 == 0),
    "linear": lambda x: F.interpolate(x[None, None], scale_factor=0.7, mode="linear"),
    "nearly the same length": lambda x: F.interpolate(
        x[None, None], scale_factor=1.05, mode="linear"
    ),
    "nearest": lambda x: F.interpolate(x[None, None], scale_factor=2.05),
}


@pytest.mark.parametrize("case", SIZE_ARITHMETIC)
def test_arithmetic_on_sizes_rounds_as_pythons_does(case, build):
    model = SIZE_ARITHMETIC[case]
    compiled = build(model, randn(12), dynamic_shapes=ROWS)
    for x in map(randn, (5, 10, 15, 19, 22, 90, 170)):
        assert_same(compiled(x), model(x), slack=3)


def transposed():
    return torch.arange(12.0).view(3, 4).t()


LAYOUT_MATTERS = {
    "contiguous": lambda x: x.contiguous().mul_(3),
    "reshape": lambda x: (x.reshape(-1).add_(1), x.sum()),
    "as_strided": lambda x: x.as_strided((2, 2), (1, 2)) + 0,
    "a branch": lambda x: x + 1 if x.is_contiguous() else x - 1,
    "a stride as a number": lambda x: x * x.stride(0),
}


@pytest.mark.parametrize("case", LAYOUT_MATTERS)
def test_a_model_that_depends_on_strides_keeps_the_examples(case, build):
    model, makers = LAYOUT_MATTERS[case], [transposed, lambda: transposed().contiguous()]
    for same, other in (makers, makers[::-1]):
        compiled, ours, theirs = build(model, same()), same(), same()
        assert_same([compiled(ours), ours], [model(theirs), theirs])
        with pytest.raises(TvmcastError, match="'x': expected strides"):
            compiled(other())


def test_a_storage_offset_that_matters_is_kept(build):
    def model(x):
        return x.as_strided((2,), (1,), 2) + 0

    memory = torch.arange(9.0)
    compiled = build(model, memory[1:6])
    assert_same(compiled(memory[1:6]), model(memory[1:6]))
    with pytest.raises(TvmcastError, match="expected storage offset 1"):
        compiled(memory[2:7])


def test_a_model_that_only_asks_about_strides_takes_any(build):
    def model(x):
        x = x if x.is_contiguous() else x.contiguous()
        return (x * 2).reshape(-1).add_(1)

    assert_same(build(model, randn(4, 3))(transposed()), model(transposed()))
    assert_same(
        build(lambda x: x.t().view(-1) + 1, transposed())(transposed()), torch.arange(12.0) + 1
    )


@dataclasses.dataclass(slots=True)
class Inner:
    scale: float


class Settings:
    def __init__(self):
        self.inner, self.axes, self.tags = Inner(2.0), [0], {"a"}


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda s: setattr(s.inner, "scale", 3.0), "settings.inner.scale"),
        (lambda s: s.axes.append(1), "settings.axes"),
        (lambda s: s.tags.add("b"), "settings.tags"),
    ],
)
def test_an_object_that_changed_in_place_is_refused(change, name):
    def model(x, settings):
        return x.sum(settings.axes) * settings.inner.scale * len(settings.tags)

    x, settings = randn(2, 3), Settings()
    compiled = tvmcast.compile(model, (x, settings))
    for same in (compiled, copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert_same(same(x, Settings()), model(x, settings))
    change(settings)
    with pytest.raises(TvmcastError, match=f"argument '{name}'"):
        compiled(x, settings)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.filterwarnings("ignore::tvmcast.FallbackWarning")
def test_torch_compile_follows_arguments_into_and_out_of_overlap(on_device, device):
    def step(a, b):
        return a.add_(1) * b

    torch._dynamo.reset()
    compiled = torch.compile(step, backend="tvmcast")
    for start in (5, 2, 1, 5):
        ours, theirs = torch.arange(10.0).to(device if on_device else "cpu"), torch.arange(10.0)
        result = compiled(ours[:5], ours[start : start + 5]).cpu()
        assert_same([result, ours.cpu()], [step(theirs[:5], theirs[start : start + 5]), theirs])
    assert tvmcast.metrics().fallbacks == {"a torch.compile graph": 2}


def test_narrower_indices_are_taken_only_where_they_mean_the_same(build):
    table, ids = randn(9, 2), torch.tensor([[3, 8, 0]])
    compiled = build(lambda ids, count: F.embedding(ids[:, 1:], table) * count.sum(), ids, ids + 0)
    assert_same(compiled(ids.int(), ids), compiled(ids, ids))
    assert np.array_equal(compiled(ids.numpy().astype("u2"), ids.numpy()), compiled(ids, ids))
    with pytest.raises(TvmcastError, match=r"'count': expected dtype torch.int64, got torch.int32"):
        compiled(ids, ids.int())


def test_a_derived_size_of_1_is_checked_too():
    def model(x):
        return x[::2].squeeze(0)

    compiled = tvmcast.compile(model, (randn(9, 3),), dynamic_shapes=({0: Dim.DYNAMIC},))
    for rows in (1, 3, 8):
        assert_same(compiled(x := randn(rows, 3)), model(x))
    with pytest.raises(TvmcastError, match="!= 1, as squeeze"):
        compiled(randn(2, 3))


def test_a_size_of_1_that_turns_a_copy_into_a_view():
    def model(x):
        doubled = x * 2
        doubled.t().reshape(-1).add_(1)
        return doubled

    compiled = tvmcast.compile(model, (randn(4, 3),), dynamic_shapes=({0: Dim.DYNAMIC},))
    for rows in (1, 5):
        assert_same(compiled(x := randn(rows, 3)), model(x))
