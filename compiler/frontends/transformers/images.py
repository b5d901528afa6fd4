"""Traces the image encoder of a vision-language model, and describes its features.

transformers' `generate` runs that encoder first. The prompt's step then takes the features, one
row for each placeholder token.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from transformers import GenerationMixin, PreTrainedModel
from transformers.utils import ModelOutput

from tvmcast.compiler.frontends.torch.capture import counts, structure
from tvmcast.compiler.frontends.torch.capture.examples import PerTensor, Varying
from tvmcast.compiler.frontends.torch.capture.rehearsal import in_pytorch, without_weights
from tvmcast.compiler.frontends.torch.capture.tracing import TracedFunction
from tvmcast.compiler.frontends.transformers import inputs
from tvmcast.compiler.progress import Progress
from tvmcast.runtime.core import versions
from tvmcast.runtime.errors import CaptureError, UnsupportedOpError
from tvmcast.runtime.execution.structure import Template

with versions.private_names("transformers"):
    from transformers.generation.utils import _slice_mm_encoder_output
versions.require("transformers", GenerationMixin, "_prepare_position_ids_for_generation")

ENCODED = "mm_encoder_outputs"
_PIXELS, _MASKS = "pixel_values", ("pixel_attention_mask", "pixel_mask")
_TYPES = ("token_type_ids", "mm_token_type_ids")
_FOR_TEXT = {"input_ids", "attention_mask", "position_ids", "labels", "logits_to_keep", *_TYPES}
_FOR_TEXT |= {"use_cache", "return_dict"}
_INNER_STATES = {"last_hidden_state", "hidden_states", "attentions"}
_TRIAL_SIZES = ((96, 64), (200, 600))
_TILES = 2


def _flat(output: ModelOutput) -> ModelOutput:
    """An encoder's output with all its images' features joined, as in a chunked prefill."""
    flat = _slice_mm_encoder_output(output, slice(None))
    return type(output)(**{k: x for k, x in output.items() if k not in _INNER_STATES} | {**flat})


def flatten(named: dict[str, Any]) -> dict[str, ModelOutput]:
    """Joins the features in a step's arguments, so that one graph takes any number of images.

    Returns what was replaced, by the name that it has in the step's result.
    """
    given = named.get(ENCODED) if named.get("return_dict") else None
    if not (given and isinstance(given, dict)):
        return {}
    try:
        named[ENCODED] = {kind: _flat(output) for kind, output in given.items()}
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError):
        return {}
    return {f"{kind}_outputs": output for kind, output in given.items()}


def can_encode_first(model: PreTrainedModel, named: Mapping[str, Any]) -> bool:
    """Whether a call with these keywords gives the same result on its images' features."""
    if named.get(_PIXELS) is None or not _takes_features(model):
        return False
    known = {*inspect.signature(model.base_model.get_image_features).parameters, *_FOR_TEXT}
    is_known = all(name in known for name, x in named.items() if x is not None)
    return is_known and bool(named.get("return_dict", model.config.return_dict))


def encoding_first(
    forward: Callable[[dict[str, Any]], Any], model: PreTrainedModel, named: Mapping[str, Any]
) -> object:
    """Runs the encoder and then `forward` on its features, as `generate` does.

    What lies between the encoder's modules often has sizes that depend on values.
    """
    encode = model.base_model.get_image_features
    takes = inspect.signature(encode).parameters
    output = encode(**{k: x for k, x in named.items() if k in takes} | {"return_dict": True})
    rest = {**named, _PIXELS: None, ENCODED: {"image": output}, "return_dict": True}
    replaced = flatten(rest)
    return restored(forward(rest), replaced)


def restored(result: Any, replaced: Mapping[str, ModelOutput]) -> Any:
    """Gives a result the outputs that `flatten` replaced."""
    for name in (name for name in replaced if name in result):
        result[name] = replaced[name]
    return result


def _takes_features(model: PreTrainedModel) -> bool:
    encode = getattr(model.base_model, "get_image_features", None)
    if encode is None or model.config.is_encoder_decoder:
        return False
    takes, encodes = (inspect.signature(x).parameters for x in (model.forward, encode))
    return ENCODED in takes and _PIXELS in encodes


def has_encoder(model: PreTrainedModel) -> bool:
    """Whether it is a causal model whose `generate` encodes images before the prompt."""
    return model.can_generate() and _takes_features(model)


def _processed(model: PreTrainedModel, processor: Any) -> list[Mapping[str, Any]]:
    """What its image processor gives for images of two sizes, if there is one to ask."""
    with contextlib.suppress(OSError, ValueError, TypeError, ImportError):
        from PIL import Image

        found: Any = getattr(processor, "image_processor", None)
        if found is None and model.name_or_path:
            load = transformers.AutoImageProcessor.from_pretrained
            found = load(model.name_or_path, trust_remote_code=False)
        images = [Image.new("RGB", size) for size in _TRIAL_SIZES if found]
        return [found(images=[image], return_tensors="pt") for image in images]
    return []


