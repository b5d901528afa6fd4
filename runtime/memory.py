"""Blocks of host memory for prepared weights and intermediate values."""

import contextlib
import ctypes
import mmap
from collections.abc import Sequence

from tvmcast.runtime.errors import AllocationError

_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20


class Arena:
    """One mapping, cut into aligned regions. It goes back to the system when it is dropped."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = list(sizes)
        offsets, total = [], 0
        for size in sizes:
            offsets.append(total)
            total += -(-size // _CACHE_LINE) * _CACHE_LINE + _CACHE_LINE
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

    def holds(self, sizes: Sequence[int]) -> bool:
        return all(size <= room for size, room in zip(sizes, self.sizes))
