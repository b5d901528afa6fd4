"""Swaps the parts of a transformers model that would trace badly, while it is traced."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from tvmcast.compiler.frontends.transformers import experts, internals, rope, scans
from tvmcast.runtime.errors import CaptureError


def _is_causal_only_if_masked(model: torch.nn.Module) -> bool:
    """Whether its attention turns bidirectional where eager skips a mask, which no trace does."""
    config = model.config.get_text_config() if isinstance(model, PreTrainedModel) else None
    return getattr(config, "use_bidirectional_attention", None) is True


def _names_in(value: Any) -> set[str]:
    """The names of a mask function, and of those that it combines."""
    if isinstance(value, tuple):
        return set().union(*map(_names_in, value))
    parts = tuple(cell.cell_contents for cell in getattr(value, "__closure__", None) or ())
    return {getattr(value, "__name__", ""), *_names_in(parts)}


def _refuse_if_causal(options: dict[str, Any]) -> dict[str, Any]:
    names, count = _names_in(options["mask_function"]), options["q_length"]
    is_one_token = isinstance(count, int) and count == 1
    if "causal_mask_function" in names and "or_mask" not in names and not is_one_token:
        raise CaptureError("with no token_type_ids, its attention is causal only in a padded batch")
    return options


@contextlib.contextmanager
def in_place(model: torch.nn.Module) -> Iterator[None]:
    is_fickle = any(map(_is_causal_only_if_masked, model.modules()))
    masks = (
        internals.with_mask_options(_refuse_if_causal) if is_fickle else contextlib.nullcontext()
    )
    with experts.replaced(model), scans.replaced(model), rope.with_scratch_tables(model), masks:
        yield
