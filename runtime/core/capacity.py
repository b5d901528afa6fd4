"""Raises before work starts that the memory or the disk has no room for."""

import contextlib
import ctypes
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from tvmcast.runtime.core.cores import control_groups
from tvmcast.runtime.errors import AllocationError, ArtifactError

_MEMINFO = Path("/proc/meminfo")
_NOT_WORTH_ASKING = 16 << 20


def _field(text: str, name: str) -> int:
    found = re.search(rf"^{name}:?\s+(\d+)", text, re.MULTILINE)
    return int(found[1] if found else "")


def _rooms() -> Iterator[tuple[int, str]]:
    """The free bytes under each limit. Cached files and swap count, as neither ends a process."""
    text = _MEMINFO.read_text()
    swap = 1024 * _field(text, "SwapFree")
    yield 1024 * _field(text, "MemAvailable") + swap, "this machine"
    for folder, is_v1 in control_groups("memory"):
        # A level may be hidden from a container, or have "max" for no limit.
        with contextlib.suppress(OSError, ValueError):
            limit = int((folder / ("memory.limit_in_bytes" if is_v1 else "memory.max")).read_text())
            used = _field((folder / "memory.stat").read_text(), "total_rss" if is_v1 else "anon")
            yield limit - used + swap, f"this process's control group, limited to {_size(limit)},"


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:.1f} GB" if nbytes >= 1e9 else f"{max(nbytes, 0) / 1e6:.0f} MB"


def free_memory() -> int:
    """The bytes that this process could still take."""
    try:
        return min(_rooms())[0]
    except (OSError, ValueError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def require_memory(nbytes: int, purpose: str) -> None:
    """Gives freed memory back to the system, and raises if `nbytes` still do not fit.

    Linux grants memory that it lacks, and kills the process once that is written.
    """
    if nbytes < _NOT_WORTH_ASKING:
        return
    # glibc keeps what a trace has freed, which would count as in use.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    try:
        free, owner = min(_rooms())
    except (OSError, ValueError):
        return
    if free < nbytes:
        raise AllocationError(
            f"{purpose} needs at least {_size(nbytes)} of memory, and {owner} has {_size(free)} "
            "free; free some, or use a precision of fewer bits"
        )


def require_disk(nbytes: int, path: Path) -> None:
    """A file that `path` replaces stays until the new one is whole, so its room does not count."""
    if nbytes < _NOT_WORTH_ASKING or (path.exists() and not path.is_file()):
        return
    with contextlib.suppress(OSError):
        total, _, free = shutil.disk_usage(path.resolve().parent)
        # Some network file systems report no sizes.
        if total and free < nbytes:
            raise ArtifactError(
                f"{path} needs at least {_size(nbytes)}, and its disk has {_size(free)} free"
            )
