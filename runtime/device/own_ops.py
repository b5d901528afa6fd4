"""Ops that ATen lacks in a form that compiles. Each has a lowering, and no kernel in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("tvmcast", "FRAGMENT")


def _define(schema: str, results_like: Callable[..., object]) -> Any:
    name = _library.define(schema)
    torch.library.register_fake(f"tvmcast::{name}", results_like, lib=_library)
    return getattr(torch.ops.tvmcast, name).default


def _like_first(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _states_like(cell: str, inputs: Tensor, weight: Tensor, bias: Tensor, state: Any) -> Any:
    # The comparison also tells symbolic sizes that they are equal.
    if any(x.shape[0] != inputs.shape[1] for x in state):
        raise ValueError("the state has another batch size than the inputs")
    return [*(x.new_empty(inputs.shape[0], *x.shape) for x in state), *map(_like_first, state)]


fourier = _define(
    "fourier(Tensor real, Tensor? imag, int dim, bool forward, int norm) -> (Tensor, Tensor)",
    lambda real, *_: (_like_first(real), _like_first(real)),
)
"""The transform along `dim`, divided by the length to the power of `norm / 2`."""

_CTC = """Tensor log_probs, Tensor targets, Tensor frames, Tensor lengths, SymInt longest,
    int blank"""
ctc = _define(f"ctc({_CTC}) -> Tensor", lambda x, *_: x.new_empty(x.shape[1]))
"""Each sequence's loss. No target that fits its frames has more than `longest` labels."""
ctc_gradient = _define(f"ctc_gradient({_CTC}) -> Tensor", _like_first)

_LAYER = "str cell, Tensor inputs, Tensor weight, Tensor bias, Tensor[] state"
recurrent = _define(f"recurrent({_LAYER}) -> Tensor[]", _states_like)
"""Each state of a layer after every step, then after the last. `weight` is as PyTorch holds it."""
recurrent_backward = _define(
    f"recurrent_backward({_LAYER}, Tensor[] after, Tensor?[] gradients) -> Tensor[]",
    lambda cell, *args: [_like_first(x) for x in (*args[:3], *args[3])],
)
recurrent_adjoint = _define(
    "recurrent_adjoint(Tensor gradient, Tensor gates, Tensor states, Tensor weight) -> Tensor",
    _like_first,
)
"""The gradient of the initial states and of each step's, by backpropagation through time."""

selected = _define(
    "selected(Tensor mask, SymInt count) -> Tensor",
    lambda mask, count: mask.new_empty(count, mask.ndim, dtype=torch.int64),
)
"""`nonzero` of a mask that must select `count` elements."""

adam = _define(
    "adam(Tensor[] state, Tensor gradient, Tensor count, Tensor settings, Tensor? overflowed, "
    "str decay_kind, bool maximize) -> Tensor[]",
    lambda state, *_: [torch.empty_like(x) for x in state],
)
"""One Adam step. `state` is a weight, its moments and AMSGrad's maximum, and so is the result."""
