"""Lowers `cond`, `while_loop`, `scan`, `map` and `invoke_subgraph`.

Their bodies come as subgraphs from torch.compile and in an ExportedProgram. In our own traces they
lie in the graph, between an `open_body` and a `close_body`.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from tvmcast.compiler.frontends.torch.lowering import scalars
from tvmcast.compiler.frontends.torch.lowering.complex_numbers import Complex
from tvmcast.compiler.frontends.torch.lowering.creation import SPLITMIX_STEP
from tvmcast.compiler.frontends.torch.sizes import Unsupported, size_of
from tvmcast.passes.ir import control, ops
from tvmcast.passes.ir.graph import Node
from tvmcast.runtime.torch_compat import HigherOrderOperator, OpOverload, declaration, pytree

_library = torch.library.Library("tvmcast", "FRAGMENT")


def _marker(schema: str, results: Callable[..., object]) -> Any:
    name = _library.define(schema)
    torch.library.register_fake(f"tvmcast::{name}", results, lib=_library)
    return fx.node.has_side_effect(getattr(torch.ops.tvmcast, name).default)


def _like_last(*args: Any) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for x in args[-1]]


# The first tensor of these two only gives PyTorch's dispatcher something to go by.
open_body = _marker("open_body(Tensor[] likes) -> Tensor[]", _like_last)
close_body = _marker("close_body(Tensor[] results) -> Tensor", lambda x: x[0].new_empty(0))
run_bodies = _marker(
    "run_bodies(str op, Tensor[] bodies, Tensor[] operands, int carried, Tensor[] likes)"
    " -> Tensor[]",
    _like_last,
)
MARKERS = (open_body, close_body, run_bodies)
_BODY = "tvmcast_body"
_SUBGRAPH = "tvmcast_subgraph"
_PYTORCHS = ("cond", "invoke_subgraph", "map_impl", "scan", "while_loop")


def is_control(node: fx.Node) -> bool:
    target = node.target
    is_pytorchs = isinstance(target, HigherOrderOperator) and target.name() in _PYTORCHS
    return is_pytorchs or target is run_bodies


def attribute(node: fx.Node) -> Any:
    """What a `get_attr` node stands for. Copies of the node remember it."""
    if _SUBGRAPH not in node.meta:
        node.meta[_SUBGRAPH] = operator.attrgetter(str(node.target))(node.graph.owning_module)
    return node.meta[_SUBGRAPH]


def outside_bodies(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """The nodes that lie in no body. Each `close_body` is given those of its own."""
    levels: list[list[fx.Node]] = [[]]
    for node in nodes:
        if node.target is open_body:
            levels.append([node])
        elif node.target is close_body:
            node.meta[_BODY] = levels.pop()
        else:
            levels[-1].append(node)
    return levels[0]


def _mixed(seed: Node) -> Node:
    """A seed that is unrelated to this one and its neighbours."""
    return ops.mul(ops.apply("xor", seed, ops.apply("shr", seed, 29)), SPLITMIX_STEP)


@dataclass
class Scope:
    """What has been lowered of a graph, or of one body."""

    seed: Callable[[], Node]
    outer: "Scope | None" = None
    gate: Callable[[Node], Node] = control.enter
    prefix: str = ""
    """Goes before the names of a subgraph's nodes, which are unique only inside it."""
    values: dict[fx.Node, Any] = field(default_factory=dict)
    numbers: dict[sympy.Basic, Node] = field(default_factory=dict)
    """The value behind each symbol that stands for a `.item()`."""
    kept: list[Node] = field(default_factory=list)
    """The checks that no result needs."""

    def entered(self, value: Any) -> Any:
        if isinstance(value, Complex):
            return Complex(self.gate(value.real), self.gate(value.imag))
        if isinstance(value, list | tuple):
            return list(map(self.entered, value))
        return self.gate(value) if isinstance(value, Node) else value

    def __getitem__(self, node: fx.Node) -> Any:
        if node not in self.values and self.outer:
            self.values[node] = self.entered(self.outer[node])
        return self.values[node]

    def inner(self, source: Callable[[], Node] | None = None) -> "Scope":
        """The scope of a body that runs in this one. Its seeds count up from the `source`."""
        numbers = {symbol: control.enter(x) for symbol, x in self.numbers.items()}
        first, offsets = source or (lambda: control.enter(_mixed(self.seed()))), itertools.count(1)
        return Scope(
            lambda: ops.add(first(), next(offsets) << 48), self, prefix=self.prefix, numbers=numbers
        )

    def beside(self) -> "Scope":
        """The scope of a body that is spelled out in this one."""
        return replace(self, outer=self, gate=lambda x: x, values={})


