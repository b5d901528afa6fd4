"""torch.distributed on device tensors: gloo runs each op on buffers on the host.

An op starts when it is called, and its results reach the device when it is waited for. In a
backward pass an asynchronous collective starts when the pass ends, unless it is waited for sooner,
so that DDP's buckets do not each cut the graph. Ops always start in the order of their calls.
"""

import datetime
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from tvmcast.runtime.device import staging
from tvmcast.runtime.device.nodes import map_leaves
from tvmcast.runtime.device.schemas import Op, is_on_device
from tvmcast.runtime.torch_compat import declaration, dispatcher, pytree

_SEPARATE = """allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_
    reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ alltoall_ alltoall_base_
    gather_ scatter_"""
_ROLES: dict[str, tuple[int | None, int | None]] = {
    **dict.fromkeys(["allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_"], (0, 0)),
    **dict.fromkeys(_SEPARATE.split(), (1, 0)),
    **dict.fromkeys(["recv_", "recv_any_source_"], (None, 0)),
    "send": (0, None),
    "barrier": (None, None),
}
"""For each op, the argument that it reads and the one that it writes."""
_FOREVER = datetime.timedelta(0)

_lock = threading.RLock()
_waiting_to_start: list["_Transfer"] = []
_unfinished: set["_Transfer"] = set()
"""Keeps transfers alive. C++ does not hold a `Work`'s Python half, nor gloo a host buffer."""


def _device_tensors(value: object) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor) and is_on_device(x)]


class _Transfer(dist.Work):
    def __init__(self, op: Op, args: Sequence[Any]) -> None:
        super().__init__()
        self._op, self._args = op, args
        self._read, self._written = _ROLES[op.overloadpacket.__name__]
        self.inputs = [] if self._read is None else _device_tensors(args[self._read])
        self._results = [weakref.ref(x) for x in _device_tensors(args[0])]
        self._buffers: dict[int, list[staging.HostBuffer]] = {}
        self._gloo: Any = None
        self._error: Exception | None = None
        self._is_delivered = False
        self.deferred_start: torch.futures.Future[None] = torch.futures.Future()
        """Completes after a start that was put off."""
        _unfinished.add(self)
        for tensor in _device_tensors(args):
            # C++ may wait again for each tensor.
            tensor.untyped_storage()._tvmcast_work = self  # type: ignore[attr-defined]

    def _staged(self, at: int, value: object) -> object:
        if not (isinstance(value, torch.Tensor) and is_on_device(value)):
            return value
        buffer = staging.HostBuffer(value)
        self._buffers.setdefault(at, []).append(buffer)
        if at == self._read:
            buffer.load()
        return buffer.host

    def start(self) -> None:
        args = [
            map_leaves(value, functools.partial(self._staged, at))
            for at, value in enumerate(self._args)
        ]
        result = self._op(*args)
        self._gloo = dist.Work.unbox(result[1] if isinstance(result, tuple) else result)

    def fail(self, error: Exception) -> None:
        if self._gloo is None:
            self._error, self._args, self.inputs = error, (), []
            _unfinished.discard(self)

    def _deliver(self) -> list[torch.Tensor | None]:
        with _lock, dispatcher.plain_pytorch():
            for buffer in () if self._written is None else self._buffers.get(self._written, ()):
                buffer.store()
            results = self.result()
            self._buffers, self._args, self.inputs, self._is_delivered = {}, (), [], True
            _unfinished.discard(self)
        return results

    def _started(self) -> Any:
        if self._gloo is None:
            _start_all()
        if self._error is not None:
            raise self._error
        return self._gloo

    def wait(self, timeout: datetime.timedelta = _FOREVER) -> bool:
        # gloo's sends and receives hang when they are waited for twice.
        if not self._is_delivered:
            self._started().wait(timeout)
            self._deliver()
        return True

    def is_completed(self) -> bool:
        return self._is_delivered or (self._started().is_completed() and self.wait())

    def result(self) -> list[Any]:
        return [reference() for reference in self._results]

    def _source_rank(self) -> int:
        return self._gloo._source_rank()

    source_rank = _source_rank

    def get_future(self) -> torch.futures.Future[Any]:
        # Python might block on the future at once. DDP's reducer waits until the pass has ended.
        if self._gloo is None and dispatcher.is_called_by_autograd():
            return self.deferred_start.then(lambda _: self._after(self.wait))
        return self._started().get_future().then(lambda sent: self._after(sent.value))

    def _after(self, finish: Callable[[], object]) -> list[torch.Tensor | None]:
        results = self.result()
        finish()
        self._deliver()
        return results


def _start_all(ends_pass: bool = False) -> None:
    with _lock:
        transfers = _waiting_to_start[:]
        _waiting_to_start.clear()
    try:
        if transfers:
            with dispatcher.plain_pytorch():
                staging.evaluate([x for each in transfers for x in each.inputs], ends_pass)
                for transfer in transfers:
                    transfer.start()
    except Exception as error:
        for transfer in transfers:
            transfer.fail(error)
        raise
    finally:
        for transfer in transfers:
            transfer.deferred_start.set_result(None)


def _run(op: Op, /, *args: Any) -> Any:
    parameters = declaration(op).arguments
    given = {p.name: p.default_value for p in parameters} | {
        p.name: value for p, value in zip(parameters, args)
    }
    transfer = _Transfer(op, args)
    with _lock:
        _waiting_to_start.append(transfer)
    if given.get("async_op") and dispatcher.is_computing_gradients():
        dispatcher.after_backward_pass(functools.partial(_start_all, ends_pass=True))
    else:
        _start_all()
    work = transfer.boxed()
    return work if len(declaration(op).returns) == 1 else (args[0], work)


_library = torch.library.Library("c10d", "IMPL")


def register() -> None:
    with warnings.catch_warnings():
        # PyTorch's own kernels would hand gloo addresses that point at nothing.
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in _ROLES:
            op = getattr(torch.ops.c10d, name).default
            kernel = dispatcher.hidden_from_dynamo(functools.partial(_run, op))
            _library.impl(op, kernel, "PrivateUse1", allow_override=True)
