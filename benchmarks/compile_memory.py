"""The most memory of its own that `tvmcast compile` takes, beside the size of its artifact.

That is the peak of RssAnon and RssShmem. The pages of mapped files are left out, because the
system takes them back when it is short.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import results

SEEDED = {
    "llama-7b": {"model_type": "llama"},
    "qwen2-7b": {"model_type": "qwen2", "hidden_size": 3584, "intermediate_size": 18944}
    | {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4},
    "olmoe-7b": {"model_type": "olmoe", "intermediate_size": 1024},
}
_SHARD_BYTES, _POOL = 2 << 30, (1 << 24) + 43


def write_seeded(folder: Path, settings: dict[str, object]) -> None:
    """Writes a bfloat16 checkpoint one shard at a time, under the names that the hub's have."""
    import safetensors.torch
    import torch
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    config = transformers.AutoConfig.for_model(**settings, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    shards: list[dict[str, torch.Size]] = [{}]
    for name, like in revert_weight_conversion(model, model.state_dict()).items():
        if 2 * sum(shape.numel() for shape in shards[-1].values()) > _SHARD_BYTES:
            shards.append({})
        shards[-1][name] = like.shape
    # Drawing every value would take minutes.
    torch.manual_seed(0)
    pool = (0.02 * torch.randn(_POOL)).bfloat16()

    def values(shape: torch.Size) -> torch.Tensor:
        start = int(torch.randint(_POOL, ()))
        rest = [pool] * -(-(shape.numel() + start - _POOL) // _POOL)
        drawn = torch.cat([pool[start : start + shape.numel()], *rest])[: shape.numel()]
        return drawn.view(shape) + (len(shape) == 1)

    folder.mkdir(parents=True, exist_ok=True)
    index = {}
    for number, shard in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        safetensors.torch.save_file({k: values(x) for k, x in shard.items()}, folder / file)
        index |= dict.fromkeys(shard, file)
    document = {"metadata": {}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(document))
    config.save_pretrained(folder)


def peak_of(command: list[str], environment: dict[str, str]) -> int:
    peak = 0
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))))
            time.sleep(0.01)
    if process.returncode:
        sys.exit(process.returncode)
    return 1024 * peak


def measure(source: str | Path, artifact: Path, precision: str, quick: bool) -> dict[str, float]:
    command = [str(Path(sys.executable).with_name("tvmcast")), "compile", str(source)]
    command += ["--precision", precision, "--output", str(artifact), *["--quick"] * quick]
    with tempfile.TemporaryDirectory(dir=artifact.parent) as cache:
        start = time.perf_counter()
        peak = peak_of(command, {**os.environ, "TVMCAST_CACHE_DIR": cache})
        seconds = time.perf_counter() - start
    return {"seconds": seconds, "peak mb": peak / 1e6, "mb": artifact.stat().st_size / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["llama-7b"], help=f"names, or {list(SEEDED)}")
    parser.add_argument("--precision", default="int4")
    parser.add_argument("--calibrate", action="store_true")
    parser.add_argument("--layers", type=int, help="for a seeded model")
    parser.add_argument("--folder", type=Path, default=Path("build/checkpoints"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.models:
        source = name
        if name in SEEDED:
            source = options.folder / f"{name}-{options.layers or 'all'}"
            layers = {"num_hidden_layers": options.layers} if options.layers else {}
            if not (source / "config.json").exists():
                write_seeded(source, SEEDED[name] | layers)
        with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
            artifact = Path(scratch, "model.tvmcast")
            figures = measure(source, artifact, options.precision, not options.calibrate)
        tier = options.precision + ", quick" * (not options.calibrate)
        results.record("chat_compiles", f"{name}, {tier}", figures)


if __name__ == "__main__":
    main()
