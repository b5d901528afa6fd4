"""Graphs as well-formed Relax, and back. Each of our ops is a TVM op that can infer its type."""

import collections
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, relax, tirx

from tvmcast.passes.ir import control, prim_funcs, stock_ops
from tvmcast.passes.ir.graph import (
    CONTROL,
    GATES,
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
from tvmcast.passes.ir.tvm_sizes import Sizes, read_size
from tvmcast.runtime.core.origin import Origin
from tvmcast.runtime.core.symbolic import Symbol, map_sizes
from tvmcast.runtime.errors import PassError, PolicyError

# TVM prints the ops under this prefix as `R.tvmcast.add(x, y)`.
_PREFIX = "relax.tvmcast."
_NOT_CALLS = (*PARAMETERS, *CONTROL, *GATES, "call", "item", "tir")
_CALL_TIR = ir.Op.get("relax.call_tir")
_LOOP = "tvmcast.variables"
"""On the function of a loop: how many of its first parameters the loop changes."""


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


TVM_OPS = {name: _register(name, op) for name, op in OPS.items() if name not in _NOT_CALLS}


@functools.lru_cache(maxsize=4096)
def span_of(origin: Origin) -> ir.Span:
    return ir.Span(ir.SourceName(json.dumps(origin)), origin.line, origin.line, 0, 0)


@functools.lru_cache(maxsize=4096)
def _origin(record: str) -> Origin:
    return Origin(*json.loads(record))


def _typed(expr: ir.Expr, ty: ir.Type) -> ir.Expr:
    """Sets an expression's type, which spares `Normalize` from inferring each binding again."""
    relax.expr._update_type(expr, ty)
    return expr


def unbound_sizes(graph: Graph, passed_on: Iterable[str] = ()) -> list[str]:
    """The symbols that no parameter has as an extent. A function takes them as a last parameter."""
    extents = {size for node in graph.params for size in node.shape}
    used = {name for node in (*graph.params, *graph.nodes()) for name in node.size_symbols()}
    return sorted(name for name in used.union(passed_on) if Symbol(name).expr not in extents)


Callees = Mapping[str, tuple[ir.GlobalVar, Sequence[str]]]
"""Each kernel, with its `unbound_sizes`."""


def _expression(callees: Callees, node: Node, args: list[ir.Expr], sizes: Sizes) -> ir.Expr:
    ty, span = sizes.type(node), span_of(node.origin)
    attrs = {key: map_sizes(value, sizes.size) for key, value in node.attrs.items()}
    if node.op == "item":
        return relax.TupleGetItem(args[0], attrs["index"], span)
    if node.op != "call":
        declared = None if _is_inferred(OPS[node.op]) else [ty]
        return ir.Call(TVM_OPS[node.op], args, attrs or None, declared, span, ty)
    callee, unbound = callees[attrs.pop("kernel")]
    shape = [relax.ShapeExpr(sizes.named(unbound))] if unbound else []
    return ir.Call(callee, args + shape, attrs or None, None, span, ty)


def call_tir(name: ir.GlobalVar, operands: list[ir.Expr], ty: ir.Type, origin: Origin) -> ir.Expr:
    return ir.Call(_CALL_TIR, [name, relax.Tuple(operands)], None, [ty], span_of(origin), ty)


def _sequence(blocks: list[relax.BindingBlock], value: ir.Expr) -> relax.SeqExpr:
    output = relax.Var("results", value.ty)
    last = relax.BindingBlock([relax.VarBinding(output, value)])
    return _typed(relax.SeqExpr([*blocks, last], output), value.ty)


def _packed(values: Sequence[ir.Expr]) -> ir.Expr:
    return relax.Tuple(values) if values[1:] else values[0]


class Writer:
    """Writes one function's bindings. A branch is an `If`, and a loop a recursive function."""

    def __init__(
        self,
        expression: Callable[[Node, list[ir.Expr], Sizes], ir.Expr],
        loops: dict[ir.GlobalVar, ir.BaseFunc],
    ) -> None:
        self._expression, self._loops, self.sizes = expression, loops, Sizes()
        self._names = map("lv{}".format, itertools.count())

    def blocks(
        self, results: Sequence[Node], values: dict[Node, ir.Expr], kind: type = relax.Var
    ) -> list[relax.BindingBlock]:
        """Binds what `results` need to variables of this `kind`, and adds those to `values`."""
        blocks = []
        steps = [node for node in control.steps(results) if node not in values]
        for is_control, run in itertools.groupby(steps, lambda node: node.op in CONTROL):
            bindings = []
            for node in run:
                if is_control:
                    value = (self._if if node.op == "if" else self._while)(node, values)
                elif node.op == "tir":
                    value = self._call_tir(node, values)
                else:
                    value = self._expression(node, [values[x] for x in node.args], self.sizes)
                values[node] = kind(next(self._names), self.sizes.type(node))
                bindings.append(relax.VarBinding(values[node], value))
            blocks.append((relax.BindingBlock if is_control else relax.DataflowBlock)(bindings))
        return blocks

    def _call_tir(self, node: Node, values: Mapping[Node, ir.Expr]) -> ir.Expr:
        function, arguments = prim_funcs.call_of(node)
        known = (name for name, other in self._loops.items() if other.same_as(function))
        fresh = ir.GlobalVar(f"{node.attrs['label']}_{len(self._loops)}")
        self._loops[name := next(known, None) or _typed(fresh, function.ty)] = function
        given, ty = arguments[: -len(node.types)], self.sizes.type(node)
        operands = [values[x] if isinstance(x, Node) else self.sizes.size(x) for x in given]
        return call_tir(name, operands, ty, node.origin)

    def _if(self, node: Node, outer: Mapping[Node, ir.Expr]) -> ir.Expr:
        branches = []
        for results in control.bodies_of(node):
            values = {inner: outer[x] for inner, x in control.captured_by(node).items()}
            blocks = self.blocks(results, values)
            branches.append(_sequence(blocks, _packed([values[x] for x in results])))
        choice = relax.If(outer[node.args[0]], *branches, span_of(node.origin))
        return _typed(choice, self.sizes.type(node))

    def _while(self, node: Node, outer: Mapping[Node, ir.Expr]) -> ir.Expr:
        variables, (updates,) = control.variables_of(node), control.bodies_of(node)
        given = {x: x.args[0] for x in variables} | control.captured_by(node)
        inner, count = Writer(self._expression, self._loops), len(variables)
        params = [relax.Var(f"x{at}", inner.sizes.type(x)) for at, x in enumerate(given)]
        blocks = inner.blocks(updates, values := dict(zip(given, params)))
        name, symbols = ir.GlobalVar(f"loop{len(self._loops)}"), sorted(inner.sizes.symbols)

        def call(args: list[ir.Expr], sizes: Sizes) -> ir.Expr:
            shape = [relax.ShapeExpr(sizes.named(symbols))] if symbols else []
            return ir.Call(name, args + shape, None, None, span_of(node.origin), sizes.type(node))

        again = _sequence(blocks, call([*map(values.get, updates), *params[count:]], inner.sizes))
        choice = relax.If(params[0], again, _sequence([], _packed(params[:count])))
        if symbols:
            params.append(relax.Var("sizes", relax.ShapeType(inner.sizes.named(symbols))))
        body = _sequence([], _typed(choice, again.ty))
        self._loops[name] = relax.Function(params, body, body.ty).with_attr(_LOOP, count)
        _typed(name, self._loops[name].ty)
        return call([outer[x] for x in given.values()], self.sizes)


def _function(graph: Graph, writer: Writer, is_kernel: bool) -> relax.Function:
    sizes, is_straight = writer.sizes, all(node.op not in CONTROL for node in graph.nodes())
    params = [relax.Var(node.attrs["name"], sizes.type(node)) for node in graph.params]
    values = dict(zip(graph.params, params))
    blocks = writer.blocks(graph.results, values, relax.DataflowVar if is_straight else relax.Var)
    results = relax.Tuple([values[node] for node in graph.results])
    if is_straight:
        bindings = [binding for block in blocks for binding in block.bindings]
        last = bindings.pop() if is_kernel else None
        output = relax.Var(last.var.name, last.var.ty) if last else relax.Var("results", results.ty)
        bindings.append(relax.VarBinding(output, last.value if last else results))
        body = _typed(relax.SeqExpr([relax.DataflowBlock(bindings)], output), output.ty)
    else:
        body = _sequence(blocks, results)
    if unbound := unbound_sizes(graph, sizes.symbols):
        params.append(relax.Var("sizes", relax.ShapeType(sizes.named(unbound))))
    inputs = sum(node.op == "input" for node in graph.params)
    return relax.Function(params, body, body.ty).with_attr({**graph.attrs, "num_input": inputs})


_latest: collections.deque[tuple[dict[str, relax.Function], Functions]] = collections.deque(
    maxlen=2
)
"""What was last written. The next pass then has no need to read it."""


def write(graphs: Functions) -> tvm.IRModule:
    """The module of these functions. Those that others call are kernels, and private."""
    kernels = {
        n.attrs["kernel"] for graph in graphs.values() for n in graph.nodes() if n.op == "call"
    }
    callees: dict[str, tuple[ir.GlobalVar, Sequence[str]]] = {}
    functions: dict[ir.GlobalVar, relax.Function] = {}
    loops: dict[ir.GlobalVar, ir.BaseFunc] = {}
    for name in sorted(graphs, key=lambda name: name not in kernels):
        writer = Writer(functools.partial(_expression, callees), loops)
        function = _function(graphs[name], writer, name in kernels)
        variable = _typed(ir.GlobalVar(name), function.ty)
        if name in kernels:
            callees[name] = variable, unbound_sizes(graphs[name])
        else:
            function = function.with_attr("global_symbol", name)
        functions[variable] = function
    functions |= loops
    _latest.append(({str(name.name_hint): each for name, each in functions.items()}, graphs))
    return tvm.IRModule(functions)


def _read_value(value: object) -> Any:
    if isinstance(value, tvm_ffi.Array):
        return tuple(map(_read_value, value))
    if isinstance(value, ir.Expr):
        return read_size(value)
    return str(value) if isinstance(value, str) else value


def _read_attrs(attrs: ir.DictAttrs | None) -> dict[str, Any]:
    return {} if attrs is None else {str(key): _read_value(value) for key, value in attrs.items()}


def _read_types(ty: ir.Type) -> list[TensorType]:
    each = ty.fields if isinstance(ty, ir.TupleType) else [ty]
    return [TensorType(_read_value(x.shape.values), str(x.dtype.dtype)) for x in each]


def _read_origin(expr: ir.Expr, args: Sequence[Node]) -> Origin:
    """The origin in the span. What another pass has made takes its first operand's."""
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


def read_alone(call: ir.Call) -> tuple[Node, dict[Node, ir.Expr], Sizes]:
    """One of our ops on parameters, the operand that each of those is, and the sizes in scope."""
    params = {x: Node("input", (), *_read_types(x.ty)[0]) for x in call.args}
    sizes, types = Sizes(), [x.ty for x in (call, *call.args)]
    tvm_ffi.structural_walk(
        [types, call.attrs], (ir.Var, lambda var: sizes.symbols.update({str(var.name): var}))
    )
    node = _read_call(call, tuple(params[x] for x in call.args), _read_origin(call, ()))
    return node, {param: x for x, param in params.items()}, sizes


def _entered(value: Any) -> Any:
    if isinstance(value, Node) and not value.further:
        return control.enter(value)
    return tuple(map(_entered, value if isinstance(value, tuple) else control.results_of(value)))


def _is_loop(function: ir.BaseFunc) -> bool:
    return bool(function.attrs) and _LOOP in function.attrs


class _Reader:
    """Reads the bindings of a function or of a body, each as a node or a tuple of them."""

    def __init__(
        self,
        callees: Mapping[str, ir.BaseFunc],
        values: dict[ir.Var, Any],
        outer: "_Reader | None" = None,
        own_loop: relax.Function | None = None,
    ) -> None:
        self._callees, self._values, self._outer, self._own_loop = callees, values, outer, own_loop

    def _returned(self, sequence: relax.SeqExpr) -> Any:
        for binding in (binding for block in sequence.blocks for binding in block.bindings):
            self._values[binding.var] = self._value(binding.value)
        return self._value(sequence.body)

    def results(self, sequence: relax.SeqExpr) -> tuple[Node, ...]:
        results = self._returned(sequence)
        return results if isinstance(results, tuple) else (results,)

    def _value(self, expr: ir.Expr) -> Any:
        if isinstance(expr.ty, ir.PrimType):
            return read_size(expr)
        if isinstance(expr, ir.Var):
            if expr not in self._values and self._outer:
                self._values[expr] = _entered(self._outer._value(expr))
            return self._values[expr]
        if isinstance(expr, relax.Tuple):
            return tuple(map(self._value, expr.fields))
        if isinstance(expr, relax.TupleGetItem):
            whole = self._value(expr.tuple_value)
            if isinstance(whole, tuple):
                return whole[expr.index]
            with coming_from(_read_origin(expr, [whole])):
                return item(whole, expr.index)
        if isinstance(expr, relax.If):
            with coming_from(_read_origin(expr, [condition := self._value(expr.cond)])):
                sides = expr.true_branch, expr.false_branch
                bodies = (_Reader(self._callees, {}, self).results(side) for side in sides)
                return _like(expr, control.branch(condition, *bodies))
        if isinstance(expr, ir.GlobalVar):
            return self._callees.get(str(expr.name_hint))
        if isinstance(expr, relax.Function | relax.ShapeExpr):
            return expr
        return self._call(expr) if isinstance(expr, ir.Call) else stock_ops.constant(expr)

    def _call(self, call: ir.Call) -> Any:
        given = tuple(map(self._value, call.args))
        args = tuple(x for x in given if not isinstance(x, relax.ShapeExpr))
        operands = given[1] if call.op.same_as(_CALL_TIR) else args
        origin = _read_origin(call, [x for x in operands if isinstance(x, Node)])
        callee = None if isinstance(call.op, ir.Op) else self._value(call.op)
        with coming_from(origin):
            if call.op.same_as(_CALL_TIR):
                label = str(call.args[0].name_hint).rstrip("0123456789_")
                return prim_funcs.node_for(label, given[0], operands, _read_types(call.ty))
            if callee is None:
                return _read_call(call, args, origin)
            if _is_loop(callee):
                is_own = callee.same_as(self._own_loop)
                return args if is_own else _like(call, self._loop(str(call.op.name_hint), args))
        inner = _Reader(self._callees, dict(zip(callee.params, given)))
        return inner._returned(callee.body)

    def _loop(self, name: str, args: Sequence[Node]) -> list[Node]:
        function = self._callees[name]
        count = int(function.attrs[_LOOP])
        variables = tuple(map(control.carried, args[:count], range(count)))
        params = (*variables, *map(control.enter, args[count:]))
        inner = _Reader(self._callees, dict(zip(function.params, params)), own_loop=function)
        choice, *others = [x.value for block in function.body.blocks for x in block.bindings]
        if isinstance(choice, relax.If) and not others and inner._value(choice.cond) is params[0]:
            again, last = inner.results(choice.true_branch), inner.results(choice.false_branch)
            if last == variables and again[count:] == params[count:] and len(again) == len(params):
                return control.loop(variables, again[:count])
        raise PassError(f"a pass changed how {name} repeats, and tvmcast builds only a plain loop")


def _like(expr: ir.Expr, results: Sequence[Node]) -> Node | tuple[Node, ...]:
    return tuple(results) if isinstance(expr.ty, ir.TupleType) else results[0]


def _read_function(function: relax.Function, callees: Mapping[str, ir.BaseFunc]) -> Graph:
    attrs = _read_attrs(function.attrs)
    inputs, _ = attrs.pop("num_input", len(function.params)), attrs.pop("global_symbol", None)
    params = {
        var: Node(PARAMETERS[at >= inputs], (), *_read_types(var.ty)[0], {"name": str(var.name)})
        for at, var in enumerate(function.params)
        if isinstance(var.ty, relax.TensorType)
    }
    return Graph(
        tuple(params.values()), _Reader(callees, dict(params)).results(function.body), attrs
    )


def read(module: tvm.IRModule, only_main: bool = False) -> Functions:
    """The module's graphs. With `only_main`, each function that it calls becomes part of it."""
    functions = {str(name.name_hint): function for name, function in module.functions_items()}
    for written, graphs in tuple(_latest):
        if written.keys() == functions.keys() and all(
            functions[k].same_as(written[k]) for k in written
        ):
            return graphs
    callees = {
        name: f
        for name, f in functions.items()
        if (name != "main" if only_main else _is_loop(f) or isinstance(f, tirx.PrimFunc))
    }
    return {k: _read_function(f, callees) for k, f in functions.items() if k not in callees}


# What a pass raises comes back through C++ as a RuntimeError, unless TVM knows its class.
for _kind in (KeyboardInterrupt, PassError, PolicyError):
    tvm_ffi.register_error(_kind)


def as_tvm_pass(transform: Transform) -> tvm.transform.Pass:
    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        before = read(module)
        after = transform.apply(before)
        return module if after == before else write(after)

    return tvm.transform.module_pass(run, opt_level=0, name=f"tvmcast.{transform.name}")
