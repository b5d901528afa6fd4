"""The Python view of a Relax function that passes read and rewrite.

A `Node` is one binding. Nodes are immutable and point at their operands, so a graph is just its
parameters and results, and whatever no result needs is gone.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tvmcast.runtime.core.origin import Origin
from tvmcast.runtime.core.symbolic import Shape, Size, map_sizes, product, symbols

PARAMETERS = ("input", "weight")
CONTROL, GATES = ("if", "while"), ("enter", "carried")
"""Branches and loops, and the ways into their bodies. `control` explains them."""
_NEVER_STATIC = frozenset({"input", *CONTROL, *GATES})
Attrs = Mapping[str, Any]


class TensorType(NamedTuple):
    shape: Shape
    dtype: str


_origin: ContextVar[Origin] = ContextVar("origin", default=Origin())  # noqa: B039 (immutable)


@contextlib.contextmanager
def coming_from(origin: Origin) -> Iterator[None]:
    """Gives `origin` to the nodes that are made inside."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A tensor, and the op that computes it. `ops` has the vocabulary."""

    op: str
    args: tuple[Node, ...]
    shape: Shape
    dtype: str
    attrs: Attrs = field(default_factory=dict)
    origin: Origin = field(default_factory=_origin.get)
    further: tuple[TensorType, ...] = ()
    """Its results after the first. A node that has any is read only through "item" nodes."""

    def __repr__(self) -> str:
        return f"{self.op}: {self.dtype}{list(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def types(self) -> tuple[TensorType, ...]:
        return TensorType(self.shape, self.dtype), *self.further

    def with_args(self, *args: Node) -> Node:
        if args == self.args:
            return self
        return Node(self.op, args, self.shape, self.dtype, self.attrs, self.origin, self.further)

    def signature(self) -> tuple[Hashable, ...]:
        """Everything but the operands. `repr` tells apart 0.0, -0.0, 0 and False."""
        attrs = repr(sorted(self.attrs.items())) if self.attrs else "[]"
        return self.op, self.shape, self.dtype, attrs, *self.further

    def size_symbols(self) -> set[str]:
        found: set[str] = set()
        sizes = (self.shape, self.further, *self.attrs.values())
        map_sizes(sizes, lambda size: found.update(symbol.key for symbol in symbols(size)))
        return found


def topological(
    results: Iterable[Node],
    stop: Container[Node] = (),
    operands: Callable[[Node], Sequence[Node]] = operator.attrgetter("args"),
) -> list[Node]:
    """Every node that `results` need, operands first, not looking behind those in `stop`."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Any, Iterator[Node]]] = [(None, iter(results))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen:
                seen.add(node)
                stack.append((node, iter(() if node in stop else operands(node))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


@dataclass(frozen=True)
class Graph:
    """A function, as its parameters and its results."""

    params: tuple[Node, ...]
    results: tuple[Node, ...]
    attrs: Attrs = field(default_factory=dict)

    @functools.cached_property
    def _order(self) -> list[Node]:
        return topological(self.results)

    def nodes(self) -> list[Node]:
        return self._order.copy()

    def use_counts(self) -> Counter[Node]:
        return Counter([*(arg for node in self.nodes() for arg in node.args), *self.results])

    def size_symbols(self) -> list[str]:
        return sorted({name for node in self.nodes() for name in node.size_symbols()})

    def static_nodes(self) -> set[Node]:
        """The nodes whose values are known before any input arrives, and may be stored."""
        return self._static.copy()

    @functools.cached_property
    def _static(self) -> set[Node]:
        static: set[Node] = set()
        for node in self.nodes():
            waits = node.op in _NEVER_STATIC or "at_run_time" in node.attrs
            if not waits and static.issuperset(node.args) and not node.size_symbols():
                static.add(node)
        return static

    def map(self, function: Callable[[Node, tuple[Node, ...]], Node]) -> Graph:
        """Replaces each node by `function(node, its operands' replacements)`, in order."""
        new: dict[Node, Node] = {}
        with coming_from(Origin()):
            for node in self.nodes():
                _origin.set(node.origin)
                args = tuple(map(new.__getitem__, node.args))
                new[node] = node if node.op in PARAMETERS else function(node, args)
        results = tuple(new[node] for node in self.results)
        return self if results == self.results else replace(self, results=results)

    def inside(self, path: str) -> Graph:
        """Prefixes each origin with `path`, since policies name modules from the whole model."""

        def moved(node: Node, args: tuple[Node, ...]) -> Node:
            origin = node.origin._replace(module=f"{path}.{node.origin.module}".strip("."))
            return replace(node, args=args, origin=origin)

        return self.map(moved) if path else self

    def rewrite(self, rules: Mapping[str, Iterable[Rule]]) -> Graph:
        """Applies the rules for each op until none matches, and merges equal nodes."""
        rewriter = _Rewriter(rules)
        return self.map(lambda node, args: rewriter.settle(node.with_args(*args)))


Functions = Mapping[str, Graph]
Rule = Callable[[Node], Node | None]


class Transform(NamedTuple):
    """One of our passes."""

    name: str
    apply: Callable[[Functions], Functions]


def function_pass(name: str, transform: Callable[[Graph], Graph]) -> Transform:
    return Transform(name, lambda graphs: {key: transform(graph) for key, graph in graphs.items()})


class _Rewriter:
    def __init__(self, rules: Mapping[str, Iterable[Rule]]) -> None:
        self._rules = rules
        self._by_value: dict[Hashable, Node] = {}
        self._settled: dict[Node, Node] = {}

    def settle(self, node: Node) -> Node:
        if node.op in PARAMETERS:
            return node
        if node not in self._settled:
            rebuilt = node.with_args(*map(self.settle, node.args))
            key = (rebuilt.signature(), rebuilt.args)
            if key not in self._by_value:
                self._by_value[key] = self._apply(rebuilt)
            self._settled[node] = result = self._by_value[key]
            self._settled[result] = result
        return self._settled[node]

    def _apply(self, node: Node) -> Node:
        for rule in self._rules.get(node.op, ()):
            replacement = rule(node)
            if replacement is not None:
                return self.settle(replacement)
        return node
