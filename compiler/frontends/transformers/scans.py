"""Makes transformers' recurrences over a sequence trace as our op.

Its models call them through hooks that name a kernel, and that fall back on a reference function.
"""

import contextlib
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tvmcast.compiler.frontends.torch.capture.python_state import Ours
from tvmcast.compiler.frontends.torch.capture.reads import is_trusted
from tvmcast.compiler.frontends.transformers.recurrences import FORMS, Form
from tvmcast.runtime.core import versions
from tvmcast.runtime.torch_compat import pytree
from tvmcast.runtime.torch_compat.tracer import untraced

with versions.private_names("transformers"):
    from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_SAMPLE_SIZES = {"b": 2, "t": 5, "g": 2, "h": 4, "k": 3, "v": 6, "1": 1}
_LOG_DECAYS = ("A", "g")
_PACKED = ("cu_seqlens", "seq_idx")
"""The hook raises if it is given these."""


def _closure(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    return {name: cell.cell_contents for name, cell in cells}


def _hook(value: object) -> Any:
    """The function inside a hook. With the package `kernels`, a module is put around it."""
    if isinstance(value, torch.nn.Module) and hasattr(type(value), "kernel_layer_name"):
        return None if "forward" in vars(value) else _closure(type(value).forward).get("func")
    return value


_STOCK = _hook(use_kernel_func_from_hub_with_fallback("", "builtins")(lambda: None))
with versions.private_names("transformers"):
    versions.require("transformers", types.SimpleNamespace(**_closure(_STOCK)), "func_name")


def _axes(form: Form) -> dict[str, str]:
    return dict(entry.split("=") for entry in form.axes.split())


def _fits(form: Form, named: dict[str, Any]) -> bool:
    """Whether the form takes these arguments, with no tensor broadcast."""
    try:
        inspect.signature(form.compute).bind(**named)
    except TypeError:
        return False
    axes, sizes = _axes(form), {"1": 1}
    for name, x in named.items():
        if isinstance(x, Tensor):
            if name not in axes or x.ndim != len(axes[name]) or x.dtype not in _FLOATS:
                return False
            if any(sizes.setdefault(axis, n) != n for axis, n in zip(axes[name], x.shape)):
                return False
    return sizes.get("h", 1) % sizes.get("g", 1) == 0


def _agrees(form: Form, reference: Callable[..., Any], settings: dict[str, Any]) -> bool:
    """Whether both give and write the same on small tensors, which stand in for each `Tensor`."""

    def results(function: Callable[..., Any]) -> Any:
        named, generator = dict(settings), torch.Generator().manual_seed(0)
        for name, axes in _axes(form).items():
            if named[name] is Tensor:
                shape = [_SAMPLE_SIZES[axis] for axis in axes]
                x = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
                named[name] = -x if name in _LOG_DECAYS else x - 0.25
        given = [x for x in named.values() if isinstance(x, Tensor)]
        return pytree.tree_leaves([function(**named), given])

    with untraced(), torch.autocast("cpu", enabled=False):
        try:
            torch.testing.assert_close(results(form.compute), results(reference), atol=1e-5, rtol=0)
        except Exception:
            return False
    return True


class _Replacement(Ours):
    """Stands in for a hook, and calls it wherever we may not compute what it would."""

    def __init__(self, stock: Any, reference: Callable[..., Any], forms: list[Form]) -> None:
        self.replaced, self._reference, self._forms = stock, reference, forms
        self._thread, self._verdicts = threading.get_ident(), dict[str, bool]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.replaced, name)

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments that the reference function names. The hook drops the others."""
        signature = inspect.signature(self._reference)
        bound = signature.bind(*args, **{k: kwargs[k] for k in signature.parameters if k in kwargs})
        bound.apply_defaults()
        return {name: x for name, x in bound.arguments.items() if name != "kwargs"}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == self._thread and all(kwargs.get(x) is None for x in _PACKED):
            named = self._named(args, kwargs)
            settings = {name: Tensor if isinstance(x, Tensor) else x for name, x in named.items()}
            # The chunks' length changes no value, and the time that the check takes.
            settings |= {"chunk_size": 4} if "chunk_size" in settings else {}
            for form in (form for form in self._forms if _fits(form, named)):
                if (key := repr((form.axes, settings))) not in self._verdicts:
                    self._verdicts[key] = _agrees(form, self._reference, settings)
                if self._verdicts[key]:
                    return form.compute(**named)
        return self.replaced(*args, **kwargs)


def _replacement(value: object) -> _Replacement | None:
    hook = _hook(value)
    if type(hook) is not types.FunctionType or hook.__code__ is not _STOCK.__code__:
        return None
    kernel, reference = _closure(hook)["func_name"], vars(hook)["__wrapped__"]
    forms = [form for form in FORMS if kernel in form.kernels.split()]
    is_stock = reference is inspect.unwrap(hook) and is_trusted(reference.__code__.co_filename)
    return _Replacement(value, reference, forms) if forms and is_stock else None


@contextlib.contextmanager
def replaced(model: torch.nn.Module) -> Iterator[None]:
    names = {
        kind.__module__ for each in {type(x) for x in model.modules()} for kind in each.__mro__
    }
    tables = [vars(sys.modules[name]) for name in names if name.startswith("transformers.models.")]
    found = [(table, name, _replacement(x)) for table in tables for name, x in list(table.items())]
    swaps = [(table, name, ours) for table, name, ours in found if ours]
    try:
        for table, name, ours in swaps:
            table[name] = ours
        yield
    finally:
        for table, name, ours in swaps:
            if table.get(name) is ours:
                table[name] = ours.replaced
