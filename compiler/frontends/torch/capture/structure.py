"""Takes a model's own arguments and results apart into tensors, and templates to rebuild them."""

import argparse
import contextlib
import copy
import copyreg
import enum
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arguments import Arguments, ParameterNames
from tvmcast.runtime.execution.structure import Constant, Container, Outputs, Parts, Slot, Template
from tvmcast.runtime.torch_compat import pytree

TENSORS = (torch.Tensor, np.ndarray)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
TRACED = (torch.Tensor, *_SYMBOLIC)
_OPAQUE = (type, types.ModuleType, enum.Enum, torch.nn.Module, *TENSORS, *_SYMBOLIC)
_NUMBER = np.dtype("V1")
"""The dtype of an array that stands for a number in a `sample`."""
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def is_data(value: object) -> bool:
    is_namespace = isinstance(value, types.SimpleNamespace | argparse.Namespace)
    return is_namespace or hasattr(type(value), "__dataclass_fields__")


def fields_of(value: object) -> dict[str, object] | None:
    """The attributes of an object that is only data. A logger or a function is not."""
    kind = type(value)
    # `make_dataclass` leaves its classes in the module `types`.
    is_library = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    if isinstance(value, _OPAQUE) or (is_library and not is_data(value)):
        return None
    slots = [name for name in copyreg._slotnames(kind) if hasattr(value, name)]  # type: ignore[attr-defined]
    if not slots and not hasattr(value, "__dict__"):
        return None
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots}}


def _one_level(value: object) -> tuple[list[object], pytree.TreeSpec]:
    seen: list[None] = []

    def is_child(_: object) -> bool:
        seen.append(None)
        return len(seen) > 1

    return pytree.tree_flatten(value, is_leaf=is_child)


def _open(kind: type, value: Any) -> Parts | None:
    """The labelled parts of `value`, if it is a container of this kind."""
    if type(value) is not kind and not {kind, type(value)} <= {list, tuple}:
        return None
    if kind in (list, tuple, torch.Size):
        return {f"[{at}]": child for at, child in enumerate(value)}
    if kind is Outputs:
        return {f"[{name!r}]": child for name, child in zip(value.names, value)}
    if not pytree.tree_is_leaf(value):
        children = _one_level(value)[0]
        keys = value if isinstance(value, dict) else range(len(children))
        return {f"[{key!r}]": child for key, child in zip(keys, children)}
    fields = fields_of(value)
    return None if fields is None else {f".{name}": field for name, field in fields.items()}


def _instance(kind: type, labels: Sequence[str], fields: list[object]) -> object:
    base: Any = types.SimpleNamespace if issubclass(kind, types.SimpleNamespace) else object
    instance = base.__new__(kind)
    for label, field in zip(labels, fields):
        if hasattr(instance, "__dict__") and label[1:] not in copyreg._slotnames(kind):  # type: ignore[attr-defined]
            vars(instance)[label[1:]] = field
        else:
            object.__setattr__(instance, label[1:], field)
    return instance


def _size(sizes: list[Any]) -> tuple[object, ...]:
    return (
        torch.Size(sizes) if all(isinstance(n, int | torch.SymInt) for n in sizes) else tuple(sizes)
    )


def _itself(value: object, labels: Sequence[str], fields: list[object]) -> object:
    """The object, unless someone has changed it since it had these fields."""
    now = _open(type(value), value) or {}
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if list(now) != labels or list(now.values()) != fields:
            return _instance(type(value), labels, fields)
    return value


def _rebuilder(
    value: object, labels: list[str], has_tensors: bool
) -> Callable[[list[Any]], object]:
    if type(value) in (list, tuple, torch.Size):
        return _size if isinstance(value, torch.Size) else type(value)
    if isinstance(value, Outputs):
        return functools.partial(Outputs, value.names)
    if not pytree.tree_is_leaf(value):
        return _one_level(value)[1].unflatten
    if has_tensors or is_data(value):
        return functools.partial(_instance, type(value), labels)
    return functools.partial(_itself, value, labels)


def take_apart(
    value: object, name: str, leaves: dict[str, object], parents: tuple[int, ...] = ()
) -> Template:
    """The template of `value`. Its tensors are added to `leaves` under their paths.

    The rest is recorded field by field, so that a change made in place later does not go unseen.
    """
    if isinstance(value, TENSORS + _SYMBOLIC):
        leaves[name] = value
        is_sample = isinstance(value, np.ndarray) and value.dtype == _NUMBER
        return Slot(len(leaves) - 1, is_sample or isinstance(value, _SYMBOLIC))
    parts = None if id(value) in parents else _open(type(value), value)
    if parts is None:
        return Constant(copy.copy(value) if isinstance(value, set | bytearray) else value)
    before, parents = len(leaves), (*parents, id(value))
    children = {label: take_apart(x, name + label, leaves, parents) for label, x in parts.items()}
    rebuild = _rebuilder(value, list(parts), len(leaves) > before)
    return Container(type(value).__name__, children, functools.partial(_open, type(value)), rebuild)


def sample(template: Template) -> object:
    """A value that `take_apart` makes this template of, and that pickles with no class of ours."""

    if isinstance(template, Container):
        return template.rebuild(list(map(sample, template.children.values())))
    if isinstance(template, Slot):
        return np.empty(0, _NUMBER) if template.is_number else torch.empty(0, device="cpu")
    return template.value


def compiled_in(template: Template) -> Iterator[object]:
    """The constants in a template, and the classes of its containers."""
    if isinstance(template, Container):
        yield from getattr(template.open, "args", ())
        for child in template.children.values():
            yield from compiled_in(child)
    elif isinstance(template, Constant):
        yield template.value


def parameter_names(function: Callable[..., object]) -> ParameterNames:
    """A module whose arguments' names are not Python's lists them in `parameter_names`."""
    listed = getattr(getattr(function, "__self__", None), "parameter_names", None)
    if isinstance(listed, ParameterNames):
        return listed
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ParameterNames([])
    rest = [p.name for p in parameters if p.kind is inspect.Parameter.VAR_POSITIONAL]
    return ParameterNames([p.name for p in parameters if p.kind in _POSITIONAL], *rest)


def arguments_of(
    parameters: ParameterNames, args: Sequence[object], kwargs: Mapping[str, object]
) -> Arguments:
    leaves: dict[str, object] = {}
    named = parameters.by_name(args, kwargs)
    templates = {name: take_apart(value, name, leaves) for name, value in named.items()}
    return Arguments(parameters, templates, list(leaves))


def as_tensor(value: object, name: str, allows_gpu: bool = False) -> torch.Tensor:
    """An argument as a PyTorch tensor, which shares its memory if it can."""
    array = arrays.as_array(value, name, allows_gpu)
    try:
        return arrays.to_torch(array)
    except (TypeError, ValueError, AttributeError):
        raise ArgumentError(f"argument '{name}': unsupported dtype {array.dtype}") from None
