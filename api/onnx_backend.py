"""tvmcast as an `onnx.backend`, which is what ONNX's own test runner drives."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import tvmcast
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution.structure import Outputs

_FOR_COMPILE = ("dynamic_shapes", "passes", "precision", "target")
_FOR_THE_RUNNER = ("atol", "rtol")
"""ONNX's test runner hands a test's tolerances to `prepare` too."""


def _require_known(options: Iterable[str], known: Sequence[str]) -> None:
    if unknown := [name for name in options if name not in known]:
        listed = f"The options are {', '.join(known)}" if known else "Give options to `prepare`"
        raise ArgumentError(f"unknown option {unknown[0]!r}. {listed}")


class _Prepared(base.BackendRep):
    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._compiled = tvmcast.compile(model, **options)
        self._types = [output.type.tensor_type.elem_type for output in model.graph.output]

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Takes arrays in order or by name, or a single one."""
        _require_known(options, ())
        if isinstance(inputs, Mapping):
            results = self._compiled(**inputs)
        else:
            results = self._compiled(*(inputs if isinstance(inputs, Sequence) else [inputs]))
        # A compiled model gives NumPy float32 in the place of bfloat16.
        dtypes = ("bfloat16" if code == onnx.TensorProto.BFLOAT16 else None for code in self._types)
        return Outputs(results.names, map(np.asarray, results, dtypes))


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> base.BackendRep:
    """Compiles the model. The `options` are those of `tvmcast.compile`."""
    if not supports_device(device):
        raise ArgumentError(f"device: expected 'CPU', got {device!r}. Choose a GPU with `target`")
    options = {name: value for name, value in options.items() if name not in _FOR_THE_RUNNER}
    _require_known(options, _FOR_COMPILE)
    return _Prepared(model, options)


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> Any:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[np.ndarray],
    device: str = "CPU",
    outputs_info: object = None,
    opset_version: int | None = None,
    **options: Any,
) -> Any:
    """Runs one node. Its outputs' types are worked out, so `outputs_info` is not needed."""
    given = dict(zip(filter(None, node.input), inputs))
    types = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in given.items()
    )
    outputs = map(helper.make_empty_tensor_value_info, filter(None, node.output))
    opset = helper.make_opsetid("", opset_version or onnx.defs.onnx_opset_version())
    graph = helper.make_graph([node], node.op_type, list(types), list(outputs))
    return run_model(helper.make_model(graph, opset_imports=[opset]), given, device, **options)
