"""Sizes that depend on values, where a trace can still know them."""

import pytest
import torch
from checks import assert_same, check, graphs_needed

import tvmcast

pytestmark = pytest.mark.usefixtures("no_grad")


class Patches(torch.nn.Linear):
    def forward(self, x, grid):
        order = torch.arange(grid[0] * grid[1]).view(grid[0], grid[1]).T.flatten()
        first = x[order]
        order += 1
        return super().forward(first[: grid[0]]) + x[order % len(x)].mean(0) * order[1]


class Filled(torch.nn.Linear):
    def forward(self, x, sizes):
        places = torch.zeros(sizes.tolist(), dtype=torch.int64)
        places[0] = x.argmax()
        return places


@pytest.mark.filterwarnings("error::tvmcast.FallbackWarning")
def test_optimize_has_a_graph_for_each_value_of_a_grid():
    model, x = tvmcast.optimize(Patches(4, 4).eval()), torch.randn(6, 4)
    tvmcast.metrics(reset=True)
    for grid in torch.tensor([[2, 3], [3, 2], [2, 3]]):
        assert_same(model(x, grid), Patches.forward(model, x, grid))
    assert graphs_needed() == 2


def test_a_write_into_what_known_sizes_gave_is_left_to_pytorch():
    model, sizes = tvmcast.optimize(Filled(1, 1).eval()), torch.tensor([2])
    with pytest.warns(tvmcast.FallbackWarning, match="a tensor that its sizes gave"):
        assert [model(x, sizes).tolist() for x in torch.eye(3)] == [[0, 0], [1, 0], [2, 0]]


def test_a_mask_selects_as_many_rows_as_they_are_added_to():
    def added(x, mask, rows):
        return x[:, mask, :] + rows

    x, mask = torch.randn(2, 2, 3, 4), torch.tensor([[True, False, True], [False, False, True]])
    compiled = check(added, x, mask, rows := torch.randn(3, 4))
    with pytest.raises(RuntimeError, match="the mask must select as many"):
        compiled(x, torch.ones_like(mask), rows)