Walk = Callable[[Scope, Sequence[fx.Node], Sequence[Any]], list[Any]]
"""Lowers some nodes in a scope, and then gives the values of some results."""


def _as_node(value: Any) -> Node:
    if isinstance(value, Complex):
        raise Unsupported("it takes or gives complex numbers; use torch.view_as_real")
    return scalars.as_node(value)


def _note_numbers(scope: Scope, traced: Iterable[Any], values: Iterable[Any]) -> None:
    for number, value in zip(traced, values):
        if isinstance(number, scalars.SYMBOLIC) and isinstance(value, Node):
            scope.numbers[number.node.expr] = value


class _Body(NamedTuple):
    node: fx.Node
    """A `close_body`, or the `get_attr` of a subgraph."""
    walk: Walk
    name: str
    extra: Sequence[Any]
    """What a subgraph takes from around it, after its own parameters."""

    def __call__(self, scope: Scope, params: Sequence[Node] = ()) -> list[Any]:
        if self.node.target is close_body:
            opening, *nodes = self.node.meta[_BODY]
            scope.values[opening] = [None, *params]
            return self.walk(scope, nodes, pytree.tree_leaves(self.node.args)[1:])
        graph = attribute(self.node).graph
        ops_inside = (x.target for x in graph.nodes if isinstance(x.target, OpOverload))
        if any(declaration(op).is_mutable for op in ops_inside):
            raise Unsupported("its body writes to an operand")
        placeholders = graph.find_nodes(op="placeholder")
        scope.values |= dict(zip(placeholders, [*params, *scope.entered(self.extra)]))
        _note_numbers(scope, (x.meta.get("val") for x in placeholders), params)
        scope.prefix = f"{self.name}.{self.node.name}."
        return self.walk(scope, list(graph.nodes), pytree.tree_leaves(graph.output_node().args))


def _conformed(values: Iterable[Any], likes: Sequence[Node]) -> list[Node]:
    """Gives values the shapes and dtypes of `likes`, whose sizes may be spelled differently."""
    nodes = (_as_node(value) for value in values if value is not None)
    return [ops.cast(ops.reshape(x, like.shape), like.dtype) for x, like in zip(nodes, likes)]


def _condition(value: Any) -> Node:
    return ops.cast(ops.reshape(_as_node(value), ()), "bool")


def _checked(scope: Scope) -> Node:
    """A result that needs each of a body's checks, which then run only when the body does."""
    each = (ops.reduce("minimum", ops.cast(x, "bool"), range(x.rank)) for x in scope.kept)
    both = functools.partial(ops.apply, "and")
    return functools.reduce(both, map(_condition, each), ops.full((), True, "bool"))


def _branch(scope: Scope, pred: Any, bodies: Sequence[_Body]) -> list[Node]:
    scopes = [scope.inner() for _ in bodies]
    first, second = (body(inner) for body, inner in zip(bodies, scopes))
    first = [_as_node(x) for x in first if x is not None]
    second = _conformed(second, first)
    if has_checks := any(inner.kept for inner in scopes):
        first, second = [*first, _checked(scopes[0])], [*second, _checked(scopes[1])]
    results = control.branch(_condition(pred), first, second) if first else []
    scope.kept += results[-1:] if has_checks else []
    return results


