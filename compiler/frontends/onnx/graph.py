"""An ONNX graph as plain Python objects."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np


class Declared(NamedTuple):
    """What a file says about a value. A size is a number, a name, or None if it has neither."""

    dtype: str | None = None
    shape: tuple[int | str | None, ...] | None = None


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    """With its domain in front, if that is not the default one."""
    name: str
    inputs: Sequence[str]
    """An optional input or output that is left out is ""."""
    outputs: Sequence[str]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    opset: int = 0
    is_cut: bool = False
    """Whether a trace has shown that this branch or loop cannot be a part of one static graph."""

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.op})"

    @property
    def bodies(self) -> list["Graph"]:
        return [value for value in self.attrs.values() if isinstance(value, Graph)]

    @functools.cached_property
    def reads(self) -> list[str]:
        """Its inputs, and what its bodies take from around them."""
        outer = (name for body in self.bodies for name in body.outer_names)
        return list(dict.fromkeys([*filter(None, self.inputs), *outer]))


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: Sequence[Node]
    """Each comes after those that it reads."""
    inputs: Sequence[str]
    outputs: Sequence[str]
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)
    declared: Mapping[str, Declared] = field(default_factory=dict)
    optional: Sequence[str] = ()
    """The constants that are only defaults, of inputs that a call may give."""

    def taking(self, optional: Collection[str]) -> "Graph":
        """The graph with these of its optional inputs after the others, and not as constants."""
        inputs = [*self.inputs, *(name for name in self.optional if name in optional)]
        constants = {name: x for name, x in self.constants.items() if name not in optional}
        return replace(self, inputs=inputs, constants=constants)

    @functools.cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @functools.cached_property
    def outer_names(self) -> list[str]:
        """The values that it reads and does not define."""
        own = {*self.inputs, *self.constants, *self.producers}
        read = [*(name for node in self.nodes for name in node.reads), *self.outputs]
        return [name for name in dict.fromkeys(read) if name not in own]

    def no_rows_of(self, name: str) -> tuple[str, list[int]]:
        """The dtype and shape of this output, stacked by a loop that never runs its body."""
        dtype, shape = self.declared.get(name, Declared())
        return dtype or "float32", [0, *(n if isinstance(n, int) else 0 for n in shape or ())]

    def cut_at(self, is_chosen: Callable[[Node], bool]) -> "Graph":
        """The graph with `is_cut` set on the chosen nodes, in its bodies too."""

        def marked(node: Node) -> Node:
            bodies = {k: x.cut_at(is_chosen) for k, x in node.attrs.items() if isinstance(x, Graph)}
            return replace(
                node, attrs={**node.attrs, **bodies}, is_cut=node.is_cut or is_chosen(node)
            )

        return replace(self, nodes=list(map(marked, self.nodes)))

    def nested(self) -> Iterator["Graph"]:
        """This graph, and every body inside it."""
        yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.nested()


def needed(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    """Those of `nodes` that `outputs` depend on."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            kept.append(node)
            wanted.update(node.reads)
    return kept[::-1]
