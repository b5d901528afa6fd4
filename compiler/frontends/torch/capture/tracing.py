"""From a model and an example call to lowered functions, each with what it takes and gives."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tvmcast.compiler.frontends.torch import sizes
from tvmcast.compiler.frontends.torch.capture import conditions, exporting, probes, structure
from tvmcast.compiler.frontends.torch.capture.calling import (
    Call,
    Stored,
    TensorKey,
    key_of,
    require_apart,
)
from tvmcast.compiler.frontends.torch.capture.examples import Example, SizeInput, examples_of
from tvmcast.compiler.frontends.torch.capture.exporting import Captured
from tvmcast.compiler.frontends.torch.capture.reads import HasEffects, Reads
from tvmcast.compiler.frontends.torch.lowering.driver import Lowered, NotLowered, lower
from tvmcast.compiler.frontends.torch.lowering.scalars import SYMBOLIC
from tvmcast.compiler.progress import Progress
from tvmcast.runtime.core.symbolic import Size, Symbol, evaluate, substitute
from tvmcast.runtime.errors import ArgumentError, TvmcastError
from tvmcast.runtime.execution.constraints import SIZE, Constraints
from tvmcast.runtime.execution.interface import Interface, Layout
from tvmcast.runtime.execution.plan import TensorSpec
from tvmcast.runtime.torch_compat import OpOverload, pytree
from tvmcast.runtime.torch_compat.tracing import FakeTensorMode

AnyModel = Callable[..., object] | ExportedProgram
_MOST_FUNCTIONS = 16
_POSITIONS = {"embedding": 1, "gather": 2, "index": 1, "index_select": 2}
_KEEP_VALUES = {
    "_to_copy",
    "_assert_tensor_metadata",
    "sym_size",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
}


class NeverLowered(NotLowered):
    """An op would not be lowered even if all of its sizes were fixed."""


@dataclass(frozen=True)
class _Trace:
    captured: Captured
    assumptions: Sequence[sympy.Basic] = ()
    layouts: tuple[Layout, ...] = ()


@dataclass(frozen=True)
class TracedFunction:
    captured: Captured
    lowered: Lowered
    interface: Interface


def _is_only_an_index(node: Node) -> bool:
    """Whether no result could tell if this integer tensor had a narrower dtype."""

    def accepts(user: Node) -> bool:
        name = getattr(getattr(user.target, "overloadpacket", None), "__name__", "")
        if name in _POSITIONS:
            return user.args[0] is not node
        if getattr(user.target, "is_view", False) and not str(user.target).endswith(".dtype"):
            return _is_only_an_index(user)
        return name in _KEEP_VALUES and (name != "_to_copy" or "dtype" in user.kwargs)

    return all(map(accepts, node.users))


def _fails_at_fixed_sizes(node: Node) -> bool:
    """Lowers an op that failed once more, alone, with the example's sizes for its symbolic ones."""

    def fixed(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            sizes, strides = (list(map(fixed, x)) for x in (value.shape, value.stride()))
            return torch.empty_strided(sizes, strides, dtype=value.dtype, device=value.device)
        return value.node.hint if isinstance(value, SYMBOLIC) else value

    def operand(source: Node) -> Any:
        if not isinstance(value := fixed(source.meta["val"]), torch.Tensor):
            return value
        placeholder = graph.placeholder(source.name)
        placeholder.meta["val"] = value
        return placeholder

    graph = torch.fx.Graph()
    values = pytree.tree_leaves([x.meta.get("val") for x in (node, *node.all_input_nodes)])
    numbers = [n for x in values for n in (x.shape if isinstance(x, torch.Tensor) else [x])]
    symbolic = [n for n in numbers if isinstance(n, SYMBOLIC)]
    if not symbolic or not isinstance(node.target, OpOverload):
        return not symbolic
    if any(n.node.hint is None for n in symbolic):
        # It depends on a tensor's values.
        return True
    with FakeTensorMode():
        alone = graph.node_copy(node, operand)
        alone.meta["val"] = pytree.tree_map(fixed, node.meta.get("val"))
    try:
        lower(graph, graph.find_nodes(op="placeholder"), {}, [])
    except NotLowered:
        return True
    return False


def _state_of(traces: Sequence[_Trace]) -> dict[TensorKey, Stored]:
    """The tensors that calls write and read. One that is only written is not worth computing."""
    captures = [trace.captured for trace in traces]
    read = {key for captured in captures for key in captured.read_weights.values()}
    written = {k: stored for c in captures for k, (stored, _) in c.written_state.items()}
    used = (stored for c in captures for node, stored in c.weights.items() if node.users)
    require_apart([*used, *written.values()], written)
    return {key: stored for key, stored in written.items() if key in read}


def _lowered(
    trace: _Trace, examples: Sequence[Example], state: Mapping[TensorKey, Stored]
) -> TracedFunction:
    names = [example.name for example in examples]
    captured, graph = trace.captured, trace.captured.program.graph
    keys = {node: key_of(stored.tensor) for node, stored in captured.weights.items()}
    fixed = {node: captured.weights[node].tensor for node, key in keys.items() if key not in state}
    for node, name in zip(captured.inputs, names):
        node.meta["argument"] = name
    written = dict(captured.written_inputs)
    for at, key in enumerate(state, start=len(names)):
        if key in captured.written_state:
            written[at] = captured.written_state[key][1]
    kept = {
        key: (stored.tensor, [n for n in keys if keys[n] == key]) for key, stored in state.items()
    }
    try:
        with sizes.named(captured.size_names):
            results = [*captured.outputs, *written.values()]
            lowered = lower(graph, captured.inputs, fixed, results, kept.values())
    except NotLowered as error:
        if any(_fails_at_fixed_sizes(node) for node in graph.nodes if node.name in error.reasons):
            raise NeverLowered(str(error)) from None
        raise
    specs = [TensorSpec(name, x.shape, x.dtype) for name, x in zip(names, lowered.graph.params)]
    params = list(lowered.graph.params)
    for at, example in enumerate(examples):
        if isinstance(example.dims.get(0), SizeInput):
            assert params[at] not in lowered.graph.nodes(), f"{example.name} is read"
            params[at] = replace(params[at], shape=(), dtype="int64")
            specs[at] = specs[at]._replace(dtype=SIZE)
    lowered = replace(lowered, graph=replace(lowered.graph, params=tuple(params)))
    interface = Interface(
        conditions.constraints(captured, trace.assumptions, specs, lowered.graph),
        captured.result,
        len(captured.outputs),
        {operand: at for at, operand in enumerate(written, start=len(captured.outputs))},
        lowered.takes_seed,
        frozenset(
            at
            for at, node in enumerate(captured.inputs)
            if specs[at].dtype == "int64" and _is_only_an_index(node)
        ),
        trace.layouts,
    )
    return TracedFunction(captured, lowered, interface)


def _is_settled(constraints: Constraints, shapes: Sequence[Sequence[int]]) -> bool:
    """Whether the function either takes these shapes, or shows that the model does not."""
    try:
        known = constraints.sizes_in(shapes)
    except ArgumentError:
        return False
    broken = next((c for c in constraints.conditions if not c.holds(known)), None)
    is_below = any(known[name] < low for name, (low, _) in constraints.ranges.items())
    return is_below or broken is None or isinstance(broken, conditions.Necessary)


class Traced:
    """A model that has been traced and lowered, to be built under any policy.

    Beside `main`, it has a function for each dynamic size of 0 or 1 at which its graph differs,
    from `smallest` up. A caller that gives `reads` stands in for the live model. It puts returned
    inputs in the result, and a call that changes the model is refused.
    """

    def __init__(
        self,
        model: AnyModel,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        dynamic_shapes: object,
        progress: Progress,
        smallest: int = 0,
        reads: Reads | None = None,
    ) -> None:
        progress.start("tracing")
        self._smallest, self._is_live = smallest, reads is not None
        if isinstance(model, ExportedProgram):
            if dynamic_shapes is not None:
                raise ArgumentError("an ExportedProgram's shapes are fixed by torch.export.export")
            self.arguments = exporting.arguments_of_program(model)
        else:
            exporting.require_unquantised(model)
            entry = model.forward if isinstance(model, torch.nn.Module) else model
            self.arguments = structure.arguments_of(structure.parameter_names(entry), args, kwargs)
            self._new_call = functools.partial(
                Call, model, self.arguments, len(args), reads or Reads()
            )
        given = zip(self.arguments.tensors(args, kwargs), self.arguments.names)
        tensors = [structure.as_tensor(value, name, allows_gpu=True) for value, name in given]
        self._examples = examples = examples_of(self.arguments, tensors, dynamic_shapes)
        self.state: dict[TensorKey, Stored] = {}
        self.functions: dict[str, TracedFunction] = {}
        self._traces: dict[str, _Trace] = {}
        if isinstance(model, ExportedProgram):
            self._add("main", _Trace(exporting.capture_program(model, examples)), progress)
        else:
            self._add("main", self._trace(examples), progress)
            self._add_small_sizes(examples, progress)
        self.example_shapes = tuple(tuple(tensor.shape) for tensor in tensors)

    def _trace(self, examples: Sequence[Example]) -> _Trace:
        with exporting.tracing():
            call = self._new_call()
            captured = exporting.capture(call, examples)
            changed = [*call.changed, *(x.path for x, _ in captured.written_state.values())]
            if self._is_live and changed:
                raise HasEffects(f"it changes '{changed[0]}', which must happen on every call")
            probes.require_no_drift(call, captured, examples, self._new_call)
            layouts = probes.layouts(call, captured, examples, self._new_call)
        captured = captured.passing_inputs() if self._is_live else captured
        # An axis of 0 or 1 can turn a copy into a view.
        written = call.watch.written_views_or_copies(only_copies=not layouts)
        shaky: list[object] = [n for x in written for n in x.shape]
        symbolic = (n.node.expr for n in shaky if isinstance(n, torch.SymInt))
        needs = [sympy.Ge(size, 2, evaluate=False) for size in symbolic]
        return _Trace(captured, [*call.watch.assumptions, *needs], layouts)

    def _add(self, name: str, trace: _Trace, progress: Progress) -> None:
        progress.start("lowering")
        traces = {**self._traces, name: trace}
        state = _state_of(list(traces.values()))
        stale = traces if list(state) != list(self.state) else {name: trace}
        self.functions |= {
            key: _lowered(each, self._examples, state) for key, each in stale.items()
        }
        self._traces, self.state = traces, state

    def _add_small_sizes(self, examples: Sequence[Example], progress: Progress) -> None:
        main = self.functions["main"]
        specs, hints = main.interface.constraints.inputs, conditions.hints(main.captured)
        refused: list[dict[str, int]] = []
        for small in conditions.small_patterns(list(hints)):
            if min(small.values()) < self._smallest:
                continue
            shapes = [[evaluate(n, {**hints, **small}) for n in spec.shape] for spec in specs]
            is_known = any(
                _is_settled(f.interface.constraints, shapes) for f in self.functions.values()
            )
            if is_known or any(each.items() <= small.items() for each in refused):
                continue

            def value_of(symbol: Symbol, small: dict[str, int] = small) -> Size:
                return small.get(symbol.key, symbol.expr)

            fixed = [
                example.fixed(
                    {
                        axis: shape[axis]
                        for axis in example.dims
                        if isinstance(substitute(spec.shape[axis], value_of), int)
                    }
                )
                for example, spec, shape in zip(examples, specs, shapes)
            ]
            refused.append(small)
            # If the model cannot be compiled for these sizes, `main` refuses them by name.
            with contextlib.suppress(TvmcastError):
                if len(self.functions) < _MOST_FUNCTIONS:
                    progress.start(
                        f"tracing for {', '.join(f'{k} = {v}' for k, v in small.items())}"
                    )
                    self._add(f"small{len(self.functions)}", self._trace(fixed), progress)
                    refused.pop()
