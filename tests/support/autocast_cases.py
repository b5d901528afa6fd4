"""Ops to run under autocast, and the dtype that CUDA's autocast gives each."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F

HALVES = [torch.float16, torch.bfloat16]


def cuda_autocast_dtype(function, dtype, *args):
    """`torch.autocast("cuda")` turns itself off without a GPU, but fake tensors need none."""
    before = torch.get_autocast_dtype("cuda")
    with FakeTensorMode():
        fakes = [torch.empty(x.shape, dtype=x.dtype, device="cuda") for x in args]
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", dtype)
        try:
            return function(*fakes).dtype
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", before)


def image(x):
    return x.view(1, 4, 2, 2)


# `low` is 16-bit under autocast, `x` is float32, and both are 4 by 4.
OPS = {
    "linear": lambda low, x: F.linear(x, x, x.select(0, 0)),
    "bmm": lambda low, x: torch.bmm(x.unsqueeze(0), low.unsqueeze(0)),
    "addmm": lambda low, x: torch.addmm(x, low, x),
    "einsum": lambda low, x: torch.einsum("ij,kj->ik", x, x),
    "conv1d": lambda low, x: F.conv1d(x.unsqueeze(0), x.unsqueeze(2)),
    "prelu": lambda low, x: F.prelu(x, x.select(0, 0)),
    "attention": lambda low, x: F.scaled_dot_product_attention(*[image(x)] * 3),
    "softmax": lambda low, x: low.softmax(-1),
    "log_softmax": lambda low, x: low.log_softmax(-1),
    "layer_norm": lambda low, x: F.layer_norm(low, [4]),
    "rms_norm": lambda low, x: F.rms_norm(low, [4]),
    "group_norm": lambda low, x: F.group_norm(low, 2),
    "batch_norm": lambda low, x: F.batch_norm(low, x.select(0, 0), x.select(0, 1)),
    "sum": lambda low, x: low.sum(0),
    "sum with a dtype": lambda low, x: low.sum(0, dtype=torch.float16),
    "mean": lambda low, x: low.mean(0),
    "cumsum": lambda low, x: low.cumsum(0),
    "norm": lambda low, x: low.norm(dim=0),
    "normalize": lambda low, x: F.normalize(low),
    "exp": lambda low, x: low.exp(),
    "pow": lambda low, x: low**2,
    "square": lambda low, x: low.square(),
    "rsqrt": lambda low, x: low.rsqrt(),
    "sqrt": lambda low, x: low.sqrt(),
    "gelu": lambda low, x: F.gelu(low),
    "softplus": lambda low, x: F.softplus(low),
    "add": lambda low, x: low + x,
    "add a number": lambda low, x: low + 1.5,
    "add 0-dim": lambda low, x: low + x.amax(),
    "add in place": lambda low, x: low.clone().add_(x),
    "where": lambda low, x: torch.where(x > 0, low, x),
    "masked_fill": lambda low, x: low.masked_fill(x > 0, 0),
    "cat": lambda low, x: torch.cat([low, x]),
    "addcmul": lambda low, x: torch.addcmul(low, low, x),
    "float": lambda low, x: low.float(),
    "type_as": lambda low, x: x.type_as(low),
    "zeros_like": lambda low, x: torch.zeros_like(low),
    "max_pool": lambda low, x: F.max_pool2d(image(low), 2),
    "interpolate": lambda low, x: F.interpolate(image(low), scale_factor=2.0),
    "mse_loss": lambda low, x: F.mse_loss(low, low),
    "cosine_similarity": lambda low, x: F.cosine_similarity(low, low),
}
