"""Models that reach the plain form of each op, at the values where meanings differ."""

import math

import models
import torch
import transformers
from checks import in_sweep
from schedule_cases import CASES
from schedule_cases import build as build_scheduled
from torch import randn
from torch.nn import functional as F

_EDGES = [0.0, -0.0, 1e-6, -0.5, 0.5, 1.0, -1.0, 1.5, 2.5, -7.3, 30.0, -100.0, math.inf, -math.inf]
_UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp expm1 floor lgamma log
    log10 log1p log2 neg round sigmoid sin sinh sqrt tan tanh trunc relu sign"""
_BINARY = "add sub mul div atan2 copysign hypot nextafter fmod pow maximum minimum"
_COMPARISONS = "eq ne lt le gt ge"


def _each(names, *operands):
    return [getattr(torch, name)(*operands) for name in names.split()]


def floats():
    def model(x, y):
        negated = [~each for each in _each(_COMPARISONS, x, y)]
        others = (
            x * 12582912.0 == 12582912.0,
            x.double() / 3,
            x * 0,
            x / 0,
            x != x,
            x.bool(),
            x.bfloat16(),
            F.gelu(x.clamp(-50, 50)),
        )
        others += x.copysign(torch.tensor(-0.0)), x.nextafter(torch.tensor(0.3))
        return _each(_UNARY, x), _each(f"{_BINARY} {_COMPARISONS}", x, y), negated, others

    x = torch.tensor([*_EDGES, math.nan])
    return model, x[:, None], x


def integers():
    def model(x, y):
        divided = x // (y | 1), x % (y | 1), x.fmod(y | 1), x ** (y.abs() % 5), x << y, x >> y
        small = x.to(torch.int8) * 77, -x.to(torch.uint8), (x > 0) ^ (y > 0), ~x & y
        return _each("add mul maximum lt", x, y), divided, small, (x + y).prod(0), (x > y).any(0)

    x = torch.tensor([0, 1, -1, 7, -8, 63, 64, 1000])
    return model, x[:, None], x


def folds():
    def model(x):
        ranked = x.sort(dim=1, stable=True), x.sort(dim=0, descending=True, stable=True)
        return x.amax(1), x.amin(0), x.argmax(1), x.softmax(1), list(map(tuple, ranked))

    nan, inf = math.nan, math.inf
    return model, torch.tensor([[1, nan, inf, 1], [-inf] * 4, [2, 3, 4, -inf], [2, 0, nan, nan]])


def placing():
    def model(x, y):
        ids = (x[0] * 9).long() % 5
        joined = torch.cat([x, F.pad(y, (1, 0), value=2.0), x.flip(0)])
        return joined.unfold(0, 3, 2), x[ids], x.index_add(0, ids, x[ids] * 2), x.cumsum(1)

    return model, randn(5, 7), randn(2, 6)


OWN = {each.__name__: each for each in (floats, integers, folds, placing)}
_QUICK = (
    "grouped",
    "average pool",
    "shared heads",
    "gru",
    "a decay for each key",
    "triangular systems",
)
# Each takes many seconds with no schedule.
_LARGE = ("deep linear", "interleaved heads")
NAMES = [*OWN, *(x if x in _QUICK else in_sweep(x) for x in CASES if x not in _LARGE)]


def build(name):
    return OWN[name]() if name in OWN else build_scheduled(name)


def minilm(download):
    model = download(models.pretrained, transformers.AutoModel, models.MINILM)
    return model, tuple(models.tokens(models.MINILM, 16))


def resnet18(_):
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    )
    return transformers.ResNetModel(config).eval(), (randn(1, 3, 224, 224),)
