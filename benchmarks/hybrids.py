"""Seeded models of 300M weights with recurrent layers, against our own Llama, interleaved."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import results
import timing
import torch
import transformers
from generation import PLAIN

import tvmcast

TOKENS, NEW = list(range(100, 356)), 32
COMMON = {"vocab_size": 32000, "hidden_size": 1024, "tie_word_embeddings": True}
DENSE = COMMON | {"intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 4}
CONFIGS = {
    "llama": transformers.LlamaConfig(**DENSE, num_hidden_layers=24),
    # The heads and states of Bamba and Granite 4.0-H, and their share of attention.
    "mamba2 hybrid": transformers.BambaConfig(
        **DENSE,
        num_hidden_layers=18,
        attn_layer_indices=[4, 13],
        mamba_n_heads=32,
        mamba_d_head=64,
        mamba_d_state=128,
    ),
    # Those of Qwen3.5-0.8B.
    "delta rule hybrid": transformers.Qwen3_5TextConfig(
        **DENSE | {"num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 2688},
        num_hidden_layers=15,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
    ),
    # Those of Mamba2-370M, which has no attention and no feed-forward layers.
    "mamba2 alone": transformers.Mamba2Config(
        **COMMON, num_hidden_layers=41, num_heads=32, head_dim=64, state_size=128, n_groups=1
    ),
}


def loaded(name: str, precision: str) -> Any:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]).eval()
    with tempfile.TemporaryDirectory() as folder:
        tvmcast.compile(model, precision=precision).save(artifact := Path(folder, "model.tvmcast"))
        return tvmcast.load(artifact)


def seconds(generator: Any) -> dict[str, float]:
    """Those of the prompt, and of a new token after it."""
    start = time.perf_counter()
    tokens = generator.stream(TOKENS, max_new_tokens=NEW + 1, **PLAIN)
    first, *others = times = [time.perf_counter() for _ in tokens]
    steps = (after - before for before, after in zip(times, others))
    return {"prompt": first - start, "token": statistics.median(steps)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=["int8"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for precision in options.precisions:
        generators = {name: loaded(name, precision) for name in CONFIGS}
        # The first round reads the weights in.
        _, *rounds = (
            {name: seconds(generator) for name, generator in generators.items()}
            for _ in range(options.rounds + 1)
        )
        for name in CONFIGS:
            figures = {}
            for part in ("prompt", "token"):
                own, llama = ([each[x][part] for each in rounds] for x in (name, "llama"))
                figures[f"{part}, ms"] = statistics.median(own) * 1e3
                figures[f"{part}, over Llama's"] = timing.ratio(llama, own)
            results.record("hybrids", f"{name}, {precision}", figures)


if __name__ == "__main__":
    main()
