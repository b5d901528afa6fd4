"""PyTorch's symbolic sizes as ours, under the names that the user gave them."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar

import sympy
import torch

from tvmcast.runtime.core import formulas
from tvmcast.runtime.core.formulas import Formula
from tvmcast.runtime.core.symbolic import Size, Symbol, at_least, maximum, minimum

_FOLDS: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": maximum,
    "Min": minimum,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
}
ROUNDINGS = {
    "TruncToInt": "trunc",
    "RoundToInt": "rint",
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
}
_FORMULAS = {
    **ROUNDINGS,
    "Add": "+",
    "Mul": "*",
    "IntTrueDiv": "/",
    "FloatTrueDiv": "/",
    "Abs": "fabs",
    "Max": "fmax",
    "Min": "fmin",
    "TruncToFloat": "trunc",
    **dict.fromkeys(["Pow", "FloatPow", "PowByNatural"], "pow"),
    **{f"OpaqueUnaryFn_{name}": name for name in ("exp", "log", "log2", "sqrt")},
}
_names: ContextVar[Mapping[str, str]] = ContextVar("names", default={})  # noqa: B039 (never written)
_sizes: ContextVar[dict[sympy.Expr, Size]] = ContextVar("sizes")
"""Those that have been translated under these names."""


class Unsupported(Exception):
    """An op cannot be lowered with these arguments. The message says why."""


@contextlib.contextmanager
def named(names: Mapping[str, str]) -> Iterator[None]:
    """Inside, PyTorch's symbols take these names."""
    token, earlier = _names.set(names), _sizes.set({})
    try:
        yield
    finally:
        _names.reset(token)
        _sizes.reset(earlier)


def name_of(symbol: sympy.Symbol) -> str:
    if not symbol.name.startswith("s"):
        raise Unsupported("a size depends on a tensor's values; use torch.compile")
    return _names.get().get(symbol.name, symbol.name)


def as_text(expr: sympy.Basic) -> str:
    class Printer(sympy.StrPrinter):
        def _print_Symbol(self, symbol: sympy.Symbol) -> str:
            return name_of(symbol)

        def _print_Relational(self, relation: sympy.Rel) -> str:
            return f" {relation.rel_op} ".join(map(self._print, relation.args))

    # Sorting the terms of a long one would take longer than all else that is done with it.
    return Printer({"order": "none" if len(expr.atoms(sympy.Add)) > 2 else None}).doprint(expr)


def _formula(expr: sympy.Expr) -> Formula:
    kind = type(expr).__name__
    if expr.is_Number or expr.is_Symbol:
        return name_of(expr) if expr.is_Symbol else float(expr)
    operands = list(map(_formula, expr.args))
    if kind in ("ToFloat", "Identity"):
        return operands[0]
    if kind in ("FloorDiv", "CleanDiv", "Mod", "PythonMod"):
        quotient = ("floor", ("/", *operands))
        return (
            quotient
            if "Div" in kind
            else ("+", operands[0], ("*", -1.0, ("*", operands[1], quotient)))
        )
    if kind not in _FORMULAS:
        raise Unsupported(f"the size {as_text(expr)} cannot be computed from the input sizes")
    if len(operands) == 1:
        return (_FORMULAS[kind], operands[0])
    return functools.reduce(lambda left, right: (_FORMULAS[kind], left, right), operands)


def _may_be_negative(formula: Formula) -> bool:
    if isinstance(formula, tuple):
        return formula[0] in ("log", "log2") or any(map(_may_be_negative, formula[1:]))
    return isinstance(formula, float) and formula < 0


def _computed(formula: Formula) -> Size:
    """A symbol is never negative, so a number that may be is the difference of two."""
    if not _may_be_negative(formula):
        return Symbol(formulas.name_of(formula)).expr
    above, below = (("fmax", side, 0.0) for side in (formula, ("*", -1.0, formula)))
    return Symbol(formulas.name_of(above)).expr - Symbol(formulas.name_of(below)).expr


