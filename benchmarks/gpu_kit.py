"""Writes a folder that checks and times our CUDA kernels on any NVIDIA machine with PyTorch."""

import argparse
import functools
import gzip
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gpu_kit_models
import gpu_kit_run
import numpy as np
import torch
import transformers
import tvm_ffi
from gpu_kit_run import PROMPT, SETTINGS
from torch.fx.experimental.proxy_tensor import make_fx

import tvmcast
from tvmcast.runtime.artifact.bundle import copy_loader
from tvmcast.runtime.execution import native


def add_loader(folder: Path, python: str) -> None:
    with tempfile.TemporaryDirectory() as packages:
        wanted = f"apache-tvm-ffi=={tvm_ffi.__version__}"
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version", python]
        command = [sys.executable, "-m", "pip", "install", *options, "--target", packages, wanted]
        subprocess.run(command, check=True)
        Path(packages, "tvm").symlink_to(native.runtime_library().parent.parent)
        copy_loader(folder / f"python{python}", Path(packages))


def generator(precision: str, options: argparse.Namespace) -> tuple[Any, np.ndarray]:
    """A Llama, and the CPU's first two scores."""
    torch.manual_seed(0)
    width = 64 if options.small else 256
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "vocab_size": 2 * width}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, **sizes, **heads)
    model = transformers.LlamaForCausalLM(config).eval()
    ours, on_cpu = (
        tvmcast.compile(model, target=target, precision=precision, calibration=None)
        for target in (options.target, "llvm")
    )
    scores = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    return ours, np.stack(on_cpu.generate(PROMPT, **scores, **SETTINGS).logits)


def built(name: str, precision: str, options: argparse.Namespace) -> tuple[Any, np.ndarray | None]:
    """A case's model, and its result if eager cannot give that."""
    if name == "generator":
        return generator(precision, options)
    model, x = gpu_kit_models.seeded("constants" if name == "threads" else name, options.small)
    if name == "threads":
        return tvmcast.compile(model, (x,), target="llvm:x86-64-v3"), None
    if name == "constants":
        ours = tvmcast.compile(model, (x,), target=options.target, precision=precision)
        on_cpu = tvmcast.compile(model, (x,), precision=precision) if "int" in precision else None
        return ours, on_cpu and on_cpu(x).numpy().astype("float16")
    dtype = getattr(torch, precision)
    call = functools.partial(torch.func.functional_call, model.to(dtype))
    arguments = dict(model.state_dict()), x.to(dtype)
    if name == "training_step":
        # torch.export cannot trace `torch.func.grad`.
        call = make_fx(lambda weights, x: torch.func.functional_call(model, weights, x))(
            *arguments
        ).eval()
    return tvmcast.compile(call, arguments, target=options.target), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--target", default="cuda:sm_80")
    parser.add_argument("--small", action="store_true", help="sizes that an emulator can run")
    options = parser.parse_args()

    options.folder.mkdir(parents=True)
    for name, precision in gpu_kit_models.cases(options.small):
        compiled, expected = built(name, precision, options)
        compiled.save(path := options.folder / f"{name}-{precision}.tvmcast")
        # Much of it is the kernels' source, and the kit has to travel.
        Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
        if expected is not None:
            np.save(options.folder / f"{name}-{precision}.npy", expected)
    for python in ("3.11", "3.12"):
        add_loader(options.folder, python)
    shutil.copy(gpu_kit_run.__file__, options.folder / "run.py")
    shutil.copy(gpu_kit_models.__file__, options.folder)
    (options.folder / "kit.json").write_text(json.dumps({"small": options.small}))


if __name__ == "__main__":
    main()
