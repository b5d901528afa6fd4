"""Gives a trace its own copy of each module's attributes, which no other thread sees.

Export swaps a module's weights for fakes, and the model may store more fakes on itself. To copy
the modules instead would leave hooks, closures and bound methods pointing at the originals.
"""

import contextlib
import copy
import inspect
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn import Module

from tvmcast.compiler.frontends.torch.capture.reads import Reads
from tvmcast.runtime.torch_compat import HOOK_TABLES, MEMBER_TABLES

_ABSENT = object()
_MEMBERS = (torch.nn.Parameter, torch.nn.Buffer, Module)


def _is_property(module: Module, name: str) -> bool:
    return inspect.isdatadescriptor(inspect.getattr_static(type(module), name, None))


class _Attributes:
    def __init__(self, module: Module) -> None:
        self.module, self.live = module, vars(module)
        self._first = dict(self.live)
        self.own = {
            name: copy.copy(value) if is_table and isinstance(value, dict | set) else value
            for name, value in self._first.items()
            for is_table in [name in MEMBER_TABLES or name in HOOK_TABLES]
        }

    def take_over(self, name: str) -> None:
        """Moves a write that went past `Module.__setattr__` into the copy."""
        first = self._first.get(name, _ABSENT)
        if self.live.get(name, first) is not first:
            self.own[name] = self.live.pop(name)
            self.live.update({} if first is _ABSENT else {name: first})

    def is_plain(self, name: str) -> bool:
        is_member = any(name in self.own.get(table, ()) for table in MEMBER_TABLES)
        return not is_member and not _is_property(self.module, name)


class PrivateModules:
    def __init__(self, reads: Reads) -> None:
        self._reads, self._copies = reads, dict[int, _Attributes]()

    def add(self, module: Module) -> dict[str, Any]:
        """The attributes that `module` has while `in_use`."""
        return self._copies.setdefault(id(module), _Attributes(module)).own

    def take_over_writes(self) -> None:
        for each in self._copies.values() if self._reads.bypasses_modules else ():
            for name in list(each.live):
                each.take_over(name)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        owner, copies, reads = threading.get_ident(), self._copies, self._reads
        stock_get, stock_set = Module.__getattribute__, Module.__setattr__
        stock_delete = Module.__delattr__

        def copy_of(module: Module) -> _Attributes | None:
            return copies.get(id(module)) if threading.get_ident() == owner else None

        def get(module: Module, name: str) -> object:
            if (found := copies.get(id(module))) and threading.get_ident() == owner:
                if reads.bypasses_modules:
                    found.take_over(name)
                if name == "__dict__":
                    return found.own
                if name in found.own and not isinstance(vars(type(module)).get(name), property):
                    return found.own[name]
                if name in found.live and not hasattr(type(module), name):
                    raise AttributeError(name)
            return stock_get(module, name)

        def put(module: Module, name: str, value: Any) -> None:
            found = copy_of(module)
            if found and not isinstance(value, _MEMBERS) and found.is_plain(name):
                found.own[name] = value
            else:
                stock_set(module, name, value)

        def delete(module: Module, name: str) -> None:
            if not ((found := copy_of(module)) and found.is_plain(name)):
                stock_delete(module, name)
            elif found.own.pop(name, _ABSENT) is _ABSENT:
                raise AttributeError(name)

        with mock.patch.multiple(Module, __getattribute__=get, __setattr__=put, __delattr__=delete):
            try:
                yield
            finally:
                # A second interrupt may keep the patches from being undone.
                owner = 0
                self.take_over_writes()
