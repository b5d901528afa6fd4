"""A compiled function as stock Relax and TIR, which `tvm.compile` builds and TVM's VM runs.

A scheduled kernel takes tensors in place of the addresses in our table. The other form is the graph
that autocast left, with a plain kernel for each op.
"""

import ctypes
import functools
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
import tvm
from tvm import ir, relax, tirx

from tvmcast.compiler.backends.cpu import CpuTarget
from tvmcast.compiler.pipeline import Stages
from tvmcast.passes.codegen.builder.code import Buffer
from tvmcast.passes.codegen.cpu.kernel import Kernel
from tvmcast.passes.codegen.cpu.schedule import schedule
from tvmcast.passes.codegen.plain import expansion, legalize
from tvmcast.passes.codegen.plain.serial import ForStockPasses, in_root_block
from tvmcast.passes.ir import prim_funcs
from tvmcast.passes.ir.graph import CONTROL, Graph, Node, topological
from tvmcast.passes.ir.tvm_sizes import Sizes
from tvmcast.passes.transforms.simplify import simplify
from tvmcast.runtime.core import formulas
from tvmcast.runtime.core.dtypes import ITEMSIZE, integer_range
from tvmcast.runtime.core.symbolic import Size, Symbol, evaluate, symbols
from tvmcast.runtime.errors import TargetError, UnsupportedOpError
from tvmcast.runtime.execution.constraints import SIZE, Constraints, linear_form
from tvmcast.runtime.execution.interface import Interface
from tvmcast.runtime.execution.plan import TensorSpec
from tvmcast.runtime.execution.program import Program
from tvmcast.runtime.torch_compat import read_address

_Emit = Callable[..., list[ir.Expr]]
"""Binds a graph's calls, as `legalize.emit` does."""


class _KernelOnTensors(ForStockPasses, Kernel):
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

    def failure_word(self) -> Buffer:
        return self._word

    def function(self) -> tirx.PrimFunc:
        if any("guard" in node.attrs for node in self.nodes):
            self.require(self._word.load(0) < 0, "OverflowError", "a value overflows float16")
        # Relax's passes expect a root block.
        function = super().function()
        return function.with_body(in_root_block(function.body)).with_attr("tirx.is_scheduled", True)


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


def _state_and_seed(interface: Interface, program: Program) -> list[np.ndarray]:
    seed = np.array(secrets.randbits(62))
    return [*(x.values for x in program.state), *[seed] * interface.takes_seed]


def _tensors(params: Sequence[Node], addresses: Iterable[int]) -> list[tvm.runtime.Tensor]:
    tensors = [tvm.runtime.empty(x.shape, x.dtype) for x in params]
    for tensor, x, address in zip(tensors, params, addresses):
        ctypes.memmove(tensor.data_ptr(), address, evaluate(x.numel, {}) * ITEMSIZE[x.dtype])
    return tensors


def _require_expressible(graphs: Iterable[Graph], interface: Interface) -> None:
    nodes = [node for graph in graphs for node in graph.nodes()]
    margins = (symbol.key for c in interface.constraints.conditions for symbol in symbols(c.margin))
    if computed := formulas.BY_NAME.keys() & {
        *margins,
        *(x for n in nodes for x in n.size_symbols()),
    }:
        raise UnsupportedOpError(f"to_tvm cannot express the size {min(computed)}; make it fixed")
    if interface.layouts:
        raise UnsupportedOpError("to_tvm cannot express a result that depends on strides")
    if any(node.op in CONTROL for node in nodes):
        # TVM's VM has no tail calls, so a long loop would overflow the stack.
        raise UnsupportedOpError("to_tvm cannot express a branch or a loop on values")


def _module(graph: Graph, constraints: Constraints, emit: _Emit) -> tvm.IRModule:
    builder, sizes, checks = relax.BlockBuilder(), Sizes(), list[tuple[ir.Expr, str]]()
    inputs = [
        x._replace(dtype=y.dtype) if x.dtype != SIZE else x
        for x, y in zip(constraints.inputs, graph.params)
    ]
    params, extents = _parameters(graph, inputs, sizes)

    def check(node: Node, holds: ir.Expr) -> ir.Expr:
        checks.append((builder.emit_output(holds), node.attrs["message"]))
        return holds

    def require(holds: ir.Expr, text: str) -> None:
        builder.emit(relax.op.assert_op(holds, format=text.replace("{", "(").replace("}", ")")))

    is_pure = not extents and all(node.op != "check" for node in graph.nodes())
    with builder.function("main", params, {"num_input": len(inputs)}, pure=is_pure):
        for holds, text in _assumptions(constraints, sizes, extents):
            require(holds, f"main is for sizes where {text}")
        with builder.dataflow():
            made = emit(builder, graph.results, dict(zip(graph.params, params)), sizes, check)
            results = builder.emit_output(relax.Tuple(made))
        for holds, text in checks:
            require(holds, text)
        builder.emit_func_output(results)
    return builder.get()


