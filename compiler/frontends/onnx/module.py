"""A graph as a PyTorch module, which runs each node's operator in turn."""

import functools
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tvmcast.compiler.frontends.onnx import reading, rewrites, support
from tvmcast.compiler.frontends.onnx.folding import fold
from tvmcast.compiler.frontends.onnx.graph import Declared, Graph, Node
from tvmcast.compiler.frontends.onnx.operators.control import NotStatic
from tvmcast.compiler.frontends.onnx.operators.random import first_state
from tvmcast.compiler.frontends.onnx.operators.table import BY_DEFINITION, OPERATORS
from tvmcast.compiler.frontends.onnx.values import (
    Known,
    as_tensor,
    name_of,
    numbers_in,
    shared_with,
    torch_dtype,
)
from tvmcast.compiler.frontends.torch.capture.exporting import as_module_named
from tvmcast.compiler.frontends.torch.sizes import Unsupported
from tvmcast.runtime.errors import ArgumentError, CaptureError, TvmcastError, UnsupportedOpError
from tvmcast.runtime.execution.arguments import ParameterNames
from tvmcast.runtime.execution.structure import Outputs

Scope = ChainMap[str, Any]
Buffers = Mapping[int, torch.Tensor]
"""By the id of a constant's array, the tensor that stands for it, and by a node's, its state."""


def _type_of(value: Any) -> Declared | None:
    if value is None:
        return None
    return Declared(name_of(value.dtype), tuple(n if type(n) is int else None for n in value.shape))


def _traced_sizes(shape: Sequence[Any]) -> list[int]:
    return [n.node.hint if isinstance(n, torch.SymInt) else n for n in shape]


def _by_definition(node: Node, inputs: Sequence[Any], buffers: Buffers) -> Sequence[Any]:
    body = rewrites.simplified(reading.definition(node, list(map(_type_of, inputs))))
    if reason := next((why for _, why in support.refusals(body)), None):
        raise Unsupported(reason)
    known = list(inputs) + [None] * (len(body.inputs) - len(inputs))
    for at in BY_DEFINITION[node.op]:
        numbers = np.array(numbers_in(known[at]), object).reshape(known[at].shape)
        known[at] = Known.of(numbers, known[at].dtype)
    named = replace(body, nodes=[replace(inner, name=node.name) for inner in body.nodes])
    try:
        return _run(named.cut_at(lambda _: node.is_cut), known, ChainMap(), buffers)
    except NotStatic as refusal:
        refusal.node = node
        raise


def _results(node: Node, scope: Scope, buffers: Buffers) -> Sequence[Any]:
    inputs = [scope[name] if name else None for name in node.inputs]
    if (folded := fold(node, inputs)) is not None:
        return folded
    if node.op in BY_DEFINITION:
        return _by_definition(node, inputs, buffers)
    run = functools.partial(_run, outer=scope, buffers=buffers)
    return OPERATORS[node.op].call(node, inputs, run, buffers.get(id(node)))


def _run(graph: Graph, inputs: Sequence[Any], outer: Scope, buffers: Buffers) -> list[Any]:
    scope = outer.new_child(dict(zip(graph.inputs, inputs)))
    for name, array in graph.constants.items():
        scope[name] = Known(array, torch_dtype(array.dtype.name), buffers.get(id(array)))
    for node in graph.nodes:
        try:
            with as_module_named(node.name):
                results = _results(node, scope, buffers)
        except TvmcastError:
            raise
        except Unsupported as error:
            raise UnsupportedOpError(support.report([(node, str(error))])) from None
        except Exception as error:
            given = (scope.get(name) for name in node.inputs)
            shapes = ", ".join(str(_traced_sizes(x.shape)) for x in given if hasattr(x, "shape"))  # type: ignore[union-attr]
            raise CaptureError(f"{node} fails on inputs of shapes {shapes}: {error}") from error
        if any(node.outputs[len(results) :]):
            reason = f"only {len(results)} of its outputs can be computed"
            raise UnsupportedOpError(support.report([(node, reason)]))
        scope.update(zip(node.outputs, results))
    return [scope.get(name) for name in graph.outputs]


def as_module(
    graph: Graph,
    fixed: Mapping[str, np.ndarray] | None = None,
    rulers: Mapping[str, Declared] | None = None,
) -> torch.nn.Module:
    """The module takes the graph's inputs but for those that are `fixed`.

    In the place of each of `rulers` it takes a tensor whose sizes, but for the last, are the value.
    """
    fixed, rulers = fixed or {}, rulers or {}
    graph = replace(
        graph,
        inputs=[name for name in graph.inputs if name not in fixed],
        constants={**graph.constants, **fixed},
    )
    arrays = {id(x): (name, x) for each in graph.nested() for name, x in each.constants.items()}
    stored = {
        f"{re.sub(r'[^0-9A-Za-z]+', '_', name)}_{at}": array
        for at, (name, array) in enumerate(arrays.values())
        if array.size > 1
    }
    nodes = (node for each in graph.nested() for node in each.nodes)
    states = {id(node): state for node in nodes if (state := first_state(node)) is not None}
    names = {id(array): name for name, array in stored.items()}
    names |= {key: f"generator{at}" for at, key in enumerate(states)}

    def taken(name: str, tensor: torch.Tensor) -> Known | torch.Tensor:
        if name not in rulers:
            return tensor
        sizes = np.array(list(tensor.shape[:-1]), object).reshape(rulers[name].shape)  # type: ignore[arg-type]
        return Known.of(sizes, torch_dtype(rulers[name].dtype or "int64"))

    # The graph stays out of the attributes, which a trace searches for state.
    class OnnxModule(torch.nn.Module):
        parameter_names = ParameterNames(list(graph.inputs))

        def forward(self, /, *args: torch.Tensor, **kwargs: torch.Tensor) -> Outputs:
            given = self.parameter_names.by_name(args, kwargs)
            if others := [name for name in given if name not in graph.inputs]:
                raise ArgumentError(f"expected the inputs {graph.inputs}, got {others[0]!r} too")
            inputs = [taken(name, given[name]) for name in graph.inputs]
            buffers = {key: getattr(self, name) for key, name in names.items()}
            results = list(map(as_tensor, _run(graph, inputs, ChainMap(), buffers)))
            for name, result in zip(graph.outputs, results):
                if not isinstance(result, torch.Tensor):
                    raise UnsupportedOpError(f"the value {name!r} is a sequence, and not a tensor")
            return Outputs(graph.outputs, results)

    module = OnnxModule().eval()
    for name, array in stored.items():
        module.register_buffer(name, shared_with(array))
    for key, state in states.items():
        module.register_buffer(names[key], state)
    return module
