"""What transformers' recurrent kernels compute, in terms of our op.

Each function has the parameters of the reference function that it stands for.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.activations import ACT2FN

from tvmcast.compiler.frontends.torch.lowering.scans import linear_recurrence


def _activated(x: Tensor, activation: str | None, dtype: torch.dtype) -> Tensor:
    return (x if activation is None else ACT2FN[activation](x)).to(dtype)


def _convolution(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None, activation: Any, dilation: int
) -> Tensor:
    """Pads only the start, so that no slice keeps the activation out of the kernel."""
    x = F.pad(hidden_states.to(weight.dtype), ((weight.shape[1] - 1) * dilation, 0))
    output = F.conv1d(x, weight[:, None], bias, dilation=dilation, groups=weight.shape[0])
    return _activated(output, activation, hidden_states.dtype)


def _convolution_step(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, activation: Any
) -> Tensor:
    """Sums the taps where they are. A convolution would first move the channels last."""
    window = torch.cat([conv_state[..., 1:], hidden_states], -1).to(weight.dtype)
    conv_state.copy_(window)
    taps = [x.float() * w for x, w in zip(window.unbind(-1), weight.unbind(-1))]
    output = functools.reduce(torch.add, taps if bias is None else [*taps, bias])
    return _activated(output[..., None], activation, hidden_states.dtype)


def _step_size(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return F.softplus(dt) if softplus else dt


def _unexpanded(x: Tensor, first: int) -> Tensor:
    """`x` with one entry along each axis from `first` on that only repeats it."""
    for axis in range(first, x.ndim):
        x = x.narrow(axis, 0, 1) if isinstance(step := x.stride(axis), int) and not step else x
    return x


def _mamba(
    state: Tensor | None, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor
) -> tuple[Tensor, Tensor]:
    """`dt` broadcasts to `x`, and `A` to one row of the state."""
    x, dt, A, B, C = (each.float() for each in (x, dt, A, B, C))
    state = x.new_zeros(x.shape[0], *x.shape[2:], B.shape[3]) if state is None else state.float()
    if A.shape[2] == 1:
        return linear_recurrence(
            state, C, B, x, dt, (dt * A[..., 0])[:, :, :, None], None, False, True
        )
    return linear_recurrence(state, C, B, x, dt, dt[:, :, :, None], A.mT, False, True)


def _gated(output: Tensor, x: Tensor, D: Tensor | None, z: Tensor | None) -> Tensor:
    output = output if D is None else output + x * D
    return output if z is None else output * F.silu(z)


def _mamba2_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None,
    dt_bias: Tensor | None,
    initial_states: Tensor | None,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    return_final_states: bool,
) -> Any:
    dt = _step_size(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    state, output = _mamba(initial_states, hidden_states, dt[..., None], A[:, None, None], B, C)
    output = _gated(output, hidden_states, None if D is None else D[:, None], None)
    return (output, state) if return_final_states else output


def _mamba1_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    return_last_state: bool,
    use_mambapy: bool,
    use_associative_scan: bool,
) -> Any:
    x, dt, B, C = (each.mT[:, :, None] for each in (hidden_states, dt, B, C))
    state, output = _mamba(None, x, _step_size(dt, delta_bias, delta_softplus), A[None], B, C)
    output = _gated(output.to(x.dtype)[:, :, 0], x[:, :, 0], D, None if z is None else z.mT).mT
    return (output, state[:, 0]) if return_last_state else output


def _mamba_step(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    z: Tensor | None,
) -> Tensor:
    bias = None if dt_bias is None else _unexpanded(dt_bias, 1)
    dt = _step_size(_unexpanded(dt, 2), bias, dt_softplus)
    # Mamba 1 has one head, and no axis for it.
    has_heads = state.ndim == 4
    x, dt, B, C = (t[:, None] if has_heads else t[:, None, None] for t in (hidden_states, dt, B, C))
    old, A = (state, _unexpanded(A, 1)) if has_heads else (state[:, None], A[None])
    new, output = _mamba(old, x, dt, A, B, C)
    state.copy_(new.view_as(state))
    return _gated(output.view_as(hidden_states), hidden_states, D, z).to(hidden_states.dtype)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
    chunk_size: int = 0,
) -> tuple[Tensor, Tensor | None]:
    q, k, v, g, beta = (x.float() for x in (query, key, value, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = (x * ((x * x).sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    shape = (v.shape[0], v.shape[2], k.shape[3], v.shape[3])
    state = v.new_zeros(shape) if initial_state is None else initial_state.float()
    decay = g[..., None] if g.ndim == 4 else g[..., None, None]
    q = q / math.sqrt(k.shape[3])
    state, output = linear_recurrence(state, q, k, v, beta[..., None], decay, None, True, False)
    return output.to(query.dtype), state if output_final_state else None


class Form(NamedTuple):
    """One function that goes by a kernel's name."""

    kernels: str
    compute: Callable[..., Any]
    axes: str
    """Each tensor's: batch, time, groups, heads, keys (or taps) and values, by their initials."""


_DELTA = "query=btgk key=btgk value=bthv g=bth beta=bth initial_state=bhkv"
FORMS = (
    Form("causal_conv1d_fn", _convolution, "hidden_states=bvt weight=vk bias=v"),
    Form(
        "causal_conv1d_update",
        _convolution_step,
        "hidden_states=bv1 conv_state=bvk weight=vk bias=v",
    ),
    Form(
        "mamba_chunk_scan_combined",
        _mamba2_scan,
        "hidden_states=bthv dt=bth A=h B=btgk C=btgk D=h dt_bias=h initial_states=bhvk",
    ),
    Form(
        "selective_state_update",
        _mamba_step,
        "state=bhvk hidden_states=bhv dt=bhv A=hvk B=bgk C=bgk D=hv dt_bias=hv z=bhv",
    ),
    Form(
        "selective_scan_fn",
        _mamba1_scan,
        "hidden_states=bvt dt=bvt A=vk B=bkt C=bkt D=v z=bvt delta_bias=v",
    ),
    Form(
        "selective_state_update",
        _mamba_step,
        "state=bvk hidden_states=bv dt=bv A=vk B=bk C=bk D=v dt_bias=v z=bv",
    ),
    Form("chunk_gated_delta_rule fused_recurrent_gated_delta_rule", _delta_rule, _DELTA),
    Form(
        "chunk_kda fused_recurrent_kda",
        _delta_rule,
        "query=bthk key=bthk value=bthv g=bthk beta=bth initial_state=bhkv",
    ),
)
