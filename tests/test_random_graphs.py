"""Random small graphs, which find the fusions and layouts that nobody thought to test."""

import os

import torch
from checks import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import tvmcast


def weight(*shape):
    return torch.arange(torch.Size(shape).numel()).sin().reshape(shape) / shape[1] ** 0.5


def like(y, x):
    return y if y.shape == x.shape else y.mean()


# Each takes a 3-D tensor, an earlier one, and an axis, and gives a 3-D tensor.
STEPS = {
    "add": lambda x, y, axis: x + like(y, x),
    "mul": lambda x, y, axis: x * like(y, x).tanh(),
    "maximum": lambda x, y, axis: torch.maximum(x, like(y, x)),
    "gelu": lambda x, y, axis: F.gelu(x),
    "transpose": lambda x, y, axis: x.transpose(axis, axis - 1),
    "reshape": lambda x, y, axis: x.reshape(x.shape[axis], -1, x.shape[axis - 1]),
    "slice": lambda x, y, axis: x.movedim(axis, 0)[x.shape[axis] // 3 :: 2].movedim(0, axis),
    "flip": lambda x, y, axis: x.flip(axis),
    "roll": lambda x, y, axis: x.roll(2, axis),
    "cat": lambda x, y, axis: torch.cat([x, y if y.shape == x.shape else -x], axis),
    "pad": lambda x, y, axis: F.pad(x, [0, 0] * axis + [1, 2], value=0.5),
    "expand": lambda x, y, axis: x.mean(axis, keepdim=True).expand_as(x),
    "gather": lambda x, y, axis: x.index_select(axis, torch.arange(5) * 3 % x.shape[axis]),
    "amax": lambda x, y, axis: x.amax(axis, keepdim=True),
    "center": lambda x, y, axis: x - x.mean((axis, axis - 1), keepdim=True) / 2,
    "cumsum": lambda x, y, axis: x.cumsum(axis) / 4,
    "sort": lambda x, y, axis: x.sort(axis).values,
    "softmax": lambda x, y, axis: x.softmax(axis),
    "rms_norm": lambda x, y, axis: F.rms_norm(x, x.shape[axis:], eps=0.1),
    "linear": lambda x, y, axis: F.linear(x, weight(7 + 13 * axis, x.shape[2])),
    "gram": lambda x, y, axis: x @ x.mT.sigmoid() / x.shape[2],
    "conv": lambda x, y, axis: F.conv1d(x, weight(9, x.shape[1], 3), None, axis + 1, 1),
    "depthwise": lambda x, y, axis: F.conv1d(
        x, weight(x.shape[1], 1, 3), None, 1, 1, 1, x.shape[1]
    ),
    "pool": lambda x, y, axis: F.max_pool1d(x, 3, axis + 1, 1),
    "attention": lambda x, y, axis: F.scaled_dot_product_attention(x, x.tanh(), x),
    "write": lambda x, y, axis: x.index_fill(axis, torch.tensor([0]), 2.0),
}
steps = st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 8), st.integers(0, 2))
extents = st.sampled_from([1, 2, 3, 8, 16, 17, 35])
EXAMPLES = 1000 if "TVMCAST_SWEEP" in os.environ else 60


@settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
@given(st.tuples(extents, extents, extents), st.lists(steps, min_size=3, max_size=9))
def test_matches_eager(shape, program):
    def model(x):
        values = [x]
        for name, other, axis in program:
            values.append(STEPS[name](values[-1], values[other % len(values)], axis))
        return values[-1], values[len(values) // 2]

    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    for actual, expected in zip(tvmcast.compile(model, (x,))(x), model(x)):
        assert_same(actual + 1, expected + 1, slack=5)
