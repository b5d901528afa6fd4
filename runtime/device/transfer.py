"""Moves values between the host and the device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tvmcast.runtime.device import backend, trace, views
from tvmcast.runtime.device.backend import BackendData, Region
from tvmcast.runtime.device.nodes import Node, Shape
from tvmcast.runtime.device.storage import Factory, Leaf, input_node, is_computable, storage_of
from tvmcast.runtime.device.views import Layout, layout_of
from tvmcast.runtime.torch_compat import dispatcher


def viewed(raw: torch.Tensor, layout: Layout) -> torch.Tensor:
    sizes, strides, offset, dtype = layout
    view = torch.empty(0, dtype=dtype, device="cpu")
    return view.set_(raw.untyped_storage(), offset, sizes, strides)


@contextmanager
def on_host(tensor: torch.Tensor, reason: str) -> Iterator[torch.Tensor]:
    """A device tensor's values, to be read inside the block."""
    with trace.lock:
        data = storage_of(tensor).data(reason)
    if data is None or not tensor.numel():
        yield torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    else:
        yield dispatcher.with_conj_and_neg_of(
            viewed(backend.current().download(data), layout_of(tensor)), tensor
        )


def _uploaded(nbytes: int) -> tuple[BackendData, torch.Tensor]:
    trace.local.trace.note_upload(nbytes)
    return backend.current().upload(nbytes)


def host_node(source: torch.Tensor, shape: Shape) -> Node:
    """A graph input that has the current values of a host tensor."""
    data, raw = _uploaded(shape.numel * shape.dtype.itemsize)
    viewed(raw, (shape.sizes, views.row_major(shape.sizes), 0, shape.dtype)).copy_(source)
    return input_node(shape, Leaf(Region(data, 0)))


def fill_from_host(target: torch.Tensor, source: torch.Tensor) -> None:
    storage, layout = storage_of(target), layout_of(target)
    if not target.numel():
        return
    with trace.lock:
        is_whole = storage.is_filled_by(layout)
        is_plain = is_computable(target) and storage.nbytes % target.itemsize == 0
        if not is_whole and is_plain and not target.is_neg():
            node = host_node(source, Shape(target.dtype, tuple(target.shape)))
            storage.write(layout, node, trace.local.trace)
            return
        before = None if is_whole else storage.data("part of a tensor was written from the host")
        data, raw = _uploaded(storage.nbytes)
        if before is not None:
            raw.copy_(backend.current().download(before))
        dispatcher.with_conj_and_neg_of(viewed(raw, layout), target).copy_(source)
        storage.set_content(data)


def from_host(source: torch.Tensor) -> torch.Tensor:
    sizes, strides = tuple(source.shape), source.stride()
    with trace.lock:
        dense = strides if views.is_dense(sizes, strides) else views.row_major(sizes)
        tensor = Factory((sizes, dense, 0, source.dtype)).create()
    fill_from_host(tensor, source)
    return tensor
