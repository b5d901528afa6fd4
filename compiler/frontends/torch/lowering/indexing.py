"""Reads and writes at positions that tensors give. Every position is checked first."""

from collections.abc import Sequence

from tvmcast.compiler.frontends.torch.lowering.table import (
    Call,
    at_least_1d,
    common_dtype,
    computing,
    exactly,
    lowers,
    require,
)
from tvmcast.compiler.frontends.torch.sizes import Unsupported
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.ops import Operand, apply
from tvmcast.passes.ir.table import broadcast_shapes
from tvmcast.runtime.core.dtypes import FLOATS
from tvmcast.runtime.core.symbolic import Shape, Size, exact_quotient, product

_COMBINE = {"sum": "add", "add": "add", "mean": "add", "prod": "mul", "multiply": "mul"}
_COMBINE |= {"amax": "maximum", "amin": "minimum"}
_SIZE_BITS = 32


def checked(call: Call, positions: Node, extent: Size, wraps: bool = False) -> Node:
    """`positions` as int64 in [0, extent). Negative ones count from the end if the op `wraps`."""
    positions = ops.cast(positions, "int64")
    if wraps:
        positions = ops.where(apply("lt", positions, 0), ops.add(positions, extent), positions)
    if positions.op == "iota" and positions.numel == extent:
        return positions
    inside = apply("and", apply("le", 0, positions), apply("lt", positions, extent))
    size = f"size {extent}" if isinstance(extent, int) else "dynamic size"
    message = f"index out of range for a dimension of {size}"
    return ops.check(positions, inside, "IndexError", message)


@lowers("embedding")
def _embedding(call: Call, table: Node, ids: Node, *_: object) -> Node:
    return ops.take(table, 0, checked(call, ids, table.shape[0]))


@lowers("index_select.default")
def _index_select(call: Call, x: Node, dim: int, positions: Node) -> Node:
    x = at_least_1d(x)
    return ops.take(x, dim % x.rank, checked(call, at_least_1d(positions), x.shape[dim]))


@lowers("gather.default")
def _gather(call: Call, x: Node, dim: int, positions: Node) -> Node:
    x = at_least_1d(x)
    return ops.take_along(x, dim % x.rank, checked(call, at_least_1d(positions), x.shape[dim]))


@lowers("_is_all_true _is_any_true")
def _is_true(call: Call, x: Node) -> Node:
    return ops.reduce("minimum" if "all" in call.op.name() else "maximum", x, range(x.rank))


@lowers("one_hot")
def _one_hot(call: Call, ids: Node, _: Size) -> Node:
    column = ops.reshape(checked(call, ids, call.shape[-1]), (*ids.shape, 1))
    return apply("eq", column, ops.iota(call.shape[-1]))


def selected(mask: Node, count: Size) -> tuple[list[Node], Node]:
    """The coordinates of the first `count` elements that are not zero, and how many are in all."""
    flat = ops.cast(ops.cast(ops.reshape(mask, [mask.numel]), "bool"), "int64")
    slots = apply("minimum", ops.sub(ops.scan("add", flat, 0), 1), count)
    slots = ops.where(ops.cast(flat, "bool"), slots, count)
    places = ops.scatter(ops.full([count + 1], 0, "int64"), [slots], ops.iota(mask.numel), "set")
    steps = [product(mask.shape[axis + 1 :]) for axis in range(mask.rank)]
    places = ops.narrow(places, 0, 0, count)
    found = [apply("fmod", ops.div(places, step), n) for step, n in zip(steps, mask.shape)]
    return found, ops.reduce("add", flat, [0])


def coordinates(call: Call, mask: Node, count: Size) -> list[Node]:
    """Those of the elements that a mask selects, which must be `count`."""
    found, total = selected(mask, count)
    require(
        call,
        apply("eq", total, count),
        "shape mismatch: the mask must select as many elements as there are values",
    )
    return found


def _is_mask(entry: Node | None) -> bool:
    return entry is not None and entry.dtype in ("bool", "uint8")


