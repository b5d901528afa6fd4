"""What a device tensor's storage holds: bytes on the backend, or the node that will give them.

Device tensors are plain tensors, so views, tied weights and writes through either mean what they
mean on any device. Their data pointers are unique, and point at nothing.
"""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple

import torch

from tvmcast.runtime.device import backend, views
from tvmcast.runtime.device.backend import BackendData, Region
from tvmcast.runtime.device.nodes import Node, Shape, derived, next_serial, signature_of
from tvmcast.runtime.device.schemas import the_device
from tvmcast.runtime.device.scope import NOWHERE
from tvmcast.runtime.device.views import Layout, Sizes, layout_of
from tvmcast.runtime.errors import DeviceError, TvmcastError
from tvmcast.runtime.torch_compat import dispatcher

aten = torch.ops.aten
_MOST_CACHED_VIEWS = 32
_ALIGNMENT = 256
_set_storage = dispatcher.cpu_kernel(aten.set_.source_Storage_storage_offset)


class Leaf(NamedTuple):
    """The payload of a tensor that enters a graph."""

    region: Region
    owner: weakref.ref[Storage] | None = None

    @property
    def is_parameter(self) -> bool:
        owner = self.owner() if self.owner else None
        return owner is not None and owner.is_weight

    @property
    def is_weight(self) -> bool:
        """Whether it is a parameter's present value."""
        owner = self.owner() if self.owner else None
        return owner is not None and owner.is_weight and owner.content is self.region.data


class Pending(NamedTuple):
    """The value of a tensor that fills its storage, and that tensor's layout."""

    node: Node
    layout: Layout
    part: tuple[Node, Layout] | None = None
    """If this value came from a write to a part of the storage: what was written, and where."""


Content = Pending | BackendData | TvmcastError | None
"""An error stands for a value that could not be computed, and None for one never written."""

# Fake addresses start where no process has memory.
_next_address = 1 << 60


