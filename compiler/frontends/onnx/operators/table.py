"""The table from ONNX operator to a function of PyTorch ops.

A function's signature says how it is called. It takes the node's inputs in order, as tensors, and
its attributes by name. An input annotated `Setting` sets a shape, an axis or a branch, and comes as
a list of numbers. One annotated `Value` may come as a `Known`. A parameter named `node` gets the
node, one named `run` a function that runs a body, and one named `state` what the node keeps between
calls. A node with any other attribute is refused.
"""

import inspect
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from tvmcast.compiler.frontends.onnx.graph import Graph, Node
from tvmcast.compiler.frontends.onnx.values import Known, Value, as_tensor, numbers_in

F = TypeVar("F", bound=Callable[..., Any])
Run = Callable[[Graph, Sequence[Any]], list[Any]]


class Setting(list[Any]):
    """The numbers in an input that must be known while tracing. Older opsets have an attribute."""

    def __init__(self, value: Value) -> None:
        super().__init__(numbers_in(value))
        self.dtype = value.dtype


def _admits(parameter: inspect.Parameter, kind: object) -> bool:
    return kind in (parameter.annotation, *typing.get_args(parameter.annotation))


class Operator:
    def __init__(
        self, function: Callable[..., Any], choices: Mapping[str, Collection[Any]]
    ) -> None:
        self._function, self._choices = function, choices
        self._signature = inspect.signature(function)
        self._parameters = self._signature.parameters
        self._inputs = [p for p in self._parameters.values() if p.kind is not p.KEYWORD_ONLY]

    def _parameter(self, at: int) -> inspect.Parameter:
        return self._inputs[min(at, len(self._inputs) - 1)]

    def settings(self, node: Node) -> list[str]:
        """The names of the inputs that must be known while tracing."""
        given = ((at, name) for at, name in enumerate(node.inputs) if name)
        return [name for at, name in given if _admits(self._parameter(at), Setting)]

    def _keywords(self, node: Node, run: Run | None, state: object = None) -> dict[str, Any]:
        extras = {"node": node, "run": run, "state": state}
        return {**node.attrs, **{k: v for k, v in extras.items() if k in self._parameters}}

    def refusal(self, node: Node) -> str | None:
        if unknown := [name for name in node.attrs if name not in self._parameters]:
            return f"the attribute {unknown[0]!r} is not supported"
        for name, allowed in self._choices.items():
            if name in node.attrs and node.attrs[name] not in allowed:
                return f"{name}={node.attrs[name]!r} is not supported"
        try:
            self._signature.bind(*node.inputs, **self._keywords(node, None))
        except TypeError as error:
            return f"its inputs and attributes do not fit the operator ({error})"
        return None

    def _argument(self, at: int, value: Any) -> Any:
        if value is None or _admits(self._parameter(at), Known):
            return value
        return Setting(value) if _admits(self._parameter(at), Setting) else as_tensor(value)

    def call(self, node: Node, inputs: Sequence[Any], run: Run, state: object) -> tuple[Any, ...]:
        arguments = (self._argument(at, value) for at, value in enumerate(inputs))
        result = self._function(*arguments, **self._keywords(node, run, state))
        return result if isinstance(result, tuple) else (result,)


OPERATORS: dict[str, Operator] = {}

BY_DEFINITION: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["BlackmanWindow", "HammingWindow", "HannWindow"], (0,)),
    **dict.fromkeys(["CenterCropPad", "Unpack"], (1,)),
    **dict.fromkeys(["CausalConvWithState", "GeGLU", "GroupedMatMul", "LinearAttention"], ()),
    **dict.fromkeys(["MeanVarianceNormalization", "Pack", "RotaryEmbedding", "SwiGLU"], ()),
}
"""Operators that run as the functions which define them in the standard, with their settings."""


def converts(names: str, **choices: Collection[Any]) -> Callable[[F], F]:
    """Registers a function for these operators. `choices` limit the values of its attributes."""

    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names.split(), Operator(function, choices)))
        return function

    return register


def settings_of(node: Node) -> list[str]:
    if node.op in BY_DEFINITION:
        return [node.inputs[at] for at in BY_DEFINITION[node.op]]
    return OPERATORS[node.op].settings(node)
