"""The disk cache of compiled code. It never holds weights, and never makes a compile fail."""

import contextlib
import functools
import os
import re
import stat
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tvmcast.runtime.artifact import container
from tvmcast.runtime.core import atomic
from tvmcast.runtime.core.origin import users_line
from tvmcast.runtime.errors import ArgumentError, ArtifactError

DEFAULT_MEGABYTES = 1024
_OURS = re.compile(r"[0-9a-f]{64}\.build")
_STORES_BETWEEN_SCANS = 64
_usage: dict[Path, tuple[int, int]] = {}
"""For a folder: its bytes as far as this process knows, and its stores since it last looked."""


class Entry(NamedTuple):
    used: float
    nbytes: int
    path: Path


def folder() -> Path:
    if chosen := os.environ.get("TVMCAST_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tvmcast")


def capacity() -> int:
    """The most bytes that the cache may hold. Zero turns it off."""
    given = os.environ.get("TVMCAST_CACHE_MB") or DEFAULT_MEGABYTES
    try:
        return max(int(float(given) * 2**20), 0)
    except (ValueError, OverflowError):
        raise ArgumentError(f"TVMCAST_CACHE_MB: expected a number, got {given!r}") from None


def _exposure(path: Path, is_parent: bool = False) -> str | None:
    """How another user could have written to `path`, if one could."""
    status = path.lstat()
    if status.st_uid not in (0, os.geteuid()):
        return f"{path} belongs to another user"
    # In a sticky folder such as /tmp, others cannot replace what is ours.
    is_sticky = is_parent and status.st_mode & stat.S_ISVTX
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not is_sticky:
        return f"other users can write to {path}"
    return None


def _obstacle_in(home: Path, creates: bool) -> str | None:
    """Why `home` cannot be trusted, if so. Checks from the root down, to rule out a swap."""
    for path in (*reversed(home.parents), home):
        if creates and not os.path.lexists(path):
            path.mkdir(mode=0o700, exist_ok=True)
        if reason := _exposure(path, is_parent=path != home):
            return f"{reason}; set TVMCAST_CACHE_DIR to a folder that only you can write to"
    return None


def obstacle() -> str | None:
    """Why the code in the cache's folder cannot be trusted, if it cannot."""
    with contextlib.suppress(OSError):
        return _obstacle_in(Path(os.path.realpath(folder())), creates=False)
    return None


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn_explicit(f"the disk cache is off: {reason}", RuntimeWarning, *users_line())


def _path_of(key: str, creates: bool) -> Path | None:
    """Where an entry belongs, unless the cache is off."""
    if not capacity():
        return None
    home = Path(os.path.realpath(folder()))
    if reason := _obstacle_in(home, creates):
        _warn_once(reason)
        return None
    return home / f"{key}.build"


def entries() -> list[Entry]:
    """The cache's entries, the least recently used first."""
    found = []
    with contextlib.suppress(OSError), os.scandir(folder()) as files:
        for file in files:
            with contextlib.suppress(OSError):
                if _OURS.fullmatch(file.name):
                    found.append(Entry(file.stat().st_mtime, file.stat().st_size, Path(file.path)))
    return sorted(found)


def shrink(nbytes: int) -> int:
    """Removes the least recently used entries down to `nbytes`, and returns what is left."""
    atomic.remove_abandoned(folder())
    found = entries()
    total = sum(entry.nbytes for entry in found)
    for entry in found:
        if total > nbytes:
            entry.path.unlink(missing_ok=True)
            total -= entry.nbytes
    return total


def load(key: str) -> container.Contents | None:
    try:
        if not (path := _path_of(key, creates=False)) or _exposure(path):
            return None
        contents = container.read(path)
    except (OSError, ArtifactError):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return contents if contents.manifest.get("key") == key else None


def store(key: str, manifest: Mapping[str, Any], sections: Mapping[str, container.Chunks]) -> None:
    limit = capacity()
    with contextlib.suppress(OSError, ArtifactError):
        if not (path := _path_of(key, creates=True)):
            return
        # What was refused may be a link, which a write would follow.
        path.unlink(missing_ok=True)
        container.write(path, {"key": key, **manifest}, sections, is_cached=True)
        total, stores = _usage.get(path.parent, (limit, 0))
        total += path.stat().st_size
        is_due = total > limit or stores >= _STORES_BETWEEN_SCANS
        _usage[path.parent] = (shrink(limit), 0) if is_due else (total, stores + 1)
