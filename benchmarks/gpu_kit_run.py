"""Checks tvmcast's prebuilt CUDA kernels on this machine's GPU, and times them beside PyTorch.

It needs only PyTorch and NumPy, on Python 3.11 or 3.12. The weights are seeded, and are inputs.
"""

import argparse
import copy
import functools
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

HERE = Path(__file__).resolve().parent
LARGEST_ERROR = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2}


def encoder(small: bool) -> tuple[nn.Module, torch.Tensor]:
    width, depth, shape = (24, 1, (2, 9)) if small else (768, 4, (8, 128))
    layers = (
        nn.TransformerEncoderLayer(width, 12, 4 * width, activation="gelu", batch_first=True)
        for _ in range(depth)
    )
    return nn.Sequential(*layers), torch.randn(*shape, width)


def convolutions(small: bool) -> tuple[nn.Module, torch.Tensor]:
    widths, shape = ((3, 9), (2, 3, 9, 9)) if small else ((3, 64, 128, 256, 512), (8, 3, 224, 224))
    layers = [
        layer
        for inputs, outputs in zip(widths, widths[1:])  # noqa: RUF007
        for layer in (
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
    ]
    return nn.Sequential(*layers), torch.randn(shape)


def matmul(small: bool) -> tuple[nn.Module, torch.Tensor]:
    """Eager's is cuBLAS."""
    size = 24 if small else 4096
    return nn.Linear(size, size, bias=False), torch.randn(size, size)


class Attention(nn.Module):
    """On [query, key or value, batch, length, heads, features]."""

    def __init__(self, queries: int | None) -> None:
        super().__init__()
        self.queries = queries

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = x.transpose(2, 3).unbind()
        query, is_causal = query[:, :, : self.queries], self.queries is None
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=is_causal)
        return mixed.transpose(1, 2)


def attention(small: bool) -> tuple[nn.Module, torch.Tensor]:
    return Attention(None), torch.randn((3, 1, 9, 2, 8) if small else (3, 4, 2048, 16, 128))


def token_step(small: bool) -> tuple[nn.Module, torch.Tensor]:
    """One query over a cache, and then a feed-forward block."""
    length, heads, features = (9, 2, 8) if small else (2048, 32, 64)
    width = heads * features
    block = nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
    model = nn.Sequential(Attention(1), nn.Flatten(2), *block)
    return model, torch.randn(3, 1, length, heads, features)


MODELS = {x.__name__: x for x in (encoder, convolutions, matmul, attention, token_step)}


def cases(small: bool) -> list[tuple[str, str]]:
    """Each model in each precision, or if `small` in one."""
    if small:
        return list(zip(MODELS, itertools.cycle(LARGEST_ERROR)))
    return list(itertools.product(MODELS, LARGEST_ERROR))


def seeded(name: str, small: bool) -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    model, x = MODELS[name](small)
    return model.eval(), x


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


def captured(run: Callable[[], object]) -> Callable[[], object]:
    """As a CUDA graph, which spares it Python and the launches."""
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        for _ in range(3):
            run()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


def measure(name: str, precision: str, options: argparse.Namespace, found: dict[str, Any]) -> None:
    """Fills `found` as it goes, so that an error loses only what comes after it."""
    import tvmcast

    (reference, x), dtype = seeded(name, options.small), getattr(torch, precision)
    expected, device = reference(x), options.device
    model, given = copy.deepcopy(reference).to(device, dtype), x.to(device, dtype)
    ours, weights = tvmcast.load(HERE / f"{name}-{precision}.tvmcast"), dict(model.state_dict())
    # The second call is a graph's, and the third a replay.
    results = [ours(weights, given).cpu() for _ in range(3)]
    error = float(torch.stack([(y - expected).norm() for y in results]).max() / expected.norm())
    found |= {"error": error, "is_right": error <= LARGEST_ERROR[precision]}
    if not found["is_right"]:
        return
    runs = {
        "tvmcast": functools.partial(ours, weights, given),
        "eager": functools.partial(model, given),
    }
    found["ms"] = milliseconds(runs, options.rounds, device)
    if not options.no_torch_compile:
        # After a few graphs of one class, Dynamo would hand its calls to eager.
        torch.compiler.reset()
        runs["torch.compile"] = functools.partial(torch.compile(model, fullgraph=True), given)
        found["ms"] = milliseconds(runs, options.rounds, device)
    if device == "cuda":
        runs |= {f"{engine}, captured": captured(run) for engine, run in runs.items()}
        found["ms"] = milliseconds(runs, options.rounds, device)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-torch-compile", action="store_true")
    parser.add_argument("--output", type=Path, default=HERE / "result.json")
    options = parser.parse_args()

    # Otherwise tvm_ffi compiles an extension for PyTorch as it is imported.
    os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"
    sys.path.insert(0, str(HERE / f"python3.{min(sys.version_info.minor, 12)}"))
    import tvmcast

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    hardware = torch.cuda.get_device_name() if device == "cuda" else "the CPU: times mean nothing"
    print(f"{tvmcast.__file__}, with PyTorch {torch.__version__} on {hardware}")
    options.small, options.device = json.loads((HERE / "kit.json").read_text())["small"], device
    results: list[dict[str, Any]] = []
    for name, precision in cases(options.small):
        results.append(found := {"name": name, "precision": precision, "is_right": False, "ms": {}})
        try:
            measure(name, precision, options, found)
        except Exception as error:
            found["failure"] = f"{type(error).__name__}: {error}"[:2000]
        print(found, flush=True)
        document = {"hardware": hardware, "torch": torch.__version__, "cases": results}
        options.output.write_text(json.dumps(document, indent=1))
    sys.exit(not all(x["is_right"] and "failure" not in x for x in results))


if __name__ == "__main__":
    main()
