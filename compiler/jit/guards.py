"""Says whether a live model is still in the state that its graphs were traced in.

A `Snapshot` walks from the model to every Python value that the traced code can have read. Two
states are the same if their walks meet the same values. A walk takes milliseconds, so each call
first asks whether anything that the last one passed through has been written to at all.
"""

import builtins
import collections
import contextvars
import copyreg
import enum
import functools
import gc
import io
import logging
import operator
import os
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tvmcast.compiler.frontends.torch.capture.python_state import (
    Ours,
    is_memoised,
    is_same,
    is_users_class,
    is_users_module,
    stock_kind,
)
from tvmcast.compiler.frontends.torch.capture.reads import Reads, is_trusted
from tvmcast.compiler.frontends.torch.capture.structure import is_data
from tvmcast.compiler.jit import writes
from tvmcast.runtime.torch_compat import (
    FORWARD_HOOK_TABLES,
    HOOK_TABLES,
    INTERNAL_PACKAGES,
    MEMBER_TABLES,
    function_modes,
    layouts,
    read_address,
)

_MOST_VALUES = 1_000_000
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_ALWAYS = frozenset({*MEMBER_TABLES, *FORWARD_HOOK_TABLES, "forward", "training", "__call__"})
_PATCHED_BY_TRACERS = {"__call__", "__getattr__", "__getattribute__", "__setattr__", "__delattr__"}
_SEQUENCES = (list, set, collections.deque)
_WRAPPERS = (
    types.MethodType,
    types.MappingProxyType,
    functools.partial,
    property,
    slice,
    staticmethod,
    classmethod,
)
_OPAQUE = (enum.Enum, io.IOBase, threading.Thread, type(os.environ))
_OPAQUE_PACKAGES = (
    "dataclasses",
    "inspect",
    "logging",
    "pathlib",
    *INTERNAL_PACKAGES,
    "tvmcast",
    "typing",
)
_STOCK_BUILTINS = {name for name, x in vars(builtins).items() if callable(x)}
"""Tracers patch some of these."""
_BOUNDARY = (None,)

Keys = Container[Any] | None


def _entries(table: dict[Any, Any], keys: Keys) -> tuple[Any, ...]:
    """Keys and values in turn. What tvmcast has put in a model stands for what it replaced."""
    items = list(stock_kind(table).items(table))
    pairs = [pair for pair in items if keys is None or pair[0] in keys]
    own = ((key, x.replaced if isinstance(x, Ours) else x, x) for key, x in pairs)
    return tuple(y for key, x, held in own if x is not None or held is None for y in (key, x))


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    flags = tensor.is_neg(), tensor.is_conj()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, *flags


def _checksum(array: Any) -> tuple[object, ...]:
    values = np.ascontiguousarray(array)
    return repr((values.shape, values.dtype)), zlib.crc32(values.reshape(-1).view(np.uint8).data)


class _Known:
    """Libraries' registries grow as other models load. Only this one's names and classes matter."""

    def __init__(self, strings: set[str], ids: Iterable[int]) -> None:
        self._strings, self._ids = strings, set(ids)

    def __contains__(self, key: object) -> bool:
        if isinstance(key, str):
            return key in self._strings
        return not isinstance(key, type) or id(key) in self._ids


class _Public(frozenset[str]):
    """These names, and every other but Python's own."""

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or not str(key).startswith("__")


