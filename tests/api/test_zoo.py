"""A slice of the zoo, which `make zoo` runs whole."""

import os
import time

import pytest
import torch
import zoo
import zoo_models
from checks import in_sweep

import tvmcast


@pytest.mark.parametrize("name", ["mamba", "wav2vec2", in_sweep("AutoencoderKL")])
def test_a_family_compiles_whole_and_gives_eagers_results(name):
    assert zoo.examine(name) == zoo.Result(zoo.WHOLE)


def test_every_family_is_tiny_and_runs_in_eager(no_grad):
    for name in zoo_models.FAMILIES:
        model = zoo_models.new_model(name)
        assert sum(x.numel() for x in model.parameters()) < 3e6, name
        results = zoo.outputs(model, zoo_models.inputs_for(name, model, is_second=True))
        assert results[0].std() > 0.01, name


@pytest.mark.parametrize("name", ["llama", "bert", "vit"])
def test_a_small_error_in_one_layer_is_seen(name):
    def with_error(model):
        layer = [x for x in model.modules() if isinstance(x, torch.nn.Linear)][2]
        layer.weight.mul_(1.01)
        return model

    assert zoo.examine(name, with_error).outcome == zoo.WRONG
    assert zoo.examine(name, lambda model: model).outcome == zoo.EAGER


def test_a_fallback_is_given_with_its_reason():
    def with_branch(model):
        model.classifier.forward = lambda x, stock=model.classifier.forward: (
            stock(x) if x.abs().sum() > 0 else None
        )
        return tvmcast.optimize(model)

    result = zoo.examine("vit", with_branch)
    assert result.outcome == zoo.PIECES
    assert "| `vit` | Runs in pieces | ViTForImageClassification.forward: " in zoo.page(
        {"vit": result}
    )


@pytest.mark.parametrize(
    ("fault", "outcome"), [(lambda _: os._exit(1), zoo.FAILS), (lambda _: time.sleep(60), zoo.SLOW)]
)
def test_a_family_that_crashes_or_hangs_does_not_end_the_run(fault, outcome, monkeypatch):
    monkeypatch.setattr(zoo, "examine", fault)
    assert zoo.examine_apart("vit", 60 if outcome == zoo.FAILS else 0).outcome == outcome
