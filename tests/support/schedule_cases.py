"""A small model for each schedule rule, at sizes that do not divide its tiles."""

import functools

import torch
from torch import nn, randn
from torch.nn import functional as F

from tvmcast.compiler.frontends.torch.lowering.scans import linear_recurrence


def attention(**options):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **options)


class Tied(nn.Embedding):
    def forward(self, x):
        return F.linear(super().forward((x * 1000).long() % self.num_embeddings), self.weight)


def recurrence(steps, keys, values, decays=(1, 1), *, delta=False, keys_last=False, rates=False):
    """Four heads in two groups. `decays` has the sizes of one step's decay."""

    def run(state, query, key, value, gain, decay, rate):
        key, rate = F.normalize(key, dim=-1), rate.abs() if rates else None
        operands = state, query, key, value, gain.sigmoid(), -decay.abs() / 4, rate
        return linear_recurrence(*operands, delta, keys_last)

    state = (2, 4, values, keys) if keys_last else (2, 4, keys, values)
    ends = (2, keys), (2, keys), (4, values), (4, decays[1]), (4, *decays)
    return lambda: run, state, *((2, steps, *end) for end in ends), (4, keys, values)


def solve_triangular(a, b):
    solve = functools.partial(torch.linalg.solve_triangular, a / 9 + 2 * torch.eye(9))
    return solve(b, upper=False, unitriangular=True), solve(b.mT, upper=False, left=False)


CASES = {
    "linear": (lambda: nn.Sequential(nn.Linear(67, 131), nn.GELU()), (3, 13, 67)),
    "deep linear": (lambda: nn.Linear(5003, 70), (301, 5003)),
    "matrix-vector": (lambda: nn.Linear(259, 1001), (1, 259)),
    "streamed rows": (lambda: nn.Sequential(nn.Linear(1031, 75), nn.Tanh()), (3, 1031)),
    "grouped panels": (lambda: nn.Sequential(nn.Linear(19, 187), nn.GELU()), (1021, 19)),
    "side by side": (lambda: lambda x: (x.tanh(), x.softmax(1), x[:, :59].exp()), (5, 2107)),
    "bands": (lambda: lambda a, b: (a @ b, b.sum(0)), (9, 304), (304, 471)),
    "one column": (lambda: nn.Linear(259, 1), (33, 259)),
    "batched matmul": (lambda: torch.matmul, (2, 1, 19, 33), (3, 33, 21)),
    "transposed matmul": (lambda: lambda a, b: a.t() @ b.t(), (45, 70), (37, 45)),
    "conv1d": (lambda: nn.Conv1d(5, 19, 5, stride=3, dilation=2, padding=4), (2, 5, 77)),
    "conv2d": (lambda: nn.Conv2d(7, 35, (3, 2), stride=(2, 1), padding=1), (2, 7, 15, 13)),
    "winograd": (lambda: nn.Conv2d(50, 51, 3, padding=(1, 0)), (2, 50, 9, 13)),
    "large winograd tiles": (
        lambda: nn.Sequential(nn.Conv2d(35, 37, 3, padding=(2, 1)), nn.GELU()),
        (2, 35, 17, 22),
    ),
    "transposition": (lambda: lambda x: (x.permute(2, 0, 1).exp(), x.mT.half()), (3, 37, 45)),
    "computed filters": (
        lambda: lambda x, w: F.conv_transpose2d(F.conv2d(x, w, stride=2), w, dilation=2),
        (1, 192, 7, 6),
        (192, 192, 3, 2),
    ),
    "rows in parts": (
        lambda: lambda x: (x.flip(2), x.roll(5, 2), F.pad(x, (3, 1, 2, 0), "reflect")),
        (3, 5, 53),
    ),
    "scatter by rows": (
        lambda: (
            lambda x: x.scatter_add(1, (x * 99).long() % 7, x).index_add(0, x[:, 0].gt(0).long(), x)
        ),
        (67, 1203),
    ),
    "conv3d": (lambda: nn.Conv3d(3, 5, 3, padding="same"), (1, 3, 5, 6, 7)),
    "grouped": (lambda: nn.Conv2d(12, 18, 3, groups=3, dilation=2), (1, 12, 11, 11)),
    "depthwise": (lambda: nn.Conv2d(21, 21, 5, 2, 2, groups=21), (2, 21, 19, 23)),
    "large depthwise": (lambda: nn.Conv2d(43, 43, 3, 2, 1, groups=43), (1, 43, 67, 71)),
    "transposed": (lambda: nn.ConvTranspose2d(6, 10, 3, 2, 1, 1, groups=2), (1, 6, 7, 5)),
    "dilated transposed": (
        lambda: nn.ConvTranspose2d(3, 5, (4, 2), (4, 3), 2, 1, 1, True, (2, 5)),
        (2, 3, 7, 5),
    ),
    "max pool": (lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True), (2, 19, 14, 17)),
    "average pool": (lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False), (2, 19, 14, 17)),
    "softmax": (lambda: lambda x: (x.softmax(-1), x.log_softmax(1)), (3, 21, 77)),
    "norms": (lambda: nn.Sequential(nn.GroupNorm(3, 9), nn.LayerNorm(37)), (2, 9, 37)),
    "reductions": (lambda: lambda x: (x.sum(), x.amax((0, 2)), x.var(1)), (7, 130, 35)),
    "attention": (attention, (2, 3, 37, 20), (2, 3, 301, 20), (2, 3, 301, 9)),
    "causal attention": (lambda: attention(is_causal=True), *[(1, 2, 150, 16)] * 3),
    "shared heads": (lambda: attention(enable_gqa=True), (1, 4, 9, 8), *[(1, 2, 9, 8)] * 2),
    "one query": (
        lambda: attention(enable_gqa=True),
        (2, 6, 1, 20),
        (2, 2, 531, 20),
        (2, 2, 531, 9),
    ),
    "two causal queries": (
        lambda: attention(is_causal=True),
        (1, 2, 2, 150),
        *[(1, 2, 5, 150)] * 2,
    ),
    "tied table": (lambda: Tied(1003, 70), (2, 3)),
    "interleaved heads": (
        lambda: lambda x: attention()(*x.transpose(1, 3).unbind(2)).transpose(1, 2) + 1,
        (13, 67, 3, 5, 33),
    ),
    "lstm": (lambda: nn.LSTM(5, 19, 2, bidirectional=True), (6, 11, 5)),
    "gru": (lambda: nn.GRU(5, 19), (6, 3, 5)),
    "scan in chunks": recurrence(19, 21, 37, keys_last=True),
    "delta rule in chunks": recurrence(19, 131, 150, delta=True),
    "a scan of half a strip": recurrence(6, 8, 16, keys_last=True),
    "the delta rule on a strip and a half": recurrence(6, 8, 48, delta=True),
    "one step of a scan": recurrence(1, 37, 6, keys_last=True),
    "one step of the delta rule": recurrence(1, 21, 48, delta=True),
    "a decay for each key": recurrence(5, 7, 21, (7, 1), delta=True),
    "a decay for each element": recurrence(5, 7, 21, (1, 21), keys_last=True, rates=True),
    "triangular systems": (lambda: solve_triangular, (3, 9, 9), (2, 1, 9, 21)),
    "short steps": (
        lambda: lambda x, y: x[:, 1::2] * y[:, 3::4] + y[:, :225:3],
        (3, 150),
        (3, 300),
    ),
    "generic": (lambda: lambda x: x.permute(2, 0, 1).flip(1).cumsum(2).topk(3), (5, 17, 33)),
}


def build(case):
    make, *shapes = CASES[case]
    return make(), *map(randn, shapes)
