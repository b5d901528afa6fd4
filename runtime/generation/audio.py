"""Transcribes raw audio: cuts it into windows, and gives their log-mel features to `generate`."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.generation import prompts

_PAUSE_SECONDS = 0.2
_WINDOWS_AT_ONCE = 8
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")


def log_mel(samples: np.ndarray, saved: Mapping[str, Any]) -> np.ndarray:
    """The features of one window, which is padded. docs/artifacts.md describes `saved`."""
    size, missing = saved["n_fft"], saved["n_samples"] - len(samples)
    padded = np.pad(
        samples.astype(np.float64), (0, missing), constant_values=saved["padding_value"]
    )
    frames = sliding_window_view(np.pad(padded, size // 2, "reflect"), size)
    frames = frames[:: saved["hop_length"]][:-1] * np.hanning(size + 1)[:-1]
    power = np.abs(np.fft.rfft(frames)) ** 2
    # Each filter covers a few bins, and a BLAS would leave its threads spinning against ours.
    mel = [(power[:, at : at + len(taps)] * taps).sum(1) for at, taps in saved["filters"]]
    logs = np.log10(np.maximum(mel, 1e-10))
    return ((np.maximum(logs, logs.max() - 8) + 4) / 4).astype(np.float32)


def cuts(samples: np.ndarray, window: int, rate: int) -> list[int]:
    """Where each window starts, and the end. A cut is at the quietest moment of a second half."""
    found, pause = [0], min(int(_PAUSE_SECONDS * rate), window // 8)
    while len(samples) - (start := found[-1]) > window:
        # A model invents words for a last window that holds next to nothing.
        first, last = start + window // 2, min(start + window, len(samples) - window // 8)
        energy = np.cumsum(np.square(samples[first:last], dtype=np.float64))
        loudness = energy[pause:] - energy[:-pause]
        # In a silence, every moment is as quiet. Its middle is the farthest from any word.
        quietest = np.flatnonzero(loudness == loudness.min())
        last_run = np.split(quietest, np.flatnonzero(np.diff(quietest) > 1) + 1)[-1]
        found.append(first + int(last_run[len(last_run) // 2]) + pause // 2)
    return [*found, len(samples)]


def _checked(samples: Any) -> np.ndarray:
    expected = "samples: expected one channel of floats or int16"
    if isinstance(samples, str | bytes | Mapping):
        raise ArgumentError(f"{expected}, got {type(samples).__name__}; decode the audio first")
    values = prompts.as_numpy(samples, "samples")
    if values.ndim != 1:
        raise ArgumentError(f"{expected}, got shape {values.shape}; mix it down to one axis")
    if values.dtype == np.int16:
        return values / np.float32(2**15)
    if values.dtype.kind != "f":
        raise ArgumentError(f"{expected}, got {values.dtype}")
    if not np.isfinite(values).all():
        raise ArgumentError("samples: some are NaN or infinite")
    return values


def _chosen(speech: Mapping[str, Any], tokens: list[int]) -> dict[str, str]:
    """The language and the task that a sequence opens with."""
    opening = tokens[1:3]
    tables = ((setting, speech.get(f"{setting}s", {})) for setting in ("language", "task"))
    return {key: name for key, table in tables for name, x in table.items() if x in opening}


def transcribe(
    self: Any,
    samples: Any,
    language: str | None = None,
    task: str | None = None,
    *,
    sampling_rate: int | None = None,
    **settings: Any,
) -> str:
    """The text of one channel of audio, of any length.

    Args:
        samples: Floats from -1 to 1, or int16, at the model's rate, which is 16 kHz for Whisper.
        language: A name or a code. With none, that of the first window is detected and kept.
        task: "transcribe" or "translate".
        sampling_rate: The audio's, to have it checked. Nothing is resampled.
        settings: As for `generate`. They hold for each window.
    """
    speech, saved = self._generation["speech"], self._generation.get("audio")
    if speech is None:
        raise ArgumentError("the model takes no speech; use generate")
    if saved is None:
        raise ArgumentError(
            "the model was compiled with no feature extractor that tvmcast can match, so it takes "
            "features and not audio. Compile it with processor=processor, or use generate"
        )
    text, rate, samples = self._text, saved["sampling_rate"], _checked(samples)
    if sampling_rate not in (None, rate):
        raise ArgumentError(f"the model takes {rate} Hz, not {sampling_rate!r}; resample the audio")
    settings = {"num_return_sequences": 1, "return_dict_in_generate": False} | settings
    if settings["num_return_sequences"] != 1 or settings["return_dict_in_generate"]:
        raise ArgumentError("transcribe gives one text; for several, or for a record, use generate")
    bounds = list(itertools.pairwise(cuts(samples, saved["n_samples"], rate)))

    def tokens_of(windows: list[tuple[int, int]], **choices: Any) -> list[list[int]]:
        features = np.stack([log_mel(samples[start:stop], saved) for start, stop in windows])
        return self.generate(features, **choices, **settings).tolist()

    rows = tokens_of(bounds[:1], language=language, task=task)
    choices = _chosen(speech, rows[0]) if speech.get("is_multilingual", True) else {}
    for at in range(1, len(bounds), _WINDOWS_AT_ONCE):
        rows += tokens_of(bounds[at : at + _WINDOWS_AT_ONCE], **choices)
    tokens = list(itertools.chain(*rows))
    return _TIMESTAMP.sub("", "".join(text.chunks([], tokens)))
