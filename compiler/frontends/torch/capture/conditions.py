"""The sizes for which a trace is the model.

Export traces as if no dynamic size were 0 or 1, and records no condition that follows from that.
Three sources supply those: the model's own comparisons, each op tried at such sizes, and the
bounds of what the lowered graph reads.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tvmcast.compiler.frontends.torch import sizes
from tvmcast.compiler.frontends.torch.capture.exporting import Captured, Written, tracing
from tvmcast.compiler.frontends.torch.lowering.scalars import SYMBOLIC
from tvmcast.passes.ir.graph import Graph
from tvmcast.runtime.core.symbolic import Size, Symbol, at_least, evaluate, fits_in, maximum
from tvmcast.runtime.errors import UnsupportedOpError
from tvmcast.runtime.execution.constraints import Condition, Constraints
from tvmcast.runtime.execution.plan import TensorSpec
from tvmcast.runtime.torch_compat import pytree
from tvmcast.runtime.torch_compat.tracing import FakeTensorMode, detect_fake_mode

_MOST_COMBINED = 3
"""Among more sizes than this, only one at a time is tried at 0 and 1, and then all together."""
_SMALL = 66
"""Every size below this is searched for one that makes a derived extent 0 or 1, and some above."""


@dataclass(frozen=True)
class Necessary(Condition):
    """A condition without which the model raises in PyTorch too, so no other trace would help."""


def small_patterns(names: Sequence[str]) -> list[dict[str, int]]:
    """The ways in which some of these sizes can be 0 or 1, the fewest first."""
    counts = range(1, len(names) + 1) if len(names) <= _MOST_COMBINED else (1,)
    chosen = (group for count in counts for group in itertools.combinations(names, count))
    found = [
        dict(zip(group, values))
        for group in chosen
        for values in itertools.product((1, 0), repeat=len(group))
    ]
    return found if len(names) <= _MOST_COMBINED else [*found, dict.fromkeys(names, 1)]


def _shape_env(captured: Captured) -> ShapeEnv | None:
    mode = detect_fake_mode([node.meta.get("val") for node in captured.inputs])
    return mode.shape_env if mode else None


def hints(captured: Captured) -> dict[str, int]:
    """The value of each size in the trace."""
    env = _shape_env(captured)
    known = (
        {symbol.name: int(x) for symbol, x in env.backed_var_to_val.items() if x.is_Integer}
        if env
        else {}
    )
    return {name: known[symbol] for symbol, name in captured.size_names.items()}


def _asks_if_dense(expr: sympy.Basic) -> bool:
    return any("NonOverlapping" in type(x).__name__ for x in expr.atoms(sympy.Function))


def _recorded(captured: Captured, assumptions: Sequence[sympy.Basic]) -> Iterator[Condition]:
    env = _shape_env(captured)
    if env is None:
        return
    deferred = [check for group in env.deferred_runtime_asserts.values() for check in group]
    guards = [guard.expr for guard in env.guards] + [check.expr for check in deferred]
    for expr, is_models in {
        **dict.fromkeys(assumptions, True),
        **{g: g in assumptions for g in guards},
    }.items():
        if expr.is_Relational:
            expr = expr.func(*map(env.replace, expr.args), evaluate=False)
        else:
            expr = env.replace(expr)
        names = {symbol.name for symbol in expr.free_symbols}
        # Inside an op, such a test picks between ways to the same values, as for contiguous memory.
        is_choice = not is_models and (expr.func is sympy.Ne or _asks_if_dense(expr))
        if not names or not names <= captured.size_names.keys():
            continue
        if is_choice and (expr.func is not sympy.Ne or expr.args[1] == 1):
            continue
        waivers = tuple(sorted(captured.size_names[name] for name in names)) if is_choice else ()
        if not at_least(margin := sizes.margin(expr), 1):
            yield Condition(sizes.as_text(expr), margin, waivers)


class _Trials:
    """Tries each op at small sizes, to see whether its result has the shape that was traced."""

    def __init__(self, captured: Captured, conditions: list[Condition]) -> None:
        self._names, self._hints, self._conditions = (
            captured.size_names,
            hints(captured),
            conditions,
        )
        self._mode, self._seen = FakeTensorMode(), set[object]()
        self._witnesses = functools.cache(self._find_witnesses)
        self._value = functools.cache(lambda expr, values: expr.xreplace(dict(values)))

    def _numbers(self, value: object) -> list[Any]:
        leaves = pytree.tree_leaves(value)
        return [n for x in leaves for n in (x.shape if isinstance(x, torch.Tensor) else [x])]

    def _concrete(self, value: Any, values: tuple[Any, ...]) -> Any:
        if isinstance(value, torch.Tensor):
            shape = [self._concrete(size, values) for size in value.shape]
            return torch.empty(shape, dtype=value.dtype, device=value.device)
        return (
            value.node.pytype(self._value(value.node.expr, values))
            if isinstance(value, SYMBOLIC)
            else value
        )

    def _fault(self, call: Written, values: tuple[Any, ...]) -> type[Condition] | None:
        concrete = functools.partial(self._concrete, values=values)
        with self._mode:
            try:
                args, kwargs = pytree.tree_map(concrete, call.operands)
            except (RuntimeError, TypeError, ZeroDivisionError):
                # A size is negative or undefined, because of an op before this one.
                return Condition
            try:
                actual = self._numbers(call.op(*args, **kwargs))
            except Exception:
                return Necessary
        return None if actual == list(map(concrete, self._numbers(call.result))) else Condition

    def run(self, call: Written) -> None:
        numbers = self._numbers((call.operands, call.result))
        symbols = {s for n in numbers if isinstance(n, SYMBOLIC) for s in n.node.expr.free_symbols}
        if not symbols or not all(symbol.name in self._names for symbol in symbols):
            return
        key = call.op, *(n.node.expr if isinstance(n, SYMBOLIC) else repr(n) for n in numbers)
        if key in self._seen:
            return
        self._seen.add(key)
        by_name = {self._names[symbol.name]: symbol for symbol in symbols}

        def fault(given: Mapping[str, int]) -> type[Condition] | None:
            values = tuple((symbol, sympy.Integer(given[name])) for name, symbol in by_name.items())
            return self._fault(call, values)

        for small in small_patterns(sorted(by_name)):
            given = {**self._hints, **small}
            if self._is_allowed(given) and (kind := fault(given)):
                text, margin = _excluding(small, by_name)
                text += f", as {call.origin.portable()} needs"
                self._conditions.append(kind(text, margin))
        extents = (n.node.expr for n in numbers if isinstance(n, torch.SymInt))
        for extent in dict.fromkeys(n for n in extents if not n.is_Atom):
            for size, value, given in self._witnesses(extent):
                if self._is_allowed(given) and (kind := fault(given)):
                    text = f"{size} != {value}, as {call.origin.portable()} needs"
                    self._conditions.append(kind(text, maximum(size - value, value - size)))

    def _is_allowed(self, given: Mapping[str, int]) -> bool:
        return all(condition.holds(given) for condition in self._conditions)

    def _find_witnesses(self, extent: sympy.Expr) -> list[tuple[Size, int, dict[str, int]]]:
        """Sizes of 2 or more that make a derived extent 0 or 1, as 2 does for `x[::2]`."""
        with sizes.named(self._names):
            size = sizes.from_sympy(extent)
        found = {}
        for name in sorted(self._names[symbol.name] for symbol in extent.free_symbols):
            halves = (self._hints[name] >> shift for shift in range(1, 32))
            for trial in sorted({*range(2, _SMALL), *(n for n in halves if n > 1)}):
                given = {**self._hints, name: trial}
                if (value := evaluate(size, given)) in (0, 1) and self._is_allowed(given):
                    found[value] = size, value, given
        return list(found.values())


def _keeps_its_sizes(call: Written) -> bool:
    """Whether the op is pointwise, and broadcast no dynamic size as if it were 1."""

    def dynamic(values: object) -> set[sympy.Expr]:
        tensors = (x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor))
        extents: list[Any] = [n for x in tensors for n in x.shape]
        return {n.node.expr for n in extents if isinstance(n, torch.SymInt)}

    return torch.Tag.pointwise in call.op.tags and dynamic(call.operands) <= dynamic(call.result)


def _excluding(small: Mapping[str, int], names: Iterable[str]) -> tuple[str, Size]:
    """The condition that is false where the sizes in `small` are so, and the others at least 2."""
    texts, margins = [], []
    for name in names:
        size = Symbol(name).expr
        texts.append(f"{name} != {small[name]}" if name in small else f"{name} < 2")
        margins.append(
            maximum(size - small[name], small[name] - size)
            if name in small
            else maximum(2 - size, 0)
        )
    return " or ".join(sorted(texts)), sum(margins)


def _bounds(graph: Graph) -> Iterator[Condition]:
    is_in_bounds = functools.cache(lambda margin: at_least(margin, 1))
    for node in graph.nodes():
        margins = [size + 1 for size in node.shape if not isinstance(size, int)]
        if node.op in ("slice", "window"):
            axis, attrs = node.attrs["axis"], node.attrs
            extent, count = node.args[0].shape[axis], node.shape[axis]
            if node.op == "slice":
                margins.append(fits_in(extent, attrs["start"], count, attrs["step"]))
            else:
                last = (node.shape[axis + 1] - 1) * attrs["dilation"]
                margins.append(fits_in(extent, last, count, attrs["stride"]))
        for margin in margins:
            if not isinstance(margin, int) and not is_in_bounds(margin):
                text = f"{margin} > 0, which keeps {node.origin.portable()} in bounds"
                yield Condition(text, margin)


def constraints(
    captured: Captured,
    assumptions: Sequence[sympy.Basic],
    inputs: Sequence[TensorSpec],
    graph: Graph,
) -> Constraints:
    if not captured.size_names:
        return Constraints(inputs, {}, ())
    ranges = {
        captured.size_names[symbol.name]: (
            int(bound.lower) if bound.lower > 2 else 0,
            int(bound.upper) if bound.upper < 2**62 else None,
        )
        for symbol, bound in captured.program.range_constraints.items()
        if symbol.is_Symbol and symbol.name in captured.size_names
    }
    try:
        with sizes.named(captured.size_names):
            conditions = list(_recorded(captured, assumptions))
    except sizes.Unsupported as error:
        raise UnsupportedOpError(f"the model branches on its sizes, and {error}") from None
    trials = _Trials(captured, conditions)
    with tracing():
        for call in captured.written:
            if not _keeps_its_sizes(call) and "sym_" not in str(call.op):
                trials.run(call)
    distinct = {(c.margin, c.waived_by): c for c in reversed([*conditions, *_bounds(graph)])}
    return Constraints(
        inputs,
        ranges,
        tuple(sorted(distinct.values(), key=[*conditions, *distinct.values()].index)),
    )
