"""Channel scales for a language model in the integer tiers, from tokens drawn at random.

Which channels are large follows from the weights far more than from the text, so this roughly
halves the KL divergence with no samples.
"""

import contextlib
import functools
import glob

import torch
from transformers import PreTrainedModel

from tvmcast.compiler.frontends.torch.capture.reads import Reads
from tvmcast.compiler.frontends.torch.capture.rehearsal import evaluating, in_pytorch, rehearsal
from tvmcast.compiler.frontends.transformers import inputs
from tvmcast.compiler.precision.ladders import scales_from_squares
from tvmcast.compiler.progress import Progress

_ROWS, _TOKENS = 4, 64


def measured(model: PreTrainedModel, progress: Progress) -> dict[str, tuple[float, ...]]:
    """A policy's `scales`."""
    progress.start("measuring channels")
    scales: dict[str, tuple[float, ...]] = {}

    def measure(name: str, _: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        # The first token's values are enormous, and unlike any other's.
        if args and isinstance(x := args[0], torch.Tensor) and x.shape[:-1] == ids.shape:
            squares = x[:, 1:].double().square().sum((0, 1))
            scales[f"{glob.escape(name)}:{len(squares)}"] = scales_from_squares(squares)

    shape = _ROWS, max(min(_TOKENS, inputs.limit_of(model.config) or _TOKENS), 2)
    tokens = torch.from_numpy(inputs.ordinary_tokens(model))
    ids = tokens[torch.randint(len(tokens), shape, generator=torch.Generator().manual_seed(0))]
    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if getattr(getattr(module, "weight", None), "ndim", 0) == 2:
                stack.enter_context(
                    module.register_forward_pre_hook(functools.partial(measure, name))
                )
        # A model that needs more than tokens goes without.
        with evaluating(model), rehearsal(model, {}, Reads()), contextlib.suppress(Exception):
            in_pytorch(model, input_ids=ids.to(model.device), use_cache=False)
    return scales
