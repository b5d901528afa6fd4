"""Traces a model's checks of tensors' values as assertions that have the model's messages.

Export would keep only the condition, and would drop one that it can take as a fact.
"""

import contextlib
import re
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from tvmcast.runtime.core.origin import is_users_file
from tvmcast.runtime.torch_compat.assertions import Check, assert_tensor, replacing_checks

_UNKNOWN = re.compile(r"FakeTensor\((?:[^()]|\([^()]*\))*\)|(?:\d+\*)?(?:\b[su]\d+\b\*?)+")
"""How a message prints a value or a size that the trace does not know."""


def _caller() -> FrameType:
    """The frame that called one of PyTorch's checks."""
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


def _asserted(error_type: type, cond: Any, message: Any, caller: FrameType) -> bool:
    """Traces a check of values. Returns whether PyTorch's own must then be left out."""
    if cond is False:
        raise error_type(_text(message, caller))
    if isinstance(cond, torch.Tensor) and cond.dtype is torch.bool:
        assert_tensor(cond.all(), _text(message, caller))
        return True
    if isinstance(cond, torch.SymBool) and has_free_unbacked_symbols(cond):
        holds = torch.scalar_tensor(cond, dtype=torch.bool)  # type: ignore[arg-type]
        assert_tensor(holds, _text(message, caller))
        # Told of an equality, export would put one side for the other in this assertion too.
        return cond.node.expr.has(sympy.Eq)
    return False


@contextlib.contextmanager
def as_assertions() -> Iterator[None]:
    """Inside, this thread's checks of values become ops of the trace."""
    owner = threading.get_ident()

    def wrap(stock: Check) -> Check:
        def check(error_type: type, cond: Any, message: Any = None) -> None:
            caller = None if cond is True or threading.get_ident() != owner else _caller()
            is_models = caller and is_users_file(caller.f_code.co_filename)
            if not (caller and is_models and _asserted(error_type, cond, message, caller)):
                stock(error_type, cond, message)

        return check

    with replacing_checks(wrap):
        yield
