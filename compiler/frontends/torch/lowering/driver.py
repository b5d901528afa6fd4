"""Walks an ATen graph and lowers each op, from the table or through PyTorch's decomposition."""

import contextlib
import functools
import inspect
import itertools
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tvmcast.compiler.frontends.torch.lowering import (
    complex_numbers,
    control,
    custom,
    decomposition,
    experts,
    origins,
    scalars,
)
from tvmcast.compiler.frontends.torch.lowering.complex_numbers import Complex
from tvmcast.compiler.frontends.torch.lowering.table import (
    LOWERINGS,
    Call,
    Lowering,
    dtype_name,
    exactly,
)
from tvmcast.compiler.frontends.torch.sizes import Unsupported, size_of
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Graph, Node, coming_from
from tvmcast.passes.transforms.autocast import promoted
from tvmcast.runtime.core.dtypes import FLOATS
from tvmcast.runtime.core.origin import Origin
from tvmcast.runtime.core.symbolic import Shape, product
from tvmcast.runtime.errors import UnsupportedOpError
from tvmcast.runtime.torch_compat import HigherOrderOperator, OpOverload, declaration, pytree

_NO_LOWERING = "it has no lowering"
_ESCAPES = "a value that a branch or a loop computes is used outside it, and was not returned"
_MOST_PLACES = 3
_MOST_NESTED = 16
_PROMOTING = {"cat", "stack", "hstack", "vstack", "where", "outer", "max", "min", "rsub", "diff"}


@dataclass(frozen=True)
class Lowered:
    graph: Graph
    """`main(inputs, weights)`. Results beyond those asked for are checks, to be ignored."""
    weights: list[torch.Tensor]
    takes_seed: bool
    """Whether an int64 scalar follows the inputs."""


class _Missing(Exception):
    """An operand could not be lowered, which has been reported already."""


@functools.cache
def _keywords(function: Lowering | None) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values() if function else ()
    return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)


@functools.cache
def _parameters(op: OpOverload) -> list[tuple[str, Any, bool]]:
    return [(x.name, x.default_value, x.kwarg_only) for x in declaration(op).arguments]


def _bind(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """All of an op's positional and keyword-only arguments, with defaults."""
    positional, keywords = [], {}
    for at, (name, default, is_keyword) in enumerate(_parameters(op)):
        value = args[at] if at < len(args) else kwargs.get(name, default)
        if is_keyword:
            keywords[name] = value
        else:
            positional.append(value)
    return positional, keywords


def _leaves(value: object) -> list[Any]:
    """As `pytree.tree_leaves`, which would take a third of the lowering's time."""
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, tuple | list) or isinstance(value, torch.Size):
        return [value]
    return [leaf for item in value for leaf in _leaves(item)]


def _tensors(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, torch.Tensor)]


def _present(values: object, out: object) -> list[Any]:
    """`values`, without those for which the op returns None, as backward ops do."""
    given, traced = _leaves(values), _leaves(out)
    if len(given) != len(traced):
        return given
    return [value for value, result in zip(given, traced) if result is not None]


def _require_shapes(values: Sequence[Any], shapes: Sequence[Shape]) -> None:
    if (found := [getattr(value, "shape", None) for value in values]) != shapes:
        raise Unsupported(
            f"its registered decomposition gives the shapes {found}, and it has {shapes}"
        )


def _typing(
    op: OpOverload, origin: Origin, given: Sequence[object], operands: list[Node], dtype: str
) -> str:
    """How this result's dtype would change if autocast changed those of the operands."""
    if not operands or any(isinstance(value, torch.dtype) for value in given):
        return "fixed"
    promotes = torch.Tag.pointwise in op.tags or origin.op in _PROMOTING
    keeps_first = origin.op.endswith("_") or origin.op in ("masked_fill", "copy")
    if promotes and not keeps_first and promoted(operands) == dtype:
        return "promote"
    return "first" if operands[0].dtype == dtype else "fixed"


