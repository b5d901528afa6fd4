"""The ops whose steps come in order: a block for each independent line, with a loop inside."""

import contextlib
from collections.abc import Callable, Iterator

from tvm import ir, s_tir, tirx

from tvmcast.passes.codegen.builder import ctc, recurrent_gradients, scans, serial  # noqa: F401
from tvmcast.passes.codegen.builder.code import Buffer, Number, Value, Variable
from tvmcast.passes.codegen.builder.evaluator import Evaluator
from tvmcast.passes.codegen.plain import scalars
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Graph, Node
from tvmcast.passes.ir.prim_funcs import Call
from tvmcast.passes.ir.scans import Operands
from tvmcast.passes.ir.table import rules_for, schedules
from tvmcast.passes.ir.tvm_sizes import Sizes
from tvmcast.runtime.core.symbolic import Shape, Size, Symbol, product, unflatten


def _is_foldable(x: Value, earlier: list[Value]) -> bool:
    scalar = x.expr.value if isinstance(x.expr, tirx.Broadcast) else x.expr
    return isinstance(scalar, tirx.FloatImm) or any(x.expr.same_as(y.expr) for y in earlier)


def in_root_block(body: tirx.Stmt) -> tirx.Stmt:
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))


class ForStockPasses(Evaluator):
    """Writes statements that keep their meaning under TVM's own lowering."""

    def align(self, *operands: Value | Number) -> list[Value]:
        """Gives each float a name of its own. TVM would fold `x == x` and `x * 0` despite NaN."""
        aligned = super().align(*operands)
        return [
            self.let(x.expr, x.dtype, x.lanes)
            if x.is_float and _is_foldable(x, aligned[:at])
            else x
            for at, x in enumerate(aligned)
        ]

    def scratch(self, dtype: str, size: int) -> Buffer:
        """Plain local memory. TVM's stock passes raise at the pointer cast that would align it."""
        return Buffer(self, self._local("local", dtype, size), dtype)


class _Kernel(ForStockPasses):
    """One op on buffers that have their shapes, with nothing that only some targets know."""

    leaves_math_to_tvm = True

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, lanes=1)
        self._sizes = Sizes()
        self.symbols = self._sizes.parameters(graph.size_symbols())
        self.tensors = {
            x: tirx.decl_buffer(list(map(self._sizes.size, x.shape)), x.dtype, self.name("x"))
            for x in (*graph.params, *self.results)
        }

    def _indices_of(self, index: Shape) -> list[ir.Expr]:
        return [self.size(at).expr for at in index]

    def load(self, node: Node, index: Shape) -> Value:
        value = scalars.widened(tirx.BufferLoad(self.tensors[node], self._indices_of(index)))
        return self.let(value, scalars.dtype_of(value))

    def store(self, index: Shape, value: Value, result: int = 0) -> None:
        node = self.results[result]
        stored = value.expr.astype(node.dtype)
        self.emit(tirx.BufferStore(self.tensors[node], stored, self._indices_of(index)))

    def intrinsic(self, name: str, *operands: Value | Number) -> Value:
        first, *others = self.align(*operands)
        if name == "fmuladd":
            return first * others[0] + others[1]
        exprs = (x.expr for x in (first, *others))
        return self.let(scalars.apply("abs" if name == "fabs" else name, *exprs), first.dtype)

    def wrapped(
        self, function: Callable[[Value, Value], Value], left: Value, right: Value
    ) -> Value:
        return function(left, right)

    def _with_odds(self, condition: ir.Expr, probability: float) -> ir.Expr:
        return condition

    @contextlib.contextmanager
    def parallel(self, extent: Size, work: Size = 0) -> Iterator[Size]:
        loop, task, count = (
            tirx.Var("i", "int64"),
            tirx.Var("task", "int64"),
            self._sizes.size(extent),
        )
        axis = tirx.IterVar(ir.Range(self._sizes.size(0), count), task, tirx.IterVar.DataPar)
        whole = {
            x: tirx.BufferRegion(tensor, [ir.Range(self._sizes.size(0), n) for n in tensor.shape])
            for x, tensor in self.tensors.items()
        }

        def as_block(body: tirx.Stmt) -> tirx.Stmt:
            # A task reads no result that another wrote. Listed as read, they would bar a schedule.
            read, written = ([whole[x] for x in xs] for xs in (self.graph.params, self.results))
            block = s_tir.SBlock([axis], read, written, self.name(self.root.op), body)
            realized = s_tir.SBlockRealize([loop], True, block)
            return tirx.For(loop, self._sizes.size(0), count, tirx.ForKind.SERIAL, realized)

        with self.nested(as_block):
            # What is computed from a size must stay inside the block.
            for name, symbol in self._sizes.symbols.items():
                self.define(Symbol(name), Value(self, symbol, "int64"))
            yield self.index(Value(self, task, "int64"), extent)

    @contextlib.contextmanager
    def hoisted(self, depth: int) -> Iterator[None]:
        with super().hoisted(max(depth, 1)):
            yield

    @contextlib.contextmanager
    def task_in(self, shape: Shape) -> Iterator[Shape]:
        with self.parallel(product(shape)) as task:
            yield unflatten(task, shape)


