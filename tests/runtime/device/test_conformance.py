"""A seeded slice of `make conformance`."""

import random

import conformance
import op_samples
import pytest
import torch
from checks import SWEEP

import tvmcast

RAISES = {
    "sparse.mm.reduce": "UnsupportedOpError: aten._sparse_mm_reduce_impl.default: the device has",
    "sparse.sampled_addmm": "UnsupportedOpError: aten.sparse_sampled_addmm.default: the device has",
    "to_sparse": "UnsupportedOpError: aten._to_sparse.default: the tvm device holds only dense",
}
"""The only entries that may raise on the device, and how."""
CASES = random.Random(0).sample(conformance.cases(), 50)
CASES += [case for case in conformance.cases() if case[0] in RAISES and case not in CASES]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "mode"), CASES)
def test_matches_the_cpu_or_raises(name, mode):
    kind, detail = conformance.run_case(name, mode)
    if name in RAISES:
        assert kind == "error" and detail.startswith(RAISES[name]), detail
    elif name.startswith("jiterator"):
        # They need CUDA, so the CPU has no answer to compare with.
        assert kind == "no sample"
    else:
        assert kind in ("native", "fallback"), detail


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(16 if SWEEP else 1))
def test_native_entries_stay_native(part, device):
    """No sample raises or falls back when recorded. `make conformance` writes the list."""
    fallbacks = {}
    for name in conformance.NATIVE.read_text().split()[part::16]:
        tvmcast.metrics(reset=True)
        op = conformance.ENTRIES[name]
        for sample in op_samples.samples_of(op, torch.float32, conformance.SAMPLES):
            op_samples.call(op, conformance.moved(op, sample, str(device)))
        fallbacks |= {name: found} if (found := tvmcast.metrics().fallbacks) else {}
    assert fallbacks == {}


def test_every_core_overload_is_covered_or_has_a_reason():
    assert [
        op for op, why in conformance.core_overloads_without_lowering().items() if not why
    ] == []
