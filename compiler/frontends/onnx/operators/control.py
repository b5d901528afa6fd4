"""Branches, loops, and sequences of tensors.

A branch or a loop is traced as such if its sizes are the same whichever way it goes. Otherwise
`NotStatic` is raised, and the graph is cut at that node and traced again.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tvmcast.compiler.frontends.onnx.graph import Graph, Node
from tvmcast.compiler.frontends.onnx.operators.random import first_state
from tvmcast.compiler.frontends.onnx.operators.table import Run, Setting, converts
from tvmcast.compiler.frontends.onnx.values import (
    Known,
    Value,
    as_tensor,
    numbers_in,
    single_number,
    torch_dtype,
)
from tvmcast.compiler.frontends.torch.sizes import Unsupported
from tvmcast.runtime.errors import CaptureError, UnsupportedOpError
from tvmcast.runtime.torch_compat.control_flow import cond_op, scan_op, while_loop_op
from tvmcast.runtime.torch_compat.tracing import detect_fake_mode

_MOST_UNROLLED = 1024
_TRUE = Known.of(True, torch.bool)


class NotStatic(UnsupportedOpError):
    """The sizes in a branch or a loop depend on the way that it goes."""

    node: Node


@contextlib.contextmanager
def as_one_graph(node: Node) -> Iterator[None]:
    """Blames `node` for a failure in its bodies, or for a dynamic size that they fix."""
    mode = detect_fake_mode()
    replaced = mode.shape_env.replacements.values() if mode and mode.shape_env else ()
    fixed = sum(size.is_number for size in replaced)
    inside = (x for body in node.bodies for graph in body.nested() for x in graph.nodes)
    try:
        if any(first_state(x) is not None for x in inside):
            raise Unsupported("it advances a seeded operator")
        yield
        if sum(size.is_number for size in replaced) > fixed:
            raise Unsupported("it holds for only one value of a dynamic size")
    except NotStatic:
        raise
    except (CaptureError, UnsupportedOpError, Unsupported) as error:
        refusal = NotStatic(f"{node} is not one static graph: {error}")
        refusal.node = node
        raise refusal from None


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    if any(not isinstance(value, Known | Tensor) for value in values):
        raise Unsupported("it passes on a sequence")
    return list(map(as_tensor, values))


@converts("If")
def _if(
    condition: Value, *, then_branch: Graph, else_branch: Graph, run: Run, node: Node
) -> tuple[Any, ...]:
    if isinstance(condition, Known) or node.is_cut or not torch.compiler.is_exporting():
        return tuple(run(then_branch if numbers_in(condition)[0] else else_branch, []))
    with as_one_graph(node):
        first, second = (lambda x=x: _tensors(run(x, [])) for x in (then_branch, else_branch))
        return tuple(cond_op(condition, first, second, ()))


def _stacking_loop(
    count: Value | None, going: Value | None, state: list[Tensor], body: Graph, run: Run
) -> list[Tensor]:
    """Traces a loop that stacks rows as a scan, which needs its number of rounds beforehand."""

    def step(*values: Tensor) -> list[Tensor]:
        condition, *results = run(body, [values[-1], _TRUE, *values[:-1]])
        if going is not None and not (single_number(going) and single_number(condition)):
            raise Unsupported("it stacks rows until a condition fails")
        return _tensors(results)

    if count is None:
        raise Unsupported("it stacks rows with no count")
    return scan_op(step, state, [torch.arange(torch.sym_max(numbers_in(count)[0], 0))], ())


def _plain_loop(
    count: Value | None, going: Value | None, state: list[Tensor], body: Graph, run: Run
) -> list[Tensor]:
    def goes_on(step: Tensor, condition: Tensor, *_: Tensor) -> Tensor:
        is_going = as_tensor(_TRUE) if going is None else condition
        return is_going if count is None else is_going & (step < as_tensor(count))

    def update(step: Tensor, condition: Tensor, *values: Tensor) -> list[Tensor]:
        more, *results = _tensors(run(body, [step, condition, *values]))
        return [step + 1, more.reshape(condition.shape), *results]

    start = _tensors([Known.of(0), _TRUE if going is None else going])
    return while_loop_op(goes_on, update, (*start, *state), ())[2:]  # type: ignore[arg-type]


@converts("Loop")
def _loop(
    count: Value | None, going: Value | None, *carried: Value, body: Graph, run: Run, node: Node
) -> tuple[Any, ...]:
    if torch.compiler.is_exporting() and not node.is_cut:
        with as_one_graph(node):
            form = _stacking_loop if body.outputs[1 + len(carried) :] else _plain_loop
            return tuple(form(count, going, _tensors(carried), body, run))
    # In a trace, this is a loop that changes its sizes inside a branch. Any other such loop runs
    # between compiled pieces.
    condition: Any = _TRUE if going is None else going
    state, rows = list(carried), []
    for step in itertools.count() if count is None else range(numbers_in(count)[0]):
        if going is not None and not numbers_in(condition)[0]:
            break
        if step > _MOST_UNROLLED and torch.compiler.is_exporting():
            raise Unsupported(f"it would be unrolled into more than {_MOST_UNROLLED} steps")
        condition, *results = run(body, [Known.of(step), condition, *state])
        state = results[: len(state)]
        rows.append(list(map(as_tensor, results[len(state) :])))
    if rows:
        return *state, *map(torch.stack, zip(*rows))
    empties = (body.no_rows_of(name) for name in body.outputs[1 + len(state) :])
    return *state, *(torch.zeros(shape, dtype=torch_dtype(dtype)) for dtype, shape in empties)


@converts("tvmcast.Restack")
def _restack(rows: Tensor, *, axis: int, reverse: int) -> Tensor:
    """What a loop has stacked, as a scan gives it."""
    return (rows.flip(0) if reverse else rows).movedim(0, axis)


@converts("SequenceConstruct SequenceEmpty")
def _sequence(*tensors: Tensor, dtype: int = 0) -> list[Tensor]:
    return list(tensors)


@converts("SequenceInsert")
def _sequence_insert(
    items: list[Tensor], x: Tensor, position: Setting | None = None
) -> list[Tensor]:
    at = position[0] if position else len(items)
    return [*items[:at], x, *items[at:]]


@converts("SequenceAt")
def _sequence_at(items: list[Tensor], position: Setting) -> Tensor:
    return items[position[0]]


@converts("SequenceLength")
def _sequence_length(items: list[Tensor]) -> Known:
    return Known.of(len(items))


@converts("SplitToSequence")
def _split_to_sequence(
    x: Tensor, split: Setting | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if split is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    return list(x.split(split[0] if len(split) == 1 else list(split), axis))


@converts("ConcatFromSequence")
def _concat_from_sequence(items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(items, axis) if new_axis else torch.cat(items, axis)
