"""Runs PyTorch models through Apache TVM, in mixed precision that can be checked."""

import importlib
from typing import TYPE_CHECKING, Any

from tvmcast.runtime.core.metrics import metrics, set_strict
from tvmcast.runtime.errors import (
    FallbackWarning,
    PolicyWarning,
    RecompileWarning,
    TvmcastError,
    UnsupportedOpError,
)
from tvmcast.runtime.policy import Policy

if TYPE_CHECKING:
    from tvmcast._autocast import autocast
    from tvmcast._compile import compile
    from tvmcast._device import device, pending, sync
    from tvmcast._fit_policy import fit_policy
    from tvmcast._load import load
    from tvmcast._model import CompiledModel
    from tvmcast._numerics import numerics
    from tvmcast._optimize import optimize
    from tvmcast.runtime.execution.gpu.checks import defer_gpu_checks
    from tvmcast.runtime.execution.threads import get_num_threads, set_num_threads

__version__ = "0.1.0"
__all__ = [
    "CompiledModel",
    "FallbackWarning",
    "Policy",
    "PolicyWarning",
    "RecompileWarning",
    "TvmcastError",
    "UnsupportedOpError",
    "autocast",
    "compile",
    "defer_gpu_checks",
    "device",
    "fit_policy",
    "get_num_threads",
    "load",
    "metrics",
    "numerics",
    "optimize",
    "pending",
    "set_num_threads",
    "set_strict",
    "sync",
]

# These load PyTorch and TVM, which takes seconds, so they wait until they are asked for.
_LAZY = {
    **{x: f"_{x}" for x in ("autocast", "compile", "fit_policy", "load", "numerics", "optimize")},
    **dict.fromkeys(("device", "pending", "sync"), "_device"),
    **dict.fromkeys(("get_num_threads", "set_num_threads"), "runtime.execution.threads"),
    "CompiledModel": "_model",
    "defer_gpu_checks": "runtime.execution.gpu.checks",
}


def __getattr__(name: str) -> Any:
    if name in ("extend", "huggingface", "lightning"):
        return importlib.import_module(f"tvmcast.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'tvmcast' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tvmcast.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
