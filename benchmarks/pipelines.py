"""Unchanged pipelines over 50 requests of mixed sizes: eager against `optimize`, interleaved."""

import argparse
import itertools
import random
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import results
import sentence_transformers
import skimage.data
import torch
import transformers
from models import MINILM, RESNET
from PIL import Image

import tvmcast

REQUESTS = 50
WORDS = " ".join(text for _, text in sorted(topics.items())).split()


class Task(NamedTuple):
    load: Callable[[], Any]
    request: Callable[[random.Random], Callable[[Any], Any]]
    """Draws a request, as a function of the pipeline."""


def text(draw: random.Random, longest: int = 120) -> str:
    start = draw.randrange(len(WORDS) - longest)
    return " ".join(WORDS[start : start + draw.randint(4, longest)])


def texts(draw: random.Random, longest: int = 120) -> list[str]:
    return [text(draw, longest) for _ in range(draw.choice([1, 1, 1, 2, 4, 8]))]


def batched(inputs: list[Any], **options: Any) -> Callable[[Any], Any]:
    return lambda pipeline: pipeline(inputs, batch_size=len(inputs), **options)


def pictures(draw: random.Random) -> Callable[[Any], Any]:
    names = draw.choices(["chelsea", "astronaut", "coffee", "rocket"], k=draw.choice([1, 1, 2, 4]))
    sizes = ((draw.randint(200, 500), draw.randint(200, 500)) for _ in names)
    return batched([Image.fromarray(getattr(skimage.data, x)()).resize(next(sizes)) for x in names])


def sound(draw: random.Random) -> Callable[[Any], Any]:
    """Gliding tones. No package here ships speech."""
    seconds = np.arange(draw.randint(16_000, 160_000)) / 16_000
    wave = np.sin(draw.uniform(600, 2000) * seconds + 40 * np.sin(draw.uniform(3, 9) * seconds))
    options = {"max_new_tokens": draw.randint(8, 32), "num_beams": 1}
    return lambda pipeline: pipeline(wave.astype(np.float32) / 4, generate_kwargs=dict(options))


def sentences(draw: random.Random) -> Callable[[Any], Any]:
    batch = texts(draw)
    return lambda model: model.encode(batch).tolist()


def pipeline(task: str, name: str) -> Callable[[], Any]:
    def load() -> Any:
        loaded = transformers.pipeline(task, name, dtype=torch.float32, device="cpu")
        if task == "text-generation":
            loaded.tokenizer.padding_side = "left"
        return loaded

    return load


TASKS = {
    "text-classification": Task(
        pipeline(
            "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        ),
        lambda draw: batched(texts(draw), truncation=True),
    ),
    "fill-mask": Task(
        pipeline("fill-mask", "distilbert/distilbert-base-uncased"),
        lambda draw: batched([f"The [MASK] is {x}" for x in texts(draw, 60)], top_k=1),
    ),
    "image-classification": Task(pipeline("image-classification", RESNET), pictures),
    "speech-recognition": Task(
        pipeline("automatic-speech-recognition", "openai/whisper-tiny"), sound
    ),
    "text-generation": Task(
        pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct"),
        lambda draw: batched(
            texts(draw, 40)[:3], max_new_tokens=draw.randint(4, 20), do_sample=False
        ),
    ),
    "sentence-embeddings": Task(
        lambda: sentence_transformers.SentenceTransformer(MINILM, device="cpu"), sentences
    ),
}


def agree(ours: Any, theirs: Any) -> bool:
    if isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and agree(list(ours.values()), list(theirs.values()))
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(agree, ours, theirs))
    return abs(ours - theirs) <= 1e-4 if isinstance(theirs, float) else ours == theirs


def measure(task: Task, precisions: list[str]) -> dict[str, Any]:
    draw = random.Random(0)
    requests = [task.request(draw) for _ in range(REQUESTS)]
    engines, result = {"eager": task.load()}, {}
    for precision in precisions:
        engines[precision] = engine = task.load()
        tvmcast.optimize(getattr(engine, "model", engine), precision)
        tvmcast.metrics(reset=True)
        start = time.perf_counter()
        for request in requests:
            request(engine)
        graphs = len(tvmcast.metrics().compile_reasons)
        result[precision] = {"graphs": graphs, "first pass, s": time.perf_counter() - start}
    tvmcast.metrics(reset=True)
    seconds, answers = dict.fromkeys(engines, 0.0), {name: [] for name in engines}
    for request, (name, engine) in itertools.product(requests, engines.items()):
        start = time.perf_counter()
        answers[name].append(request(engine))
        seconds[name] += time.perf_counter() - start
    assert not tvmcast.metrics().compile_reasons
    for name in precisions:
        result[name]["speed-up"] = seconds["eager"] / seconds[name]
    if "float32" in precisions:
        result["float32"]["agree"] = sum(map(agree, answers["float32"], answers["eager"]))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--precisions", nargs="+", default=["float32", "int8"])
    options, found = parser.parse_args(), []
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tvmcast.set_strict(True)
    for name in options.tasks:
        found.append(measure(TASKS[name], options.precisions))
        results.record("pipelines", name, found[-1])
    for precision in options.precisions:
        mean = statistics.geometric_mean(result[precision]["speed-up"] for result in found)
        print(f"geometric mean in {precision}: {mean:.2f}")


if __name__ == "__main__":
    main()
