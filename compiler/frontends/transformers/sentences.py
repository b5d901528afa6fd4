"""Traces the whole chain of a sentence-transformers model, from tokens to its result."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import sentence_transformers
import torch
from transformers.utils import ModelOutput

from tvmcast.compiler.frontends.torch.capture.examples import PerTensor, Varying
from tvmcast.compiler.frontends.torch.capture.rehearsal import evaluating
from tvmcast.compiler.frontends.torch.capture.tracing import Traced
from tvmcast.compiler.frontends.transformers import inputs, texts
from tvmcast.compiler.progress import Progress
from tvmcast.runtime.errors import CaptureError
from tvmcast.runtime.execution.arguments import Default
from tvmcast.runtime.generation.sentences import Tokenizer

_FILLS = {"input_ids": 1, "attention_mask": 1, "token_type_ids": 0}
_PROBE, _PROMPT = " Does Café's  menu, from 1984, SAY so?\n", "Find it: "
_TASKS = ("", "query", "document")
_NO_LIMIT = 10**6
_MASKS_PROMPT = "_exclude_prompt_from_mask"


def _refusal(model: Any, problem: str) -> CaptureError:
    modules = ", ".join(type(module).__name__ for module in model)
    return CaptureError(
        f"this {type(model).__name__} of {modules} cannot be compiled with its tokenizer: "
        f"{problem}. Use tvmcast.optimize"
    )


class Chain(torch.nn.Module):
    """The model as a function of tokens. It gives its transformer's outputs, and then its own."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.takes_pairs = model, isinstance(model, sentence_transformers.CrossEncoder)
        if not (self.takes_pairs or isinstance(model, sentence_transformers.SentenceTransformer)):
            raise _refusal(model, "only a SentenceTransformer or a CrossEncoder can")
        if not hasattr(getattr(model, "tokenizer", None), "backend_tokenizer"):
            raise _refusal(model, "that is not one of transformers' that tokenizers runs")
        features = model.preprocess([(_PROBE, _PROBE) if self.takes_pairs else _PROBE])
        if features.get("modality") == "message":
            raise _refusal(model, "it puts each text through a chat template")
        tensors = {name for name, x in features.items() if isinstance(x, torch.Tensor)}
        if others := tensors - _FILLS.keys():
            raise _refusal(model, f"it takes {', '.join(sorted(others))} beside its tokens")
        self.output = "scores" if self.takes_pairs else "sentence_embedding"
        self.constants = {name: x for name, x in features.items() if name not in tensors}
        skips_prompt = any(not getattr(x, "include_prompt", True) for x in model.modules())
        self.names = [name for name in _FILLS if name in tensors] + ["prompt_length"] * skips_prompt

    @contextlib.contextmanager
    def _patched(self, outputs: dict[str, Any], prompt_length: Any) -> Iterator[None]:
        """Keeps the transformer's outputs, and lets the length of the prompt be a tensor."""
        inner = self.model.transformers_model
        forward = inner.forward

        def keeping(*args: Any, **kwargs: Any) -> Any:
            outputs.update(result := forward(*args, **kwargs))
            return result

        def without_prompt(mask: torch.Tensor, _: int) -> torch.Tensor:
            return mask * (mask.cumsum(1) > prompt_length[:, None])

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(inner, "forward", keeping))
            for module in (x for x in self.model.modules() if hasattr(x, _MASKS_PROMPT)):
                stack.enter_context(mock.patch.object(module, _MASKS_PROMPT, without_prompt))
            yield

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,
        prompt_length: torch.Tensor | None = None,
    ) -> ModelOutput:
        given = zip(_FILLS, (input_ids, attention_mask, token_type_ids))
        features = self.constants | {name: x for name, x in given if x is not None}
        if prompt_length is not None:
            features["prompt_length"] = 1
        outputs: dict[str, Any] = {}
        with self._patched(outputs, prompt_length):
            features = self.model(features)
        outputs = {name: x for name, x in outputs.items() if isinstance(x, torch.Tensor)}
        if (name := self.output) not in features:
            raise _refusal(self.model, f"it gives no {name}")
        if not self.takes_pairs:
            return ModelOutput(outputs | {name: features[name].float()})
        raw, activation = features[name].float(), self.model.activation_fn or torch.nn.Identity()
        return ModelOutput(outputs | {name: activation(raw), "raw_scores": raw})


