"""A kernel's graph as tensor expressions: a stage for each result and sum, the rest in line."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm import ir, te, tirx

from tvmcast.passes.codegen.plain import scalars
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Graph, Node
from tvmcast.passes.ir.indexing import broadcast_index, is_tangled, operand_index
from tvmcast.passes.ir.prim_funcs import Call, results_of
from tvmcast.passes.ir.tvm_sizes import Sizes
from tvmcast.runtime.core.dtypes import FLOATS, integer_range, widened
from tvmcast.runtime.core.symbolic import Expr, Shape, Size, Symbol, at_least, maximum
from tvmcast.runtime.errors import PassError

Element = Callable[[Shape], ir.Expr]
"""A tensor, as its element at each index."""
Term = Callable[[Shape, Shape], ir.Expr]
"""What a fold takes in, for an index of its result and one of the axes that it folds."""
# An expression is a tree, in which an op may repeat its operands. A deeper value gets a stage.
_MOST_IN_LINE = 6
_PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype), "product")
_FOLDS = {"add": te.sum, "mul": _PRODUCT, "maximum": te.max, "minimum": te.min}


class _Stages:
    def __init__(self, graph: Graph) -> None:
        self.sizes, self._names = Sizes(), map("#{}".format, itertools.count())
        self.symbols = self.sizes.parameters(graph.size_symbols())
        self.tensors = {
            x: te.placeholder(list(map(self.sizes.size, x.shape)), x.dtype, x.attrs["name"])
            for x in graph.params
        }
        depths = dict.fromkeys(graph.params, 0)
        for node in graph.nodes():
            depth = max((depths[x] for x in node.args), default=0) + (node.op not in ops.VIEWS)
            if node.op in _STAGED:
                self.tensors[node] = _STAGED[node.op](self, node)
            elif depth > _MOST_IN_LINE and not node.further:
                self.tensors[node] = self.stage(node)
            depths[node] = 0 if node in self.tensors else depth

    def index(self, value: ir.Expr, extent: Size) -> Size:
        """Names `value`, which lies in [0, extent), for use in index expressions."""
        self.sizes.symbols[name := next(self._names)] = value.astype("int64")
        return 0 if extent == 1 else Symbol(name, extent).expr

    def compute(self, name: str, shape: Shape, element: Element) -> te.Tensor:
        def body(*axes: ir.Var) -> ir.Expr:
            return element(tuple(map(self.index, axes, shape)))

        names = [f"i{axis}" for axis in range(len(shape))]
        return te.compute(list(map(self.sizes.size, shape)), body, name, varargs_names=names)

    def stage(self, node: Node) -> te.Tensor:
        return self.compute(node.op, node.shape, lambda at: self.value(node, at).astype(node.dtype))

    def read(self, tensor: te.Tensor, index: Sequence[Size]) -> ir.Expr:
        return tensor(*map(self.sizes.size, index))

    def fold(self, name: str, combine: str, shape: Shape, folded: Shape, term: Term) -> te.Tensor:
        def element(index: Shape) -> ir.Expr:
            # TVM starts a fold at its first step, so an empty one must take a step too.
            ranges = ((self.sizes.size(0), self.sizes.size(maximum(n, 1))) for n in folded)
            axes = [te.reduce_axis(each, f"k{at}") for at, each in enumerate(ranges)]
            steps = tuple(self.index(axis.var, n) for axis, n in zip(axes, folded))
            value = term(index, steps)
            for extent in (n for n in folded if not at_least(n, 1)):
                neutral = self.literal(
                    ops.identity(combine, dtype := scalars.dtype_of(value)), dtype
                )
                value = tirx.if_then_else(self.sizes.size(extent) > 0, value, neutral)
            return _FOLDS[combine](value, axis=axes)

        return self.compute(name, shape, element)

    def exact_fold(self, node: Node, folded: Shape, term: Term) -> te.Tensor:
        """TVM's schedules know only its own maximum, which drops NaN and starts from a number."""
        combine, name, shape = node.attrs["combine"], node.op, node.shape
        if node.dtype == "bool":
            combine = "maximum" if combine in ("add", "maximum") else "minimum"
            found = self.fold(name, combine, shape, folded, lambda *at: term(*at).astype("int32"))
            return self.compute(name, shape, lambda at: self.read(found, at) > 0)
        total = self.fold(name, combine, shape, folded, term)
        if node.dtype not in FLOATS or combine in ("add", "mul"):
            return total
        start, nan = (
            self.literal(x, node.dtype) for x in (ops.identity(combine, node.dtype), math.nan)
        )

        def rank(*at: Shape) -> ir.Expr:
            return tirx.Select(tirx.isnan(x := term(*at)), 2, tirx.NE(x, start).astype("int32"))

        ranks = self.fold(f"{name}_special", "maximum", shape, folded, rank)

        def element(at: Shape) -> ir.Expr:
            number = tirx.Select(self.read(ranks, at) > 0, self.read(total, at), start)
            return tirx.Select(self.read(ranks, at) > 1, nan, number)

        return self.compute(name, shape, element)

    def literal(self, value: ops.Scalar, dtype: str) -> ir.Expr:
        if isinstance(value, Expr):
            return scalars.cast(self.sizes.size(value), dtype)
        if dtype in FLOATS:
            with np.errstate(over="ignore"):
                wide = tirx.FloatImm(widened(dtype), float(np.array(value, widened(dtype))))
            # A cast that is folded refuses a value beyond the narrow type's range.
            return wide if dtype == widened(dtype) else tirx.Cast(dtype, wide)
        low, high = integer_range(dtype)
        wrapped = bool(value) if dtype == "bool" else (int(value) - low) % (high - low + 1) + low
        return tirx.IntImm(dtype, wrapped)

    def value(self, node: Node, index: Shape) -> ir.Expr:
        """The element at `index`, as arithmetic takes it."""
        return scalars.widened(self._element(node, broadcast_index(index, node)))

    def _element(self, node: Node, index: Shape) -> ir.Expr:
        if node in self.tensors:
            return self.read(self.tensors[node], index)
        if node.op in ops.VIEWS:
            pairs = zip(operand_index(node, index), node.args[0].shape)
            inner = (self.index(self.sizes.size(x), n) if is_tangled(x) else x for x, n in pairs)
            return self.value(node.args[0], tuple(inner))
        attrs = node.attrs
        match node.op:
            case "full":
                return self.literal(attrs["value"], node.dtype)
            case "iota":
                return self.sizes.size(index[attrs["axis"]]).astype(node.dtype)
            case "gather":
                x, *tensors = node.args
                computed = (self.value(tensor, index) for tensor in tensors)
                axes = zip(attrs["axes"], x.shape)
                at = (self.index(next(computed), n) if a == -1 else index[a] for a, n in axes)
                return self.value(x, tuple(at))
            case "pad":
                fill = scalars.widened(self.literal(attrs["value"], node.dtype))
                return self._placed(node.args[0], attrs["before"], index, fill)
            case "concat":
                axis, result = attrs["axis"], self.literal(0, widened(node.dtype))
                starts = itertools.accumulate((x.shape[axis] for x in node.args), initial=0)
                for part, start in zip(node.args, starts):
                    offsets = ops.replaced([0] * node.rank, axis, start)
                    result = self._placed(part, offsets, index, result)
                return result
            case "cast":
                x = self.value(node.args[0], index)
                return scalars.cast(x, node.dtype, attrs.get("saturate_below"))
            case "bitcast":
                (x,) = node.args
                return tirx.reinterpret(node.dtype, self.value(x, index).astype(x.dtype))
            case "check":
                return self.value(node.args[0], index)
        if node.op not in ops.ELEMENTWISE:
            raise PassError(f"the op {node.op} has no plain form; use a stage before 'optimized'")
        return scalars.apply(node.op, *(self.value(x, index) for x in node.args))

    def _placed(self, x: Node, offsets: Shape, index: Shape, otherwise: ir.Expr) -> ir.Expr:
        inner = [at - offset for at, offset in zip(index, offsets)]
        margins = (margin for at, n in zip(inner, x.shape) for margin in (at, n - 1 - at))
        tests = [self.sizes.size(margin) >= 0 for margin in margins if not at_least(margin, 0)]
        value = self.value(
            x, tuple(self.index(self.sizes.size(at), n) for at, n in zip(inner, x.shape))
        )
        return (
            tirx.if_then_else(functools.reduce(tirx.And, tests), value, otherwise)
            if tests
            else value
        )

    def reduce(self, node: Node) -> te.Tensor:
        (x,), axes = node.args, node.attrs["axes"]

        def term(index: Shape, steps: Shape) -> ir.Expr:
            return self.value(x, tuple((dict(enumerate(index)) | dict(zip(axes, steps))).values()))

        return self.exact_fold(node, tuple(x.shape[axis] for axis in axes), term)

    def matmul(self, node: Node) -> te.Tensor:
        left, right, *routes = node.args

        def term(index: Shape, steps: Shape) -> ir.Expr:
            row, matrix = index[:-1], index[: right.rank - 2]
            for ids in routes:
                row, matrix = index[:1], (self.index(self.value(ids, index[:2]), right.shape[0]),)
            return self.value(left, (*row, *steps)) * self.value(
                right, (*matrix, *steps, index[-1])
            )

        return self.fold(node.op, "add", node.shape, left.shape[-1:], term)

    def _windows(
        self, node: Node, taps: Shape, fill: float
    ) -> Callable[[Shape, Shape, Size], ir.Expr]:
        """The input's element, for an index of the result, a tap and a channel."""
        x, strides, gaps = node.args[0], node.attrs["stride"], node.attrs["dilation"]
        shape = (
            x.shape[0],
            *ops.reach(list(zip(node.shape[1:], taps, strides, gaps))),
            x.shape[-1],
        )
        x = ops.pad(x, (0, *node.attrs["padding"], 0), shape, fill)
        if x.op == "pad":
            self.tensors[x] = self.stage(x)

        def element(index: Shape, tap: Shape, channel: Size) -> ir.Expr:
            places = (at * s + k * gap for at, s, k, gap in zip(index[1:], strides, tap, gaps))
            return self.value(x, (index[0], *places, channel))

        return element

    def conv(self, node: Node) -> te.Tensor:
        weight = node.args[1]
        (channels, outputs), window = weight.shape[-2:], self._windows(node, weight.shape[:-2], 0)

        def term(index: Shape, steps: Shape) -> ir.Expr:
            channel = index[-1] // (outputs // node.attrs["groups"]) * channels + steps[-1]
            return window(index, steps[:-1], channel) * self.value(weight, (*steps, index[-1]))

        return self.fold("conv", "add", node.shape, weight.shape[:-1], term)

    def pool(self, node: Node) -> te.Tensor:
        taps = node.attrs["kernel"]
        window = self._windows(node, taps, ops.identity(node.attrs["combine"], node.dtype))
        return self.exact_fold(node, taps, lambda index, tap: window(index, tap, index[-1]))

    def sort(self, node: Node) -> list[te.Tensor]:
        """Ranks each element by counting those before it, which takes quadratic time."""
        (x,), row = node.args, node.shape[-1:]

        def precedes(index: Shape, other: Shape) -> ir.Expr:
            pair = [self.value(x, (*index[:-1], *other)), self.value(x, index)]
            low, high = pair[:: -1 if node.attrs["descending"] else 1]
            is_number = [scalars.apply("eq", each, each) for each in (low, high)]
            is_less = scalars.apply("lt", low, high) | (is_number[0] & ~is_number[1])
            is_tie = scalars.apply("eq", low, high) | ~(is_number[0] | is_number[1])
            return (is_less | (is_tie & (self.sizes.size(other[0] - index[-1]) < 0))).astype(
                "int64"
            )

        def position(index: Shape, other: Shape) -> ir.Expr:
            has_rank = tirx.EQ(self.read(ranks, (*index[:-1], *other)), self.sizes.size(index[-1]))
            return has_rank.astype("int64") * self.sizes.size(other[0])

        def value(index: Shape) -> ir.Expr:
            at = self.index(self.read(positions, index), row[0])
            return self.value(x, (*index[:-1], at)).astype(node.dtype)

        ranks = self.fold("ranks", "add", node.shape, row, precedes)
        positions = self.fold("positions", "add", node.shape, row, position)
        return [self.compute("sort", node.shape, value), positions]


_STAGED: dict[str, Callable[[_Stages, Node], te.Tensor]] = {
    "reduce": _Stages.reduce,
    "matmul": _Stages.matmul,
    "expert_matmul": _Stages.matmul,
    "conv": _Stages.conv,
    "pool": _Stages.pool,
}


def call_for(kernel: Graph) -> Call:
    """The kernel as a PrimFunc of its operands, its size symbols and its results."""
    (root,) = kernel.results
    stages = _Stages(kernel)
    if root.op == "sort":
        made = stages.sort(root)
    elif root.op == "together":
        made = list(map(stages.stage, root.args))
    else:
        made = [stages.tensors[root] if root in stages.tensors else stages.stage(root)]
    operands = [stages.tensors[x] for x in kernel.params]
    symbols = [Symbol(name).expr for name in kernel.size_symbols()]
    function = te.create_prim_func([*operands, *stages.symbols, *made])
    return Call(function, [*kernel.params, *symbols, *results_of(root)])
