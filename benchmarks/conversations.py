"""A batch, a second turn, a long context and drafts, against llama.cpp, interleaved."""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import llama
import results
import timing
from chat_files import MODELS, PEERS, SMALLEST, ChatFiles
from generation import PLAIN

import tvmcast

ROWS, SHORT, NEW, HISTORY, TURN, LONG = 8, 16, 32, 1000, 40, 4000
Measure = Callable[[], float]
"""Runs once, and gives the seconds that count."""


class Ours:
    def __init__(self, generator: Any, text: list[int]) -> None:
        self._generator, self._text, self._turns = generator, text, itertools.count(LONG)

    def _new_tokens(self, prompts: list[list[int]], remembers: bool = False) -> float:
        options = PLAIN | {"cache_prompt": remembers, "max_new_tokens": NEW + 2}
        first, *others = [self._generator.stream(x, **options) for x in prompts]
        steps = timing.seconds(lambda: list(first))
        for stream in others:
            stream.close()
        return steps

    def short(self) -> float:
        return self._new_tokens([self._text[:SHORT]]) / (NEW + 1)

    def batch(self) -> float:
        prompts = [self._text[row * SHORT :][:SHORT] for row in range(ROWS)]
        run = functools.partial(self._generator.generate, prompts, **PLAIN)
        both, first = (
            timing.seconds(functools.partial(run, max_new_tokens=n)) for n in (NEW + 1, 1)
        )
        return (both - first) / NEW

    def turn(self) -> float:
        self._generator.generate([self._text[:HISTORY]], max_new_tokens=1)
        prompt = self._text[:HISTORY] + self._text[next(self._turns) :][:TURN]
        return timing.seconds(lambda: self._generator.generate([prompt], max_new_tokens=1))

    def long(self) -> float:
        return self._new_tokens([self._text[:LONG]], remembers=True) / (NEW + 1)


class Theirs:
    def __init__(self, load: Callable[..., llama.Llama], text: list[int]) -> None:
        self._load, self._text = functools.cache(load), text
        self._read: set[int] = set()

    def _after(self, length: int) -> llama.Llama:
        engine = self._load(length + 256)
        if length not in self._read:
            engine.read(self._text[:length], 0)
            self._read.add(length)
        return engine

    def _token(self, length: int) -> float:
        engine, token, start = self._after(length), self._text[length], time.perf_counter()
        for position in range(length, length + NEW):
            token = int(engine.read([token], position).argmax())
        return (time.perf_counter() - start) / NEW

    def short(self) -> float:
        return self._token(SHORT)

    def batch(self) -> float:
        engine = self._load(256, ROWS)
        prompts = [self._text[row * SHORT :][:SHORT] for row in range(ROWS)]
        tokens = [int(engine.read(x, 0, 1, row).argmax()) for row, x in enumerate(prompts)]
        start = time.perf_counter()
        for position in range(SHORT, SHORT + NEW):
            entries = [(token, position, row) for row, token in enumerate(tokens)]
            tokens = engine.decode(entries, ROWS).argmax(1).tolist()
        return (time.perf_counter() - start) / NEW

    def turn(self) -> float:
        engine = self._after(HISTORY)
        return timing.seconds(lambda: engine.read(self._text[LONG:][:TURN], HISTORY).argmax())

    def long(self) -> float:
        return self._token(LONG)


def in_turns(measures: list[Measure], rounds: int) -> list[list[float]]:
    """Each one's seconds in each round, after one that warms up."""
    times: list[list[float]] = [[] for _ in measures]
    for _, (measure, own) in itertools.product(range(rounds + 1), zip(measures, times)):
        time.sleep(timing.SETTLE_SECONDS)
        own.append(measure())
    return [own[1:] for own in times]


def drafting(generator: Any, request: str, rounds: int) -> dict[str, float]:
    options = {"max_new_tokens": 128, "do_sample": False, "cache_prompt": False}
    messages, texts = [{"role": "user", "content": request}], set()

    def new_tokens(drafts: bool) -> float:
        stream = generator.stream(messages, **options, drafts=drafts)
        return timing.seconds(lambda: texts.add("".join(stream)))

    ours, plain = in_turns([functools.partial(new_tokens, x) for x in (True, False)], rounds)
    return {"speedup": timing.ratio(plain, ours), "distinct texts": len(texts)}


def measure(files: ChatFiles, precision: str, options: argparse.Namespace) -> dict[str, Any]:
    generator, peer = tvmcast.load(files.artifact(precision)), files.gguf(PEERS[precision])
    prose = " ".join(max(topics.values(), key=len).split())
    text = files.tokenizer(prose[:25_000]).input_ids
    theirs = (functools.partial(llama.Llama, peer, tvmcast.get_num_threads(), x) for x in (0, 1))
    engines, found = [Ours(generator, text), *(Theirs(x, text) for x in theirs)], {}
    for job in (x for x in ("short", "batch", "turn", "long") if x in options.jobs):
        ours, *peers = in_turns([getattr(engine, job) for engine in engines], options.rounds)
        best = min(peers, key=statistics.median)
        found[job] = {
            "ms": statistics.median(ours) * 1e3,
            "llama.cpp, ms": statistics.median(best) * 1e3,
        }
        found[job]["speedup"] = timing.ratio(best, ours)
    requests = {
        "rewriting": f"Copy this text, and correct any spelling mistakes:\n\n{prose[:700]}",
        "free text": "Tell me a story about a lighthouse keeper.",
    }
    for job, request in requests.items() if "drafts" in options.jobs else ():
        found[job] = drafting(generator, request, options.rounds)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=["int8", "int4"])
    parser.add_argument("--model", choices=MODELS, default=SMALLEST)
    parser.add_argument("--jobs", nargs="+", default=["short", "batch", "turn", "long", "drafts"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    files = ChatFiles(options.model)
    for precision in options.precisions:
        results.record(
            "conversations", f"{files.name}, {precision}", measure(files, precision, options)
        )


if __name__ == "__main__":
    main()