@torch.no_grad()
def _require_same(chain: Chain, saved: dict[str, Any], section: bytes, task: str) -> None:
    """Refuses a model that does something to its texts which the artifact would leave out."""
    model, tokenizer = chain.model, Tokenizer(saved, section, task)
    options, where = ({"task": task}, f" for task={task!r}") if task else ({}, "")
    long = _PROBE + "so " * (saved["longest"][task] or 0)
    items = [(text, _PROBE) if chain.takes_pairs else text for text in (long, _PROBE)]
    for item in items:
        ((_, ours),) = tokenizer.batches([item], _PROMPT, chain.names)
        theirs = model.preprocess([item], prompt=_PROMPT, **options)
        for name in filter(theirs.__contains__, _FILLS):
            if name not in ours or theirs[name].tolist() != ours[name].tolist():
                raise _refusal(model, f"its {name}{where} are not those of its tokenizer alone")
    outputs = chain(**{name: torch.from_numpy(x).to(model.device) for name, x in ours.items()})
    run = model.predict if chain.takes_pairs else model.encode
    expected = run(items[-1:], prompt=_PROMPT, show_progress_bar=False, **options)
    actual = outputs[chain.output].cpu().flatten()[: saved["truncate_dim"]]
    expected = torch.as_tensor(expected).float().flatten()
    if actual.numel() != expected.numel() or not actual.allclose(expected, 1e-4, 1e-6, True):
        raise _refusal(model, f"its result{where} depends on more than its tokens")


@contextlib.contextmanager
def called_on(model: Any, samples: list[Any]) -> Iterator[tuple[Chain, list[Any]]]:
    """The model's chain, and its arguments for each text, pair of texts, or dict of tensors."""
    features = (x if isinstance(x, Mapping) else model.preprocess([x]) for x in samples)
    with evaluating(chain := Chain(model)):
        yield chain, [{name: x[name] for name in _FILLS if name in x} for x in features]


def describe(model: Any) -> tuple[Chain, dict[str, Any], bytes]:
    """The model's chain, a manifest's `sentences`, and the `tokenizer` section."""
    chain, tokenizer = Chain(model), model.tokenizer
    usual = tokenizer.model_max_length
    limits = {task: getattr(model[0], f"{task}_length", None) or usual for task in _TASKS}
    saved = {
        "takes_pairs": chain.takes_pairs,
        "prompts": dict(model.prompts),
        "default_prompt_name": model.default_prompt_name,
        "longest": {task: int(n) if n < _NO_LIMIT else None for task, n in limits.items()},
        "truncation_side": tokenizer.truncation_side,
        "special_ids": list(tokenizer.all_special_ids),
        "truncate_dim": getattr(model, "truncate_dim", None),
    }
    section = texts.of_processor(tokenizer)
    with evaluating(model):
        for task in _TASKS[: 1 if chain.takes_pairs else None]:
            _require_same(chain, saved, section, task)
    return chain, saved, section


def trace(chain: Chain, progress: Progress) -> Traced:
    tensors, dims, defaults = {}, PerTensor(), {}
    for name in chain.names:
        axes, fill = ([0, 1], _FILLS[name]) if name in _FILLS else ([0], 0)
        shape = [1, inputs.TOKENS][: len(axes)]
        tensors[name] = torch.full(shape, fill, device=chain.model.device)
        dims[name] = dict(zip(axes, (Varying("batch"), Varying("length"))))
        defaults[name] = Default(fill, "input_ids", axes)
    del defaults["input_ids"]
    with evaluating(chain):
        traced = Traced(chain, (), tensors, dims, progress, smallest=1)
    traced.arguments = dataclasses.replace(traced.arguments, defaults=defaults)
    return traced
