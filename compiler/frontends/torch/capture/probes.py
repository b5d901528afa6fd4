"""Traces a model again in other circumstances, to learn whether its results depend on them."""

import contextlib
import hashlib
from collections.abc import Callable, Hashable, Sequence

import torch

from tvmcast.compiler.frontends.torch import sizes
from tvmcast.compiler.frontends.torch.capture.calling import EARLIER_CALL, Call
from tvmcast.compiler.frontends.torch.capture.examples import Example
from tvmcast.compiler.frontends.torch.capture.exporting import (
    Captured,
    ancestors,
    capture,
    is_random,
)
from tvmcast.compiler.frontends.torch.lowering.driver import lower
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.transforms.autocast import Precision, autocast
from tvmcast.passes.transforms.simplify import simplify
from tvmcast.runtime.core.symbolic import Size, product
from tvmcast.runtime.device import views
from tvmcast.runtime.errors import CaptureError, TvmcastError
from tvmcast.runtime.execution.interface import Layout
from tvmcast.runtime.execution.structure import Constant, Container, Template

_MOST_NAMED = 3
NewCall = Callable[..., Call]


def _constants(template: Template) -> Hashable:
    if isinstance(template, Container):
        return tuple((label, _constants(child)) for label, child in template.children.items())
    is_plain = isinstance(template, Constant) and isinstance(template.value, int | float | str)
    return repr(template) if is_plain else type(template).__name__


def _weight_name(tensor: torch.Tensor) -> Hashable:
    """Each trace makes its own tensors of the model's Python numbers."""
    if isinstance(tensor, torch.nn.Parameter):
        return tensor.data_ptr()
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return hashlib.sha256(data.data).digest()


def _fingerprint(captured: Captured) -> Hashable:
    """Equal for two traces that compute the same."""
    # What is stored but never read, such as a last result kept for inspection, changes nothing.
    read = captured.written_state.keys() & set(captured.read_weights.values())
    state = [value for key, (_, value) in captured.written_state.items() if key in read]
    results = [*captured.outputs, *captured.written_inputs.values(), *state]
    weights = {node: stored.tensor for node, stored in captured.weights.items()}
    with sizes.named(captured.size_names):
        lowered = lower(captured.program.graph, captured.inputs, weights, results)
    graph = simplify(autocast(lowered.graph, Precision(None)))
    names = [*range(len(graph.params) - len(lowered.weights)), *map(_weight_name, lowered.weights)]
    hashes: dict[Node, Hashable] = {n: (name, n.shape) for n, name in zip(graph.params, names)}
    seed = graph.params[len(captured.inputs)] if lowered.takes_seed else None
    for node in graph.nodes():
        if node.args and node.args[0] is seed:
            hashes[node] = "a seed"
        elif node not in hashes:
            hashes[node] = hash((node.signature(), *(hashes[arg] for arg in node.args)))
    values = tuple(hashes[node] for node in graph.results[: len(results)])
    return values, tuple(captured.written_inputs), frozenset(read), _constants(captured.result)


def require_no_drift(
    call: Call, captured: Captured, examples: Sequence[Example], new_call: NewCall
) -> None:
    """Refuses a model whose second call would differ, because of state that is not carried."""
    if not call.drifting:
        return
    expected = _fingerprint(captured)

    def differs(second: Call) -> bool:
        again = capture(second, examples)
        earlier = (n for n in ancestors(again.results) if EARLIER_CALL in n.meta.get("custom", {}))
        return any(map(is_random, earlier)) or _fingerprint(again) != expected

    second = new_call(earlier=set(captured.written_state))
    try:
        drifts = differs(second)
    except TvmcastError:
        drifts = True
    if not drifts and second.comparisons.lines:
        # A branch that is taken on later calls may only log, or assert.
        with contextlib.suppress(TvmcastError):
            drifts = differs(new_call(earlier=set(captured.written_state), flips=True))
    if drifts:
        names = ", ".join(map(repr, call.drifting[:_MOST_NAMED]))
        raise CaptureError(
            f"each call changes the Python state {names}, and a later call's result depends on it. "
            "A compiled model keeps only tensors of a fixed shape and dtype: make that attribute a "
            "buffer, or pass it in and return it"
        )


def _strides(example: Example, shape: Sequence[Size]) -> tuple[Size, ...]:
    if not views.is_dense(example.shape, example.strides):
        return example.strides
    order = list(example.order)
    return tuple(
        product(shape[a] for a in order[order.index(axis) + 1 :]) for axis in range(len(shape))
    )


def layouts(
    call: Call, captured: Captured, examples: Sequence[Example], new_call: NewCall
) -> tuple[Layout, ...]:
    """How the inputs must lie in memory, which for nearly every model is in any way."""
    if not (call.watch.reads_strides or call.watch.written_views_or_copies()):
        return ()
    expected = _fingerprint(captured)

    def differs(lay_out: Callable[[Example], Example]) -> bool:
        others = [lay_out(example) for example in examples]
        try:
            return (
                others != list(examples) and _fingerprint(capture(new_call(), others)) != expected
            )
        except CaptureError:
            # PyTorch raises for this layout, as `view` may.
            return False
        except TvmcastError:
            return True

    alternatives: list[Callable[[Example], Example]] = [
        lambda x: x.laid_out(range(len(x.shape)), offset=x.offset),
        lambda x: x.laid_out(range(len(x.shape)), step=2, offset=x.offset),
        lambda x: x.laid_out(range(len(x.shape))[::-1], gap=1, offset=x.offset),
    ]
    needs_offset = call.watch.reads_offsets and differs(lambda x: x._replace(offset=x.offset + 1))
    if not needs_offset and not any(map(differs, alternatives)):
        return ()
    with sizes.named(captured.size_names):
        shapes = [list(map(sizes.size_of, node.meta["val"].shape)) for node in captured.inputs]
    return tuple(
        Layout(at, _strides(example, shape), example.offset if needs_offset else None)
        for at, (example, shape) in enumerate(zip(examples, shapes))
    )
