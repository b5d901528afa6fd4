"""A model's own checks of values are made by the compiled code, with the model's messages."""

import pytest
import torch
from checks import assert_same, check
from transformers.utils import torch_compilable_check

import tvmcast


def all_positive(x):
    torch._check_tensor_all(x > 0, lambda: "x must be positive")
    return x.log()


def few_negative(x):
    count = (x < 0).sum().item()
    torch._check_value(count < 1, lambda: f"{count} are negative")
    return x * count


def exact_count(x):
    count = (x > 0).sum().item()
    torch._check(count == 3, lambda: "three must be positive")
    return x.add_(count)


def as_transformers(x):
    chosen = x.abs() != x.min().abs() * (x.min() > 0)
    torch_compilable_check(chosen.sum() == 2, f"tokens: {chosen.sum()}, features: {len(x) - 1}")
    return x.masked_scatter(chosen, x[1:] * 2)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (all_positive, "x must be positive"),
        (few_negative, r"\? are negative"),
        (exact_count, "three must be positive"),
        (as_transformers, r"tokens: \?, features: 2"),
    ],
)
def test_a_check_of_values_fails_with_the_models_message(model, message):
    compiled, bad = check(model, torch.tensor([1.0, 2, 3])), torch.tensor([1.0, -2, 3])
    with pytest.raises((RuntimeError, ValueError)) as eager:
        model(bad.clone())
    with pytest.raises(eager.type, match=message):
        compiled(bad)


@pytest.mark.parametrize("model", [all_positive, exact_count])
def test_a_check_in_an_exported_program_is_kept(model):
    x = torch.tensor([1.0, 2, 3])
    module = type("Checking", (torch.nn.Module,), {"forward": staticmethod(model)})()
    compiled = tvmcast.compile(torch.export.export(module, (x.clone(),)), (x.clone(),))
    assert_same(compiled(x.clone()), model(x.clone()))
    with pytest.raises(RuntimeError):
        compiled(-x)


@pytest.mark.parametrize("rows", [(5, 4), (22,), (0, 4)])
def test_masked_scatter_takes_whole_rows_or_single_elements(rows):
    def merged(x, mask, source):
        return x.masked_scatter(mask[..., None].expand_as(x), source)

    x, mask = torch.randn(2, 3, 4), torch.tensor([[1, 0, 1], [0, 1, 1]]) * rows[0] > 0
    compiled = check(merged, x, mask, source := torch.randn(rows))
    with pytest.raises(RuntimeError, match="fewer elements"):
        compiled(x, torch.ones_like(mask), source)
