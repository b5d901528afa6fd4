"""The error of our 4 bits, calibrated and quick, beside that of llama.cpp's formats."""

import argparse
import difflib
import functools
import heapq
import inspect
import json
import statistics
import subprocess
import tempfile
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import llama
import results
import torch
import transformers
from generation import LONG, MIXTURE, MODEL, PASSAGES, divergence, passages
from models import pretrained

import tvmcast

MODELS = (MODEL, "HuggingFaceTB/SmolLM2-1.7B-Instruct", MIXTURE)
OURS = {"calibrated": "auto", "quick": None}
WITH_IMPORTANCE = ("IQ4_NL", "Q4_K_S")
CODE = (
    json.decoder.JSONObject,
    argparse.HelpFormatter,
    textwrap.TextWrapper._wrap_chunks,
    statistics.NormalDist,
)
CHUNKS = 16


def importance_matrix(folder: Path, tools: Path) -> Path:
    """From other prose and code of the kinds that are measured, which favours llama.cpp."""
    if not (path := folder / "importance.gguf").exists():
        prose = sorted((" ".join(text.split()) for text in topics.values()), key=len)
        code = (inspect.getsource(x)[:8000] for x in (difflib.SequenceMatcher, heapq))
        (text := folder / "text").write_text(
            "\n".join([*code, *(x[:2000] for x in prose[-PASSAGES - 20 : -PASSAGES])])
        )
        options = ["-m", folder / "F16.gguf", "-f", text, "-o", path, "--chunks", str(CHUNKS)]
        subprocess.run(
            [tools / "llama-imatrix", *options, "--no-ppl"], check=True, capture_output=True
        )
    return path


def measure(name: str, folder: Path, options: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = passages(name) + [tokenizer(inspect.getsource(x)).input_ids[:LONG] for x in CODE]
    load = functools.partial(pretrained, transformers.AutoModelForCausalLM, name)
    if not (folder / "logits.pt").exists():
        torch.save(
            [x for model in [load()] for text in texts for x in model(torch.tensor([text])).logits],
            folder / "logits.pt",
        )
    if not (folder / "F16.gguf").exists():
        llama.write_f16(load(), folder / "F16.gguf")
    expected = torch.load(folder / "logits.pt", mmap=True)

    def record(engine: str, logits: Callable[[list[int]], Any], file: Path, **more: float) -> None:
        errors = list(map(divergence, map(logits, texts), expected))
        prose, code = map(statistics.mean, (errors[:PASSAGES], errors[PASSAGES:]))
        figures = {"prose": prose, "code": code, "mb": file.stat().st_size / 1e6, **more}
        results.record("four bits", f"{name.partition('/')[2]}, {engine}", figures)
        print(name, engine, {key: float(f"{x:.4g}") for key, x in figures.items()}, flush=True)

    for engine in options.engines:
        if engine in OURS:
            model, start = load(), time.perf_counter()
            chat = tvmcast.compile(model, precision="int4", calibration=OURS[engine])
            seconds = time.perf_counter() - start
            chat.save(file := folder / f"{engine}.tvmcast")
            record(engine, lambda text, chat=chat: chat([text]).logits[0], file, seconds=seconds)
            del model, chat
            continue
        if not (file := folder / f"{engine}.gguf").exists():
            weighted = engine in WITH_IMPORTANCE
            given = ["--imatrix", importance_matrix(folder, options.tools)] if weighted else []
            command = [options.tools / "llama-quantize", *given, folder / "F16.gguf", file, engine]
            subprocess.run(command, check=True, capture_output=True)
        theirs = llama.Llama(file, expected[0].shape[1], tvmcast.get_num_threads(), False)
        record(engine, theirs.logits, file)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--engines", nargs="+", default=[*OURS, "Q4_0", *WITH_IMPORTANCE])
    parser.add_argument("--tools", type=Path, default=results.ROOT / "build/llama/bin")
    parser.add_argument("--folder", type=Path, help="keeps llama.cpp's files, and reuses them")
    options = parser.parse_args()
    for name in options.models:
        with tempfile.TemporaryDirectory() as temporary:
            folder = (options.folder or Path(temporary)) / name.partition("/")[2]
            folder.mkdir(parents=True, exist_ok=True)
            measure(name, folder, options)


if __name__ == "__main__":
    main()
