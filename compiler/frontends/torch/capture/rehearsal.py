"""Calls a model in PyTorch to learn something about it, and leaves no mark on it."""

import contextlib
import threading
import zlib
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
from tvmcast.runtime.torch_compat.tracer import unprofiled
from tvmcast.runtime.torch_compat.tracing import TorchDispatchMode, compile_lock

_LARGE = 1 << 20
"""The bytes below which it is quicker to read a weight than to avoid it."""


def _is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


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


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Turns training off, and then back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


class _Undoable(TorchDispatchMode):
    """Keeps the values of the tensors on these storages from before they are first written."""

    def __init__(self, storages: set[int]) -> None:
        super().__init__()
        self._storages = storages
        self.saved: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in unprofiled(written_operands, op, args, kwargs or {}):
            if storage_id(tensor) in self._storages:
                self.saved.append((tensor, tensor.clone()))
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def rehearsal(model: object, arguments: Mapping[str, object], reads: Reads) -> Iterator[None]:
    """Undoes whatever the block does to the model, its arguments and the random generators."""
    private = PrivateModules(reads)
    state = PythonState(model, private, arguments)
    before, generators = state.read(), generator_states()
    held = pytree.tree_leaves([*(list(each.values()) for each in before), dict(arguments)])
    writes = _Undoable(set(map(storage_id, filter(_is_dense, held))))
    with compile_lock, private.in_use(), torch.random.fork_rng(devices=[]), torch.no_grad():
        try:
            with writes, reads.recording():
                yield
        finally:
            for tensor, values in reversed(writes.saved):
                tensor.copy_(values)
            undo(state, before, reads)
            rewind_generators(generators, reads)


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class _WithoutWeights(TorchDispatchMode):
    def __init__(self, storages: set[int]) -> None:
        super().__init__()
        self._storages = storages

    def _is_weight(self, value: Any) -> bool:
        return _is_dense(value) and storage_id(value) in self._storages

    def _description(self, value: Any) -> object:
        if self._is_weight(value):
            return storage_id(value), value.shape, value.stride(), value.storage_offset()
        if not isinstance(value, torch.Tensor):
            return value
        return value.shape, zlib.crc32(value.flatten().contiguous().view(torch.uint8).numpy().data)

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        operands = pytree.tree_leaves(call := (args, kwargs or {}))
        if any(map(self._is_weight, operands)) and not (op.is_view or written_operands(op, *call)):
            # An op with no meta kernel runs on the weights after all.
            with contextlib.suppress(RuntimeError):
                shapes, options = pytree.tree_map_only(torch.Tensor, _meta, call)
                like = op(*shapes, **options)
                if isinstance(like, torch.Tensor) and like.is_floating_point():
                    seed = zlib.crc32(repr([op, *map(self._description, operands)]).encode())
                    generator = torch.Generator().manual_seed(seed)
                    return torch.empty_like(like, device="cpu").normal_(0, 0.1, generator=generator)
        return op(*call[0], **call[1])


def without_weights(model: torch.nn.Module) -> contextlib.AbstractContextManager[object]:
    """Inside, an op on one of the model's large weights gives made-up values, and reads none.

    The values are drawn from a hash of the op and its operands, so two calls give equal results
    only if they would have with the weights too.
    """
    large = (x for x in model.parameters() if _is_dense(x) and x.is_cpu and x.nbytes >= _LARGE)
    storages = set(map(storage_id, large))
    return _WithoutWeights(storages) if storages else contextlib.nullcontext()
