"""Works out an example call of a transformers model, from its configuration."""

import contextlib
import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.image_processing_base import ImageProcessingMixin

from tvmcast.compiler.frontends.torch.capture.examples import Dims, PerTensor, Varying
from tvmcast.runtime.errors import ArgumentError

_TOKENS, _USUAL_SIDE, _ONE_SECOND = 8, 224, 16000
# The arguments of `forward` that carry each modality.
_MODALITIES = {
    "text": "input_ids",
    "images": r"\w*pixel_values\w*|images|image_(patches|embeds|features)|flattened_patches",
    "audio": r"\w*input_(features|values)|audio_(codes|values)",
    "tokens of another kind": r"(?!decoder_)\w+_input_ids",
}


class Inputs(NamedTuple):
    tensors: dict[str, torch.Tensor]
    dims: PerTensor
    defaults: dict[str, int]
    """What fills an input that a call leaves out."""


def limit_of(config: Any, *names: str) -> int | None:
    """The most positions that the model was made for."""
    found = (getattr(config, name, None) for name in (*names, "max_position_embeddings"))
    return next((value for value in found if isinstance(value, int) and value > 0), None)


def require_one_modality(model: PreTrainedModel) -> None:
    """Refuses a model that takes several, as an example would hold only its main input."""
    names = inspect.signature(model.forward).parameters
    found = [kind for kind, x in _MODALITIES.items() if any(re.fullmatch(x, n) for n in names)]
    if len(found) > 1:
        raise ArgumentError(
            f"{type(model).__name__} takes {' and '.join(found)}, and with no example only one of "
            "them would be compiled in. Use tvmcast.optimize, give example arguments, or compile "
            "its text model alone"
        )


def _sides(size: object) -> tuple[int, int] | None:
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
    return _sides(crop or processor.get("size") or getattr(config, "image_size", None))


def main_input(model: PreTrainedModel) -> tuple[str, torch.Tensor, Dims]:
    """The main input's name, an example with a batch of one, and its other axes that vary."""
    name, config = model.main_input_name, getattr(model.config, "encoder", model.config)
    if name == "input_ids":
        return name, torch.ones(1, _TOKENS, dtype=torch.int64), {1: Varying("length")}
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
            f"the shape of {type(model).__name__}'s {name} is not in its configuration; "
            "give example arguments"
        )
    return name, torch.zeros(1, *shape, dtype=model.dtype), dims


def inputs_of(model: PreTrainedModel) -> Inputs:
    if model.config.is_encoder_decoder and model.main_input_name != "pixel_values":
        parameters = inspect.signature(model.forward).parameters
        if "decoder_input_ids" in parameters and "labels" not in parameters:
            raise ArgumentError(
                f"{type(model).__name__} needs its decoder's inputs too; give example arguments, "
                "or load the model with a class that generates"
            )
    name, example, dims = main_input(model)
    defaults = {}
    if name == "input_ids":
        takes = inspect.signature(model.forward).parameters
        has_types = getattr(model.config, "type_vocab_size", 0) > 1
        fills = {"attention_mask": 1, "token_type_ids": 0} if has_types else {"attention_mask": 1}
        defaults = {key: fill for key, fill in fills.items() if key in takes}
    tensors = {name: example} | {k: torch.full_like(example, x) for k, x in defaults.items()}
    varying = PerTensor({key: {0: Varying("batch"), **dims} for key in tensors})
    return Inputs(tensors, varying, defaults)
