"""Calibration samples for a language model, which it can write itself."""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from tvmcast.compiler.backends.cpu import host
from tvmcast.compiler.build import build
from tvmcast.compiler.frontends.transformers import generators, inputs, texts
from tvmcast.compiler.progress import Progress
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.generation.chat import is_message
from tvmcast.runtime.generation.generator import Generator
from tvmcast.runtime.generation.text import Text
from tvmcast.runtime.policy import Policy

# For the same number of tokens, many short samples are much better than a few long ones.
_SHORT, _LONG = 32, 256
_TOKENS_FOR_EACH_CHANNEL, _MOST_TOKENS = 16, 8192
_WRITTEN_TOGETHER, _READ_TOGETHER, _MOST_STATE = 32, 4, 300 << 20


def samples_by(
    model: PreTrainedModel, processor: object, traced: Any, policy: Policy, progress: Progress
) -> list[torch.Tensor]:
    """Batches of tokens, drawn from the model's own distribution after a random one.

    Half of the samples open with the token that begins a text. Several are joined in each row.
    """
    traced, generation = traced or generators.trace(model, processor, policy, "cpu", progress)
    built = build(traced, policy, host(), progress)
    writer = Generator(built.arguments, built.interfaces, built.program)
    writer._generation = generation | {"settings": {}}
    config, table = model.config.get_text_config(decoder=True), model.get_input_embeddings().weight
    nodes = traced.functions["main"].lowered.graph.nodes()
    count = min(_TOKENS_FOR_EACH_CHANNEL * table.shape[1], _MOST_TOKENS)
    count *= 1 + any(x.op == "expert_matmul" for x in nodes)
    long = 1 << min(_LONG, inputs.limit_of(config) or _LONG).bit_length() - 1
    short, together = min(_SHORT, long), _WRITTEN_TOGETHER
    while together > 8 and together * writer._runner.most_bytes(short) > _MOST_STATE:
        together //= 2
    turns = 2 * -(-count // (2 * together * short))
    firsts = np.random.default_rng(0).choice(inputs.ordinary_tokens(model), (turns, together, 1))
    opening, written = getattr(config, "bos_token_id", -1), []
    progress.start("writing samples", turns, is_long=True)
    for turn, prompts in enumerate(firsts):
        if turn % 2 and opening in range(len(table)):
            prompts = np.insert(prompts, 0, opening, 1)
        settings = {"do_sample": True, "top_k": 0, "seed": turn, "cache_prompt": False}
        written.append(writer.generate(prompts, max_new_tokens=short - len(prompts[0]), **settings))
        progress.advance()
    rows = torch.from_numpy(np.concatenate(written)).view(-1, long)
    return list(rows.split(math.gcd(len(rows), _READ_TOGETHER)))


def as_calls(model: PreTrainedModel, samples: list[Any], processor: object) -> list[Any]:
    """Texts, chats, tokens and keyword arguments, as calls that keep no cache."""
    text, calls = None, []
    for sample in samples:
        if isinstance(sample, str) or (isinstance(sample, list) and any(map(is_message, sample))):
            text = text or _text_of(model, processor)
            sample = text.encode(sample, {})
        if isinstance(sample, tuple) and len(sample) == 1:
            (sample,) = sample
        if not isinstance(sample, Mapping):
            sample = {"input_ids": torch.atleast_2d(torch.as_tensor(sample))}
        calls.append({**sample, "use_cache": False})
    return calls


def _text_of(model: PreTrainedModel, processor: object) -> Text:
    section = texts.saved_with(model) if processor is None else texts.of_processor(processor)
    if isinstance(section, str):
        raise ArgumentError(f"calibration: {section}, so give tokens and not text")
    return Text(json.loads(zlib.decompress(section)))
