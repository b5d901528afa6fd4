"""Traces branches and loops in line, between markers that the lowering turns into bodies.

PyTorch would hand each body to Dynamo, which never runs its Python. Run here, it is watched like
the rest of the model, its ops keep their modules, and it may read any tensor from around it.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tvmcast.compiler.frontends.torch.lowering.control import close_body, open_body, run_bodies
from tvmcast.runtime.errors import UnsupportedOpError
from tvmcast.runtime.torch_compat import OpOverload, control_flow, declaration, pytree, storage_id

Function = Callable[..., Any]
_NUMBERS = {
    torch.bool: bool | torch.SymBool,
    torch.int64: int | torch.SymInt,
    torch.float64: float | torch.SymFloat,
}


def _as_tensor(value: Any) -> Tensor:
    dtype = next((dtype for dtype, kind in _NUMBERS.items() if isinstance(value, kind)), None)
    return value if dtype is None else torch.ops.aten.scalar_tensor(value, dtype=dtype)


def _like(tensor: Tensor, original: object) -> Any:
    return tensor if isinstance(original, Tensor) else tensor.item()


class _Body(NamedTuple):
    marker: Tensor
    returned: Any
    results: list[Tensor]

    def rebuilt(self, results: Sequence[Tensor]) -> Any:
        """What the body returned, with these in the place of its results."""
        left = iter(results)
        return pytree.tree_map(lambda x: x if x is None else _like(next(left), x), self.returned)


def _storages(nodes: Iterable[torch.fx.Node]) -> set[int]:
    values = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return {storage_id(x) for x in values if isinstance(x, Tensor)}


def require_own_writes(graph: torch.fx.Graph) -> None:
    """Refuses a body that writes to a tensor from around it, or to one of its parameters."""
    for opening in graph.find_nodes(op="call_function", target=open_body):
        own, node, depth = set[torch.fx.Node](), opening, 1
        while depth:
            own.add(node := node.next)
            depth += (node.target is open_body) - (node.target is close_body)
        ops = ((x, x.target) for x in own if isinstance(x.target, OpOverload))
        written = _storages(x for x, op in ops if declaration(op).is_mutable)
        # The copy that `torch.tensor` makes is traced with the storage of its source.
        readers = (x for x in own if x.target is not torch.ops.aten.lift_fresh_copy.default)
        given = (x for node in readers for x in node.all_input_nodes if x not in own)
        if written & _storages([*given, *opening.users]):
            raise UnsupportedOpError(
                "a branch or a loop writes to a tensor that it did not make. Return the new value"
            )


def _traced(function: Function, likes: Sequence[Tensor] = ()) -> _Body:
    """Traces a body whose parameters have the shapes and dtypes of `likes`."""
    returned = function(*open_body([torch.empty(0), *likes])[1:])
    results = [_as_tensor(x) for x in pytree.tree_leaves(returned) if x is not None]
    return _Body(close_body([torch.empty(0), *results]), returned, results)


def _require_alike(first: Sequence[Tensor], second: Sequence[Tensor], subject: str) -> None:
    ours, theirs = ([(x.dtype, *x.shape) for x in each] for each in (first, second))
    if ours != theirs:
        raise UnsupportedOpError(
            f"{subject} must have the same dtypes and shapes, and have {ours} and {theirs}"
        )


def _empty(like: Tensor, *rows: int) -> Tensor:
    return torch.empty((*rows, *like.shape), dtype=like.dtype, device=like.device)


def _cond(pred: Any, true_fn: Function, false_fn: Function, operands: Sequence[Any]) -> Any:
    condition = _as_tensor(pred)
    first, second = _traced(lambda: true_fn(*operands)), _traced(lambda: false_fn(*operands))
    _require_alike(first.results, second.results, "the results of two branches")
    likes = list(map(_empty, first.results))
    return first.rebuilt(run_bodies("cond", [first.marker, second.marker], [condition], 0, likes))


def _while_loop(cond_fn: Function, body_fn: Function, carried: Any, extra: Any) -> Any:
    state = list(map(_as_tensor, carried))
    test = _traced(lambda *params: cond_fn(*map(_like, params, carried), *extra), state)
    body = _traced(lambda *params: body_fn(*map(_like, params, carried), *extra), state)
    _require_alike(state, body.results, "a loop's values before and after a round")
    markers, likes = [test.marker, body.marker], list(map(_empty, state))
    return body.rebuilt(run_bodies("while_loop", markers, state, len(state), likes))


def _scan(combine_fn: Function, init: Any, xs: Any, additional_inputs: Any) -> Any:
    count, length = len(init), xs[0].shape[0]
    if any(x.shape[0] != length for x in xs):
        raise UnsupportedOpError("the tensors that a scan goes over must have one length")
    rows = [torch.empty(x.shape[1:], dtype=x.dtype, device=x.device) for x in xs]
    body = _traced(lambda *params: combine_fn(*params, *additional_inputs), [*init, *rows])
    _require_alike(init, body.results[:count], "a scan's values before and after a row")
    likes = [*map(_empty, init), *(_empty(row, length) for row in body.results[count:])]
    return body.rebuilt(run_bodies("scan", [body.marker], [*init, *xs], count, likes))


def in_line() -> contextlib.AbstractContextManager[None]:
    """Inside, PyTorch's control flow ops are traced by the functions above."""
    return control_flow.replaced_by(_cond, _while_loop, _scan, lambda f, *xs: _scan(f, (), *xs))
