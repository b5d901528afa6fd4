"""Makes "tvm" a device of PyTorch's."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tvmcast.runtime.device import (
    backend,
    collectives,
    custom_ops,
    kernels,
    memory_ops,
    module,
    optimizers,
    streams,
    trace,
)
from tvmcast.runtime.torch_compat import (
    adam,
    compilers,
    generators,
    naming,
    other_packages,
    patches,
)


def _before_step(*_: object) -> None:
    if not torch.compiler.is_compiling():
        trace.local.trace.note_step()


def _after_step(*_: object) -> None:
    if not torch.compiler.is_compiling():
        trace.local.trace.run("optimizer.step() ended")


def _backward_pass(losses: Sequence[object]) -> AbstractContextManager[None]:
    return trace.local.trace.backward_pass(losses)


def register(
    hardware: backend.Backend, name: str, identity: int, compiler: compilers.Compiler
) -> None:
    """Registers the device. `identity` points at a native function that returns its stream 0,
    and `compiler` stands in for Inductor."""
    patches.require_known_layouts()
    naming.claim_device(name, module)
    module.manual_seed(torch.initial_seed())
    backend.set_current(hardware)
    if hardware.amp_dtypes:
        torch.set_autocast_dtype(name, hardware.amp_dtypes[0])
    kernels.register()
    collectives.register()
    custom_ops.register()
    patches.apply(module, identity, memory_ops.resize_storage, _backward_pass)
    generators.allow_on_device()
    streams.serve_generic_types()
    compilers.replace_inductor(compiler)
    compilers.allow_flex_attention()
    adam.fuse_steps(optimizers.adam)
    other_packages.apply()
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
