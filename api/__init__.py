"""Runs PyTorch models through Apache TVM, in mixed precision that can be checked."""

import importlib
from typing import TYPE_CHECKING, Any

from tvmcast.runtime.errors import (
    FallbackWarning,
    RecompileWarning,
    TvmcastError,
    UnsupportedOpError,
)
from tvmcast.runtime.metrics import metrics, set_strict
from tvmcast.runtime.policy import Policy

if TYPE_CHECKING:
    from tvmcast._compile import compile
    from tvmcast._device import device, sync
    from tvmcast._load import load
    from tvmcast._model import CompiledModel
    from tvmcast.runtime.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"
__all__ = [
    "CompiledModel",
    "FallbackWarning",
    "Policy",
    "RecompileWarning",
    "TvmcastError",
    "UnsupportedOpError",
    "compile",
    "device",
    "get_num_threads",
    "load",
    "metrics",
    "set_num_threads",
    "set_strict",
    "sync",
]

# These load PyTorch and TVM, which takes seconds, so they wait until they are asked for.
_LAZY = {
    "compile": "tvmcast._compile",
    "CompiledModel": "tvmcast._model",
    "device": "tvmcast._device",
    "load": "tvmcast._load",
    "sync": "tvmcast._device",
    "get_num_threads": "tvmcast.runtime.threads",
    "set_num_threads": "tvmcast.runtime.threads",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tvmcast' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
