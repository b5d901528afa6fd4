"""Tiny language models, prompts for them, and a comparison of their tokens."""

import torch
import transformers
from checks import assert_same

WORDS = 60
SMALL = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.5,
}
CAUSAL = {**SMALL, "num_key_value_heads": 2, "head_dim": 8, "eos_token_id": None, "pad_token_id": 0}


def seeded(config, kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    return kind.from_config(config).eval()


def prompts(batch, length, padding=0):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, :padding] = 0
    return {"input_ids": torch.randint(3, WORDS, (batch, length)) * mask, "attention_mask": mask}


def assert_same_tokens(ours, theirs, **options):
    results = []
    for model in (ours, theirs):
        torch.manual_seed(1)
        results.append(model.generate(**{"max_new_tokens": 12, **options}))
    assert_same(*results)