def _advanced_index(
    call: Call, x: Node, entries: Sequence[Node | None]
) -> tuple[list[Node | int], Shape]:
    """The coordinates and the shape of `x[entries]`, by NumPy's rules."""
    if any(map(_is_mask, entries)):
        raise Unsupported("the size of a masked selection depends on its values; use torch.where")
    given = {axis: entry for axis, entry in enumerate(entries) if entry is not None}
    common = broadcast_shapes(*(entry.shape for entry in given.values()))
    first = min(given) if max(given) - min(given) < len(given) else 0
    others = [axis for axis in range(x.rank) if axis not in given]
    extents = [x.shape[axis] for axis in others]
    shape = (*extents[:first], *common, *extents[first:])

    def coordinate(axis: int) -> Node | int:
        if axis not in given:
            place = others.index(axis)
            return place if place < first else place + len(common)
        positions = ops.with_rank(
            checked(call, given[axis], x.shape[axis], wraps=True), len(common)
        )
        return ops.reshape(positions, (1,) * first + positions.shape + (1,) * (len(others) - first))

    return [coordinate(axis) for axis in range(x.rank)], shape


@lowers("index.Tensor _unsafe_index")
def _index(call: Call, x: Node, entries: list[Node | None]) -> Node:
    given = [at for at, entry in enumerate(entries) if entry is not None]
    if len(given) == 1 and (mask := entries[at := given[0]]) and _is_mask(mask) and mask.rank:
        # The trace has found the count from how the result is used, or its shape would be unknown.
        entries = [*entries[:at], *coordinates(call, mask, call.shape[at])]
    return ops.gather(x, *_advanced_index(call, x, entries))


@lowers("index_put _unsafe_index_put")
def _index_put(
    call: Call, x: Node, entries: list[Node | None], values: Node, accumulate: bool
) -> Node:
    values = computing(values, call.dtype)
    *leading, mask = entries
    if mask is not None and _is_mask(mask) and all(entry is None for entry in leading):
        if any(
            isinstance(a - b, int) and a != b for a, b in zip(mask.shape, x.shape[len(leading) :])
        ):
            raise Unsupported("the shape of its mask does not match")
        trailing = x.rank - len(leading) - mask.rank
        while values.rank > trailing and values.shape[0] == 1:
            values = ops.reshape(values, values.shape[1:])
        if values.rank <= trailing:
            chosen = ops.reshape(ops.cast(mask, "bool"), mask.shape + (1,) * trailing)
            return ops.where(chosen, ops.add(x, values) if accumulate else values, x)
        if values.rank == trailing + 1 and mask.rank:
            entries = [*leading, *coordinates(call, mask, values.shape[0])]
    index, shape = _advanced_index(call, x, entries)
    values = ops.reshape(values, values.shape[max(values.rank - len(shape), 0) :])
    return ops.scatter(x, index, ops.broadcast(values, shape), "add" if accumulate else "set")


def _clamped(x: Node, entries: Sequence[Node | None]) -> list[Node | None]:
    return [
        entry and apply("minimum", apply("maximum", ops.cast(entry, "int64"), -n), n - 1)
        for entry, n in zip(entries, x.shape)
    ]


@lowers("_unsafe_masked_index")
def _masked_index(
    call: Call, x: Node, mask: Node, entries: list[Node | None], fill: Operand
) -> Operand:
    if 0 in x.shape:
        return fill
    return ops.where(mask, _index(call, x, _clamped(x, entries)), computing(fill, call.dtype))


@lowers("_unsafe_masked_index_put_accumulate")
def _masked_accumulate(
    call: Call, x: Node, mask: Node, entries: list[Node | None], values: Node
) -> Node:
    return _index_put(call, x, _clamped(x, entries), ops.where(mask, values, 0), True)


def _scatter_reducing(
    x: Node, index: Sequence[Node | int], values: Node, kind: str, include_self: bool
) -> Node:
    def filled(value: Operand) -> Node:
        return ops.broadcast(exactly(value, values.dtype), values.shape)

    combine = _COMBINE[kind]
    if not include_self:
        x = ops.scatter(x, index, filled(ops.identity(combine, x.dtype)), "set")
    total = ops.scatter(x, index, values, combine)
    if kind != "mean":
        return total
    start = ops.full(x.shape, int(include_self), "int64")
    counts = ops.scatter(start, index, ops.full(values.shape, 1, "int64"), "add")
    counts = computing(apply("maximum", counts, 1), total.dtype)
    quotient = ops.div(total, counts)
    if total.dtype in FLOATS:
        return quotient
    return ops.where(apply("lt", apply("fmod", total, counts), 0), ops.sub(quotient, 1), quotient)


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce")
@lowers("scatter_add.default scatter_reduce.two")
def _scatter(
    call: Call,
    x: Node,
    dim: int,
    positions: Node,
    source: Operand,
    kind: str | None = None,
    *,
    reduce: str | None = None,
    include_self: bool = True,
) -> Node:
    if 0 in positions.shape:
        return x
    x, positions, values = at_least_1d(x), at_least_1d(positions), computing(source, call.dtype)
    for axis in range(values.rank):
        values = ops.narrow(values, axis, 0, positions.shape[axis])
    values = ops.broadcast(values, positions.shape)
    index = ops.replaced(range(x.rank), dim, checked(call, positions, x.shape[dim]))
    kind = "sum" if "scatter_add" in call.op.name() else kind or reduce
    if kind is None:
        return ops.scatter(x, index, values, "set")
    return _scatter_reducing(x, index, values, kind, include_self)


