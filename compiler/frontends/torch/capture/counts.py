"""Traces a function whose sizes depend on its inputs' values, as those of `x[mask]` do.

Each such count becomes a size input. A second function, cut from the same graph, computes the
counts, and a caller runs that first.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tvmcast.compiler.frontends.torch.capture.examples import PerTensor, SizeInput
from tvmcast.compiler.frontends.torch.capture.tracing import Traced, TracedFunction
from tvmcast.compiler.frontends.torch.lowering.driver import Lowered
from tvmcast.compiler.progress import Progress
from tvmcast.passes.ir.graph import Graph
from tvmcast.runtime.core.symbolic import Size, symbols
from tvmcast.runtime.errors import CaptureError
from tvmcast.runtime.execution.constraints import SIZE, Constraints
from tvmcast.runtime.execution.interface import Interface
from tvmcast.runtime.execution.structure import Constant

_INTEGERS = (torch.int32, torch.int64)


class Counts(TorchFunctionMode):
    """Collects each integer that a model reads from a tensor, and answers with `given` if any."""

    def __init__(self, given: Sequence[Any] | None = None) -> None:
        super().__init__()
        self._given = given
        self.found: list[torch.Tensor] = []

    def _read(self, values: torch.Tensor) -> Any:
        if values.ndim:
            return [self._read(values[at]) for at in range(len(values))]
        self.found.append(values.long())
        if self._given is None:
            return values.item()
        if len(self.found) > len(self._given):
            raise CaptureError("it reads more of its values when it is traced than when it runs")
        return self._given[len(self.found) - 1]

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("item", "tolist") and args[0].dtype in _INTEGERS:
            return self._read(args[0] if name == "tolist" else args[0].reshape(()))
        mask: Any = args[1] if name == "__getitem__" else None
        is_mask = getattr(mask, "dtype", None) is torch.bool and mask.ndim
        if is_mask and mask.shape == args[0].shape[: mask.ndim]:
            return args[0][torch.nonzero_static(mask, size=self._read(mask.sum())).unbind(1)]
        return function(*args, **kwargs or {})


def _with_counts(
    function: Callable[..., object], /, tvmcast_counts: Sequence[torch.Tensor], **named: Any
) -> object:
    with Counts([x.shape[0] for x in tvmcast_counts]) as counts:
        result = function(**named)
    if len(counts.found) < len(tvmcast_counts):
        raise CaptureError("it reads fewer of its values when it is traced than when it runs")
    return result, counts.found


def _counting(function: TracedFunction) -> TracedFunction:
    """The part of a function that computes its counts, from the inputs that are tensors."""
    graph, interface = function.lowered.graph, function.interface
    specs = [spec for spec in interface.constraints.inputs if spec.dtype != SIZE]
    known = {x for spec in specs for size in spec.shape for x in symbols(size)}

    def is_known(size: Size) -> bool:
        return symbols(size) <= known

    count = len(interface.constraints.inputs) - len(specs)
    graph = replace(graph, results=graph.results[interface.outputs - count : interface.outputs])
    nodes = set(graph.nodes())
    sizes = (x for node in nodes for x in (*node.shape, *node.attrs.values()))
    if not all(is_known(x) for x in sizes if isinstance(x, Size)) or function.lowered.takes_seed:
        raise CaptureError("a size depends on values whose own size depends on values")
    pairs = zip(reversed(graph.params), reversed(function.lowered.weights))
    weights = {node: tensor for node, tensor in pairs if node in nodes}
    graph = Graph((*graph.params[: len(specs)], *weights), graph.results)
    conditions = tuple(x for x in interface.constraints.conditions if is_known(x.margin))
    constraints = Constraints(specs, interface.constraints.ranges, conditions)
    lowered = Lowered(graph, list(weights.values()), False)
    return TracedFunction(
        function.captured, lowered, Interface(constraints, Constant(None), count, {}, False)
    )


def trace(
    function: Any,
    named: Mapping[str, torch.Tensor],
    dims: PerTensor,
    counts: Sequence[int],
    progress: Progress,
) -> tuple[list[TracedFunction], list[TracedFunction]]:
    """The variants of a function that reads `counts` on its example, and of what computes them.

    The first take the counts after `named`, and give the function's result beside the counts.
    """
    sizes = [torch.empty(max(count, 0), dtype=torch.uint8) for count in counts]
    inputs = {f"tvmcast_counts[{at}]": {0: SizeInput(f"count {at}")} for at in range(len(sizes))}
    counted = functools.partial(_with_counts, function)
    counted.__self__ = function.__self__  # type: ignore[attr-defined]
    example = {**named, "tvmcast_counts": sizes}
    traced = Traced(counted, (), example, PerTensor(dims | inputs), progress, smallest=1)
    variants = list(traced.functions.values())
    if traced.state or variants[0].interface.writes or variants[0].interface.layouts:
        raise CaptureError("it writes to a tensor that it did not make, or reads strides")
    for name, shape, _ in variants[0].interface.constraints.inputs:
        if any(isinstance(shape[axis], int) for axis in (dims | inputs).get(name, ())):
            what = f"shape of {name}" if name in named else "value of a size that it computes"
            raise CaptureError(f"its graph holds for only one {what}")
    return variants, list(map(_counting, variants)) if counts else []
