"""Times an artifact at what it is for: a call, embedding, generating or transcribing."""

import functools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.plan import TensorSpec

Report = dict[str, Any]
_SECONDS, _FEWEST_RUNS = 2.0, 5
_TEXTS, _MOST_WORDS, _PROMPT_TOKENS, _NEW_TOKENS = 100, 100, 32, 64
_SENTENCE = "a compiler sees the whole model at once and keeps its values in registers"


def _timed(call: Callable[[], object], runs: int | None, **amounts: float) -> Report:
    """The times of a call that has run once already, and each of its `amounts` for a second."""
    times, end = list[float](), time.perf_counter() + _SECONDS
    while len(times) < (runs or _FEWEST_RUNS) or (not runs and time.perf_counter() < end):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    median = statistics.median(times)
    return {
        **{f"{name}_per_second": round(n / median, 1) for name, n in amounts.items()},
        "median_ms": round(1e3 * median, 4),
        "fastest_ms": round(1e3 * min(times), 4),
        "runs": len(times),
    }


def _ones(manifest: Report, count: int | None = None) -> list[arrays.Array]:
    """The first `count` inputs, or all, in the example's sizes."""
    sizes = manifest["example_sizes"]
    return [
        arrays.Array(np.ones([evaluate(n, sizes) for n in shape], arrays.numpy_dtype(dtype)), dtype)
        for _, shape, dtype in map(TensorSpec.from_json, manifest["inputs"][:count])
    ]


def calls(model: Any, inputs: Sequence[Any] | None, runs: int | None) -> Report:
    """Times a call on tensors, or with none a sentence model on texts of mixed length."""
    if inputs is None and "sentences" in model.manifest:
        draw, words = random.Random(0), _SENTENCE.split()
        items: list[Any] = [
            " ".join(draw.choices(words, k=draw.randint(4, _MOST_WORDS))) for _ in range(_TEXTS)
        ]
        if takes_pairs := model.manifest["sentences"]["takes_pairs"]:
            items = [(_SENTENCE, text) for text in items]
        (call := functools.partial(model.predict if takes_pairs else model.encode, items))()
        return _timed(call, runs, texts=len(items), tokens=sum(model._token_counts(items)))
    (call := functools.partial(model._run, inputs or _ones(model.manifest)))()
    return _timed(call, runs)


def generation(model: Any, inputs: Sequence[arrays.Array], runs: int | None) -> Report:
    """Times greedy generation after a prompt, or the transcription of samples."""
    described = model.manifest["generation"]
    longest, is_speech = described["longest"], described["speech"] is not None
    if len(inputs) > 1:
        raise ArgumentError(f"a generator takes one input, and {len(inputs)} were given")
    settings: Report = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    settings |= {"cache_prompt": False, "drafts": False}
    prompt = arrays.to_numpy(inputs[0]) if inputs else None
    if is_speech and prompt is not None and prompt.ndim == 1:
        (call := functools.partial(model.transcribe, prompt, **settings))()
        return _timed(call, runs, audio_seconds=len(prompt) / described["audio"]["sampling_rate"])
    if prompt is None and described["input"] == "input_ids":
        length = min(_PROMPT_TOKENS, (described["longest_input"] or 2 * _PROMPT_TOKENS) // 2)
        prompt = np.ones((1, length), np.int64)
        settings["attention_mask"] = prompt
    elif prompt is None:
        prompt = _ones(model.manifest, 1)[0].values[:1].astype(np.float32)
    count = min(_NEW_TOKENS, longest // 4) if longest else _NEW_TOKENS
    settings |= {"max_new_tokens": count, "min_new_tokens": count}
    firsts: list[float] = []

    def generate() -> int:
        start, tokens = time.perf_counter(), model.stream(prompt, **settings)
        next(tokens)
        firsts.append(1e3 * (time.perf_counter() - start))
        return 1 + len(list(tokens))

    if (made := generate()) < 2:
        raise ArgumentError("the prompt leaves no room for new tokens; give a shorter one")
    report, first = _timed(generate, runs), statistics.median(firsts[1:])
    return {
        "tokens_per_second": round(1e3 * (made - 1) / (report["median_ms"] - first), 1),
        "first_token_ms": round(first, 4),
        "new_tokens": made,
        **report,
    }
