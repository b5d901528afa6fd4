"""`encode` and `predict`, for a program that was compiled from a sentence-transformers model."""

import functools
import json
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.model import Model
from tvmcast.runtime.execution.structure import put_together
from tvmcast.runtime.generation.text import Text

_TOKENS_PER_BATCH = 2048
_ONLY = {
    "output_value": ("sentence_embedding",),
    "precision": ("float32", None),
    "device": (None, "cpu"),
    "pool": (None,),
    "chunk_size": (None,),
}
"""Arguments of sentence-transformers', with the values at which they change nothing."""
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class Tokenizer:
    """Turns texts or pairs into batches with no padding. docs/artifacts.md describes `saved`."""

    def __init__(self, saved: Mapping[str, Any], section: bytes | memoryview, task: str) -> None:
        self._saved = saved
        self._tokenizer = Text(json.loads(zlib.decompress(section)))._tokenizer
        if longest := saved["longest"][task]:
            self._tokenizer.enable_truncation(longest, direction=saved["truncation_side"])

    def encodings(self, items: Sequence[Any], prompt: str) -> list[Any]:
        prompted = [prompt + x if isinstance(x, str) else (prompt + x[0], x[1]) for x in items]
        try:
            return self._tokenizer.encode_batch_fast(prompted)
        except TypeError:
            raise ArgumentError("a text or the prompt is not valid Unicode") from None

    def batches(
        self, items: Sequence[Any], prompt: str, names: Sequence[str]
    ) -> Iterator[tuple[list[int], dict[str, np.ndarray]]]:
        """The places in `items` of some that are equally long, and the inputs `names` for them."""
        encodings, groups = self.encodings(items, prompt), defaultdict(list)
        for at, encoding in enumerate(encodings):
            groups[len(encoding)].append(at)
        if 0 in groups:
            raise ArgumentError(f"text {groups[0][0]} has no tokens")
        opening = self.encodings([""], prompt)[0].ids if prompt else []
        prompt_length = len(opening) - bool(opening and opening[-1] in self._saved["special_ids"])
        for length, group in groups.items():
            rows = max(_TOKENS_PER_BATCH // length, 1)
            for places in (group[at : at + rows] for at in range(0, len(group), rows)):
                columns = {
                    name: [getattr(encodings[at], _FIELDS[name]) for at in places]
                    for name in _FIELDS.keys() & names
                } | {"prompt_length": [prompt_length] * len(places)}
                yield places, {name: np.array(columns[name], np.int64) for name in names}


def _listed(inputs: Any, expected: str) -> list[Any]:
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        raise ArgumentError(f"expected {expected}, got {type(inputs).__name__}")
    return inputs.tolist() if isinstance(inputs, np.ndarray) and inputs.ndim else list(inputs)


def _texts(inputs: Any, expected: str = "a str or a list of them") -> list[str]:
    texts = _listed(inputs, expected)
    for at, text in enumerate(texts):
        if not isinstance(text, str):
            raise ArgumentError(f"expected {expected}, and item {at} is {type(text).__name__}")
    return texts


def _pair(item: Any) -> list[str]:
    if len(pair := _texts(item, "a pair of texts")) != 2:
        raise ArgumentError(f"expected a pair of texts, got {len(pair)}")
    return pair


def _converted(values: np.ndarray, is_one: bool, to_numpy: bool, to_tensor: bool) -> Any:
    result: Any = values
    if to_tensor or not to_numpy:
        try:
            import torch
        except ImportError:
            raise ArgumentError("convert_to_tensor and convert_to_numpy=False need torch") from None
        result = torch.from_numpy(values) if to_tensor else list(torch.from_numpy(values))
    return result[0] if is_one else result


class SentenceModel(Model):
    """What `Embedder` and `Reranker` share. docs/artifacts.md describes `_sentences`."""

    _sentences: Mapping[str, Any]
    _tokenizer: bytes | memoryview

    @functools.cached_property
    def _tokenizers(self) -> Any:
        return functools.cache(functools.partial(Tokenizer, self._sentences, self._tokenizer))

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        prompts = self._sentences["prompts"]
        if not isinstance(prompt, str | None):
            raise ArgumentError(f"prompt: expected a str, got {type(prompt).__name__}")
        if prompt is None and name not in (None, *prompts):
            raise ArgumentError(f"prompt_name: the model has no {name!r}; it has {list(prompts)}")
        if prompt is None:
            prompt = prompts.get(self._sentences["default_prompt_name"] if name is None else name)
        return prompt or ""

    def _token_counts(self, texts: Sequence[Any]) -> list[int]:
        """How many tokens the model reads for each text, with its default prompt."""
        return list(map(len, self._tokenizers("").encodings(texts, self._prompt(None, None))))

    def _rows(
        self, output: str, items: list[Any], prompt: str, batch_size: int, others: dict[str, Any]
    ) -> np.ndarray:
        """The program's `output` for each item, once the remaining arguments are checked."""
        if (task := others.pop("task", None) or "") not in (*self._sentences["longest"],):
            raise ArgumentError(f"task: expected 'query', 'document' or None, got {task!r}")
        if not isinstance(batch_size, int | np.integer) or batch_size < 1:
            raise ArgumentError(f"batch_size: expected a positive integer, got {batch_size!r}")
        for name, value in others.items():
            if (str(value) if name == "device" and value else value) not in _ONLY.get(name, ()):
                raise ArgumentError(f"{name}={value!r:.40} is not supported; leave it out")
        rows = np.empty(0, np.float32)
        for places, inputs in self._tokenizers(task).batches(items, prompt, self._arguments.names):
            interface, results = self._run(list(inputs.values()))
            values = put_together(interface.result, results[: interface.outputs])[output].values
            if not len(rows):
                rows = np.empty((len(items), *values.shape[1:]), np.float32)
            rows[places] = values
        return rows


class Embedder(SentenceModel):
    """The base of a compiled or loaded `SentenceTransformer`."""

    def encode(
        self,
        inputs: Any = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        show_progress_bar: bool | None = None,
        *,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        **others: Any,
    ) -> Any:
        """A float32 embedding of a text, or a row for each of a list, as sentence-transformers'.

        `batch_size` and `show_progress_bar` have no effect: texts of one length run together.
        """
        inputs = others.pop("sentences", None) if inputs is None else inputs
        texts = [inputs] if isinstance(inputs, str) else _texts(inputs)
        width = self._sentences["truncate_dim"] if truncate_dim is None else truncate_dim
        if width is not None and (not isinstance(width, int | np.integer) or width < 1):
            raise ArgumentError(f"truncate_dim: expected a positive integer, got {width!r}")
        prompt = self._prompt(prompt, prompt_name)
        rows = self._rows("sentence_embedding", texts, prompt, batch_size, others)
        rows = np.ascontiguousarray(rows[..., :width])
        if normalize_embeddings:
            rows /= np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)
        return _converted(rows, isinstance(inputs, str), convert_to_numpy, convert_to_tensor)

    def _encode_for(self, names: Sequence[str], inputs: Any, options: dict[str, Any]) -> Any:
        if options.get("prompt_name") is None:
            known = (name for name in names if name in self._sentences["prompts"])
            options["prompt_name"] = next(known, None)
        return self.encode(inputs, task=names[0], **options)

    def encode_query(self, inputs: Any = None, **options: Any) -> Any:
        """As `encode`, with the model's prompt and length for queries."""
        return self._encode_for(["query"], inputs, options)

    def encode_document(self, inputs: Any = None, **options: Any) -> Any:
        """As `encode`, with the model's prompt and length for documents."""
        return self._encode_for(["document", "passage", "corpus"], inputs, options)


