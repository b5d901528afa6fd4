"""Float32 weights that stay in their 16-bit checkpoint, and are widened whenever they are read.

Such a tensor has float32 memory that is never touched, and so takes no room. It gives the tensor
an address, a shape and strides, which is all that a trace looks at.
"""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tvmcast.runtime.torch_compat import pytree, storage_id, written_operands

_stored = WeakIdKeyDictionary()
"""For each untouched storage, the tensor that has its values."""


def is_widened(tensor: torch.Tensor) -> bool:
    return bool(_stored) and tensor.layout is torch.strided and tensor.untyped_storage() in _stored


def with_values(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a plain tensor with the same values, which is a copy if `tensor` is widened."""
    storage = tensor.untyped_storage()
    memory = _stored[storage].float().untyped_storage() if storage in _stored else storage
    layout = int(tensor.storage_offset()), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(memory, *layout)


class _Widened(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op.is_view or torch.Tag.inplace_view in op.tags:
            result = super().__torch_dispatch__(op, types, args, kwargs)
            # An op like `reshape` may have made a copy instead.
            if all(storage_id(x) == storage_id(args[0]) for x in pytree.tree_leaves(result)):
                return pytree.tree_map(lambda x: x if x is args[0] else x.as_subclass(cls), result)
        for tensor in filter(is_widened, written_operands(op, args, kwargs)):
            # From here on it is kept in float32.
            _stored[tensor.untyped_storage()] = _stored[tensor.untyped_storage()].float()
        args, kwargs = pytree.tree_map_only(cls, with_values, (args, kwargs))
        return op(*args, **kwargs)


def converted(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """As `tensor.to(dtype)`, but a matrix is widened from 16 bits to float32 only as it is read."""
    is_narrow = tensor.dtype in (torch.float16, torch.bfloat16) and dtype is torch.float32
    if not (is_narrow and tensor.ndim > 1 and tensor.is_cpu and tensor.is_contiguous()):
        return tensor.to(dtype=dtype)
    untouched = torch.empty(tensor.shape, dtype=dtype, device="cpu")
    _stored[untouched.untyped_storage()] = tensor
    return untouched.as_subclass(_Widened)
