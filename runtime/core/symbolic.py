"""Integer expressions for symbolic sizes and loop indices.

An expression is a polynomial over atoms, in a canonical form, so equal sizes compare equal and a
constant is a plain `int`. A remainder is written `x - d * (x // d)`: splitting an index into
coordinates and joining them again then cancels by itself, which is what makes reshapes free.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

from tvmcast.runtime.core import formulas

_remembered = functools.lru_cache(maxsize=1 << 13, typed=True)


class Atom(str):
    """A factor that the polynomial form cannot look into.

    As a string it is its key and then its indices' extents, so it is hashed and compared in C.
    """

    key: str
    leaves: frozenset[Symbol]
    varies: bool
    """Whether this depends on a loop index."""
    depth = 0

    @property
    def expr(self) -> Expr:
        return Expr({(self,): 1})


class Symbol(Atom):
    """A size that is known at run time or, given an `extent`, an index below it. Never negative."""

    extent: Size | None

    def __new__(cls, name: str, extent: Size | None = None) -> Self:
        self = super().__new__(cls, "\0".join([name, repr(extent), *_indices(extent or 0)]))
        self.key, self.extent, self.varies = name, extent, extent is not None
        self.leaves = frozenset([self])
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.key, self.extent)


class Binary(Atom):
    """`floordiv`, `min` or `max` of two expressions."""

    kind: str
    left: Size
    right: Size

    def __new__(cls, kind: str, left: Size, right: Size) -> Self:
        key, indices = f"{kind}({left}, {right})", _indices(left) + _indices(right)
        self = super().__new__(cls, "\0".join([key, *indices]))
        self.kind, self.left, self.right, self.key = kind, left, right, key
        self.leaves, self.varies = symbols(left) | symbols(right), bool(indices)
        self.depth = self.varies + max(index_depth(left), index_depth(right))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Binary, (self.kind, self.left, self.right)


def _indices(size: Size) -> list[Symbol]:
    return sorted(leaf for leaf in symbols(size) if leaf.varies)


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A polynomial with at least one atom."""

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = tuple(sorted(terms.items()))
        self._hash = hash(self.terms)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __repr__(self) -> str:
        parts = [
            "*".join([str(scale)] * (scale != 1 or not atoms) + [atom.key for atom in atoms])
            for atoms, scale in reversed(self.terms)
        ]
        return " + ".join(parts)

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else _collect((*self.terms, *terms(other)))

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int) and other:
            return self if other == 1 else Expr({atoms: n * other for atoms, n in self.terms})
        return _collect(
            (tuple(sorted(ours + theirs)), scale * factor)
            for ours, scale in self.terms
            for theirs, factor in terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + other * -1

    def __rsub__(self, other: Size) -> Size:
        return self * -1 + other

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * _floordiv(self, other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * _floordiv(other, self)


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    """The (atoms, coefficient) pairs whose sum is `size`."""
    if isinstance(size, Expr):
        return size.terms
    return (((), size),) if size else ()


def _collect(pairs: Iterable[tuple[Monomial, int]]) -> Size:
    total: dict[Monomial, int] = defaultdict(int)
    for atoms, scale in pairs:
        total[atoms] += scale
    kept = {atoms: scale for atoms, scale in total.items() if scale}
    return Expr(kept) if any(kept) else kept.get((), 0)


def symbols(size: Size) -> frozenset[Symbol]:
    """Every size symbol and loop index that `size` depends on."""
    return frozenset(leaf for atoms, _ in terms(size) for atom in atoms for leaf in atom.leaves)


def index_depth(size: Size) -> int:
    """How deeply divisions, minima and maxima of loop indices nest in `size`."""
    return max((atom.depth for atoms, _ in terms(size) for atom in atoms), default=0)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def ceildiv(size: Size, step: Size) -> Size:
    return (size + step - 1) // step


def minimum(left: Size, right: Size) -> Size:
    if at_least(left, right):
        return right
    return left if at_least(right, left) else Binary("min", left, right).expr


def maximum(left: Size, right: Size) -> Size:
    if at_least(left, right):
        return left
    return right if at_least(right, left) else Binary("max", left, right).expr


BINARY: dict[str, Callable[[Size, Size], Size]] = {
    # A divisor is zero only in the shape of an empty tensor, where any index will do.
    "floordiv": lambda left, right: 0 if right == 0 else left // right,
    "min": minimum,
    "max": maximum,
}


def substitute(size: Size, value_of: Callable[[Symbol], Size]) -> Size:
    """`size` with each symbol replaced."""

    def atom_value(atom: Atom) -> Size:
        if isinstance(atom, Binary):
            sides = substitute(atom.left, value_of), substitute(atom.right, value_of)
            return BINARY[atom.kind](*sides)
        assert isinstance(atom, Symbol)
        return value_of(atom)

    if isinstance(size, int):
        return size
    return sum(scale * product(map(atom_value, atoms)) for atoms, scale in size.terms)


def evaluate(size: Size, sizes: Mapping[str, int]) -> int:
    if isinstance(size, int):
        return size
    # Not through `substitute`, as this runs on every call whose sizes are new.
    total = 0
    for atoms, scale in size.terms:
        for atom in atoms:
            if isinstance(atom, Binary):
                sides = evaluate(atom.left, sizes), evaluate(atom.right, sizes)
                scale *= BINARY[atom.kind](*sides)  # type: ignore[assignment]
            else:
                scale *= formulas.size_named(atom.key, sizes)
        total += scale
    return total


def estimate(size: Size) -> int:
    """A stand-in for `size` in cost models, which must choose before it is known."""
    if (usual := evaluate(size, defaultdict(lambda: 64))) > 0 or isinstance(size, int):
        return usual
    # Strided convolutions leave nothing of 64 samples of sound, so such an input is far longer.
    return longer if (longer := evaluate(size, defaultdict(lambda: 1 << 16))) > 0 else usual


def _is_natural(atom: Atom) -> bool:
    if not isinstance(atom, Binary):
        return True
    if atom.kind == "floordiv":
        return at_least(atom.left, 0)
    sides = at_least(atom.left, 0), at_least(atom.right, 0)
    return any(sides) if atom.kind == "max" else all(sides)


@_remembered
def _bound(size: Size, upper: bool) -> Size | None:
    """A bound on `size` that no loop index appears in, if one can be found."""
    total: Size = 0
    for atoms, scale in terms(size):
        if any(atom.varies for atom in atoms):
            if len(atoms) > 1 and not all(map(_is_natural, atoms)):
                return None
            factors = [_atom_bound(atom, upper == (scale > 0)) for atom in atoms]
            if None in factors:
                return None
            total = total + scale * product(factor for factor in factors if factor is not None)
        else:
            total = total + _collect([(atoms, scale)])
    return total


def _atom_bound(atom: Atom, upper: bool) -> Size | None:
    if not atom.varies:
        return atom.expr
    if isinstance(atom, Symbol):
        assert atom.extent is not None
        return atom.extent - 1 if upper else 0
    assert isinstance(atom, Binary)
    left, right = _bound(atom.left, upper), _bound(atom.right, upper)
    return None if left is None or right is None else BINARY[atom.kind](left, right)


@_remembered
def at_least(left: Size, right: Size) -> bool:
    """Whether `left >= right` can be proved for every value of the symbols."""
    margin = _bound(left - right, upper=False)
    return margin is not None and all(
        scale > 0 and all(map(_is_natural, atoms)) for atoms, scale in terms(margin)
    )


@_remembered
def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor` if it is a polynomial, by long division."""

    def leading(value: Size) -> tuple[Monomial, int]:
        return max(terms(value), key=lambda term: (len(term[0]), term[0]))

    if divisor == 0:
        return None
    divisor_atoms, divisor_scale = leading(divisor)
    quotient: Size = 0
    while size != 0:
        atoms, scale = leading(size)
        remaining = list(atoms)
        for atom in divisor_atoms:
            if atom not in remaining:
                return None
            remaining.remove(atom)
        if scale % divisor_scale:
            return None
        step = _collect([(tuple(remaining), scale // divisor_scale)])
        quotient, size = quotient + step, size - step * divisor
    return quotient


def _split(size: Size, divisor: Size) -> tuple[Size, Size]:
    """(q, r) with `size == q * divisor + r`, moving whole multiples of `divisor` into q."""
    by_index: dict[Monomial, list[tuple[Monomial, int]]] = defaultdict(list)
    for term in terms(size):
        by_index[tuple(atom for atom in term[0] if atom.varies)].append(term)
    quotient: Size = 0
    for group in by_index.values():
        parts = [[term] for term in group] if len(terms(divisor)) == 1 else [group]
        for part in parts:
            quotient = quotient + (exact_quotient(_collect(part), divisor) or 0)
    return quotient, size - quotient * divisor


def _is_below(size: Size, limit: Size) -> bool:
    return at_least(size, 0) and at_least(limit - 1, size)


@_remembered
def _floordiv(size: Size, divisor: Size) -> Size:
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor
    if divisor == 0 or _is_below(size, divisor):
        return 0
    if isinstance(divisor, int) and divisor < 0:
        return _floordiv(-size, -divisor)
    quotient, rest = _split(size, divisor)
    if rest == 0 or _is_below(rest, divisor):
        return quotient
    if isinstance(divisor, int):
        if not any(leaf.varies for leaf in symbols(rest)):
            carry = dict(terms(rest)).get((), 0) // divisor
            quotient, rest = quotient + carry, rest - carry * divisor
        # (g*u + v) // (g*d) is u // d when 0 <= v < g.
        for common in sorted({math.gcd(scale, divisor) for _, scale in terms(rest)} - {1}):
            coarse, fine = _split(rest, common)
            if common != divisor and _is_below(fine, common):
                return quotient + _floordiv(coarse, divisor // common)
    if isinstance(rest, int) and isinstance(divisor, int):
        return quotient + rest // divisor
    match terms(rest):
        case (((Binary(kind="floordiv") as inner,), 1),):
            return quotient + _floordiv(inner.left, inner.right * divisor)
    return quotient + Binary("floordiv", rest, divisor).expr


def fits_in(extent: Size, start: Size, count: Size, step: Size) -> Size:
    """Positive where `count` positions from `start`, `step` apart, all lie in [0, extent)."""
    ends = start, start + (count - 1) * step
    margins = [m for end in ends for m in (end + 1, extent - end) if not at_least(m, 1)]
    return maximum(functools.reduce(minimum, margins), 1 - count) if margins else 1


def flatten(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major position of `index`."""
    position: Size = 0
    for coordinate, extent in zip(index, shape):
        position = position * extent + coordinate
    return position


def unflatten(position: Size, shape: Sequence[Size]) -> Shape:
    """The index at a row-major `position`, which must lie inside `shape`."""
    index: list[Size] = []
    above: Size = 0
    for axis, extent in enumerate(shape):
        through = above if extent == 1 else BINARY["floordiv"](position, product(shape[axis + 1 :]))
        index.append(through - above * extent)
        above = through
    return tuple(index)


def map_sizes(value: object, function: Callable[[Expr], Any]) -> Any:
    """`value` with `function` applied to each expression in it, through nested tuples."""
    if isinstance(value, tuple):
        return tuple(map_sizes(item, function) for item in value)
    return function(value) if isinstance(value, Expr) else value


def symbol_to_json(name: str) -> Any:
    return ["formula", formulas.BY_NAME[name]] if name in formulas.BY_NAME else name


def symbol_from_json(entry: Any) -> str:
    return entry if isinstance(entry, str) else formulas.name_of(entry[1])


def to_json(size: Size) -> Any:
    """An int, or a sum of products: a list of [coefficient, *factors].

    A factor is a symbol's name, [kind, left, right], or ["formula", formula].
    """

    def factor(atom: Atom) -> Any:
        if isinstance(atom, Binary):
            return [atom.kind, to_json(atom.left), to_json(atom.right)]
        return symbol_to_json(atom.key)

    if isinstance(size, int):
        return size
    return [[scale, *map(factor, atoms)] for atoms, scale in size.terms]


def from_json(document: Any) -> Size:
    def factor(entry: Any) -> Size:
        if isinstance(entry, str) or entry[0] == "formula":
            return Symbol(symbol_from_json(entry)).expr
        kind, left, right = entry
        return BINARY[kind](from_json(left), from_json(right))

    if isinstance(document, int):
        return document
    return sum(int(scale) * product(map(factor, atoms)) for scale, *atoms in document)
