"""A program that generates text: `main` reads a prompt, and `token` takes one step."""

import functools
import json
import math
import time
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tvmcast.runtime.artifact.nesting import Record
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arrays import Array
from tvmcast.runtime.execution.dispatch import Dispatcher
from tvmcast.runtime.execution.model import Model
from tvmcast.runtime.execution.profile import Profile
from tvmcast.runtime.generation import chat, processing, prompts, sampling, speech
from tvmcast.runtime.generation.images import Encoder, Placed
from tvmcast.runtime.generation.prompts import Prompt
from tvmcast.runtime.generation.runner import Runner
from tvmcast.runtime.generation.settings import Settings, resolve
from tvmcast.runtime.generation.state import Spec, spec_from
from tvmcast.runtime.generation.step import Step
from tvmcast.runtime.generation.text import Text

_USUAL_NEW_TOKENS = 20
_Begun = tuple[Runner, list[int], np.ndarray]


class _Row(NamedTuple):
    prompt: Prompt
    opening: list[list[int]]
    """The choices for each token that a decoder starts with. A causal model has none."""
    placed: Placed | None


class Generator(Model):
    """The base of compiled and loaded generators. docs/artifacts.md describes `_generation`."""

    _generation: Mapping[str, Any]
    _tokenizer: bytes | memoryview | None

    @functools.cached_property
    def _layout(self) -> list[Spec]:
        return [spec_from(spec) for spec in self._generation["cache"]]

    @functools.cached_property
    def _steps(self) -> tuple[Dispatcher[Step], Dispatcher[Step]]:
        """`main` with any that stand in for it at small sizes, and `token`."""
        first, token = (
            [Step(k, x, self._layout) for k, x in self._interfaces.items() if k.startswith(names)]
            for names in (("main", "small"), "token")
        )
        return Dispatcher((x, x.constraints) for x in first), Dispatcher(
            (x, x.constraints) for x in token
        )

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

    def _runner(self) -> Runner:
        return Runner(self._instance, *self._steps, self._layout, self._generation["rope_switches"])

    def _batch(self, inputs: Any) -> np.ndarray:
        spec = self._interfaces["main"].constraints.inputs[0]
        return prompts.as_batch(inputs, self._generation["input"], spec)

    def _rows(
        self, inputs: Any, options: dict[str, Any], saved: Mapping[str, Any]
    ) -> tuple[list[_Row], Settings]:
        """Checks a call's prompts, and its settings over the `saved` ones."""
        generation, mask = self._generation, options.pop("attention_mask", None)
        batch = self._batch(self._text.encode(inputs) if _is_text(inputs) else inputs)
        openings: list[list[list[int]]] = [[]] * len(batch)
        if generation["speech"] is not None:
            openings = speech.Speech(generation["speech"], options).openings(len(batch))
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
        elif mask is None and not _is_text(inputs) and pad not in (None, *settings.eos_token_id):
            mask = batch != pad
        split = prompts.split(batch, mask, generation)
        return list(map(_Row, split, openings, self._placed(split, given))), settings

    def _placed(self, rows: list[Prompt], given: dict[str, Any]) -> Sequence[Placed | None]:
        return self._encoder.place(rows, given) if self._encoder else [None] * len(rows)

    def _stop(self, settings: Settings, start: int) -> int:
        """The length at which transformers ends a sequence of `start` tokens."""
        generation = self._generation
        if settings.max_new_tokens:
            return start + settings.max_new_tokens
        if generation["speech"] is not None:
            limit = generation["longest"]
            stop = (settings.max_length or _USUAL_NEW_TOKENS) + min(start, limit // 2 - 1)
            return min(stop, limit)
        usual = start + _USUAL_NEW_TOKENS
        return settings.max_length or min(usual, generation["longest_by_default"] or usual)

    def _room(self, row: _Row, settings: Settings) -> int:
        """How many tokens may follow. The model's limit ends them too."""
        length, padded = (len(row.opening or x) for x in (row.prompt.unpadded, row.prompt.given))
        limit, stop = self._generation["longest"], self._stop(settings, padded)
        if limit and length >= limit:
            raise ArgumentError(
                f"the prompt has {length:,} tokens, which leaves no room within the model's limit "
                f"of {limit:,}"
            )
        if stop <= padded:
            raise ArgumentError(
                f"the prompt has {padded:,} tokens, and max_length is {stop:,}; "
                "give max_new_tokens instead"
            )
        return min(stop - padded, limit - length) if limit else stop - padded

    def _begin(self, row: _Row) -> _Begun:
        """The row's runner, its tokens so far with any padding, and the scores for the next."""
        runner, (prompt, opening, placed) = self._runner(), row
        if not opening:
            return runner, prompt.given.tolist(), runner.read(prompt.unpadded, placed)[-1]
        tokens = [opening[0][0]]
        scores = runner.encode(prompt.unpadded, tokens[0])[-1]
        for choices in opening[1:]:
            tokens.append(choices[scores[choices].argmax()])
            scores = runner.extend(tokens[-1])[-1]
        return runner, tokens, scores

    def _beginnings(self, rows: list[_Row], copies: int) -> Iterator[_Begun]:
        """Gives `_begin` of each row `copies` times over, and reads each prompt once."""
        for row in rows:
            runner, tokens, scores = self._begin(row)
            for _ in range(copies - 1):
                yield runner.fork(), list(tokens), scores.copy()
            yield runner, tokens, scores

    def _processor(self, row: _Row, settings: Settings, start: int) -> processing.Processor:
        given, is_speech = row.prompt.given, self._generation["speech"] is not None
        is_forced = start == 1 and bool(settings.forced_bos_token_id) and not is_speech
        return processing.Processor(
            settings,
            source=given.tolist() if given.dtype.kind == "i" else [],
            padding=0 if row.opening else row.prompt.padding,
            start=start,
            stop=self._stop(settings, start),
            first_free=start + is_forced,
        )

    def _require_one_table(self, settings: Settings, length: int, padded: int) -> None:
        """Refuses a step at which transformers' rotary table depends on more than the row."""
        for switch in (x for x in self._generation["rope_switches"] if x < padded):
            if length <= switch:
                raise ArgumentError(
                    f"a padded prompt has grown past {switch:,} tokens, where the model's rotary "
                    "table switches for the whole batch; give each prompt alone, without padding"
                )
            settings.require_off("prefill_chunk_size", "prompt_lookup_num_tokens", "guidance_scale")

    def _tokens(
        self,
        row: _Row,
        count: int,
        beginnings: Iterator[_Begun],
        settings: Settings,
        random: np.random.Generator,
        seconds: float,
    ) -> Iterator[list[int]]:
        """The tokens that come before the new ones, and then each of those."""
        deadline = time.monotonic() + seconds
        runner, tokens, scores = next(beginnings)
        processing.require_in_vocabulary(settings, len(scores))
        yield list(tokens)
        process = self._processor(row, settings, len(tokens))
        stop = self._stop(settings, len(tokens))
        read = list(tokens) if row.opening else row.prompt.unpadded.tolist()
        rereads = not row.opening and (self._generation["rereads"] or not settings.use_cache)
        unprompted = self._runner() if settings.guidance_scale != 1 else None
        for left in reversed(range(count)):
            self._require_one_table(settings, len(read), len(tokens))
            if unprompted:
                plain = unprompted.extend(tokens[-1])[-1]
                scores = processing.guided(scores, plain, settings.guidance_scale)
            token = sampling.choose(process(scores, tokens), settings, random)
            is_late = time.monotonic() > deadline
            tokens.append(token)
            read.append(token)
            yield [token]
            if is_late or token in settings.eos_token_id:
                return
            if not left:
                if len(tokens) < stop:
                    message = f"generation ended at the model's limit of {len(read):,} tokens"
                    warnings.warn(message, stacklevel=3)
                return
            if rereads and len(read) - 1 in self._generation["rope_switches"]:
                runner = self._runner()
                scores = runner.read(np.array(read), row.placed)[-1]
            else:
                scores = runner.extend(token)[-1]

    def _start(
        self, inputs: Any, options: dict[str, Any], saved: Mapping[str, Any]
    ) -> tuple[Settings, list[Iterator[list[int]]]]:
        """Checks everything, and encodes any images. No prompt is read yet."""
        if self._generation["only_scores"]:
            raise ArgumentError(
                "transformers' generate gives this model other inputs or positions than a call "
                "does, and only the call was compiled; to generate, use tvmcast.optimize"
            )
        rows, settings = self._rows(inputs, options, saved)
        beginnings = self._beginnings(rows, settings.num_return_sequences)
        rows = [row for row in rows for _ in range(settings.num_return_sequences)]
        random = np.random.default_rng(settings.seed)
        # Rows run in turn, so each has its share of the time.
        seconds = math.inf if settings.max_time is None else settings.max_time / len(rows)
        shared = beginnings, settings, random, seconds
        return settings, [self._tokens(row, self._room(row, settings), *shared) for row in rows]

    def _prompt(self, inputs: Any, options: dict[str, Any]) -> Any:
        name = self._generation["input"]
        if (inputs is None) == (name not in options):
            raise ArgumentError(f"give one prompt, by position or as {name}")
        return options.pop(name, inputs)

    def generate(self, inputs: Any = None, *, streamer: Any = None, **settings: Any) -> Any:
        """The prompt and the new tokens, as transformers returns them. For text, the new text.

        Args:
            inputs: Tokens or features, with a row for each sequence. Or text, or chat messages.
            streamer: An object with `put` and `end`, such as transformers' `TextStreamer`.
            settings: `attention_mask`, `seed`, those that docs/generation.md lists, and what a
                vision-language model's processor gives.
        """
        inputs = self._prompt(inputs, settings)
        if _is_text(inputs):
            if streamer is not None:
                raise ArgumentError("a streamer takes tokens; for text, use stream()")
            return "".join(self.stream(inputs, **settings))
        chosen, runs = self._start(inputs, settings, self._generation["settings"])
        if streamer is not None and len(runs) > 1:
            raise ArgumentError(f"a streamer takes one sequence, and this batch has {len(runs)}")
        in_library = _to_torch if arrays.is_torch(inputs) else np.asarray
        sequences: list[list[int]] = [[] for _ in runs]
        for tokens, run in zip(sequences, runs):
            for part in run:
                if streamer is not None:
                    streamer.put(in_library(part if tokens else [part]))
                tokens += part
        if streamer is not None:
            streamer.end()
        fill = [*chosen.eos_token_id, 0][0] if chosen.pad_token_id is None else chosen.pad_token_id
        width = max(map(len, sequences))
        return in_library([tokens + [fill] * (width - len(tokens)) for tokens in sequences])

    def stream(self, inputs: Any = None, **settings: Any) -> Iterator[Any]:
        """As `generate` for one sequence, giving each new token, or chunk of text, as it comes."""
        inputs = self._prompt(inputs, settings)
        # A stream has one form, whichever the model asks `generate` for.
        saved = {**self._generation["settings"], "return_dict_in_generate": None}
        chosen, (run, *others) = self._start(inputs, settings, saved)
        if others:
            advice = "; pass num_return_sequences=1" * (chosen.num_return_sequences > 1)
            raise ArgumentError(
                f"stream takes one sequence, and this batch has {len(others) + 1}{advice}"
            )
        before, tokens = next(run), (token for (token,) in run)
        return self._text.chunks(before, tokens) if _is_text(inputs) else tokens

    def profile(self, inputs: Any) -> Profile:  # type: ignore[override]
        """The median time of each kernel, in the steps that follow this prompt."""
        saved = self._generation["settings"]
        first = {name: saved.get(name) for name in ("decoder_start_token_id", "bos_token_id")}
        options = dict.fromkeys(speech.REFUSED)
        rows, _ = self._rows(inputs, options if self._generation["speech"] else {}, first)
        runner, tokens, _ = self._begin(rows[0])
        return self._profiled(functools.partial(runner.extend, tokens[-1]))

    def __call__(self, /, input_ids: Any = None, **others: object) -> Any:  # type: ignore[override]
        """A causal model's `logits` after each token."""
        mask = others.pop("attention_mask", None)
        given = self._encoder.take(others) if self._encoder else {}
        is_padded = mask is not None and not prompts.as_numpy(mask, "attention_mask").all()
        if not self._generation["is_causal"] or others or input_ids is None or is_padded:
            raise ArgumentError(
                "use generate or stream. Only a causal model can be called, on unpadded input_ids"
            )
        rows = prompts.split(self._batch(input_ids), None, self._generation)
        pairs = zip(rows, self._placed(rows, given))
        logits = np.stack([self._runner().read(x.given, placed, True) for x, placed in pairs])
        return Record(logits=_to_torch(logits) if arrays.is_torch(input_ids) else logits)


def _is_text(inputs: object) -> bool:
    is_chat = isinstance(inputs, list | tuple) and any(map(chat.is_message, inputs))
    return is_chat or isinstance(inputs, str)


def _to_torch(values: Any) -> Any:
    array = np.asarray(values)
    return arrays.to_torch(Array(array, array.dtype.name))
