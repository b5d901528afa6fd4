"""What a model keeps in Python between calls: attributes, buffers, containers and closures.

A trace records only tensor ops, so whatever `forward` changes here has to be found by looking.
"""

import collections
import functools
import io
import pickle
import random
import sys
import threading
import types
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from tvmcast.compiler.frontends.torch.capture.private_modules import PrivateModules
from tvmcast.compiler.frontends.torch.capture.reads import Reads, is_installed, is_part_of
from tvmcast.compiler.frontends.torch.capture.structure import fields_of
from tvmcast.runtime.core.origin import is_users_file
from tvmcast.runtime.torch_compat import HOOK_TABLES, MEMBER_TABLES

_DEEPEST = 6
"""How many objects of installed libraries the search goes through, from the nearest module."""
# nn.LSTM's own list of its parameters, which it renews when tracing swaps them.
_IGNORED = {"_flat_weights", "_flat_weight_refs"}
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_PLAIN = (int, float, str, bytes)
_LARGEST_ARRAY = 16 << 20
"""The bytes up to which a NumPy array is copied. A change to a larger one cannot be undone."""
ABSENT = object()

Contents = dict[Hashable, Any]


class Ours:
    """An object of tvmcast's that a model holds, and that is no part of its state."""

    replaced: Any = None
    """What the model had in its place."""


class Place(NamedTuple):
    """A container that the model can change."""

    path: Callable[[Any], str]
    read: Callable[[], Contents]
    put: Callable[[Any, Any], object]
    """Sets one entry, or with `ABSENT` removes it."""
    is_container: bool = True
    """Otherwise its state is out of sight, and any of its methods may change it."""


class Change(NamedTuple):
    place: int
    key: Hashable
    old: Any
    new: Any


def stock_kind(entries: dict[Any, Any]) -> Any:
    """The built-in class of a dict. A subclass's own methods may import, download or raise."""
    kinds = (collections.OrderedDict, dict, type(entries))
    return next(kind for kind in kinds if isinstance(entries, kind))


def _in_dict(entries: Any, path: Callable[[Any], str], keys: set[str] | None = None) -> Place:
    kind = stock_kind(entries)

    def read() -> Contents:
        if keys is None:
            return dict(kind.items(entries))
        return {key: entries[key] for key in keys if key in entries}

    def put(key: Hashable, value: object) -> None:
        kind.__delitem__(entries, key) if value is ABSENT else kind.__setitem__(entries, key, value)

    return Place(path, read, put)


def _in_sequence(items: Any, path: str) -> Place:
    """A list, deque or set, as one entry: the tuple of what it holds."""

    def put(_: None, values: tuple[object, ...]) -> None:
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(values)

    return Place(lambda _: path, lambda: {None: tuple(items)}, put)


def _in_attributes(owner: object, path: Callable[[Any], str], read: Callable[[], Any]) -> Place:
    def put(name: str, value: object) -> None:
        assign: Callable[..., None] = setattr if isinstance(owner, type) else object.__setattr__
        delattr(owner, name) if value is ABSENT else assign(owner, name, value)

    return Place(path, read, put)


def _as_a_whole(path: str, save: Callable[[], object], load: Callable[[Any], object]) -> Place:
    """An object whose state only its own methods can reach, as one entry."""
    return Place(
        lambda _: path,
        lambda: {None: pickle.dumps(save())},
        lambda _, saved: load(pickle.loads(saved)),
        is_container=False,
    )


def _of_array(array: np.ndarray, path: str) -> Place:
    if array.nbytes <= _LARGEST_ARRAY:
        return _as_a_whole(path, lambda: array, functools.partial(np.copyto, array))
    return _as_a_whole(path, lambda: zlib.crc32(np.ascontiguousarray(array).data), bool)


def is_users_class(value: object) -> bool:
    module = sys.modules.get(value.__module__) if isinstance(value, type) else None
    is_builtin = module and module.__name__ in sys.builtin_module_names
    return bool(module and not is_builtin) and not is_installed(getattr(module, "__file__", ""))


def is_users_module(value: object) -> bool:
    file = vars(value).get("__file__") if isinstance(value, types.ModuleType) else None
    return bool(file) and not is_installed(file)


def is_memoised(value: Any) -> bool:
    """Whether it is a function of the user's under `functools.lru_cache`."""
    is_cache = type(value) is type(functools.cache(bool))
    code = getattr(value.__wrapped__, "__code__", None) if is_cache else None
    return code is not None and not is_installed(code.co_filename)


