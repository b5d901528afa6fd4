"""Shows, where it can, that an op which checks its operands' values is sure to pass.

Such an op may then wait like any other. The rest run at once, so that an error is raised by the
line that would raise it on the CPU, before the program has gone on to change anything.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tvmcast.runtime.device.host_values import bounds, values
from tvmcast.runtime.device.nodes import Node
from tvmcast.runtime.torch_compat import dispatcher


def _between(node: Node, least: int, most: int, ignored: int | None = None) -> bool:
    low, high = bounds(node, ignored)
    return least <= low and high <= most


def _indexes(positions: Node, x: Node, axis: int) -> bool:
    return _between(positions, 0, (x.shape.sizes or (1,))[axis] - 1)


def _along(x: Node, axis: int, positions: Node, *_: object) -> bool:
    return _indexes(positions, x, axis)


def _advanced(x: Node, index: Sequence[Node | None], *_: object) -> bool:
    return all(
        entry.shape.dtype not in (torch.bool, torch.uint8) and _between(entry, -size, size - 1)
        for entry, size in zip(index, x.shape.sizes)
        if entry is not None
    )


def _flat(x: Node, positions: Node, *_: object) -> bool:
    return _between(positions, -x.shape.numel, x.shape.numel - 1)


def _classes(x: Node, target: Node, weight: object, reduction: int, ignored: int) -> bool:
    return _between(target, 0, x.shape.sizes[len(x.shape.sizes) > 1] - 1, ignored)


def _divisor(_: object, divisor: Node | int) -> bool:
    if not isinstance(divisor, Node):
        return divisor != 0
    low, high = bounds(divisor)
    return low > 0 or high < 0


def _selects(mask: Node, count: int) -> bool:
    return (found := values(mask)) is not None and int(found.count_nonzero()) == count


def _has_enough(x: Node, mask: Node, source: Node) -> bool:
    if (found := values(mask)) is None:
        return source.shape.numel >= x.shape.numel
    shape = torch.broadcast_shapes(found.shape, x.shape.sizes)
    return int(found.expand(shape).count_nonzero()) <= source.shape.numel


def _bags(table: Node, ids: Node, offsets: Node, *_: object) -> bool:
    if (starts := values(offsets)) is None or not starts.numel():
        return False
    rises = starts[0] == 0 and starts[-1] <= ids.shape.numel and (starts.diff() >= 0).all()
    return bool(rises) and _indexes(ids, table, 0)


def _ctc(x: Node, targets: Node, frames: Node, lengths: Node, *_: object) -> bool:
    steps, classes, width = x.shape.sizes[0], x.shape.sizes[2], targets.shape.sizes[-1]
    counts, labels = values(lengths), values(targets)
    if counts is None or labels is None or not _between(lengths, 0, width):
        return False
    if labels.ndim == 2:
        labels = labels[torch.arange(width, device="cpu") < counts[:, None]]
    elif counts.sum() != width:
        return False
    return bool(((labels >= 0) & (labels < classes)).all()) and _between(frames, 0, steps)


def _offsets_rise(left: Node, right: Node, offsets: Node) -> bool:
    aten = torch.ops.aten
    if (ends := values(offsets)) is not None:
        return bool((ends.diff(prepend=ends.new_zeros(1)) >= 0).all())
    if offsets.signature.op is not aten.cumsum.default:
        return False
    counts = offsets.operands[0]
    counts = counts.operands[0] if counts.signature.op is aten._to_copy.default else counts
    return counts.signature.op is aten.histc.default


_RULES: dict[str, Callable[..., bool]] = {
    "embedding": lambda table, ids, *_: _indexes(ids, table, 0),
    "index_select gather scatter scatter_add scatter_reduce": _along,
    "index_add index_copy index_fill index_reduce": _along,
    "index index_put _unsafe_index _unsafe_index_put": _advanced,
    "take put": _flat,
    "one_hot": lambda ids, classes=-1: _between(ids, 0, classes - 1),
    "nll_loss_forward nll_loss2d_forward": _classes,
    "div floor_divide remainder fmod": _divisor,
    "selected": _selects,
    "masked_scatter": _has_enough,
    "_embedding_bag _embedding_bag_forward_only": _bags,
    "ctc": _ctc,
    "grouped_mm": _offsets_rise,
    "bernoulli": lambda *args: isinstance(args[-1], Node) and _between(args[-1], 0, 1),
    # These check only positions that they have found or clamped themselves.
    "isin _unsafe_masked_index _unsafe_masked_index_put_accumulate": lambda *_: True,
}
_BY_NAME = {name: rule for names, rule in _RULES.items() for name in names.split()}


def will_pass(node: Node) -> bool:
    op: Any = node.signature.op
    name = op.overloadpacket.__name__
    # A backward op checks again what its forward op has checked.
    if "backward" in name or op is torch.ops.tvmcast.ctc_gradient.default:
        return True
    if name not in _BY_NAME:
        return False
    with dispatcher.plain_pytorch():
        return _BY_NAME[name](*node.signature.filled(node.operands)[0])
