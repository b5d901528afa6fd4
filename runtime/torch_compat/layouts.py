"""Reads the words in which CPython and PyTorch keep a dict's version or a tensor's form.

Each token streams the weights through the caches, so asking thousands of objects one by one waits
for memory thousands of times, for a millisecond in all. One NumPy gather overlaps those waits.
Each layout is tried on a sample first, and where that fails the objects are asked.
"""

import ctypes
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from tvmcast.runtime.torch_compat import guards, storage_id

_WORD = 8
_DICT_VERSION = 3 * _WORD
_HEADER_WORDS = 2
"""A vtable and a reference count, or Python's count and type."""
_STORAGE_WORDS = 5
"""Up to the end of its pointer to the data, with the deleter that marks it copy-on-write."""
_MOST_WORDS = 26
_INLINE_RANK = 5


def _gather(addresses: Iterable[int]) -> Callable[[], np.ndarray]:
    """Reads the words at these addresses, through one array over all that lies between them."""
    places = np.fromiter(addresses, np.int64) // _WORD
    first, last = (int(places.min()), int(places.max())) if len(places) else (1, 0)
    memory = (ctypes.c_uint64 * (last - first + 1)).from_address(first * _WORD)
    words, places = np.frombuffer(memoryview(memory), np.uint64), places - first
    return lambda: words.take(places)


@functools.cache
def _dicts_have_versions() -> bool:
    sample = {"key": 0}
    read, seen = _gather([id(sample) + _DICT_VERSION]), set()
    for sample["key"] in range(1, 4):
        seen.add(read().item() == guards.dict_version(sample))
    return seen == {True}


def dict_versions(dicts: Sequence[dict[Any, Any]]) -> Callable[[], np.ndarray]:
    """Reads a number for each dict that changes with every write. Keep the dicts alive."""
    if _dicts_have_versions():
        return _gather(id(each) + _DICT_VERSION for each in dicts)
    return lambda: np.fromiter(map(guards.dict_version, dicts), np.uint64)


@functools.cache
def _module_layout() -> list[int] | None:
    """The offsets of a module's pointers to its class and to its `__dict__`."""
    sample = torch.nn.Module()
    offsets = range(-4 * _WORD, _HEADER_WORDS * _WORD, _WORD)
    pointers = id(type(sample)), id(vars(sample))
    words = _gather(id(sample) + offset for offset in offsets)().tolist()
    return [offsets[words.index(x)] for x in pointers] if set(pointers) <= set(words) else None


def classes_and_dicts(modules: Sequence[torch.nn.Module]) -> Callable[[], bytes]:
    """Reads which class and `__dict__` each module has. Keep all three alive."""
    if offsets := _module_layout():
        read = _gather(id(module) + offset for module in modules for offset in offsets)
        return lambda: read().tobytes()
    return lambda: np.array([(id(type(x)), id(vars(x))) for x in modules]).tobytes()


def _unchanged(tensors: Sequence[torch.Tensor], pointer: int, last: int) -> Callable[[], bool]:
    def words(start: int, stop: int) -> range:
        return range(start + _HEADER_WORDS * _WORD, start + stop * _WORD, _WORD)

    # Each stage shows that what the next one reads has not been freed.
    stages = [
        _gather(id(x) + pointer * _WORD for x in tensors),
        _gather(word for x in tensors for word in words(x._cdata, last + 1)),
        _gather(word for x in tensors for word in words(storage_id(x), _STORAGE_WORDS)),
    ]
    first = [(read, read().tobytes()) for read in stages]
    return lambda: all(read().tobytes() == values for read, values in first)


@functools.cache
@torch.inference_mode(False)
def _tensor_layout() -> tuple[int, int] | None:
    """Which word of a Python tensor points to its C++ half, and which is the last of that."""

    def find(start: int, count: int, value: int) -> int:
        words = range(start, start + count * _WORD, _WORD)
        return _gather(words)().tolist().index(value)

    changes: list[Callable[[torch.Tensor], Any]] = [
        lambda x: setattr(x, "data", x.transpose(3, 4)),
        lambda x: setattr(x, "data", x[..., :1]),
        lambda x: setattr(x, "data", x.as_strided(x.shape, x.stride(), 1)),
        lambda x: setattr(x, "data", x.view(torch.int32)),
        lambda x: setattr(x, "data", x._neg_view()),
        torch.Tensor.data_ptr,
    ]
    for change in changes:
        x = torch.zeros((2,) * _INLINE_RANK, dtype=torch.float32, device="cpu")[:1].detach()
        guards.mark_copy_on_write(x)
        try:
            keys = torch._C._dispatch_keys(x).raw_repr()
            layout = find(id(x), _HEADER_WORDS + 2, x._cdata), find(x._cdata, _MOST_WORDS, keys)
        except ValueError:
            return None
        is_unchanged = _unchanged([x], *layout)
        was_unchanged = is_unchanged()
        change(x)
        if not was_unchanged or is_unchanged():
            return None
    return layout


def untouched(tensors: Sequence[torch.Tensor]) -> Callable[[], bool]:
    """A test that passes only while these keep their form, memory and copy-on-write mark.

    It may fail at any time. Keep the tensors alive.
    """
    layout = _tensor_layout()
    if not layout or any(x.ndim > _INLINE_RANK for x in tensors):
        return lambda: False
    return _unchanged(tensors, *layout)
