"""Embeds sentences with all-MiniLM-L6-v2, compiled by tvmcast, and compares that with PyTorch."""

import statistics
import time
import zlib
from collections.abc import Callable

import torch
import transformers

import tvmcast

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat is asleep on the sofa.",
    "The kitten naps on a couch.",
    "Interest rates rose again this quarter.",
    "The central bank made borrowing more expensive.",
]
Batch = dict[str, torch.Tensor]


def pretrained() -> tuple[torch.nn.Module, Batch]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    batch = dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    return transformers.AutoModel.from_pretrained(NAME), batch


def seeded() -> tuple[torch.nn.Module, Batch]:
    torch.manual_seed(0)
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    rows = [[1 + zlib.crc32(word.encode()) % 30000 for word in s.split()] for s in SENTENCES]
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    return transformers.BertModel(config), {"input_ids": ids, "attention_mask": ids.sign()}


def embed(model: Callable[..., transformers.utils.ModelOutput], batch: Batch) -> torch.Tensor:
    states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
    return torch.nn.functional.normalize(states.sum(1))


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    transformers.logging.set_verbosity_error()
    try:
        model, batch = pretrained()
    except OSError:
        print(f"{NAME} cannot be downloaded, so this is its architecture with seeded weights.")
        print("The error and the times are real, but the similarities mean nothing.\n")
        model, batch = seeded()
    fast = tvmcast.compile(model.eval(), (), batch)

    ours, theirs = embed(fast, batch), embed(model, batch)
    for sentence, similarities in zip(SENTENCES, ours @ ours.T):
        print(*(f"{value:5.2f}" for value in similarities), "", sentence)
    print(f"\nError against PyTorch: {(ours - theirs).norm() / theirs.norm():.1e}")

    times = [[seconds(lambda m=m: m(**batch)) for m in (model, fast)] for _ in range(50)]
    eager, compiled = (1e3 * statistics.median(column) for column in zip(*times))
    print(
        f"PyTorch {eager:.1f} ms, tvmcast {compiled:.1f} ms: {eager / compiled:.1f} times as fast"
    )


if __name__ == "__main__":
    main()
