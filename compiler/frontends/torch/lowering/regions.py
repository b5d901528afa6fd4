"""Finds the ops around which the model itself turns autocast off, as rotary embeddings do."""

import ast
import copy
import functools
import itertools
import linecache

import torch

from tvmcast.runtime.torch_compat import HigherOrderOperator
from tvmcast.runtime.torch_compat.tracing import enter_autocast, exit_autocast

_MARK = "tvmcast_exempt"
_TOP = ("class ", "def ")
_SETTINGS = {"wrap_with_autocast": 4, "wrap_with_set_grad_enabled": 1}
"""How many arguments come before the body."""


def inline(module: torch.fx.GraphModule) -> None:
    """Export moves each autocast or no_grad block into a subgraph, whose ops would lose their
    module and line. This puts them back."""
    graph = module.graph
    for node in list(graph.nodes):
        name = node.target.name() if isinstance(node.target, HigherOrderOperator) else ""
        if name not in _SETTINGS:
            continue
        settings, (attribute, *operands) = (
            node.args[: _SETTINGS[name]],
            node.args[_SETTINGS[name] :],
        )
        inline(body := copy.deepcopy(getattr(module, attribute.target)))
        if body.graph.find_nodes(op="get_attr"):
            continue
        with graph.inserting_before(node):
            region = graph.call_function(enter_autocast, settings) if "autocast" in name else None
            results = graph.graph_copy(
                body.graph, dict(zip(body.graph.find_nodes(op="placeholder"), operands))
            )
            if region:
                graph.call_function(exit_autocast, (region,))
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])  # type: ignore[index]
            graph.erase_node(user)
        graph.erase_node(node)
        graph.erase_node(attribute)


def mark(module: torch.fx.GraphModule, is_exempt: bool = False) -> None:
    """Notes it on each node, in the one part of `meta` that survives PyTorch's later passes."""
    regions = [is_exempt]
    for node in module.graph.nodes:
        if node.target is enter_autocast:
            regions.append(not node.args[2])
        elif node.target is exit_autocast and len(regions) > 1:
            regions.pop()
        elif node.op == "get_attr":
            if isinstance(body := getattr(module, node.target, None), torch.fx.GraphModule):
                mark(body, regions[-1])
        elif regions[-1]:
            node.meta["custom"] = {**node.meta.get("custom", {}), _MARK: True}


@functools.lru_cache(maxsize=256)
def _exempt_lines(source: str) -> list[range]:
    def turns_autocast_off(manager: ast.expr) -> bool:
        if not isinstance(manager, ast.Call) or "autocast" not in ast.unparse(manager.func):
            return False
        return any(ast.unparse(keyword) == "enabled=False" for keyword in manager.keywords)

    try:
        blocks = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.With)]
    except SyntaxError:
        return []
    return [
        range(block.body[0].lineno, (block.end_lineno or 0) + 1)
        for block in blocks
        if any(turns_autocast_off(item.context_expr) for item in block.items)
    ]


@functools.lru_cache(maxsize=4096)
def is_in_exempt_block(file: str, line: int) -> bool:
    """Whether a `with` statement around this line turns autocast off.

    Hugging Face's `maybe_autocast` does nothing while autocast is off, as it is in a trace.
    """
    lines = linecache.getlines(file)
    # Parsing a library's long file is slow, so first look for the word in the outermost definition.
    above = itertools.takewhile(lambda text: not text.startswith(_TOP), reversed(lines[:line]))
    is_worth_parsing = any("autocast" in text for text in above)
    return is_worth_parsing and any(line in block for block in _exempt_lines("".join(lines)))


def is_marked(node: torch.fx.Node) -> bool:
    return bool(node.meta.get("custom", {}).get(_MARK))
