"""Writes a file or a folder so that either all of it appears, or what was there stays."""

import contextlib
import fcntl
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

_PARTIAL = f".{'[0-9a-f]' * 16}.partial"


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def remove_abandoned(folder: Path) -> None:
    """Removes the partial files of killed writers. A live writer holds a lock on its file."""
    for path in folder.glob(_PARTIAL):
        with contextlib.suppress(OSError), _opened(path) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(path)


@contextlib.contextmanager
def _partial(folder: Path, is_folder: bool, mode: int = 0o666) -> Iterator[tuple[Path, int]]:
    while True:
        path = folder / f".{secrets.token_hex(8)}.partial"
        path.mkdir() if is_folder else path.touch(mode, exist_ok=False)
        with contextlib.ExitStack() as held:
            held.callback(_remove, path)
            # Where it is gone, another writer took it for abandoned. Some file systems lack locks.
            with contextlib.suppress(OSError):
                descriptor = held.enter_context(_opened(path))
                fcntl.flock(descriptor, fcntl.LOCK_SH)
            if path.exists():
                yield path, descriptor
                return


@contextlib.contextmanager
def replacing(
    target: str | os.PathLike[str], is_folder: bool = False, is_cached: bool = False
) -> Iterator[Path]:
    """An empty file or folder to fill, which then takes the place of `target`.

    What `is_cached` is private and need not survive a power loss. The cache tidies its own folder.
    """
    path = Path(os.path.realpath(target))
    if not is_folder and os.path.exists(target) and not os.path.isfile(target):
        # Such as /dev/stdout, which must be written to, and never replaced.
        yield Path(target)
        return
    try:
        if not is_cached:
            remove_abandoned(path.parent)
        mode = 0o600 if is_cached else 0o666
        with _partial(path.parent, is_folder, mode) as (partial, descriptor):
            yield partial
            if not is_cached:
                os.fsync(descriptor)
                with contextlib.suppress(FileNotFoundError):
                    partial.chmod(stat.S_IMODE(path.stat().st_mode))
            partial.replace(path)
    except OSError as error:
        if error.errno is None or ".partial" not in str(error.filename or ".partial"):
            raise
        raise type(error)(error.errno, error.strerror, os.fspath(target)) from None


@contextlib.contextmanager
def filling(target: Path) -> Iterator[Path]:
    """An empty folder to fill, whose files then appear in `target`, which is missing or empty."""
    if not target.is_dir():
        with replacing(target, is_folder=True) as partial:
            yield partial
        return
    # It may be a mount, or a shell's working folder, which would not follow a replacement.
    with _partial(target, is_folder=True) as (partial, _):
        yield partial
        for path in list(partial.iterdir()):
            path.rename(target / path.name)
