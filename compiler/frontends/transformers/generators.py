"""Traces a model that generates text as two functions."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from tvmcast.compiler.frontends.torch.capture.examples import PerTensor, Varying
from tvmcast.compiler.frontends.torch.capture.reads import Reads
from tvmcast.compiler.frontends.torch.capture.rehearsal import without_weights
from tvmcast.compiler.frontends.torch.capture.tracing import Traced
from tvmcast.compiler.frontends.transformers import (
    describing,
    images,
    inputs,
    narrow_keys,
    positions,
    rope,
    steps,
)
from tvmcast.compiler.frontends.transformers.caches import Layout
from tvmcast.compiler.frontends.transformers.steps import LOGITS_TO_KEEP
from tvmcast.compiler.progress import Progress
from tvmcast.passes.transforms.attention import skipping_hidden_keys
from tvmcast.runtime.errors import CaptureError, UnsupportedOpError
from tvmcast.runtime.execution.structure import Template, put_together
from tvmcast.runtime.generation.state import State
from tvmcast.runtime.policy import Policy


def _layout(model: PreTrainedModel, example: dict[str, torch.Tensor], tokens: str) -> Layout:
    config = model.config.get_text_config(decoder=True)
    cache: Any = DynamicCache(config=config)
    if model.config.is_encoder_decoder:
        cache = EncoderDecoderCache(cache, DynamicCache(config=config))
    named = {**example, "cache": cache, "use_cache": True}
    with without_weights(model):
        found = steps.layout_of(model, named, ("cache", tokens), Reads())
    if isinstance(found, str):
        raise CaptureError(f"{type(model).__name__} cannot be compiled as a generator: {found}")
    return found


def _causal(
    model: PreTrainedModel, layout: Layout, /, input_ids: torch.Tensor, **named: Any
) -> object:
    kept = named.pop(LOGITS_TO_KEEP, None)
    selects = kept is not None and LOGITS_TO_KEEP in inspect.signature(model.forward).parameters
    named |= {"use_cache": True, "return_dict": True} | ({LOGITS_TO_KEEP: kept} if selects else {})
    names = "cache", "input_ids"
    result, _ = steps.traced_step(model, layout, names, [], input_ids=input_ids, **named)
    return result.logits if selects or kept is None else result.logits[:, kept], []


def _with_positions(model: PreTrainedModel, layout: Layout, /, **named: Any) -> object:
    """A step that is told its positions, as by `generate`. Bamba's would start again at 0."""
    count, length = named["input_ids"].shape[1], named["tvmcast_lengths"][0].shape[0]
    return _causal(
        model, layout, position_ids=torch.arange(count)[None] + (length - count), **named
    )


def _with_best(step: Callable[..., Any], /, *args: Any, **named: Any) -> object:
    """A token's step that also gives the best token and its score, for greedy decoding."""
    logits, encoded = step(*args, **named)
    score, token = logits[0, -1].max(0)
    return logits, encoded, torch.stack([token.float(), score.float()])


def _with_images(
    template: Template, is_first: bool, model: PreTrainedModel, layout: Layout, /, **named: Any
) -> object:
    """A prompt's step. With types of tokens it is only ever the first."""
    features = [x.to(model.dtype) for x in named.pop("features")]
    named[images.ENCODED] = {"image": put_together(template, features)}
    return _causal(model, layout, tvmcast_is_first=is_first, **named)


def _decoding(model: PreTrainedModel, layout: Layout, /, **named: Any) -> object:
    """A decoder's step. The first also runs the encoder, and gives the others' `encoded`."""
    states, *cross = named.pop("encoded", [None])
    named |= {"use_cache": True, "return_dict": True}
    if cross:
        named["encoder_outputs"] = BaseModelOutput(last_hidden_state=states)
    result, new = steps.traced_step(model, layout, ("cache", "decoder_input_ids"), cross, **named)
    return result.logits, [] if cross else [result.encoder_last_hidden_state, *new]


def _require_usual_loop(model: PreTrainedModel) -> None:
    """Refuses a `generate` of the class's own, or of its repository's, which no trace would see."""
    is_own = type(model).generate is not GenerationMixin.generate and not describing.is_for_speech(
        model
    )
    if is_own or "model" in getattr(model.generate, "keywords", {}):
        raise CaptureError(
            f"{type(model).__name__} cannot be compiled as a generator: it has a generate of its "
            "own. tvmcast.optimize keeps that"
        )


