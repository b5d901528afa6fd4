"""A model's arguments: their names, and the tensors inside them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvmcast.compiler import structure
from tvmcast.runtime.errors import ArgumentError

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def parameter_names(function: Callable[..., Any]) -> tuple[list[str], str]:
    """The names of the positional parameters, and of the one that takes any further ones."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return [], "args"
    rest = [p.name for p in parameters if p.kind is inspect.Parameter.VAR_POSITIONAL]
    return [p.name for p in parameters if p.kind in _POSITIONAL], rest[0] if rest else "args"


class Arguments:
    """The shape of one call. Later calls may pass the same arguments by position or by name."""

    def __init__(
        self, names: tuple[list[str], str], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._positional, self.rest = names
        self._count = len(args)
        self.examples: dict[str, Any] = {}
        """Each tensor of the example call, under its path."""
        self.templates = {
            name: structure.take_apart(value, name, self.examples)
            for name, value in self._by_name(args, kwargs).items()
        }

    def _by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        named = dict(zip(self._positional, args))
        for at, value in enumerate(args[len(named) :]):
            named[f"{self.rest}[{at}]"] = value
        for name, value in kwargs.items():
            if name in named:
                raise ArgumentError(f"argument '{name}' was given both by position and by name")
            named[name] = value
        return named

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The tensors of a call, in the order of `examples`."""
        named = self._by_name(args, kwargs)
        if named.keys() != self.templates.keys():
            expected, given = (f"{len(x)} ({', '.join(x)})" for x in (self.templates, named))
            raise ArgumentError(f"wrong arguments: expected {expected}, got {given}")
        leaves: list[Any] = []
        for name, template in self.templates.items():
            structure.match(template, named[name], name, leaves)
        return leaves

    def rebuild(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The example call, on other tensors."""
        leaves = iter(tensors)
        values = [(name, structure.put_together(t, leaves)) for name, t in self.templates.items()]
        return [value for _, value in values[: self._count]], dict(values[self._count :])
