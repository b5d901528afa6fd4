"""Links object code into a shared library, with the system's C compiler."""

import os
import platform
import shlex
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tvmcast.runtime.errors import TargetError

_SECONDS = 300
_SECTION = struct.Struct("<4xI16xQQI20x")
"""A 64-bit ELF section's type, offset, size, and the section that it refers to."""
_DYNAMIC_ENTRY = struct.Struct("<qQ")
_SHT_DYNAMIC, _DT_RPATH, _DT_RUNPATH = 6, 15, 29


def _variable(architecture: str) -> str:
    """The environment variable that names the compiler."""
    return "CC" if architecture == platform.machine() else f"TVMCAST_CC_{architecture.upper()}"


def find(architecture: str) -> list[str] | None:
    """The command that links for `architecture`, if one is installed."""
    named, usual = os.environ.get(_variable(architecture), ""), f"{architecture}-linux-gnu-gcc"
    is_own = architecture == platform.machine()
    names = [named, "cc", "gcc", "clang", usual] if is_own else [named.strip() or usual]
    commands = (shlex.split(name) for name in names if name.strip())
    return next((command for command in commands if shutil.which(command[0])), None)


def advice(architecture: str) -> str:
    suffix = "" if architecture == platform.machine() else f"-{architecture}-linux-gnu"
    debians = f"gcc{suffix.replace('_', '-')}"
    named = os.environ.get(variable := _variable(architecture))
    choice = f"{variable} names {named!r}" if named else f"or name one in {variable}"
    return f"install a C compiler for {architecture} (on Debian: {debians}), {choice}"


def require(architecture: str) -> list[str]:
    command = find(architecture)
    if command is None:
        raise TargetError(f"there is nothing here to link the code with; {advice(architecture)}")
    return command


def _without_search_paths(library: bytes) -> bytes:
    """Removes the folders of this machine that conda's compilers and LD_RUN_PATH write in."""
    if not library.startswith(b"\x7fELF\x02\x01"):
        return library
    elf, (table, count) = bytearray(library), struct.unpack_from("<40xQ12xH", library)
    sections = list(_SECTION.iter_unpack(library[table : table + count * _SECTION.size]))
    for _, start, size, strings in (each for each in sections if each[0] == _SHT_DYNAMIC):
        kept = b""
        for tag, value in _DYNAMIC_ENTRY.iter_unpack(library[start : start + size]):
            if tag in (_DT_RPATH, _DT_RUNPATH):
                first = sections[strings][1] + value
                # A symbol's name may share the end of the string, but has no slash.
                length = library[first : library.index(0, first)].rfind(b"/") + 1
                elf[first : first + length] = bytes(length)
            else:
                kept += _DYNAMIC_ENTRY.pack(tag, value)
        elf[start : start + size] = kept.ljust(size, b"\0")
    return bytes(elf)


def link(objects: Iterable[bytes], architecture: str) -> bytes:
    command = require(architecture)
    with tempfile.TemporaryDirectory() as folder:
        names: list[str] = []
        for code in objects:
            names.append(f"{len(names)}.o")
            Path(folder, names[-1]).write_bytes(code)
        command = [*command, "-shared", "-s", "-o", "library.so", *names, "-lm"]
        try:
            subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=_SECONDS)
            return _without_search_paths(Path(folder, "library.so").read_bytes())
        except (OSError, subprocess.SubprocessError) as error:
            said = (getattr(error, "stderr", None) or b"").decode(errors="replace")[-500:]
            raise TargetError(
                f"linking with {command[0]} failed; {advice(architecture)}. {said or error}"
            ) from None
