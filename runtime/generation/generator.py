"""A program that generates text: `main` reads a prompt, and `token` takes one step."""

import functools
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tvmcast.runtime.artifact.nesting import Record
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arrays import Array
from tvmcast.runtime.execution.gpu.tensor import GpuTensor
from tvmcast.runtime.execution.model import Model, Run
from tvmcast.runtime.execution.profile import Profile
from tvmcast.runtime.execution.structure import put_together
from tvmcast.runtime.generation.cache import KeyValueCache, Slab
from tvmcast.runtime.generation.sampling import Sampler, Settings
from tvmcast.runtime.generation.step import Step, first_fitting
from tvmcast.runtime.generation.text import Messages, Text

# A prompt is read in runs of this many tokens, which bounds the memory between kernels.
_RUN = 512
_USUAL_NEW_TOKENS = 20
_NUMPY = np.empty(0)


def _as_numpy(value: Any, name: str) -> np.ndarray:
    if isinstance(value, list | tuple):
        try:
            return np.array(value)
        except ValueError:
            raise ArgumentError(f"argument '{name}': its rows differ in length") from None
    if arrays.is_torch(value):
        value = value.detach().float() if value.is_floating_point() else value
    values = arrays.as_array(value, name).values
    return values.numpy() if arrays.is_torch(values) else values


class _Sequence:
    """One sequence under way."""

    def __init__(self, generator: "Generator") -> None:
        self._instance, (*self._first, self._token) = generator._instance, generator._steps
        gpu = self._instance.default_gpu()
        like = GpuTensor.empty([0], "uint8", gpu) if gpu else _NUMPY
        self._cache = KeyValueCache(generator._layout, 1, like)
        self._dtype = generator._instance.program.functions["main"].plan.outputs[0].dtype
        self._encoded: list[np.ndarray] = []

    def _step(
        self, steps: Sequence[Step], count: int, *given: np.ndarray, run: Run | None = None
    ) -> np.ndarray:
        cache = self._cache
        cache.reserve(count)
        inputs = [*given, *cache.rulers(count)]
        step, sizes = first_fitting(steps, inputs, cache)
        outputs = step(self._instance, sizes, inputs, cache, run)
        cache.advance(count)
        logits, encoded = put_together(step.interface.result, outputs)
        self._encoded += encoded
        return arrays.to_numpy(Array(arrays.on_host(logits)[0], self._dtype))

    def read(self, prompt: np.ndarray, scores_all: bool = False) -> np.ndarray:
        """The scores after the last token of a causal model's prompt, or after each."""
        scores = []
        for start in range(0, len(prompt), _RUN):
            run = prompt[start : start + _RUN]
            kept = np.arange(0 if scores_all else len(run) - 1, len(run))
            step = (self._first, len(run), run[None], kept)
            scores.append(self._step(*step) if len(run) > 1 else self.extend(run[0]))
        return np.concatenate(scores) if scores_all else scores[-1]

    def encode(self, source: np.ndarray, first: int) -> np.ndarray:
        return self._step(self._first, 1, source[None], np.array([[first]]))

    def extend(self, token: int, run: Run | None = None) -> np.ndarray:
        return self._step([self._token], 1, np.array([[token]]), *self._encoded, run=run)


