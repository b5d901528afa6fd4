"""The error of our 4 bits, calibrated and quick, beside that of llama.cpp's formats."""

import argparse

import llama
import results
import torch
from chat_files import MODELS, SMALLEST, WITH_IMPORTANCE, ChatFiles

import tvmcast

OURS = ("calibrated", "quick")


def measure(files: ChatFiles, engine: str) -> dict[str, float]:
    if engine in OURS:
        chat = tvmcast.load(file := files.artifact("int4", quick=engine == "quick"))

        def logits(text: list[int]) -> object:
            return chat([text]).logits[0]
    else:
        logits = llama.Llama(file := files.gguf(engine), tvmcast.get_num_threads(), False).logits
    errors = {kind: files.divergence(kind, logits) for kind in files.texts}
    return errors | {"mb": file.stat().st_size / 1e6}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--engines", nargs="+", help=f"such as {OURS}, Q4_0 or {WITH_IMPORTANCE}")
    options = parser.parse_args()
    for files in map(ChatFiles, options.models):
        # An importance matrix takes llama.cpp many minutes on the larger models.
        weighted = WITH_IMPORTANCE if files.name == SMALLEST else ()
        for engine in options.engines or (*OURS, "Q4_0", *weighted):
            results.record("four_bits", f"{files.name}, {engine}", measure(files, engine))


if __name__ == "__main__":
    main()
