"""Keeps a command from writing its output over one of its own inputs."""

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors

from tvmcast.runtime.artifact import container
from tvmcast.runtime.errors import ArgumentError, PolicyError
from tvmcast.runtime.policy import Policy

_recordings: list[set[str]] = []


def protect(inputs: Iterable[str | Path | None], output: Path | None) -> None:
    """Raises if `output` is one of `inputs`, under any name or link."""
    if output is None or not output.is_file():
        return
    for path in filter(None, inputs):
        if os.path.exists(path) and output.samefile(path):
            raise ArgumentError(f"{output} would overwrite the input {path}; name another output")


def _is_earlier_output(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(len(container.MAGIC))
    with contextlib.suppress(PolicyError):
        return start == container.MAGIC or (start.startswith(b"{") and bool(Policy.load(path)))
    return False


def _is_safetensors(path: Path) -> bool:
    with contextlib.suppress(safetensors.SafetensorError), safetensors.safe_open(path, "numpy"):
        return True
    return False


def _record(event: str, arguments: tuple[Any, ...]) -> None:
    if _recordings and event == "open" and not isinstance(arguments[0], int):
        # The model's code may change the working folder, or remove it.
        with contextlib.suppress(OSError, ValueError):
            _recordings[-1].add(path := os.path.abspath(os.fsdecode(arguments[0])))
            # Cached bytecode stands for its source.
            _recordings[-1].add(importlib.util.source_from_cache(path))


@functools.cache
def _start_recording() -> None:
    sys.addaudithook(_record)


@contextlib.contextmanager
def protecting_model(output: Path) -> Iterator[list[Path]]:
    """Raises at the end of the block if it read `output`, or a folder added to the list has it.

    No argument names a model's external data, or what its code imports and loads. In a model's
    folder only an artifact or a policy may be replaced.
    """
    folders: list[Path] = []
    if not output.is_file():
        yield folders
        return
    # That library opens files without Python, so its reads cannot be seen.
    if _is_safetensors(output):
        raise ArgumentError(f"{output} holds tensors that the model may read; name another output")
    _start_recording()
    _recordings.append(opened := set[str]())
    try:
        yield folders
    finally:
        _recordings.pop()
    # These may have been imported before the block.
    modules = (getattr(x, "__dict__", {}).get("__file__") for x in list(sys.modules.values()))
    protect([*opened, *modules], output)
    if folders and not _is_earlier_output(output):
        protect((path for folder in folders for path in folder.rglob("*")), output)
