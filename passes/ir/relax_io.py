"""Graphs as well-formed Relax, and back. Each of our ops is a TVM op that can infer its type."""

import collections
import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from tvmcast.passes.ir import stock_ops
from tvmcast.passes.ir.graph import (
    PARAMETERS,
    Functions,
    Graph,
    Node,
    TensorType,
    Transform,
    coming_from,
)
from tvmcast.passes.ir.ops import item
from tvmcast.passes.ir.table import OPS, OpDef
from tvmcast.runtime.core.origin import Origin
from tvmcast.runtime.core.symbolic import BINARY, Atom, Binary, Size, Symbol, map_sizes, terms
from tvmcast.runtime.errors import PassError, PolicyError

# TVM prints the ops under this prefix as `R.tvmcast.add(x, y)`.
_PREFIX = "relax.tvmcast."
_NOT_CALLS = (*PARAMETERS, "call", "item")
_BINARY_NODES = {"floordiv": tirx.FloorDiv, "min": tirx.Min, "max": tirx.Max}
_BINARY_READERS: dict[type, Callable[[Size, Size], Size]] = {
    tirx.Add: lambda left, right: left + right,
    tirx.Sub: lambda left, right: left - right,
    tirx.FloorMod: lambda left, right: left % right,
    tirx.Mul: lambda left, right: left * right,
    **{node: BINARY[kind] for kind, node in _BINARY_NODES.items()},
}


def _is_inferred(op: OpDef) -> bool:
    return bool(op.shape and op.dtype and op.results == 1)


def _infer_type(op: OpDef, call: ir.Call, _: relax.BlockBuilder) -> ir.Type:
    if not _is_inferred(op):
        return call.ty_args[0]
    assert op.shape and op.dtype
    types, attrs = [arg.ty for arg in call.args], _read_attrs(call.attrs)
    shapes = [
        tuple(n.value if isinstance(n, tirx.IntImm) else n for n in ty.shape.values) for ty in types
    ]
    dtype = op.dtype([str(ty.dtype.dtype) for ty in types], attrs)
    return relax.TensorType(list(op.shape(shapes, attrs)), dtype)


def _register(name: str, op: OpDef) -> ir.Op:
    # Even one with an effect counts as pure, because the lowering makes it a result.
    ir.register_op_attr(_PREFIX + name, "FPurity", True)
    ir.register_op_attr(_PREFIX + name, "FInferType", functools.partial(_infer_type, op))
    return ir.Op.get(_PREFIX + name)


_TVM_OPS = {name: _register(name, op) for name, op in OPS.items() if name not in _NOT_CALLS}


@functools.lru_cache(maxsize=4096)
def _span(origin: Origin) -> ir.Span:
    return ir.Span(ir.SourceName(json.dumps(origin)), origin.line, origin.line, 0, 0)


@functools.lru_cache(maxsize=4096)
def _origin(record: str) -> Origin:
    return Origin(*json.loads(record))


def _typed(expr: ir.Expr, ty: ir.Type) -> ir.Expr:
    """What `Normalize` would do, without inferring each binding again."""
    relax.expr._update_type(expr, ty)
    return expr


def unbound_sizes(graph: Graph, passed_on: Iterable[str] = ()) -> list[str]:
    """The symbols that no parameter has as an extent. A function takes them as a last parameter."""
    extents = {size for node in graph.params for size in node.shape}
    used = {name for node in (*graph.params, *graph.nodes()) for name in node.size_symbols()}
    return sorted(name for name in used.union(passed_on) if Symbol(name).expr not in extents)


