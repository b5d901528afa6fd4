"""The normalisation layers."""

import torch
from torch import Tensor
from torch.nn import functional

from tvmcast.compiler.frontends.onnx.graph import Node
from tvmcast.compiler.frontends.onnx.operators.elementwise import cast, widened
from tvmcast.compiler.frontends.onnx.operators.shapes import axis_of, padded
from tvmcast.compiler.frontends.onnx.operators.table import converts
from tvmcast.compiler.frontends.onnx.values import torch_dtype


def _affine(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


@converts("LayerNormalization")
def _layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
) -> tuple[Tensor, ...]:
    shape = x.shape[axis_of(x, axis) :]
    if all(each is None or each.shape == shape for each in (scale, bias)):
        result = functional.layer_norm(x, shape, scale, bias, epsilon)
    else:
        result = _affine(functional.layer_norm(x, shape, eps=epsilon), scale, bias)
    if not any(node.outputs[1:]):
        return (result,)
    axes = list(range(-len(shape), 0))
    wide = cast(x, torch_dtype(stash_type))
    variance, mean = torch.var_mean(wide, axes, correction=0, keepdim=True)
    return result, mean, (variance + epsilon).rsqrt()


@converts("RMSNormalization")
def _rms_norm(
    x: Tensor,
    scale: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    normalized = functional.rms_norm(x, x.shape[axis_of(x, axis) :], eps=epsilon)
    return normalized if scale is None else cast(normalized, scale.dtype) * scale


@converts("BatchNormalization", spatial=(1,))
def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> tuple[Tensor, ...]:
    running = []
    if training_mode:
        spread, center = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        running = [
            a * momentum + b * (1 - momentum) for a, b in ((mean, center), (variance, spread))
        ]
        mean, variance = center, spread
    frozen = torch.ops.aten._native_batch_norm_legit_no_training
    vectors = (cast(each, x.dtype) for each in (scale, bias, mean, variance))
    return frozen(x, *vectors, 0.0, epsilon)[0], *running


@converts("InstanceNormalization")
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    # Not `functional.group_norm`, which refuses a group of one value.
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


@converts("GroupNormalization")
def _group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    # Before opset 21 there is one scale for each group.
    scale, bias = (v[:, None].expand(-1, x.shape[1] // len(v)).flatten() for v in (scale, bias))
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


@converts("LpNormalization", p=(1, 2))
def _lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = torch.linalg.vector_norm(x, p, axis, True)
    return torch.where(norm == 0, 0, x / norm)


@converts("LRN")
def _local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    rest = [0] * (x.ndim - 2)
    squares = padded(widened(x).square(), [(size - 1) // 2, *rest], [size // 2, *rest])
    total = sum(squares.narrow(1, at, x.shape[1]) for at in range(size))
    return cast(x / (bias + alpha / size * total) ** beta, x.dtype)
