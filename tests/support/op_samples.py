"""Samples from PyTorch's op database, and what it means for two results of one to agree."""

import math

import pytest
import torch
from torch.utils import _pytree as pytree

TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-4, torch.float64: 1e-9}
TOLERANCES |= {torch.complex32: 4e-3, torch.complex64: 1e-4, torch.complex128: 1e-9}
UNINITIALISED = ("empty", "resize")
RANDOM = (
    *("rand", "bernoulli", "dropout", "normal", "uniform", "exponential", "cauchy", "geometric"),
    *("multinomial", "rrelu", "fractional", "lowrank"),
)
# Among equal values, PyTorch promises no order.
_VALUES_ONLY = {"topk", "sort", "kthvalue", "median", "mode", "nanmedian"}


def is_named(op, words):
    return any(word in op.name.replace("normalize", "") for word in words)


def samples_of(op, dtype, count, **options):
    """`count` samples, spread over all that the entry has."""
    torch.manual_seed(0)
    samples = [s for s in op.sample_inputs("cpu", dtype, **options) if not _drops_out(s)]
    last = len(samples) - 1
    places = sorted({at * last // (count - 1) for at in range(count)}) if samples else []
    return [(samples[at].input, samples[at].args, samples[at].kwargs) for at in places]


def _drops_out(sample):
    is_attention = "add_zero_attn" in sample.kwargs or len(sample.args) > 10
    return sample.kwargs.get("dropout_p") or (is_attention and sample.args[9])


def call(op, sample):
    x, args, kwargs = sample
    result = op.op(x, *args, **kwargs)
    if op.name == "argsort" and x.ndim:
        return x.gather(kwargs.get("dim", args[0] if args else -1), result)
    return result[0] if op.name in _VALUES_ONLY and isinstance(result, tuple) else result


def _assert_close(got, want):
    tolerance = TOLERANCES.get(want.dtype, 0)
    finite = want[want.isfinite()].abs().float() if tolerance else torch.zeros(0)
    scale = max(float(finite.median()), 1.0) if finite.numel() else 1.0
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def assert_agree(actual, expected, precise):
    """Where eager's own rounding is the larger, its `precise()` result in float64 is right too."""
    pairs = zip(*map(pytree.tree_leaves, (actual, expected)), strict=True)
    for at, (got, want) in enumerate(pairs):
        if not isinstance(want, torch.Tensor):
            assert got == (pytest.approx(want, nan_ok=True) if isinstance(want, float) else want)
            continue
        got, want = got.detach().cpu(), want.detach()
        if want.layout is not torch.strided:
            got, want = got.to_dense(), want.to_dense()
        try:
            _assert_close(got, want)
        except AssertionError:
            if not want.is_floating_point():
                raise
            _assert_close(got, pytree.tree_leaves(precise())[at].detach().to(want.dtype))


def widened(sample):
    def widen(x):
        wide = x.detach().double() if x.is_floating_point() else x
        return wide.clone().requires_grad_(x.requires_grad)

    return pytree.tree_map_only(torch.Tensor, widen, sample)


def assert_same_distribution(got, want):
    """By a Kolmogorov-Smirnov test, which two fair samples fail less than once in 10^5."""
    got, want = (x.detach().cpu().flatten().double().sort().values for x in (got, want))
    # Values that differ only by rounding count as equal.
    points = torch.cat([got, want]).nan_to_num()
    slack = 1e-2 * points.abs()
    for first, second in ((got, want), (want, got)) if len(got) else ():
        below = torch.searchsorted(first, points - slack, right=True)
        gap = (below - torch.searchsorted(second, points + slack, right=True)).max() / len(got)
        assert gap <= 2.5 * math.sqrt(2 / len(got)), f"the distributions are {gap:.3f} apart"
