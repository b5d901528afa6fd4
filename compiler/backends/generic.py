"""Any target of TVM's that launches kernels: the plain ones, with dlight's schedules."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import dlight

from tvmcast.compiler.backends import stock_tir
from tvmcast.compiler.backends.cpu import host, prepare_on_host
from tvmcast.compiler.backends.gpu import generate
from tvmcast.compiler.backends.target import Target, kernels_of
from tvmcast.compiler.progress import Progress
from tvmcast.passes.codegen.cpu.packing import pack
from tvmcast.passes.codegen.gpu.spreading import in_two_levels
from tvmcast.passes.codegen.plain import expansion, legalize
from tvmcast.passes.ir import prim_funcs
from tvmcast.passes.ir.graph import Graph, Node, Transform, function_pass
from tvmcast.passes.ir.tvm_sizes import Sizes
from tvmcast.passes.transforms.memory import plan_memory
from tvmcast.runtime.core import backends
from tvmcast.runtime.core.symbolic import Symbol
from tvmcast.runtime.errors import TargetError
from tvmcast.runtime.execution.generic import GenericCode, Kernel
from tvmcast.runtime.execution.program import Function
from tvmcast.runtime.execution.weights import Executable


def _with_a_thread_each(function: tirx.PrimFunc, target: tvm.target.Target) -> tirx.PrimFunc:
    """Gives each block a launch, with a thread for each element that it writes.

    dlight's fallback would first inline every block that it can, which repeats work without bound.
    """
    steps = s_tir.Schedule(function)
    for block in steps.get_child_blocks(steps.get_sblock("root")):
        kinds = [axis.iter_type for axis in steps.get(block).iter_vars]
        loops = steps.get_loops(block)
        spatial = [x for x, kind in zip(loops, kinds) if kind == tirx.IterVar.DataPar]
        whole = steps.fuse(*spatial) if spatial else steps.add_unit_loop((*loops, block)[0])
        threads = dlight.base.max_threads_per_block(target)
        for loop, tag in zip(steps.split(whole, [None, threads]), ("blockIdx.x", "threadIdx.x")):
            steps.bind(loop, tag)
    return steps.mod["main"]


def _in_plain_ops(graph: Graph) -> Graph:
    static = graph.static_nodes()

    def spread(node: Node, args: tuple[Node, ...]) -> Node:
        if "tier" in node.attrs:
            raise TargetError(f"plain kernels have no {node.attrs['tier']}; use a float precision")
        is_sum = node.op == "reduce" and node not in static
        return in_two_levels(node.with_args(*args)) if is_sum else node.with_args(*args)

    graph = graph.map(spread)
    return expansion.expand(graph, kept=graph.static_nodes())


@dataclass(frozen=True)
class GenericTarget(Target):
    kind = "generic"
    tvm_target: tvm.target.Target

    @classmethod
    def names(cls) -> Sequence[str]:
        return ()

    @classmethod
    def resolve(cls, target: str | tvm.target.Target) -> Self:
        try:
            found = tvm.target.Target(target)
        except (ValueError, TypeError) as error:
            raise TargetError(f"TVM has no target {target!r}: {error}") from None
        generator = tvm.get_global_func(f"target.build.{found.kind.name}", allow_missing=True)
        if "gpu" not in found.keys or generator is None:
            raise TargetError(
                f"TVM cannot generate kernels to launch for {found.kind.name}. For a CPU, give an "
                "llvm target and no runtime"
            )
        return cls(found.kind.name, found.kind.name, host().machine, found)

    @property
    def key(self) -> str:
        return f"{self.tvm_target} {host().key}"

    def obstacle(self) -> str | None:
        return backends.obstacle(backends.description(self.backend))

    def missing_tools(self) -> str | None:
        return None

    def passes(self) -> list[Transform]:
        return [
            function_pass("expand", _in_plain_ops),
            function_pass("pack", lambda graph: pack(graph, self.machine, only_static=True)),
        ]

    def _scheduled(self, function: tirx.PrimFunc, root: Node) -> tirx.PrimFunc:
        if tirx.ForKind.THREAD_BINDING in prim_funcs.loop_kinds(function):
            return function
        # For Metal, dlight's rule first parses all of TVM's tensor intrinsics, for minutes.
        has_rule = root.op == "matmul" and self.architecture != "metal"
        if has_rule and all(x.op == "input" for x in root.args):
            with contextlib.suppress(s_tir.ScheduleError, AssertionError):
                if steps := dlight.gpu.Matmul().apply(function, self.tvm_target, False):
                    return steps.mod["main"]
        return _with_a_thread_each(function, self.tvm_target)

    def _lowered(self, name: str, graph: Graph) -> tuple[list[tirx.PrimFunc], Kernel]:
        (root,), sizes = graph.results, Sizes()
        if all(x.numel == 0 for x in prim_funcs.results_of(root)):
            return [], Kernel([], [], [])
        for dtype in {node.dtype for node in graph.nodes()}:
            self.require_dtype(dtype)
        call, names = legalize.call_for(graph), graph.size_symbols()
        symbols = sizes.parameters(names)
        buffers, body = prim_funcs.bound(
            call._replace(function=self._scheduled(call.function, root)), sizes
        )
        given = [x for x in call.arguments[: -len(root.types)] if isinstance(x, Node)]
        places = [graph.params.index(prim_funcs.stored(x)) for x in given]
        places += range(len(graph.params), len(graph.params) + len(root.types))
        functions, launches, temporaries = stock_tir.for_device(
            tirx.PrimFunc([*buffers, *symbols], body).with_attr(
                {"global_symbol": name, "s_tir": True}
            ),
            self.tvm_target,
            {str(buffer.name): at for buffer, at in zip(buffers, places)},
            {str(var.name): Symbol(key).expr for var, key in zip(symbols, names)},
        )
        check = [root.attrs["error"], root.attrs["message"]] if root.op == "check" else []
        return functions, Kernel(launches, temporaries, check)

    def schedule(self, name: str, kernel: Graph) -> list[tirx.PrimFunc]:
        return self._lowered(name, kernel)[0]

    def assembly(self, functions: Sequence[tirx.PrimFunc]) -> str:
        return generate(functions, self.tvm_target).inspect_source() if functions else ""

    def build(self, fused: Mapping[str, Graph], progress: Progress) -> Executable:
        prepare, graphs = prepare_on_host(fused, progress), kernels_of("main", fused)
        progress.start("building kernels", len(graphs))
        functions, kernels = [], {}
        for name, graph in graphs.items():
            own, kernels[name] = self._lowered(name, graph)
            functions += own
            progress.advance(1)
        code = GenericCode(
            backends.description(self.backend), kernels, self.assembly(functions).encode()
        )
        return Executable(prepare, Function(plan_memory(fused["main"], fused, set()), code))