def _examples(model: PreTrainedModel, processor: Any) -> list[tuple[dict[str, Any], PerTensor]]:
    """Calls that the encoder may take, for one entry of a batch: an image, or a row of tiles."""
    takes = inspect.signature(model.base_model.get_image_features).parameters
    given = _processed(model, processor)
    required = (k for k, p in takes.items() if p.default is p.empty and p.kind is not p.VAR_KEYWORD)
    names = {*required, *(name for each in given for name in each if name in takes)}
    if others := sorted(names - {_PIXELS, *_MASKS}):
        raise CaptureError(f"its image encoder needs {' and '.join(others)} beside the pixels")
    config = getattr(model.config, "vision_config", model.config)
    shapes = [each[_PIXELS].shape for each in given]
    sides = shapes[0][-2:] if shapes else inputs.sides_in(getattr(config, "image_size", None))
    ranks = [len(shapes[0])] if shapes else [4, 5]
    if not sides or min(ranks) < 4:
        raise CaptureError("its configuration gives no size for them")
    if any(shape[-2:] != sides for shape in shapes):
        raise CaptureError("its processor gives them many sizes, and a generator takes one")
    channels, found = getattr(config, "num_channels", 3), []
    for rank in ranks:
        leading = (1, _TILES)[: rank - 3]
        pixels = torch.rand(*leading, channels, *sides, generator=torch.Generator().manual_seed(0))
        masks = {x: torch.ones(*leading, *sides, dtype=torch.bool) for x in _MASKS if x in takes}
        dims = {1: Varying("tiles")} if rank > 4 else {}
        named = {_PIXELS: pixels, **masks}
        found.append((named, PerTensor(dict.fromkeys(named, dims))))
    return found


def _encoded(model: PreTrainedModel, /, pixel_values: torch.Tensor, **masks: Any) -> ModelOutput:
    encode = model.base_model.get_image_features
    return _flat(encode(pixel_values=pixel_values.to(model.dtype), **masks, return_dict=True))


def _features(model: PreTrainedModel, /, **named: Any) -> list[torch.Tensor]:
    leaves: dict[str, Any] = {}
    structure.take_apart(_encoded(model, **named), "", leaves)
    return [x.float() for x in leaves.values()]


class Encoder(NamedTuple):
    """A traced image encoder, and what a prompt's step takes from it."""

    functions: dict[str, TracedFunction]
    template: Template
    example: dict[str, Any]
    """A step's `features`, and the types of its tokens if it takes those."""
    description: dict[str, Any]
    """The `images` of a manifest's `generation`."""


def _rehearsed(model: PreTrainedModel, processor: Any) -> tuple[Any, ...]:
    """The first example that the encoder takes, with its dims, its output and its counts."""
    problems = []
    for named, dims in _examples(model, processor):
        try:
            with torch.no_grad(), without_weights(model), counts.Counts() as read:
                output = in_pytorch(_encoded, model, **named)
            return named, dims, output, list(map(int, read.found))
        except Exception as error:
            problems.append(f"{type(error).__name__}: {error}")
    raise CaptureError(f"its image encoder fails on pixels alone ({problems[0]})")


def _usual_type(model: PreTrainedModel, name: str) -> int | None:
    """The type of token with which the model computes as it does with none, padded or not."""
    tokens = torch.arange(3, 7)[None]

    def scores(**named: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            named = {"input_ids": tokens, **named}
            return in_pytorch(model, **named, use_cache=False).logits[:, : tokens.shape[1]].float()

    longer = torch.arange(3, 8)[None]
    plain = torch.stack([scores(), scores(input_ids=longer, attention_mask=(longer < 7).long())])
    gaps = [(scores(**{name: torch.full_like(tokens, x)}) - plain).norm() for x in (0, 1)]
    is_close = min(gaps) <= torch.finfo(model.dtype).eps ** 0.5 * plain.norm()
    return gaps.index(min(gaps)) if is_close else None


def _trace(model: PreTrainedModel, processor: Any, progress: Progress) -> Encoder:
    usual = GenerationMixin._prepare_position_ids_for_generation
    if type(model)._prepare_position_ids_for_generation is not usual:
        raise CaptureError("its generate gives an image's tokens positions of their own")
    if not isinstance(token := getattr(model.config, "image_token_id", None), int):
        raise CaptureError("its configuration has no image_token_id")
    named, dims, output, values = _rehearsed(model, processor)
    leaves: dict[str, Any] = {}
    template = structure.take_apart(output, "", leaves)
    if others := sorted(output.keys() - {"pooler_output", "deepstack_features"}):
        raise CaptureError(
            f"its image encoder gives {others[0]} beside a row of features for each token"
        )
    function = functools.partial(_features, model)
    function.__self__ = model  # type: ignore[attr-defined]
    variants, counting = counts.trace(function, named, dims, values, progress)
    functions = {f"images{at}": x for at, x in enumerate(variants)}
    functions |= {f"counts{at}": x for at, x in enumerate(counting)}
    example: dict[str, Any] = {"features": [x[..., :1, :].float() for x in leaves.values()]}
    takes = inspect.signature(model.forward).parameters
    types = {name: _usual_type(model, name) for name in _TYPES if name in takes}
    example |= {name: torch.zeros(1, inputs.TOKENS, dtype=torch.int64) for name in types}
    return Encoder(functions, template, example, {"token": token, "types": types})


def trace(model: PreTrainedModel, processor: Any, progress: Progress) -> Encoder:
    try:
        return _trace(model, processor, progress)
    except (CaptureError, UnsupportedOpError) as error:
        reason = str(error).partition(". Use ")[0]
        raise CaptureError(
            f"{type(model).__name__} cannot be compiled as a generator that takes images: "
            f"{reason}. Use tvmcast.optimize"
        ) from error
