"""A vendor's C library through ctypes. A test checks each declaration against the real headers."""

import abc
import contextlib
import ctypes
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from tvmcast.runtime.errors import AllocationError, TargetError

ADDRESS = HANDLE = ctypes.c_void_p
INT, UINT, SIZE, WORD = ctypes.c_int, ctypes.c_uint, ctypes.c_size_t, ctypes.c_uint64
BYTE, TEXT = ctypes.c_ubyte, ctypes.c_char_p
TO = ctypes.POINTER
LAUNCH = (HANDLE, *[UINT] * 7, HANDLE, ADDRESS, ADDRESS)
"""A kernel, its grid and block, shared bytes, the stream, its parameters, and extras."""
NO_GPU = "no GPU is visible"


class Vendor(abc.ABC):
    """Each function is an attribute named for its role, and raises unless it succeeds."""

    kind: ClassVar[str]
    dlpack_type: ClassVar[int]
    most_threads: ClassVar[int]
    """In one launch."""
    most_updates: ClassVar[float] = math.inf
    """How many calls may change a graph's nodes before it is built again."""
    functions: ClassVar[Mapping[str, tuple[Any, ...]]]
    """By role, the symbol and the types of its parameters."""
    constants: ClassVar[Mapping[str, tuple[str, int]]]
    """By role, the expression in C and its value."""
    structures: ClassVar[Mapping[str, type[ctypes.Structure]]]

    def __init__(self) -> None:
        self._library = self._open()
        self.start()

    @abc.abstractmethod
    def start(self) -> None:
        """Raises if there is no GPU."""

    @abc.abstractmethod
    def libraries(self) -> Sequence[str | Path]:
        """Where to look, in order."""

    @abc.abstractmethod
    def error_name(self, status: int) -> str: ...

    @abc.abstractmethod
    def architecture(self, index: int) -> str: ...

    @abc.abstractmethod
    def using(self, index: int) -> contextlib.AbstractContextManager[None]:
        """Makes a GPU this thread's, and then restores the one that was."""

    @abc.abstractmethod
    def kernel_node(self, function: int, blocks: int, threads: int, parameters: int) -> Any:
        """A launch, as a graph holds it."""

    @abc.abstractmethod
    def needs_of(self, image: bytes) -> str:
        """What a module that would not load asks of the driver."""

    def _open(self) -> ctypes.CDLL:
        errors = []
        for place in self.libraries():
            try:
                return ctypes.CDLL(str(place))
            except OSError as error:
                errors.append(error)
        # One that is there and will not load says the most.
        clearest = min(errors, key=lambda error: "No such file" in str(error))
        raise TargetError(f"there is no GPU driver here ({clearest})")

    def unchecked(self, role: str) -> Any:
        symbol, *types = self.functions[role]
        if not hasattr(self._library, symbol):
            raise TargetError(f"the GPU's driver is too old: it has no {symbol}")
        function = self._library[symbol]
        function.argtypes = types
        return function

    def constant(self, role: str) -> int:
        return self.constants[role][1]

    def __getattr__(self, role: str) -> Callable[..., None]:
        if role not in self.functions:
            raise AttributeError(role)
        function = self.unchecked(role)

        def call(*arguments: object) -> None:
            if status := function(*arguments):
                if status == self.constant("no device"):
                    raise TargetError(NO_GPU)
                is_full = status == self.constant("out of memory")
                message = f"{function.__name__} failed with {self.error_name(status)}"
                raise (AllocationError if is_full else TargetError)(message)

        setattr(self, role, call)
        return call

    def has_happened(self, event: int) -> bool:
        if status := self.unchecked("query")(event):
            # HIP keeps this too as the thread's last error, and naming it clears that.
            name = self.error_name(status)
            if status != self.constant("not ready"):
                raise TargetError(f"an event failed with {name}")
        return not status

    def made(self, role: str, *arguments: object) -> int:
        """Calls a function whose first parameter receives its result."""
        result = self.functions[role][1]._type_()
        getattr(self, role)(result, *arguments)
        return result.value or 0


def pytorch_library(name: str) -> list[Path]:
    """PyTorch's own copy, if it brings one. A second copy would not know its streams."""
    torch = sys.modules.get("torch")
    return list(Path(str(torch.__file__)).parent.glob(f"lib/{name}*")) if torch else []
