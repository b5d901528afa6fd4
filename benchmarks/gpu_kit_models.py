"""The seeded models of the GPU kit. They need only PyTorch. `small` ones suit an emulator."""

import itertools

import torch
from torch import nn

FLOATS = ("float32", "float16", "bfloat16")


def encoder(small: bool) -> tuple[nn.Module, torch.Tensor]:
    width, depth, shape = (24, 1, (2, 9)) if small else (768, 4, (8, 128))
    layers = (
        nn.TransformerEncoderLayer(width, 12, 4 * width, activation="gelu", batch_first=True)
        for _ in range(depth)
    )
    return nn.Sequential(*layers), torch.randn(*shape, width)


def convolutions(small: bool) -> tuple[nn.Module, torch.Tensor]:
    widths, shape = ((3, 9), (2, 3, 9, 9)) if small else ((3, 64, 128, 256, 512), (8, 3, 224, 224))
    layers = [
        layer
        for inputs, outputs in zip(widths, widths[1:])  # noqa: RUF007
        for layer in (
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
    ]
    return nn.Sequential(*layers), torch.randn(shape)


def matmul(small: bool) -> tuple[nn.Module, torch.Tensor]:
    """Eager's is cuBLAS."""
    size = 24 if small else 4096
    return nn.Linear(size, size, bias=False), torch.randn(size, size)


class Attention(nn.Module):
    """On [query, key or value, batch, length, heads, features]."""

    def __init__(self, queries: int | None) -> None:
        super().__init__()
        self.queries = queries

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = x.transpose(2, 3).unbind()
        query, is_causal = query[:, :, : self.queries], self.queries is None
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=is_causal)
        return mixed.transpose(1, 2)


def attention(small: bool) -> tuple[nn.Module, torch.Tensor]:
    return Attention(None), torch.randn((3, 1, 9, 2, 8) if small else (3, 4, 2048, 16, 128))


def token_step(small: bool) -> tuple[nn.Module, torch.Tensor]:
    """One query over a cache, and then a feed-forward block."""
    length, heads, features = (9, 2, 8) if small else (2048, 32, 64)
    width = heads * features
    block = nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width)
    model = nn.Sequential(Attention(1), nn.Flatten(2), *block)
    return model, torch.randn(3, 1, length, heads, features)


def one_row(small: bool) -> tuple[nn.Module, torch.Tensor]:
    """Its weight is far larger than a GPU's cache, so it runs at the speed of memory."""
    depth = 24 if small else 8192
    return nn.Linear(depth, 2 * depth, bias=False), torch.randn(1, depth)


class Gradients(nn.Module):
    """A model's forward and backward pass, to its gradients in one vector."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        def loss(weights: dict[str, torch.Tensor]) -> torch.Tensor:
            y = torch.func.functional_call(self.model, weights, (x,))
            return nn.functional.mse_loss(y.float(), x.float(), reduction="sum") / x.shape[-1]

        gradients = torch.func.grad(loss)(dict(self.model.named_parameters()))
        return torch.cat([each.flatten() for each in gradients.values()])


def training_step(small: bool) -> tuple[nn.Module, torch.Tensor]:
    width, rows = (24, 9) if small else (1024, 2048)
    layers = (
        nn.Linear(width, 4 * width),
        nn.GELU(),
        nn.Linear(4 * width, width),
        nn.LayerNorm(width),
    )
    return Gradients(nn.Sequential(*layers)), torch.randn(rows, width)


def constants(small: bool) -> tuple[nn.Module, torch.Tensor]:
    """A lookup and an encoder's layer, whose weights are stored in the artifact."""
    width, shape = (32, (2, 9)) if small else (256, (16, 128))
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(100, width), layer), torch.randint(100, shape)


WITH_WEIGHTS_AS_INPUTS = (
    encoder,
    convolutions,
    matmul,
    attention,
    token_step,
    one_row,
    training_step,
)
MODELS = {x.__name__: x for x in (*WITH_WEIGHTS_AS_INPUTS, constants)}


def cases(small: bool) -> list[tuple[str, str]]:
    """Each model in each precision, or if `small` in one."""
    names, tiers = [x.__name__ for x in WITH_WEIGHTS_AS_INPUTS], (*FLOATS, "int8", "int4")
    pairs = zip(names, itertools.cycle(FLOATS)) if small else itertools.product(names, FLOATS)
    stored = [("constants", tier) for tier in (tiers[3:] if small else tiers)]
    generators = [("generator", tier) for tier in ("float16", "int4")[: 2 - small]]
    return [*pairs, *stored, *generators, ("threads", "float32")]


def seeded(name: str, small: bool) -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    model, x = MODELS[name](small)
    return model.eval(), x
