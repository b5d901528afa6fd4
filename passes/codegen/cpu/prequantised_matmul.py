"""Puts a model's own products of bytes on the integer kernel. The sums stay exactly the model's."""

from tvmcast.passes.codegen.cpu.integer import CpuKernels
from tvmcast.passes.codegen.cpu.machine import Machine
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Graph, Node
from tvmcast.passes.ir.indexing import stride
from tvmcast.passes.transforms import codes, contraction, prequantised
from tvmcast.passes.transforms.codes import NARROW, QUAD
from tvmcast.runtime.core.symbolic import estimate, product


def _padded(x: Node, axis: int) -> Node:
    return ops.pad_axis(x, axis, 0, x.shape[axis] + -x.shape[axis] % QUAD)


def _is_narrow(weight: Node) -> bool:
    """Whether the model has clamped these codes to a range in which no instruction saturates."""
    bounds: dict[str, object] = {}
    while weight.op in (*ops.VIEWS, "minimum", "maximum"):
        if weight.op not in ops.VIEWS and weight.args[1].op == "full":
            bounds.setdefault(weight.op, weight.args[1].attrs["value"])
        weight = weight.args[0]
    return len(bounds) == 2 and all(type(n) is int and abs(n) <= NARROW for n in bounds.values())


def _as_machine_bytes(x: Node, machine: Machine) -> tuple[Node, int]:
    """The bytes that the kernel reads, and by how much it takes each to be greater."""
    offset = 128 * ((x.dtype == "int8") - machine.takes_signed_bytes)
    moved = ops.add(ops.cast(x, "int32"), offset) if offset else x
    return ops.cast(moved, "uint8"), offset


def _halves(x: Node, offset: int) -> list[tuple[Node, int]]:
    """Two parts of at most 128 that add up to `x`. A pair of their products then fits 16 bits."""
    wide = ops.cast(x, "int32")
    half = ops.apply("shr", wide, 1)
    return [(ops.cast(part, "uint8"), offset // 2) for part in (half, ops.sub(wide, half))]


def _operands(node: Node, x: Node, weight: Node, zero: int) -> tuple[Node, Node]:
    """Bytes [1, rows, outer, inner], and weights [depth, outputs]."""
    rows = product(node.shape[:-1])
    if node.op == "matmul":
        x = _padded(ops.reshape(x, [1, rows, 1, x.shape[-1]]), 3)
        a = x if stride(x, 3) == 1 and x.op != "pad" else ops.copy(x)
        return a, _padded(ops.reshape(weight, weight.shape[-2:]), 0)
    weight = _padded(weight, -2)
    windows, matrices = contraction.windows(node.with_args(_padded(x, -1), weight), ops.copy, zero)
    a = contraction.as_runs(windows, (1, rows), weight.shape[:-1])
    return a, ops.reshape(matrices, matrices.shape[1:])


def _sums(node: Node, x: Node, weight: Node, machine: Machine) -> Node:
    x, offset = _as_machine_bytes(x, machine)
    saturates = machine.byte_dot == "pmadd" and not _is_narrow(weight)
    parts = _halves(x, offset) if saturates else [(x, offset)]
    operands = [_operands(node, part, weight, zero % 256) for part, zero in parts]
    rows, outputs = ops.cast(ops.transposed(operands[0][1]), "int32"), node.shape[-1]
    panels = codes.as_panels(rows, CpuKernels(machine).panel_width(estimate(outputs)))
    first, *rest = (
        ops.make(
            "integer_gemm",
            [ops.reshape(a, [*a.shape[:3], a.shape[3] // QUAD, QUAD]), panels],
            (*a.shape[:2], outputs),
            interleaved=False,
        )
        for a, _ in operands
    )
    sums = ops.add(first, *rest) if rest else first
    totals = ops.reshape(ops.reduce("add", rows, [1]), [outputs])
    return ops.sub(sums, ops.mul(totals, offset)) if offset else sums


def multiply_bytes(graph: Graph, machine: Machine) -> Graph:
    static = graph.static_nodes()

    def rewrite(node: Node, args: tuple[Node, ...]) -> Node:
        new = node.with_args(*args)
        if node.op not in ("matmul", "conv") or node.dtype != "int32" or node.args[1] not in static:
            return new
        x, weight = map(prequantised.bytes_behind, args)
        if x is None or weight is None or weight.dtype != "int8":
            return new
        matrices = node.attrs["groups"] if node.op == "conv" else product(weight.shape[:-2])
        return ops.reshape(_sums(new, x, weight, machine), node.shape) if matrices == 1 else new

    return graph.map(rewrite)
