"""Which engines run each benchmark, and what the right answer is."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import engines
import models
import torch
import training
from timing import Run

import tvmcast

PEERS = ("eager", "inductor", "onnxruntime", "openvino")
INT8_PEERS = ("onnxruntime-int8", "openvino-int8")
HALVES = ("tvmcast-fp16", "openvino-fp16", "tvmcast-bf16", "openvino-bf16", "autocast-bf16")
INTEGERS = tuple(f"tvmcast-{x}int{bits}" for bits in (8, 4) for x in ("", "calibrated-"))
ENTRANCES = ("tvmcast-device", "tvmcast-dynamo", "tvmcast-frozen")
HEADLINE = models.PRETRAINED | models.WIDER | models.STREAMS


class Benchmark(NamedTuple):
    load: Callable[[], Any]
    engines: dict[str, Callable[[Any], Run]]
    """Eager comes first, and its first result is the right one."""


def inference(name: str, *names: str) -> Benchmark:
    return Benchmark(models.CASES[name], {x: functools.partial(engines.runner, x) for x in names})


def train(task: training.Task, on_device: bool = False, backend: str | None = None) -> Run:
    wrap = functools.partial(torch.compile, backend=backend, disable=backend is None)
    step = training.trainer(task, tvmcast.device() if on_device else "cpu", wrap=wrap)
    return lambda: torch.tensor(step())


TRAINERS = {
    "eager": train,
    "inductor": functools.partial(train, backend="inductor"),
    "tvmcast-device": functools.partial(train, on_device=True),
    "tvmcast-dynamo": functools.partial(train, backend="tvmcast"),
}
EXTRAS = {"minilm-128": HALVES + ENTRANCES, "resnet-50": HALVES + ENTRANCES, "gpt2": HALVES}
BENCHMARKS = {
    **{name: inference(name, *PEERS, "tvmcast", *EXTRAS.get(name, ())) for name in HEADLINE},
    **{name: inference(name, "eager", "tvmcast") for name in models.SEEDED},
    **{name: inference(name, "eager", *INT8_PEERS, *INTEGERS) for name in models.QUANTISED},
    **{name: Benchmark(load, TRAINERS) for name, load in training.TASKS.items()},
}
PUBLISHED = [name for name in BENCHMARKS if name not in models.SEEDED]
