"""The work that a thread has recorded and not yet run: when it runs, and what if it fails."""

import contextlib
import os
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import cast

import torch

from tvmcast.runtime.core import metrics
from tvmcast.runtime.device import backend, backward, dynamic_sizes, graph_cache
from tvmcast.runtime.device.backend import BackendData
from tvmcast.runtime.device.lowering_context import LoweringContext
from tvmcast.runtime.device.nodes import Node, in_order, next_serial
from tvmcast.runtime.device.schemas import is_on_device
from tvmcast.runtime.device.storage import Content, Leaf, Pending, Storage, replace_with_input
from tvmcast.runtime.errors import (
    AllocationError,
    KernelError,
    PrecisionOverflowError,
    TvmcastError,
)
from tvmcast.runtime.torch_compat import dispatcher

MOST_OPS = 4096
_BACKWARD_ALLOWANCE = 3
"""How many times `MOST_OPS` a trace may hold in a backward pass, to keep it with its forward."""
MOST_UPLOADED_BYTES = 512 << 20

lock = threading.RLock()
"""Held while recording or running."""
os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


class _Failure(Exception):
    def __init__(self, node: Node, error: TvmcastError) -> None:
        self.node, self.error = node, error


def _computed(nodes: Sequence[Node], finds_weights: bool) -> list[BackendData]:
    context = LoweringContext(nodes, finds_weights)
    program, sizes, marks = graph_cache.program_for(context)
    try:
        results = backend.current().execute(program, context.inputs, context.weights, sizes)
    except KernelError as error:
        node = context.node_named(error.origin.node)
        raise _Failure(node, error.at(node.origin)) from None
    metrics.count("executions")
    for at, varying_sizes in marks:
        dynamic_sizes.mark(results[at], varying_sizes)
    return results


def _evaluate(storages: Sequence[Storage], finds_weights: bool) -> None:
    waiting: dict[Node, list[Storage]] = {}
    for storage in storages:
        node = storage.memory()
        if isinstance(node.payload, Leaf) and node.payload.region.data.nbytes == storage.nbytes:
            storage.set_content(node.payload.region.data)
        else:
            waiting.setdefault(node, []).append(storage)
    if not waiting:
        return
    results = _computed(list(waiting), finds_weights)
    for sharers, data in zip(waiting.values(), results):
        for storage in sharers:
            storage.set_content(data)


def _roll_back(storages: Sequence[Storage], failure: _Failure) -> None:
    """Takes back each write of a value that came from the failed op, and keeps every other."""
    contents = [c for s in storages for c in (s.content, *(old for _, old in s.history))]
    tainted = {failure.node}
    for node in in_order(content.node for content in contents if isinstance(content, Pending)):
        if not tainted.isdisjoint(node.operands):
            tainted.add(node)

    def is_tainted(content: Content) -> bool:
        return isinstance(content, Pending) and content.node in tainted

    is_late = isinstance(failure.error, PrecisionOverflowError)
    for storage in storages:
        writes: list[Pending] = []
        while storage.history and is_tainted(storage.content):
            writes.append(cast(Pending, storage.content))
            storage.content = storage.history.pop()[1]
        storage.views, owner = {}, storage.trace
        # A later write can be made again only if it did not read what the failed one left.
        later = [x.part for x in reversed(writes[:-1]) if x.part and x.part[0] not in tainted]
        # An overflow is found only when the graph runs. By then a copy into new memory is
        # a result that the caller holds, and not a write that can be left out.
        is_result = is_late and storage.content is None and not writes[-1].part
        if is_tainted(storage.content) or is_result or len(later) < len(writes) - 1:
            storage.set_content(failure.error)
            continue
        if not isinstance(storage.content, Pending):
            storage.set_content(storage.content)
        for node, layout in later:
            storage.write(layout, node, owner)


def _storages_of(values: Sequence[object]) -> list[Storage]:
    # torch.func's wrappers have no storage of their own.
    plain = (torch.func.debug_unwrap(x) for x in values if type(x) is torch.Tensor)
    tensors = (x for x in plain if type(x) is torch.Tensor and is_on_device(x))
    return list(filter(None, (getattr(x.untyped_storage(), "_tvmcast", None) for x in tensors)))