def trace(
    model: PreTrainedModel,
    processor: object,
    policy: Policy | None,
    family: str,
    progress: Progress,
) -> tuple[Traced, dict[str, Any]]:
    """Traces the model's `main` and `token`, any image encoder, and its `batch`.

    Also returns the `generation` of its manifest. `family` is that of the target's kernels.
    """
    _require_usual_loop(model)
    if not images.has_encoder(model):
        inputs.require_one_modality(model)
    encoder = images.trace(model, processor, progress) if images.has_encoder(model) else None
    try:
        return _trace(model, encoder, policy, family, progress)
    except CaptureError as error:
        if not rope.is_dynamic(model.config):
            raise
        raise CaptureError(
            f"{type(model).__name__} cannot be compiled as a generator: its dynamic rope makes a "
            "new table for each length. Use tvmcast.optimize"
        ) from error


def _trace(
    model: PreTrainedModel,
    encoder: images.Encoder | None,
    policy: Policy | None,
    family: str,
    progress: Progress,
) -> tuple[Traced, dict[str, Any]]:
    example, dims = inputs.example_of(model, name := model.main_input_name)
    token, is_causal = torch.ones(1, 1, dtype=torch.int64), not model.config.is_encoder_decoder
    tokens = name if is_causal else "decoder_input_ids"
    first = {name: example} | ({} if is_causal else {tokens: token})
    layout = _layout(model, first, tokens)
    if family != "plain":
        layout = layout._replace(specs=tuple(narrow_keys.narrowed(x, policy) for x in layout.specs))
    generation = describing.describe(model, layout.specs, encoder and encoder.description)

    def traced(body: Callable[..., object], named: dict[str, Any], dims: dict[str, Any]) -> Traced:
        function = functools.partial(body, model, layout)
        function.__self__ = model  # type: ignore[attr-defined]
        shapes = {key: x.shape for key, x in named.items() if isinstance(x, torch.Tensor)}
        shapes = {key: shape for key, shape in shapes.items() if key not in dims}
        (rows, count), memory = named[tokens].shape, State(layout.specs, len(named[tokens]), token)
        memory.reserve(count)
        varying = PerTensor(dims | steps.dims_of(shapes, tokens, memory, rows > 1, PerTensor()))
        example = steps.example_of(named, memory, count)
        found = Traced(function, (), example, varying, progress, smallest=2 - (not is_causal))
        for key, each in found.functions.items() if is_causal else ():
            lowered = replace(each.lowered, graph=skipping_hidden_keys(each.lowered.graph))
            found.functions[key] = replace(each, lowered=lowered)
        return found

    if is_causal:
        prompt = first | {LOGITS_TO_KEEP: torch.arange(3)}
        is_first, counts = not generation["is_resumable"], positions.counts_from_zero(model)
        causal = _causal if counts or encoder or generation["only_scores"] else _with_positions
        if encoder:
            features = range(len(encoder.example["features"]))
            rows = {f"features[{at}]": {-2: Varying("image tokens", 5)} for at in features}
            is_first = is_first or bool(encoder.description["types"])
            body = functools.partial(_with_images, encoder.template, is_first)
            main = traced(body, prompt | encoder.example, rows)
            main.functions |= encoder.functions
        else:
            main = traced(functools.partial(causal, tvmcast_is_first=is_first), prompt, {})
        step = traced(
            functools.partial(_with_best, causal) if family == "gpu" else causal, {name: token}, {}
        )
        if (
            family != "plain"
            and "left" in generation["padding"]
            and (counts or causal is not _causal)
        ):
            takes = {
                "attention_mask": layout.used,
                "position_ids": positions.takes_positions(model),
            }
            names = (name, *filter(takes.get, takes))
            # Without this function, sequences take turns.
            with contextlib.suppress(CaptureError, UnsupportedOpError):
                together = traced(_causal, {key: token.repeat(2, 1) for key in names}, {})
                main.functions |= {} if together.state else {"batch": together.functions["main"]}
    else:
        main = traced(_decoding, first, {name: dims})
        made = [node.meta["val"] for node in main.functions["main"].captured.outputs[1:]]
        encoded = [torch.empty([_hint(n) for n in x.shape], dtype=x.dtype) for x in made]
        varying = {
            f"encoded[{at}]": {
                axis: Varying("source") for axis, n in enumerate(x.shape) if not isinstance(n, int)
            }
            for at, x in enumerate(made)
        }
        step = traced(_decoding, {"decoder_input_ids": token, "encoded": encoded}, varying)
    if main.state or step.state:
        raise CaptureError("the model keeps tensors between calls, beside its cache")
    main.functions["token"] = step.functions["main"]
    return main, generation


def _hint(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else size.node.hint
