"""Traces a model's checks of tensors' values as assertions that have the model's messages.

Export would keep only the condition, and would drop one that it can take as a fact.
"""

import contextlib
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from tvmcast.runtime.core import versions
from tvmcast.runtime.core.origin import is_users_file

versions.require("torch", torch, "_check_with _check_tensor_all_with _assert_async")
_UNKNOWN = re.compile(r"FakeTensor\((?:[^()]|\([^()]*\))*\)|(?:\d+\*)?(?:\b[su]\d+\b\*?)+")
"""How a message prints a value or a size that the trace does not know."""


def _caller() -> FrameType:
    """The frame that called one of `torch._check` and its like."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals is vars(torch):
        frame = frame.f_back
    return frame


def _text(message: Any, caller: FrameType) -> str:
    if caller.f_code.co_name == "torch_compilable_check":
        # transformers passes no message on while it is traced.
        message = caller.f_locals.get("msg")
    try:
        text = message() if callable(message) else message
    except Exception:
        # It reads values, which eager has by then.
        text = None
    return _UNKNOWN.sub("?", str(text or "a check failed"))


@contextlib.contextmanager
def as_assertions() -> Iterator[None]:
    """Inside, this thread's checks of values become `torch._assert_async`."""
    owner = threading.get_ident()

    def replacing(stock: Callable[..., None]) -> Callable[..., None]:
        def check(error_type: type, cond: Any, message: Any = None) -> None:
            if threading.get_ident() == owner and is_users_file(
                (at := _caller()).f_code.co_filename
            ):
                if isinstance(cond, torch.Tensor) and cond.dtype is torch.bool:
                    return torch._assert_async(cond.all(), _text(message, at))
                if isinstance(cond, torch.SymBool) and has_free_unbacked_symbols(cond):
                    holds = torch.scalar_tensor(cond, dtype=torch.bool)
                    torch._assert_async(holds, _text(message, at))
                    # Told of an equality, export would put one side for the other in this too.
                    if cond.node.expr.has(sympy.Eq):
                        return None
                elif cond is False:
                    raise error_type(_text(message, at))
            return stock(error_type, cond, message)

        return check

    names = ("_check_with", "_check_tensor_all_with")
    with mock.patch.multiple(torch, **{x: replacing(getattr(torch, x)) for x in names}):
        yield
