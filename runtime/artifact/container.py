"""The file that artifacts and cache entries share: a JSON manifest, and checksummed sections.

docs/artifacts.md has the layout.
"""

import contextlib
import hashlib
import itertools
import json
import mmap
import os
import re
import stat
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tvmcast.runtime.core import atomic
from tvmcast.runtime.core.capacity import require_disk
from tvmcast.runtime.errors import ArtifactError

FORMAT_VERSION = 3
MAGIC = b"\x89TVMCAST"
LARGEST_MANIFEST = 16 << 20
DEEPEST_MANIFEST = 64
_HEADER = struct.Struct("<8sQ32s")
_PAGE = 4096
_CHUNK = 8 << 20
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))

Chunks = Sequence[bytes | memoryview]


class Contents(NamedTuple):
    manifest: dict[str, Any]
    sections: dict[str, memoryview]
    offsets: dict[str, int]
    """Where each section starts in the file."""

    @property
    def file(self) -> memoryview:
        """The whole file that `read` checked."""
        return memoryview(next(iter(self.sections.values())).obj).toreadonly()


def _aligned(position: int) -> int:
    return -(-position // _PAGE) * _PAGE


def _check_limits(text: bytes) -> None:
    if len(text) > LARGEST_MANIFEST:
        raise ArtifactError(f"its manifest is larger than the limit of {LARGEST_MANIFEST:,} bytes")
    brackets = _STRING.sub(b"", text).translate(None, _NOT_BRACKETS)
    depths = itertools.accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if any(depth > DEEPEST_MANIFEST for depth in depths):
        raise ArtifactError(f"its manifest is nested deeper than the limit of {DEEPEST_MANIFEST}")


def chunks(manifest: Mapping[str, Any], sections: Mapping[str, Chunks]) -> Chunks:
    """The whole file, in order."""
    table: dict[str, dict[str, Any]] = {}
    end = 0
    for name, section in sections.items():
        digest = hashlib.sha256()
        for chunk in section:
            digest.update(chunk)
        offset, size = _aligned(end), sum(map(len, section))
        table[name] = {"offset": offset, "size": size, "sha256": digest.hexdigest()}
        end = offset + size
    document = {"format_version": FORMAT_VERSION, **manifest, "sections": table}
    text = json.dumps(document, allow_nan=False).encode()
    _check_limits(text)
    parts: list[bytes | memoryview] = [
        _HEADER.pack(MAGIC, len(text), hashlib.sha256(text).digest()),
        text,
    ]
    for section in sections.values():
        written = sum(map(len, parts))
        parts += [bytes(_aligned(written) - written), *section]
    return parts


def write(
    path: str | os.PathLike[str],
    manifest: Mapping[str, Any],
    sections: Mapping[str, Chunks],
    is_cached: bool = False,
) -> None:
    """Writes the file atomically: `path` has all of it afterwards, or what it had before."""
    parts = chunks(manifest, sections)
    if not is_cached:
        require_disk(sum(map(len, parts)), Path(path))
    with atomic.replacing(path, is_cached=is_cached) as partial, partial.open("wb") as file:
        file.writelines(parts)


def _manifest(pages: memoryview) -> tuple[dict[str, Any], int]:
    if not MAGIC.startswith(pages[: len(MAGIC)]):
        raise ArtifactError("it is not a tvmcast artifact")
    if len(pages) < _HEADER.size:
        raise ArtifactError("it is truncated")
    _, length, checksum = _HEADER.unpack(pages[: _HEADER.size])
    if length > LARGEST_MANIFEST:
        raise ArtifactError(f"its manifest is larger than the limit of {LARGEST_MANIFEST:,} bytes")
    text = bytes(pages[_HEADER.size : _HEADER.size + length])
    if len(text) < length:
        raise ArtifactError("it is truncated")
    _check_limits(text)
    try:
        manifest = json.loads(text)
        version = manifest["format_version"]
    except (ValueError, KeyError, TypeError):
        raise ArtifactError("its manifest is damaged") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise ArtifactError(
            f"its format version is {version!r:.20}, and this tvmcast reads 1 to {FORMAT_VERSION}; "
            "a newer one needs a newer tvmcast"
        )
    if hashlib.sha256(text).digest() != checksum:
        raise ArtifactError("its manifest is damaged or altered: the checksum does not match")
    return manifest, _aligned(_HEADER.size + length)


def read(path: Path) -> Contents:
    """Copies the file into memory, and checks all of the copy.

    A mapping of the file would change, or fault, when someone writes into the file.
    """
    if not stat.S_ISREG(path.stat().st_mode):
        raise ArtifactError("it is not a regular file")
    with path.open("rb") as file:
        if not (size := os.fstat(file.fileno()).st_size):
            raise ArtifactError("it is empty")
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        # Streaming weights through 4 KiB pages spends much of its time on TLB misses.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        pages = memoryview(memory)

        def read_to(stop: int) -> None:
            wanted = pages[file.tell() : stop]
            if file.readinto(wanted) < len(wanted):
                raise ArtifactError("it was truncated while it was read")

        return _checked(pages.toreadonly(), read_to)


def parse(data: bytes | memoryview) -> Contents:
    return _checked(memoryview(data), lambda stop: None)


def _checksum(section: memoryview, start: int, read_to: Callable[[int], None]) -> str:
    """Hashes each chunk of a section while the next is read, which hides the cost of the copy."""
    digest, at = hashlib.sha256(), 0
    read_to(start + _CHUNK)
    while at + _CHUNK < len(section):
        hashing = threading.Thread(target=digest.update, args=[section[at : at + _CHUNK]])
        hashing.start()
        at += _CHUNK
        read_to(start + at + _CHUNK)
        hashing.join()
    digest.update(section[at:])
    return digest.hexdigest()


def _checked(pages: memoryview, read_to: Callable[[int], None]) -> Contents:
    """Checks `pages`, which hold the file only as far as `read_to` has been asked to go."""
    read_to(_HEADER.size + LARGEST_MANIFEST)
    manifest, start = _manifest(pages)
    try:
        table = {
            name: (
                start + entry["offset"],
                start + entry["offset"] + entry["size"],
                entry["sha256"],
            )
            for name, entry in manifest["sections"].items()
        }
        end = max(stop for _, stop, _ in table.values())
        sections = {name: pages[first:stop] for name, (first, stop, _) in table.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ArtifactError("its manifest has no valid table of sections") from None
    if end != len(pages):
        raise ArtifactError("it is truncated" if end > len(pages) else "it has been appended to")
    for name, section in sections.items():
        if _checksum(section, table[name][0], read_to) != table[name][2]:
            raise ArtifactError(f"its section {name!r} is damaged or altered: the checksum differs")
    return Contents(manifest, sections, {name: entry[0] for name, entry in table.items()})
