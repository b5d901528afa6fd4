"""Finds a speech model's feature extractor, and describes it for `runtime/generation/audio.py`."""

import contextlib
import copy
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from transformers import PreTrainedModel

from tvmcast.compiler.frontends.transformers import describing, texts
from tvmcast.runtime.generation import audio

_FIELDS = ("sampling_rate", "n_samples", "n_fft", "hop_length", "padding_value")


def _described(extractor: Any) -> dict[str, Any] | None:
    """Its settings, if `log_mel` gives its features with them."""
    if not all(hasattr(extractor, name) for name in (*_FIELDS, "mel_filters")):
        return None
    filters = [
        [int((taps != 0).argmax()), np.trim_zeros(taps).tolist()]
        for taps in np.asarray(extractor.mel_filters).T
    ]
    saved = {name: getattr(extractor, name) for name in _FIELDS} | {"filters": filters}
    noise = np.random.default_rng(0).normal(0, 0.1, extractor.n_samples // 2).astype(np.float32)
    extractor = copy.copy(extractor)
    extractor.dither = 0.0
    theirs = extractor(noise, sampling_rate=saved["sampling_rate"])["input_features"][0]
    ours = audio.log_mel(noise, saved)
    return saved if ours.shape == theirs.shape and np.allclose(ours, theirs, atol=1e-3) else None


def describe(model: PreTrainedModel, processor: object) -> dict[str, Any] | None:
    """A generation's `audio`: from the processor's extractor, or the one saved with the model."""
    if not describing.is_for_speech(model):
        return None
    if hasattr(processor, "feature_extractor"):
        return _described(processor.feature_extractor)
    found = []
    for folder in texts._folders(model) if model.name_or_path else ():
        # A snapshot in the hub's cache has only the files that were asked for.
        revision = {} if Path(model.name_or_path).is_dir() else {"revision": folder.name}
        with contextlib.suppress(OSError, ValueError):
            extractor = transformers.AutoFeatureExtractor.from_pretrained(
                model.name_or_path, trust_remote_code=False, **revision
            )
            found.append(_described(extractor))
    return found[0] if found and all(each == found[0] for each in found) else None
