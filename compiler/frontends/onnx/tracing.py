"""Traces an ONNX graph, with the sizes that it names kept dynamic."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tvmcast.compiler.frontends.onnx import cutting, examples, reading, rewrites, support
from tvmcast.compiler.frontends.onnx.graph import Graph
from tvmcast.compiler.frontends.onnx.module import as_module
from tvmcast.compiler.frontends.onnx.values import torch_dtype
from tvmcast.compiler.frontends.torch.capture.examples import PerTensor, Varying
from tvmcast.compiler.frontends.torch.capture.tracing import Traced
from tvmcast.compiler.progress import Progress
from tvmcast.runtime.errors import CaptureError, UnsupportedOpError
from tvmcast.runtime.execution.pieces import Held, Input, size_name


def supported(graph: Graph) -> Graph:
    graph = rewrites.simplified(graph)
    support.require_supported(graph)
    return graph


def graph_of(source: Any) -> Graph:
    return supported(reading.read(source))


def reference(source: Any) -> torch.nn.Module:
    """The model as a module of PyTorch ops, to measure precision against."""
    if not cutting.is_one_piece(graph := graph_of(source)):
        raise UnsupportedOpError(
            "precision is measured on one static graph, and this model has a value that sets "
            "a shape or an axis"
        )
    return as_module(graph)


def trace(
    module: torch.nn.Module, inputs: Mapping[str, Held], progress: Progress, smallest: int = 0
) -> Traced:
    """Traces the module on these shapes. Sizes that vary stay dynamic from `smallest` up."""
    tensors, dims, names = [], PerTensor(), dict[str, int]()
    for name, ((values, dtype), sizes) in inputs.items():
        tensors.append(torch.empty(values.shape, dtype=torch_dtype(dtype)))
        for axis, (size, extent) in enumerate(zip(sizes, values.shape)):
            if not isinstance(size, int) and extent >= smallest:
                label = size_name(str(size))
                while names.setdefault(label, extent) != extent:
                    label += "_"
                dims.setdefault(name, {})[axis] = Varying(label)
    return Traced(module, tensors, {}, dims, progress, smallest)


def accepts(traced: Traced, inputs: Mapping[str, Held]) -> bool:
    shapes = [held.array.values.shape for held in inputs.values()]
    return any(each.interface.constraints.allow(shapes) for each in traced.functions.values())


def _is_dynamic_enough(traced: Traced, inputs: Sequence[Held]) -> bool:
    specs = traced.functions["main"].interface.constraints.inputs
    pairs = (pair for spec, x in zip(specs, inputs) for pair in zip(spec.shape, x.sizes))
    return all(isinstance(theirs, int) for ours, theirs in pairs if isinstance(ours, int))


def trace_whole(
    inputs: Sequence[Input], graph: Graph, given: Sequence[Held], progress: Progress
) -> Traced | None:
    """Traces a graph of one piece for every call. None if that needs an example, and has none."""
    module, real, failure = as_module(graph), dict(zip(graph.inputs, given)), None
    for example in examples.made_up(inputs, given):
        try:
            traced = trace(module, dict(zip(graph.inputs, example)), progress)
        except CaptureError as error:
            failure = failure or error
        else:
            if accepts(traced, real) if given else _is_dynamic_enough(traced, example):
                return traced
            break
    if given:
        return trace(module, real, progress, smallest=2)
    if failure and examples.sizes_in(inputs, [x.array.values.shape for x in example]):
        raise CaptureError(f"{failure}. Its dynamic sizes were made up: give example inputs")
    if failure:
        raise failure
    return None
