"""PyTorch's own op samples, through `tvmcast.compile`: whatever compiles gives eager's result.

The suite runs a seeded slice. `make sweep` runs every entry. refused_ops.txt lists the entries
that do not compile, so that no other can stop compiling unseen.
"""

import functools
import os
import random

import op_samples
import pytest
import torch
from checks import SUPPORT, SWEEP
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import tvmcast
from tvmcast.runtime.errors import CaptureError

SLICE = 50
SAMPLES = 6
DTYPES = os.environ.get("TVMCAST_SWEEP", "float32,int64,bool,bfloat16").split(",")
UNDETERMINED = (*op_samples.RANDOM, *op_samples.UNINITIALISED, "max_unpool", "jiterator")
CAUSES = {
    "unsupported": r"uses \d+ unsupported op",
    "complex": "returns complex numbers",
    "values": "depends on a tensor's values|PendingUnbackedSymbolNotFound|DynamicOutputShape",
    "strides": "the sample needs its strides",
    "sparse": "^sparse$",
}


def refused():
    """The cause for each entry and dtype. A line is an entry, a cause, and the dtypes."""
    rows = map(str.split, (SUPPORT / "refused_ops.txt").read_text().splitlines())
    return {(name, f"torch.{x}"): cause for name, cause, *dtypes in rows for x in dtypes}


def cases():
    found = [
        pytest.param(op, getattr(torch, dtype), id=f"{op.full_name}-{dtype}")
        for dtype in DTYPES
        for op in op_db
        if getattr(torch, dtype) in op.supported_dtypes("cpu")
        and not op_samples.is_named(op, UNDETERMINED)
    ]
    return found if SWEEP else random.Random(0).sample(found, SLICE)


def compare(op, samples):
    leaves, spec = pytree.tree_flatten(samples)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def run(*operands):
        given = iter(operands)
        filled = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return [op_samples.call(op, sample) for sample in spec.unflatten(filled)]

    def fresh():
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]

    if any(tensor.layout is not torch.strided for tensor in tensors):
        raise tvmcast.UnsupportedOpError("sparse")
    try:
        expected = run(*fresh())
    except RuntimeError as error:
        raise CaptureError(f"the sample needs its strides: {error}") from None
    actual = tvmcast.compile(run, tuple(fresh()))(*fresh())
    op_samples.assert_agree(actual, expected, functools.partial(run, *op_samples.widened(fresh())))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("op", "dtype"), cases())
def test_matches_eager(op, dtype):
    samples = op_samples.samples_of(op, dtype, SAMPLES)
    if cause := refused().get((op.full_name, str(dtype))):
        with pytest.raises((tvmcast.UnsupportedOpError, CaptureError), match=CAUSES[cause]):
            compare(op, samples)
    else:
        compare(op, samples)
