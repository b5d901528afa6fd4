"""Float32 weights that stay in their checkpoint, and are widened whenever they are read.

Such a tensor has float32 memory that is never touched, and so takes no room. It gives the tensor
an address, a shape and strides, which is all that a trace looks at. Stacking or copying such
tensors, as transformers does with a mixture's experts, gives another.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tvmcast.runtime.torch_compat import pytree, storage_id, written_operands

aten = torch.ops.aten
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class _Source(NamedTuple):
    """The values of a dense tensor, of which `rows(start, stop)` makes some."""

    shape: torch.Size
    rows: Callable[[int, int], torch.Tensor]
    is_written: bool = False

    def read(self, view: torch.Tensor) -> torch.Tensor:
        """Makes only the rows that a view of the tensor reaches."""
        start, stop, row = 0, self.shape[0], self.shape[1:].numel()
        offset = int(view.storage_offset())
        if view.dtype is torch.float32 and view.numel():
            last = offset + sum((n - 1) * step for n, step in zip(view.shape, view.stride()))
            start, stop = offset // row, last // row + 1
        values = self.rows(start, stop)
        offset += 4 * (int(values.storage_offset()) - start * row) // view.itemsize
        result = torch.empty(0, dtype=view.dtype, device="cpu")
        return result.set_(values.untyped_storage(), offset, view.shape, view.stride())


_stored = WeakIdKeyDictionary()
"""For each untouched storage, its `_Source`."""


def is_widened(tensor: torch.Tensor) -> bool:
    return bool(_stored) and tensor.layout is torch.strided and tensor.untyped_storage() in _stored


def with_values(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a plain tensor with the values of a widened one."""
    return _stored[tensor.untyped_storage()].read(tensor)


def _untouched(source: _Source) -> torch.Tensor:
    tensor = torch.empty(source.shape, dtype=torch.float32, device="cpu")
    _stored[tensor.untyped_storage()] = source
    return tensor.as_subclass(_Widened)


def _deferred(op: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
    """The result of a stack, a concatenation or a copy, if it can wait until it is read."""
    parts = [args[0]] if op is aten.clone.default else args[0]
    if not all(is_widened(x) and x.dtype is torch.float32 and x.numel() and x.ndim for x in parts):
        return None
    sources = [_stored[x.untyped_storage()] for x in parts]
    # Only the layouts are kept, so that the parts' addresses are freed.
    views = [
        torch.empty(source.shape, dtype=x.dtype, device="meta").as_strided(
            x.shape, x.stride(), x.storage_offset()
        )
        for source, x in zip(sources, parts)
    ]
    like = op(views[0] if op is aten.clone.default else views, *args[1:], **kwargs)
    if any(source.is_written for source in sources) or not like.is_contiguous():
        return None
    axis = (args[1] if args[1:] else kwargs.get("dim", 0)) % like.ndim
    views = [x.unsqueeze(axis) for x in views] if op is aten.stack.default else views
    firsts = [0, *itertools.accumulate(0 if axis else len(x) for x in views)]

    def rows(start: int, stop: int) -> torch.Tensor:
        values = [
            source.read(view[max(start - first, 0) : stop - first])
            for source, view, first in zip(sources, views, firsts)
            if first < stop and start < first + len(view)
        ]
        return (torch.cat(values, axis) if values[1:] else values[0]).contiguous()

    return _untouched(_Source(like.shape, rows))


def _keep_in_float32(tensor: torch.Tensor) -> None:
    if not (source := _stored[tensor.untyped_storage()]).is_written:
        values = source.rows(0, source.shape[0]).clone()
        kept = _Source(source.shape, lambda start, stop: values[start:stop], is_written=True)
        _stored[tensor.untyped_storage()] = kept


class _Widened(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op.is_view or torch.Tag.inplace_view in op.tags:
            result = super().__torch_dispatch__(op, types, args, kwargs)
            # An op like `reshape` may have made a copy instead.
            if all(storage_id(x) == storage_id(args[0]) for x in pytree.tree_leaves(result)):
                return pytree.tree_map(lambda x: x if x is args[0] else x.as_subclass(cls), result)
        is_copy = op in (aten.stack.default, aten.cat.default, aten.clone.default)
        if is_copy and (result := _deferred(op, args, kwargs)) is not None:
            return result
        for tensor in filter(is_widened, written_operands(op, args, kwargs)):
            _keep_in_float32(tensor)
        args, kwargs = pytree.tree_map_only(cls, with_values, (args, kwargs))
        return op(*args, **kwargs)


def converted(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """As `tensor.to(dtype)`, but a matrix is widened to float32, or copied, only as it is read."""
    is_matrix = tensor.ndim > 1 and tensor.numel() and tensor.is_cpu and tensor.is_contiguous()
    if not (is_matrix and tensor.dtype in _FLOATS and dtype is torch.float32):
        return tensor.to(dtype=dtype)
    return _untouched(_Source(tensor.shape, lambda start, stop: tensor[start:stop].float()))
