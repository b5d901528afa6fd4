"""The private names behind `torch.cond`, `while_loop`, `scan`, `map` and compile regions."""

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

from torch._higher_order_ops import utils
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.map import map_impl
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.while_loop import while_loop_op

# The package gives this module's name to the op in it.
_regions = importlib.import_module("torch._higher_order_ops.invoke_subgraph")
_OPS = {op.name(): op for op in (cond_op, map_impl, scan_op, while_loop_op)}


@contextlib.contextmanager
def replaced_by(functions: Mapping[str, Callable[..., object]]) -> Iterator[None]:
    """On this thread, each op calls the function of its name, and Dynamo traces no body."""
    thread = threading.get_ident()

    def patched(owner: object, name: str, ours: Callable[..., object]) -> Any:
        stock = getattr(owner, name)

        def either(*args: object, **kwargs: object) -> object:
            return (ours if threading.get_ident() == thread else stock)(*args, **kwargs)

        return mock.patch.object(owner, name, either)

    with (
        patched(utils, "_hop_compile_and_call", lambda f, args, kw=None: f(*args, **(kw or {}))),
        patched(_regions, "invoke_subgraph_placeholder", lambda f, /, *a, **kw: f(*a, **kw)),
        contextlib.ExitStack() as patches,
    ):
        for name, function in functions.items():
            method = lambda _, *args, f=function, **kwargs: f(*args, **kwargs)  # noqa: E731
            patches.enter_context(patched(type(_OPS[name]), "__call__", method))
        yield
