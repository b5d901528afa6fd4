"""Finds out how a model counts positions by running a few tokens, as no configuration says so."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from tvmcast.compiler.frontends.torch.capture.rehearsal import in_pytorch, without_weights
from tvmcast.compiler.frontends.transformers.caches import filled_slots
from tvmcast.runtime.generation.state import RecurrentSpec, Spec, windows_of

_COUNT = 3


def _tokens(model: PreTrainedModel) -> tuple[torch.Tensor, torch.Tensor]:
    """Makes a few padding tokens, and as many ordinary ones."""
    pad = max(getattr(model.config, "pad_token_id", None) or 0, 0)
    others = (torch.arange(_COUNT)[None] + pad + 3) % len(model.get_input_embeddings().weight)
    return torch.full_like(others, pad), others


def takes_positions(model: PreTrainedModel) -> bool:
    return "position_ids" in inspect.signature(model.forward).parameters


def _last(model: PreTrainedModel, key: str, call: Mapping[str, Any]) -> torch.Tensor:
    with torch.no_grad():
        return in_pytorch(model, **{**copy.deepcopy(call), "return_dict": True})[key][:, -1].float()


def _agree(model: PreTrainedModel, key: str, *calls: Mapping[str, Any]) -> bool:
    """Whether two calls give the same `key` for their last token, up to rounding."""
    # Mostly they are the same computation, which shows without the weights.
    with without_weights(model):
        if torch.equal(*(_last(model, key, call) for call in calls)):
            return True
    return _are_close(model, *(_last(model, key, call) for call in calls))


def _are_close(model: PreTrainedModel, first: torch.Tensor, second: torch.Tensor) -> bool:
    return not (first - second).norm() > torch.finfo(model.dtype).eps ** 0.5 * second.norm()


def generates_as_it_is_called(model: PreTrainedModel) -> bool:
    """Whether a causal model's `generate` starts from the scores that a plain call gives."""
    _, tokens = _tokens(model)
    named = {"position_ids": torch.arange(_COUNT)[None]} if takes_positions(model) else {}
    step = model.prepare_inputs_for_generation(tokens, is_first_iteration=True, **named)
    # With dropout no two calls agree.
    return model.training or _agree(model, "logits", step, {"input_ids": tokens})


def _after_a_prompt(model: PreTrainedModel, tokens: torch.Tensor) -> dict[str, Any]:
    """The arguments that make a call go on from `tokens`. The cache's values are made up."""
    step: dict[str, Any] = {
        "cache": DynamicCache(config=model.config.get_text_config(decoder=True))
    }
    with torch.no_grad(), without_weights(model):
        in_pytorch(model, input_ids=tokens, **step, use_cache=True)
    return step | {"use_cache": True}


def counts_from_zero(model: PreTrainedModel) -> bool:
    """Whether a step gives the same if it is told its position, as the rows of a batch are."""
    if model.training or not takes_positions(model):
        return True
    _, tokens = _tokens(model)
    step = _after_a_prompt(model, tokens) | {"input_ids": tokens[:, :1]}
    return _agree(model, "logits", step, step | {"position_ids": torch.tensor([[_COUNT]])})


def is_resumable(model: PreTrainedModel, specs: Sequence[Spec]) -> bool:
    """Whether it can read a prompt in runs, with any recurrent state starting at zero."""
    if model.training or not any(isinstance(spec, RecurrentSpec) for spec in specs):
        return True
    tokens = torch.cat([_tokens(model)[1]] * 2, 1)
    cache = (step := _after_a_prompt(model, tokens))["cache"]
    with torch.no_grad():
        layers: list[Any] = [cache.layers[slot.layer] for slot in filled_slots(cache)]
        flags = [dict(layer.has_previous_state) for layer in layers]
        cache.reset()
        for layer, each in zip(layers, flags):
            layer.has_previous_state = each
        in_pytorch(model, input_ids=tokens[:, :_COUNT], **step)
    resumed = _last(model, "logits", {"input_ids": tokens[:, _COUNT:], **step})
    return _are_close(model, resumed, _last(model, "logits", {"input_ids": tokens}))


def _ignores_left_padding(model: PreTrainedModel) -> bool:
    padding, tokens = _tokens(model)
    mask = (torch.arange(2 * _COUNT)[None] >= _COUNT).long()
    padded = {"input_ids": torch.cat([padding, tokens], 1), "attention_mask": mask}
    if not model.config.is_encoder_decoder:
        return _agree(model, "logits", padded, {"input_ids": tokens})
    calls = ({**x, "decoder_input_ids": tokens} for x in (padded, {"input_ids": tokens}))
    return _agree(model, "encoder_last_hidden_state", *calls)


def harmless_padding(model: PreTrainedModel, specs: Sequence[Spec]) -> list[str]:
    """Where a prompt's padding can be left out without changing the model's tokens."""
    if model.main_input_name != "input_ids":
        return []
    if model.config.is_encoder_decoder:
        return ["right", "left"] if _ignores_left_padding(model) else ["right"]
    if not takes_positions(model) or any(isinstance(x, RecurrentSpec) for x in specs):
        return ["left"] if _ignores_left_padding(model) else []
    # A window counts padding too.
    return ["left"] if any(windows_of(specs)) else ["left", "inside"]
