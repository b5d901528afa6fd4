"""Weights are read one at a time, from where they are stored, and only to be prepared."""

import weakref

import pytest
import torch
import transformers
from checks import assert_same
from torch import nn

import tvmcast
from tvmcast.cli import sources
from tvmcast.cli.commands import main
from tvmcast.compiler.frontends.torch import widened
from tvmcast.compiler.frontends.torch.capture import rehearsal
from tvmcast.compiler.frontends.transformers import positions
from tvmcast.runtime.artifact import container

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 60}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.5}


@pytest.fixture
def reads(monkeypatch):
    """For each time that a weight is widened: its shape, and how many others are wide just then."""
    found, alive, stock = [], weakref.WeakSet(), widened.with_values

    def with_values(tensor):
        found.append((tuple(tensor.shape), len(alive)))
        alive.add((values := stock(tensor)).untyped_storage())
        return values

    monkeypatch.setattr(widened, "with_values", with_values)
    monkeypatch.setattr(rehearsal, "_LARGE", 1000)
    return found


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_widened_tensor_acts_as_its_float32_copy(mode):
    stored = torch.randn(4, 6).bfloat16()
    ours, theirs = nn.Parameter(widened.converted(stored, torch.float32)), stored.float()
    assert widened.is_widened(ours)
    reading = [
        lambda x: nn.functional.linear(torch.ones(2, 6), x),
        lambda x: x.t().reshape(-1),
        lambda x: x[1:].chunk(2, 1)[1].contiguous(),
        lambda x: x.view(torch.int32).double(),
    ]
    with mode():
        for write in (lambda x: x, lambda x: x[1].mul_(1.001), lambda x: x.data.add_(1e-4)):
            write(ours), write(theirs)
            assert all(torch.equal(read(ours), read(theirs)) for read in reading)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_16_bit_checkpoint_compiles_to_what_loading_float32_gives(precision, reads, tmp_path):
    # Its embedding is tied, and scaled by a buffer that 16 bits would round.
    config = transformers.GemmaConfig(**SIZES, num_key_value_heads=1, head_dim=16)
    transformers.GemmaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    ours, theirs = tmp_path / "ours.tvmcast", tmp_path / "theirs.tvmcast"
    assert main(["compile", str(tmp_path), "--precision", precision, "-o", str(ours)]) == 0
    assert not any(others for _, others in reads)
    if precision == "float32":
        # Seven matrices in the layer, and the embedding as a table and as the output's weight.
        assert 8 <= len(reads) <= 9
    model = transformers.GemmaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    tvmcast.compile(model, precision=precision).save(theirs)
    assert container.read(ours).sections["weights"] == container.read(theirs).sections["weights"]
    if precision == "float32":
        ids = torch.tensor([[3, 9, 27]])
        assert_same(tvmcast.load(ours)(ids).logits, model(ids).logits.detach())


def test_weights_are_read_only_if_positions_may_be_counted_differently(reads, tmp_path):
    config = transformers.RobertaConfig(**SIZES, is_decoder=True)
    transformers.RobertaForCausalLM(config).half().save_pretrained(tmp_path)
    model = sources.find(str(tmp_path), [], []).model
    assert not reads
    assert not positions.generates_as_it_is_called(model)
    assert reads
