"""Takes a forward and backward pass out of the pending graph, to be run as a graph of its own.

What surrounds a pass differs from one to the next: the first gradient is kept and later ones are
added, the optimizer's first step makes its state, and a total is logged now and then. Cut off from
all that, every pass of a model is the same graph.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from tvmcast.runtime.device.nodes import Node, in_order
from tvmcast.runtime.device.storage import Pending, Storage

aten = torch.ops.aten
_VIEWS = {aten.reshape.default, aten.permute.default, aten.expand.default, aten.slice.Tensor}


class Pass(NamedTuple):
    losses: Sequence[Node]
    serials: range
    """The serial numbers of the nodes that the backward pass recorded."""
    sums: frozenset[Node]
    """The ops that add to gradients of earlier passes."""


def sums_since(began: int, storages: Iterable[Storage]) -> frozenset[Node]:
    found = []
    for storage in storages:
        when, old = storage.history[-1] if storage.history else (0, None)
        is_older = old is not None and not (type(old) is Pending and old.node.serial > began)
        if when > began and is_older and type(storage.content) is Pending:
            found.append(storage.content.node)
    return frozenset(node for node in found if node.signature.op is aten.add.Tensor)


def _behind_views(node: Node) -> Node:
    while node.signature.op in _VIEWS:
        node = node.operands[0]
    return node


def results_of(one: Pass, storages: Iterable[Storage]) -> list[Node]:
    """The losses, and the values of the pass that other ops or live tensors need."""
    live = [storage.content.node for storage in storages if type(storage.content) is Pending]
    nodes = [node for node in in_order(live) if node.signature.op not in _VIEWS]
    ends = [node for node in nodes if node.serial in one.serials and node not in one.sums]
    inside = {node for node in in_order([*one.losses, *ends]) if node.payload is None}
    inside.update(
        [x for x in nodes if x.signature.op is operator.getitem and x.operands[0] in inside]
    )
    needed = [
        *one.losses,
        *live,
        *(x for node in nodes if node not in inside for x in node.operands),
    ]
    return sorted(inside.intersection(map(_behind_views, needed)), key=lambda node: node.serial)
