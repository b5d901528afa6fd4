"""Checks a batch of prompts, and finds the padding of each."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.plan import TensorSpec


class Prompt(NamedTuple):
    given: np.ndarray
    unpadded: np.ndarray
    padding: int = 0
    """How many tokens of padding it starts with."""


def as_numpy(value: Any, name: str) -> np.ndarray:
    if isinstance(value, list | tuple):
        try:
            return np.array(value)
        except ValueError:
            raise ArgumentError(f"argument '{name}': its rows differ in length") from None
    if arrays.is_torch(value):
        value = value.detach().float() if value.is_floating_point() else value
    values = arrays.as_array(value, name, allows_gpu=True).values
    return values.cpu().numpy() if arrays.is_torch(values) else arrays.on_host(values)


def as_batch(inputs: Any, name: str, spec: TensorSpec) -> np.ndarray:
    batch, is_text = as_numpy(inputs, name), spec.dtype == "int64"
    batch = batch[None] if batch.ndim == len(spec.shape) - 1 else batch
    if not batch.size:
        raise ArgumentError(f"argument '{name}' is empty; a prompt needs at least one token")
    if batch.ndim != len(spec.shape) or batch.dtype.kind not in ("iu" if is_text else "f"):
        wanted = f"{'integers' if is_text else 'floats'} of shape {('batch', *spec.shape[1:])}"
        raise ArgumentError(
            f"argument '{name}': expected {wanted}, got {batch.dtype} of shape {batch.shape}"
        )
    return batch.astype(spec.dtype)


def _without_padding(row: np.ndarray, kept: np.ndarray, allowed: Collection[str]) -> Prompt:
    """Padding is left out, so it may only be where that changes nothing."""
    places = np.flatnonzero(kept)
    found = {
        "left": places[0] > 0,
        "right": places[-1] < len(row) - 1,
        "inside": places[-1] - places[0] >= len(places),
    }
    if refused := [side for side, is_there in found.items() if is_there and side not in allowed]:
        sides = [f"pad on the {side}, or " for side in ("left", "right") if side in allowed]
        raise ArgumentError(
            f"a prompt has padding on the {refused[0]}, which would change this model's tokens; "
            f"{''.join(sides[:1])}give each prompt alone. If it is no padding, pass an "
            "attention_mask of ones"
        )
    return Prompt(row, row[kept], int(places[0]))


def split(batch: np.ndarray, mask: Any, generation: Mapping[str, Any]) -> list[Prompt]:
    """The batch's rows. `generation` is as in an artifact's manifest."""
    kept = None if mask is None else np.atleast_2d(as_numpy(mask, "attention_mask")) != 0
    if batch.dtype.kind != "i":
        if kept is not None and not kept.all() and generation["speech"] is None:
            raise ArgumentError(
                f"argument 'attention_mask': padded {generation['input']} cannot be masked; give "
                "each row alone, without its padding"
            )
        return [Prompt(row, row) for row in batch]
    if kept is None:
        prompts = [Prompt(row, row) for row in batch]
    elif kept.shape == batch.shape and kept.any(1).all():
        prompts = [_without_padding(*pair, generation["padding"]) for pair in zip(batch, kept)]
    else:
        raise ArgumentError(
            f"argument 'attention_mask': expected shape {batch.shape}, and a token in every row "
            f"that is not padding; got shape {kept.shape}"
        )
    length, limit = max(len(x.unpadded) for x in prompts), generation["longest_input"]
    if limit and length > limit:
        raise ArgumentError(f"the prompt has {length:,} tokens, and the model's limit is {limit:,}")
    return prompts
