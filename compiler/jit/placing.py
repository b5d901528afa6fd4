"""Finds the target for a live model from where its tensors are."""

from collections.abc import Iterable

import torch

from tvmcast.compiler.backends import targets
from tvmcast.compiler.backends.cpu import host
from tvmcast.compiler.backends.target import Target
from tvmcast.compiler.jit.kinds import ForPyTorch
from tvmcast.runtime.errors import TargetError
from tvmcast.runtime.execution.arrays import gpu_holding
from tvmcast.runtime.execution.gpu import driver
from tvmcast.runtime.policy import Policy


def usual_target(tensors: Iterable[torch.Tensor]) -> Target:
    """The one whose policy a named precision means."""
    return targets.resolve(driver.pytorch_kind()) if any(x.is_cuda for x in tensors) else host()


def one_on_gpu(tensors: Iterable[torch.Tensor]) -> torch.Tensor | None:
    """Raises unless all are on the CPU or on one GPU."""
    away = {x.device: x for x in tensors if not x.is_cpu}
    if len(away) > 1 or not all(x.is_cuda for x in away.values()):
        places = " and ".join(sorted(map(str, away)))
        raise ForPyTorch(f"the model is on {places}, and not on the CPU or on one GPU")
    return next(iter(away.values()), None)


def target_for(tensors: Iterable[torch.Tensor], policy: Policy | None) -> Target:
    if (tensor := one_on_gpu(tensors)) is None:
        return host()
    try:
        gpu = gpu_holding(tensor)
        name = f"{gpu.kind}:{gpu.architecture}"
        target = targets.resolve(name if name in targets.names() else gpu.kind)
        target.require_runnable()
        target.require_dtype(policy.dtype if policy else "float32")
    except TargetError as error:
        raise ForPyTorch(str(error)) from None
    if advice := target.missing_tools():
        raise ForPyTorch(f"it cannot be built for {target.name}: {advice}")
    return target
