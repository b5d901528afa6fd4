"""Checks tvmcast's prebuilt CUDA kernels on this machine's GPU, and times them beside PyTorch.

It needs only PyTorch and NumPy, on Python 3.11 or 3.12.
"""

import argparse
import copy
import functools
import gzip
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import gpu_kit_models as models
import numpy as np
import torch

HERE = Path(__file__).resolve().parent
LARGEST_ERROR = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2, "int8": 3e-2, "int4": 3e-2}
"""Against eager, and in an integer tier against the same codes on the CPU."""
PROMPT = [[3, 9, 27, 1, 5, 8, 40, 2, 7, 11, 4, 30]]
SETTINGS = {"eos_token_id": None, "cache_prompt": False, "drafts": False}
_SANITIZER_SECONDS = 120
Found = dict[str, Any]


def milliseconds(
    runs: dict[str, Callable[[], object]], rounds: int, device: str
) -> dict[str, float]:
    calls = 10 if device == "cuda" else 1
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            for _ in range(calls):
                run()
            getattr(torch, device).synchronize()
            times[name].append(1e3 * (time.perf_counter() - start) / calls)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def captured(run: Callable[[], Any]) -> Callable[[], Any]:
    """As a CUDA graph, which spares it Python and the launches."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            run()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run()
    return lambda: (graph.replay(), result)[1]


def load(found: Found) -> Any:
    import tvmcast

    with tempfile.NamedTemporaryFile() as file:
        packed = HERE / f"{found['name']}-{found['precision']}.tvmcast.gz"
        Path(file.name).write_bytes(gzip.decompress(packed.read_bytes()))
        return tvmcast.load(file.name)


def saved(found: Found) -> torch.Tensor:
    """What the CPU gave when the kit was made."""
    return torch.from_numpy(np.load(HERE / f"{found['name']}-{found['precision']}.npy")).float()


def check(found: Found, results: list[torch.Tensor], expected: torch.Tensor) -> bool:
    errors = [(y.cpu() - expected).norm() / expected.norm() for y in results]
    found["error"] = float(torch.stack([*errors, torch.tensor(found.get("error", 0.0))]).max())
    found["is_right"] = found["error"] <= LARGEST_ERROR[found["precision"]]
    return found["is_right"]


def refuses_a_bad_index(ours: Any, ids: torch.Tensor) -> bool:
    try:
        ours(ids + 10**9)
    except IndexError:
        return True
    return False


def measure_model(found: Found, options: argparse.Namespace) -> None:
    (reference, x), device = models.seeded(found["name"], options.small), options.device
    has_codes, ours = "int" in found["precision"], load(found)
    dtype = torch.float16 if has_codes else getattr(torch, found["precision"])
    expected = saved(found) if has_codes else reference(x)
    model = copy.deepcopy(reference).to(device, dtype)
    given = x.to(device, dtype if x.is_floating_point() else None)
    if found["name"] == "constants" and not refuses_a_bad_index(ours, given):
        raise AssertionError("a bad index did not raise")
    weights = [] if found["name"] == "constants" else [dict(model.state_dict())]
    runs = {
        "tvmcast": functools.partial(ours, *weights, given),
        "eager": functools.partial(model, given),
    }
    # The second call is a graph's, and the third a replay.
    if not check(found, [runs["tvmcast"]() for _ in range(3)], expected) or options.only_values:
        return
    found["ms"] = milliseconds(runs, options.rounds, device)
    if not options.no_torch_compile:
        # After a few graphs of one class, Dynamo would hand its calls to eager.
        torch.compiler.reset()
        runs["torch.compile"] = functools.partial(torch.compile(model, fullgraph=True), given)
        found["ms"] = milliseconds(runs, options.rounds, device)
    if device == "cuda":
        runs |= {f"{engine}, captured": captured(run) for engine, run in runs.items()}
        check(found, [runs["tvmcast, captured"]()], expected)
        found["ms"] = milliseconds(runs, options.rounds, device)
    if found["name"] == "one_row":
        weight, times = next(model.parameters()), found["ms"]
        spent = times.get("tvmcast, captured", times["tvmcast"])
        copying = milliseconds({"copy": weight.clone}, options.rounds, device)["copy"]
        # A copy reads and writes, at about the memory's best.
        found["GB/s"] = {
            "tvmcast": weight.nbytes / spent / 1e6,
            "a copy": 2e-6 * weight.nbytes / copying,
        }


def measure_generator(found: Found, options: argparse.Namespace) -> None:
    """The CPU's scores after the prompt and after one more token, and greedy tokens two ways."""
    ours, count = load(found), 9 if options.small or options.only_values else 200
    generate = functools.partial(ours.generate, PROMPT, max_new_tokens=count, **SETTINGS)
    scored = generate(return_dict_in_generate=True, output_logits=True)
    if not check(found, [torch.tensor(np.stack(scored.logits[:2]))], saved(found)):
        return
    found["is_right"] = generate().tolist() == scored.sequences.tolist()
    together = ours.generate(
        PROMPT * 3, max_new_tokens=2, return_dict_in_generate=True, output_logits=True, **SETTINGS
    )
    if found["is_right"] and check(
        found, [torch.tensor(np.stack(together.logits))[:, 2:]], saved(found)
    ):
        spent = milliseconds({"all": generate}, options.rounds // 5 + 1, "cpu")["all"]
        found["ms"] = {"tvmcast, each token": spent / count}


def measure_threads(found: Found, options: argparse.Namespace) -> None:
    """A CPU's artifact, on as many threads as this machine has."""
    import tvmcast

    (model, x), ours = models.seeded("constants", options.small), load(found)
    runs = {"tvmcast": functools.partial(ours, x), "eager": functools.partial(model, x)}
    for count in (n for n in (1, 2, 4, 8, 16) if n <= len(os.sched_getaffinity(0))):
        torch.set_num_threads(count)
        tvmcast.set_num_threads(count)
        if not check(found, [ours(x)], model(x)):
            return
        # One after the other, since each one's idle threads would spin in the other's time.
        for engine, run in runs.items():
            found["ms"] |= milliseconds({f"{engine}, {count}": run}, 3 * options.rounds, "cpu")


@torch.no_grad()
def measure(found: Found, options: argparse.Namespace) -> Found:
    """Fills `found` as it goes, so that an error loses only what comes after it."""
    # Otherwise tvm_ffi compiles an extension for PyTorch as it is imported.
    os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"
    sys.path.insert(0, str(HERE / f"python3.{min(sys.version_info.minor, 12)}"))
    torch.backends.cudnn.allow_tf32 = False
    special = {"generator": measure_generator, "threads": measure_threads}
    try:
        special.get(found["name"], measure_model)(found, options)
        found["loader"] = sys.modules["tvmcast"].__file__
    except Exception as error:
        found["failure"] = f"{type(error).__name__}: {error}"[:2000]
    return found


def sanitized(tool: str) -> Found:
    """Checks the values of the small cases again, under one of compute-sanitizer's tools."""
    places = f"{os.environ['PATH']}:/usr/local/cuda/bin"
    if not (program := shutil.which("compute-sanitizer", path=places)):
        return {"ran": False}
    command = [program, "--tool", tool, "--target-processes", "all", "--error-exitcode", "1"]
    command += [sys.executable, __file__, "--only-values", "--output", os.devnull]
    try:
        done = subprocess.run(
            [*command, "constants", "generator"],
            capture_output=True,
            text=True,
            timeout=_SANITIZER_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return {"ran": False, "output": f"it took more than {_SANITIZER_SECONDS} s"}
    return {"ran": True, "is_clean": not done.returncode, "output": done.stdout[-4000:]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the cases to run, if not all")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-torch-compile", action="store_true")
    parser.add_argument("--only-values", action="store_true")
    parser.add_argument("--output", type=Path, default=HERE / "result.json")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    hardware = torch.cuda.get_device_name() if device == "cuda" else "the CPU: times mean nothing"
    print(f"PyTorch {torch.__version__} on {hardware}")
    options.small, options.device = json.loads((HERE / "kit.json").read_text())["small"], device
    document: Found = {"hardware": hardware, "torch": torch.__version__, "cases": []}
    new_worker = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    worker = new_worker()
    for name, precision in (x for x in models.cases(options.small) if x[0] in (options.names or x)):
        found = {"name": name, "precision": precision, "is_right": False, "ms": {}}
        try:
            found = worker.submit(measure, found, options).result()
        except BrokenProcessPool:
            found["failure"] = "its process died"
        if "failure" in found:
            # After a kernel's fault, all that a process asks of the GPU fails.
            worker.shutdown()
            worker = new_worker()
        print(found, flush=True)
        document["cases"].append(found)
        options.output.write_text(json.dumps(document, indent=1))
    worker.shutdown()
    tools = {} if options.only_values else {x: sanitized(x) for x in ("memcheck", "racecheck")}
    options.output.write_text(json.dumps(document | {"sanitizer": tools}, indent=1))
    is_clean = all(x.get("is_clean", True) for x in tools.values())
    sys.exit(
        not (is_clean and all(x["is_right"] and "failure" not in x for x in document["cases"]))
    )


if __name__ == "__main__":
    main()
