"""Changes the methods of PyTorch's types that are written in C++, which Python forbids."""

import ctypes
from collections.abc import Callable
from typing import Any

WORD = ctypes.sizeof(ctypes.c_void_p)
_FLAGS_WORD, _IMMUTABLE = 21, 1 << 8
"""Where a Python type has its flags, and the one that forbids setting its attributes."""
_NEW_SLOT = 65


def constructor(kind: type) -> Callable[[type, tuple[object, ...], dict[str, object]], Any]:
    """The type's `__new__` as it is now, which still works after that is replaced."""
    slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    address = slot(("PyType_GetSlot", ctypes.pythonapi))(kind, _NEW_SLOT)
    return ctypes.PYFUNCTYPE(*[ctypes.py_object] * 4)(address)


def set_methods(kind: type, **methods: object) -> None:
    """Does nothing on a Python whose types have another layout."""
    flags = ctypes.c_ulong.from_address(id(kind) + _FLAGS_WORD * WORD)
    if flags.value != kind.__flags__:
        return
    flags.value &= ~_IMMUTABLE
    for name, method in methods.items():
        setattr(kind, name, method)
    flags.value |= _IMMUTABLE
