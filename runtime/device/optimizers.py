"""Ops on lists of tensors: the foreach family, and the fused optimizers.

PyTorch's portable kernels would go through its dispatcher again for every tensor.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tvmcast.runtime.device import own_ops, recording  # noqa: F401
from tvmcast.runtime.device.schemas import Op, schema_of, the_device

aten = torch.ops.aten
_TENSORS_OR_NUMBERS = {"List": "Tensor", "Scalar": "Scalar", "ScalarList": "Scalar"}
_OVERLOADS = {
    "add mul div": {**_TENSORS_OR_NUMBERS, "Tensor": "Tensor"},
    "sub lerp": _TENSORS_OR_NUMBERS,
    "addcmul addcdiv": {"Scalar": "default", "ScalarList": "default"},
    "abs neg reciprocal sqrt": {"default": "default"},
}
"""For each overload of a foreach op, that of the op on one tensor."""


def _rows(tensors: Sequence[Tensor], *others: Any) -> list[tuple[Any, ...]]:
    lengths = {len(x) for x in (tensors, *others) if isinstance(x, list)}
    if len(lengths) > 1 or not tensors:
        raise RuntimeError(f"the lists must have one length above 0, not {sorted(lengths)}")
    return list(zip(tensors, *(x if isinstance(x, list) else itertools.repeat(x) for x in others)))


def _for_each(op: Op, /, tensors: list[Tensor], *others: Any, **kwargs: Any) -> Any:
    schema, rows = schema_of(op), _rows(tensors, *others)
    if schema.name.startswith("addc") and len(others) > 2:
        calls = [(row[:3], {"value": row[3]}) for row in rows]
    else:
        calls = [(row, kwargs) for row in rows]
    results = recording.record_each(schema, calls)
    if not schema.is_in_place:
        return results
    torch.autograd.graph.increment_version(tensors)
    return None


def _norms(tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> Any:
    calls = [((*row, order), {"dtype": dtype}) for row in _rows(tensors)]
    return recording.record_each(schema_of(aten.linalg_vector_norm.default), calls)


def _foreach_kernels() -> Iterator[tuple[Op, Callable[..., object]]]:
    yield aten._foreach_norm.Scalar, _norms
    yield aten._foreach_zero_.default, functools.partial(_for_each, aten.zero_.default)
    for names, overloads in _OVERLOADS.items():
        for name, suffix, (many, one) in itertools.product(
            names.split(), ("", "_"), overloads.items()
        ):
            kernel = functools.partial(_for_each, getattr(getattr(aten, name + suffix), one))
            yield getattr(getattr(aten, f"_foreach_{name}{suffix}"), many), kernel


def _unscale(gradients: list[Tensor], scale: Tensor | None) -> None:
    if scale is not None:
        _for_each(aten.div_.Tensor, gradients, scale.reshape(()))


def adam(
    decay_kind: str,
    weights: list[Tensor],
    gradients: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    steps: list[Tensor],
    *,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    _unscale(gradients, grad_scale)
    settings = [
        x.reshape(()).to(the_device())
        if isinstance(x, Tensor)
        else torch.full((), float(x), dtype=torch.float64, device=the_device())
        for x in (lr, beta1, beta2, weight_decay, eps)
    ]
    options = torch.stack([x.double() for x in settings]), found_inf
    kinds = decay_kind if weight_decay else "", maximize
    rows = _rows(gradients, steps, weights, exp_avgs, exp_avg_sqs, *[max_exp_avg_sqs] * amsgrad)
    calls = [(state, gradient, count, *options, *kinds) for gradient, count, *state in rows]
    recording.update_each(schema_of(torch.ops.tvmcast.adam.default), calls)
    torch.autograd.graph.increment_version(weights)


def _sgd(
    weights: list[Tensor],
    gradients: list[Tensor],
    momentum_buffers: list[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    def update(old: Tensor, new: Tensor) -> None:
        old.copy_(new if found_inf is None else torch.where(found_inf.reshape(()) != 0, old, new))

    _unscale(gradients, grad_scale)
    for at, (weight, gradient) in enumerate(_rows(weights, gradients)):
        step = -gradient if maximize else gradient
        step = step.add(weight, alpha=weight_decay) if weight_decay else step
        if momentum:
            kept = momentum_buffers[at]
            velocity = step if is_first_step else (kept * momentum).add(step, alpha=1 - dampening)
            step = step.add(velocity, alpha=momentum) if nesterov else velocity
            update(kept, velocity)
        update(weight, weight - step * lr)


def _both(op: Any, kernel: Callable[..., None]) -> dict[Op, Callable[..., object]]:
    return {op.default: kernel, op.tensor_lr: kernel}


KERNELS: dict[Op, Callable[..., object]] = {
    **dict(_foreach_kernels()),
    **_both(aten._fused_adam_, functools.partial(adam, "coupled")),
    **_both(aten._fused_adamw_, functools.partial(adam, "decoupled")),
    **_both(aten._fused_sgd_, _sgd),
}
