"""`tvmcast.optimize`."""

from typing import TypeVar

import torch

from tvmcast.compiler.frontends.torch.policies import PrecisionLike, policy_for
from tvmcast.compiler.frontends.transformers import is_pretrained
from tvmcast.compiler.jit import placing, writes
from tvmcast.compiler.precision.choosing import Calibration, rounding_for
from tvmcast.compiler.progress import Progress
from tvmcast.optimizing.forward import Forward
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution.memory import Scratch

Module = TypeVar("Module", bound=torch.nn.Module)


def _has_products(module: torch.nn.Module) -> bool:
    """Whether it can be called, and has a matrix that is no table to look rows up in."""
    is_layer = type(module).forward is not torch.nn.Module.forward
    has_matrix = any(x.ndim > 1 for x in module.parameters())
    return is_layer and has_matrix and not isinstance(module, torch.nn.Embedding)


def optimize(
    model: Module, precision: PrecisionLike = "float32", calibration: Calibration = None
) -> Module:
    """Makes `model` compile its `forward` for its CPU or GPU as it is called, and returns it.

    It follows later changes to the model. In training mode, and for a call that needs
    gradients, PyTorch runs it.

    Args:
        model: Any Module. It keeps its class, attributes and methods.
        precision: As for `tvmcast.compile`.
        calibration: As for `tvmcast.compile`. It is done now, and again in each process.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(
            f"model: expected a Module, got {type(model).__name__}. For a pipeline, pass its "
            ".model, and for a function use tvmcast.compile"
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise ArgumentError("model: TorchScript cannot be traced; pass the Module it was made from")
    target = placing.usual_target(model.parameters())
    with Progress() as progress:
        rounding = rounding_for(model, policy_for(precision, target), calibration, progress)
    writes.own_memory((*model.parameters(), *model.buffers()))
    scratch = Scratch()
    encoders = (x for x in model.modules() if is_pretrained(x) and hasattr(x, "get_image_features"))
    parts = {id(x) for parent in encoders for x in parent.children() if _has_products(x)}
    for path, module in model.named_modules():
        # `generate` calls these directly: an encoder, its projector, or what an adapter wraps.
        if not path or is_pretrained(module) or id(module) in parts or Forward.of(module):
            Forward.install(module, rounding, path, scratch)
    return model
