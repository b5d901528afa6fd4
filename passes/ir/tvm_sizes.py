"""Our sizes and types as TVM's, and back."""

import functools
import operator
from collections.abc import Callable, Iterable

from tvm import ir, relax, tirx

from tvmcast.passes.ir.graph import Node, TensorType
from tvmcast.runtime.core.symbolic import BINARY, Atom, Binary, Size, Symbol, terms
from tvmcast.runtime.errors import PassError

_BINARY_NODES = {"floordiv": tirx.FloorDiv, "min": tirx.Min, "max": tirx.Max}
_BINARY_READERS: dict[type, Callable[[Size, Size], Size]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorMod: operator.mod,
    **{node: BINARY[kind] for kind, node in _BINARY_NODES.items()},
}


class Sizes:
    """One function's sizes and types as TVM's."""

    def __init__(self) -> None:
        self.symbols: dict[str, tirx.Var] = {}
        self._types: dict[tuple[TensorType, ...], ir.Type] = {}

    def _atom(self, atom: Atom) -> ir.Expr:
        if isinstance(atom, Binary):
            return _BINARY_NODES[atom.kind](self.size(atom.left), self.size(atom.right))
        return self.symbols.setdefault(atom.key, tirx.Var(atom.key, "int64"))

    def size(self, size: Size) -> ir.Expr:
        parts = []
        for atoms, scale in terms(size):
            scales = [tirx.IntImm("int64", scale)] * (scale != 1 or not atoms)
            parts.append(functools.reduce(tirx.Mul, [*map(self._atom, atoms), *scales]))
        return functools.reduce(tirx.Add, parts) if parts else tirx.IntImm("int64", 0)

    def named(self, names: Iterable[str]) -> list[ir.Expr]:
        return [self._atom(Symbol(name)) for name in names]

    def parameters(self, names: Iterable[str]) -> list[tirx.Var]:
        """Declares symbols under names that any generated source can hold."""
        declared = {name: tirx.Var(f"size{at}", "int64") for at, name in enumerate(names)}
        self.symbols |= declared
        return list(declared.values())

    def type(self, node: Node) -> ir.Type:
        if (key := node.types) not in self._types:
            each = [relax.TensorType(list(map(self.size, shape)), dtype) for shape, dtype in key]
            self._types[key] = ir.TupleType(each) if node.further else each[0]
        return self._types[key]


def read_size(
    expr: ir.Expr, value_of: Callable[[ir.Var], Size] = lambda var: Symbol(str(var.name)).expr
) -> Size:
    if isinstance(expr, tirx.IntImm):
        return expr.value
    if isinstance(expr, ir.Var):
        return value_of(expr)
    if isinstance(expr, tirx.Cast):
        return read_size(expr.value, value_of)
    if type(expr) not in _BINARY_READERS:
        raise PassError(f"{expr} is not a size that tvmcast can compute")
    return _BINARY_READERS[type(expr)](read_size(expr.a, value_of), read_size(expr.b, value_of))
