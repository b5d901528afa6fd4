"""Turns an exported graph into one in which no op writes to an operand.

PyTorch does that by tracing it again, which takes twice as long as the first trace. Most graphs
write nothing, and only need their ops that may give a view to be settled.
"""

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tvmcast.compiler.frontends.torch.capture.control_flow import require_own_writes
from tvmcast.compiler.frontends.torch.lowering import control, regions
from tvmcast.compiler.frontends.torch.lowering.decomposition import is_composite
from tvmcast.compiler.frontends.torch.lowering.origins import WAS_IN_PLACE
from tvmcast.compiler.frontends.torch.lowering.table import LOWERINGS
from tvmcast.runtime.torch_compat import HigherOrderOperator, OpOverload, declaration, storage_id
from tvmcast.runtime.torch_compat.tracing import enter_autocast, exit_autocast

aten = torch.ops.aten
_WRITES_INPUT = "tvmcast_writes_input"
_CONVERSIONS = {aten.to, aten.contiguous, aten.detach_}
_READ_MEMORY = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter}
_LAYERS = {aten.conv2d.default, aten.linear.default}
_OUT_OF_PLACE = {
    aten.add_.Tensor: aten.add.Tensor,
    aten.relu_.default: aten.relu.default,
    aten.hardtanh_.default: aten.hardtanh.default,
    aten.hardswish_.default: aten.hardswish.default,
    aten.silu_.default: aten.silu.default,
}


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


def _is_cache_update(node: Node, inputs: set[str]) -> bool:
    """Whether it writes rows into an input that nothing else has touched."""
    if node.target is not aten.index_copy_.default:
        return False
    base = node.all_input_nodes[0]
    readers = [user for user in base.users if not str(user.target).startswith("aten.sym_")]
    return base.name in inputs and readers == [node] and node.args.count(base) == 1


def _is_norm_in_inference(node: Node) -> bool:
    return node.target is aten.batch_norm.default and node.args[5] is False


def _is_fresh(node: Node) -> bool:
    """Whether its result shares memory with nothing."""
    return node.target in (*_LAYERS, *_OUT_OF_PLACE.values()) or _is_norm_in_inference(node)


def _drop_unseen_writes(graph: torch.fx.Graph) -> None:
    """`x += y` and `relu_(x)` need not write if nothing else reads `x`."""
    for node in graph.nodes:
        if node.target in _OUT_OF_PLACE:
            written = node.args[0]
            dtypes = {getattr(x.meta["val"], "dtype", None) for x in node.all_input_nodes}
            if _is_fresh(written) and len(written.users) == 1 and dtypes == {torch.float32}:
                node.target, node.meta[WAS_IN_PLACE] = _OUT_OF_PLACE[node.target], True


def _needs_tracing(node: Node, inputs: set[str]) -> bool:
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
    if op.namespace != "aten" or op.overloadpacket in _READ_MEMORY:
        return True
    if (
        op.overloadpacket in _CONVERSIONS
        or _is_cache_update(node, inputs)
        or _is_norm_in_inference(node)
    ):
        return False
    may_write = declaration(op).is_mutable or torch.Tag.maybe_aliasing_or_mutating in op.tags
    return may_write or (op.is_view and is_composite(op) and op not in LOWERINGS)


def _settle(graph: torch.fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if node.target in (enter_autocast, exit_autocast):
            graph.erase_node(node)
        elif getattr(node.target, "overloadpacket", None) in _CONVERSIONS:
            source = node.all_input_nodes[0]
            if node.meta["val"].dtype is source.meta["val"].dtype:
                node.replace_all_uses_with(source)
                graph.erase_node(node)
            else:
                _make_cast(node)
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=aten.index_copy_.default):
        node.meta[_WRITES_INPUT] = True
    for node in written_rows(graph):
        node.target = aten.index_copy.default


def written_rows(graph: torch.fx.Graph) -> list[Node]:
    """Ops whose result is the new value of their first operand, which no signature lists."""
    return [node for node in graph.nodes if _WRITES_INPUT in node.meta]


def functional(program: ExportedProgram) -> ExportedProgram:
    """It may edit the graph that it is given."""
    regions.inline(program.graph_module)
    require_own_writes(program.graph)
    _keep_explicit_casts(program.graph)
    _drop_unseen_writes(program.graph)
    regions.mark(program.graph_module)
    inputs = {name for name in program.graph_signature.user_inputs if isinstance(name, str)}
    if any(_needs_tracing(node, inputs) for node in program.graph.nodes):
        program.graph_module.recompile()
        return program.run_decompositions({})
    _settle(program.graph)
    return program
