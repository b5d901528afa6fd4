"""PyTorch's checks of run-time conditions, which have no public names."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from tvmcast.runtime.core import versions

_CHECKS = ("_check_with", "_check_tensor_all_with")
"""PyTorch's `_check` and all its like end in these, which take an error's type, a condition and a
message."""
versions.require("torch", torch, " ".join([*_CHECKS, "_assert_async"]))
Check = Callable[..., None]


def assert_tensor(holds: torch.Tensor, message: str) -> None:
    """Asserts with an op, which a trace records."""
    torch._assert_async(holds, message)


def replacing_checks(wrap: Callable[[Check], Check]) -> contextlib.AbstractContextManager[object]:
    wrapped: dict[str, Any] = {name: wrap(getattr(torch, name)) for name in _CHECKS}
    return mock.patch.multiple(torch, **wrapped)
