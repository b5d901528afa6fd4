"""Blocks of host memory for prepared weights and intermediate values."""

import contextlib
import ctypes
import mmap
import weakref
from collections.abc import Sequence

from tvmcast.runtime.errors import AllocationError

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20


def lay_out(sizes: Sequence[int]) -> tuple[list[int], int]:
    """The aligned offset of each region, and their total size."""
    offsets, total = [], 0
    for size in sizes:
        offsets.append(total)
        total += -(-size // _CACHE_LINE) * _CACHE_LINE + _CACHE_LINE
    return offsets, total


class Arena:
    """One mapping, cut into aligned regions. It goes back to the system when it is dropped."""

    def __init__(self, sizes: Sequence[int]) -> None:
        offsets, total = lay_out(sizes)
        self.nbytes = total
        alignment = _HUGE_PAGE if total >= _HUGE_PAGE else _CACHE_LINE
        try:
            # Private, so that a forked child does not write into its parent's values.
            self._pages = mmap.mmap(-1, total + 2 * alignment, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError, MemoryError) as error:
            raise AllocationError(f"cannot allocate {total:,} bytes: {error}") from None
        if alignment == _HUGE_PAGE:
            # Streaming weights through 4 KiB pages spends much of its time on TLB misses.
            with contextlib.suppress(OSError):
                self._pages.madvise(mmap.MADV_HUGEPAGE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        start += -start % alignment
        self.addresses = [start + offset for offset in offsets]


class Scratch:
    """Memory for intermediate values, which each run borrows."""

    def __init__(self) -> None:
        # Lists pop and append atomically, so no lock can be left held in a forked child.
        self._idle: list[Arena] = []

    def take(self, nbytes: int) -> Arena:
        try:
            arena = self._idle.pop()
        except IndexError:
            return Arena([nbytes])
        return arena if arena.nbytes >= nbytes else Arena([nbytes])

    def give_back(self, arena: Arena) -> None:
        self._idle.append(arena)

    def empty(self) -> None:
        self._idle.clear()


_shared = weakref.WeakValueDictionary[None, Scratch]()


def shared_scratch() -> Scratch:
    """Returns the scratch memory that all callers share. It goes with the last program."""
    return _shared.setdefault(None, Scratch())
