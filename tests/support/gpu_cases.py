"""Small models that both the GPU toolchains and the emulator are given."""

import torch
import transformers
from torch import randn


def edges(x, n):
    return (
        *(
            x.exp(),
            x.log(),
            x.tanh(),
            x.erf(),
            x.sin(),
            x.relu(),
            x.round(),
            x.half(),
            x.bfloat16(),
        ),
        *(x.double().sqrt(), x.isnan().any(), x.argmax(), x.sort().values, x.where(n > 0, -0.0)),
        *(
            n * n,
            n // 7,
            n % -3,
            -n,
            n.abs(),
            n.amax(),
            n.cumsum(0),
            n.to(torch.int8) + 100,
            n >> 3,
        ),
        x.new_zeros(4).index_add(0, n % 4, x.nan_to_num(0, 1, -1).clamp(-9, 9)),
    )


def bert():
    sizes = {"hidden_size": 72, "num_attention_heads": 3, "intermediate_size": 100}
    config = transformers.BertConfig(
        vocab_size=50, num_hidden_layers=2, initializer_range=0.1, **sizes
    )
    mask = torch.arange(67) < torch.tensor([[67], [30]])
    return transformers.BertModel(config).eval(), (torch.randint(50, (2, 67)), mask.long())


def resnet():
    config = transformers.ResNetConfig(embedding_size=10, hidden_sizes=[20, 70], depths=[1, 2])
    return transformers.ResNetModel(config).eval(), (randn(2, 3, 37, 29),)
