"""A program that generates text: it checks a call's prompts, and hands them to the engine."""

import functools
import json
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tvmcast.runtime.artifact.nesting import Record
from tvmcast.runtime.core import capacity
from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution.model import Model
from tvmcast.runtime.execution.profile import Profile
from tvmcast.runtime.generation import audio, chat, prompts, results, speech
from tvmcast.runtime.generation.answers import Answer, Request
from tvmcast.runtime.generation.decoding import Decoder, Row
from tvmcast.runtime.generation.engine import Engine, Job
from tvmcast.runtime.generation.images import Encoder, Placed
from tvmcast.runtime.generation.prompts import Prompt
from tvmcast.runtime.generation.runner import RUN, Runner
from tvmcast.runtime.generation.schemas import Schema
from tvmcast.runtime.generation.settings import Settings, resolve
from tvmcast.runtime.generation.text import Text


class Generator(Model):
    """The base of compiled and loaded generators. docs/artifacts.md describes `_generation`."""

    _generation: Mapping[str, Any]
    _tokenizer: bytes | memoryview | None

    @functools.cached_property
    def _runner(self) -> Runner:
        return Runner(self._instance, self._interfaces, self._generation)

    @property
    def _engine(self) -> Engine:
        # A forked child has none of the threads that its parent's engine may be waiting for.
        engines = vars(self).setdefault("_engines", {})
        if os.getpid() not in engines:
            engines.setdefault(os.getpid(), Engine(self._runner, self._free_memory() // 2))
        return engines[os.getpid()]

    def _free_memory(self) -> int:
        if not (gpu := self._instance.default_gpu()):
            return capacity.free_memory()
        free, plan = gpu.free_and_total_bytes()[0], self._instance.program.functions["main"].plan
        # The weights may or may not be there yet.
        return max(free - sum(evaluate(spec.nbytes, {}) for spec in plan.constants), free // 4)

    @property
    def memory_budget(self) -> int:
        """The bytes that the states of all sequences may take, remembered prefixes included."""
        return self._engine.budget

    @memory_budget.setter
    def memory_budget(self, nbytes: int) -> None:
        if not isinstance(nbytes, int | float) or not 0 < nbytes < 2**63:
            raise ArgumentError(f"memory_budget: expected a number of bytes, got {nbytes!r:.40}")
        self._engine.budget = int(nbytes)

    @functools.cached_property
    def _encoder(self) -> Encoder | None:
        images = self._generation["images"]
        return images and Encoder(self._instance, self._interfaces, images)

    @functools.cached_property
    def _text(self) -> Text:
        if self._tokenizer is None:
            raise ArgumentError(
                f"{self._generation['why_no_text']}, so it takes tokens and not text. For text, "
                "compile it with processor=tokenizer"
            )
        return Text(json.loads(zlib.decompress(self._tokenizer)))

    def _batch(self, inputs: Any) -> np.ndarray:
        spec = self._interfaces["main"].constraints.inputs[0]
        return prompts.as_batch(inputs, self._generation["input"], spec)

    def _batches(self, inputs: Any, options: dict[str, Any]) -> list[np.ndarray]:
        """The prompts' tokens or features. Each text is a batch of its own, with no padding."""
        if not (texts := _texts(inputs)):
            return [self._batch(inputs)]
        has_chats = not all(isinstance(text, str) for text in texts)
        variables = self._text.take_variables(options) if has_chats else {}
        return [self._batch(self._text.encode(text, variables)) for text in texts]

    def _rows(
        self, inputs: Any, options: dict[str, Any], saved: Mapping[str, Any]
    ) -> tuple[list[Row], Settings]:
        """Checks a call's prompts, and its settings over the `saved` ones."""
        generation, mask = self._generation, options.pop("attention_mask", None)
        batches = self._batches(inputs, options)
        openings: list[list[list[int]]] = [[]] * sum(map(len, batches))
        if generation["speech"] is not None:
            openings = speech.Speech(generation["speech"], options).openings(len(openings))
        given = self._encoder.take(options) if self._encoder else {}
        settings = resolve(saved, options)
        if any(x is not None for name, x in given.items() if "type" in name):
            # transformers' chunks would cut through the tokens that see each other.
            settings.require_off("prefill_chunk_size")
        pad, start = settings.pad_token_id, settings.decoder_start_token_id
        if not generation["is_causal"]:
            # With these, transformers loses the encoder's mask or its input.
            settings.require_off("prefill_chunk_size", "guidance_scale")
            start = settings.bos_token_id if start is None else start
            if start is None:
                raise ArgumentError("the decoder needs a first token; pass decoder_start_token_id")
            openings = [[[start], *opening] for opening in openings]
        elif mask is None and not _texts(inputs) and pad not in (None, *settings.eos_token_id):
            mask = batches[0] != pad
        split = [row for batch in batches for row in prompts.split(batch, mask, generation)]
        return list(map(Row, split, openings, self._placed(split, given))), settings

    def _placed(self, rows: list[Prompt], given: dict[str, Any]) -> Sequence[Placed | None]:
        return self._encoder.place(rows, given) if self._encoder else [None] * len(rows)

    def _jobs(self, rows: list[Row], settings: Settings) -> Iterator[tuple[Job, list[Answer]]]:
        strings, schema, count = settings.stop_strings, None, settings.num_return_sequences
        stops = functools.partial(self._text.ends_with, strings) if strings else None
        if settings.json_schema is not None:
            schema = Schema(settings.json_schema, self._text.tokenizer_json, settings.eos_token_id)
        seeds = np.random.SeedSequence(settings.seed)
        # Each sequence draws by itself, so that its tokens do not depend on the others.
        draws = map(np.random.default_rng, [seeds, *seeds.spawn(len(rows) * count - 1)])
        for row in rows:
            decoder = Decoder(row, settings, self._generation, stops)
            answers = [Answer() for _ in range(count)]
            if settings.num_beams > 1:
                yield Job(decoder.by_beams(answers)), answers
            else:
                yield from ((Job(decoder.one_by_one(x, next(draws), schema)), [x]) for x in answers)

    def _submit(self, inputs: Any, options: dict[str, Any]) -> tuple[Request, Settings]:
        """Checks everything, encodes any images, and hands the prompts to the engine."""
        if self._generation["only_scores"]:
            raise ArgumentError(
                "transformers' generate gives this model other inputs or positions than a call "
                "does, and only the call was compiled; to generate, use tvmcast.optimize"
            )
        rows, settings = self._rows(inputs, options, self._generation["settings"])
        return Request(self._engine, list(self._jobs(rows, settings))), settings

    def _prompt(self, inputs: Any, options: dict[str, Any]) -> Any:
        name = self._generation["input"]
        if (inputs is None) == (name not in options):
            raise ArgumentError(f"give one prompt, by position or as {name}")
        return options.pop(name, inputs)

    def generate(self, inputs: Any = None, *, streamer: Any = None, **settings: Any) -> Any:
        """The prompt and the new tokens, as transformers returns them. For text, the new text.

        Args:
            inputs: Tokens or features, with a row for each sequence. Or a text, chat messages, or
                a list of texts or of chats.
            streamer: An object with `put` and `end`, such as transformers' `TextStreamer`.
            settings: `attention_mask`, `seed`, those that docs/generation.md lists, and what a
                vision-language model's processor gives.
        """
        inputs = self._prompt(inputs, settings)
        if (is_text := bool(_texts(inputs))) and streamer is not None:
            raise ArgumentError("a streamer takes tokens; for text, use stream()")
        in_library = results.like(inputs)
        request, chosen = self._submit(inputs, settings)
        with request:
            answers = request.answers
            if streamer is not None:
                _require_one(request, chosen, "a streamer")
                streamer.put(in_library([request.before(0)]))
            for token in (token for at in range(len(answers)) for token in request.tokens(at)):
                if streamer is not None:
                    streamer.put(in_library([token]))
        if streamer is not None:
            streamer.end()
        if not is_text:
            result = in_library(results.padded(answers, chosen))
            return results.record(answers, chosen, in_library, sequences=result) or result
        texts = ["".join(self._text.chunks(answer.before, answer.tokens)) for answer in answers]
        sequences = [answer.before + answer.tokens for answer in answers]
        result = texts[0] if len(texts) == 1 and _is_text(inputs) else texts
        return (
            results.record(answers, chosen, in_library, sequences=sequences, texts=texts) or result
        )

    def stream(self, inputs: Any = None, **settings: Any) -> Iterator[Any]:
        """As `generate` for one sequence, giving each new token, or chunk of text, as it comes."""
        inputs = self._prompt(inputs, settings)
        request, chosen = self._submit(inputs, settings)
        try:
            _require_one(request, chosen, "stream")
            before, tokens = request.before(0), request.tokens(0)
        except BaseException:
            request.close()
            raise
        return _closing(request, self._text.chunks(before, tokens) if _texts(inputs) else tokens)

    transcribe = audio.transcribe

    def profile(self, inputs: Any) -> Profile:  # type: ignore[override]
        """The median time of each kernel, in the steps that follow this prompt."""
        saved = self._generation["settings"]
        first = {name: saved.get(name) for name in ("decoder_start_token_id", "bos_token_id")}
        options = dict.fromkeys(speech.REFUSED)
        rows, _ = self._rows(inputs, options if self._generation["speech"] else {}, first)
        self._scores(sequence := rows[0].sequence(), for_each=False)

        def step(run: Any = None) -> None:
            sequence.tokens.append(sequence.tokens[-1])
            self._runner.extend(sequence, run)

        return self._profiled(step)

    def _scores(self, sequence: Any, for_each: bool) -> np.ndarray:
        runs = []
        while sequence.length < len(sequence.tokens):
            runs.append(self._runner.read(sequence, RUN, for_each))
        return np.concatenate(runs)

    def __call__(self, /, input_ids: Any = None, **others: object) -> Any:  # type: ignore[override]
        """A causal model's `logits` after each token."""
        mask = others.pop("attention_mask", None)
        given = self._encoder.take(others) if self._encoder else {}
        is_padded = mask is not None and not prompts.as_numpy(mask, "attention_mask").all()
        if not self._generation["is_causal"] or others or input_ids is None or is_padded:
            raise ArgumentError(
                "use generate or stream. Only a causal model can be called, on unpadded input_ids"
            )
        split = prompts.split(self._batch(input_ids), None, self._generation)
        rows = (Row(x, [], placed) for x, placed in zip(split, self._placed(split, given)))
        logits = np.stack([self._scores(row.sequence(), for_each=True) for row in rows])
        return Record(logits=results.like(input_ids)(logits))


def _is_text(inputs: object) -> bool:
    is_chat = isinstance(inputs, list | tuple) and any(map(chat.is_message, inputs))
    return is_chat or isinstance(inputs, str)


def _texts(inputs: Any) -> list[Any]:
    """The texts and chats among a call's inputs. Tokens have none."""
    if _is_text(inputs):
        return [inputs]
    if not isinstance(inputs, list | tuple) or not any(map(_is_text, inputs)):
        return []
    if others := [x for x in inputs if not _is_text(x)]:
        raise ArgumentError(f"a list of texts or chats also holds {others[0]!r:.40}")
    return list(inputs)


def _require_one(request: Request, settings: Settings, subject: str) -> None:
    if settings.num_beams > 1:
        raise ArgumentError(f"{subject} cannot follow beams; pass num_beams=1")
    if (count := len(request.answers)) > 1:
        advice = "; pass num_return_sequences=1" * (settings.num_return_sequences > 1)
        raise ArgumentError(f"{subject} takes one sequence, and this batch has {count}{advice}")


def _closing(request: Request, items: Iterator[Any]) -> Iterator[Any]:
    with request:
        yield from items