class Storage:
    """The device's side of a PyTorch storage: its content, and the nodes that view it."""

    __slots__ = ("__weakref__", "content", "history", "is_weight", "nbytes", "trace", "views")

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.content: Content = None
        self.history: list[tuple[int, Content]] = []
        """What each pending write replaced, and when, so that a failed one can be undone."""
        self.views: dict[Layout, Node] = {}
        self.is_weight = False
        self.trace: Any = None

    def set_content(self, content: Content) -> None:
        self.content, self.history, self.views, self.trace = content, [], {}, None

    def replace(self, node: Node, layout: Layout, trace: Any) -> None:
        self.history.append((next_serial(), self.content))
        self.content, self.views = Pending(node, layout), {layout: node}
        if self.trace is not trace:
            self.trace = trace
            trace.add(self)

    def checked_content(self) -> Pending | BackendData | None:
        if isinstance(self.content, TvmcastError):
            raise type(self.content)(f"this tensor has no value, because of: {self.content}")
        return self.content

    def memory(self) -> Node:
        """A pending value's elements, in the storage's order."""
        assert isinstance(self.content, Pending)
        return views.in_memory_order(self.content.node, self.content.layout[1])

    def read(self, layout: Layout) -> Node:
        node = self.views.get(layout)
        if node is None:
            if len(self.views) >= _MOST_CACHED_VIEWS:
                self.views = {}
            node = self.views[layout] = self._view(*layout)
        return node

    def _view(self, sizes: Sizes, strides: Sizes, offset: int, dtype: torch.dtype) -> Node:
        content = self.checked_content()
        if content is None or 0 in sizes:
            return undefined(Shape(dtype, tuple(sizes)))
        if type(content) is Pending:
            node = content.node
            if node.shape.dtype is not dtype:
                self.trace.run("a tensor was viewed as another dtype")
                return self._view(sizes, strides, offset, dtype)
            steps = views.steps_between(node.shape, content.layout[1], sizes, strides, offset)
        else:
            # The offset stays out of the graph, so that walking through a data set compiles once.
            leaf = Leaf(Region(content, offset * dtype.itemsize), weakref.ref(self))
            source, steps = views.steps_from_memory(sizes, strides, dtype)
            node = Node(source, payload=leaf)
        for step in steps:
            node = Node(step, (node,))
        return node

    def is_filled_by(self, layout: Layout) -> bool:
        sizes, strides, _, dtype = layout
        return math.prod(sizes) * dtype.itemsize == self.nbytes and views.is_dense(sizes, strides)

    def write(self, layout: Layout, node: Node, trace: Any) -> None:
        sizes, strides, offset, dtype = layout
        if 0 in sizes:
            return
        part = None if self.is_filled_by(layout) else (node, layout)
        if part:
            whole = self.read(((self.nbytes // dtype.itemsize,), (1,), 0, dtype))
            node = views.write(whole, node, strides, offset)
            layout = node.shape.sizes, views.row_major(node.shape.sizes), 0, dtype
        self.replace(node, layout, trace)
        if part:
            self.content = Pending(node, layout, part)

    def data(self, reason: str) -> BackendData | None:
        """The storage's bytes, after running the ops that it waits for."""
        if isinstance(self.content, Pending):
            self.trace.run(reason)
        content = self.checked_content()
        assert not isinstance(content, Pending)
        return content


def undefined(shape: Shape) -> Node:
    return derived(aten.zeros.default, shape, (), shape.sizes)


def input_node(shape: Shape, leaf: Leaf) -> Node:
    return Node(signature_of("input", shape), payload=leaf)


def replace_with_input(node: Node, data: BackendData) -> None:
    """Makes a node that has been computed an input of whatever still reads it."""
    node.signature, node.operands = signature_of("input", node.shape), ()
    node.place, node.payload = NOWHERE, Leaf(Region(data, 0))


def give_address(handle: torch.UntypedStorage, storage: Storage) -> None:
    """Sizes PyTorch's own storage object, which must be empty, and ties ours to it."""
    global _next_address
    address = _next_address
    _next_address += (storage.nbytes // _ALIGNMENT + 1) * _ALIGNMENT
    dispatcher.set_memory(handle, address, the_device(), storage.nbytes)
    handle._tvmcast = storage  # type: ignore[attr-defined]


def storage_of(tensor: torch.Tensor) -> Storage:
    try:
        return tensor.untyped_storage()._tvmcast  # type: ignore[attr-defined]
    except NotImplementedError:
        # torch.func's wrappers have no storage of their own.
        handle = torch.func.debug_unwrap(tensor).untyped_storage()
        return handle._tvmcast  # type: ignore[attr-defined]
    except AttributeError:
        raise DeviceError("this tensor's memory does not belong to the tvm device") from None


def point_at(
    tensor: torch.Tensor, handle: torch.UntypedStorage, offset: int, sizes: Sizes, strides: Sizes
) -> None:
    """Makes `tensor` a view of a storage that is large enough, by changing only metadata."""
    _set_storage(tensor, handle, offset, sizes, strides)


class Factory:
    """Makes tensors of one layout, each with a storage of its own."""

    def __init__(self, layout: Layout) -> None:
        self.layout = sizes, strides, _, dtype = layout
        self._is_row_major = strides == views.row_major(sizes)
        self.nbytes = views.span(sizes, strides) * dtype.itemsize

    def create(self, node: Node | None = None, trace: Any = None) -> torch.Tensor:
        layout = sizes, strides, _, dtype = self.layout
        tensor, storage = dispatcher.create_tensor(sizes, dtype), Storage(self.nbytes)
        handle = tensor.untyped_storage()
        give_address(handle, storage)
        if not self._is_row_major:
            point_at(tensor, handle, 0, sizes, strides)
        if node is not None and self.nbytes:
            storage.content, storage.views[layout] = Pending(node, layout), node
            storage.trace = trace
            trace.add(storage)
        return tensor


def note_use(tensor: torch.Tensor) -> None:
    """Marks a parameter's storage as a weight, so that work on it alone is kept."""
    if issubclass(type(tensor), torch.nn.Parameter):
        storage_of(tensor).is_weight = True


def is_weight(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and storage_of(tensor).is_weight


def read(tensor: torch.Tensor) -> Node:
    storage = storage_of(tensor)
    if not storage.is_weight and type(tensor) is not torch.Tensor:
        note_use(tensor)
    node = storage.read(layout_of(tensor))
    return derived(aten.neg.default, node.shape, [node]) if tensor.is_neg() else node


def converted(node: Node, shape: Shape) -> Node:
    """`node`, broadcast and cast to `shape`."""
    if node.shape.dtype is not shape.dtype:
        cast = Shape(shape.dtype, node.shape.sizes)
        node = derived(torch.ops.prims.convert_element_type.default, cast, [node], shape.dtype)
    return views.expanded(node, shape.sizes)


def is_computable(*tensors: torch.Tensor) -> bool:
    dtypes = backend.current().dtypes
    return all(tensor.dtype in dtypes for tensor in tensors)