@lowers("index_add.default index_copy.default index_reduce.default")
def _index_update(
    call: Call,
    x: Node,
    dim: int,
    positions: Node,
    source: Node,
    kind: str = "sum",
    *,
    alpha: Operand = 1,
    include_self: bool = True,
) -> Node:
    x, source = at_least_1d(x), at_least_1d(source)
    spread = ops.reshape(positions, ops.replaced([1] * x.rank, dim, positions.numel))
    index = ops.replaced(range(x.rank), dim, checked(call, spread, x.shape[dim]))
    if "index_copy" in call.op.name():
        return ops.scatter(x, index, source, "set")
    scaled = ops.mul(source, computing(alpha, call.dtype))
    return _scatter_reducing(x, index, scaled, kind, include_self)


@lowers("masked_scatter")
def _masked_scatter(call: Call, x: Node, mask: Node, source: Node) -> Node:
    # A mask that is the same along the last axes takes whole rows, and counts only those.
    axes = len(call.shape)
    mask = ops.with_rank(mask.args[0] if mask.op == "broadcast" else mask, axes)
    while axes and mask.shape[axes - 1] == 1:
        if exact_quotient(source.numel, product(call.shape[axes - 1 :])) is None:
            break
        axes -= 1
    width, flat = product(call.shape[axes:]), ops.reshape(mask, mask.shape[:axes])
    flat = ops.reshape(ops.broadcast(flat, call.shape[:axes]), [product(call.shape[:axes])])
    counts, rows = ops.scan("add", ops.cast(flat, "int64"), 0), source.numel // width
    # This is checked last, so that a model's own check of the count gives the message.
    require(call, apply("le", counts, rows), "the source has fewer elements than the mask selects")
    padded = ops.pad_axis(ops.reshape(source, [rows, width]), 0, 1, rows + 1)
    taken = ops.take(padded, 0, apply("minimum", counts, rows))
    return ops.where(mask, ops.reshape(taken, call.shape), x)


def bisected(edges: Node, values: Node, right: bool) -> Node:
    """How many sorted `edges` precede each value, found one bit of the answer at a time."""
    count = edges.shape[-1]
    found = ops.full(values.shape, 0, "int64")
    for bit in reversed(range(count.bit_length() if isinstance(count, int) else _SIZE_BITS)):
        trial = ops.add(found, 1 << bit)
        probe = apply("minimum", ops.sub(trial, 1), count - 1)
        edge = (
            ops.take(edges, 0, probe)
            if edges.rank == 1
            else ops.take_along(edges, edges.rank - 1, probe)
        )
        stops = apply("lt" if right else "le", values, edge)
        found = ops.where(apply("or", stops, apply("lt", count, trial)), found, trial)
    return found


@lowers("searchsorted.Tensor searchsorted.Scalar")
def _searchsorted(
    call: Call, edges: Node, values: Operand, *, right: bool, side: str | None, sorter: Node | None
) -> Node:
    if not isinstance(edges.shape[-1], int):
        raise Unsupported("it needs a fixed number of boundaries")
    if sorter is not None:
        edges = ops.take_along(edges, edges.rank - 1, checked(call, sorter, edges.shape[-1]))
    dtype = common_dtype(*call.traced_args[:2])
    return bisected(ops.cast(edges, dtype), exactly(values, dtype), right or side == "right")


@lowers("bucketize")
def _bucketize(call: Call, values: Operand, edges: Node, *, right: bool) -> Node:
    return _searchsorted(call, edges, values, right=right, side=None, sorter=None)
