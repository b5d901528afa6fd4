"""Greedy generation for a Hugging Face causal model, with a key-value cache updated in place."""

import argparse
import time

import torch
import transformers
from transformers.cache_utils import Cache, DynamicLayer

import tvmcast


class Slots(DynamicLayer):
    """One layer's keys and values, in tensors of a fixed length that the caller owns."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, positions: torch.Tensor) -> None:
        super().__init__()
        self.keys, self.values, self.positions, self.is_initialized = keys, values, positions, True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object) -> tuple:
        pairs = (self.keys, keys), (self.values, values)
        return tuple(cache.index_copy_(2, self.positions, new) for cache, new in pairs)


class Step(torch.nn.Module):
    """The next token after `ids`, which stand at `positions`."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, positions: torch.Tensor, cache: list) -> torch.Tensor:
        visible = torch.arange(cache[0][0].shape[2]) <= positions[:, None]
        logits = self.model(
            input_ids=ids,
            position_ids=positions[None],
            attention_mask=visible[None, None],
            past_key_values=Cache(layers=[Slots(*pair, positions) for pair in cache]),
            logits_to_keep=1,
        ).logits
        return logits.argmax(-1)


class Generator:
    """Two builds share one cache: one reads a prompt of any length, the other a single token."""

    @torch.no_grad()
    def __init__(self, model: transformers.PreTrainedModel, longest: int, precision: str) -> None:
        token, position = torch.zeros(1, 1, dtype=torch.int64), torch.arange(1)
        self.cache = [
            [x.new_zeros(1, x.shape[1], longest, x.shape[3]) for x in (layer.keys, layer.values)]
            for layer in model(token, use_cache=True).past_key_values.layers
        ]
        step, example = Step(model).eval(), (token, position, self.cache)
        length = torch.export.Dim.DYNAMIC
        shapes = {"ids": {1: length}, "positions": {0: length}, "cache": None}
        self.read = tvmcast.compile(step, example, precision=precision, dynamic_shapes=shapes)
        self.extend = tvmcast.compile(step, example, precision=precision)

    def __call__(self, prompt: torch.Tensor, count: int) -> torch.Tensor:
        length = prompt.shape[1]
        tokens = [self.read(prompt, torch.arange(length), self.cache)]
        for position in range(length, length + count - 1):
            tokens.append(self.extend(tokens[-1], torch.tensor([position]), self.cache))
        return torch.cat([prompt, *tokens], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The first compiler was written by")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--precision", default="float16")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids
    generate = Generator(model.eval(), prompt.shape[1] + options.tokens, options.precision)
    start = time.perf_counter()
    tokens = generate(prompt, options.tokens)
    pace = options.tokens / (time.perf_counter() - start)
    print(f"{tokenizer.decode(tokens[0])}\n\n{pace:.0f} tokens a second")


if __name__ == "__main__":
    main()
