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

import tvmcast

TOKENS, NEW = list(range(100, 356)), 32
# Each round reads its prompt afresh, and each token is a step.
PLAIN = {"eos_token_id": None, "cache_prompt": False, "drafts": False}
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


def loaded(name: str, precision: str, folder: Path) -> Any:
    artifact = folder / f"{name} {precision}.tvmcast"
    if not artifact.exists():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]).eval()
        print(f"{name}: {model.num_parameters() / 1e6:.0f}M weights", flush=True)
        tvmcast.compile(model, precision=precision).save(artifact)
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
    parser.add_argument("precisions", nargs="*", default=["float32", "int8"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="keeps the built files, and reuses them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for precision in options.precisions:
            generators = {name: loaded(name, precision, folder) for name in CONFIGS}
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
                    figures[f"{part}, of Llama's"] = timing.ratio(own, llama)
                results.record("hybrids", f"{name}, {precision}", figures)
                shown = "  ".join(f"{key} {value:.2f}" for key, value in figures.items())
                print(f"{precision:8} {name:18} {shown}", flush=True)


if __name__ == "__main__":
    main()
