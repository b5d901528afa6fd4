"""`encode` on texts of mixed length, in int8, against peers that pad batches sorted by length."""

import argparse
import functools
import random
import statistics
from collections.abc import Sequence
from pydoc_data.topics import topics

import numpy as np
import peers
import results
import timing
import tokenizers
import torch
from models import MINILM, Case
from sentence_transformers import SentenceTransformer

import tvmcast

PEERS = {"ONNX Runtime": peers.onnx_runtime_int8, "OpenVINO": peers.openvino_int8}
BATCH_SIZES = (1, 4, 8, 16, 32)
WORDS = " ".join(text for _, text in sorted(topics.items())).split()
# Below this cosine with sentence-transformers' embeddings, on average, a time would mean nothing.
LEAST_COSINE = 0.9


class Embedding(torch.nn.Module):
    """The whole chain from tensors to a tensor, so that a peer compiles the pooling too."""

    def __init__(self, chain: SentenceTransformer) -> None:
        super().__init__()
        self.chain, self.model = chain, chain.transformers_model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.chain({"input_ids": ids, "attention_mask": mask})["sentence_embedding"],)


def texts_of(count: int, seed: int) -> list[str]:
    """From a title to a paragraph, out of Python's own reference."""
    draw = random.Random(seed)
    starts = (draw.randrange(len(WORDS) - 120) for _ in range(count))
    return [" ".join(WORDS[at : at + draw.randint(4, 120)]) for at in starts]


def batches(tokenizer: tokenizers.Tokenizer, texts: Sequence[str], size: int) -> list[tuple]:
    """The places, tokens and mask of each batch. Sorting by tokens leaves the least padding."""
    rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order, found = sorted(range(len(rows)), key=lambda at: -len(rows[at])), []
    for places in (order[at : at + size] for at in range(0, len(order), size)):
        ids, mask = np.zeros((2, len(places), len(rows[places[0]])), np.int64)
        for row, at in enumerate(places):
            ids[row, : len(rows[at])], mask[row, : len(rows[at])] = rows[at], 1
        found.append((places, torch.from_numpy(ids), torch.from_numpy(mask)))
    return found


def encode_with(
    forward: peers.Forward, tokenizer: tokenizers.Tokenizer, size: int, texts: Sequence[str]
) -> np.ndarray:
    parts = batches(tokenizer, texts, size)
    rows = np.concatenate([forward(ids, mask)[0] for _, ids, mask in parts])
    return rows[np.argsort([at for places, _, _ in parts for at in places])]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    model, texts = SentenceTransformer(MINILM, device="cpu").eval(), texts_of(options.texts, 0)
    expected, fast = model.encode(texts), tvmcast.compile(model, precision="int8")
    tokenizer = tokenizers.Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.enable_truncation(model.max_seq_length)
    samples = [tuple(batch[1:]) for batch in batches(tokenizer, texts_of(32, 1), 4)]
    engines = {"tvmcast": fast.encode}
    for name, prepare in PEERS.items():
        # Exporting changes the model's attention.
        chain = Embedding(SentenceTransformer(MINILM, device="cpu")).eval()
        forward = prepare(Case(chain, samples[0], samples, samples))
        sized = [functools.partial(encode_with, forward, tokenizer, n) for n in BATCH_SIZES]
        # Each peer gets its best batch size, once it has seen the shapes.
        times = [min(timing.seconds(lambda x=x: x(texts)) for _ in range(2)) for x in sized]
        engines[name] = sized[best := times.index(min(times))]
        print(f"{name} is fastest on batches of {BATCH_SIZES[best]}", flush=True)
    runs = [functools.partial(encode, texts) for encode in engines.values()]
    times = timing.in_turns(runs, options.rounds)
    for name, run, own in zip(engines, runs, times):
        cosines = (run() * expected).sum(1)
        figures = {
            "texts a second": len(texts) / statistics.median(own),
            "tvmcast's speed over it": timing.ratio(own, times[0]),
            "mean cosine": float(cosines.mean()),
            "least cosine": float(cosines.min()),
        }
        assert figures["mean cosine"] > LEAST_COSINE, f"{name} gives other embeddings"
        results.record("embeddings", name, {"texts": len(texts), **figures})


if __name__ == "__main__":
    main()