class Reranker(SentenceModel):
    """The base of a compiled or loaded `CrossEncoder`."""

    def predict(
        self,
        inputs: Any = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        show_progress_bar: bool | None = None,
        activation_fn: Any = None,
        apply_softmax: bool | None = False,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        **others: Any,
    ) -> Any:
        """The float32 score of a pair of texts, or of each in a list, as sentence-transformers'.

        `activation_fn` replaces the model's own. It is given a tensor if torch has been imported.
        """
        inputs = others.pop("sentences", None) if inputs is None else inputs
        items = _listed(inputs, "a pair of texts or a list of pairs")
        is_one = bool(items) and isinstance(items[0], str)
        pairs = list(map(_pair, [items] if is_one else items))
        if activation_fn is not None and not callable(activation_fn):
            raise ArgumentError(f"activation_fn: expected a function, got {activation_fn!r:.40}")
        output = "scores" if activation_fn is None else "raw_scores"
        rows = self._rows(output, pairs, self._prompt(prompt, prompt_name), batch_size, others)
        if activation_fn is not None and pairs:
            torch = sys.modules.get("torch")
            scores = activation_fn(torch.from_numpy(rows) if torch else rows)
            rows = np.asarray(scores.detach() if arrays.is_torch(scores) else scores)
        rows = rows[:, 0] if rows.shape[1:] == (1,) else rows
        if apply_softmax and rows.ndim > 1:
            rows = np.exp(rows - rows.max(1, keepdims=True))
            rows /= rows.sum(1, keepdims=True)
        return _converted(rows, is_one, convert_to_numpy, convert_to_tensor)

    def rank(
        self,
        query: str,
        documents: Sequence[str],
        top_k: int | None = None,
        return_documents: bool = False,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Each document's `corpus_id` and `score`, and its `text` if asked, from the best down."""
        documents = _texts(documents, "a list of texts")
        scores = np.asarray(self.predict([(query, text) for text in documents], **options))
        if scores.ndim > 1:
            raise ArgumentError(
                f"rank needs one score for a pair, not {scores.shape[1]}; use predict"
            )
        found: list[dict[str, Any]] = [
            {"corpus_id": at, "score": score} | ({"text": text} if return_documents else {})
            for at, (score, text) in enumerate(zip(scores.tolist(), documents))
        ]
        return sorted(found, key=lambda each: -each["score"])[:top_k]
