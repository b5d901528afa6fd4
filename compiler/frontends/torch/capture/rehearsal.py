"""Calls a model in PyTorch to learn something about it, and leaves no mark on it."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from tvmcast.compiler.frontends.torch.capture.calling import undo
from tvmcast.compiler.frontends.torch.capture.private_modules import PrivateModules
from tvmcast.compiler.frontends.torch.capture.python_state import (
    PythonState,
    generator_states,
    rewind_generators,
)
from tvmcast.compiler.frontends.torch.capture.reads import Reads
from tvmcast.runtime.torch_compat import pytree, storage_id, written_operands
from tvmcast.runtime.torch_compat.tracing import TorchDispatchMode, compile_lock


class _Thread(threading.local):
    is_in_pytorch = False


_thread = _Thread()


def in_pytorch(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    """Calls `function`, with no module inside it compiled or counted."""
    before, _thread.is_in_pytorch = _thread.is_in_pytorch, True
    try:
        return function(*args, **kwargs)
    finally:
        _thread.is_in_pytorch = before


def is_in_pytorch() -> bool:
    return _thread.is_in_pytorch


class _Undoable(TorchDispatchMode):
    """Keeps the values of the tensors on these storages from before they are first written."""

    def __init__(self, storages: set[int]) -> None:
        super().__init__()
        self._storages = storages
        self.saved: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in written_operands(op, args, kwargs or {}):
            if storage_id(tensor) in self._storages:
                self.saved.append((tensor, tensor.clone()))
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def rehearsal(model: object, arguments: Mapping[str, object], reads: Reads) -> Iterator[None]:
    private = PrivateModules(reads)
    state = PythonState(model, private, arguments)
    before, generators = state.read(), generator_states()
    held = pytree.tree_leaves([*(list(each.values()) for each in before), dict(arguments)])
    dense = (x for x in held if isinstance(x, torch.Tensor) and x.layout is torch.strided)
    writes = _Undoable(set(map(storage_id, dense)))
    with compile_lock, private.in_use(), torch.random.fork_rng(devices=[]), torch.no_grad():
        try:
            with writes, reads.recording():
                yield
        finally:
            for tensor, values in reversed(writes.saved):
                tensor.copy_(values)
            undo(state, before, reads)
            rewind_generators(generators, reads)
