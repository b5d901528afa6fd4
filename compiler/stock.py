"""A compiled function as stock Relax and TIR, which `tvm.compile` builds and TVM's VM runs.

Each kernel keeps its schedule, and takes tensors in place of the addresses in our table.
"""

import ctypes
import secrets
from collections.abc import Iterator, Sequence

import numpy as np
import tvm
from tvm import ir, relax, s_tir, tirx

from tvmcast.compiler.backends.cpu import CpuTarget
from tvmcast.compiler.backends.target import kernels_of
from tvmcast.compiler.pipeline import Stages
from tvmcast.passes.codegen.builder.code import Buffer, Number, Value
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.schedule import schedule
from tvmcast.passes.ir.graph import PARAMETERS, Graph, Node
from tvmcast.passes.ir.relax_io import Sizes
from tvmcast.runtime.core import formulas
from tvmcast.runtime.core.symbolic import Size, Symbol, evaluate, symbols
from tvmcast.runtime.errors import TargetError, UnsupportedOpError
from tvmcast.runtime.execution.constraints import SIZE, Constraints, linear_form
from tvmcast.runtime.execution.interface import Interface
from tvmcast.runtime.execution.plan import TensorSpec
from tvmcast.runtime.execution.program import Program


def _is_foldable(x: Value, earlier: list[Value]) -> bool:
    scalar = x.expr.value if isinstance(x.expr, tirx.Broadcast) else x.expr
    return isinstance(scalar, tirx.FloatImm) or any(x.expr.same_as(y.expr) for y in earlier)


class _KernelOnTensors(Kernel):
    """A kernel whose parameters are its operands, its size symbols and its results."""

    def _declare_parameters(self) -> None:
        def tensor(node: Node) -> tirx.Var:
            shape = [n if isinstance(n, int) else tirx.Var("extent", "int64") for n in node.shape]
            return tirx.decl_buffer(shape, node.dtype, self.name("tensor"), layout=None)

        tensors = {node: tensor(node) for node in (*self.graph.params, *self.results)}
        self.parameters = [tensors[node] for node in self.graph.params]
        for name in self.graph.size_symbols():
            self.define(Symbol(name), self.parameter(self.name("size")))
        self.parameters += [tensors[node] for node in self.results]
        for at, (node, each) in enumerate(tensors.items()):
            self.buffers[node] = self.elements(self.name("flat"), each.data, node.dtype)
            # Only ever compared, and no result is in an operand's memory.
            self.addresses[node] = self.constant(at, "int64")
        self.call_number, self._word = self.constant(0, "int64"), self.scratch("int64", 1)
        self._word.store(0, self.constant(-1, "int64"))

    def align(self, *operands: Value | Number) -> list[Value]:
        """Gives each float a name of its own. TVM would fold `x == x` and `x * 0` despite NaN."""
        aligned = super().align(*operands)
        return [
            self.let(x.expr, x.dtype, x.lanes)
            if x.is_float and _is_foldable(x, aligned[:at])
            else x
            for at, x in enumerate(aligned)
        ]

    def failure_word(self) -> Buffer:
        return self._word

    def scratch(self, dtype: str, size: int) -> Buffer:
        """Plain local memory. TVM's stock passes raise at the pointer cast that would align it."""
        return Buffer(self, self._local("local", dtype, size), dtype)

    def function(self) -> tirx.PrimFunc:
        if any("guard" in node.attrs for node in self.nodes):
            self.require(self._word.load(0) < 0, "OverflowError", "a value overflows float16")
        # Relax's passes expect a root block.
        function = super().function()
        root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", function.body))
        return function.with_body(root).with_attr("tirx.is_scheduled", True)


