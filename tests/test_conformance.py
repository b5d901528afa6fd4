"""A seeded slice of `make conformance`."""

import random

import conformance
import pytest


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "mode"), random.Random(0).sample(conformance.cases(), 150))
def test_matches_the_cpu_or_raises(name, mode):
    kind, detail = conformance.run_case(name, mode)
    assert kind not in conformance.FAULTS, detail
    assert kind != "error" or detail.startswith(("NotImplementedError", "UnsupportedOpError"))


def test_every_core_overload_is_covered_or_has_a_reason():
    assert [
        op for op, why in conformance.core_overloads_without_lowering().items() if not why
    ] == []