def _each_element(kernel: _Kernel) -> None:
    with kernel.task_in(kernel.root.shape) as index:
        kernel.write(index, kernel.root.shape)


@schedules("scan", "plain")
def _scan(kernel: _Kernel) -> None:
    axis = kernel.root.attrs["axis"]
    with kernel.task_in(ops.replaced(kernel.root.shape, axis, 1)) as line:
        serial.scan_line(kernel, lambda step: ops.replaced(line, axis, step), 1)


@schedules("scatter", "plain")
def _scatter(kernel: _Kernel) -> None:
    (x, values, *_), axes = kernel.root.args, kernel.root.attrs["axes"]
    with kernel.task_in(x.shape) as index:
        kernel.store(index, kernel.value(x, index))
    apart = tuple(n if axis in axes else 1 for axis, n in enumerate(values.shape))
    in_turn = tuple(1 if axis in axes else n for axis, n in enumerate(values.shape))
    with kernel.task_in(apart) as line, kernel.each(product(in_turn)) as step:
        serial.scatter_one(kernel, tuple(a + b for a, b in zip(line, unflatten(step, in_turn))))


def _dot(kernel: _Kernel, count: Size, factors: Callable[[Size], tuple[Value, Value]]) -> Value:
    total = Variable(kernel.constant(0, kernel.root.dtype))
    with kernel.each(count) as at:
        total.set(kernel.fma(*factors(at), total.get()))
    return total.get()


@schedules("recurrent", "plain")
def _recurrent(kernel: _Kernel) -> None:
    node, (inputs, weight, _, initial) = kernel.root, kernel.root.args
    (states, batch, hidden), steps = initial.shape, inputs.shape[0]
    with kernel.parallel(batch) as row:
        with kernel.each(states) as state, kernel.each(hidden) as unit:
            first = kernel.value(initial, (state, row, unit))
            kernel.store((state, steps if node.attrs["reverse"] else 0, row, unit), first)
        with kernel.each(steps) as step, kernel.each(hidden) as unit:

            def projected(gate: int) -> Value:
                before, column = serial.times(node, step)[1], hidden * gate + unit
                return _dot(
                    kernel,
                    hidden,
                    lambda k: (
                        kernel.load(node, (0, before, row, k)),
                        kernel.value(weight, (k, column)),
                    ),
                )

            sums = list(map(projected, range(ops.GATES[node.attrs["cell"]])))
            serial.advance_cell(kernel, step, row, unit, sums)


@schedules("recurrent_adjoint", "plain")
def _recurrent_adjoint(kernel: _Kernel) -> None:
    node = kernel.root
    (_, steps, batch, width), weight, hidden = node.args[1].shape, node.args[3], node.shape[3]
    with kernel.parallel(batch) as row:
        with kernel.each(hidden) as unit:
            recurrent_gradients.start(kernel, row, unit)
        with kernel.each(steps) as step, kernel.each(hidden) as unit:

            def factors(at: Size) -> tuple[Value, Value]:
                gate, k = unflatten(at, (width // hidden, hidden))
                slope = recurrent_gradients.gate_gradient(kernel, steps - 1 - step, row, gate, k)
                return slope, kernel.value(weight, (at, unit))

            total = _dot(kernel, width, factors)
            recurrent_gradients.step_back(kernel, steps - 1 - step, row, unit, total)


@schedules("linear_recurrence", "plain")
def _linear_recurrence(kernel: _Kernel) -> None:
    batch, _, heads, values = Operands(*kernel.root.args).value.shape
    with kernel.task_in((batch, heads, values)) as (row, head, column):
        scans.Steps(kernel, (row, head), [column]).emit()


def call_for(graph: Graph) -> Call:
    """A graph of one such op as a PrimFunc of its operands, its size symbols and its results."""
    kernel = _Kernel(graph)
    for rule in rules_for(graph, "plain") or [_each_element]:
        rule(kernel)
    operands, results = ([kernel.tensors[x] for x in xs] for xs in (graph.params, kernel.results))
    params, body = [*operands, *kernel.symbols, *results], in_root_block(kernel.scopes[0].body())
    symbols = [Symbol(name).expr for name in graph.size_symbols()]
    function = tirx.PrimFunc(params, body).with_attr({"s_tir": True, "tirx.noalias": True})
    return Call(function, [*graph.params, *symbols, *kernel.results])
