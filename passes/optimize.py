"""The graph passes between autocast and fusion, in order."""

import tvm

from tvmcast.passes import relax_io
from tvmcast.passes.attention import fuse_attention
from tvmcast.passes.cpu.machine import Machine
from tvmcast.passes.cpu.packing import expand_unfusable_attention, pack
from tvmcast.passes.folding import fold_channel_scales, split_prepare
from tvmcast.passes.layout import choose_layouts
from tvmcast.passes.simplify import simplify


def optimize(module: tvm.IRModule, machine: Machine) -> tvm.IRModule:
    """Turns `main(inputs, weights)` into `prepare(weights)` and `main(inputs, prepared)`."""
    graph = relax_io.read(module["main"])
    graph = simplify(graph)
    graph = fuse_attention(graph)
    graph = expand_unfusable_attention(graph)
    graph = choose_layouts(graph)
    graph = fold_channel_scales(graph)
    graph = pack(graph, machine)
    graph = simplify(graph)
    return relax_io.write(split_prepare(graph))
