"""What the host can tell about a pending tensor of integers, without running the graph.

It only serves `checks.py`. No result is ever taken from here.
"""

import math
import operator
from typing import Any

import torch

from tvmcast.runtime.device import backend
from tvmcast.runtime.device.nodes import Node
from tvmcast.runtime.device.schemas import schema_of
from tvmcast.runtime.device.storage import Leaf

aten = torch.ops.aten
_MOST_OPS = 64
_MOST_ELEMENTS = 1 << 23
_KEEP_ALL = {aten.reshape.default, aten.permute.default, aten.expand.default, aten.clone.default}
_GIVE_POSITIONS = {"argmax", "argmin", "argsort", "multinomial"}
_GIVE_VALUES_AND_POSITIONS = {"max", "min", "topk", "sort", "kthvalue", "median", "mode"}
_UNBOUNDED = -math.inf, math.inf


def _name(node: Node) -> str:
    return getattr(getattr(node.signature.op, "overloadpacket", None), "__name__", "")


def _downloaded(node: Node) -> torch.Tensor:
    (data, offset), (dtype, sizes) = node.payload.region, node.shape
    nbytes = node.shape.numel * dtype.itemsize
    raw = backend.current().download(data)[offset : offset + nbytes]
    if len(raw) < nbytes:
        # The input shape of a strided view may end beyond its storage.
        raw = torch.constant_pad_nd(raw, [0, nbytes - len(raw)])
    return raw.view(dtype).view(sizes)


def _cheap_steps(result: Node) -> list[Node] | None:
    """The nodes behind `result` in order, if they are few, and read no floats and no seed."""
    found, waiting, elements = {result}, [result], 0
    while waiting:
        node = waiting.pop()
        if type(node.payload) is Leaf:
            if node.shape.dtype.is_floating_point:
                return None
        elif node.payload is None:
            elements += getattr(node.shape, "numel", 0)
            tags = getattr(node.signature.op, "tags", ())
            if torch.Tag.nondeterministic_seeded in tags or elements > _MOST_ELEMENTS:
                return None
        waiting += set(node.operands) - found
        found.update(node.operands)
        if len(found) > _MOST_OPS:
            return None
    return sorted(found, key=lambda node: node.serial)


def values(result: Node) -> torch.Tensor | None:
    """A node's values, if they are cheap to find. They are valid while the node is pending."""
    known: dict[Node, Any] = {}
    for node in _cheap_steps(result) or ():
        if node.payload is not None:
            known[node] = _downloaded(node) if type(node.payload) is Leaf else node.payload
            continue
        args, kwargs = node.signature.filled(known[x] for x in node.operands)
        try:
            known[node] = node.signature.op(*args, **kwargs)
        except RuntimeError:
            # The device's own ops have no kernel on the host.
            return None
    return torch.as_tensor(known[result], device="cpu") if known else None


def _argument(node: Node, name: str) -> Any:
    return schema_of(node.signature.op).argument(name, *node.signature.filled(node.operands))


def _positions(node: Node, default_axis: int | None) -> tuple[float, float]:
    """The bounds of positions along the `dim` of an op's first operand."""
    shape = node.operands[0].shape
    axis = -1 if _name(node) == "multinomial" else _argument(node, "dim")
    axis = default_axis if axis is None else axis
    return 0, (shape.numel if axis is None or not shape.sizes else shape.sizes[axis]) - 1


def _static_bounds(node: Node) -> tuple[float, float]:
    """The bounds that an op promises whatever it is given."""
    while node.signature.op in _KEEP_ALL or node.signature.op is aten.slice.Tensor:
        node = node.operands[0]
    name, args = _name(node), node.signature.args
    if node.signature.op is operator.getitem and args[1] == 1:
        source = node.operands[0]
        return _positions(source, -1) if _name(source) in _GIVE_VALUES_AND_POSITIONS else _UNBOUNDED
    if node.signature.op is operator.getitem and _name(node.operands[0]) in ("sort", "topk"):
        return _static_bounds(node.operands[0].operands[0])
    if name == "floor_divide" and not node.shape.dtype.is_floating_point:
        divisor = node.signature.filled(node.operands)[0][1]
        divisor = divisor.payload if isinstance(divisor, Node) else divisor
        if type(divisor) is int and divisor > 0:
            low, high = _static_bounds(node.operands[0])
            return (low // divisor, high // divisor) if math.isfinite(high - low) else _UNBOUNDED
    if name in _GIVE_POSITIONS:
        return _positions(node, -1 if name == "argsort" else None)
    if node.signature.op in (aten.randint.default, aten.randperm.default):
        return 0, args[0] - 1
    if node.signature.op is aten.randint.low:
        return args[0], args[1] - 1
    # NaN would pass through a clamp of floats.
    if node.signature.op is aten.clamp.default and not node.shape.dtype.is_floating_point:
        low, high = (_argument(node, side) for side in ("min", "max"))
        most = math.inf if high is None else high.payload
        return min(-math.inf if low is None else low.payload, most), most
    return _UNBOUNDED


def bounds(node: Node, ignored: int | None = None) -> tuple[float, float]:
    """A least and a greatest value that no element goes beyond, other than those `ignored`."""
    if not node.shape.numel:
        return math.inf, -math.inf
    while node.signature.op in _KEEP_ALL:
        node = node.operands[0]
    if (found := values(node)) is None:
        return _static_bounds(node)
    found = found if ignored is None else found[found != ignored]
    if not found.numel():
        return math.inf, -math.inf
    low, high = torch.aminmax(found)
    return low.item(), high.item()