class _Lowerer:
    def __init__(self) -> None:
        self.weights: dict[Node, torch.Tensor] = {}
        self.scope = control.Scope(self._next_seed)
        self.seed_input: Node | None = None
        self.op_seed: Node | None = None
        """The seed of the op that is being lowered, if the graph gives it one."""
        self.guards_overflow = False
        self._seeds = itertools.count(1)
        self._depth, self._decompositions = 0, decomposition.Recordings()

    def use_seed(self, seed: Node | None) -> None:
        self.op_seed = seed
        if seed is not None:
            self._seeds = itertools.count(1)

    def seed(self) -> Node:
        return self.scope.seed()

    def _next_seed(self) -> Node:
        if self.op_seed is None and self.seed_input is None:
            self.seed_input = Node("input", (), (), "int64", {"name": "seed"})
        source = self.op_seed or self.seed_input
        assert source is not None
        return ops.add(source, next(self._seeds) << 48)

    def keep(self, node: Node) -> None:
        self.scope.kept.append(node)

    def parameter(self, kind: str, name: str, traced: torch.Tensor | float) -> Node:
        if not isinstance(traced, torch.Tensor):
            return Node(kind, (), (), scalars.as_node(traced).dtype, {"name": name})
        shape = tuple(map(size_of, traced.shape))
        return Node(kind, (), shape, dtype_name(traced.dtype), {"name": name})

    def weight(self, name: str, tensor: torch.Tensor) -> Node | Complex:
        if tensor.is_meta or tensor.layout is not torch.strided:
            raise Unsupported(f"the weight {name} is not a dense tensor with values")
        real = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor
        node = self.parameter("weight", name, real)
        self.weights[node] = real
        return complex_numbers.from_pairs(node) if tensor.is_complex() else node

    def constant(self, tensor: torch.Tensor) -> Node | Complex:
        return self.weight(f"constant{len(self.weights)}", tensor)

    def number(self, value: Any) -> Any:
        return scalars.lower_number(value, self.scope.numbers)

    def _read(self, number: Any, value: Node, origin: Origin) -> None:
        """Notes the value behind an `.item()`, or checks it if the trace took it for a constant."""
        if not number.node.expr.is_Integer:
            self.scope.numbers[number.node.expr] = value
            return
        with coming_from(origin):
            holds = ops.apply("eq", ops.cast(value, "int64"), int(number.node.expr))
            self.keep(ops.check(holds, holds, "AssertionError", f"expected {number.node.expr}"))

    def call(
        self,
        op: OpOverload,
        traced: tuple[Any, Any],
        lowered: tuple[Any, Any],
        out: Any,
        origin: Origin,
        marks: bool,
    ) -> Any:
        """Lowers one op. `marks` is off inside a decomposition that autocast treats as one op."""
        if op is torch.ops.aten._local_scalar_dense.default or op is torch.ops.aten.item.default:
            if isinstance(out, scalars.SYMBOLIC):
                self._read(out, ops.reshape(lowered[0][0], ()), origin)
            return None
        results = _tensors(out)
        shapes = [tuple(map(size_of, result.shape)) for result in results]
        dtypes = [dtype_name(result.dtype.to_real()) for result in results]
        args, keywords = _bind(op, *lowered)
        call = Call(op, shapes, dtypes, origin, self, traced[0])
        wanted = {key: keywords[key] for key in _keywords(LOWERINGS.get(op)) if key in keywords}
        if any(isinstance(x, torch.Generator) for x in (*args, *keywords.values())):
            raise Unsupported("it draws from a generator of its own")

        def from_table() -> Any:
            is_ours = op in LOWERINGS and op not in decomposition.REGISTERED
            return LOWERINGS[op](call, *args, **wanted) if is_ours else NotImplemented

        def usual() -> list[Node]:
            if (found := from_table()) is NotImplemented:
                found = self._decompose(op, traced, lowered, origin, False)
            triples = zip(_present(found, out), shapes, dtypes)
            return [ops.cast(self._fit(*each), each[2]) for each in triples]

        with coming_from(origin):
            if any(tensor.is_complex() for tensor in _tensors((traced, out))):
                return self._complex(call, args, wanted, traced, lowered, out) if results else None
            values: Any = NotImplemented
            if shapes and all(0 in shape for shape in shapes):
                values = [None] * len(shapes)
            elif op in custom.KERNELS:
                values = custom.lower(call, args, keywords, usual)
            else:
                values = from_table()
            if values is NotImplemented:
                is_transparent = marks and origins.is_transparent(op)
                values = self._decompose(op, traced, lowered, origin, is_transparent)
                marks = marks and not is_transparent
                if op in decomposition.REGISTERED:
                    _require_shapes(values, shapes)
            leaves = _leaves(lowered)
            floats = [x for x in leaves if isinstance(x, Node) and x.dtype in FLOATS]
            floats = floats[1:] if origin.op == "type_as" else floats
            finished = []
            for value, shape, dtype in zip(_present(values, out), shapes, dtypes):
                node = self._fit(value, shape, dtype)
                if marks and dtype in FLOATS:
                    typing = _typing(op, origin, leaves, floats, dtype)
                    node = ops.result(node, dtype, [] if typing == "fixed" else floats, typing)
                    if self.guards_overflow and dtype == "float16":
                        node = replace(node, attrs={**node.attrs, "guard": ""})
                else:
                    node = ops.cast(node, dtype)
                finished.append(node)
        if isinstance(out, torch.Tensor):
            return finished[0]
        remaining = iter(finished)
        return pytree.tree_map_only(torch.Tensor, lambda _: next(remaining), out)

    def _complex(
        self,
        call: Call,
        args: list[Any],
        keywords: dict[str, Any],
        traced: Any,
        lowered: Any,
        out: object,
    ) -> Any:
        is_complex = isinstance(out, torch.Tensor) and out.is_complex()
        value = complex_numbers.lower(call, args, keywords, is_complex)
        if value is NotImplemented:
            try:
                values = iter(self._decompose(call.op, traced, lowered, call.origin, False, True))
            except Unsupported as error:
                raise Unsupported(str(error) or "it is not supported on complex numbers") from None
            return pytree.tree_map(lambda _: next(values), out)
        parts = [value.real, value.imag] if is_complex else [value]
        fitted = [ops.cast(self._fit(part, call.shape, call.dtype), call.dtype) for part in parts]
        return Complex(*fitted) if is_complex else fitted[0]

    def _fit(self, value: Any, shape: Shape, dtype: str) -> Node:
        if 0 in shape or value is None:
            return ops.full(shape, 0, dtype)
        node = value if isinstance(value, Node) else exactly(value, dtype)
        if node.dtype not in FLOATS:
            node = ops.cast(node, dtype)
        if node.numel == product(shape) or node.rank > len(shape):
            return ops.reshape(node, shape)
        node = ops.with_rank(node, len(shape))
        # Sizes that PyTorch knows to be equal may be spelled differently.
        spread = [theirs if ours == 1 else ours for ours, theirs in zip(node.shape, shape)]
        return ops.reshape(ops.broadcast(node, spread), shape)

    def _decompose(
        self,
        op: OpOverload,
        traced: Any,
        lowered: Any,
        origin: Origin,
        marks: bool,
        is_complex: bool = False,
    ) -> Any:
        if self._depth >= _MOST_NESTED:
            raise Unsupported("")
        traced, steps, out = self._decompositions.of(op, traced, is_complex)
        pairs = zip(_leaves(traced), _leaves(lowered))
        known = {id(tensor): node for tensor, node in pairs if isinstance(tensor, torch.Tensor)}

        def lookup(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return self.number(value)
            return known.get(id(value)) or self.constant(decomposition.real_value(value))

        self._depth += 1
        try:
            for number, (inner, inner_traced, result) in enumerate(steps):
                place = origins.inner_origin(origin, inner, number) if marks else origin
                with coming_from(place):
                    operands = pytree.tree_map(lookup, inner_traced)
                try:
                    nodes = self.call(inner, inner_traced, operands, result, place, marks)
                except Unsupported as error:
                    raise Unsupported(str(error) or f"it needs {inner}") from None
                made = (n for n in _leaves(nodes) if isinstance(n, Node | Complex))
                known.update(zip(map(id, _tensors(result)), made))
        finally:
            self._depth -= 1
        return [lookup(leaf) for leaf in _leaves(out)]


def _report(failures: list[tuple[str, str, Origin]]) -> str:
    places: dict[tuple[str, str], dict[str, None]] = {}
    for name, reason, origin in failures:
        places.setdefault((name, reason), {})[str(origin._replace(op="")).strip()] = None
    lines = [f"the model uses {len(places)} unsupported op{'s' * (len(places) > 1)}:"]
    for (name, reason), found in places.items():
        lines.append(f"  {name}: {reason or _NO_LOWERING}")
        lines += [f"    {place}" for place in list(found)[:_MOST_PLACES] if place]
        if len(found) > _MOST_PLACES:
            lines.append(f"    and in {len(found) - _MOST_PLACES} more places")
    if missing := [name for name, reason in places if not reason and name.count(".") == 2]:
        lines.append(
            f"To add one, call tvmcast.extend.register_decomposition(torch.ops.{missing[0]}, "
            "function) with a function of PyTorch's ops, or register_kernel with one of TVM's"
        )
    if re.search(r"torchao|quantiz|int4pack|float8|float4", str(list(places))):
        lines.append(
            "The model is quantised in a form that tvmcast does not read. Compile the model from "
            "before quantisation, with precision='int8' or 'int4'"
        )
    return "\n".join(lines)


class NotLowered(UnsupportedOpError):
    def __init__(self, failures: list[tuple[str, str, Origin]] | str) -> None:
        super().__init__(failures if isinstance(failures, str) else _report(failures))
        found = [] if isinstance(failures, str) else failures
        self.reasons = {x.node.partition(".")[0]: why or _NO_LOWERING for _, why, x in found}
        """Why each op was not lowered, by the name of its node or of the one around its body."""


def lower(
    graph: torch.fx.Graph,
    inputs: Sequence[torch.fx.Node],
    weights: Mapping[torch.fx.Node, torch.Tensor],
    outputs: Sequence[Any],
    state: Iterable[tuple[torch.Tensor, Sequence[torch.fx.Node]]] = (),
) -> Lowered:
    """Lowers a functional graph, or raises one error that lists everything in it that cannot be.

    An input is a tensor or a Python number, and `meta["argument"]` may name it as the user did.
    An op's `meta["seed"]` may name one as its seed, and
    its `meta["guards_overflow"]` makes it raise where its result does not fit float16. Each
    tensor of `state` becomes a further input, which the placeholders beside it stand for.
    """
    experts.add_transformers_ops()
    lowerer, given = _Lowerer(), set(inputs)
    values, failures = lowerer.scope.values, list[tuple[str, str, Origin]]()
    kept = []
    for at, (tensor, placeholders) in enumerate(state):
        if tensor.is_complex():
            raise UnsupportedOpError("the model keeps complex numbers; use torch.view_as_real")
        kept.append(lowerer.parameter("input", f"state{at}", tensor))
        values.update(dict.fromkeys(placeholders, kept[-1]))

    def operand(node: torch.fx.Node) -> Any:
        if node not in given and not _tensors(node.meta.get("val")):
            return lowerer.number(node.meta.get("val"))
        try:
            return lowerer.scope[node]
        except KeyError:
            raise _Missing if failures else Unsupported(_ESCAPES) from None

    def visit(node: torch.fx.Node, origin: Origin) -> None:
        values = lowerer.scope.values
        if node in given:
            values[node] = lowerer.parameter(
                "input", node.meta.get("argument", node.name), node.meta["val"]
            )
        elif node in weights and node.users:
            values[node] = lowerer.weight(origins.weight_name(node), weights[node])
        elif node.target is operator.getitem:
            source, position = node.args
            if _tensors(node.meta.get("val")):
                values[node] = operand(source)[position]  # type: ignore[arg-type]
        elif control.is_control(node):
            with coming_from(origin._replace(is_exempt=True)):
                values[node] = control.lower(node, origin.node, lowerer.scope, walk)
        elif node.op == "get_attr" and _tensors(node.meta.get("val")):
            values[node] = lowerer.constant(control.attribute(node))
        elif isinstance(node.target, OpOverload):
            out, arguments = node.meta.get("val"), (node.args, node.kwargs)
            if scalars.is_size_query(node.target):
                return
            lowerer.guards_overflow = node.meta.get("guards_overflow", False)
            traced = torch.fx.map_arg(arguments, lambda arg: arg.meta.get("val"))
            with coming_from(origin):
                lowered = torch.fx.map_arg(arguments, operand)
            lowerer.use_seed(values.get(node.meta.get("seed", node)))
            values[node] = lowerer.call(node.target, traced, lowered, out, origin, marks=True)
        elif isinstance(node.target, HigherOrderOperator):
            raise Unsupported("")

    def walk(
        scope: control.Scope, nodes: Sequence[torch.fx.Node], results: Sequence[Any]
    ) -> list[Any]:
        outer, lowerer.scope = lowerer.scope, scope
        try:
            for node in nodes:
                origin = origins.origin_of(node)
                attempt(node, origin._replace(node=scope.prefix + origin.node))
            return [operand(x) if isinstance(x, torch.fx.Node) else x for x in results]
        finally:
            lowerer.scope = outer

    def attempt(node: torch.fx.Node, origin: Origin) -> None:
        try:
            visit(node, origin)
        except (Unsupported, _Missing) as error:
            if isinstance(error, Unsupported):
                name = node.args[0] if node.target is control.run_bodies else node.target
                failures.append((str(name), str(error), origin))
            # A stand-in lets the ops after this one be checked too.
            with contextlib.suppress(Unsupported):
                stand_in = functools.partial(lowerer.parameter, "input", node.name)
                traced = node.meta.get("val")
                lowerer.scope.values[node] = pytree.tree_map_only(torch.Tensor, stand_in, traced)

    walk(lowerer.scope, control.outside_bodies(graph.nodes), ())
    if failures:
        raise NotLowered(failures)

    def result(output: Any) -> Node:
        try:
            value = operand(output) if isinstance(output, torch.fx.Node) else output
        except Unsupported as error:
            raise UnsupportedOpError(f"a result cannot be computed: {error}") from None
        if isinstance(value, Complex):
            raise UnsupportedOpError("the model returns complex numbers; use torch.view_as_real")
        return scalars.as_node(value)

    # Export repeats a model's check without the message, and the first that fails is reported.
    checks = sorted(lowerer.scope.kept, key=lambda node: node.origin.op == "_assert_scalar")
    results = [*map(result, outputs), *checks]
    seeds = [lowerer.seed_input] if lowerer.seed_input else []
    params = (*(values[node] for node in inputs), *kept, *seeds, *lowerer.weights)
    return Lowered(Graph(params, tuple(results)), list(lowerer.weights.values()), bool(seeds))
