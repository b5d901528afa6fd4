"""Finds how the extents of a recorded graph follow from a few sizes that vary.

Ops arrive with plain numbers. Each extent that enters the graph, as an input's size or an op's
argument, and that may vary, gets a symbol. Each op then says what its results' sizes are, and which
of its operands' sizes must be equal. A wrong guess costs a compile and never a wrong value. If two
sizes wrongly share a symbol, the program is reused only where its formulas give every extent.
If two equal sizes get different symbols, the backend compiles nothing that needs them to differ.
"""

import functools
import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch

from tvmcast.runtime.device.lowering_context import EXAMPLES, LoweringContext, fake
from tvmcast.runtime.device.nodes import OPERAND, Node, Shape, Signature, map_leaves
from tvmcast.runtime.device.storage import Leaf
from tvmcast.runtime.errors import UnsupportedOpError
from tvmcast.runtime.torch_compat import dispatcher, tracing
from tvmcast.runtime.torch_compat.tracing import ConstantSource, DimDynamic, FloorDiv, ShapeEnv

aten = torch.ops.aten
History = tuple[int, ...]
"""An extent's value each time that the graph was compiled. The last is the current one."""
Dims = tuple[sympy.Expr, ...]


def new_symbol(shape_env: ShapeEnv, number: int, value: int) -> torch.SymInt:
    """Its name follows from `number`, so that similar graphs share their kernels."""
    symbol = shape_env.create_symbol(value, ConstantSource(f"size{number}"), DimDynamic.DYNAMIC)
    return shape_env.create_symintnode(symbol, hint=value)  # type: ignore[return-value]


def _has_changed(history: History) -> bool:
    return len(set(history)) > 1


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """The runs of axes that hold the same elements before and after a reshape."""
    at = to = 0
    while at < len(old):
        end, until = at + 1, to + 1
        while (ours := math.prod(old[at:end])) != (theirs := math.prod(new[to:until])):
            end, until = (end + 1, until) if ours < theirs else (end, until + 1)
        yield slice(at, end), slice(to, until)
        at, to = end, until


class _Symbols:
    """The symbols, and what is known to hold between them."""

    def __init__(self, candidates: Iterable[int]) -> None:
        self.values: dict[sympy.Symbol, sympy.Integer] = {}
        self.candidates = set(candidates)
        """The current values of sizes that are expected to vary."""
        self._named: dict[Hashable, sympy.Symbol] = {}
        self._solved: dict[sympy.Symbol, sympy.Expr] = {}

    def value(self, size: sympy.Expr) -> int:
        return int(size.xreplace(self.values))

    def resolved(self, size: sympy.Expr) -> sympy.Expr:
        return size.xreplace(self._solved)

    def guess(self, history: History, source: Hashable, is_candidate: bool = False) -> sympy.Expr:
        """A formula for an extent that enters the graph at `source`."""
        value = history[-1]
        if not (_has_changed(history) or is_candidate or value in self.candidates):
            return sympy.Integer(value)
        key = history if _has_changed(history) else source
        if key not in self._named:
            self._named[key] = sympy.Symbol(f"size{len(self._named)}", integer=True, positive=True)
            self.values[self._named[key]] = sympy.Integer(value)
        return self.resolved(self._named[key])

    def _solve(self, symbol: sympy.Symbol, size: sympy.Expr) -> None:
        self._solved = {old: x.xreplace({symbol: size}) for old, x in self._solved.items()}
        self._solved[symbol] = size

    def equate(self, left: sympy.Expr, right: sympy.Expr) -> None:
        while (gap := sympy.expand(self.resolved(left - right))) != 0:
            latest_first = [x for x in reversed(self.values) if x in gap.free_symbols]
            for symbol in latest_first:
                rest, factor = gap.xreplace({symbol: sympy.S.Zero}), gap.coeff(symbol)
                if factor != 0 and sympy.expand(factor * symbol + rest - gap) == 0:
                    size = sympy.cancel(-rest / factor)
                    if sympy.denom(size) == 1 and self.value(size) == self.values[symbol]:
                        self._solve(symbol, size)
                        break
            else:
                by_value = {self.values[symbol]: symbol for symbol in latest_first}
                later = next((x for x in latest_first if x is not by_value[self.values[x]]), None)
                if later is None:
                    # As in 4 * a = b * c. Each is then read from the graph, where this holds.
                    return
                self._solve(later, by_value[self.values[later]])