class Sizes:
    """One function's sizes and types as TVM's."""

    def __init__(self) -> None:
        self.symbols: dict[str, tirx.Var] = {}
        self._types: dict[tuple[TensorType, ...], ir.Type] = {}

    def _atom(self, atom: Atom) -> ir.Expr:
        if isinstance(atom, Binary):
            return _BINARY_NODES[atom.kind](self.size(atom.left), self.size(atom.right))
        return self.symbols.setdefault(atom.key, tirx.Var(atom.key, "int64"))

    def size(self, size: Size) -> ir.Expr:
        parts = []
        for atoms, scale in terms(size):
            scales = [tirx.IntImm("int64", scale)] * (scale != 1 or not atoms)
            parts.append(functools.reduce(tirx.Mul, [*map(self._atom, atoms), *scales]))
        return functools.reduce(tirx.Add, parts) if parts else tirx.IntImm("int64", 0)

    def named(self, names: Iterable[str]) -> list[ir.Expr]:
        return [self._atom(Symbol(name)) for name in names]

    def type(self, node: Node) -> ir.Type:
        if (key := node.types) not in self._types:
            each = [relax.TensorType(list(map(self.size, shape)), dtype) for shape, dtype in key]
            self._types[key] = ir.TupleType(each) if node.further else each[0]
        return self._types[key]


Callees = Mapping[str, tuple[ir.GlobalVar, Sequence[str]]]
"""Each kernel, with its `unbound_sizes`."""


def _expression(node: Node, args: list[ir.Expr], sizes: Sizes, callees: Callees) -> ir.Expr:
    ty, span = sizes.type(node), _span(node.origin)
    attrs = {key: map_sizes(value, sizes.size) for key, value in node.attrs.items()}
    if node.op == "item":
        return relax.TupleGetItem(args[0], attrs["index"], span)
    if node.op != "call":
        declared = None if _is_inferred(OPS[node.op]) else [ty]
        return ir.Call(_TVM_OPS[node.op], args, attrs or None, declared, span, ty)
    callee, unbound = callees[attrs.pop("kernel")]
    shape = [relax.ShapeExpr(sizes.named(unbound))] if unbound else []
    return ir.Call(callee, args + shape, attrs or None, None, span, ty)


def _function(graph: Graph, callees: Callees, is_kernel: bool) -> relax.Function:
    sizes = Sizes()
    params = [relax.Var(node.attrs["name"], sizes.type(node)) for node in graph.params]
    values, bindings = dict(zip(graph.params, params)), list[relax.VarBinding]()
    for node in graph.nodes():
        if node.op not in PARAMETERS:
            value = _expression(node, [values[arg] for arg in node.args], sizes, callees)
            is_output = is_kernel and node in graph.results
            values[node] = (relax.Var if is_output else relax.DataflowVar)(
                f"lv{len(bindings)}", sizes.type(node)
            )
            bindings.append(relax.VarBinding(values[node], value))
    if not is_kernel:
        results = relax.Tuple([values[node] for node in graph.results])
        bindings.append(relax.VarBinding(relax.Var("results", results.ty), results))
    if unbound := unbound_sizes(graph, sizes.symbols):
        params.append(relax.Var("sizes", relax.ShapeType(sizes.named(unbound))))
    output = bindings[-1].var
    body = _typed(relax.SeqExpr([relax.DataflowBlock(bindings)], output), output.ty)
    inputs = sum(node.op == "input" for node in graph.params)
    return relax.Function(params, body, output.ty).with_attr({**graph.attrs, "num_input": inputs})


_latest: collections.deque[tuple[dict[str, relax.Function], Functions]] = collections.deque(
    maxlen=2
)
"""What was last written. The next pass then has no need to read it."""


def write(graphs: Functions) -> tvm.IRModule:
    """The module of these functions. Those that others call are kernels, and private."""
    kernels = {
        n.attrs["kernel"] for graph in graphs.values() for n in graph.nodes() if n.op == "call"
    }
    functions = {
        name: _function(graphs[name], {}, is_kernel=True) for name in graphs if name in kernels
    }
    names = {name: ir.GlobalVar(name) for name in graphs}
    callees = {k: (_typed(names[k], f.ty), unbound_sizes(graphs[k])) for k, f in functions.items()}
    for name in (name for name in graphs if name not in kernels):
        functions[name] = _function(graphs[name], callees, is_kernel=False).with_attr(
            "global_symbol", name
        )
        _typed(names[name], functions[name].ty)
    _latest.append((functions, graphs))
    return tvm.IRModule({names[name]: function for name, function in functions.items()})


