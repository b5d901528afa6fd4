"""Counts what a Llama's token costs on the emulator, through both vendors' layers."""

import itertools
from typing import Any, NamedTuple

import emulator
import pytest
import torch
import transformers

import tvmcast

COUNTERS = ("kernels", "launches", "graph_launches", "graph_builds", "allocations")
COUNTERS += ("synchronisations", "copied_bytes", "bytes_read", "bytes_read_by_blocks")
SETTINGS = {"max_new_tokens": 9, "eos_token_id": None, "cache_prompt": False, "drafts": False}
_WARM_UP, _HEAD = 3, 64
_BITS = {"float16": 16, "int8": 8, "int4": 4.5}


class Token(NamedTuple):
    counts: dict[str, int]
    needed_bytes: float
    """Those of the weights that it uses, and of its cache."""


def llama(layers: int, width: int) -> Any:
    torch.manual_seed(0)
    heads = {"num_attention_heads": width // _HEAD, "num_key_value_heads": width // _HEAD // 2}
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "vocab_size": width}
    config = transformers.LlamaConfig(num_hidden_layers=layers, **heads, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def token(model: Any, generator: Any, precision: str, prompt: int, counts_bytes: bool) -> Token:
    """The counts of a token after the first few."""
    with pytest.MonkeyPatch.context() as patch:
        # Code is instrumented as it is loaded, which the prompt's is first.
        tokens = generator.stream(list(range(3, 3 + prompt)), **SETTINGS)
        next(tokens)
        patch.setenv("EMULATOR_COUNTS", str(int(counts_bytes)))
        list(itertools.islice(tokens, _WARM_UP))
        with emulator.counting(*COUNTERS) as counts:
            next(tokens)
        tokens.close()
    matrices = (x.weight for x in model.modules() if isinstance(x, torch.nn.Linear))
    weights = sum(x.numel() for x in matrices) * _BITS[precision] / 8
    config = model.config
    cache = config.num_hidden_layers * 2 * config.num_key_value_heads * _HEAD * 2
    return Token(counts, weights + cache * (prompt + _WARM_UP + 1))


def main() -> None:
    print("A token: launches for each layer, and for the rest; then its calls and its bytes")
    for target, precision in itertools.product(("cuda:sm_90", "rocm:gfx942"), ("float16", "int4")):
        with pytest.MonkeyPatch.context() as patch:
            emulator.stand_in_for(target, patch)
            options = {"target": target, "precision": precision, "calibration": None}
            (deeper, _), (counts, needed) = (
                token(model, tvmcast.compile(model, **options), precision, 6, layers == 2)
                for layers in (3, 2)
                for model in [llama(layers, 1024)]
            )
        each = deeper["kernels"] - counts["kernels"]
        calls = ", ".join(f"{counts[name]} {name.replace('_', ' ')}" for name in COUNTERS[2:-2])
        read, by_blocks = (counts[name] / needed for name in COUNTERS[-2:])
        print(f"{target:14}{precision:9}{each:3}{counts['kernels'] - 2 * each:4}  {calls}")
        print(f"{'':32}{read:.2f} of its weights and cache, and {by_blocks:.2f} block by block")


if __name__ == "__main__":
    main()
