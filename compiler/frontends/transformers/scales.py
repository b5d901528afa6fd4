"""Channel scales for a language model in the integer tiers, from tokens drawn at random.

Which channels are large follows from the weights far more than from the text, so this roughly
halves the KL divergence with no samples.
"""

import contextlib
import dataclasses
import functools

import torch
from transformers import PreTrainedModel

from tvmcast.compiler.frontends.torch.capture.rehearsal import in_pytorch
from tvmcast.compiler.frontends.transformers.inputs import limit_of
from tvmcast.compiler.precision.ladders import scales_from_squares
from tvmcast.passes.ir.graph import Graph
from tvmcast.runtime.policy import Policy

_ROWS, _TOKENS = 4, 64


def with_scales(policy: Policy, model: PreTrainedModel, graph: Graph) -> Policy:
    table, modules = model.get_input_embeddings().weight, dict(model.named_modules())
    products = {node.origin.module: node.origin for node in graph.nodes() if node.op == "matmul"}
    scales: dict[str, tuple[float, ...]] = {}

    def measure(pattern: str, _: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        # The first token's values are enormous, and unlike any other's.
        if args and args[0].shape[:-1] == ids.shape:
            scales[pattern] = scales_from_squares(args[0][:, 1:].double().square().sum((0, 1)))

    shape = _ROWS, max(min(_TOKENS, limit_of(model.config) or _TOKENS), 2)
    ids = torch.randint(len(table), shape, generator=torch.Generator().manual_seed(0))
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for path, origin in products.items():
            weight = getattr(modules.get(path), "weight", None)
            # Scaling a tied weight would store it twice.
            if origin.op in ("linear", "addmm") and weight is not None and weight is not table:
                hook = functools.partial(measure, origin.pattern)
                hooks.enter_context(modules[path].register_forward_pre_hook(hook))
        in_pytorch(model, input_ids=ids, use_cache=False)
    return dataclasses.replace(policy, scales=scales)
