"""Reads each op's name, module and source line from what tracing recorded."""

import functools
import re
from typing import Any

import torch

from tvmcast.compiler.frontends.torch.lowering import regions
from tvmcast.compiler.frontends.torch.lowering.decomposition import is_composite
from tvmcast.runtime.core.autocast_lists import CPU_RULES
from tvmcast.runtime.core.origin import Origin, is_users_file

ROOT = "tvmcast_root"
"""The name under which the model sits in the traced wrapper."""
WAS_IN_PLACE = "tvmcast_was_in_place"
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
# By a spelling that a function and its module class share.
_LISTED = {name.replace("_", ""): name for name in CPU_RULES if not name.startswith("_")}
# The names that users and autocast know these ops by.
_ALIASES = {
    "_grouped_mm": "grouped_mm",
    "_log_softmax": "log_softmax",
    "_native_batch_norm_legit_functional": "batch_norm",
    "_native_batch_norm_legit_no_training": "batch_norm",
    "_scaled_dot_product_flash_attention_for_cpu": "scaled_dot_product_attention",
    "_softmax": "softmax",
    "_to_copy": "to",
    "expert_matmul": "grouped_mm",
    "grouped_mm_fallback": "grouped_mm",
    "grouped_mm_fallback_backward": "grouped_mm",
    "native_dropout": "dropout",
    "native_group_norm": "group_norm",
    "nll_loss2d_forward": "nll_loss2d",
    "nll_loss_forward": "nll_loss",
}


def op_name(op: object) -> str:
    name = getattr(getattr(op, "overloadpacket", op), "__name__", "")
    return _ALIASES.get(name, name)


def is_transparent(op: Any) -> bool:
    """Autocast has no rule for such an op, and sees the ops that it is made of."""
    return is_composite(op) and op_name(op) not in CPU_RULES


def _was_in_place(node: torch.fx.Node, name: str) -> bool:
    sources = list(node.meta.get("from_node", ()))
    for source in sources:
        if source.target.startswith(f"aten.{name}_."):
            return True
        sources.extend(source.from_node)
    return WAS_IN_PLACE in node.meta


def _as_called(node: torch.fx.Node) -> str | None:
    """torch.compile hands over `linear` as `t` and `addmm`. They, and their backward ops, take the
    rule of the op that the model called."""
    calls = node.meta.get("source_fn_stack") or node.meta.get("fwd_source_fn_stack")
    called = calls[-1][1] if calls else ""
    name = called if isinstance(called, str) else getattr(called, "__name__", "")
    return _LISTED.get(name.replace("_", "").lower())


def _module_path(traced: str) -> str:
    """A module's path as `named_modules` spells it. Dynamo gives a Python expression."""
    if not traced.startswith(("L[", "G[")):
        return traced.removeprefix(ROOT).removeprefix(".")
    # Under a decorator of `forward`, the model is the first of `args`.
    words = re.findall(r"\w+", traced.replace("L['args'][0]", "L['self']"))[2:]
    return ".".join(word for word in words if word not in ("_modules", "_orig_mod"))


@functools.lru_cache(maxsize=4096)
def _place(stack_trace: str) -> tuple[str, int, bool]:
    """The model's innermost file and line, and whether any of its lines has autocast off."""
    own = [(file, int(line)) for file, line in _FRAME.findall(stack_trace) if is_users_file(file)]
    file, line = own[-1] if own else ("", 0)
    return file, line, any(regions.is_in_exempt_block(*frame) for frame in own)


def origin_of(node: torch.fx.Node) -> Origin:
    name = _as_called(node) or op_name(node.target)
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    module = _module_path([path for path, _ in stack.values()][-1]) if stack else ""
    file, line, is_in_exempt_block = _place(node.meta.get("stack_trace") or "")
    name += "_" * _was_in_place(node, name)
    return Origin(
        name, module, file, line, node.name, is_in_exempt_block or regions.is_marked(node)
    )


def inner_origin(outer: Origin, op: object, number: int) -> Origin:
    return outer._replace(op=op_name(op), node=f"{outer.node}.{number}")


def weight_name(node: torch.fx.Node) -> str:
    return node.name.replace(f"{ROOT}_", "", 1)
