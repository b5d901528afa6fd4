"""Turns an exported graph into one in which no op writes to an operand.

PyTorch does that by tracing it again, which takes twice as long as the first trace. Most graphs
write only in the ways that `in_place` knows, and then need their conversions to be settled.
"""

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tvmcast.compiler.frontends.torch.capture.control_flow import require_own_writes
from tvmcast.compiler.frontends.torch.capture.in_place import NEW_VALUE_OF, planned_rewrite
from tvmcast.compiler.frontends.torch.lowering import control, regions
from tvmcast.compiler.frontends.torch.lowering.decomposition import is_composite
from tvmcast.compiler.frontends.torch.lowering.table import LOWERINGS
from tvmcast.runtime.torch_compat import HigherOrderOperator, OpOverload, declaration, storage_id
from tvmcast.runtime.torch_compat.tracing import enter_autocast, exit_autocast

aten = torch.ops.aten
_CONVERSIONS = {aten.to, aten.contiguous, aten.detach_}
_READ_MEMORY = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter}


def _keep_explicit_casts(graph: torch.fx.Graph) -> None:
    """`x.float()` does nothing in a float32 trace, but does once autocast has narrowed `x`."""

    def storage(node: object) -> int | None:
        value = node.meta.get("val") if isinstance(node, Node) else None
        return storage_id(value) if isinstance(value, torch.Tensor) else None

    calls = [node for node in graph.nodes if isinstance(node.target, OpOverload)]
    written = {storage(node) for node in calls if declaration(node.target).is_mutable}
    for node in calls:
        is_cast = node.target is aten.to.dtype and node.meta["val"].dtype is torch.float32
        if is_cast and storage(node) not in written:
            _make_cast(node)


def _make_cast(node: Node) -> None:
    node.target, node.args = aten._to_copy.default, node.args[:1]
    node.kwargs = {"dtype": node.meta["val"].dtype}


def _is_norm_in_inference(node: Node) -> bool:
    return node.target is aten.batch_norm.default and node.args[5] is False


def _needs_tracing(node: Node) -> bool:
    op = node.target
    if op in control.MARKERS:
        return False
    if op is enter_autocast:
        return bool(node.args[2])
    if not isinstance(op, OpOverload):
        # The ends of a transform such as `vmap` are functions of functorch's.
        is_transform = "functorch" in (getattr(op, "__module__", None) or "")
        is_nested = is_transform or isinstance(op, HigherOrderOperator)
        return is_nested or node.op in ("get_attr", "call_module")
    if (op.namespace != "aten" and op not in LOWERINGS) or op.overloadpacket in _READ_MEMORY:
        return True
    if op.overloadpacket in _CONVERSIONS or _is_norm_in_inference(node):
        return False
    may_write = torch.Tag.maybe_aliasing_or_mutating in op.tags
    return may_write or (op.is_view and is_composite(op) and op not in LOWERINGS)


def _settle(graph: torch.fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if node.target in (enter_autocast, exit_autocast):
            graph.erase_node(node)
        elif getattr(node.target, "overloadpacket", None) in _CONVERSIONS:
            source = node.all_input_nodes[0]
            made, given = node.meta["val"], source.meta["val"]
            if (made.dtype, made.device) == (given.dtype, given.device):
                node.replace_all_uses_with(source)
                graph.erase_node(node)
            else:
                _make_cast(node)
    graph.eliminate_dead_code(lambda node: node.is_impure() or NEW_VALUE_OF in node.meta)


def functional(program: ExportedProgram) -> ExportedProgram:
    """It may edit the graph that it is given."""
    regions.inline(program.graph_module)
    require_own_writes(program.graph)
    _keep_explicit_casts(program.graph)
    regions.mark(program.graph_module)
    inputs = {name for name in program.graph_signature.user_inputs if isinstance(name, str)}
    rewrite = not any(map(_needs_tracing, program.graph.nodes)) and planned_rewrite(
        program.graph, inputs
    )
    if not rewrite:
        program.graph_module.recompile()
        return program.run_decompositions({})
    rewrite()
    _settle(program.graph)
    return program
