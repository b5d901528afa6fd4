"""Times tvmcast beside its peers. docs/benchmarks.md has the method."""

import argparse
import contextlib
import json
import multiprocessing
import os
import platform
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Iterator
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from engines import ENGINES
from models import CASES, PRETRAINED, relative_error

BURST_SECONDS = 0.25
# Longer than any engine's idle threads keep spinning.
SETTLE_SECONDS = 0.06
# An engine whose single call takes longer than this is timed in the first rounds only.
SLOW_SECONDS, SLOW_ROUNDS = 1.0, 2
LARGEST_ERROR = {"fp32": 1e-4, "16-bit": 0.1}
PACKAGES = ("tvmcast", "torch", "apache-tvm", "transformers", "onnxruntime", "openvino")


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def serve(case_name: str, engine: str, threads: int, pipe: Connection) -> None:
    """One engine in a process of its own, so that its memory and its caches are its alone."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    try:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
            case = CASES[case_name]()
            expected = case.model(*case.args)
            start = time.perf_counter()
            run = ENGINES[engine](case)
            actual = run()
            setup = {
                "compile_seconds": time.perf_counter() - start,
                "peak_bytes": peak_bytes(),
                "weight_bytes": sum(weight.nbytes for weight in case.model.parameters()),
                "error": relative_error(actual, expected),
            }
    except Exception as error:
        pipe.send({"failure": f"{type(error).__name__}: {error}"[:200]})
        return
    pipe.send(setup)
    while pipe.recv():
        times: list[float] = []
        while len(times) < 4 or sum(times) < BURST_SECONDS:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
            if times[0] > SLOW_SECONDS:
                break
        # The first call of a burst wakes the threads and fills the caches.
        pipe.send(statistics.median(times[1:] or times))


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
        process.terminate()
        process.join()


def measure(case_name: str, engines: list[str], threads: int, rounds: int) -> dict[str, Any]:
    results, pipes = {}, {}
    with contextlib.ExitStack() as workers:
        for engine in engines:
            pipe = workers.enter_context(worker(case_name, engine, threads))
            result = results[engine] = pipe.recv()
            limit = LARGEST_ERROR["16-bit" if engine.endswith("16") else "fp32"]
            if "failure" not in result and not result["error"] <= limit:
                result["failure"] = f"not timed: its error is {result['error']:.1e}"
            if "failure" not in result:
                pipes[engine], result["seconds"] = pipe, []
        for number in range(rounds):
            for engine in sorted(pipes, key=engines.index, reverse=bool(number % 2)):
                times = results[engine]["seconds"]
                if number < SLOW_ROUNDS or times[0] < SLOW_SECONDS:
                    time.sleep(SETTLE_SECONDS)
                    pipes[engine].send(True)
                    times.append(pipes[engine].recv())
    for engine in pipes:
        result, pairs = (
            results[engine],
            zip(results["eager"]["seconds"], results[engine]["seconds"]),
        )
        result["milliseconds"] = 1e3 * statistics.median(result["seconds"])
        result["speedup"] = statistics.median(base / own for base, own in pairs)
    return results


def show(case_name: str, results: dict[str, Any]) -> None:
    print(f"\n{case_name} ({results['eager']['weight_bytes'] / 1e6:.0f} MB of weights)")
    print(f"  {'':14}{'ms':>9}{'vs eager':>10}{'error':>10}{'compile s':>11}{'peak MB':>9}")
    for engine, r in results.items():
        figures = r.get("failure") or (
            f"{r['milliseconds']:9.2f}{r['speedup']:9.2f}x{r['error']:10.1e}"
            f"{r['compile_seconds']:11.1f}{r['peak_bytes'] / 1e6:9.0f}"
        )
        print(f"  {engine:14}{figures}", flush=True)


def describe_machine(threads: int) -> dict[str, Any]:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    return {
        "cpu": names[0] if names else platform.machine(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "threads": threads,
        "versions": {name: installed.get(name) for name in PACKAGES},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"))
    options = parser.parse_args()

    engines = list(dict.fromkeys(["eager", *options.engines]))
    report = {"machine": describe_machine(options.threads), "models": {}}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for name in options.models:
        results = report["models"][name] = measure(name, engines, options.threads, options.rounds)
        if "failure" in results["eager"]:
            raise SystemExit(f"{name} cannot be loaded: {results['eager']['failure']}")
        show(name, results)
        options.json.write_text(json.dumps(report, indent=2) + "\n")

    timed = [report["models"][name] for name in options.models if name in PRETRAINED]
    print("\nGeometric mean of the speed-up over eager, on the pretrained models")
    for engine in engines:
        if timed and all("speedup" in results[engine] for results in timed):
            mean = statistics.geometric_mean(results[engine]["speedup"] for results in timed)
            print(f"  {engine:14}{mean:6.2f}x")
    if any(
        "failure" in r for m in report["models"].values() for e, r in m.items() if "tvmcast" in e
    ):
        raise SystemExit("tvmcast failed on a model")


if __name__ == "__main__":
    main()
