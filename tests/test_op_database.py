"""PyTorch's own op samples: whatever compiles must give eager's result.

The suite runs a seeded slice. `make sweep` runs every entry.
"""

import os
import random

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import tvmcast
from tvmcast.runtime.errors import CaptureError

SLICE = 120
SAMPLES = 6
DTYPES = os.environ.get("TVMCAST_SWEEP", "float32,int64,bool,bfloat16").split(",")
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float64: 1e-9}
# Their results are random or uninitialised.
UNDETERMINED = (
    *("empty", "rand", "bernoulli", "dropout", "normal", "uniform", "exponential", "cauchy"),
    *("geometric", "multinomial", "rrelu", "fractional", "resize", "max_unpool", "jiterator"),
)
# Among equal values, PyTorch promises no order.
VALUES_ONLY = {"topk", "sort", "kthvalue", "median", "mode", "nanmedian"}


def cases():
    found = [
        pytest.param(op, getattr(torch, dtype), id=f"{op.full_name}-{dtype}")
        for dtype in DTYPES
        for op in op_db
        if getattr(torch, dtype) in op.supported_dtypes("cpu")
        and not any(word in op.name for word in UNDETERMINED)
    ]
    return found if "TVMCAST_SWEEP" in os.environ else random.Random(0).sample(found, SLICE)


def compare(op, samples):
    leaves, spec = pytree.tree_flatten([(s.input, s.args, s.kwargs) for s in samples])
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def run(*operands):
        given = iter(operands)
        filled = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        results = [op.op(x, *args, **kwargs) for x, args, kwargs in spec.unflatten(filled)]
        if op.name == "argsort":
            return [result.sort().values if result.ndim < 2 else result.sum() for result in results]
        return [r[0] if op.name in VALUES_ONLY and isinstance(r, tuple) else r for r in results]

    def fresh():
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]

    if any(tensor.layout is not torch.strided for tensor in tensors):
        raise tvmcast.UnsupportedOpError("sparse")
    try:
        expected = run(*fresh())
    except RuntimeError as error:
        raise CaptureError(f"the sample needs its strides: {error}") from None
    actual = tvmcast.compile(run, tuple(fresh()))(*fresh())
    for sample, ours, theirs in zip(samples, actual, expected):
        for got, want in zip(*map(pytree.tree_leaves, (ours, theirs)), strict=True):
            tolerance = TOLERANCES.get(getattr(want, "dtype", None), 0)
            if not isinstance(want, torch.Tensor):
                assert got == pytest.approx(want, nan_ok=True)
                continue
            finite = want[want.isfinite()].abs() if tolerance else torch.zeros(0)
            scale = max(float(finite.median()), 1.0) if finite.numel() else 1.0
            torch.testing.assert_close(
                got,
                want,
                rtol=tolerance,
                atol=tolerance * scale,
                equal_nan=True,
                msg=lambda text, sample=sample: f"{text}\n{sample.summary()}",
            )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("op", "dtype"), cases())
def test_matches_eager(op, dtype):
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype))
    samples = [sample for sample in samples if not sample.kwargs.get("dropout_p")]
    samples = samples[:: -(-len(samples) // SAMPLES) or 1]
    try:
        compare(op, samples)
    except (tvmcast.UnsupportedOpError, CaptureError) as error:
        pytest.skip(" ".join(str(error).split())[:200])