def scheduled(
    stages: Stages, interface: Interface, program: Program
) -> tuple[tvm.IRModule, list[tvm.runtime.Tensor]]:
    if not isinstance(stages.target, CpuTarget):
        raise TargetError(
            f"to_tvm gives CPU kernels, and this model is for {stages.target.name}. With "
            "scheduled=False it gives kernels for any target"
        )
    fused = stages.functions("fused")
    _require_expressible(fused.values(), interface)
    # The caller chooses the instruction set, and LLVM aborts at an instruction that it lacks.
    graph, machine = fused["main"], stages.target.machine.emulated()

    @functools.cache
    def call_for(name: str) -> prim_funcs.Call:
        (root,), kernel = fused[name].results, _KernelOnTensors(fused[name], machine)
        if root.op == "tir":
            return prim_funcs.call_of(root)
        sizes = (Symbol(symbol).expr for symbol in fused[name].size_symbols())
        return prim_funcs.Call(
            schedule(name, kernel), [*fused[name].params, *sizes, *kernel.results]
        )

    def emit(
        builder: relax.BlockBuilder,
        results: Sequence[Node],
        values: dict[Node, ir.Expr],
        sizes: Sizes,
        _: legalize.Check,
    ) -> list[ir.Expr]:
        for node in (node for node in graph.nodes() if node not in values):
            args = [values[arg] for arg in node.args]
            if node.op == "item":
                values[node] = builder.emit(relax.TupleGetItem(args[0], node.attrs["index"]))
            else:
                operands = dict(zip(fused[name := node.attrs["kernel"]].params, args))
                values[node] = legalize.emit_call(
                    builder, name, call_for(name), node, operands, sizes
                )
        return [values[node] for node in results]

    changing = _state_and_seed(interface, program)
    addresses = [
        *(x.ctypes.data for x in changing),
        *(x.address for x in program.functions["main"].constants),
    ]
    weights = _tensors(graph.params[len(interface.constraints.inputs) :], addresses)
    return _module(graph, interface.constraints, emit), weights


def _with_int32(graph: Graph) -> Graph:
    new: dict[Node, Node] = {}
    for node in topological([*graph.params, *graph.results]):
        dtypes = {x.dtype for each in (node, *node.args) for x in each.types}
        if "int64" in dtypes and node.op in ("tir", "sort", "bitcast", "shl", "shr"):
            raise UnsupportedOpError(f"{node.origin} needs int64")
        new[node] = node.with_args(*(new[x] for x in node.args))
        if node.dtype == "int64":
            attrs, (low, high) = dict(node.attrs), integer_range("int32")
            if isinstance(attrs.get("value"), int):
                attrs["value"] = min(max(attrs["value"], low), high)
            new[node] = replace(new[node], dtype="int32", attrs=attrs)
    return Graph(tuple(new[x] for x in graph.params), tuple(new[x] for x in graph.results))


def plain(
    stages: Stages,
    interface: Interface,
    program: Program,
    weights: Sequence[torch.Tensor],
    int64: bool,
) -> tuple[tvm.IRModule, list[tvm.runtime.Tensor]]:
    graph = stages.functions("autocast")["main"]
    _require_expressible([graph], interface)
    results = graph.results[: len(graph.results) - graph.attrs["num_ranges"]]
    graph = simplify(expansion.expand(Graph(graph.params, results)))
    changing = map(torch.from_numpy, _state_and_seed(interface, program))
    given = [x.detach().contiguous() for x in (*changing, *weights)]
    if not int64:
        graph = _with_int32(graph)
        given = [x.to(torch.int32) if x.dtype == torch.int64 else x for x in given]
    tensors = _tensors(graph.params[len(interface.constraints.inputs) :], map(read_address, given))
    return _module(graph, interface.constraints, legalize.emit), tensors