def _ratio(expr: sympy.Expr, may_divide: bool = True) -> tuple[Size, Size] | None:
    """A float expression as a fraction, if Python's arithmetic on it rounds at most once, last."""
    kind = type(expr).__name__
    if expr.is_integer or kind == "ToFloat":
        return from_sympy(expr.args[0] if kind == "ToFloat" else expr), 1
    if expr.is_Float:
        top, bottom = float(expr).as_integer_ratio()
        return (top, bottom) if bottom <= 1 << 16 else None
    if kind not in ("Mul", "Add") and not (may_divide and kind in ("IntTrueDiv", "FloatTrueDiv")):
        return None
    parts = [_ratio(arg, may_divide=False) for arg in expr.args]
    if None in parts:
        return None
    (a, b), *others = filter(None, parts)
    for c, d in others:
        a, b = {"Mul": (a * c, b * d), "Add": (a * d + c * b, b * d)}.get(kind, (a * d, b * c))
    return (a, b) if at_least(b, 0) else None


def _rounded(how: str, expr: sympy.Expr) -> Size:
    ratio = None if how == "rint" else _ratio(expr)
    if ratio is None:
        return _computed((how, _formula(expr)))
    top, bottom = ratio
    if how == "trunc":
        return maximum(top, 0) // bottom - maximum(-top, 0) // bottom
    return (top + bottom - 1 if how == "ceil" else top) // bottom


def from_sympy(expr: sympy.Expr) -> Size:
    if expr not in (known := _sizes.get({})):
        known[expr] = _translated(expr)
    return known[expr]


def _translated(expr: sympy.Expr) -> Size:
    kind = type(expr).__name__
    if expr.is_Integer:
        return int(expr)
    if expr.is_Symbol:
        return Symbol(name_of(expr)).expr
    if kind in _FOLDS:
        return functools.reduce(_FOLDS[kind], map(from_sympy, expr.args))
    if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
        return functools.reduce(operator.mul, [from_sympy(expr.args[0])] * int(expr.args[1]))
    if kind in ROUNDINGS:
        return _rounded(ROUNDINGS[kind], expr.args[0])
    if kind in ("Identity", "Abs"):
        inner = from_sympy(expr.args[0])
        return maximum(inner, -inner) if kind == "Abs" else inner
    if kind == "Piecewise" and len(expr.args) == 2:
        (chosen, condition), (otherwise, _) = expr.args
        holds = minimum(maximum(margin(condition), 0), 1)
        return holds * from_sympy(chosen) + (1 - holds) * from_sympy(otherwise)
    return _computed(("trunc", _formula(expr)))


def size_of(value: int | torch.SymInt) -> Size:
    if not isinstance(value, torch.SymInt):
        return int(value)
    return from_sympy(value.node.expr)


def margin(condition: sympy.Basic) -> Size:
    """A size that is positive exactly where `condition` holds."""
    if condition in (sympy.true, sympy.false):
        return int(bool(condition))
    if condition.func in (sympy.And, sympy.Or):
        fold = minimum if condition.func is sympy.And else maximum
        return functools.reduce(fold, map(margin, condition.args))
    if condition.func is sympy.Not:
        return 1 - margin(condition.args[0])
    if not condition.is_Relational:
        raise Unsupported(f"the condition {as_text(condition)} cannot be checked")
    left, right = map(_ratio, condition.args)
    if left and right:
        gap = right[0] * left[1] - left[0] * right[1]
    else:
        # Only the sign of the gap counts, which rounding it away from zero keeps.
        between = ("+", _formula(condition.rhs), ("*", -1.0, _formula(condition.lhs)))
        gap = _computed(("ceil", between)) + _computed(("floor", between))
    apart = maximum(gap, -gap)
    margins = {"<": gap, "<=": gap + 1, ">": -gap, ">=": 1 - gap, "!=": apart, "==": 1 - apart}
    return margins[condition.rel_op]
