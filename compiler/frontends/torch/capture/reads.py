"""Records which Python code runs while a model is traced, and so what it can have read."""

import contextlib
import dis
import functools
import gc
import logging
import os
import signal
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from tvmcast.runtime.core.origin import is_users_file
from tvmcast.runtime.errors import CaptureError
from tvmcast.runtime.torch_compat import NATIVE_MODULE

_PACKAGES = (*site.getsitepackages(), site.getusersitepackages(), *torch.__path__, *np.__path__)
_STANDARD = (sysconfig.get_path("stdlib"), "<frozen ")
_TRACER = ("sympy", "mpmath", "numpy", "typing_extensions")
_TRUSTED = ("torch", "transformers")
"""These keep nothing but tensors in a caller's containers, and only log."""
_OUTSIDE = {"_io", "_queue", "_random", "_socket", "io", "posix", "random", "time"}
_STATEFUL = ("datetime.now", "datetime.today", "date.today", "input", "print", "Generator.")
_SETTINGS = ("_get_", "get_")
_MODES = (torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_num_threads)
_MUTATORS = (
    "add append appendleft clear delattr discard extend extendleft heappop heappush heappushpop "
    "heapreplace insert insort move_to_end pop popitem popleft remove reverse rotate setattr "
    "setdefault setitem shuffle sort subtract update __setattr__ __setitem__"
)
_CAPTURE = os.path.dirname(__file__) + "/"
"""Its code runs at each look at a module, and reads nothing for the model."""
_HANDLE_RECORD = logging.Logger.handle.__code__
_READ_VARIABLE = os.environ.__getitem__.__code__


class HasEffects(CaptureError):
    """A call does something that a graph would not do again."""


def _is_packaged(file: str) -> bool:
    # A .pth file or PYTHONPATH can add another environment's packages.
    return file.startswith(_PACKAGES) or "/site-packages/" in file or "/dist-packages/" in file


def is_installed(file: str | None) -> bool:
    return bool(file and (_is_packaged(file) or file.startswith(_STANDARD)))


def _is_standard(file: str) -> bool:
    return file.startswith(_STANDARD) and not _is_packaged(file)


def is_part_of(file: str, *packages: str) -> bool:
    """Whether the file is in one of these packages, and not just in a folder of its name."""
    names = (getattr(sys.modules.get(package), "__file__", None) for package in packages)
    return file.startswith(tuple(name.removesuffix("__init__.py") for name in names if name))


def is_trusted(file: str) -> bool:
    return is_installed(file) and is_part_of(file, *_TRUSTED)


@functools.lru_cache(maxsize=4096)
def _is_models(file: str) -> bool:
    if _is_standard(file) or is_part_of(file, *_TRACER):
        return False
    return is_users_file(file) or is_part_of(file, "torch.nn")


def _strings(constants: Any) -> Iterator[str]:
    for each in constants:
        if isinstance(each, str):
            yield each
        elif isinstance(each, tuple | frozenset):
            yield from _strings(each)


class _Names(NamedTuple):
    """The names in one function's bytecode."""

    all: frozenset[str]
    globals: frozenset[str]
    imported: frozenset[str]
    stored: frozenset[str]
    mutates: bool
    """Whether it may change a container, under a key that the bytecode does not show."""


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> _Names:
    steps = list(dis.get_instructions(code))

    def operands(*kinds: str) -> frozenset[str]:
        return frozenset(step.argval for step in steps if step.opname.endswith(kinds))

    names = frozenset((code.co_name, *code.co_names, *_strings(code.co_consts)))
    in_globals = operands("_GLOBAL", "LOAD_NAME")
    stored = operands("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL")
    rebinds_a_cell = not operands("STORE_DEREF").isdisjoint(code.co_freevars)
    in_place = any(step.opname == "BINARY_OP" and step.argrepr.endswith("=") for step in steps)
    return _Names(
        names,
        names if "globals" in in_globals else in_globals,
        operands("IMPORT_NAME"),
        stored | {"cell_contents"} if rebinds_a_cell else stored,
        in_place
        or bool(operands("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"))
        or not names.isdisjoint(_MUTATORS.split()),
    )


def _callers_line(frame: FrameType | None) -> str | None:
    """The model's own line that led here through nothing but the standard library."""
    while frame and _is_standard(frame.f_code.co_filename):
        frame = frame.f_back
    file = frame.f_code.co_filename if frame else ""
    is_own = _is_models(file) and not is_trusted(file)
    return f"{file}:{frame.f_lineno}" if frame and is_own else None


def _code_of(function: Any) -> CodeType | None:
    while isinstance(function, functools.partial):
        function = function.func
    is_object = callable(function) and not hasattr(function, "__code__")
    return getattr(type(function).__call__ if is_object else function, "__code__", None)


def _interrupts(handler: FrameType) -> bool:
    """Whether a signal made this call, which then passes the frame that it came in."""
    given = (x[-1] if type(x) is tuple and x else x for x in handler.f_locals.values())
    return any(x is handler.f_back for x in given)


def _asked_by_model(frame: FrameType) -> bool:
    """Whether this code is the model's own, or a wrapper of PyTorch's that the model called."""
    for caller in (frame, frame.f_back):
        file = caller.f_code.co_filename if caller else ""
        if _is_models(file):
            return not is_trusted(file)
    return False


