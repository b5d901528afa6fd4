"""Finds or compiles the program for a pending graph.

When the same ops arrive with other sizes, one program is compiled for all sizes.
"""

from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import sympy

from tvmcast.runtime.core import metrics
from tvmcast.runtime.core.origin import users_line
from tvmcast.runtime.device import backend, dynamic_sizes, reasons
from tvmcast.runtime.device.lowering_context import LoweringContext
from tvmcast.runtime.device.nodes import Shape, Signature
from tvmcast.runtime.device.size_formulas import formulas_for, new_symbol
from tvmcast.runtime.torch_compat.tracing import FakeTensorMode, ShapeEnv

CAPACITY = 256
_MOST_ATTEMPTS = 8
"""The most dynamic programs of one family. After that, each new size gets a static one."""
_MOST_FAILURES = 3
_COMPARED_GRAPHS = 8
T = TypeVar("T")


class LruCache(Generic[T]):
    """A mapping that drops its least recently used entries."""

    def __init__(self) -> None:
        self.entries: OrderedDict[Any, T] = OrderedDict()

    def get(self, key: Any) -> T | None:
        if key in self.entries:
            self.entries.move_to_end(key)
        return self.entries.get(key)

    def put(self, key: Any, value: T) -> T:
        self.entries[key] = value
        while len(self.entries) > CAPACITY:
            self.entries.popitem(last=False)
        return value


class BoundProgram(NamedTuple):
    """A program, and the sizes to run it with."""

    program: Any
    sizes: dict[str, int]
    """The values of its symbols."""
    dynamic_results: Sequence[tuple[int, list[int]]] = ()
    """Which of its results have sizes that vary, and those sizes."""


class _DynamicProgram:
    """A program for every graph whose extents follow `formulas`."""

    def __init__(self, context: LoweringContext, formulas: Sequence[sympy.Expr]) -> None:
        shape_env, extents = ShapeEnv(), context.extents()
        current = dict(zip(formulas, extents))
        free = [formula for formula in current if formula.is_Symbol]
        names = {x: new_symbol(shape_env, at, current[x]).node.expr for at, x in enumerate(free)}
        self._read_at = {names[symbol]: formulas.index(symbol) for symbol in free}
        self._distinct = [formula.xreplace(names) for formula in current]
        numbers = {formula: at for at, formula in enumerate(current)}
        self._picks = [numbers[formula] for formula in formulas]
        sizes = [
            value if formula.is_Integer else shape_env.create_symintnode(formula, hint=value)
            for formula, value in zip(self._distinct, current.values())
        ]
        picks = iter(self._picks)
        mode = FakeTensorMode(shape_env=shape_env)
        computation = context.computation(mode, lambda _: sizes[next(picks)])
        self._varying_axes = [
            (at, axes)
            for at, result in enumerate(computation.outputs)
            if (axes := [a for a, n in enumerate(result.meta["val"].shape) if type(n) is not int])
        ]
        self._program = backend.current().compile(computation)
        self._guards = [guard.expr for guard in shape_env.guards]
        """What PyTorch's decompositions assumed about the symbols."""

    def bind(self, extents: list[int], results: Sequence[Shape]) -> BoundProgram | None:
        given = {symbol: sympy.Integer(extents[at]) for symbol, at in self._read_at.items()}
        try:
            values = [int(formula.xreplace(given)) for formula in self._distinct]
            fits = [values[pick] for pick in self._picks] == extents
            if not (fits and all(guard.xreplace(given) for guard in self._guards)):
                return None
        except ZeroDivisionError:
            return None
        sizes = {symbol.name: int(value) for symbol, value in given.items()}
        marks = [(at, [results[at].sizes[a] for a in axes]) for at, axes in self._varying_axes]
        return BoundProgram(self._program, sizes, marks)


@dataclass
class _Family:
    """The graphs that differ only in their extents."""

    seen_extents: deque[list[int]] = field(default_factory=lambda: deque(maxlen=_MOST_ATTEMPTS))
    """The extents of those that were compiled."""
    programs: list[_DynamicProgram] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


_programs: LruCache[BoundProgram] = LruCache()
_bound_programs: LruCache[BoundProgram] = LruCache()
_families: LruCache[_Family] = LruCache()
_compiled_by_line: LruCache[deque[Sequence[Signature]]] = LruCache()


def _reason(context: LoweringContext, family: _Family) -> str:
    if family.seen_extents:
        return reasons.other_sizes(context, family.seen_extents)
    line = users_line()
    earlier = _compiled_by_line.get(line) or deque(maxlen=_COMPARED_GRAPHS)
    reason = reasons.other_ops(context, earlier)
    _compiled_by_line.put(line, earlier).append(context.signatures)
    return reason


def _generalise(context: LoweringContext, family: _Family) -> BoundProgram | None:
    """Compiles for dynamic sizes: with the candidates, or else only those that have changed."""
    candidates = dynamic_sizes.candidates(context.nodes, family.seen_extents)
    failure = ""
    for guesses in [candidates] * bool(candidates) + [set()] * (len(family.seen_extents) > 1):
        try:
            formulas = formulas_for(context, family.seen_extents, guesses)
            if all(formula.is_Integer for formula in formulas):
                continue
            dynamic = _DynamicProgram(context, formulas)
        # Whatever stands in the way, the graph can still be compiled for its current sizes.
        except Exception as error:
            failure = " ".join(str(error).split()) or type(error).__name__
            continue
        if bound := dynamic.bind(context.extents(), context.result_shapes):
            family.programs.append(dynamic)
            return bound
    family.failures += [failure] * bool(failure)
    return None


def program_for(context: LoweringContext) -> BoundProgram:
    key = context.hash()
    if bound := _programs.get(key) or _bound_programs.get(key):
        metrics.note_reuse()
        return bound
    structure_hash, extents = context.structure_hash(), context.extents()
    family = _families.get(structure_hash) or _families.put(structure_hash, _Family())
    for dynamic in reversed(family.programs):
        if bound := dynamic.bind(extents, context.result_shapes):
            metrics.note_reuse()
            return _bound_programs.put(key, bound)
    reason = _reason(context, family)
    if extents in family.seen_extents:
        family.seen_extents.remove(extents)
    family.seen_extents.append(extents)
    may_try = len(family.programs) < _MOST_ATTEMPTS and len(family.failures) < _MOST_FAILURES
    if bound := (may_try and _generalise(context, family)) or None:
        metrics.note_compile(reason)
        return _bound_programs.put(key, bound)
    if family.failures:
        reason += f", and no one graph serves every size: {family.failures[-1]}"
    metrics.note_compile(reason)
    program = backend.current().compile(context.computation(FakeTensorMode()))
    return _programs.put(key, BoundProgram(program, {}))
