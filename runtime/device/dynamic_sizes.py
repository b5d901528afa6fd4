"""Predicts which sizes of a graph will vary, before it has been seen with other sizes."""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from tvmcast.runtime.device.backend import BackendData
from tvmcast.runtime.device.nodes import Node
from tvmcast.runtime.device.storage import Leaf, Pending, Storage, storage_of

Kind = tuple[torch.dtype, int]
"""A dtype and a rank."""


@dataclass
class ShapeHistory:
    """The input shapes of a model's training steps, shared by all of that model's graphs."""

    first_sizes: dict[tuple[Kind, int], set[int]] = field(default_factory=dict)
    varying_axes: dict[Kind, set[int]] = field(default_factory=lambda: defaultdict(set))
    accumulates: bool = False
    """Whether a backward pass has added to earlier gradients."""


_marked_sizes: weakref.WeakKeyDictionary[BackendData, Sequence[int]] = weakref.WeakKeyDictionary()
_histories: weakref.WeakKeyDictionary[Storage, ShapeHistory] = weakref.WeakKeyDictionary()


def mark(data: BackendData, sizes: Sequence[int]) -> None:
    _marked_sizes[data] = sizes


def mark_batch(tensor: torch.Tensor) -> None:
    """Marks an uploaded batch's first axis as dynamic, and its second unless it holds floats."""
    content = storage_of(tensor).content
    if tensor.ndim and content is not None and not isinstance(content, Pending | Exception):
        mark(content, tensor.shape[: 1 if tensor.is_floating_point() else 2])


def _split(nodes: Iterable[Node]) -> tuple[list[Storage], list[Node]]:
    """The parameters among the leaves, and the other tensors."""
    leaves = [node for node in nodes if type(node.payload) is Leaf]
    owners = [node.payload.owner() for node in leaves if node.payload.is_parameter]
    return owners, [node for node in leaves if not node.payload.is_parameter]


def _kind(node: Node) -> Kind:
    return node.shape.dtype, len(node.shape.sizes)


def record_inputs(forward: Iterable[Node]) -> ShapeHistory:
    """Adds a training step's input shapes to its model's history, and returns that."""
    parameters, inputs = _split(forward)
    history = _histories.setdefault(parameters[0], ShapeHistory()) if parameters else ShapeHistory()
    current: dict[tuple[Kind, int], set[int]] = defaultdict(set)
    for node in inputs:
        for axis, size in enumerate(node.shape.sizes):
            current[_kind(node), axis].add(size)
            if size in _marked_sizes.get(node.payload.region.data, ()):
                history.varying_axes[_kind(node)].add(axis)
    for (kind, axis), sizes in current.items():
        if not sizes <= history.first_sizes.setdefault((kind, axis), sizes):
            history.varying_axes[kind] |= {0, axis}
    return history


def candidates(nodes: Sequence[Node], seen_extents: Sequence[Sequence[int]]) -> set[int]:
    """The current values of the sizes that may vary. If a length does, the batch size may too."""
    parameters, inputs = _split(nodes)
    history = next((_histories[x] for x in parameters if x in _histories), ShapeHistory())
    changed = {values[-1] for values in zip(*seen_extents) if len(set(values)) > 1}
    found: set[int] = set()
    for node in inputs:
        sizes = node.shape.sizes
        found.update(_marked_sizes.get(node.payload.region.data, ()))
        found.update(sizes[axis] for axis in history.varying_axes.get(_kind(node), ()))
        found.update(sizes[:1] if changed.intersection(sizes) else ())
    return found - {0, 1}
