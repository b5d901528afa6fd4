"""Fine-tuning under the Hugging Face Trainer with dynamic padding, against eager."""

import argparse
import copy
import os
import random
import statistics
import tempfile
import time
from pydoc_data.topics import topics
from typing import Any

import results
import torch
import transformers
from models import MINILM, pretrained

import tvmcast
from tvmcast import huggingface

FLAN = "google/flan-t5-small"
BATCH, ACCUMULATED, LONGEST, EPOCHS, WARM_STEPS = 8, 2, 64, 2, 10


def sentences(count: int) -> list[tuple[str, str]]:
    """Sentences of Python's language reference, each with its topic."""
    found = [
        (" ".join(sentence.split()), topic)
        for topic, text in topics.items()
        for sentence in text.split(".")
        if 4 <= len(sentence.split()) <= 40
    ]
    return random.Random(0).sample(found, count)


def minilm(count: int) -> tuple[Any, list[Any], Any]:
    """Tells the first half of the topics from the second."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    examples = [
        {**tokenizer(text, truncation=True, max_length=LONGEST), "label": int(topic < "e")}
        for text, topic in sentences(count)
    ]
    model = pretrained(transformers.AutoModelForSequenceClassification, MINILM)
    return model, examples, transformers.DataCollatorWithPadding(tokenizer)


def flan(count: int) -> tuple[Any, list[Any], Any]:
    """Writes the last third of a sentence."""
    tokenizer, examples = transformers.AutoTokenizer.from_pretrained(FLAN), []
    for text, _ in sentences(count):
        ids = tokenizer(text, truncation=True, max_length=LONGEST).input_ids
        cut = len(ids) * 2 // 3
        examples.append({"input_ids": ids[:cut], "labels": ids[cut:]})
    model = pretrained(transformers.AutoModelForSeq2SeqLM, FLAN)
    return model, examples, transformers.DataCollatorForSeq2Seq(tokenizer, model)


TASKS = {"minilm": (minilm, 300), "flan-t5-small": (flan, 24)}


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []
        self.graphs_before_epoch: list[int] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.step_ends.append(time.perf_counter())

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self.graphs_before_epoch.append(len(tvmcast.metrics().compile_reasons))


def without_dropout(model: torch.nn.Module) -> torch.nn.Module:
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
        elif isinstance(getattr(layer, "dropout", None), float):
            layer.dropout = 0.0  # type: ignore[assignment]
    return model


def measure(name: str, options: argparse.Namespace, folder: str) -> dict[str, float]:
    make, steps = TASKS[name]
    # Each epoch ends with a short batch, as does evaluation.
    count = (options.steps or steps) // EPOCHS * BATCH * ACCUMULATED - 3
    torch.manual_seed(0)
    model, examples, collator = make(count + 5 * BATCH + 5)
    model = model if options.dropout else without_dropout(model)

    def train(library: Any, model: Any, **settings: Any) -> tuple[Any, Clock]:
        arguments = library.TrainingArguments(
            folder,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=ACCUMULATED,
            num_train_epochs=EPOCHS,
            logging_steps=5,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=library is transformers,
            **settings,
        )
        data, clock = (examples[:count], examples[count:]), Clock()
        trainer = library.Trainer(model, arguments, collator, *data, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        return trainer.state.log_history, clock

    engines = {"tvmcast": huggingface, "eager": transformers}
    models, losses = {engine: copy.deepcopy(model) for engine in engines}, []
    figures = {}
    tvmcast.metrics(reset=True)
    for engine, library in engines.items():
        start = time.perf_counter()
        log, clock = train(library, models[engine], eval_strategy="epoch")
        figures[f"{engine}, s"] = time.perf_counter() - start
        losses.append([line[key] for line in log for key in ("loss", "eval_loss") if key in line])
        if library is huggingface:
            found = tvmcast.metrics()
            figures |= {
                "steps": len(clock.step_ends),
                "graphs": len(found.compile_reasons),
                "late graphs": len(found.compile_reasons) - clock.graphs_before_epoch[1],
                "fallbacks": sum(found.fallbacks.values()),
            }
    figures["loss difference"] = max(abs(a - b) for a, b in zip(*losses))
    ratios = []
    for seed in range(options.rounds):
        ours, theirs = (
            train(library, models[engine], max_steps=WARM_STEPS + 1, seed=seed)[1].step_ends
            for engine, library in engines.items()
        )
        ratios.append((theirs[-1] - theirs[0]) / (ours[-1] - ours[0]))
    return figures | ({"warm speed-up": statistics.median(ratios)} if ratios else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["minilm"], help=f"any of {list(TASKS)}")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dropout", action="store_true", help="the losses then differ")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TVMCAST_CACHE_DIR"] = folder
        for name in options.tasks:
            results.record("finetuning", name, measure(name, options, folder))


if __name__ == "__main__":
    main()
