"""Calibration samples for a language model, which it can write itself."""

import json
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

_SAMPLES, _LONGEST, _WRITTEN_TOGETHER, _READ_TOGETHER = 32, 256, 16, 4


def samples_by(
    model: PreTrainedModel, processor: object, traced: Any, policy: Policy, progress: Progress
) -> list[torch.Tensor]:
    """Batches of tokens, drawn from the model's own distribution after a random one.

    Half of them open with the token that begins a text, where attention tends to rest.
    """
    traced, generation = traced or generators.trace(model, processor, policy, True, progress)
    built = build(traced, policy, host(), progress)
    writer = Generator(built.arguments, built.interfaces, built.program)
    writer._generation = generation | {"settings": {}}
    config, table = model.config.get_text_config(decoder=True), model.get_input_embeddings().weight
    length = min(_LONGEST, max(table.shape[1] // 2, 8), inputs.limit_of(config) or _LONGEST)
    has_experts = any(
        x.op == "expert_matmul" for x in traced.functions["main"].lowered.graph.nodes()
    )
    count, draws = _SAMPLES * (1 + has_experts), np.random.default_rng(0)
    firsts = draws.choice(inputs.ordinary_tokens(model), (count, 1))
    opening = getattr(config, "bos_token_id", None)
    progress.start("writing samples", count, is_long=True)
    batches = []
    for number, prompts in enumerate(np.split(firsts, count // _WRITTEN_TOGETHER)):
        if number % 2 and opening in range(len(table)):
            prompts = np.insert(prompts, 0, opening, 1)
        settings = {"do_sample": True, "top_k": 0, "seed": number, "cache_prompt": False}
        tokens = writer.generate(prompts, max_new_tokens=length - prompts.shape[1], **settings)
        batches += torch.from_numpy(tokens).split(_READ_TOGETHER)
        progress.advance(len(prompts))
    return batches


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
