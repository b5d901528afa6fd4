"""Gathers what transformers' `generate` reads from a model, for a manifest's `generation`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from tvmcast.compiler.frontends.transformers import inputs, internals, positions, rope
from tvmcast.runtime.errors import CaptureError
from tvmcast.runtime.generation import speech
from tvmcast.runtime.generation.settings import WITHOUT_EFFECT
from tvmcast.runtime.generation.state import Spec


def _plain(value: Any) -> Any:
    """A setting as JSON can hold it. An object, which is refused anyway, becomes a name."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple | set | range):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, int | float | str | None) else type(value).__name__


def _values(config: GenerationConfig, *names: str) -> dict[str, Any]:
    return {name: _plain(x) for name in names if (x := getattr(config, name, None)) is not None}


def _settings(config: GenerationConfig) -> dict[str, Any]:
    """The generation settings that are set. One that tvmcast lacks is kept, to be refused."""
    names = (name for name in vars(GenerationConfig()) if not name.startswith("_"))
    return _values(config, *(name for name in names if name not in WITHOUT_EFFECT))


def _forced(model: PreTrainedModel) -> list[int | None]:
    """The tokens that follow the decoder's first when no language and no task is chosen."""
    found = (
        getattr(x, "forced_decoder_ids", None) for x in (model.generation_config, model.config)
    )
    pairs: list[Any] = next(filter(None, found), [])
    if not pairs or pairs[0][0] != 1:
        return []
    if [place for place, _ in pairs] != list(range(1, len(pairs) + 1)):
        raise CaptureError(f"forced_decoder_ids={pairs} leaves a position out; set it to None")
    return [token for _, token in pairs]


def is_for_speech(model: PreTrainedModel) -> bool:
    """Whether its `generate` does what `runtime/generation/speech.py` does."""
    return hasattr(model, "detect_language")


def _speech(model: PreTrainedModel) -> dict[str, Any]:
    config = model.generation_config
    found = _values(config, *speech.REFUSED, *speech.CHOICES, "no_timestamps_token_id")
    if tokens := getattr(config, "lang_to_id", None):
        by_name = internals.whisper_languages()
        codes = {code: code for code in by_name.values()} | by_name
        named = {name: tokens[f"<|{x}|>"] for name, x in codes.items() if f"<|{x}|>" in tokens}
        found["languages"] = named | tokens
    if tasks := getattr(config, "task_to_id", None):
        found["tasks"] = dict(tasks)
    return found | {"forced": _forced(model)}


def describe(
    model: PreTrainedModel, specs: Sequence[Spec], images: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """A manifest's `generation`, for a model whose cache is `specs`."""
    config, is_causal = model.config, not model.config.is_encoder_decoder
    longest = inputs.limit_of(config.get_text_config(decoder=True), "max_target_positions")
    longest, switches = longest and rope.scaled_limit(config, longest), rope.switches(config)
    padding = positions.harmless_padding(model, specs)
    return {
        "input": model.main_input_name,
        "is_causal": is_causal,
        "only_scores": is_causal and not positions.generates_as_it_is_called(model),
        "cache": specs,
        "settings": _settings(model.generation_config),
        "speech": _speech(model) if is_for_speech(model) else None,
        "longest": longest,
        "longest_input": longest if is_causal else inputs.limit_of(config),
        "longest_by_default": inputs.limit_of(config),
        "padding": [x for x in padding if x == "left" or not (images and images["types"])],
        "images": images,
        "is_resumable": positions.is_resumable(model, specs),
        "rope_switches": switches,
        "rereads": is_causal and any(rope.rereads(model, switch) for switch in switches),
    }
