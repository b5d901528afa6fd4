"""Cuts an ATen graph into the runs that compile, and the ops between them that do not."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from tvmcast.compiler.build import lowered
from tvmcast.compiler.frontends.torch.lowering import control
from tvmcast.compiler.frontends.torch.lowering.driver import NotLowered
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.device import views
from tvmcast.runtime.device.backend import Computation
from tvmcast.runtime.torch_compat import OperatorBase, OpOverload, declaration, pytree
from tvmcast.runtime.torch_compat.naming import device_name

aten = torch.ops.aten
_READS = (aten._local_scalar_dense.default, aten.item.default)


@dataclass(frozen=True)
class Segment:
    """A graph of its own, whose operands and results are dense in the axis orders given."""

    graph: torch.fx.Graph
    operands: Mapping[Node, tuple[Node, Sequence[int]]]
    """For each value that it takes from the whole graph: its placeholder, and the order."""
    results: Mapping[Node, tuple[Node, Sequence[int]]]


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _is_body(node: Node) -> bool:
    return node.op == "get_attr" and isinstance(control.attribute(node), torch.fx.GraphModule)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def is_op(node: Node) -> bool:
    """Whether the node works on tensors, and not just on sizes."""
    if node.target is operator.getitem:
        return is_op(node.all_input_nodes[0])
    is_call = isinstance(node.target, OperatorBase)
    return is_call and not str(node.target).startswith(("aten.sym_", "aten._assert_scalar"))


def _obstacle(node: Node, allows_gpu: bool) -> str | None:
    """What rules a node out before lowering is tried."""
    # AOTAutograd leaves it out for a checkpointed random op.
    if any("val" not in x.meta and not _is_body(x) for x in node.all_input_nodes):
        return "the shape of an operand was not traced"
    found = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
    for value in pytree.tree_leaves(found):
        if isinstance(value, torch.Tensor):
            if str(value.dtype.to_real()).removeprefix("torch.") not in ITEMSIZE:
                return f"the dtype {value.dtype} is not supported"
            places = ("cpu", device_name(), *["cuda"] * allows_gpu)
            if value.device.type not in places or value.layout is not torch.strided:
                return f"it is not on a dense tensor on one of the devices {', '.join(places)}"
    if control.is_control(node):
        is_read = (x.users and not _is_tensor(x) for x in node.users)
        return "it returns a Python number" if any(is_read) else None
    if not isinstance(node.target, OpOverload):
        return "it has no lowering"
    if declaration(node.target).is_mutable:
        return "it writes to an operand"
    return None


def _memory_order(value: torch.Tensor) -> Sequence[int]:
    def hints(sizes: Sequence[int | torch.SymInt]) -> tuple[int, ...]:
        return tuple(n if isinstance(n, int) else n.node.hint or 2 for n in sizes)

    sizes, strides = hints(value.shape), hints(value.stride())
    is_dense = views.is_dense(sizes, strides)
    return views.memory_order(sizes, strides) if is_dense else tuple(range(value.ndim))


def _permuted(graph: torch.fx.Graph, node: Node, value: torch.Tensor, order: Sequence[int]) -> Node:
    """`node.permute(order)`, which is `value`."""
    if list(order) == sorted(order):
        return node
    permuted = graph.call_function(aten.permute.default, (node, list(order)))
    permuted.meta["val"] = value
    return permuted


def _converted(graph: torch.fx.Graph, op: OpOverload, node: Node, value: torch.Tensor) -> Node:
    converted = graph.call_function(op, (node,))
    converted.meta["val"] = value
    return converted


def _pairs(value: torch.Tensor) -> torch.Tensor:
    """A complex tensor enters and leaves a segment with its two parts as a last axis."""
    return value.new_empty((*value.shape, 2), dtype=value.dtype.to_real())


def _segment(members: Sequence[Node], wanted: Sequence[Node]) -> Segment:
    graph, copies = torch.fx.Graph(), {}
    operands: dict[Node, tuple[Node, Sequence[int]]] = {}

    def copy_of(node: Node) -> Node:
        if node not in copies and _is_body(node):
            copies[node] = graph.node_copy(node)
        if node not in copies:
            value = node.meta.get("val")
            copies[node] = placeholder = graph.placeholder(node.name)
            placeholder.meta["val"] = value
            if isinstance(value, torch.Tensor):
                order = _memory_order(value)
                placeholder.meta["val"] = stored = value.permute(list(order))
                if value.is_complex():
                    placeholder.meta["val"] = _pairs(stored)
                    copies[node] = _converted(
                        graph, aten.view_as_complex.default, placeholder, stored
                    )
                undo = sorted(range(value.ndim), key=order.__getitem__)
                copies[node] = _permuted(graph, copies[node], value, undo)
                operands[node] = placeholder, order
        return copies[node]

    for node in members:
        copies[node] = graph.node_copy(node, copy_of)
        copies[node].meta["source"] = node
    results = {}
    for node in wanted:
        value, order = node.meta["val"], _memory_order(node.meta["val"])
        stored = value.permute(list(order))
        result = _permuted(graph, copies[node], stored, order)
        if value.is_complex():
            result = _converted(graph, aten.view_as_real.default, result, _pairs(stored))
        results[node] = result, order
    return Segment(graph, operands, results)


def _cut(graph: torch.fx.Graph, left_out: Mapping[Node, str]) -> list[Segment | Node]:
    runs: list[list[Node] | Node] = []
    run_of: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if node.target is operator.getitem and node.args[0] in run_of:
            run_of[node] = run_of[node.args[0]]
            run_of[node].append(node)
        elif node in left_out:
            runs.append(node)
        elif is_op(node) and node.target is not operator.getitem:
            if not runs or not isinstance(runs[-1], list):
                runs.append([])
            assert isinstance(runs[-1], list)
            run_of[node] = runs[-1]
            run_of[node].append(node)

    steps: list[Segment | Node] = []
    for run in runs:
        if isinstance(run, Node):
            steps.append(run)
            continue
        # A view that is needed outside costs nothing there, and would be a copy here.
        wanted: dict[Node, None] = {}
        for node in run:
            if any(run_of.get(user) is not run and not _asks_size(user) for user in node.users):
                while run_of.get(node) is run and is_view(node):
                    node = node.all_input_nodes[0]
                if run_of.get(node) is run and _is_tensor(node):
                    wanted[node] = None
        if not all(map(is_view, run)):
            steps.append(_segment(run, list(wanted)))
    return steps


def _asks_size(node: Node) -> bool:
    return str(node.target).startswith("aten.sym_")


def partition(
    graph: torch.fx.Graph, allows_gpu: bool
) -> tuple[list[Segment | Node], dict[Node, str]]:
    """The steps in order, and for each op that PyTorch must run, the reason.

    Sizes, and views of what the steps give, are in neither: they are found when they are needed.
    """
    calls = [node for node in graph.nodes if is_op(node) and node.target is not operator.getitem]
    left_out = {node: reason for node in calls if (reason := _obstacle(node, allows_gpu))}
    for node in calls:
        if node.target in _READS and any(user.op == "output" for user in node.users):
            left_out[node] = "it returns a Python number"
    while True:
        steps, known = _cut(graph, left_out), len(left_out)
        for segment in (step for step in steps if isinstance(step, Segment)):
            inputs, outputs = (
                [n for n, _ in x.values()] for x in (segment.operands, segment.results)
            )
            try:
                lowered(Computation(segment.graph, inputs, [], outputs))
            except NotLowered as error:
                left_out.update(_to_blame(segment, error.reasons))
        if len(left_out) == known:
            return steps, left_out


def _to_blame(segment: Segment, reasons: Mapping[str, str]) -> dict[Node, str]:
    blamed = {}
    for node in segment.graph.nodes:
        if "source" in node.meta and node.target is not operator.getitem:
            causes = (
                reasons.get(x.name)
                for x in (node, *node.all_input_nodes)
                if x is node or x.op == "placeholder"
            )
            if cause := next(filter(None, causes), None):
                blamed[node.meta["source"]] = cause
    return blamed
