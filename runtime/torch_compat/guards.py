"""The private APIs that tell, cheaply, whether a dict, a tensor or a storage has changed."""

from collections.abc import Callable

import torch
from torch._C._dynamo import guards

dict_version: Callable[[dict], int] = guards.dict_version
"""A number that changes with every write to a dict."""

is_copy_on_write: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def mark_copy_on_write(tensor: torch.Tensor) -> bool:
    """Marks its storage until anyone asks for a pointer to write through. Nothing is copied.

    False for memory that is not PyTorch's own.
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
    """How many hold it from C++. All of Python counts as one."""
    return tensor._use_count()  # type: ignore[attr-defined]


def move_to_own_memory(storage: torch.UntypedStorage) -> None:
    """Copies its bytes to memory that PyTorch allocates. Every tensor on it follows."""
    storage._swap_data_ptr_(storage.clone())  # type: ignore[attr-defined]
