"""The one file that a benchmark run writes. Each script adds its part."""

import json
import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parent.parent
PATH = Path(os.environ.get("TVMCAST_RESULTS", ROOT / "build/bench.json"))
PACKAGES = ("torch", "apache-tvm", "transformers", "onnxruntime", "openvino", "llama-cpp-python")


def machine() -> dict[str, Any]:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {x.name.lower().replace("_", "-"): x.version for x in metadata.distributions()}
    return {
        "cpu": names[0] if names else platform.machine(),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "threads": len(os.sched_getaffinity(0)),
        "versions": {name: installed.get(name) for name in PACKAGES},
    }


def record(part: str, row: str, figures: dict[str, Any], shown: bool = True) -> None:
    """Adds a row. Figures from another machine or other packages are dropped, never mixed."""
    report = json.loads(PATH.read_text()) if PATH.exists() else {}
    if report.get("machine") != (here := machine()):
        report = {"machine": here}
    report.setdefault(part, {})[row] = json.loads(json.dumps(figures), parse_float=_rounded)
    commit = subprocess.run(["git", "describe", "--always"], capture_output=True, cwd=ROOT).stdout
    report.setdefault("commits", {})[part] = commit.decode().strip()
    PATH.parent.mkdir(parents=True, exist_ok=True)
    PATH.write_text(json.dumps(report, indent=1) + "\n")
    if shown:
        print(f"{row:32} {json.dumps(report[part][row])}", flush=True)


def _rounded(text: str) -> float:
    return float(f"{float(text):.4g}")