def _loop(
    scope: Scope, state: Sequence[Node], update: Callable[[Scope, list[Node]], list[Any]]
) -> list[Node]:
    """Updates the `state` while its first value is true, and gives the others."""
    variables = list(map(control.carried, state, range(len(state))))
    seed = functools.cache(lambda: control.carried(_mixed(scope.seed()), len(state)))
    inner = scope.inner(seed)
    updates = _conformed(update(inner, variables[1:]), state)
    if seed.cache_info().currsize:
        # Each round draws other numbers.
        variables.append(seed())
        updates.append(_mixed(ops.add(seed(), 1)))
    if inner.kept:
        variables.append(control.carried(ops.full((), True, "bool"), len(variables)))
        updates.append(_checked(inner))
    results = control.loop(variables, updates)
    scope.kept += results[-1:] if inner.kept else []
    return results[1:]


def _while(scope: Scope, test: _Body, body: _Body, state: Sequence[Node]) -> list[Node]:
    def update(inner: Scope, values: list[Node]) -> list[Any]:
        updates = _conformed(body(inner, values), state)
        return [*test._replace(extra=inner.entered(test.extra))(inner.beside(), updates), *updates]

    return _loop(scope, [_condition(*test(scope.beside(), state)), *state], update)


def _scan(
    scope: Scope, body: _Body, state: Sequence[Node], xs: Sequence[Node], stacks: Sequence[Any]
) -> list[Node]:
    """A loop that counts the rows, and scatters what each gives into tensors like `stacks`."""
    length, count = xs[0].shape[0], len(state)
    dtypes = (str(x.dtype).removeprefix("torch.") for x in stacks)
    empty = [ops.full([*map(size_of, x.shape)], 0, dtype) for x, dtype in zip(stacks, dtypes)]

    def update(inner: Scope, values: list[Node]) -> list[Any]:
        step, state, stacks = values[0], values[1 : count + 1], values[count + 1 :]
        rows = [ops.take(inner.gate(x), 0, step) for x in xs]
        results = [x for x in body(inner, [*state, *rows]) if x is not None]
        for at, stack in enumerate(stacks, start=count):
            row = ops.cast(ops.reshape(_as_node(results[at]), (1, *stack.shape[1:])), stack.dtype)
            index = [ops.with_rank(step, stack.rank), *range(1, stack.rank)]
            results[at] = ops.scatter(stack, index, row, "set")
        return [ops.apply("lt", following := ops.add(step, 1), length), following, *results]

    if length == 0:
        return [*state, *empty]
    first = ops.full((), 0, "int64")
    return _loop(scope, [ops.apply("lt", first, length), first, *state, *empty], update)[1:]


def _parts(node: fx.Node) -> tuple[Any, ...]:
    """The op's name, its bodies, its operands, how many of those it carries, and what else its
    bodies take."""
    args: Any = node.args
    if node.target is run_bodies:
        return *args[:4], ()
    if any(node.kwargs.values()):
        raise Unsupported("its body writes to an operand")
    match name := node.target.name():  # type: ignore[union-attr]
        case "cond":
            return name, args[1:3], args[:1], 0, args[3]
        case "while_loop":
            return name, args[:2], args[2], len(args[2]), args[3]
        case "scan":
            return name, args[:1], [*args[1], *args[2]], len(args[1]), args[3]
        case "map_impl":
            return "scan", args[:1], args[1], 0, args[2]
    return name, args[:1], (), 0, args[2:]


def lower(node: fx.Node, name: str, scope: Scope, walk: Walk) -> list[Any]:
    """The results of a node for which `is_control` holds. Its body's nodes go by its `name`."""
    op, subgraphs, operands, count, extra = _parts(node)
    bodies = [_Body(x, walk, name, walk(scope, (), extra)) for x in subgraphs]
    if op == "invoke_subgraph":
        return bodies[0](scope.beside())
    given, traced = list(map(_as_node, walk(scope, (), operands))), node.meta["val"]
    present = [x for x in traced if x is not None]
    if op == "cond":
        results = _branch(scope, given[0], bodies)
    elif op == "while_loop":
        results = _while(scope, bodies[0], bodies[1], given)
    else:
        results = _scan(scope, bodies[0], given[:count], given[count:], present[count:])
    _note_numbers(scope, present, results)
    left = (
        ops.reshape(x, [*map(size_of, like.shape)]) if isinstance(like, torch.Tensor) else x
        for x, like in zip(results, present)
    )
    return [x if x is None else next(left) for x in traced]
