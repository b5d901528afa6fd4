"""Each field of transformers' `GenerationConfig` is applied, is refused, or changes no token."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tvmcast.runtime.errors import ArgumentError

Check = Callable[[Any], Any]
"""Gives a value in its plain form, or raises a ValueError that says what was expected."""


def _number(low: float, high: float = math.inf, kind: type = numbers.Real) -> Check:
    wanted = "a number" if kind is numbers.Real else "an integer"
    if high < math.inf:
        wanted += f" from {low} to {high}"
    elif low > -math.inf:
        wanted += f" of at least {low}"

    def check(value: Any) -> Any:
        is_number = isinstance(value, kind) and not isinstance(value, bool)
        if not (is_number and low <= value <= high and math.isfinite(value)):
            raise ValueError(wanted)
        return float(value) if kind is numbers.Real else int(value)

    return check


def _integer(low: float = -math.inf) -> Check:
    return _number(low, kind=numbers.Integral)


def _flag(value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise ValueError("True or False")
    return bool(value)


def _tokens(value: Any) -> list[int]:
    try:
        tokens = np.asarray(list(value) if isinstance(value, set) else value).reshape(-1)
    except ValueError:
        raise ValueError("token numbers") from None
    if tokens.size and tokens.dtype.kind not in "iu":
        raise ValueError("token numbers")
    return tokens.tolist()


def _phrases(value: Any) -> list[tuple[int, ...]]:
    if not isinstance(value, list | tuple) or not all(
        isinstance(phrase, list | tuple) and phrase for phrase in value
    ):
        raise ValueError("lists of token numbers")
    return [tuple(_tokens(phrase)) for phrase in value]


def _biases(value: Any) -> dict[tuple[int, ...], float]:
    try:
        phrases, biases = zip(*(value.items() if isinstance(value, Mapping) else value))
        return dict(zip(_phrases(phrases), map(float, biases)))
    except (TypeError, ValueError):
        raise ValueError("pairs of a list of token numbers and a bias") from None


def _decay(value: Any) -> tuple[float, float]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("a start and a factor")
    return _number(0)(value[0]), _number(0)(value[1])


def _stopping(value: Any) -> bool | str:
    if value != "never" and not isinstance(value, bool):
        raise ValueError('True, False or "never"')
    return value


def _strings(value: Any) -> list[str]:
    strings = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(x, str) and x for x in strings):
        raise ValueError("strings that are not empty")
    return strings


def _schema(value: Any) -> Mapping[str, Any]:
    value = value.model_json_schema() if hasattr(value, "model_json_schema") else value
    if not isinstance(value, Mapping):
        raise ValueError("a dict or a pydantic model")
    return value


def _setting(check: Check, off: Any = None) -> Any:
    return dataclasses.field(default=off, metadata={"check": check})


_NOTHING_TO_GREEDY = """max_new_tokens max_length max_time stop_strings seed temperature top_k top_p
    min_p cache_prompt drafts use_cache prefill_chunk_size prompt_lookup_num_tokens eos_token_id
    pad_token_id bos_token_id""".split()  # noqa: SIM905


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings that are applied. Each is off at its default."""

    max_new_tokens: int | None = _setting(_integer(1))
    max_length: int | None = _setting(_integer(1))
    min_new_tokens: int | None = _setting(_integer(0))
    min_length: int = _setting(_integer(0), 0)
    max_time: float | None = _setting(_number(0))
    stop_strings: Sequence[str] = _setting(_strings, ())
    num_return_sequences: int = _setting(_integer(1), 1)

    num_beams: int = _setting(_integer(1), 1)
    length_penalty: float = _setting(_number(-math.inf), 1.0)
    early_stopping: bool | str = _setting(_stopping, False)

    do_sample: bool = _setting(_flag, False)
    seed: int | None = _setting(_integer(0))
    temperature: float = _setting(_number(0), 1.0)
    top_h: float | None = _setting(_number(0, 1))
    top_k: int = _setting(_integer(0), 0)
    top_p: float = _setting(_number(0, 1), 1.0)
    min_p: float = _setting(_number(0, 1), 0.0)
    typical_p: float = _setting(_number(0, 1), 1.0)
    epsilon_cutoff: float = _setting(_number(0, 1), 0.0)
    eta_cutoff: float = _setting(_number(0, 1), 0.0)

    guidance_scale: float = _setting(_number(-math.inf), 1.0)
    repetition_penalty: float = _setting(_number(1e-6), 1.0)
    presence_penalty: float = _setting(_number(-math.inf), 0.0)
    frequency_penalty: float = _setting(_number(-math.inf), 0.0)
    encoder_repetition_penalty: float = _setting(_number(1e-6), 1.0)
    no_repeat_ngram_size: int = _setting(_integer(0), 0)
    encoder_no_repeat_ngram_size: int = _setting(_integer(0), 0)
    sequence_bias: Mapping[tuple[int, ...], float] | None = _setting(_biases)
    bad_words_ids: Sequence[tuple[int, ...]] = _setting(_phrases, ())
    suppress_tokens: Sequence[int] = _setting(_tokens, ())
    begin_suppress_tokens: Sequence[int] = _setting(_tokens, ())
    forced_bos_token_id: Sequence[int] = _setting(_tokens, ())
    forced_eos_token_id: Sequence[int] = _setting(_tokens, ())
    exponential_decay_length_penalty: tuple[float, float] | None = _setting(_decay)
    remove_invalid_values: bool = _setting(_flag, False)
    renormalize_logits: bool = _setting(_flag, False)
    json_schema: Mapping[str, Any] | None = _setting(_schema)

    return_dict_in_generate: bool = _setting(_flag, False)
    output_scores: bool = _setting(_flag, False)
    output_logits: bool = _setting(_flag, False)
    logprobs: int | None = _setting(_integer(0))

    # These change only the speed, and are on unless a call turns them off.
    cache_prompt: bool = _setting(_flag, False)
    drafts: bool = _setting(_flag, False)

    bos_token_id: int | None = _setting(_integer())
    eos_token_id: Sequence[int] = _setting(_tokens, ())
    pad_token_id: int | None = _setting(_integer())
    decoder_start_token_id: int | None = _setting(_integer())

    # These change tokens only where a rotary table switches.
    use_cache: bool = _setting(_flag, True)
    prefill_chunk_size: int | None = _setting(_integer(1))
    prompt_lookup_num_tokens: int | None = _setting(_integer(1))

    def is_plain_greedy(self) -> bool:
        """Whether each token is the model's best, and nothing else is read from its scores."""
        others = (x for x in dataclasses.fields(self) if x.name not in _NOTHING_TO_GREEDY)
        return all(getattr(self, field.name) == field.default for field in others)

    def require_off(self, *names: str) -> None:
        """Refuses settings that cannot be applied to this model, or at this length."""
        if refused := [name for name in names if getattr(self, name) != getattr(Settings, name)]:
            raise refusal(vars(self), refused)


