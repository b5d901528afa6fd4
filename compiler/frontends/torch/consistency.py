"""Checks a lowered graph with symbolic sizes at the sizes that it was traced with.

Two sizes that must be equal can have different formulas, where PyTorch's shape rule never compares
them. A lowering that takes them to differ then builds a graph that is right for no sizes at all,
so one set of sizes is enough to expose it.
"""

import torch

from tvmcast.compiler.frontends.torch.lowering.driver import NotLowered
from tvmcast.passes.ir.graph import Graph, Node
from tvmcast.passes.ir.table import OPS, Fusion
from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.torch_compat import pytree
from tvmcast.runtime.torch_compat.tracing import detect_fake_mode


def _fits(node: Node, sizes: dict[str, int]) -> bool:
    if node.op == "reshape":
        return evaluate(node.numel, sizes) == evaluate(node.args[0].numel, sizes)
    if node.op != "broadcast" and OPS[node.op].fusion is not Fusion.ELEMENTWISE:
        return True
    return all(operand.rank in (0, node.rank) for operand in node.args) and all(
        theirs in (1, ours) or evaluate(theirs, sizes) == evaluate(ours, sizes)
        for operand in node.args
        for theirs, ours in zip(operand.shape, node.shape)
    )


def require_consistent_sizes(traced: torch.fx.Graph, graph: Graph) -> None:
    mode = detect_fake_mode(pytree.tree_leaves([node.meta.get("val") for node in traced.nodes]))
    hints = mode.shape_env.backed_var_to_val if mode and mode.shape_env else {}
    sizes = {symbol.name: int(value) for symbol, value in hints.items() if symbol.is_integer}
    for node in graph.nodes() if sizes else ():
        if not _fits(node, sizes):
            # A step of a decomposition is named after its op, with a suffix.
            origin = node.origin._replace(node=node.origin.node.partition(".")[0])
            raise NotLowered([(origin.op, "two of its sizes are not known to be equal", origin)])
