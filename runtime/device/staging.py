"""Host buffers that stand in for device tensors while gloo reads and writes them."""

import itertools
from collections.abc import Sequence

import torch

from tvmcast.runtime.device import backend, trace, transfer, views
from tvmcast.runtime.device.nodes import Node
from tvmcast.runtime.device.storage import Factory, Leaf, Pending, Storage, storage_of
from tvmcast.runtime.errors import TvmcastError

aten = torch.ops.aten
_REASON = "another process needed a value"


class HostBuffer:
    """A row-major buffer with a device tensor's sizes, in memory that the device can adopt."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, sizes = tensor, tuple(tensor.shape)
        self._data, raw = backend.current().upload(tensor.nbytes)
        self.host = transfer.viewed(raw, (sizes, views.row_major(sizes), 0, tensor.dtype))

    def load(self) -> None:
        with transfer.on_host(self.tensor, _REASON) as values:
            self.host.copy_(values)

    def store(self) -> None:
        tensor, storage = self.tensor, storage_of(self.tensor)
        with trace.lock:
            if tensor.is_contiguous() and tensor.nbytes == storage.nbytes and not tensor.is_neg():
                storage.set_content(self._data)
            else:
                transfer.fill_from_host(tensor, self.host)


def _holder(node: Node) -> torch.Tensor:
    """A tensor with the node's value, which is not pending if the node only reshapes an input."""
    dtype, sizes = node.shape
    factory = Factory((sizes, views.row_major(sizes), 0, dtype))
    is_reshaped = node.signature.op is aten.reshape.default
    leaf = (node.operands[0] if is_reshaped else node).payload
    if type(leaf) is not Leaf or leaf.region.data.nbytes != factory.nbytes:
        return factory.create(node, trace.local.trace)
    tensor = factory.create()
    storage_of(tensor).set_content(leaf.region.data)
    return tensor


class _PartialWrites:
    """A storage that was written part by part, as a bucket of gradients is.

    A graph would go over the whole storage for each part, and would change with their order. So
    the graph gives the parts, and the host puts them together.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        contents = [storage.content, *(old for _, old in reversed(storage.history))]
        written = itertools.takewhile(lambda x: type(x) is Pending and x.part, contents)
        self.parts = [x.part for x in written if type(x) is Pending and x.part][::-1]
        self._beneath = contents[len(self.parts)]
        if type(self._beneath) is Pending:
            self.parts.insert(0, (self._beneath.node, self._beneath.layout))
            self._beneath = None
        storage.set_content(None)

    def join(self, holders: dict[Node, torch.Tensor]) -> None:
        data, raw = backend.current().upload(self._storage.nbytes)
        if self._beneath is None:
            raw.zero_()
        else:
            raw.copy_(backend.current().download(self._beneath))  # type: ignore[arg-type]
        try:
            for node, layout in self.parts:
                with transfer.on_host(holders[node], _REASON) as values:
                    transfer.viewed(raw, layout).copy_(values)
        except TvmcastError as error:
            self._storage.set_content(error)
        else:
            self._storage.set_content(data)


def evaluate(tensors: Sequence[torch.Tensor], ends_pass: bool) -> None:
    """Gives the tensors their values, with one cut of the pending graph or none."""
    with trace.lock:
        storages = dict.fromkeys(map(storage_of, tensors))
        partial = (x for x in storages if type(x.content) is Pending and x.content.part)
        patched = list(map(_PartialWrites, partial))
        nodes = {node for writes in patched for node, _ in writes.parts}
        holders = {node: _holder(node) for node in sorted(nodes, key=lambda node: node.serial)}
        try:
            if ends_pass:
                # DDP scales each gradient into its bucket. The rest is `no_sync`'s graph.
                nodes.update(x.content.node for x in storages if type(x.content) is Pending)
                scaled = (node for node in nodes if node.signature.op is aten.mul.Tensor)
                trace.local.trace.run_ending_pass(_REASON, frozenset(scaled))
            for storage in (*storages, *map(storage_of, holders.values())):
                storage.data(_REASON)
        finally:
            for writes in patched:
                writes.join(holders)
