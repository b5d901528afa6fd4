"""One build serves every size that it was asked to."""

import pytest
import torch
from checks import assert_same, in_sweep
from models import LlamaBlock, UNet
from torch import nn, randn
from torch.export import Dim

import tvmcast
from tvmcast.runtime.errors import TvmcastError

N, L = Dim("n"), Dim("l")
FREE = Dim.DYNAMIC
CASES = {
    "transformer": (
        lambda: nn.TransformerEncoderLayer(32, 4, 70, batch_first=True),
        {0: N, 1: L},
        [(1, 1, 32), (3, 2, 32), (2, 17, 32), (1, 130, 32), (0, 4, 32)],
    ),
    "llama": (lambda: LlamaBlock(64, 4), {0: N, 1: L}, [(2, 5, 64), (1, 1, 64), (3, 67, 64)]),
    "unet": (
        lambda: UNet(4),
        {0: N, 2: 4 * Dim("h", min=2, max=64), 3: 4 * Dim("w", min=2, max=64)},
        [(2, 3, 16, 16), (1, 3, 8, 28), (3, 3, 36, 12)],
    ),
    "speech": (
        lambda: nn.Sequential(nn.Conv1d(2, 9, 5, 2), nn.Conv1d(9, 9, 3, groups=9), nn.Softmax(2)),
        {0: FREE, 2: FREE},
        [(2, 2, 40), (1, 2, 13), (3, 2, 333)],
    ),
    "lstm": (lambda: nn.LSTM(5, 7), {1: N}, [(4, 3, 5), (4, 1, 5), (4, 19, 5)]),
}


@pytest.mark.parametrize("case", [in_sweep(x) if x == "unet" else x for x in CASES])
def test_matches_eager_at_every_size(case):
    make, dims, shapes = CASES[case]
    model = make().eval()
    compiled = tvmcast.compile(model, (randn(shapes[0]),), dynamic_shapes=(dims,))
    for x in map(randn, shapes):
        assert_same(compiled(x), model(x), slack=3)


def test_sizes_as_values():
    def model(x):
        count = x.shape[0]
        return x.sum() / count, torch.arange(count) * 2, x[-1], x[1:], x.flip(0), x * count**0.5

    compiled = tvmcast.compile(model, (randn(5),), dynamic_shapes={"x": {0: FREE}})
    for x in map(randn, (3, 64, 1000)):
        assert_same(compiled(x), model(x))


def test_ranges_and_shared_sizes_are_checked():
    size = {0: Dim("n", min=3, max=8)}
    compiled = tvmcast.compile(
        lambda a, b: a + b, (randn(4), randn(4)), dynamic_shapes=(size, size)
    )
    for a, b, message in [(9, 9, "at most 8"), (2, 2, "at least 3"), (4, 5, "argument 'b'")]:
        with pytest.raises(tvmcast.TvmcastError, match=message):
            compiled(randn(a), randn(b))


def test_a_branch_on_a_size_is_never_taken_wrongly():
    def model(x):
        return x + 1 if x.shape[0] % 3 == 0 else x - 1

    compiled = tvmcast.compile(model, (randn(6),), dynamic_shapes=({0: FREE},))
    assert_same(compiled(torch.zeros(9)), torch.ones(9))
    with pytest.raises(tvmcast.TvmcastError, match="traced for sizes"):
        compiled(randn(4))


@pytest.mark.parametrize("model", [lambda x: x[3], lambda x: x[-3], lambda x: x.amax(0)])
def test_a_size_that_eager_refuses_is_refused(model):
    compiled = tvmcast.compile(model, (randn(6),), dynamic_shapes=({0: FREE},))
    with pytest.raises((tvmcast.TvmcastError, IndexError)):
        compiled(randn(0))


def test_levels_of_a_pyramid_meet_at_any_even_size():
    def pyramid(x):
        fine = torch.nn.functional.max_pool2d(torch.nn.functional.avg_pool2d(x, 3, 2, 1), 2)
        coarse = torch.nn.functional.max_pool2d(fine, 2)
        return fine + torch.nn.functional.interpolate(coarse, scale_factor=2)

    sides = dict.fromkeys((2, 3), torch.export.Dim.AUTO)
    compiled = tvmcast.compile(pyramid, (torch.randn(1, 2, 16, 32),), dynamic_shapes=(sides,))
    for x in (torch.randn(1, 2, 16, 32), torch.randn(1, 2, 40, 24)):
        assert_same(compiled(x), pyramid(x))


def test_a_branch_on_a_feature_maps_area_is_checked_on_each_call():
    def model(x):
        pooled = torch.nn.functional.avg_pool2d(x, 2).flatten(2)
        return pooled + 1 if pooled.shape[2] > 20 else pooled - 1

    dims = ({2: Dim.AUTO, 3: Dim.AUTO},)
    compiled = tvmcast.compile(model, (torch.randn(1, 2, 12, 10),), dynamic_shapes=dims)
    for x in (torch.randn(1, 2, 7, 15), torch.randn(1, 2, 20, 9)):
        assert_same(compiled(x), model(x))
    with pytest.raises(TvmcastError, match="> 20"):
        compiled(torch.randn(1, 2, 9, 11))