class Reads:
    """With `refuses_effects`, a trace stops before it prints, or reads a clock or a file."""

    def __init__(self, refuses_effects: bool = False) -> None:
        self.refuses_effects = refuses_effects
        self.names: set[str] = set()
        """Each attribute or key that any of the code names, or that was looked up on a module."""
        self.users_names: set[str] = set()
        """Those in code that is not installed."""
        self.code: set[CodeType] = set()
        self.globals: dict[int, tuple[dict[str, Any], set[str]]] = {}
        """The globals of that code, by id, each with the names that it uses."""
        self.imported: set[str] = set()
        self.variables: set[str] = set()
        """Those of the environment."""
        self.modes: dict[Callable[[], object], object] = {}
        """PyTorch's settings that the model asked for, and the answers."""
        self.by_value: list[torch.Tensor] = []
        """The model's tensors that it turned into lists or arrays."""
        self.effect: str | None = None
        self.bypasses_modules = False
        """Whether the code sets attributes with `object.__setattr__`."""
        self._stored: set[str] = set()
        self._mutates = False
        self._seen: set[tuple[int, int]] = set()
        self._aside: FrameType | None = None
        """The frame of an import, a signal handler or a trusted log: not the model's work."""
        self._handlers: set[int] = set()
        """The ids of the signal handlers' code, whose own hash is slow."""
        self._collector: int | None = None
        """The thread that is collecting garbage, and so running finalisers."""

    def may_have_written(self, key: object) -> bool:
        """False if only another thread can have changed the entry with this key."""
        return self._mutates or key in self._stored

    def _note_code(self, frame: FrameType) -> None:
        code, file = frame.f_code, frame.f_code.co_filename
        self._seen.add((id(code), id(frame.f_globals)))
        # Such as the methods of a dataclass.
        if file == "<string>" and not _is_models(file := frame.f_globals.get("__file__", file)):
            return
        names = _names_in(code)
        self.code.add(code)
        self.names |= names.all
        self._stored |= names.stored
        _, used = self.globals.setdefault(id(frame.f_globals), (frame.f_globals, set()))
        used |= names.globals
        if not is_trusted(file):
            self._mutates |= names.mutates
            names_a_base = not names.all.isdisjoint(("object", "Module"))
            self.bypasses_modules |= names_a_base and "__setattr__" in names.all
        if not is_installed(file):
            self.users_names |= names.all
            self.imported |= names.imported

    def note_unguarded(self, what: str, frame: FrameType) -> None:
        if self.refuses_effects and (line := _callers_line(frame)):
            self.effect = f"{what} ({line}), which must happen on every call"
            raise HasEffects(self.effect)

    def _note_builtin(self, frame: FrameType, function: Any) -> None:
        owner = getattr(function, "__self__", None)
        package = getattr(function, "__module__", None) or type(owner).__module__
        name = getattr(function, "__qualname__", "")
        if package in _OUTSIDE or name.startswith(_STATEFUL):
            self.note_unguarded(f"it calls {name}", frame)
        elif package == NATIVE_MODULE and name.startswith(_SETTINGS) and function not in _MODES:
            if _asked_by_model(frame):
                with contextlib.suppress(TypeError):
                    self.modes[function] = function()
        elif _is_models(file := frame.f_code.co_filename):
            self.names.add(name)
            if function in _MODES and not is_trusted(file):
                self.modes[function] = function()

    def _note(self, frame: FrameType, event: str, argument: object) -> None:
        code = frame.f_code
        if code.co_filename.startswith(_CAPTURE):
            return
        if self._aside:
            if event == "return" and frame is self._aside:
                self._aside = None
        elif self._collector and self._collector == threading.get_ident():
            pass
        elif event == "c_call":
            self._note_builtin(frame, argument)
        elif event == "call":
            if code is _READ_VARIABLE:
                self.variables.add(frame.f_locals["key"])
            elif (
                code.co_name in ("_find_and_load", "_find_spec")
                or (id(code) in self._handlers and _interrupts(frame))
                or (code is _HANDLE_RECORD and is_trusted(frame.f_locals["record"].pathname))
            ):
                self._aside = frame
            elif _is_models(code.co_filename) and (id(code), id(frame.f_globals)) not in self._seen:
                self._note_code(frame)

    def _before_collecting(self, phase: str, _: object) -> None:
        self._collector = threading.get_ident()

    def _after_collecting(self, phase: str, _: object) -> None:
        self._collector = self._collector if phase == "start" else None

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self.effect = None
        self._handlers = {id(_code_of(signal.getsignal(each))) for each in signal.valid_signals()}
        stock, before = torch.nn.Module.__getattribute__, sys.getprofile()
        # CPython drops a hook that raises, even while a call further out is about to use it.
        hook, around = self._note, (self._before_collecting, self._after_collecting)

        def look_up(module: Any, name: str) -> object:
            self.names.add(name)
            return stock(module, name)

        with mock.patch.object(torch.nn.Module, "__getattribute__", look_up):
            try:
                gc.callbacks[:] = [around[0], *gc.callbacks, around[1]]
                sys.setprofile(hook)
                yield
            finally:
                sys.setprofile(before if callable(before) else None)
                # cProfile's hook is in C, and only its own method puts it back.
                getattr(before, "enable", bool)()
                gc.callbacks[:] = [each for each in gc.callbacks if each not in around]
                self._aside = self._collector = None
        # The model may have caught the error.
        if self.effect:
            raise HasEffects(self.effect)
