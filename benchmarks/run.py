"""Times tvmcast beside its peers. docs/benchmarks.md has the method."""

import argparse
import contextlib
import copy
import multiprocessing
import os
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import results
import timing
import torch
from engines import ENGINES
from models import CASES, relative_error
from suite import BENCHMARKS, HEADLINE, INT8_PEERS, PEERS, PUBLISHED

import tvmcast

WARM_UPS = 2
# An engine whose single call is slow is timed in the first rounds only.
SLOW_ROUNDS = 2
LARGEST_ERROR = {"16": 0.1, "t8": 1.0, "t4": 1.0}
"""By the end of an engine's name. Any other is in float32."""


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def serve(case_name: str, engine: str, threads: int, pipe: Connection) -> None:
    """One engine in a process of its own, so that its memory and its caches are its alone."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    try:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TVMCAST_CACHE_DIR"] = cache
            benchmark = BENCHMARKS[case_name]
            case = benchmark.load()
            # A training step changes its model.
            reference = case if case_name in CASES else copy.deepcopy(case)
            expected = benchmark.engines["eager"](reference)()
            del reference
            start = time.perf_counter()
            run = benchmark.engines[engine](case)
            actual = run()
            setup = {
                "compile_seconds": time.perf_counter() - start,
                "peak_bytes": peak_bytes(),
                "weight_bytes": sum(weight.nbytes for weight in case.model.parameters()),
                "error": relative_error(actual, expected),
            }
            for _ in range(WARM_UPS if case_name.startswith("train") else 0):
                run()
            if fallbacks := tvmcast.metrics().fallbacks:
                raise RuntimeError(f"PyTorch ran {', '.join(fallbacks)}")
    except Exception as error:
        pipe.send({"failure": f"{type(error).__name__}: {error}"[:200]})
        return
    pipe.send(setup)
    while pipe.recv():
        pipe.send(timing.burst(run))


@contextlib.contextmanager
def worker(case_name: str, engine: str, threads: int) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=serve, args=(case_name, engine, threads, theirs))
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        with contextlib.suppress(OSError):
            ours.send(False)
        process.join(10)
        process.kill()


def measure(case_name: str, engines: list[str], threads: int, rounds: int) -> dict[str, Any]:
    found, pipes, times = {}, {}, {}
    with contextlib.ExitStack() as workers:
        for engine in engines:
            pipe = workers.enter_context(worker(case_name, engine, threads))
            result = found[engine] = pipe.recv()
            limit = LARGEST_ERROR.get(engine[-2:], 1e-4)
            if "failure" not in result and not result["error"] <= limit:
                result["failure"] = f"not timed: its error is {result['error']:.1e}"
            if "failure" in found["eager"]:
                raise SystemExit(f"{case_name} cannot be loaded: {result['failure']}")
            if "failure" not in result:
                pipes[engine], times[engine] = pipe, []
        for number in range(rounds):
            for engine in list(pipes)[:: -1 if number % 2 else 1]:
                if number < SLOW_ROUNDS or times[engine][0] < timing.SLOW_SECONDS:
                    pipes[engine].send(True)
                    times[engine].append(pipes[engine].recv())
    peers = (times[engine] for engine in pipes if engine in PEERS + INT8_PEERS)
    fastest = min(peers, key=statistics.median)
    for engine, own in times.items():
        found[engine] |= {
            "milliseconds": 1e3 * statistics.median(own),
            "speedup": timing.ratio(times["eager"], own),
            "over_fastest_peer": timing.ratio(fastest, own),
        }
    return found


def show(case_name: str, found: dict[str, Any]) -> None:
    print(f"\n{case_name} ({found['eager']['weight_bytes'] / 1e6:.0f} MB of weights)")
    print(
        f"  {'':24}{'ms':>9}{'vs eager':>10}{'vs peer':>9}{'error':>10}"
        f"{'compile s':>11}{'peak MB':>9}"
    )
    for engine, r in found.items():
        figures = r.get("failure") or (
            f"{r['milliseconds']:9.2f}{r['speedup']:9.2f}x{r['over_fastest_peer']:8.2f}x"
            f"{r['error']:10.1e}{r['compile_seconds']:11.1f}{r['peak_bytes'] / 1e6:9.0f}"
        )
        print(f"  {engine:24}{figures}", flush=True)


def main() -> None:
    # It loads TVM, which the peers' processes should not have to.
    import limits

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=BENCHMARKS, default=PUBLISHED)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", type=Path, default=results.PATH)
    options, failed = parser.parse_args(), []

    torch.set_num_threads(options.threads)
    results.PATH = options.json
    for name in options.models:
        engines = [e for e in BENCHMARKS[name].engines if e == "eager" or e in options.engines]
        found = measure(name, engines, options.threads, options.rounds)
        show(name, found)
        if name in HEADLINE and "speedup" in found.get("tvmcast", {}):
            found["tvmcast"] |= limits.work(CASES[name]())
            found["tvmcast"]["peak_flops"] = limits.peak_flops()
            if found["tvmcast"]["streamed_bytes"]:
                found["tvmcast"]["peak_bytes_per_second"] = limits.peak_bytes_per_second()
        results.record("models", name, found, shown=False)
        failed += [f"{e} on {name}" for e in engines if "tvmcast" in e and "failure" in found[e]]
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
