"""Costs other than a model's steady speed. docs/benchmarks.md has the method."""

import ctypes
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import models
import results
import torch
import training
import transformers
from engines import runner
from timing import seconds
from torch.export import Dim

import tvmcast
from tvmcast.runtime.artifact.bundle import bundle

DIMS = {0: Dim("batch", max=32), 1: Dim("length", max=512)}
FROM_A_BUNDLE = """
import numpy, tvmcast
ones = numpy.ones((1, 128), "int64")
tvmcast.load("model.tvmcast")(ones, ones)
print(open("/proc/self/status").read())
"""


def megabytes(field: str, status: str | None = None) -> float:
    status = status or Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e6


def in_new_process(*arguments: object) -> dict[str, float]:
    command = [sys.executable, __file__, *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def first_call(engine: str) -> dict[str, float]:
    case = models.minilm(128)
    return {"seconds": seconds(lambda: runner(engine, case)()), "peak_mb": megabytes("VmHWM")}


def after_imports(engine: str) -> dict[str, float]:
    """Compiling another model first does the imports."""
    runner(engine, models.seeded(lambda: torch.nn.Linear(4, 4), 2, 4))()
    return first_call(engine)


def deep_compile(depth: str) -> dict[str, float]:
    def compile_layers(count: int, width: int) -> None:
        layers = (models.LlamaBlock(width) for _ in range(count))
        tvmcast.compile(torch.nn.Sequential(*layers).eval(), (torch.randn(1, 64, width),))

    compile_layers(1, 64)
    before = megabytes("VmHWM")
    taken = seconds(lambda: compile_layers(int(depth), 256))
    return {"seconds": taken, "added_mb": megabytes("VmHWM") - before}


def attention_memory(engine: str) -> dict[str, float]:
    """What a forward and backward pass of 8 heads of 64 features adds at its peak, once built."""
    place = "cpu" if engine == "eager" else tvmcast.device()
    operands = [torch.randn(1, 8, 5120, 64).to(place).requires_grad_() for _ in range(3)]

    @torch.enable_grad()
    def step() -> None:
        output = torch.nn.functional.scaled_dot_product_attention(*operands, is_causal=True)
        gradients = torch.autograd.grad(output.square().sum(), operands)
        gradients[0][0, 0, 0, 0].item()

    step()
    if engine != "eager":
        torch.accelerator.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    # This resets the peak.
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    return {"seconds": seconds(step), "added_mb": megabytes("VmHWM") - before}


def dynamic_cost() -> dict[str, float]:
    case, report = models.minilm(512, 8), {}
    dynamic = tvmcast.compile(case.model, case.args, dynamic_shapes=(DIMS, DIMS))
    for batch, length in ((1, 16), (1, 100), (1, 128), (1, 512), (8, 128)):
        args = tuple(x[:batch, :length].contiguous() for x in case.args)
        pair = dynamic, tvmcast.compile(case.model, args)
        times = [[seconds(partial(model, *args)) for model in pair] for _ in range(100)]
        report[f"{batch} by {length}"] = statistics.median(b / a for a, b in times)
    return report


def artifacts(folder: Path) -> dict[str, float]:
    case, path, report = models.minilm(128), folder / "minilm.tvmcast", {}
    tvmcast.compile(case.model, case.args, dynamic_shapes=(DIMS, DIMS)).save(path)
    bundle(path, folder / "bundle", None)
    files = (file for file in (folder / "bundle").rglob("*") if file.is_file())
    report["bundle MB beside the artifact"] = (
        sum(f.stat().st_size for f in files) - path.stat().st_size
    ) / 1e6
    (folder / "site").mkdir()
    for package in Path(torch.__file__).parent.parent.glob("numpy*"):
        (folder / "site" / package.name).symlink_to(package)
    statuses = []

    def start() -> None:
        command, place = [sys.executable, "-S", "-c", FROM_A_BUNDLE], folder / "bundle"
        statuses.append(subprocess.check_output(command, cwd=place, env={"PYTHONPATH": "../site"}))

    report["seconds to a bundle's first result"] = statistics.median(
        seconds(start) for _ in range(5)
    )
    return {**report, "bundle peak MB": megabytes("VmHWM", statuses[-1].decode())}


def device() -> dict[str, float]:
    place = tvmcast.device()
    x, weight = (torch.ones(8, 8).to(place) for _ in range(2))

    def six_ops() -> None:
        torch.softmax(((x @ weight) + x).relu() * 0.5, 1).add_(1)

    costs = [seconds(lambda: [six_ops() for _ in range(100)]) / 600 for _ in range(30)]
    step = training.trainer(training.gpt2(2, 64, 4, 32), place)
    resident = []
    for _ in range(1000):
        step()
        resident.append(megabytes("VmRSS"))
    return {
        "microseconds to record an op": 1e6 * statistics.median(costs),
        "MB after 100 steps": resident[99],
        "MB after 1,000 steps": resident[-1],
    }


def python_share() -> dict[str, float]:
    """Over the time of the compiled model. A BERT of no width spends all its time in Python."""
    case = models.minilm(128)
    config = transformers.BertConfig(hidden_size=12, num_hidden_layers=6, intermediate_size=8)
    hollow, ids = transformers.BertModel(config).eval(), torch.ones(1, 2, dtype=torch.int64)
    runs = runner("tvmcast", case), runner("tvmcast-device", case), lambda: hollow(ids, ids)
    times = [list(map(seconds, runs)) for _ in range(100)]
    return {
        name: statistics.median(row[at] / row[0] for row in times)
        for at, name in ((1, "the device"), (2, "the model's own Python"))
    }


def main() -> None:
    report = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in ("TVMCAST_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            os.environ[name] = f"{folder}/{name}"
        report["eager"] = in_new_process("first_call", "eager")
        for engine in ("tvmcast", "inductor"):
            for state in ("cold", "warm"):
                report[f"{engine}, {state}"] = in_new_process("first_call", engine)
        report["tvmcast, warm, imports done"] = in_new_process("after_imports", "tvmcast")
        report["dynamic over static"] = dynamic_cost()
        report["artifacts"], report["device"] = artifacts(Path(folder)), device()
        for engine in ("eager", "tvmcast"):
            report[f"attention, {engine}"] = in_new_process("attention_memory", engine)
        report["MiniLM"] = python_share()
        os.environ["TVMCAST_CACHE_MB"] = "0"
        report |= {f"{depth} layers": in_new_process("deep_compile", depth) for depth in (6, 60)}
    for topic, figures in report.items():
        results.record("overheads", topic, figures)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    if len(sys.argv) > 1:
        print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
    else:
        main()