class _ShapePropagation:
    """Gives each node formulas for its arguments' extents and for its results' sizes."""

    def __init__(self, candidates: Iterable[int]) -> None:
        self.symbols, self._guesses = _Symbols(candidates), bool(candidates)
        self.dims: dict[Node, list[Dims]] = {}
        self._merged: dict[tuple[sympy.Expr, tuple[int, ...]], Dims] = {}
        """The axes that a reshape has joined, by their product and their current sizes."""
        self._known: dict[Hashable, tuple[Sequence[sympy.Expr], list[Dims]]] = {}

    def _operand(self, node: Node) -> Dims:
        return tuple(map(self.symbols.resolved, self.dims[node][0]))

    def visit(
        self, node: Node, signature: Signature, histories: Sequence[History]
    ) -> list[sympy.Expr]:
        """A formula for each of the signature's extents."""
        arguments: Sequence[sympy.Expr]
        if signature.op is operator.getitem:
            arguments, results = (), [self.dims[node.operands[0]][signature.args[1]]]
        elif type(node.payload) is Leaf and (signature.op == "weight" or node.payload.is_parameter):
            arguments, results = (), [tuple(map(sympy.Integer, node.shape.sizes))]
        else:
            operands = tuple(map(self._operand, node.operands))
            key = signature.hash, operands, tuple(histories)
            if key not in self._known:
                self._known[key] = self._find(node, signature, operands, histories)
            arguments, results = self._known[key]
        self.dims[node] = results
        if signature.op == "weight":
            return []
        return [*arguments, *(size for dims in results for size in dims if size not in (0, 1))]

    def _find(
        self,
        node: Node,
        signature: Signature,
        operands: Sequence[Dims],
        histories: Sequence[History],
    ) -> tuple[Sequence[sympy.Expr], list[Dims]]:
        def guess(at: int, is_candidate: bool = False) -> sympy.Expr:
            return self.symbols.guess(histories[at], (signature.hash, operands, at), is_candidate)

        op, shapes = signature.op, signature.shapes
        sizes = [x.sizes if x else () for x in ([shapes] if isinstance(shapes, Shape) else shapes)]
        count = len(histories) - sum(size > 1 for each in sizes for size in each)
        if op == "input" or (op in (aten.reshape.default, aten.expand.default) and all(sizes[0])):
            long = [axis for axis, size in enumerate(sizes[0]) if size > 1]
            guesses = [functools.partial(guess, at) for at in range(len(long))]
            if op is aten.reshape.default:
                found = self._reshaped(operands[0], [sizes[0][axis] for axis in long], guesses)
            else:
                given = (1,) * len(sizes[0]) + (operands[0] if operands else ())
                given = given[len(given) - len(sizes[0]) :]
                found = [new() if given[a] == 1 else given[a] for a, new in zip(long, guesses)]
            by_axis = dict(zip(long, found))
            arguments = found[:count]
            results = [tuple(by_axis.get(a, sympy.Integer(n)) for a, n in enumerate(sizes[0]))]
        else:
            if op is aten.convolution_backward.default and count:
                # PyTorch's rule does not say that the bias has the gradient's channels.
                arguments = [operands[0][1]]
            else:
                arguments = list(map(guess, range(count)))
            if op in (aten.slice.Tensor, aten.slice_scatter.default) and self._guesses:
                # A slice's end follows its axis, or has nothing to do with sizes that vary.
                axis, _, stop, _ = signature.args[-4:]
                varies = not operands[0][axis].is_Integer
                for at in (at for at in range(count) if not _has_changed(histories[at])):
                    value = histories[at][-1]
                    follows = varies and value == stop
                    arguments[at] = guess(at, True) if follows else sympy.Integer(value)
            if all(size.is_Integer for dims in (arguments, *operands) for size in dims):
                results = [tuple(map(sympy.Integer, each)) for each in sizes]
            elif op is aten.slice.Tensor:
                results = [_sliced(signature, operands[0], arguments)]
            else:
                results = self._run_fake(node, signature, operands, arguments, sizes)
        varying = (size for dims in results for size in dims if not size.is_Integer)
        self.symbols.candidates.update(map(self.symbols.value, varying) if self._guesses else ())
        return arguments, results

    def _reshaped(self, source: Dims, sizes: list[int], guesses: Sequence[Any]) -> list[sympy.Expr]:
        dims = [size for size in source if size != 1]
        old, found = list(map(self.symbols.value, dims)), list[sympy.Expr]()
        for before, after in _groups(old, sizes):
            total, wanted = sympy.Mul(*dims[before]), tuple(sizes[after])
            merged = {(self.symbols.resolved(x), n): y for (x, n), y in self._merged.items()}
            if total.is_Integer:
                parts = tuple(map(sympy.Integer, wanted))
            elif len(wanted) == 1:
                parts = (total,)
            elif (parts := merged.get((total, wanted), ())) == ():
                parts = tuple(guess() for guess in guesses[after])
                self.symbols.equate(total, sympy.Mul(*parts))
            self._merged.setdefault((total, tuple(old[before])), tuple(dims[before]))
            found += parts
        return found

    def _run_fake(
        self,
        node: Node,
        signature: Signature,
        operands: Sequence[Dims],
        arguments: Sequence[sympy.Expr],
        sizes: Sequence[Sequence[int]],
    ) -> list[Dims]:
        """Runs the op on fake tensors for its results' sizes, and equates what PyTorch did."""
        shape_env, sym_ints = ShapeEnv(), dict[sympy.Expr, torch.SymInt]()
        mode = tracing.FakeTensorMode(shape_env=shape_env, allow_fallback_kernels=False)
        mode.cache_enabled = False
        meanings: dict[sympy.Expr, sympy.Expr] = {}

        def symbolic(size: sympy.Expr) -> Any:
            if not size.is_Integer and size not in sym_ints:
                sym_ints[size] = new_symbol(shape_env, len(sym_ints), self.symbols.value(size))
                meanings[sym_ints[size].node.expr] = size
            return sym_ints[size] if size in sym_ints else int(size)

        given = iter([
            EXAMPLES[x.shape.dtype]
            if x.signature.op == "number"
            else fake(mode, Shape(x.shape.dtype, tuple(map(symbolic, dims))))
            for x, dims in zip(node.operands, operands)
        ])  # fmt: skip
        extents = map(symbolic, arguments)
        args, kwargs, _ = signature.resized(lambda extent: next(extents, extent))
        args, named = map_leaves(
            [args, list(kwargs.values())], lambda x: next(given) if x is OPERAND else x
        )
        # Some of PyTorch's shape rules take symbols only in their Python form.
        with mode, tracing.enable_python_dispatcher(), dispatcher.quiet_shape_rules():
            result = signature.op(*args, **dict(zip(kwargs, named)))
        found = [
            tuple(
                size.node.expr.xreplace(meanings)
                if isinstance(size, torch.SymInt) and current > 1
                else sympy.Integer(current)
                for size, current in zip(x.shape if each else (), each)
            )
            for x, each in zip([result] if isinstance(result, torch.Tensor) else result, sizes)
        ]
        equal = [g.expr.args for g in shape_env.guards if isinstance(g.expr, sympy.Eq)]
        # Other equalities, such as a remainder of zero, are the recorded graph's to keep.
        equal = [pair for pair in equal if all(x.is_Atom for x in pair)]
        for left, right in (*shape_env.replacements.items(), *equal):
            if not (left - right).free_symbols - meanings.keys():
                self.symbols.equate(left.xreplace(meanings), right.xreplace(meanings))
        return found


