"""The chat models' artifacts, llama.cpp's files and eager's scores, which several scripts share.

Each is made when it is first needed, and stays in build/bench until the next `make bench`.
"""

import argparse
import difflib
import heapq
import inspect
import json
import statistics
import subprocess
import textwrap
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import compile_memory
import llama
import results
import torch
import transformers
from models import pretrained

MODELS = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "Granite-1B-A400M": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
SMALLEST = next(iter(MODELS))
PEERS = {"float16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
WITH_IMPORTANCE = ("IQ4_NL", "Q4_K_S")
LONG, PASSAGES, IMPORTANCE_CHUNKS = 512, 4, 16
_TOOLS = results.ROOT / "build/llama/bin"
_PROSE = sorted((" ".join(text.split()) for text in topics.values()), key=len)
_CODE = (
    json.decoder.JSONObject,
    argparse.HelpFormatter,
    textwrap.TextWrapper._wrap_chunks,
    statistics.NormalDist,
)


class ChatFiles:
    def __init__(self, name: str) -> None:
        self.name, self.folder = name, results.ROOT / "build/bench" / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])
        prose = [text[:8000] for text in _PROSE[-PASSAGES:]]
        self.texts = {
            kind: [self.tokenizer(text).input_ids[:LONG] for text in texts]
            for kind, texts in (("prose", prose), ("code", map(inspect.getsource, _CODE)))
        }

    def model(self) -> Any:
        return pretrained(transformers.AutoModelForCausalLM, MODELS[self.name])

    def artifact(self, precision: str, quick: bool = False) -> Path:
        """The compile's time and memory are a result too."""
        tier = precision + ", quick" * quick
        if not (path := self.folder / f"{tier}.tvmcast").exists():
            figures = compile_memory.measure(MODELS[self.name], path, precision, quick)
            results.record("chat_compiles", f"{self.name}, {tier}", figures)
        return path

    def gguf(self, kind: str) -> Path:
        if (path := self.folder / f"{kind}.gguf").exists():
            return path
        if kind == "F16":
            llama.write_f16(self.model(), path)
        elif kind in WITH_IMPORTANCE:
            _run("llama-quantize", "--imatrix", self._importance(), self.gguf("F16"), path, kind)
        else:
            llama.quantise(self.gguf("F16"), path, kind)
        return path

    def _importance(self) -> Path:
        """From other prose and code of the kinds that are measured, which favours llama.cpp."""
        if not (path := self.folder / "importance.gguf").exists():
            code = (inspect.getsource(x)[:8000] for x in (difflib.SequenceMatcher, heapq))
            prose = (x[:2000] for x in _PROSE[-PASSAGES - 20 : -PASSAGES])
            (text := self.folder / "text").write_text("\n".join([*code, *prose]))
            options = "-f", text, "-o", path, "--chunks", str(IMPORTANCE_CHUNKS), "--no-ppl"
            _run("llama-imatrix", "-m", self.gguf("F16"), *options)
        return path

    def expected(self, kind: str) -> list[torch.Tensor]:
        """Eager's logits in float32, for each text of a kind."""
        if not (path := self.folder / f"{kind}.pt").exists():
            model = self.model()
            torch.save([model(torch.tensor([text])).logits[0] for text in self.texts[kind]], path)
        return torch.load(path, mmap=True)

    def divergence(self, kind: str, logits: Any) -> float:
        """The mean KL divergence of the next token's distribution from eager's."""
        found = []
        for pair in zip(map(logits, self.texts[kind]), self.expected(kind)):
            ours, theirs = (torch.as_tensor(x).double().log_softmax(-1) for x in pair)
            found.append((theirs.exp() * (theirs - ours)).sum(-1).mean().item())
        return statistics.mean(found)


def _run(tool: str, *arguments: str | Path) -> None:
    subprocess.run([_TOOLS / tool, *arguments], check=True, capture_output=True)