def _parameters(
    graph: Graph, inputs: Sequence[TensorSpec], sizes: Sizes
) -> tuple[list[relax.Var], dict[Size, tirx.Var]]:
    """Declares the parameters, and derives each size from a whole extent, as Relax needs."""
    specs = [*inputs, *(TensorSpec("", x.shape, x.dtype) for x in graph.params[len(inputs) :])]
    extents = {size for spec in specs for size in spec.shape if not isinstance(size, int)}
    given: dict[Size, tirx.Var] = {size: tirx.Var(str(size), "int64") for size in extents}
    for size in sorted(extents, key=lambda size: len(str(size))):
        if form := linear_form(size):
            name, scale, shift = form
            sizes.symbols.setdefault(name, (given[size] - shift) // scale)
    shapes = (([given.get(n, n) for n in x.shape], x.dtype) for x in specs)
    types = (
        relax.ShapeType(n) if dtype == SIZE else relax.TensorType(n, dtype) for n, dtype in shapes
    )
    return [relax.Var(x.attrs["name"], ty) for x, ty in zip(graph.params, types)], given


def _assumptions(
    constraints: Constraints, sizes: Sizes, extents: dict[Size, tirx.Var]
) -> Iterator[tuple[ir.Expr, str]]:
    """What `Constraints.check` tests, as TVM's expressions."""
    for size, extent in extents.items():
        yield tirx.EQ(sizes.size(size), extent), f"an extent is {size}"
    for name, (low, high) in constraints.ranges.items():
        (size,) = sizes.named([name])
        yield size >= low, f"{name} >= {low}"
        if high is not None:
            yield size <= high, f"{name} <= {high}"
    for condition in constraints.conditions:
        waivers = (size < 2 for size in sizes.named(condition.waived_by))
        yield tirx.any(sizes.size(condition.margin) > 0, *waivers), condition.text


def _weights(interface: Interface, program: Program) -> list[tvm.runtime.Tensor]:
    """The state, a seed if there is one, and the prepared weights."""
    main, seed = program.functions["main"], np.array(secrets.randbits(62))
    specs = (*main.plan.inputs[len(interface.constraints.inputs) :], *main.plan.constants)
    changing = [*(x.values for x in program.state), *[seed] * interface.takes_seed]
    addresses = [*(x.ctypes.data for x in changing), *(x.address for x in main.constants)]
    tensors = [tvm.runtime.empty(spec.shape, spec.dtype) for spec in specs]
    for tensor, spec, address in zip(tensors, specs, addresses):
        ctypes.memmove(tensor.data_ptr(), address, evaluate(spec.nbytes, {}))
    return tensors


def to_tvm(
    stages: Stages, interface: Interface, program: Program
) -> tuple[tvm.IRModule, list[tvm.runtime.Tensor]]:
    if not isinstance(stages.target, CpuTarget):
        raise TargetError(f"to_tvm gives CPU kernels, and this model is for {stages.target.name}")
    fused, builder, sizes = stages.functions("fused"), relax.BlockBuilder(), Sizes()
    graph, constraints, machine = fused["main"], interface.constraints, stages.target.machine
    margins = (symbol.key for c in constraints.conditions for symbol in symbols(c.margin))
    used = (name for each in fused.values() for name in each.size_symbols())
    if computed := formulas.BY_NAME.keys() & {*used, *margins}:
        raise UnsupportedOpError(f"to_tvm cannot express the size {min(computed)}; make it fixed")
    if interface.layouts:
        raise UnsupportedOpError("to_tvm cannot express a result that depends on strides")
    if program.functions["main"].plan.blocks:
        # TVM's VM has no tail calls, so a long loop would overflow the stack.
        raise UnsupportedOpError("to_tvm cannot express a branch or a loop on values")
    # The caller chooses the instruction set, and LLVM aborts at an instruction that it lacks.
    machine = machine.emulated()
    kernels = {
        name: builder.add_func(
            schedule(name, _KernelOnTensors(kernel, machine)).without_attr("global_symbol"), name
        )
        for name, kernel in kernels_of("main", fused).items()
    }
    params, extents = _parameters(graph, constraints.inputs, sizes)
    values, attrs = dict(zip(graph.params, params)), {"num_input": len(constraints.inputs)}
    with builder.function("main", params, attrs, pure=not extents):
        for holds, text in _assumptions(constraints, sizes, extents):
            text = text.replace("{", "(").replace("}", ")")
            builder.emit(relax.op.assert_op(holds, format=f"main is for sizes where {text}"))
        with builder.dataflow():
            for node in (node for node in graph.nodes() if node.op not in PARAMETERS):
                args, ty = [values[arg] for arg in node.args], sizes.type(node)
                if node.op == "item":
                    value = relax.TupleGetItem(args[0], node.attrs["index"])
                else:
                    name, each = node.attrs["kernel"], list(ty.fields) if node.further else ty
                    args += sizes.named(fused[name].size_symbols())
                    value = relax.call_tir(kernels[name], args, each)
                values[node] = builder.emit(value)
            results = builder.emit_output(relax.Tuple([values[node] for node in graph.results]))
        builder.emit_func_output(results)
    return builder.get(), _weights(interface, program)
