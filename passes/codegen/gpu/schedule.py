"""Turns each kernel function into one or two launches of scheduled TIR."""

from tvm import tirx

from tvmcast.passes.codegen.gpu.kernel import Kernel
from tvmcast.passes.codegen.gpu.machine import THREADS, Gpu
from tvmcast.passes.codegen.gpu.rules import per_thread
from tvmcast.passes.ir.graph import Graph, Node
from tvmcast.passes.ir.table import rules_for
from tvmcast.runtime.execution.gpu.code import LaunchSpec


def schedule(name: str, graph: Graph, gpu: Gpu) -> list[tuple[tirx.PrimFunc, LaunchSpec]]:
    (root,) = graph.results
    parts: dict[int | None, Node] = {None: root}
    if root.op == "side_by_side":
        parts = dict(enumerate(root.args))
    rules = [rules_for(Graph((), (x,)), "gpu") or [per_thread.pointwise] for x in parts.values()]
    launches: list[tuple[tirx.PrimFunc, LaunchSpec]] = []
    # The parts end in the same launch.
    for number in range(-max(map(len, rules)), 0) if root.numel != 0 else ():
        kernel, symbol = Kernel(graph, gpu), f"{name}_{len(launches)}"
        for (result, part), own in zip(parts.items(), rules):
            if len(own) >= -number:
                kernel.add_part(own[number], part, result)
        if kernel.blocks != 0:
            counts = len(kernel.parameters), kernel.blocks, THREADS, kernel.repeats
            launches.append((kernel.function(symbol), LaunchSpec(symbol, *counts, kernel.copies)))
    return launches