class Generator(Model):
    """What compiled and loaded generators share. docs/artifacts.md describes `_generation`."""

    _generation: Mapping[str, Any]
    _tokenizer: bytes | memoryview | None

    @functools.cached_property
    def _layout(self) -> list[Slab]:
        return [Slab(*slab) for slab in self._generation["cache"]]

    @functools.cached_property
    def _steps(self) -> list[Step]:
        """`main`, any that stand in for it at small sizes, and then `token`."""
        return [Step(name, x, len(self._layout)) for name, x in self._interfaces.items()]

    @functools.cached_property
    def _text(self) -> Text:
        if self._tokenizer is None:
            raise ArgumentError("the model came with no tokenizer, so it takes tokens and not text")
        return Text(json.loads(zlib.decompress(self._tokenizer)))

    def _rows(self, inputs: Any, mask: Any) -> tuple[np.ndarray, list[np.ndarray]]:
        """The batch, and each of its rows without padding."""
        spec = self._interfaces["main"].constraints.inputs[0]
        name, limit = self._generation["input"], self._generation["longest_input"]
        batch, is_text = _as_numpy(inputs, name), spec.dtype == "int64"
        batch = batch[None] if batch.ndim == len(spec.shape) - 1 else batch
        if not batch.size:
            raise ArgumentError(f"argument '{name}' is empty; a prompt needs at least one token")
        if batch.ndim != len(spec.shape) or batch.dtype.kind not in ("iu" if is_text else "f"):
            wanted = f"{'integers' if is_text else 'floats'} of shape {('batch', *spec.shape[1:])}"
            raise ArgumentError(
                f"argument '{name}': expected {wanted}, got {batch.dtype} of shape {batch.shape}"
            )
        batch = batch.astype(spec.dtype)
        rows = list(batch)
        if mask is not None and is_text:
            kept = np.atleast_2d(_as_numpy(mask, "attention_mask")) != 0
            if kept.shape != batch.shape or not kept.any(1).all():
                raise ArgumentError(
                    f"argument 'attention_mask': expected shape {batch.shape}, and a token in "
                    f"every row; got shape {kept.shape}"
                )
            rows = [row[where] for row, where in zip(batch, kept)]
        if is_text and limit and (length := max(map(len, rows))) > limit:
            raise ArgumentError(
                f"the prompt has {length:,} tokens, and the model's limit is {limit:,}"
            )
        return batch, rows

    def _room(self, settings: Settings, start: int, padded: int) -> int:
        """How many tokens may follow `start` others. The model's limit ends them too."""
        limit = self._generation["longest"]
        if limit and start >= limit:
            raise ArgumentError(
                f"the prompt has {start:,} tokens, which leaves no room within the model's limit "
                f"of {limit:,}"
            )
        count = (
            settings.max_new_tokens or (settings.max_length or padded + _USUAL_NEW_TOKENS) - padded
        )
        if count < 1:
            raise ArgumentError(
                f"the prompt has {padded:,} tokens, and max_length is {settings.max_length:,}; "
                "give max_new_tokens instead"
            )
        return min(count, limit - start) if limit else count

    def _begin(self, row: np.ndarray) -> tuple[_Sequence, list[int], np.ndarray]:
        """The sequence, its tokens so far, and the scores for the next."""
        sequence, opening = _Sequence(self), self._generation["opening"]
        if not opening:
            return sequence, row.tolist(), sequence.read(row)[-1]
        tokens = [opening[0][0]]
        scores = sequence.encode(row, tokens[0])[-1]
        for choices in opening[1:]:
            tokens.append(choices[scores[choices].argmax()])
            scores = sequence.extend(tokens[-1])[-1]
        return sequence, tokens, scores

    def _tokens(
        self, row: np.ndarray, count: int, settings: Settings, random: np.random.Generator
    ) -> Iterator[list[int]]:
        """The tokens that come before the new ones, and then each of those."""
        sequence, tokens, scores = self._begin(row)
        yield list(tokens)
        sampler = Sampler(settings, random, len(tokens), len(tokens) + count)
        for left in reversed(range(count)):
            tokens.append(sampler.choose(scores, tokens))
            yield tokens[-1:]
            if not left or tokens[-1] in settings.eos_token_id:
                return
            scores = sequence.extend(tokens[-1])[-1]

    def _start(
        self, prompt: Any, options: dict[str, Any]
    ) -> tuple[np.ndarray, Settings, list[Iterator[list[int]]]]:
        """Checks everything, and runs nothing yet."""
        batch, rows = self._rows(prompt, options.pop("attention_mask", None))
        settings = Settings().updated(self._generation["settings"]).updated(options)
        random, opening = np.random.default_rng(settings.seed), len(self._generation["opening"])
        counts = [self._room(settings, opening or len(x), opening or batch.shape[1]) for x in rows]
        return batch, settings, [self._tokens(*x, settings, random) for x in zip(rows, counts)]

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
            settings: `attention_mask`, `seed`, and those that docs/generation.md lists.
        """
        inputs = self._prompt(inputs, settings)
        if _is_text(inputs):
            if streamer is not None:
                raise ArgumentError("a streamer takes tokens; for text, use stream()")
            return "".join(self.stream(inputs, **settings))
        batch, chosen, runs = self._start(inputs, settings)
        if streamer is not None and len(runs) > 1:
            raise ArgumentError(f"a streamer takes one sequence, and this batch has {len(runs)}")
        in_library = _to_torch if arrays.is_torch(inputs) else np.asarray
        sequences = []
        for row, run in zip(batch, runs):
            parts: list[list[int]] = []
            for part in run:
                if streamer is not None:
                    streamer.put(in_library(part if parts else [part]))
                parts.append(part)
            first = parts[0] if self._generation["opening"] else row.tolist()
            sequences.append([*first, *(token for (token,) in parts[1:])])
        if streamer is not None:
            streamer.end()
        fill = [*chosen.eos_token_id, 0][0] if chosen.pad_token_id is None else chosen.pad_token_id
        width = max(map(len, sequences))
        return in_library([tokens + [fill] * (width - len(tokens)) for tokens in sequences])

    def stream(self, inputs: Any = None, **settings: Any) -> Iterator[Any]:
        """As `generate` for one sequence, giving each new token, or piece of text, as it comes."""
        inputs = self._prompt(inputs, settings)
        prompt = self._text.encode(inputs) if _is_text(inputs) else inputs
        _, _, (run, *others) = self._start(prompt, settings)
        if others:
            raise ArgumentError(f"stream takes one sequence, and this batch has {len(others) + 1}")
        before, tokens = next(run), (token for (token,) in run)
        return self._text.pieces(before, tokens) if _is_text(inputs) else tokens

    def profile(self, inputs: Any) -> Profile:  # type: ignore[override]
        """The median time of each kernel, in the steps that follow this prompt."""
        prompt = self._text.encode(inputs) if _is_text(inputs) else inputs
        sequence, tokens, _ = self._begin(self._rows(prompt, None)[1][0])
        return self._profiled(functools.partial(sequence.extend, tokens[-1]))

    def __call__(self, /, input_ids: Any = None, **others: object) -> Any:  # type: ignore[override]
        """A causal model's `logits` after each token."""
        mask = others.pop("attention_mask", None)
        is_padded = mask is not None and not _as_numpy(mask, "attention_mask").all()
        if self._generation["opening"] or others or input_ids is None or is_padded:
            raise ArgumentError(
                "use generate or stream. Only a causal model can be called, on unpadded input_ids"
            )
        rows = self._rows(input_ids, None)[1]
        logits = np.stack([_Sequence(self).read(row, scores_all=True) for row in rows])
        return Record(logits=_to_torch(logits) if arrays.is_torch(input_ids) else logits)


def _is_text(inputs: str | Messages | Sequence[object]) -> bool:
    is_chat = isinstance(inputs, list | tuple) and any(isinstance(x, Mapping) for x in inputs)
    return is_chat or isinstance(inputs, str)


def _to_torch(values: Any) -> Any:
    array = np.asarray(values)
    return arrays.to_torch(Array(array, array.dtype.name))
