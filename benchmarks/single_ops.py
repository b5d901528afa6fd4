"""Single ops against eager, at the sizes that models give them."""

import argparse
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import results
import timing
import torch
from torch.nn import functional as F

import tvmcast

ROUNDS, BURST_SECONDS = 5, 0.04
Op = tuple[Callable[..., Any], tuple[torch.Tensor, ...]]
UNARY = (
    "abs atan ceil cos erf erfc exp exp2 expm1 neg relu round sigmoid sign sin sinh cosh tan tanh"
)
OF_FRACTIONS = "acos asin atanh lgamma log log10 log1p log2 logit reciprocal rsqrt sqrt"
ACTIVATIONS = "elu gelu hardswish leaky_relu logsigmoid mish silu softplus glu"
BINARY = "add atan2 div fmod hypot logaddexp lt maximum mul pow remainder"
ALONG_AN_AXIS = (
    "amax argmax cummax cumprod cumsum log_softmax logsumexp max mean median prod "
    "softmax sort sum var"
)


def cases() -> dict[str, Op]:
    torch.manual_seed(0)
    tokens, fractions = torch.randn(2048, 768), torch.rand(2048, 768) * 0.98 + 0.01
    images, logits, table = (torch.randn(x) for x in ((8, 64, 56, 56), (32, 32000), (30000, 768)))
    heads, rows, places = (
        torch.randn(2, 12, 256, 64),
        torch.randint(2048, (2048,)),
        torch.randint(768, (2048, 768)),
    )
    grid, patches = torch.rand(8, 56, 56, 2) * 2 - 1, torch.randn(4, 32 * 9, 56 * 56)
    scale, mask = torch.rand(768), tokens > 0
    on_tokens = {
        "sum, all": torch.sum,
        "norm": lambda x: torch.linalg.vector_norm(x, dim=1),
        "kthvalue": lambda x: x.kthvalue(100),
        "topk, 8 of 768": lambda x: x.topk(8),
        "layer_norm": lambda x: F.layer_norm(x, [768], scale, scale),
        "rms_norm": lambda x: F.rms_norm(x, [768], scale),
        "transpose": lambda x: x.t().contiguous(),
        "cat": lambda x: torch.cat([x, x], 1),
        "stack": lambda x: torch.stack([x, x], -1),
        "flip": lambda x: x.flip(1),
        "roll": lambda x: x.roll(5, 1),
        "tril": torch.tril,
        "repeat_interleave": lambda x: x.repeat_interleave(2, 1),
        "to bfloat16": torch.Tensor.bfloat16,
        "to int64": torch.Tensor.long,
    }
    on_logits = {
        "topk, 50 of 32,000": lambda x: x.topk(50),
        "sort, 32,000": lambda x: x.sort(descending=True),
        "softmax, 32,000": lambda x: x.softmax(1),
        "cumsum, 32,000": lambda x: x.cumsum(1),
        "argmax, all": torch.argmax,
        "median, all": torch.median,
    }
    on_images = {
        "max_pool2d": lambda x: F.max_pool2d(x, 3, 2, 1),
        "avg_pool2d": lambda x: F.avg_pool2d(x, 2),
        "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 5),
        "group_norm": lambda x: F.group_norm(x, 8),
        "instance_norm": F.instance_norm,
        "pad, constant": lambda x: F.pad(x, [1] * 4),
        "pad, reflect": lambda x: F.pad(x, [1] * 4, "reflect"),
        "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
        "unfold": lambda x: F.unfold(x, 3, padding=1),
        **{
            f"interpolate, {mode}": lambda x, mode=mode: F.interpolate(x, 80, mode=mode)
            for mode in ("nearest", "bilinear", "bicubic")
        },
        "conv2d, 3x3": torch.nn.Conv2d(64, 64, 3, padding=1),
        "conv2d, 1x1": torch.nn.Conv2d(64, 256, 1),
        "conv2d, depthwise": torch.nn.Conv2d(64, 64, 3, padding=1, groups=64),
        "conv_transpose2d": torch.nn.ConvTranspose2d(64, 32, 4, 2, 1),
        "batch_norm": torch.nn.BatchNorm2d(64),
    }
    return {
        **{name: (getattr(torch, name), (tokens,)) for name in UNARY.split()},
        **{name: (getattr(torch, name), (fractions,)) for name in OF_FRACTIONS.split()},
        **{name: (getattr(F, name), (tokens,)) for name in ACTIVATIONS.split()},
        **{name: (getattr(torch, name), (fractions, tokens)) for name in BINARY.split()},
        **{
            f"{name}, axis {axis}": (partial(getattr(torch, name), dim=axis), (tokens,))
            for name in ALONG_AN_AXIS.split()
            for axis in (0, 1)
        },
        **{name: (op, (tokens,)) for name, op in on_tokens.items()},
        **{name: (op, (logits,)) for name, op in on_logits.items()},
        **{name: (op, (images,)) for name, op in on_images.items()},
        "where": (torch.where, (mask, tokens, fractions)),
        "embedding": (F.embedding, (rows, table)),
        "index_select": (lambda x, at: x.index_select(1, at), (tokens, places[0])),
        "gather": (lambda x, at: x.gather(1, at), (tokens, places)),
        "scatter_add": (lambda x, at: x.scatter_add(1, at, x), (tokens, places)),
        "index_add": (lambda x, at: x.index_add(0, at, x), (tokens, rows)),
        "searchsorted": (torch.searchsorted, (scale.sort().values, fractions)),
        "cross_entropy": (F.cross_entropy, (tokens, places[:, 0].contiguous())),
        "linear": (torch.nn.Linear(768, 768), (tokens,)),
        "matmul": (lambda x, y: x @ y.t(), (tokens, fractions)),
        "bmm": (lambda x: x @ x.mT, (heads,)),
        "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), (heads,)),
        "grid_sample": (lambda x, at: F.grid_sample(x, at, align_corners=False), (images, grid)),
        "fold": (lambda x: F.fold(x, 56, 3, padding=1), (patches,)),
    }


class Single(torch.nn.Module):
    def __init__(self, op: Callable[..., Any]) -> None:
        super().__init__()
        self.op = op

    def forward(self, *args: torch.Tensor) -> Any:
        return self.op(*args)


def measure(op: Callable[..., Any], args: tuple[torch.Tensor, ...]) -> dict[str, float]:
    compiled = tvmcast.compile(Single(op).eval(), args)
    ours, eager = compiled(*args), op(*args)
    # Positions may differ between equal values, so only the first result is compared.
    first = (x[0] if isinstance(x, tuple) else x for x in (ours, eager))
    torch.testing.assert_close(*first, rtol=1e-4, atol=1e-3)
    times = timing.in_turns([lambda: compiled(*args), lambda: op(*args)], ROUNDS, BURST_SECONDS)
    return {
        "milliseconds": 1e3 * statistics.median(times[0]),
        "speedup": timing.ratio(*times[::-1]),
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="only the cases whose names start so")
    prefixes = tuple(parser.parse_args().ops or [""])
    warnings.simplefilter("ignore")
    for name, case in cases().items():
        if name.startswith(prefixes):
            results.record("ops", name, measure(*case))


if __name__ == "__main__":
    main()