def _read_value(value: object) -> Any:
    if isinstance(value, tvm_ffi.Array):
        return tuple(map(_read_value, value))
    if isinstance(value, tirx.IntImm):
        return value.value
    if isinstance(value, ir.Var):
        return Symbol(str(value.name)).expr
    if isinstance(value, ir.Expr):
        return _BINARY_READERS[type(value)](_read_value(value.a), _read_value(value.b))
    return str(value) if isinstance(value, str) else value


def _read_attrs(attrs: ir.DictAttrs | None) -> dict[str, Any]:
    return {} if attrs is None else {str(key): _read_value(value) for key, value in attrs.items()}


def _read_types(ty: ir.Type) -> list[TensorType]:
    each = ty.fields if isinstance(ty, ir.TupleType) else [ty]
    return [TensorType(_read_value(x.shape.values), str(x.dtype.dtype)) for x in each]


def _read_origin(expr: ir.Expr, args: Sequence[Node]) -> Origin:
    """What another pass has made belongs to the op of its first operand."""
    name = str(expr.span.source_name.name) if expr.span and expr.span.source_name else ""
    return _origin(name) if name.startswith('["') else args[0].origin if args else Origin()


def _read_call(call: ir.Call, args: tuple[Node, ...], origin: Origin) -> Node:
    first, *further = _read_types(call.ty)
    if isinstance(call.op, ir.GlobalVar):
        op, attrs = "call", {**_read_attrs(call.attrs), "kernel": str(call.op.name_hint)}
    elif call.op.name.startswith(_PREFIX):
        op, attrs = call.op.name.removeprefix(_PREFIX), _read_attrs(call.attrs)
    else:
        with coming_from(origin):
            return stock_ops.as_ours(call, args, first)
    return Node(op, args, *first, attrs, origin, tuple(further))


def _read_function(function: relax.Function) -> Graph:
    attrs = _read_attrs(function.attrs)
    inputs, _ = attrs.pop("num_input", len(function.params)), attrs.pop("global_symbol", None)
    values: dict[ir.Var, Any] = {
        var: Node(PARAMETERS[at >= inputs], (), *_read_types(var.ty)[0], {"name": str(var.name)})
        for at, var in enumerate(function.params)
        if isinstance(var.ty, relax.TensorType)
    }
    params = tuple(values.values())

    def value_of(expr: ir.Expr) -> Any:
        if isinstance(expr, ir.Var):
            return values[expr]
        if isinstance(expr, relax.Tuple):
            return tuple(map(value_of, expr.fields))
        if isinstance(expr, relax.TupleGetItem):
            whole = value_of(expr.tuple_value)
            if isinstance(whole, tuple):
                return whole[expr.index]
            with coming_from(_read_origin(expr, [whole])):
                return item(whole, expr.index)
        if not isinstance(expr, ir.Call):
            return stock_ops.constant(expr)
        args = tuple(value_of(arg) for arg in expr.args if not isinstance(arg, relax.ShapeExpr))
        return _read_call(expr, args, _read_origin(expr, [x for x in args if isinstance(x, Node)]))

    for block in function.body.blocks:
        for binding in block.bindings:
            values[binding.var] = value_of(binding.value)
    results = value_of(function.body.body)
    return Graph(params, results if isinstance(results, tuple) else (results,), attrs)


def read(module: tvm.IRModule) -> Functions:
    functions = {str(name.name_hint): function for name, function in module.functions_items()}
    for written, graphs in tuple(_latest):
        if written.keys() == functions.keys() and all(
            functions[k].same_as(written[k]) for k in written
        ):
            return graphs
    if foreign := [
        name for name, each in functions.items() if not isinstance(each, relax.Function)
    ]:
        raise PassError(f"{foreign[0]} is not a Relax function, and tvmcast builds only those")
    return {name: _read_function(function) for name, function in functions.items()}


# What a pass raises comes back through C++ as a RuntimeError, unless TVM knows its class.
for _kind in (KeyboardInterrupt, PassError, PolicyError):
    tvm_ffi.register_error(_kind)


def as_tvm_pass(transform: Transform) -> tvm.transform.Pass:
    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        before = read(module)
        after = transform.apply(before)
        return module if after == before else write(after)

    return tvm.transform.module_pass(run, opt_level=0, name=f"tvmcast.{transform.name}")