def _names_in(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _of_function(function: types.FunctionType) -> Iterator[Place]:
    code = function.__code__
    if not is_users_file(code.co_filename) or is_installed(code.co_filename):
        return
    names = _names_in(code)
    yield _in_dict(function.__globals__, str, names)
    for name in sorted(names):
        if is_users_module(module := function.__globals__.get(name)):
            yield _in_dict(vars(module), functools.partial("{}.{}".format, name), names)
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):

        def read(cell: types.CellType = cell) -> Contents:
            return {} if cell == types.CellType() else {"cell_contents": cell.cell_contents}

        yield _in_attributes(cell, functools.partial(lambda name, _: name, name), read)


def _class_attributes(kind: type) -> Contents:
    return {name: value for name, value in vars(kind).items() if not name.startswith("__")}


def _places_in(value: Any, path: str, private: PrivateModules | None) -> Iterator[Place]:
    def attribute(name: object) -> str:
        return f"{path}.{name}".removeprefix(".")

    if isinstance(value, torch.nn.Module):
        own = private.add(value) if private else vars(value)
        for entries in (own, *(own[name] for name in MEMBER_TABLES)):
            yield _in_dict(entries, attribute)
    elif type(value) in _DICTS:
        yield _in_dict(value, lambda key: f"{path}[{key!r}]")
    elif isinstance(value, dict) and is_users_class(type(value)):
        yield _in_dict(value, lambda key: f"{path}[{key!r}]")
        yield _in_attributes(value, attribute, lambda: fields_of(value) or {})
    elif isinstance(value, list | set | collections.deque | bytearray):
        yield _in_sequence(value, path)
    elif isinstance(value, collections.UserDict | collections.UserList | threading.local):
        yield _in_dict(vars(value), attribute)
    elif is_memoised(value):
        yield _as_a_whole(path, lambda: value.cache_info().misses, lambda _: value.cache_clear())
    elif isinstance(value, types.FunctionType):
        yield from _of_function(value)
    elif is_users_class(value):
        yield _in_attributes(value, attribute, functools.partial(_class_attributes, value))
    elif type(value) is random.Random:
        yield _as_a_whole(path, value.getstate, value.setstate)
    elif isinstance(value, np.random.RandomState):
        yield _as_a_whole(path, functools.partial(value.get_state, False), value.set_state)
    elif isinstance(value, np.random.Generator):
        bits = value.bit_generator
        yield _as_a_whole(path, lambda: bits.state, functools.partial(setattr, bits, "state"))
    elif isinstance(value, np.ndarray):
        if value.flags.writeable and not (value.dtype.hasobject or isinstance(value, np.memmap)):
            yield _of_array(value, path)
    elif fields_of(value) is not None:
        yield _in_attributes(value, attribute, functools.partial(fields_of, value))


def _beyond(value: Any, path: str) -> list[tuple[object, str]]:
    """What `value` leads to, apart from the entries of its places."""
    if isinstance(value, tuple):
        return [(item, f"{path}[{at}]") for at, item in enumerate(value)]
    if isinstance(value, types.MethodType):
        return [(value.__self__, path), (value.__func__, path)]
    if isinstance(value, functools.partial):
        return [((value.func, value.args, value.keywords), path)]
    if isinstance(value, types.BuiltinMethodType):
        return [(value.__self__, path)]
    if isinstance(value, staticmethod | classmethod) or is_memoised(value):
        return [(value.__wrapped__, path)]
    if isinstance(value, property):
        return [(value.fget, path)]
    if isinstance(value, types.FunctionType):
        # A library's decorator leads to the user's function, and a default may be a container.
        own = () if is_installed(value.__code__.co_filename) else value.__defaults__
        return [((vars(value).get("__wrapped__"), own), path)]
    methods = (getattr(type(value), name, None) for name in ("forward", "__call__"))
    functions = (method for method in methods if isinstance(method, types.FunctionType))
    return [(each, path) for each in (*functions, *filter(is_users_class, type(value).__mro__))]


def _is_librarys(value: object) -> bool:
    kind = type(value)
    return kind.__module__ not in ("builtins", "collections", "types") and not is_users_class(kind)


def is_same(old: object, new: object) -> bool:
    if type(old) is type(new) is tuple:
        return len(old) == len(new) and all(map(is_same, old, new))
    return old is new or (type(old) is type(new) and type(old) in _PLAIN and old == new)


