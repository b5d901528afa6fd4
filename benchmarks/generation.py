"""A chat model from an artifact and through `optimize`, against llama.cpp, interleaved."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import llama
import results
import torch
from chat_files import LONG, MODELS, PEERS, SMALLEST, ChatFiles

import tvmcast

SHORT, NEW = 16, 128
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


def measure(files: ChatFiles, precision: str, options: argparse.Namespace) -> Any:
    artifact, peer = files.artifact(precision), files.gguf(PEERS[precision])
    generator = tvmcast.load(artifact)
    theirs = [llama.Llama(peer, tvmcast.get_num_threads(), flash) for flash in (False, True)]
    engines = {
        "artifact": from_artifact(generator),
        "artifact with room for 8,192": from_artifact(generator, 8192),
        "llama.cpp": theirs[0].generate,
        "llama.cpp, flash attention": theirs[1].generate,
    }
    if not options.no_optimize:
        engines["optimize"] = in_own_loop(
            tvmcast.optimize(files.model(), precision, calibration=None)
        )
    result = speeds(engines, files.texts["prose"][0], options.rounds)
    for engine, logits, file in (
        ("artifact", lambda text: generator([text]).logits[0], artifact),
        ("llama.cpp", theirs[0].logits, peer),
    ):
        result[engine] |= {"kl": files.divergence("prose", logits), "mb": file.stat().st_size / 1e6}
    # The first run leaves Python's bytecode behind, as an install would.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    environment["PYTHONPYCACHEPREFIX"] = str(files.folder)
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
    parser.add_argument("--model", choices=MODELS, default=SMALLEST)
    parser.add_argument("--no-optimize", action="store_true")
    options = parser.parse_args()
    files = ChatFiles(options.model)
    for precision in options.precisions:
        results.record(
            "generation", f"{files.name}, {precision}", measure(files, precision, options)
        )


if __name__ == "__main__":
    main()