class Snapshot:
    def __init__(self, roots: Sequence[object], reads: Reads) -> None:
        self.values: list[object] = []
        """What the walk met, in order. An id stands for an object that `_seen` keeps alive."""
        self.obstacle: str | None = None
        """Why a change could go unseen."""
        self._reads, self._names = reads, frozenset(reads.names | _ALWAYS)
        self._strings = set(self._names)
        self._keys: Keys = None
        self._seen: dict[int, tuple[int, object]] = {}
        self._tables: list[dict[Any, Any]] = []
        self._contents: list[tuple[Keys, tuple[Any, ...]]] = []
        self._holders: list[object] = []
        self._held: list[object] = []
        self._probes: list[tuple[Callable[[], object], object]] = []
        self.tensors: list[torch.Tensor] = []
        self._modules: list[torch.nn.Module] = []
        self._members: set[int] = set()
        self._summed = 0
        self._walk_all(roots)
        self._read_versions = layouts.dict_versions(self._tables)
        # No dict has this version, so the first check compares every entry.
        self._versions = np.zeros(len(self._tables), np.uint64)
        self._read_modules = layouts.classes_and_dicts(self._modules)
        self._classes_and_dicts = self._read_modules()
        self._are_untouched = layouts.untouched(self.tensors)
        self._addresses, self._forms = (list(map(f, self.tensors)) for f in (read_address, _form))
        self.values += [self._addresses, self._forms]

    def _walk_all(self, roots: Sequence[object]) -> None:
        reads = self._reads
        if isinstance(model := roots[0], torch.nn.Module):
            self._members = set(map(id, (*model.parameters(), *model.buffers())))
        variables = (functools.partial(os.environ.get, name) for name in sorted(reads.variables))
        settings: list[Any] = [torch.get_default_dtype, _modes, *reads.modes, *variables]
        self._walk(map(self._probe, settings))
        self._walk([*roots, torch.Tensor, *map(sys.modules.get, sorted(reads.imported))])
        for is_library in (False, True):
            self._keys = _Known(self._strings, self._seen) if is_library else None
            for table, names in list(reads.globals.values()):
                if is_trusted(table.get("__file__") or "") is is_library:
                    self._walk(self._table(table, frozenset(names)))
        added = {name for _, names in reads.globals.values() for name in names} - _STOCK_BUILTINS
        self._walk(self._table(vars(builtins), added))
        if self._summed > writes.MOST_EXPOSED:
            self.obstacle = f"it reads {self._summed:,} bytes of arrays, too many to check"

    def _walk(self, values: Iterable[object]) -> None:
        waiting = collections.deque(values)
        while waiting and len(self.values) < _MOST_VALUES:
            value = waiting.popleft()
            kind = type(value)
            if kind in _PLAIN:
                self.values.append(value if kind is str else (kind, repr(value)))
                if kind is str and self._keys is None:
                    self._strings.add(value)  # type: ignore[arg-type]
            elif kind is not tuple and id(value) in self._seen:
                self.values.append(self._seen[id(value)][0])
            else:
                self._seen[id(value)] = len(self.values), value
                inside = self._inside(value)
                self.values.append((id(kind), len(inside)))
                waiting += inside
        if waiting:
            self.obstacle = f"it can read more than {_MOST_VALUES:,} Python values"

    def _table(self, table: dict[Any, Any], keys: Keys) -> tuple[Any, ...]:
        self._tables.append(table)
        # `move_to_end` does not count as a write.
        if isinstance(table, collections.OrderedDict) and len(table) > 1:
            self._hold(table)
        self._contents.append((keys, entries := _entries(table, keys)))
        return entries

    def _hold(self, holder: object) -> None:
        """Watches what it refers to: a list's items, a cell's value, an object's class or slots."""
        self._holders += [holder, _BOUNDARY]
        self._held += gc.get_referents(holder, _BOUNDARY)

    def _probe(self, read: Callable[[], object]) -> object:
        self._probes.append((read, value := read()))
        return value

    def _inside(self, value: Any) -> Sequence[object]:
        """What the walk goes on to. It has the id of anything that only itself can stand for."""
        kind = type(value)
        if kind is tuple or kind is frozenset or kind is torch.Size:
            return tuple(value)
        if kind in (dict, collections.OrderedDict):
            return self._table(value, self._keys)
        if kind is set and self._keys:
            self._hold(value)
            return [member for member in value if member in self._keys]
        if issubclass(kind, torch.Tensor):
            return self._in_tensor(value)
        if issubclass(kind, type):
            return self._in_class(value)
        if issubclass(kind, types.ModuleType):
            return self._in_python_module(value)
        if kind is types.FunctionType:
            return self._in_function(value)
        if kind is types.CellType:
            self._hold(value)
            return gc.get_referents(value)
        if kind in _WRAPPERS:
            return gc.get_referents(value)
        if kind is types.BuiltinMethodType and not isinstance(value.__self__, types.ModuleType):
            return value.__name__, value.__self__
        return self._in_hidden_state(value) or self._in_object(value)

    def _in_hidden_state(self, value: Any) -> Sequence[object]:
        """For an object that only its methods can look into."""
        kind = type(value)
        if issubclass(kind, np.ndarray) and value.dtype.hasobject:
            return [self._probe(lambda: tuple(value.flat))]
        if issubclass(kind, np.ndarray | bytearray) or kind.__module__ == "array":
            self._summed += (size := np.asarray(value).nbytes)
            is_small = size <= writes.MOST_EXPOSED
            return [id(value), is_small and self._probe(functools.partial(_checksum, value))]
        if issubclass(kind, threading.local):
            return [kind, self._probe(lambda: _entries(vars(value), None))]
        if kind is contextvars.ContextVar:
            return [self._probe(lambda: value.get(None))]
        if issubclass(kind, logging.Logger) and self._keys is None:
            return [id(value), self._probe(value.getEffectiveLevel)]
        if kind is weakref.ref:
            return [value()]
        if is_memoised(value):
            return [value.__wrapped__, self._probe(lambda: value.cache_info().misses)]
        if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
            self.obstacle = f"it can read an iterator ({kind.__name__}), whose place cannot be seen"
        return ()

    def _in_object(self, value: Any) -> Sequence[object]:
        kind = type(value)
        is_module = issubclass(kind, torch.nn.Module)
        is_opaque = issubclass(kind, _OPAQUE) or str(kind.__module__).startswith(_OPAQUE_PACKAGES)
        slots = copyreg._slotnames(kind)  # type: ignore[attr-defined]
        fields = kind.__dictoffset__ and not issubclass(kind, tuple) and vars(value)
        has_parts = fields != 0 or slots or issubclass(kind, (*_SEQUENCES, dict, tuple))
        if (is_opaque and not is_module) or not has_parts:
            return [id(value)]
        # An equal object will do in its place, unless it may have state that its fields lack.
        is_open = is_module or kind in _SEQUENCES or is_data(value)
        inside = [kind, is_open or id(value), *(getattr(value, name, None) for name in slots)]
        if isinstance(fields, dict):
            by_name = is_module and self._reads.users_names.isdisjoint(("vars", "__dict__"))
            inside += self._table(fields, self._module_names if by_name else None)
        if issubclass(kind, dict):
            inside += self._table(value, self._keys)
        elif is_module and not slots:
            self._modules.append(value)
        else:
            self._hold(value)
            inside += value if issubclass(kind, (*_SEQUENCES, tuple)) else ()
        return inside

    @functools.cached_property
    def _module_names(self) -> frozenset[str]:
        return self._names - HOOK_TABLES.difference(FORWARD_HOOK_TABLES)

    def _in_tensor(self, tensor: torch.Tensor) -> Sequence[object]:
        inside: list[object] = [id(tensor)]
        if not writes.is_dense(tensor):
            return inside
        self.tensors.append(tensor)
        # Only parameters and buffers are traced as fakes. Python can take any other for a number.
        is_number = tensor.numel() == 1 and id(tensor) not in self._members
        if is_number or any(x is tensor for x in self._reads.by_value):
            self._summed += tensor.untyped_storage().nbytes()
            inside.append(self._probe(functools.partial(writes.checksum, tensor)))
        asked = self._reads.users_names
        if "requires_grad" in asked:
            inside.append(self._probe(lambda: tensor.requires_grad))
        if not asked.isdisjoint(("getattr", "hasattr", *vars(tensor))):
            inside += self._table(vars(tensor), self._names)
        return inside

    def _namespace(self, table: dict[str, Any], is_users: bool) -> tuple[Any, ...]:
        may_compute_names = is_users and "getattr" in self._reads.users_names
        return self._table(table, _Public(self._names) if may_compute_names else self._names)

    def _in_class(self, kind: type) -> Sequence[object]:
        if kind.__module__ in sys.stdlib_module_names:
            return [id(kind)]
        (table,) = gc.get_referents(vars(kind))
        if kind is torch.nn.Module:
            return [id(kind), *self._table(table, self._names - _PATCHED_BY_TRACERS)]
        return [id(kind), *kind.__bases__, *self._namespace(table, is_users_class(kind))]

    def _in_python_module(self, module: types.ModuleType) -> Sequence[object]:
        # Its namespaces and ops appear as they are first asked for.
        if module is torch.ops:
            return [id(module)]
        entries = self._namespace(vars(module), is_users := is_users_module(module))
        if is_users or module.__name__.partition(".")[0] not in sys.stdlib_module_names:
            return [id(module), *entries]
        # Its functions may be patched. Its tables, such as `sys.modules`, change all the time.
        return [id(module), *(x if type(x) in _PLAIN or x is sys.argv else id(x) for x in entries)]

    def _in_function(self, function: types.FunctionType) -> Sequence[object]:
        code, wrapped = function.__code__, vars(function).get("__wrapped__")
        has_run = code in self._reads.code
        if is_trusted(code.co_filename):
            cells = function.__closure__ if has_run else None
            return [id(function), wrapped, *gc.get_referents(*cells or ())]
        if not has_run:
            return [id(function), wrapped, *self._table(vars(function), self._names)]
        self._hold(function)
        parts = function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)
        return [id(function), id(code), *parts]

    def _tables_are_kept(self) -> bool:
        versions = self._read_versions()
        if versions.tobytes() != self._versions.tobytes():
            for at in np.flatnonzero(versions != self._versions):
                keys, entries = self._contents[at]
                if not is_same(_entries(self._tables[at], keys), entries):
                    return False
            self._versions = versions
        return True

    def _tensors_are_kept(self) -> bool:
        if self._are_untouched():
            return True
        if not all(map(writes.is_dense, self.tensors)):
            return False
        are_untouched = layouts.untouched(self.tensors)
        if self.moved() or list(map(_form, self.tensors)) != self._forms:
            return False
        self._are_untouched = are_untouched
        return True

    def moved(self) -> list[torch.Tensor]:
        """The tensors that have been given other memory, as `module.to(dtype)` does."""
        pairs = zip(self.tensors, self._addresses)
        return [x for x, address in pairs if not writes.is_dense(x) or read_address(x) != address]

    def is_current(self) -> bool:
        """Whether a walk would pass through the same objects. It may meet equal ones if not."""
        return (
            self._tables_are_kept()
            and self._read_modules() == self._classes_and_dicts
            and len(held := gc.get_referents(*self._holders)) == len(self._held)
            and all(map(operator.is_, held, self._held))
            and self._tensors_are_kept()
            and all(is_same(read(), value) for read, value in self._probes)
        )


def _modes() -> str:
    return repr(function_modes())


class Guard:
    """The state of `roots`, as far as `reads` shows it to matter. The first root is the model."""

    def __init__(self, roots: Sequence[object], reads: Reads) -> None:
        self._take = functools.partial(Snapshot, tuple(roots), reads)
        self.snapshot = self._take()

    def is_current(self) -> bool:
        return self.snapshot.is_current()

    def holds(self) -> bool:
        if self.snapshot.is_current():
            return True
        now = self._take()
        if now.values != self.snapshot.values:
            return False
        self.snapshot = now
        return True
