"""Weights are read one at a time, from where they are stored, and only to be prepared."""

import collections
import shutil
import weakref

import huggingface_hub
import pytest
import tokenizers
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
from tvmcast.passes.transforms import strips
from tvmcast.runtime.artifact import container
from tvmcast.runtime.core import capacity, cores
from tvmcast.runtime.errors import AllocationError, ArtifactError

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
        lambda x: x[2:].view(torch.uint8) + 0,
        lambda x: x.t().contiguous()[2:5, 1] + 0,
        lambda x: torch.cat([x[:1], x, x[1:]])[3:7] + 0,
        lambda x: torch.cat([torch.stack([x, x.flip(0)]), torch.stack([x, x])], -2)[1, 2:] + 0,
        lambda x: torch.cat([torch.stack([x[:2], x[2:]]), torch.stack([x, x])], 1)[1, 1:] + 0,
        lambda x: torch.stack([x[:2], x[2:]], 2)[1] + 0,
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


def test_a_copy_of_a_widened_tensor_keeps_the_values_that_it_had():
    stored = torch.randn(4, 6)
    ours = widened.converted(stored.clone(), torch.float32)
    first = ours.clone()
    ours.add_(1)
    second = torch.stack([ours])
    ours.add_(1)
    assert torch.equal(first, stored) and torch.equal(second[0], stored + 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_sharded_mixtures_experts_are_stacked_only_as_they_are_read(dtype, reads, tmp_path):
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=1, num_local_experts=4)
    transformers.MixtralForCausalLM(config).to(dtype).save_pretrained(tmp_path, max_shard_size=9000)
    assert "experts.3.w1" in (tmp_path / "model.safetensors.index.json").read_text()
    ours = sources.find(str(tmp_path), [], []).model.state_dict()
    assert not reads
    assert all(widened.is_widened(x) for x in ours.values() if x.ndim > 1)
    theirs = transformers.MixtralForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert all(torch.equal(ours[name], x) for name, x in theirs.state_dict().items())


@pytest.mark.parametrize(
    ("precision", "rows"), [("int4", 1031), ("int8", 1024), ("float32", 1031), ("bfloat16", 1024)]
)
def test_a_large_weight_is_prepared_in_strips_to_the_same_bits(
    precision, rows, reads, monkeypatch, tmp_path
):
    layer, x = nn.Linear(64, rows).bfloat16().float().eval(), torch.randn(3, 64)
    tvmcast.compile(layer, (x,), precision=precision).save(tmp_path / "whole")
    monkeypatch.setattr(strips, "STRIP_BYTES", 256 * 64 * 4)
    monkeypatch.setenv("TVMCAST_CACHE_DIR", str(tmp_path / "cache"))
    whole = container.read(tmp_path / "whole").sections["weights"]
    stored = layer.weight.detach().bfloat16()
    # The second compile finds its code in the cache.
    for weight in (stored.float(), widened.converted(stored, torch.float32)):
        layer.weight = nn.Parameter(weight)
        tvmcast.compile(layer, (x,), precision=precision).save(tmp_path / "strips")
        assert container.read(tmp_path / "strips").sections["weights"] == whole
    heights = [shape[0] for shape, _ in reads]
    # An integer tier first measures the whole weight's range.
    heights = heights[precision.startswith("int") :]
    assert sum(heights) == rows and max(heights) <= 256


def saved_llama(folder, words="abc"):
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(folder)
    vocabulary = tokenizers.models.WordLevel({x: at for at, x in enumerate(words)}, "a")
    tokenizer = tokenizers.Tokenizer(vocabulary)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return str(folder)


def test_a_revision_is_compiled_with_its_own_tokenizer(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, output = tmp_path / "models--some--model", str(tmp_path / "out")
    (repository / "refs").mkdir(parents=True)
    # The two have the same weights, which therefore do not tell them apart.
    for branch, commit, words in (("old", "a" * 40, "cba"), ("main", "b" * 40, "abc")):
        (repository / "refs" / branch).write_text(commit)
        folder = saved_llama(repository / "snapshots" / commit, words)
    for flags, token in ((["--revision", "old"], 0), ([], 2)):
        assert main(["compile", "some/model", "-o", output, *flags]) == 0
        assert tvmcast.load(output)._text.encode("c") == [token]
    assert main(["compile", "some/model", "-o", output, "--revision", "none"]) == 1
    assert main(["compile", folder, "-o", output, "--revision", "old"]) == 1
    assert "--revision:" in capsys.readouterr().err


def test_weights_that_a_checkpoint_lacks_are_named(tmp_path):
    transformers.LlamaModel(config := transformers.LlamaConfig(**SIZES)).save_pretrained(tmp_path)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"lm_head\.weight, which are now random"):
        sources.find(str(tmp_path), [], [])


GROUPS = {
    "0::/a/b": {
        "a/memory.max": "{}",
        "a/memory.stat": "anon 5000\nfile 9",
        "a/b/memory.max": "max",
    },
    "4:memory:/a": {"memory/memory.limit_in_bytes": "{}", "memory/memory.stat": "total_rss 5000"},
}


@pytest.mark.parametrize("short", ["disk", "machine", *GROUPS])
def test_too_little_room_is_an_error_before_the_work(short, tmp_path, monkeypatch, capsys):
    name, output = saved_llama(tmp_path / "model"), tmp_path / "out" / "model.tvmcast"
    output.parent.mkdir()
    files = {key: text.format(6000) for key, text in GROUPS.get(short, {}).items()}
    files["cgroup"] = short if short in GROUPS else "0::/"
    files["meminfo"] = f"MemAvailable: {1 if short == 'machine' else 10**6} kB\nSwapFree: 0 kB"
    for key, text in files.items():
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).write_text(text)
    monkeypatch.setattr(capacity, "_NOT_WORTH_ASKING", 0)
    monkeypatch.setattr(capacity, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(cores, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(cores, "_GROUPS", tmp_path)
    if short == "disk":
        usage = collections.namedtuple("Usage", "total used free")(10**9, 0, 1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ArtifactError if short == "disk" else AllocationError, match="at least"):
        tvmcast.compile(nn.Linear(32, 32).eval(), (torch.ones(1, 32),)).save(output)
    monkeypatch.setattr(tvmcast, "compile", lambda *_: pytest.fail("it began"))
    assert main(["compile", name, "-o", str(output)]) == 1
    assert ("control group" if short in GROUPS else short) in capsys.readouterr().err
    assert not list(output.parent.iterdir())