class Trace:
    """The ops that one thread has recorded, and the storages that wait for them."""

    def __init__(self) -> None:
        self._storages: list[weakref.ref[Storage]] = []
        self._ops: list[Hashable] = []
        self._uploaded = 0
        self._is_full = False
        self._cut_op: Hashable = None
        self._has_backward = False
        self._has_step = False
        self._may_overflow = False
        self._passes: list[backward.Pass] = []
        self._latest_pass: tuple[Sequence[object], int] = (), 0
        _traces.add(self)

    def add(self, storage: Storage) -> None:
        self._storages.append(weakref.ref(storage))

    def note_upload(self, nbytes: int) -> None:
        """Counts uploaded bytes, which pending ops keep alive."""
        self._uploaded += nbytes if self._ops else 0

    def note_step(self) -> None:
        self._check_overflow()
        self._has_step = True

    def _check_overflow(self) -> None:
        """Raises a fitted policy's error now, and not halfway through gradients or a step."""
        if self._may_overflow:
            self.run("a fitted policy had to check for overflow")

    @contextlib.contextmanager
    def backward_pass(self, losses: Sequence[object]) -> Iterator[None]:
        """Runs the pass when it ends, if sizes vary, gradients accumulate or it is long."""
        if dispatcher.backward_pass_id() == -1:
            self._check_overflow()
            for storage in _storages_of(losses):
                storage.checked_content()
            self._latest_pass = losses, next_serial()
        try:
            yield
            self._end_pass()
        finally:
            if dispatcher.backward_pass_id() == -1:
                self._latest_pass = (), 0

    def _end_pass(self) -> None:
        if not self._has_backward or dispatcher.backward_pass_id() != -1:
            return
        with lock:
            history = self._note_pass()
            if history.accumulates or history.varying_axes or 2 * len(self._ops) >= MOST_OPS:
                self.run("a backward pass ended", self._passes)
            self._check_overflow()

    def _note_pass(self, outside: frozenset[Node] = frozenset()) -> dynamic_sizes.ShapeHistory:
        losses, began = self._latest_pass
        roots = [x.content.node for x in _storages_of(losses) if type(x.content) is Pending]
        sums = backward.sums_since(began, self._pending())
        self._passes.append(backward.Pass(roots, range(began, next_serial()), sums | outside))
        history = dynamic_sizes.record_inputs(in_order(roots))
        history.accumulates |= bool(sums)
        return history

    def run_ending_pass(self, reason: str, outside: frozenset[Node]) -> None:
        """Runs a backward pass from one of its last callbacks, with `outside` left out of it."""
        with lock:
            self._note_pass(outside)
            self.run(reason, self._passes)

    def note_op(self, node: Node) -> None:
        """Runs the trace if it has grown too long."""
        key = node.signature, node.place
        self._ops.append(key)
        self._may_overflow |= node.signature.guards_overflow
        if dispatcher.backward_pass_id() != -1:
            self._has_backward = True
            if len(self._ops) < _BACKWARD_ALLOWANCE * MOST_OPS:
                return
        if len(self._ops) >= MOST_OPS or self._uploaded >= MOST_UPLOADED_BYTES:
            if not self._is_full:
                self._choose_cut_op()
            load = max(len(self._ops) / MOST_OPS, self._uploaded / MOST_UPLOADED_BYTES)
            if key == self._cut_op or self._cut_op is None or load >= 2:
                self.run("the pending graph reached its size limit")

    def _choose_cut_op(self) -> None:
        """Picks the op at which to cut a long trace, so that a loop always gives the same graph."""
        self._is_full = True
        repeated = {key: n for key, n in Counter(self._ops).items() if n > 1}
        if self._cut_op not in repeated:
            self._cut_op = min(repeated, key=repeated.__getitem__, default=None)

    def _pending(self) -> list[Storage]:
        found = dict.fromkeys(reference() for reference in self._storages)
        return [storage for storage in found if storage is not None and storage.trace is self]

    def run(self, reason: str, passes: Sequence[backward.Pass] = ()) -> None:
        """Computes every live tensor. If an op fails, the others still get their values."""
        with lock:
            errors: list[TvmcastError] = []
            if self._pending():
                metrics.note_sync(reason)
                with dispatcher.plain_pytorch():
                    self._run_passes(passes, errors)
                    self._run_all(errors)
            self._storages, self._ops, self._passes, self._uploaded = [], [], [], 0
            self._is_full = self._has_backward = self._has_step = self._may_overflow = False
        if errors:
            raise errors[0]

    def _run_passes(self, passes: Sequence[backward.Pass], errors: list[TvmcastError]) -> None:
        for one in passes:
            nodes = backward.results_of(one, self._pending())
            try:
                for node, data in zip(nodes, _computed(nodes, False) if nodes else ()):
                    replace_with_input(node, data)
            except _Failure as failure:
                errors.append(failure.error)
                _roll_back(self._pending(), failure)
                return
            except AllocationError:
                return

    def _run_all(self, errors: list[TvmcastError]) -> None:
        count = None
        while storages := self._pending()[:count]:
            try:
                # After a backward pass the weights are about to change, so none is prepared.
                _evaluate(storages, not (self._has_backward or self._has_step))
            except _Failure as failure:
                errors.append(failure.error)
                _roll_back(self._pending(), failure)
            except AllocationError as error:
                # No one op is to blame, so each tensor is tried alone.
                if len(storages) == 1:
                    errors.append(error)
                    storages[0].set_content(error)
                count = 1


_traces: weakref.WeakSet[Trace] = weakref.WeakSet()


class _PerThread(threading.local):
    """Each thread's own trace. A shared one would hold a different graph each time."""

    def __init__(self) -> None:
        self.trace = Trace()
        self.guards_overflow = False
        """Whether ops are being recorded under a fitted policy."""


local = _PerThread()


def sync(reason: str) -> None:
    with lock:
        for trace in list(_traces):
            trace.run(reason)
