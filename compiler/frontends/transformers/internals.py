"""What tvmcast uses of transformers beyond its documented API. Importing it checks each name."""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers

from tvmcast.runtime.core import versions
from tvmcast.runtime.torch_compat.naming import device_name

with versions.private_names("transformers"):
    from transformers import core_model_loading, masking_utils, modeling_utils
    from transformers.cache_utils import (
        DummyLayer,
        DynamicLayer,
        DynamicSlidingWindowLayer,
        LinearAttentionAndFullAttentionLayer,
        LinearAttentionAndSlidingWindowAttentionLayer,
        LinearAttentionLayer,
    )
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
    from transformers.utils import is_tracing

__all__ = ["DynamicLayer", "LinearAttentionLayer"]

KNOWN_LAYERS = {
    DummyLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
}


def _require_parameters(function: Callable[..., object], names: str) -> None:
    """A function that takes `**kwargs` would swallow a keyword that it no longer knows."""
    taken = types.SimpleNamespace(**inspect.signature(function).parameters)
    versions.require("transformers", taken, names)


# A cache's layers are subclassed, and their fields are read and set.
versions.require(
    "transformers",
    DynamicSlidingWindowLayer(2),
    """keys values is_initialized is_sliding sliding_window cumulative_length record_past
    lazy_initialization update get_seq_length get_max_length get_mask_sizes""",
)
versions.require(
    "transformers",
    transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache()),
    "is_updated self_attention_cache.layers cross_attention_cache.offloading",
)
versions.require(
    "transformers",
    LinearAttentionLayer(),
    """conv_states recurrent_states is_conv_states_initialized is_recurrent_states_initialized
    has_previous_state conv_kernel_size cumulative_length_linear number_of_states record_past""",
)
versions.require("transformers", masking_utils, "is_tracing")
versions.require("transformers", modeling_utils, "is_tracing")
versions.require("transformers", core_model_loading, "_materialize_copy")
_require_parameters(masking_utils.sdpa_mask, "allow_is_causal_skip")
_require_parameters(
    transformers.GenerationMixin.prepare_inputs_for_generation,
    "cache is_first_iteration next_sequence_length",
)


def whisper_languages() -> dict[str, str]:
    """The code of each language that Whisper knows by name."""
    with versions.private_names("transformers"):
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE
    return TO_LANGUAGE_CODE


def with_every_mask() -> contextlib.AbstractContextManager[None]:
    """Makes a model build its causal mask without first asking whether it can skip it.

    A trace keeps every mask anyway, but only after comparing sizes, which it would then assume.
    """
    return with_mask_options(lambda options: options | {"allow_is_causal_skip": False})


@contextlib.contextmanager
def with_mask_options(change: Callable[[dict[str, Any]], dict[str, Any]]) -> Iterator[None]:
    """Inside, this thread's masks for PyTorch's attention are built with changed options."""
    stock, owner = ALL_MASK_ATTENTION_FUNCTIONS["sdpa"], threading.get_ident()
    ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = lambda *args, **kwargs: stock(
        *args, **change(kwargs) if threading.get_ident() == owner else kwargs
    )
    try:
        yield
    finally:
        # What was set is an override, and one that stayed would look like a change to the model.
        del ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
        if ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is not stock:
            ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = stock


def _is_unread(tensor: object = None) -> bool:
    return is_tracing(tensor) or (
        isinstance(tensor, torch.Tensor) and tensor.device.type == device_name()
    )


@functools.cache
def leave_masks_unread() -> None:
    """Keeps models from reading a mask that is on the device.

    They look for padding, to drop a mask that hides nothing, unless they are being traced. On the
    device the look would cut the graph, and each answer would give a graph of its own.
    """
    masking_utils.is_tracing = modeling_utils.is_tracing = _is_unread


@contextlib.contextmanager
def converting_with(convert: Callable[[torch.Tensor, Any], torch.Tensor]) -> Iterator[None]:
    """Inside, `from_pretrained` gives each stored tensor its dtype by `convert(tensor, dtype)`."""
    stock = core_model_loading._materialize_copy

    def materialize(tensor: Any, device: Any = None, dtype: Any = None) -> torch.Tensor:
        return convert(stock(tensor, device), dtype)

    with mock.patch.object(core_model_loading, "_materialize_copy", materialize):
        yield