class PythonState:
    """With `private`, the places in modules are those of the trace's own copies."""

    def __init__(
        self, model: object, private: PrivateModules | None, arguments: Mapping[str, object]
    ) -> None:
        self.places: list[Place] = []
        self._hooks: list[Place] = []
        self.iterators: list[str] = []
        """The paths of any that it holds. Nothing shows whether a call has advanced one."""
        seen: dict[int, object] = {}
        roots = [("", getattr(model, "__self__", None)), ("", model), *arguments.items()]
        waiting = collections.deque((value, name, 0) for name, value in roots)
        while waiting:
            value, path, depth = waiting.popleft()
            depth = 0 if isinstance(value, torch.nn.Module) else depth + _is_librarys(value)
            is_leaf = isinstance(value, str | int | float | Ours | None)
            if id(value) in seen or depth > _DEEPEST or is_leaf:
                continue
            seen[id(value)], found = value, _beyond(value, path)
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                self.iterators.append(path)
            for place in _places_in(value, path, private):
                self.places.append(place)
                for key, child in place.read().items():
                    if key in HOOK_TABLES and isinstance(child, dict):
                        self._hooks.append(_in_dict(child, str))
                    elif key not in MEMBER_TABLES and key not in _IGNORED:
                        found.append((child, place.path(key)))
            waiting.extend((child, name, depth) for child, name in found)

    def read(self) -> list[Contents]:
        return [place.read() for place in (*self.places, *self._hooks)]

    def _differences(self, before: list[Contents]) -> Iterator[Change]:
        for at, (old, new) in enumerate(zip(before, self.read())):
            for key in {**old, **new}:
                if not is_same(old.get(key, ABSENT), new.get(key, ABSENT)):
                    yield Change(at, key, old.get(key, ABSENT), new.get(key, ABSENT))

    def changes(self, before: list[Contents]) -> list[Change]:
        found = self._differences(before)
        return [c for c in found if c.place < len(self.places) and c.key not in _IGNORED]

    def restore(self, before: list[Contents], is_ours: Callable[[Change], bool]) -> None:
        places = (*self.places, *self._hooks)
        for change in list(self._differences(before)):
            place = places[change.place]
            if not place.is_container or is_ours(change):
                place.put(change.key, change.old)


def generator_states() -> Mapping[str, Any]:
    """The states of Python's and NumPy's random generators, whose draws a trace would freeze."""
    return {"random": random.getstate(), "numpy.random": pickle.dumps(np.random.get_state())}


def rewind_generators(before: Mapping[str, Any], reads: Reads) -> list[str]:
    """Takes back what a trace drew from those generators, and names them."""
    drawn = [name for name, now in generator_states().items() if now != before[name]]
    # Otherwise another thread may have drawn, and would get the same numbers again.
    if drawn and (threading.active_count() == 1 or "random" in reads.names):
        random.setstate(before["random"])
        np.random.set_state(pickle.loads(before["numpy.random"]))
    return drawn


class Comparisons:
    """Gives the model numbers that note when it branches on them, and can flip each branch."""

    def __init__(self, flips: bool) -> None:
        self.lines: set[tuple[types.CodeType, int]] = set()
        self._kinds = {kind: self._watching(kind, flips) for kind in (int, float)}

    def watched(self, value: Any) -> Any:
        return self._kinds[type(value)](value) if type(value) in self._kinds else value

    def _watching(self, kind: type, flips: bool) -> type:
        def computing(name: str) -> Callable[..., object]:
            return lambda *operands: self.watched(getattr(kind, name)(*operands))

        def comparing(name: str) -> Callable[..., object]:
            def method(*operands: object) -> object:
                outcome, caller = getattr(kind, name)(*operands), sys._getframe(1)
                line = caller.f_code, caller.f_lasti
                is_library = (
                    is_part_of(caller.f_code.co_filename, "torch")
                    and "min_max" not in caller.f_code.co_name
                )
                if outcome is NotImplemented or is_library or line in self.lines:
                    return outcome
                # Only once, so that a loop still ends.
                self.lines.add(line)
                return outcome != flips

            return method

        arithmetic = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
        methods = {
            f"__{r}{op}__": computing(f"__{r}{op}__") for op in arithmetic for r in ("", "r")
        }
        tests = ("lt", "le", "gt", "ge", "eq", "ne", "bool")
        methods |= {f"__{op}__": comparing(f"__{op}__") for op in tests}
        return type(kind.__name__, (kind,), {**methods, "__hash__": kind.__hash__})
