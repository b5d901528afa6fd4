"""The ops that one call of a PyTorch function added to a trace, in a form to add again."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.immutable_collections import immutable_list

from tvmcast.runtime.torch_compat import OpOverload, declaration, storage_id
from tvmcast.runtime.torch_compat.tracer import Metadata

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CONSTANTS = {int, bool, str, type(None), type(...)}
_SETTINGS = {torch.dtype, torch.device, torch.layout, torch.memory_format}


class Unrepeatable(Exception):
    """The call has to be traced each time."""


def expressions(sizes: Sequence[Any]) -> list[Hashable]:
    return [x if isinstance(x, int) else x.node.expr for x in sizes]


def metadata_key(tensor: torch.Tensor) -> Hashable:
    if not (metadata := Metadata.of(tensor)):
        raise Unrepeatable
    shape, strides, offset, *rest = metadata
    return *expressions((*shape, *strides, offset)), *rest


def call_key(
    value: Any, operands: list[torch.Tensor], tensor_key: Callable[[torch.Tensor], Hashable]
) -> Hashable:
    """Equal for arguments that no op can tell apart. Adds each new tensor to `operands`."""
    kind: Any = type(value)
    if kind in _CONSTANTS or kind in _SETTINGS:
        return kind, value
    if isinstance(value, torch.Tensor):
        at = next((at for at, x in enumerate(operands) if x is value), len(operands))
        operands[at : at + 1] = [value]
        return tensor_key(value), at
    if kind in (tuple, list, torch.Size, immutable_list):
        return kind, *[call_key(item, operands, tensor_key) for item in value]
    if kind is slice:
        return kind, call_key((value.start, value.stop, value.step), operands, tensor_key)
    if kind is float or kind in SYMBOLIC:
        # As text, 0.0 is not -0.0.
        return kind, repr(value) if kind is float else value.node.expr
    raise Unrepeatable


class Step(NamedTuple):
    """A node as it was first traced. Export's passes go on to edit the node itself."""

    node: Node
    target: Any
    arguments: Any
    value: object


class Result(NamedTuple):
    node: Node
    metadata: Metadata
    operand: int | None
    """The one whose memory it is in, if any."""
    is_operand: bool
    nbytes: Any
    """Of its memory."""


class Recipe(NamedTuple):
    operands: list[Node]
    sizes: list[Node]
    """The other nodes that the steps read."""
    steps: list[Step]
    results: list[Result]
    container: type | None
    """What the results come in, unless there is just one."""
    written: list[int]
    """The operands that it changes in place."""


@functools.cache
def changes_metadata(op: OpOverload) -> bool:
    return torch.Tag.inplace_view in op.tags or any(x.is_out for x in declaration(op).arguments)


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), SYMBOLIC)


def _steps(nodes: Sequence[Node]) -> list[Step]:
    """Those of `nodes` that compute no size, if tracing them again would change nothing else."""
    kept = [node for node in nodes if not _is_size(node)]
    if not kept or any("unbacked_bindings" in node.meta for node in nodes):
        raise Unrepeatable
    for op in (node.target for node in kept if node.target is not operator.getitem):
        if not isinstance(op, OpOverload) or op.namespace != "aten" or changes_metadata(op):
            raise Unrepeatable
        # Values inside a call are not made again, so they would not show which memory they share.
        may_alias = declaration(op).is_mutable or op.overloadpacket is torch.ops.aten.to
        if may_alias and sum(node.meta.get("val") is not None for node in kept) > 1:
            raise Unrepeatable
    return [
        Step(node, node.target, (node.args, node.kwargs), node.meta.get("val")) for node in kept
    ]


def _result(tensor: torch.Tensor, node: Node, operands: Sequence[torch.Tensor]) -> Result:
    metadata = Metadata.of(tensor)
    owners = [
        at for at, x in enumerate(operands) if metadata and storage_id(x) == storage_id(tensor)
    ]
    if not metadata or owners[1:] or any(operands[at].dtype != tensor.dtype for at in owners):
        raise Unrepeatable
    is_operand, nbytes = any(x is tensor for x in operands), tensor.untyped_storage().nbytes()
    return Result(node, metadata, owners[0] if owners else None, is_operand, nbytes)


def recipe_of(
    operands: Sequence[tuple[torch.Tensor, Node]],
    added: Sequence[Node],
    returned: Sequence[tuple[torch.Tensor, Node]],
    container: type | None,
    written: list[int],
) -> Recipe:
    """From each operand with its node before the call, and each result with its node after."""
    steps, tensors, nodes = _steps(added), [x for x, _ in operands], [node for _, node in operands]
    made = {step.node for step in steps}
    read = {arg: None for step in steps for arg in step.node.all_input_nodes}
    sizes = [node for node in read if node not in made and node not in nodes]
    results = [_result(x, node, tensors) for x, node in returned]
    fresh = [storage_id(x) for (x, _), result in zip(returned, results) if result.operand is None]
    is_distinct = len(set(nodes)) == len(nodes) and len(set(fresh)) == len(fresh)
    is_whole = all(map(_is_size, sizes)) and made.issuperset(result.node for result in results)
    if not (results and is_distinct and is_whole):
        raise Unrepeatable
    return Recipe(nodes, sizes, steps, results, container, written)
