"""Random small models, with views, writes and state, and random arguments to call them on."""

import math
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F


def weight(x, *shape):
    """Never zero, so that an infinity stays one whichever way a kernel sums."""
    values = (torch.arange(math.prod(shape), device=x.device) + 0.5).sin()
    return (values.reshape(shape) / max(shape[1], 1) ** 0.5).to(x.dtype)


def like(y, x):
    """`y`, or something of it that broadcasts to `x`."""
    return y if y.shape == x.shape else y.sum() / 64


def cut(x, axis, *bounds):
    return x[(slice(None),) * axis + (slice(*bounds),)]


def attend(x, y, axis):
    hidden = torch.arange(x.shape[1], device=x.device) % 3 == 1
    return (x.tanh() @ x.mT / 4).masked_fill(hidden, -math.inf).softmax(-1) @ x.sigmoid()


def image_conv(x, y, axis):
    image = x[:, None] * weight(x, 1, 48, 1, 1)
    return F.conv2d(image, weight(x, 48, 48, 3, 3), padding=1)[:, 7]


# Each takes a 3-D tensor, an earlier one, and an axis, and gives a 3-D tensor.
VALUES = {
    "add": lambda x, y, axis: x + like(y, x),
    "mul": lambda x, y, axis: x * like(y, x).tanh(),
    "maximum": lambda x, y, axis: torch.maximum(x, like(y, x)),
    "gelu": lambda x, y, axis: F.gelu(x.clamp(-9, 9)),
    "relu": lambda x, y, axis: x.relu(),
    "flip": lambda x, y, axis: x.flip(axis),
    "roll": lambda x, y, axis: x.roll(2, axis),
    "cat": lambda x, y, axis: torch.cat([x, -x], axis),
    "pad": lambda x, y, axis: F.pad(x, [0, 0] * axis + [1, 2], value=0.5),
    "reflect": lambda x, y, axis: F.pad(x, [1, 1], mode="reflect"),
    "gather": lambda x, y, axis: x.index_select(
        axis, torch.arange(5, device=x.device) * 3 % x.shape[axis]
    ),
    "amax": lambda x, y, axis: x.amax(axis, keepdim=True),
    "center": lambda x, y, axis: x - x.mean((axis, axis - 1), keepdim=True) / 2,
    "cumsum": lambda x, y, axis: x.cumsum(axis) / 4,
    "diff": lambda x, y, axis: x.diff(dim=axis),
    "sort": lambda x, y, axis: x.sort(axis).values,
    "top": lambda x, y, axis: x.topk(2, axis).values,
    "tril": lambda x, y, axis: x.tril(axis - 1),
    "softmax": lambda x, y, axis: x.softmax(axis),
    "rms_norm": lambda x, y, axis: F.rms_norm(x, x.shape[axis:], eps=0.1),
    "linear": lambda x, y, axis: F.linear(x, weight(x, 7 + 13 * axis, x.shape[2])),
    "gram": lambda x, y, axis: x @ (x.mT.sigmoid() + 1) / 8,
    "conv": lambda x, y, axis: F.conv1d(x, weight(x, 9, x.shape[1], 3), None, axis + 1, 1),
    "depthwise": lambda x, y, axis: F.conv1d(
        x, weight(x, x.shape[1], 1, 3), None, 1, 1, 1, x.shape[1]
    ),
    "transposed conv": lambda x, y, axis: F.conv_transpose1d(
        x, weight(x, x.shape[1], 2, 3), None, axis + 1
    ),
    "image conv": image_conv,
    "pool": lambda x, y, axis: F.max_pool1d(x, 3, axis + 1, 1),
    "stretch": lambda x, y, axis: F.interpolate(x, scale_factor=(0.7, 1.3, 2.1)[axis]),
    "attention": lambda x, y, axis: F.scaled_dot_product_attention(*[x.nan_to_num().tanh()] * 3),
    "masked attention": attend,
    "fill": lambda x, y, axis: x.index_fill(axis, torch.tensor([0], device=x.device), 2.0),
    "branch on a size": lambda x, y, axis: x * 2 if x.shape[axis] > 1 else x - 1,
    "size as a number": lambda x, y, axis: x / max(x.shape[axis], 1) + round(x.shape[0] / 2),
    "size as a flag": lambda x, y, axis: x * (x.shape[axis] > 2),
    "clone": lambda x, y, axis: x.clone(),
}
VIEWS = {
    "transpose": lambda x, y, axis: x.transpose(axis, axis - 1),
    "reshape": lambda x, y, axis: x.reshape(x.shape[axis], x.shape[axis - 2], x.shape[axis - 1]),
    "contiguous": lambda x, y, axis: x.contiguous(),
    "every other": lambda x, y, axis: cut(x, axis, x.shape[axis] // 3, None, 2),
    "front": lambda x, y, axis: cut(x, axis, 2),
    "rest": lambda x, y, axis: cut(x, axis, 1, None),
    "back": lambda x, y, axis: cut(x, axis, -3, None),
    "first": lambda x, y, axis: x.select(axis, 0).unsqueeze(axis),
    "chunk": lambda x, y, axis: x.chunk(2, axis)[-1],
    "squeeze": lambda x, y, axis: torch.atleast_3d(x.squeeze(axis)),
    "diagonal": lambda x, y, axis: x.diagonal(axis - 1, 1, 2)[None],
    "idle dropout": lambda x, y, axis: F.dropout(x, 0.5, training=False),
    "earlier": lambda x, y, axis: y,
}
WRITES = {
    "scale in place": lambda x, y, axis: x.mul_(0.5),
    "add in place": lambda x, y, axis: x.add_(like(y, x).tanh()),
    "relu in place": lambda x, y, axis: x.relu_(),
    "fill a part": lambda x, y, axis: (cut(x, axis, 1).fill_(3), x)[1],
    "copy to a part": lambda x, y, axis: (cut(x, axis, 1, None).copy_(cut(x, axis, -1) * 2), x)[1],
    "scatter in place": lambda x, y, axis: x.index_add_(
        axis, x.new_zeros(1).long(), x.sum(axis, True)
    ),
}


def summary(x):
    return x.nan_to_num(0, 1, -1).clamp(-2, 2).sum() / 64


def rebind(model, x):
    model.total = model.total / 2 + summary(x)
    return x + model.total[1]


def accumulate(model, x):
    before = model.window[0].clone()
    model.window[1:].add_(summary(x))
    model.window.copy_(model.window.flip(0))
    return x - before


def keep_books(model, x):
    model.calls, model.latest = model.calls + 1, x
    return x


STATE = {"rebind": rebind, "accumulate": accumulate, "keep books": keep_books}


class Step(NamedTuple):
    name: str
    other: int
    axis: int


class Program(nn.Module):
    def __init__(self, steps, noise=None):
        """With `noise`, a generator, each value is a little off, as by another rounding."""
        super().__init__()
        self.steps, self.noise, self.calls, self.latest = steps, noise, 0, None
        self.register_buffer("total", torch.ones(2))
        self.register_buffer("window", torch.arange(3.0))
        self.eval()

    def forward(self, x, y):
        values = [y, x]
        for name, other, axis in self.steps:
            if name in STATE:
                values.append(STATE[name](self, values[-1]))
            else:
                values.append(ALL[name](values[-1], values[other % len(values)], axis))
            if self.noise and name not in VIEWS:
                values[-1].mul_(1 + 1e-6 * torch.randn(values[-1].shape, generator=self.noise))
        return values[-1] + 0, values[len(values) // 2] + 0


ALL = VALUES | VIEWS | WRITES


def draw_steps(chance):
    families = chance.choices(
        [VALUES, VIEWS, WRITES, STATE], [5, 3, 1.5, 0.7], k=chance.randint(2, 8)
    )
    return [
        Step(chance.choice(sorted(f)), chance.randrange(9), chance.randrange(3)) for f in families
    ]


LAYOUTS = {
    "dense": lambda memory, a, b, c: memory[: a * b * c].view(a, b, c),
    "offset": lambda memory, a, b, c: memory[3 : 3 + a * b * c].view(a, b, c),
    "permuted": lambda memory, a, b, c: memory[: a * b * c].view(c, a, b).permute(1, 2, 0),
    "every other": lambda memory, a, b, c: memory[: 2 * a * b * c].view(a, b, 2 * c)[..., ::2],
    "padded": lambda memory, a, b, c: memory[: a * (b + 1) * c].view(a, b + 1, c)[:, 1:],
}
ODD_VALUES = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf, "outlier": 1e6}


class Call(NamedTuple):
    shape: tuple[int, int, int]
    layouts: tuple[str, str]
    shares_memory: bool
    odd: str | None
    seed: int

    def arguments(self, dtype=torch.float32, device="cpu", noise=None):
        """The two arguments, and the memory behind them."""
        generator = torch.Generator().manual_seed(self.seed)
        count = math.prod(self.shape)
        memory = torch.randn(2, 2 * count + self.shape[0] * self.shape[2] + 3, generator=generator)
        if self.odd:
            memory[0, torch.randint(count + 1, (2,), generator=generator)] = ODD_VALUES[self.odd]
        memory = memory.to(dtype)
        if noise:
            memory *= 1 + 1e-6 * torch.randn(memory.shape, generator=noise)
        memories = [row.clone().to(device) for row in memory[: 2 - self.shares_memory]]
        views = (LAYOUTS[name](each, *self.shape) for name, each in zip(self.layouts, memories * 2))
        return tuple(views), memories


def draw_call(chance, shape, usual_layouts):
    layouts = (
        usual_layouts if chance.random() < 0.6 else tuple(chance.choices(sorted(LAYOUTS), k=2))
    )
    odd = chance.choice(sorted(ODD_VALUES)) if chance.random() < 0.35 else None
    return Call(shape, layouts, chance.random() < 0.08, odd, chance.randrange(1 << 30))
