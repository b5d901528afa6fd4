"""Spares export the algebra on symbolic sizes that tvmcast has no use for."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tvmcast.runtime.core import versions

with versions.private_names("torch"):
    from torch._guards import ShapeGuard
    from torch.export import _trace as export_trace
    from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod

versions.require("torch", export_trace, "make_fake_inputs produce_guards_and_solve_constraints")
versions.require(
    "torch", ShapeEnv, "_evaluate_expr _get_sloc _suppress_guards_tls guard_or_defer_runtime_assert"
)


@functools.lru_cache(maxsize=4096)
def _is_hard(condition: sympy.Basic) -> bool:
    """Whether it has several divisions, as the sides of a feature map do, and fixes no symbol."""
    names_a_symbol = condition.is_Relational and any(side.is_Symbol for side in condition.args)
    return not names_a_symbol and len(condition.atoms(FloorDiv, Mod, PythonMod)) > 1


def _guard_without_proof(env: Any) -> None:
    """Makes `env` settle a hard condition by the example, and record it for each call to check."""
    evaluate, assume, recorded = env._evaluate_expr, env.guard_or_defer_runtime_assert, set()

    def guard(condition: sympy.Basic) -> None:
        if condition not in recorded and not env._suppress_guards_tls():
            recorded.add(condition)
            env.guards.append(ShapeGuard(condition, env._get_sloc(), False))

    def evaluating(expr: sympy.Basic, hint: object = None, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(hint, bool) and _is_hard(expr)):
            return evaluate(expr, hint, *args, **kwargs)
        guard(expr if hint else sympy.Not(expr))
        return sympy.true if hint else sympy.false

    def assuming(expr: sympy.Basic, *args: Any, **kwargs: Any) -> Any:
        if not (_is_hard(expr) and expr.xreplace(env.backed_var_to_val) is sympy.true):
            return assume(expr, *args, **kwargs)
        guard(expr)
        return True

    env._evaluate_expr, env.guard_or_defer_runtime_assert = evaluating, assuming


@contextlib.contextmanager
def without_solving_guards() -> Iterator[None]:
    """Has this thread's export record conditions on sizes, and neither prove nor solve them.

    It does that to check and suggest `Dim`s, and it takes most of an image model's trace. It also
    fails on one like `n // 4 == 2 * (n // 8)`, where two levels of a pyramid meet.
    """
    owner, ours = threading.get_ident(), list[object]()
    fake, solve = export_trace.make_fake_inputs, export_trace.produce_guards_and_solve_constraints

    def faking(*args: Any, **kwargs: Any) -> Any:
        made = fake(*args, **kwargs)
        if threading.get_ident() == owner:
            ours.append(mode := made[0])
            _guard_without_proof(mode.shape_env)
            # To store a symbolic result takes as long as to work it out.
            mode.cache_enabled = not mode.shape_env.backed_var_to_val
        return made

    def solving(*, fake_mode: Any, **kwargs: Any) -> None:
        if fake_mode in ours:
            fake_mode.shape_env.frozen = True
        else:
            solve(fake_mode=fake_mode, **kwargs)

    with mock.patch.multiple(
        export_trace, make_fake_inputs=faking, produce_guards_and_solve_constraints=solving
    ):
        yield
