"""The private names behind `torch.cond`, `while_loop`, `scan`, `map` and compile regions."""

import contextlib
import importlib
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from tvmcast.runtime.core import versions

with versions.private_names("torch"):
    from torch._higher_order_ops import utils
    from torch._higher_order_ops.cond import cond_op
    from torch._higher_order_ops.map import map_impl
    from torch._higher_order_ops.scan import scan_op
    from torch._higher_order_ops.while_loop import while_loop_op

    # The package gives this module's name to the op in it.
    _regions = importlib.import_module("torch._higher_order_ops.invoke_subgraph")
versions.require("torch", utils, "_hop_compile_and_call")
versions.require("torch", _regions, "invoke_subgraph_placeholder")


@contextlib.contextmanager
def replaced_by(*functions: Callable[..., object]) -> Iterator[None]:
    """On this thread, cond, while_loop, scan and map call these, and Dynamo traces no body."""
    thread = threading.get_ident()

    def patched(owner: object, name: str, ours: Callable[..., object], skipped: int = 0) -> Any:
        stock = getattr(owner, name)

        def either(*args: object, **kwargs: object) -> object:
            is_ours = threading.get_ident() == thread
            return ours(*args[skipped:], **kwargs) if is_ours else stock(*args, **kwargs)

        return mock.patch.object(owner, name, either)

    with (
        patched(utils, "_hop_compile_and_call", lambda f, args, kw=None: f(*args, **(kw or {}))),
        patched(_regions, "invoke_subgraph_placeholder", operator.call),
        contextlib.ExitStack() as patches,
    ):
        for op, function in zip((cond_op, while_loop_op, scan_op, map_impl), functions):
            patches.enter_context(patched(type(op), "__call__", function, skipped=1))
        yield
