"""Operators that make tensors."""

import math

import numpy as np
import torch
from torch import Tensor

from tvmcast.compiler.frontends.onnx.graph import Node
from tvmcast.compiler.frontends.onnx.operators.elementwise import cast
from tvmcast.compiler.frontends.onnx.operators.shapes import along, axis_of
from tvmcast.compiler.frontends.onnx.operators.table import Setting, converts
from tvmcast.compiler.frontends.onnx.values import Value, torch_dtype


@converts("ConstantOfShape")
def _constant_of_shape(shape: Setting, *, value: np.ndarray | None = None) -> Tensor:
    value = np.zeros((), np.float32) if value is None else value
    return torch.full(list(shape), value.item(), dtype=torch_dtype(value.dtype.name))


@converts("Range")
def _range(start: Setting, limit: Setting, delta: Setting, *, stash_type: int = 1) -> Tensor:
    (first,), (end,), (step,) = start, limit, delta
    if start.dtype.is_floating_point:
        steps = torch.arange(torch.sym_max(math.ceil((end - first) / step), 0))
        return (steps.double() * step + first).to(start.dtype)
    count = (end - first + step - (1 if step > 0 else -1)) // step
    return cast(torch.arange(torch.sym_max(count, 0)) * step + first, start.dtype)


@converts("EyeLike")
def _eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = map(torch.arange, x.shape)
    return cast(rows[:, None] + k == columns, torch_dtype(dtype) if dtype else x.dtype)


@converts("OneHot")
def _one_hot(
    indices: Tensor, depth: Setting, values: Tensor, *, axis: int = -1, node: Node
) -> Tensor:
    axis, count = axis_of(indices, axis, 1), torch.sym_int(depth[0])
    chosen = indices.long().unsqueeze(axis)
    chosen = torch.where(chosen < 0, chosen + count, chosen) if node.opset >= 11 else chosen
    return torch.where(
        chosen == along(torch.arange(count), axis, chosen.ndim), values[1], values[0]
    )
