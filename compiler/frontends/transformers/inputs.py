"""Works out an example call of a transformers model, from its configuration."""

import contextlib
import inspect
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.image_processing_base import ImageProcessingMixin

from tvmcast.compiler.frontends.torch.capture.examples import Dims, PerTensor, Varying
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution.arguments import Default

TOKENS, _USUAL_SIDE, _ONE_SECOND = 8, 224, 16000
# The arguments of `forward` that carry each modality.
_MODALITIES = {
    "text": "input_ids",
    "images": r"\w*pixel_values\w*|images|image_(patches|embeds|features)|flattened_patches",
    "audio": r"\w*input_(features|values)|audio_(codes|values)",
    "tokens of another kind": r"(?!decoder_)\w+_input_ids",
}
_OPTIONAL = {
    "input_ids": {"attention_mask": 1, "token_type_ids": 0},
    "pixel_values": {"pixel_mask": 1, "pixel_attention_mask": 1},
    "input_values": {"attention_mask": 1},
}
"""The inputs that go with each main one, and what fills them if a call leaves them out."""


class Inputs(NamedTuple):
    tensors: dict[str, torch.Tensor]
    dims: PerTensor
    defaults: dict[str, Default]
    """What fills an input that a call leaves out."""


def limit_of(config: Any, *names: str) -> int | None:
    """The most positions that the model was made for."""
    found = (getattr(config, name, None) for name in (*names, "max_position_embeddings"))
    return next((value for value in found if isinstance(value, int) and value > 0), None)


def ordinary_tokens(model: PreTrainedModel) -> np.ndarray:
    """All but those that stand for an image, for padding or the like."""
    special = [x for k, x in vars(model.config).items() if "_token_" in k and type(x) is int]
    return np.setdiff1d(np.arange(len(model.get_input_embeddings().weight)), special)


def _modalities(model: PreTrainedModel) -> dict[str, list[str]]:
    """Each kind of input that the model takes, with the arguments that carry it."""
    names = inspect.signature(model.forward).parameters
    found = {kind: [n for n in names if re.fullmatch(x, n)] for kind, x in _MODALITIES.items()}
    return {kind: carriers for kind, carriers in found.items() if carriers}


def require_one_modality(model: PreTrainedModel) -> None:
    """Refuses a generator that takes several, as its functions would take only the main input."""
    if len(found := _modalities(model)) > 1:
        kinds = " and ".join(f"{kind} ({names[0]})" for kind, names in found.items())
        raise ArgumentError(
            f"{type(model).__name__} takes {kinds}, and with no example only one of "
            "them would be compiled in. Use tvmcast.optimize, give example arguments, or compile "
            "its text model alone"
        )


def sides_in(size: object) -> tuple[int, int] | None:
    """The height and width that a configuration's size gives, unless they vary."""
    if isinstance(size, Mapping):
        if "longest_edge" in size:
            return None
        edge = size.get("shortest_edge")
        size = size.get("height", edge), size.get("width", edge)
    pair = (size, size) if isinstance(size, int) else size
    return (pair[0], pair[1]) if isinstance(pair, list | tuple) and all(pair) else None


def _image_sides(model: PreTrainedModel, config: Any) -> tuple[int, int] | None:
    """The height and width that its image processor gives, or else its configuration."""
    processor: dict[str, Any] = {}
    with contextlib.suppress(OSError):
        if model.name_or_path:
            processor = ImageProcessingMixin.get_image_processor_dict(model.name_or_path)[0]
    crop = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    return sides_in(crop or processor.get("size") or getattr(config, "image_size", None))


def example_of(model: PreTrainedModel, name: str) -> tuple[torch.Tensor, Dims]:
    """An example of an input with a batch of one, and its other axes that vary."""
    config = getattr(model.config, "encoder", model.config)
    config = getattr(config, "vision_config" if name == "pixel_values" else "audio_config", config)
    if name == "input_ids":
        return torch.ones(1, TOKENS, dtype=torch.int64), {1: Varying("length")}
    dims: Dims = {}
    if name == "pixel_values":
        sides = _image_sides(model, config)
        shape = [getattr(config, "num_channels", 3), *(sides or [_USUAL_SIDE] * 2)]
        dims = {} if sides else {2: Varying("height"), 3: Varying("width", _USUAL_SIDE + 32)}
    elif name == "input_values":
        shape, dims = [_ONE_SECOND], {1: Varying("samples")}
    elif name == "input_features" and hasattr(config, "num_mel_bins"):
        # The encoder's convolutions halve the frames.
        shape = [config.num_mel_bins, 2 * (limit_of(config, "max_source_positions") or 0)]
    else:
        shape = [0]
    if not all(shape):
        raise ArgumentError(
            f"{type(model).__name__} needs {name}, whose shape is not in its configuration; "
            "give example arguments, or use tvmcast.optimize"
        )
    return torch.zeros(1, *shape, dtype=model.dtype), dims


def _main_inputs(model: PreTrainedModel) -> list[str]:
    """One input for each kind that the model takes, and any other that it requires."""
    takes, first = inspect.signature(model.forward).parameters.values(), model.main_input_name
    kinds = (names for names in _modalities(model).values() if first not in names)
    others = [next((name for name in names if name in _OPTIONAL), names[0]) for names in kinds]
    required = [x.name for x in takes if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD]
    optional = {key for keys in _OPTIONAL.values() for key in keys}
    names = dict.fromkeys([first, *others, *required])
    return sorted(
        names.keys() - optional, key=lambda name: (name != "input_ids", name != first, name)
    )


def inputs_of(model: PreTrainedModel) -> Inputs:
    if model.config.is_encoder_decoder and model.main_input_name != "pixel_values":
        parameters = inspect.signature(model.forward).parameters
        if "decoder_input_ids" in parameters and "labels" not in parameters:
            raise ArgumentError(
                f"{type(model).__name__} needs its decoder's inputs too; give example arguments, "
                "or load the model with a class that generates"
            )
    takes, tensors, varying, defaults = inspect.signature(model.forward).parameters, {}, {}, {}
    has_types = getattr(model.config.get_text_config(), "type_vocab_size", 0) > 1
    for at, name in enumerate(_main_inputs(model)):
        tensors[name], dims = example_of(model, name)
        # CLIP compares any number of texts with any number of images.
        varying[name] = {0: Varying(f"batch of {name}" if at else "batch"), **dims}
        axes = [0, 2, 3] if name == "pixel_values" else [0, 1]
        for key, fill in _OPTIONAL.get(name, {}).items():
            if key in takes and key not in tensors and (has_types or key != "token_type_ids"):
                tensors[key] = torch.full([tensors[name].shape[axis] for axis in axes], fill)
                varying[key] = {axes.index(axis): dim for axis, dim in varying[name].items()}
                defaults[key] = Default(fill, name, axes)
    return Inputs(tensors, PerTensor(varying), defaults)


def advice(model: PreTrainedModel, given: Collection[str]) -> str:
    """Says which inputs a trace that failed was given, and which others the model takes."""
    takes = inspect.signature(model.forward).parameters.values()
    others = [x.name for x in takes if "Tensor" in str(x.annotation) and x.name not in given]
    return f"It was given {', '.join(given)}." + bool(others) * (
        f" If it needs any of {', '.join(others)}, give example arguments"
    )