APPLIED: dict[str, Check] = {x.name: x.metadata["check"] for x in dataclasses.fields(Settings)}
_DEFAULTS = {"top_k": 50, "cache_prompt": True, "drafts": True}

REFUSED: dict[str, Sequence[object]] = {
    "penalty_alpha": [0],
    "token_healing": [False],
    "is_assistant": [False],
    "use_mtp": [False],
    "num_beam_groups": [1],
    "low_memory": [False],
    "output_attentions": [False],
    "output_hidden_states": [False],
    "constraints": [],
    "force_words_ids": [],
    "dola_layers": [],
    "watermarking_config": [],
    "assistant_early_exit": [],
    "assistant_ensemble_weight": [],
    "cache_implementation": [
        *("dynamic", "static", "offloaded", "offloaded_static", "sliding_window"),
        *("hybrid", "hybrid_chunked", "offloaded_hybrid", "offloaded_hybrid_chunked"),
    ],
}
"""Each is refused unless it is None or has one of these values."""

WITHOUT_EFFECT = {
    # Only for groups of beams.
    "diversity_penalty",
    # transformers needs it for stop strings, and a generator has its own.
    "tokenizer",
    # Only for drafts, which the model then checks.
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "max_matching_ngram_size", "speculation_type"),
    # How PyTorch runs the model.
    *("cache_config", "max_cache_len", "compile_config", "disable_compile"),
    *("continuous_batching_config", "transformers_version"),
}


def refusal(values: Mapping[str, Any], names: Iterable[str]) -> ArgumentError:
    """The error for settings that are not applied, with the arguments that turn them off."""
    off = {name: [*REFUSED.get(name, ()), None][0] for name in names}
    asked = ", ".join(f"{name}={values[name]!r:.40}" for name in off)
    return ArgumentError(
        f"a compiled generator cannot apply {asked}. To go without, pass "
        f"{', '.join(f'{name}={value!r}' for name, value in off.items())}, or set that in the "
        "model's generation_config before compiling. tvmcast.optimize applies every setting"
    )


def _is_refused(name: str, values: Mapping[str, Any]) -> bool:
    if name in APPLIED or name in WITHOUT_EFFECT:
        return False
    if name == "penalty_alpha" and (values.get("do_sample") or values.get("top_k", 0) in (0, 1)):
        return False
    has_beams, has_record = values.get("num_beams", 1) > 1, values.get("return_dict_in_generate")
    matters = {
        **dict.fromkeys(("num_beam_groups", "low_memory", "beam_settings"), has_beams),
        **dict.fromkeys(("output_attentions", "output_hidden_states"), has_record),
    }
    value = values[name]
    return bool(matters.get(name, True)) and not (
        np.isscalar(value) and value in REFUSED.get(name, ())
    )


def resolve(saved: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
    """Checks a call's settings, laid over the model's. None turns one off."""
    if unknown := sorted(given.keys() - {*APPLIED, *REFUSED, *WITHOUT_EFFECT, *saved}):
        raise ArgumentError(
            f"unknown setting {unknown[0]!r}; those that are applied are {', '.join(APPLIED)}. "
            "For the rest of transformers' options, use tvmcast.optimize"
        )
    values = {k: v for k, v in {**_DEFAULTS, **saved, **given}.items() if v is not None}
    for name in filter(APPLIED.__contains__, values):
        try:
            values[name] = APPLIED[name](values[name])
        except ValueError as wanted:
            source = "" if name in given else f" from the model; pass {name}=None to turn it off"
            raise ArgumentError(
                f"{name}: expected {wanted}, got {values[name]!r:.80}{source}"
            ) from None
    if refused := [name for name in values if _is_refused(name, values)]:
        raise refusal(values, refused)
    settings = Settings(**{name: values[name] for name in values.keys() & APPLIED.keys()})
    if settings.num_beams > 1:
        settings.require_off("do_sample", "guidance_scale", "json_schema", "logprobs")
        settings.require_off(*["output_logits"] * settings.return_dict_in_generate)
    if settings.num_return_sequences > settings.num_beams and not settings.do_sample:
        raise ArgumentError(
            f"num_return_sequences={settings.num_return_sequences} needs sampling or as many "
            "beams; pass do_sample=True, or num_return_sequences=1"
        )
    if settings.logprobs is not None and not settings.return_dict_in_generate:
        raise ArgumentError("logprobs are returned only with return_dict_in_generate=True")
    return settings
