"""SmolVLM-256M describing a photograph, from an artifact and through `optimize`, against eager."""

import argparse
import copy
import functools
import statistics
import tempfile
from pathlib import Path
from typing import Any

import results
import skimage.data
import timing
import torch
import transformers
from models import pretrained
from PIL import Image

import tvmcast

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
NEW = 64
CONTENT = [{"type": "image"}, {"type": "text", "text": "Describe this photograph."}]


def prompt(processor: Any, photograph: str, splits: bool) -> dict[str, torch.Tensor]:
    messages = [{"role": "user", "content": CONTENT}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    image = Image.fromarray(getattr(skimage.data, photograph)())
    return dict(processor(images=image, text=text, do_image_splitting=splits, return_tensors="pt"))


def agreement(engine: Any, whole: dict[str, Any], expected: torch.Tensor) -> dict[str, float]:
    """Compares the scores along eager's description with eager's own."""
    ours, theirs = (x.double().log_softmax(-1) for x in (engine(**whole).logits[0], expected))
    ours = ours[-len(theirs) - 1 : -1]
    return {
        "kl": (theirs.exp() * (theirs - ours)).sum(-1).mean().item(),
        "same token": (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item(),
    }


def measure(model: Any, precision: str, folder: Path, options: argparse.Namespace) -> Any:
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    artifact = folder / f"{precision}.tvmcast"
    tvmcast.compile(model, precision=precision, processor=processor).save(artifact)
    engines = {"eager": model, "artifact": tvmcast.load(artifact)}
    if not options.no_optimize:
        engines["optimize"] = tvmcast.optimize(copy.deepcopy(model), precision)
    given, found = prompt(processor, options.photograph, not options.one_tile), {}
    # Every engine writes as many tokens, so that the times compare.
    settings = {"max_new_tokens": NEW, "min_new_tokens": NEW}
    calls = {name: functools.partial(x.generate, **given) for name, x in engines.items()}
    calls["artifact"] = functools.partial(calls["artifact"], cache_prompt=False, drafts=False)
    described = {name: generate(**settings) for name, generate in calls.items()}
    whole = {**given, "input_ids": described["eager"], "attention_mask": None}
    expected = model(**whole, logits_to_keep=NEW + 1).logits[0, :-1]
    runs = [functools.partial(generate, **settings) for generate in calls.values()]
    runs += [functools.partial(generate, max_new_tokens=1) for generate in calls.values()]
    times = timing.in_turns(runs, options.rounds)
    for name, total, first in zip(engines, times, times[len(engines) :]):
        found[name] = {
            "seconds": statistics.median(total),
            "first token, s": statistics.median(first),
            "speedup": timing.ratio(times[0], total),
        }
        print(f"{name}:", repr(processor.decode(described[name][0, -NEW:])))
    found["artifact"] |= agreement(engines["artifact"], whole, expected)
    return found


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=["int8"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--photograph", default="astronaut", help="one of scikit-image's")
    parser.add_argument("--one-tile", action="store_true", help="does not split it into tiles")
    parser.add_argument("--no-optimize", action="store_true")
    options = parser.parse_args()
    model = pretrained(transformers.AutoModelForImageTextToText, MODEL)
    with tempfile.TemporaryDirectory() as folder:
        for precision in options.precisions:
            found = measure(model, precision, Path(folder), options)
            results.record("vision_language", precision + ", one tile" * options.one_tile, found)


if __name__ == "__main__":
    main()