def _sliced(signature: Signature, source: Dims, arguments: Sequence[sympy.Expr]) -> Dims:
    """A slice's sizes. PyTorch's rule cannot know that the device's slices are in bounds."""
    extents = iter(arguments)
    (_, axis, start, stop, step), _, shape = signature.resized(lambda x: next(extents, x))
    length = sympy.sympify(stop - start)
    if shape.sizes[axis] == 1:
        length = sympy.S.One
    elif step != 1:
        length = FloorDiv(length + step - 1, step)
    return (*source[:axis], length, *source[axis + 1 :])


def formulas_for(
    context: LoweringContext, seen_extents: Sequence[Sequence[int]], candidates: Iterable[int]
) -> list[sympy.Expr]:
    """A formula for each extent, given their values so far and sizes that may be about to vary."""
    propagation = _ShapePropagation(candidates)
    histories, found = list(zip(*seen_extents)), list[sympy.Expr]()
    for node, signature in zip(context.nodes, context.signatures):
        ours = histories[len(found) : len(found) + len(signature.extents)]
        found += propagation.visit(node, signature, ours)
    resolved = {size: propagation.symbols.resolved(size) for size in set(found)}
    values = {size: propagation.symbols.value(formula) for size, formula in resolved.items()}
    for size, history in zip(found, histories, strict=True):
        if values[size] != history[-1] or (_has_changed(history) and resolved[size].is_Integer):
            raise UnsupportedOpError(f"an op needs the size {history[-1]} to be fixed")
    return [resolved[size] for size in found]
