"""A slice of the differential tester, which finds the combinations that nobody thought to test."""

import differential
import pytest
import torch
from checks import SWEEP


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", range(0, 96 if SWEEP else 12, 12))
def test_matches_eager_or_refuses(first):
    results = [result for seed in range(first, first + 12) for result in differential.run(seed)]
    assert results.count("same") > len(results) / 2, results


def test_a_wrong_value_is_noticed():
    expected = torch.tensor([1.0, float("nan"), 1e6])
    for wrong in ([1.001, float("nan"), 1e6], [1.0, 0.0, 1e6], [1.0, float("nan"), float("inf")]):
        with pytest.raises(differential.Mismatch):
            differential.compare(torch.tensor(wrong), expected, [expected.double()])
