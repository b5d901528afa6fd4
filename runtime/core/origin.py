"""Where in the user's model a value comes from."""

import contextlib
import functools
import glob
import os
import sys
from pathlib import Path, PureWindowsPath
from types import FrameType
from typing import NamedTuple, Self

_LIBRARIES = ("torch", "tvmcast", "tvmcast.compiler", "tvmcast.runtime")


@functools.lru_cache(maxsize=4096)
def is_users_file(path: str) -> bool:
    """Whether a stack frame in this file is the model's own, and not PyTorch's or ours.

    The operators of the ONNX front end are the code of the model that they run.
    """
    if "/compiler/frontends/onnx/" in path:
        return True
    folders = (getattr(sys.modules.get(name), "__path__", ()) for name in _LIBRARIES)
    inside = any(path.startswith(folder + "/") for found in folders for folder in found)
    return not inside and path != contextlib.__file__ and not path.startswith("<eval_with_key>")


def users_line() -> tuple[str, int]:
    """The innermost line on the stack that is the user's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)


@functools.lru_cache(maxsize=4096)
def _in_package(file: str) -> str:
    """A source file's path from its outermost package down, or else its name."""
    # A .pt2 file may have been traced on Windows, and this class takes both separators.
    parts = [PureWindowsPath(file).name]
    for folder in Path(file).parents:
        if not folder.name.isidentifier() or not os.path.isfile(folder / "__init__.py"):
            break
        parts.insert(0, folder.name)
    return "/".join(parts)


class Origin(NamedTuple):
    """The ATen op, module and source line behind a Relax binding."""

    op: str = ""
    module: str = ""
    file: str = ""
    line: int = 0
    node: str = ""
    """The traced node's name, which tells one use of an op from the next."""
    is_exempt: bool = False
    """Whether the model itself has turned autocast off around the op."""

    @property
    def pattern(self) -> str:
        """The override that matches this op in this module."""
        return glob.escape(f"{self.module}:{self.op}")

    @property
    def place(self) -> str:
        return f"{self.op} in {self.module}" if self.module else self.op

    def portable(self) -> Self:
        """This origin without the folders of the machine that traced it."""
        return self._replace(file=_in_package(self.file))

    def __str__(self) -> str:
        module = f" in module '{self.module}'" if self.module else ""
        place = f" at {self.file}:{self.line}" if self.file else ""
        return f"{self.op}{module}{place}"
