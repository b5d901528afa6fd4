"""Finds the source line and the module that are recording an op."""

import sys
import weakref
from types import FrameType
from typing import NamedTuple

import torch

from tvmcast.runtime.origin import is_users_file


class Place(NamedTuple):
    file: str
    line: int
    scope: str
    """The innermost running module's path from the outermost one."""


NOWHERE = Place("", 0, "")

# Reading the stack costs other modules nothing, which a global forward hook would.
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_paths: dict[int, dict[int, str]] = {}


def _path(root: torch.nn.Module, module: torch.nn.Module) -> str:
    if id(root) not in _paths:
        _paths[id(root)] = {}
        weakref.finalize(root, _paths.pop, id(root), None)
    paths = _paths[id(root)]
    if id(module) not in paths:
        paths.update((id(child), name) for name, child in root.named_modules())
    return paths.setdefault(id(module), "")


def here() -> Place:
    frame: FrameType | None = sys._getframe(1)
    users = innermost = outermost = None
    while frame is not None:
        code = frame.f_code
        if code is _MODULE_CALL:
            innermost, outermost = innermost or frame, frame
        elif users is None and is_users_file(code.co_filename):
            users = frame
        frame = frame.f_back
    scope = ""
    if innermost and outermost and innermost is not outermost:
        scope = _path(outermost.f_locals["self"], innermost.f_locals["self"])
    return Place(users.f_code.co_filename, users.f_lineno, scope) if users else NOWHERE
