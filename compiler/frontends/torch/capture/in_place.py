"""Rewrites the common in-place ops of a graph as ops that give a new value.

A write through a view is scattered back to the tensor that owns the memory, and a view that is
read after a write is taken again. Every new node has the metadata of an old one, so no sizes are
worked out.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from tvmcast.compiler.frontends.torch.capture.repeats import REPEATS
from tvmcast.compiler.frontends.torch.lowering.origins import WAS_IN_PLACE
from tvmcast.runtime.torch_compat import OpOverload, declaration, storage_id

aten = torch.ops.aten
NEW_VALUE_OF = "tvmcast_new_value_of"
"""In a node's `meta`, the input that it is the last value of. No signature lists these."""
_ARITHMETIC = "add_ sub_ mul_ div_ clamp_ clamp_min_ relu_ hardtanh_ hardswish_ silu_"
_PLACING = "copy_ fill_ zero_ masked_fill_ index_put_ index_copy_ index_add_ scatter_ scatter_add_"
_SAME = {aten.alias, aten.detach, aten.detach_, aten.contiguous, aten.to, aten.type_as}
_RESHAPES = {aten.view, aten.reshape, aten.flatten, aten.unflatten, aten.squeeze, aten.unsqueeze}
_SCATTERS = {aten.slice: aten.slice_scatter.default, aten.select: aten.select_scatter.default}
_INVERTIBLE = {*_SAME, *_RESHAPES, *_SCATTERS, aten.transpose, aten.permute}


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _storage(node: Node) -> int | None:
    value = node.meta.get("val")
    if isinstance(value, list | tuple) and value and getattr(node.target, "is_view", False):
        value = value[0]
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return storage_id(value)
    return None


def _writes(node: Node) -> bool:
    is_detach = _packet(node) is aten.detach_
    return (
        isinstance(op := node.target, OpOverload) and declaration(op).is_mutable and not is_detach
    )


def _storages(graph: Graph) -> dict[Node, object]:
    """Something for each node that is equal if, and only if, two share their memory."""
    found, firsts = dict[Node, object](), dict[int, Node]()
    for node in graph.nodes:
        first = firsts.setdefault(id(node.meta.get("val")), node)
        found[node] = _storage(node) or node
        if first is not node and REPEATS in node.meta:
            # Inside a repeated call, a node has the value that it had in the first one.
            is_view = any(found[x] == found[first] for x in first.all_input_nodes[:1])
            found[node] = found[node.all_input_nodes[0]] if is_view else node
    return found


def _out_of_place(node: Node) -> Any:
    name, _, overload = node.target.__name__.partition(".")  # type: ignore[union-attr]
    dtypes = {x.meta["val"].dtype for x in node.all_input_nodes if _storage(x)}
    # With another dtype among its operands, the other form would round elsewhere.
    is_known = name in _PLACING.split() or (name in _ARITHMETIC.split() and len(dtypes) == 1)
    is_real = not any(dtype.is_complex for dtype in dtypes)
    return getattr(getattr(aten, name[:-1]), overload, None) if is_known and is_real else None


class _Memory:
    """The nodes of one graph, by which of them is a view of which."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.writers = graph, list(filter(_writes, graph.nodes))
        self._storages = storages = _storages(graph)
        operands = ((x, x.args[0]) for x in graph.nodes if x.args and isinstance(x.args[0], Node))
        self.parents = {x: first for x, first in operands if storages[x] == storages[first]}
        self.owners: dict[Node, Node] = {}
        for node in graph.nodes:
            self.owners[node] = self.owners[self.parents[node]] if node in self.parents else node
        self.latest: dict[Node, Node] = {}
        """The value of each owner that has been written."""
        self._since: set[Node] = set()
        """The views that were taken since their owner's last write."""

    def _can_write_through(self, node: Node) -> bool:
        if node not in self.parents:
            return True
        parent, is_known = self.parents[node], _writes(node) or _packet(node) in _INVERTIBLE
        is_known = is_known and node.meta["val"].dtype is parent.meta["val"].dtype
        return is_known and self._can_write_through(parent)

    def is_understood(self, inputs: set[str]) -> bool:
        storages = self._storages
        owners = {storages[node]: self.owners[node] for node in self.writers}
        return (
            all(x in self.parents and _out_of_place(x) for x in self.writers)
            and all(map(self._can_write_through, self.writers))
            and all(x.op == "call_function" or x.name in inputs for x in owners.values())
            and all(owners.get(storages[x], owner) is owner for x, owner in self.owners.items())
        )

    def _new(self, place: Node, like: Node, target: Callable[..., Any], *args: Any) -> Node:
        node = self.graph.call_function(target, args)
        node.meta = {**place.meta, "val": like.meta["val"]}
        return node

    def _current(self, node: Node) -> Node:
        """What `node`'s tensor holds by now."""
        if self.owners[node] not in self.latest or node in self._since:
            return node
        if node not in self.parents:
            return self.latest[node]
        parent = self._current(self.parents[node])
        if node in self.writers:
            return parent
        view = self.graph.node_copy(node)
        view.update_arg(0, parent)
        return view

    def _store(self, writer: Node, view: Node, value: Node) -> None:
        """Gives `view` this value, and its owner the value that follows."""
        while parent := self.parents.get(view):
            if (packet := _packet(view)) in _SCATTERS:
                operands = self._current(parent), value, *view.args[1:]
                value = self._new(writer, parent, _SCATTERS[packet], *operands)
                value.kwargs = view.kwargs
            elif packet is aten.transpose:
                value = self._new(writer, parent, aten.transpose.int, value, *view.args[1:])
            elif packet is aten.permute:
                axes: Any = view.args[1]
                back = sorted(range(len(axes)), key=lambda at: axes[at] % len(axes))
                value = self._new(writer, parent, aten.permute.default, value, back)
            elif packet in _RESHAPES:
                value = self._new(writer, parent, aten.reshape_as.default, value, parent)
            view = parent
        self.latest[view] = value
        self._since = {node for node in self._since if self.owners[node] is not view}

    def rewrite(self) -> None:
        for node in self.owners:
            with self.graph.inserting_before(node):
                for source in node.all_input_nodes:
                    node.replace_input_with(source, self._current(source))
            if _writes(node):
                node.target, node.meta[WAS_IN_PLACE] = _out_of_place(node), True
                with self.graph.inserting_before(node.next):
                    self._store(node, self.parents[node], node)
            if node in self.parents and self.owners[node] in self.latest:
                self._since.add(node)
        for owner, value in self.latest.items():
            if owner.op == "placeholder":
                value.meta[NEW_VALUE_OF] = owner


def planned_rewrite(graph: Graph, inputs: set[str]) -> Callable[[], None] | None:
    """What rewrites every in-place op, or None if one is left to PyTorch."""
    if not any(map(_writes, graph.nodes)):
        return lambda: None
    memory = _Memory(graph)
    return memory.rewrite if memory.is_understood(inputs) else None
