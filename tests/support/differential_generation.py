"""Runs compiled generators with random prompts and settings, against transformers' `generate`.

A call must give transformers' tokens or raise a TvmcastError. When it samples, transformers is made
to draw the same tokens, and the distributions that they were drawn from are compared.
"""

import contextlib
import copy
import functools
import pickle
import random
import re
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import transformers

import tvmcast
from tvmcast.compiler.frontends.transformers import describing
from tvmcast.runtime.generation import sampling

WORDS, PAD, END, SWITCH = 24, 1, 2, 10
TOKENS = {"vocab_size": WORDS, "bos_token_id": 0, "pad_token_id": PAD, "eos_token_id": END}
CAUSAL = {
    **TOKENS,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.4,
}
WITH_ENCODER = {
    **TOKENS,
    "d_model": 16,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "init_std": 0.4,
    "encoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
}
LANGUAGES, TASKS = {"<|en|>": 18, "<|fr|>": 19, "<|de|>": 20}, {"translate": 21, "transcribe": 22}


def longrope():
    factors = {"short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "factor": 4.0}
    return {"rope_type": "longrope", "original_max_position_embeddings": SWITCH, **factors}


def yarn():
    return {"rope_type": "yarn", "original_max_position_embeddings": 16, "factor": 4.0}


# Two layers, so that the cache of the second depends on the first's rotary table.
DEEP = CAUSAL | {"num_hidden_layers": 2, "max_position_embeddings": 40}
CONFIGS = {
    "yarn": lambda: transformers.LlamaConfig(
        **CAUSAL, max_position_embeddings=16, rope_parameters=yarn()
    ),
    "longrope that rereads": lambda: transformers.Phi3Config(
        **DEEP, original_max_position_embeddings=SWITCH, rope_parameters=longrope()
    ),
    "longrope": lambda: transformers.LlamaConfig(**DEEP, rope_parameters=longrope()),
    "window": lambda: transformers.MistralConfig(**CAUSAL, sliding_window=4),
    "learned positions": lambda: transformers.BartConfig(**WITH_ENCODER),
    "relative positions": lambda: transformers.T5Config(
        **TOKENS, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0
    ),
    "speech": lambda: transformers.WhisperConfig(
        **WITH_ENCODER,
        num_mel_bins=4,
        max_source_positions=4,
        max_target_positions=32,
        decoder_start_token_id=17,
        begin_suppress_tokens=None,
    ),
}


def new_model(name):
    config, kind = CONFIGS[name](), transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        kind = getattr(
            transformers, f"AutoModelFor{'SpeechSeq2Seq' if name == 'speech' else 'Seq2SeqLM'}"
        )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = kind.from_config(config).eval()
        # Padding starts as zeros, after which all scores would tie.
        model.get_input_embeddings().weight.data[PAD].normal_(std=0.4)
    if name == "speech":
        tables = {"lang_to_id": LANGUAGES, "task_to_id": TASKS, "no_timestamps_token_id": WORDS - 1}
        model.generation_config = transformers.GenerationConfig(
            **tables, is_multilingual=True, decoder_start_token_id=17, **TOKENS
        )
    return model


@functools.cache
def compiled(name):
    """Compiles a model once. Gives it with its generator."""
    model = new_model(name)
    return model, tvmcast.compile(model)


def with_saved(name, saved, is_loaded=False):
    """The model with these saved settings, and its generator as `compile` would describe it."""
    original, generator = compiled(name)
    model = copy.deepcopy(original)
    vars(model.generation_config).update(saved)
    generator._generation |= describing.describe(model, generator._generation["cache"])
    return model, pickle.loads(pickle.dumps(generator)) if is_loaded else generator


class Case(NamedTuple):
    model: str
    is_loaded: bool
    prompt: list
    mask: list | None
    saved: dict
    given: dict


def _choices(chance):
    def tokens(most):
        return chance.sample(range(WORDS), chance.randint(1, most))

    return {
        "max_length": chance.randint(4, 22),
        "min_length": chance.randint(0, 16),
        "min_new_tokens": chance.randint(0, 6),
        "repetition_penalty": chance.choice([0.6, 1.3, 4.0]),
        "encoder_repetition_penalty": chance.choice([0.5, 3.0]),
        "no_repeat_ngram_size": chance.randint(1, 3),
        "encoder_no_repeat_ngram_size": chance.randint(1, 3),
        "bad_words_ids": [tokens(2) for _ in range(12)],
        "sequence_bias": [[tokens(2), chance.choice([-np.inf, -2.0, 3.0])] for _ in range(10)],
        "suppress_tokens": tokens(5),
        "begin_suppress_tokens": tokens(14),
        "forced_bos_token_id": chance.randrange(WORDS),
        "forced_eos_token_id": chance.choice([END, tokens(3)]),
        "exponential_decay_length_penalty": (chance.randint(0, 4), chance.choice([0.7, 1.6])),
        "remove_invalid_values": True,
        "renormalize_logits": True,
        "eos_token_id": chance.choice([PAD, tokens(1), tokens(6)]),
        "pad_token_id": chance.choice([0, END, 3]),
        "decoder_start_token_id": chance.randrange(18),
        "use_cache": False,
        "length_penalty": 2.0,
    }


def _sampling(chance):
    return {
        "temperature": chance.choice([0.5, 2.0, 5.0]),
        "top_k": chance.choice([0, 1, 3, 12]),
        "top_p": chance.choice([0.0, 0.31, 0.87]),
        "top_h": chance.choice([0.3, 0.8]),
        "min_p": chance.choice([0.05, 0.5]),
        "typical_p": chance.choice([0.23, 0.9]),
        "epsilon_cutoff": chance.choice([0.02, 0.9]),
        "eta_cutoff": chance.choice([0.03, 0.6]),
    }


def _rare(chance):
    return {
        "num_beams": chance.choice([1, 3]),
        "guidance_scale": chance.choice([0.5, 2.5]),
        "max_time": chance.choice([1e-9, 1e3]),
        "prefill_chunk_size": 3,
        "cache_implementation": chance.choice(["dynamic", "static"]),
    }


def _speech(chance, rows):
    names = ["fr", "German", "<|en|>", "english"]
    return {
        "language": chance.choice([*names, chance.choices(names, k=rows)]),
        "task": chance.choice(list(TASKS)),
    }


def _prompt(chance, name, rows):
    """Tokens, and their mask or None. Padding is mostly where the model takes it."""
    width = chance.choice([1, 2, 3, 5, 8, 9, 10, 11, 14])
    mask = np.ones((rows, width), int)
    is_padded = width > 2 and chance.random() < (0.15 if "longrope" in name else 0.5)
    for row in mask if is_padded else ():
        count = chance.randrange(width - 1)
        usual = width - count if "positions" in name else 0
        start = chance.choice([usual] * 7 + [0, 1, width - count])
        row[start : start + count] = 0
    words = chance.sample(range(3, WORDS), 5)
    tokens = [[chance.choice(words) if kept else PAD for kept in row] for row in mask]
    return tokens, mask.tolist() if chance.random() < 0.6 else None


def draw(seed):
    """The case for a seed."""
    chance = random.Random(seed)
    name, rows = chance.choice(list(CONFIGS)), chance.choice([1, 1, 2, 3])
    groups = [(_choices, 0.1), (_rare, 0.02)]
    saved, given = {}, {}
    if chance.random() < 0.45:
        chance.choice([saved, given])["do_sample"] = True
        groups.append((_sampling, 0.2))
        given |= {"num_return_sequences": 2} if chance.random() < 0.2 else {}
    elif rows == 1 and chance.random() < 0.2:
        given["prompt_lookup_num_tokens"] = 3
    elif chance.random() < 0.3:
        given |= {"num_beams": 3, "early_stopping": chance.choice([True, False, "never"])}
    for settings in (saved, given):
        for group, share in groups:
            settings |= {k: v for k, v in group(chance).items() if chance.random() < share}
    if chance.random() < 0.75:
        chance.choice([saved, given, given])["max_new_tokens"] = chance.randint(1, 12)
    if {"top_h", "top_p", "num_beams"} & {*saved, *given}:
        # Each keeps an arbitrary part of the tokens that tie, as those that are forced together do.
        given["forced_eos_token_id"] = END
    if name != "speech":
        # Whisper's `generate` calls the usual one, which fills a None in again.
        given |= {key: None for key in saved if key not in KEPT_ON and chance.random() < 0.1}
        return Case(name, chance.random() < 0.3, *_prompt(chance, name, rows), saved, given)
    for settings in (saved, given):
        settings |= {k: v for k, v in _speech(chance, rows).items() if chance.random() < 0.3}
    if chance.random() < 0.5:
        saved["forced_decoder_ids"] = [[1, chance.choice([None, 19])], [2, 21], [3, WORDS - 1]]
        del saved["forced_decoder_ids"][chance.randint(1, 3) :]
    features = [[[round(chance.gauss(), 2) for _ in range(8)]] * 4 for _ in range(rows)]
    return Case(name, chance.random() < 0.3, features, None, saved, given)


KEPT_ON = ("length_penalty", "max_length", "num_beams", "use_cache")
"""transformers fails if one of these is None."""


def _ours(generator, inputs, given, seed):
    """The tokens, and the distribution of each that was drawn, row by row."""
    drawn, stock = {}, sampling.choose

    def recorded(scores, settings, random):
        token = stock(scores, settings, random)
        if settings.do_sample and settings.temperature:
            tokens, chances = sampling.distribution(scores, settings)
            drawn.setdefault(random, []).append(np.bincount(tokens, chances, len(scores)))
        return token

    with mock.patch.object(sampling, "choose", recorded):
        tokens = generator.generate(**inputs, **given, seed=seed)
    return tokens, [each for row in drawn.values() for each in row]


def _difference(model, inputs, given, tokens, drawn, noise):
    """How transformers' result differs from ours, or None. `noise` seeds a rounding error."""
    chances, source = [], torch.Generator().manual_seed(noise)
    stock, length = model._get_logits_processor, [0]

    def processors(*args, **kwargs):
        def shaken(so_far, scores):
            length[0] = so_far.shape[1]
            return scores + 3e-5 * bool(noise) * torch.randn(scores.shape, generator=source)

        return transformers.LogitsProcessorList([shaken, *stock(*args, **kwargs)])

    def repeated(weights, num_samples):
        chances.append(weights)
        return tokens[:, min(length[0], tokens.shape[1] - 1), None].clamp(min=0)

    with (
        mock.patch.object(model, "_get_logits_processor", processors),
        mock.patch.object(torch, "multinomial", repeated),
    ):
        expected = model.generate(**inputs, **given, return_dict_in_generate=True).sequences
    if expected.tolist() != tokens.tolist():
        return f"{tokens.tolist()} for {expected.tolist()}"
    if not chances:
        return "it sampled, and transformers did not" if drawn else None
    settings, theirs = vars(model.generation_config) | given, []
    ends = np.ravel(settings["eos_token_id"])
    for at, row in enumerate(tokens[:, -len(chances) :].tolist()):
        count = next((n for n, token in enumerate(row, 1) if token in ends), len(row))
        theirs += [step[at].numpy() for step in chances[:count]]
    if len(drawn) != len(theirs):
        return f"{len(drawn)} draws for {len(theirs)}"
    error = np.abs(np.array(drawn) - theirs).max()
    return None if error < 1e-4 else f"a probability that is off by {error:.2g}"


@contextlib.contextmanager
def _quietly():
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(level)


def outcome(case, seed=0):
    """Runs a case on both sides. Raises AssertionError if they differ."""
    model, generator = with_saved(case.model, case.saved, case.is_loaded)
    inputs = {model.main_input_name: torch.tensor(case.prompt)}
    inputs |= {} if case.mask is None else {"attention_mask": torch.tensor(case.mask)}
    try:
        tokens, drawn = _ours(generator, inputs, case.given, seed)
    except tvmcast.TvmcastError as error:
        return "refused: " + re.sub(r"=\S+|\d+", "", re.split(r"[;.] ", str(error))[0])
    compare = functools.partial(_difference, model, inputs, case.given, tokens, drawn)
    with _quietly():
        try:
            difference = compare(noise=0)
        except (ValueError, RuntimeError, IndexError) as error:
            return "only transformers raised: " + re.sub(r"\d+", "", str(error))[:50]
        if difference is None:
            return "same"
        if any(compare(noise=noise) is None for noise in range(1, 9)):
            return "same, but for a tie"
    raise AssertionError(f"{difference} in {case}")


def run(seed):
    """The outcomes of a seed's case."""
    return [outcome(draw(seed), seed)]
