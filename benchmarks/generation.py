"""A chat model from an artifact and through `optimize`, against llama.cpp, interleaved."""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import llama
import numpy as np
import results
import torch
import transformers
from models import pretrained

import tvmcast

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PEERS = {"float16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
SHORT, NEW, LONG, PASSAGES = 16, 128, 512, 4
# Each round reads its prompt afresh, and each token is a step.
PLAIN = {"eos_token_id": None, "cache_prompt": False, "drafts": False}
Generate = Callable[[list[int], int], object]
# Prints the seconds until its first token, and its peak memory after a long prompt.
FRESH_PROCESS = """
import sys, time, tvmcast
generator = tvmcast.load(sys.argv[1])
next(generator.stream([{"role": "user", "content": "What is a compiler?"}]))
print(time.time() - float(sys.argv[2]), flush=True)
generator.generate([list(range(100, 612))], max_new_tokens=128, eos_token_id=None)
print(*(int(x.split()[1]) * 1024 for x in open("/proc/self/status") if x.startswith("VmHWM")))
"""


def passages(name: str) -> list[list[int]]:
    """The longest topics of Python's language reference."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = sorted((" ".join(text.split()) for text in topics.values()), key=len)[-PASSAGES:]
    return [tokenizer(text[:8000]).input_ids[:LONG] for text in texts]


def divergence(logits: np.ndarray, expected: torch.Tensor) -> float:
    """The mean KL divergence of the next token's distribution from eager's in float32."""
    ours, theirs = (torch.as_tensor(x).double().log_softmax(-1) for x in (logits, expected))
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()


def speeds(engines: dict[str, Generate], text: list[int], rounds: int) -> dict[str, Any]:
    """Tokens a second. The time of a short prompt is taken out of that of the new tokens."""
    calls = {"short": (SHORT, 1), "new": (SHORT, NEW + 1), "long": (LONG, 1)}
    times: dict[tuple[str, str], list[float]] = {}
    for _ in range(rounds + 1):
        for call, (length, count) in calls.items():
            for name, generate in engines.items():
                # The engine before has threads that spin for a while.
                time.sleep(0.05)
                start = time.perf_counter()
                generate(text[:length], count)
                times.setdefault((name, call), []).append(time.perf_counter() - start)
    median = {key: statistics.median(values[1:]) for key, values in times.items()}
    return {
        name: {
            "new": NEW / (median[name, "new"] - median[name, "short"]),
            "prompt": LONG / median[name, "long"],
        }
        for name in engines
    }


def from_artifact(generator: Any, room: int | None = None) -> Generate:
    def generate(prompt: list[int], count: int) -> object:
        tokens = generator.stream(prompt, max_new_tokens=room or count, **PLAIN)
        return [next(tokens) for _ in range(count)]

    return generate


def in_own_loop(model: Any) -> Generate:
    model.generation_config.eos_token_id = None
    return lambda prompt, count: model.generate(torch.tensor([prompt]), max_new_tokens=count)


def expected_logits(name: str, folder: Path) -> list[torch.Tensor]:
    """Eager's in float32, for each passage. Also writes the file that llama.cpp starts from."""
    if not (folder / "logits.pt").exists():
        model = pretrained(transformers.AutoModelForCausalLM, name)
        llama.write_f16(model, folder / "F16.gguf")
        logits = [model(torch.tensor([text])).logits[0] for text in passages(name)]
        torch.save(logits, folder / "logits.pt")
    return torch.load(folder / "logits.pt", mmap=True)


def measure(name: str, precision: str, folder: Path, options: argparse.Namespace) -> Any:
    artifact, peer = folder / f"{precision}.tvmcast", folder / f"{PEERS[precision]}.gguf"
    expected = expected_logits(name, folder)
    load = functools.partial(pretrained, transformers.AutoModelForCausalLM, name)
    if not artifact.exists():
        tvmcast.compile(load(), precision=precision).save(artifact)
    if not peer.exists():
        llama.quantise(folder / "F16.gguf", peer, PEERS[precision])
    generator, threads, texts = tvmcast.load(artifact), tvmcast.get_num_threads(), passages(name)
    theirs = [llama.Llama(peer, expected[0].shape[1], threads, flash) for flash in (False, True)]
    engines = {
        "artifact": from_artifact(generator),
        "artifact with room for 8,192": from_artifact(generator, 8192),
        "llama.cpp": theirs[0].generate,
        "llama.cpp, flash attention": theirs[1].generate,
    }
    if not options.no_optimize:
        engines["optimize"] = in_own_loop(tvmcast.optimize(load(), precision))
    result = speeds(engines, texts[0], options.rounds)
    for engine, logits, file in (
        ("artifact", lambda text: generator([text]).logits[0], artifact),
        ("llama.cpp", theirs[0].logits, peer),
    ):
        errors = map(divergence, map(logits, texts), expected)
        result[engine] |= {"kl": statistics.mean(errors), "mb": file.stat().st_size / 1e6}
    # The first run leaves Python's bytecode behind, as an install would.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder)}
    command, runs = [sys.executable, "-c", FRESH_PROCESS, str(artifact)], []
    for _ in range(4):
        printed = subprocess.check_output([*command, str(time.time())], env=environment)
        runs.append(list(map(float, printed.split())))
    seconds, peak = map(statistics.median, zip(*runs[1:]))
    result["artifact"] |= {"first token, s": seconds, "peak mb": peak / 1e6}
    return result


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="keeps the built files, and reuses them")
    parser.add_argument("--no-optimize", action="store_true")
    parser.add_argument("--mixture", action="store_true", help=f"{MIXTURE}, and not {MODEL}")
    options = parser.parse_args()
    model, part = (MIXTURE, "experts") if options.mixture else (MODEL, "generation")
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for precision in options.precisions:
            found = measure(model, precision, folder, options)
            results.record(part, precision, found)
            for name, figures in found.items():
                rounded = {key: float(f"{value:.4g}") for key, value in figures.items()}
                print(f"{precision:8} {name:30} {json.dumps(rounded)}", flush=True)


if __name__ == "__main__":
    main()
