"""Random operators. One with a `seed` has a sequence of its own, and the others use PyTorch's."""

import hashlib
import math

import torch
from torch import Tensor

from tvmcast.compiler.frontends.onnx.graph import Node
from tvmcast.compiler.frontends.onnx.operators.elementwise import cast
from tvmcast.compiler.frontends.onnx.operators.table import converts
from tvmcast.compiler.frontends.onnx.values import Value, torch_dtype
from tvmcast.compiler.frontends.torch.lowering.creation import SPLITMIX_ROUNDS, SPLITMIX_STEP


def first_state(node: Node) -> Tensor | None:
    """The state that a seeded node's generator starts from."""
    if not node.op.startswith("Random") or "seed" not in node.attrs:
        return None
    digest = hashlib.sha256(float(node.attrs["seed"]).hex().encode()).digest()
    return torch.tensor([int.from_bytes(digest[:7])])


def _shifted(bits: Tensor, count: int) -> Tensor:
    return (bits >> count) & ((1 << 64 - count) - 1)


def _fractions(sizes: list[int], dtype: torch.dtype, state: Tensor) -> Tensor:
    """The next numbers in [0, 1) from SplitMix64, whose `state` moves on past them."""
    count = math.prod(sizes)
    bits = (torch.arange(count) + state) * SPLITMIX_STEP
    state.add_(count)
    for shift, factor in SPLITMIX_ROUNDS:
        bits = (bits ^ _shifted(bits, shift)) * factor
    eps = torch.finfo(dtype).eps
    whole = _shifted(bits, 63 + round(math.log2(eps)))
    return (whole.double() * (eps / 2)).to(dtype).reshape(sizes)


@converts("RandomNormal RandomNormalLike")
def _random_normal(
    like: Value | None = None,
    *,
    shape: list[int] | None = None,
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    state: Tensor | None,
) -> Tensor:
    sizes, kind = _sizes(like, shape), _dtype(like, dtype)
    if state is None:
        return torch.randn(sizes, dtype=kind) * scale + mean
    first, second = (_fractions(sizes, torch.float64, state) for _ in range(2))
    normal = (-2 * (1 - first).log()).sqrt() * (2 * math.pi * second).cos()
    return cast(normal * scale + mean, kind)


@converts("RandomUniform RandomUniformLike")
def _random_uniform(
    like: Value | None = None,
    *,
    shape: list[int] | None = None,
    dtype: int = 0,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    state: Tensor | None,
) -> Tensor:
    sizes, kind = _sizes(like, shape), _dtype(like, dtype)
    unit = torch.rand(sizes, dtype=kind) if state is None else _fractions(sizes, kind, state)
    return unit * (high - low) + low


def _sizes(like: Value | None, shape: list[int] | None) -> list[int]:
    return list(shape or () if like is None else like.shape)


def _dtype(like: Value | None, dtype: int) -> torch.dtype:
    return torch_dtype(dtype) if dtype else torch.float32 if like is None else like.dtype
