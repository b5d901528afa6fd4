"""The private APIs that tell, cheaply, whether a dict, a tensor or a storage has changed."""

from collections.abc import Callable

import torch

dict_version: Callable[[dict], int] = torch._C._dynamo.guards.dict_version
"""A number that changes with every write to a dict."""

is_copy_on_write: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def mark_copy_on_write(tensor: torch.Tensor) -> bool:
    """Marks the tensor's storage copy-on-write, which lasts until the next write to it.

    Nothing is copied. Returns False for memory that is not PyTorch's own.
    """
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors use the storage, in Python or in C++."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def holders(tensor: torch.Tensor) -> int:
    """The tensor's C++ reference count, in which all of Python counts as one."""
    return tensor._use_count()  # type: ignore[attr-defined]


def move_to_own_memory(storage: torch.UntypedStorage) -> None:
    """Moves a storage, and so every tensor on it, to memory that PyTorch allocates."""
    storage._swap_data_ptr_(storage.clone())  # type: ignore[attr-defined]
