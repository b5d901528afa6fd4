"""`tvmcast.compile`."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
import tvm

from tvmcast._model import CompiledModel
from tvmcast._program import Program
from tvmcast._progress import ProgressBar
from tvmcast.compiler import targets
from tvmcast.compiler.capture import capture
from tvmcast.compiler.lowering.driver import lower
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.policy import Policy, precision_name


def policy_for(precision: Any) -> Policy | None:
    if isinstance(precision, Policy):
        return precision
    dtype = precision_name(precision)
    return None if dtype == "float32" else Policy.default("llvm", dtype)


def _check_arguments(model: Any, args: Any, kwargs: Any) -> None:
    if not (callable(model) or isinstance(model, torch.export.ExportedProgram)):
        raise ArgumentError(
            "model: expected a Module, a function or an ExportedProgram, "
            f"got {type(model).__name__}"
        )
    if not isinstance(args, tuple | list):
        raise ArgumentError(
            f"args: expected a tuple of example arguments such as (x,), got {type(args).__name__}"
        )
    if not isinstance(kwargs, Mapping | None):
        raise ArgumentError(f"kwargs: expected a dict or None, got {type(kwargs).__name__}")
    owner = getattr(model, "__self__", model)
    if isinstance(owner, torch.nn.Module) and owner.training:
        warnings.warn(
            "the model is in training mode, so any dropout stays random and batch norm uses each "
            "batch's statistics; call model.eval() first for inference. Compiled outputs carry no "
            "gradient",
            stacklevel=3,
        )


def compile(
    model: Callable[..., Any] | torch.export.ExportedProgram,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    target: str | tvm.target.Target = "llvm",
    precision: str | torch.dtype | Policy = "float32",
    dynamic_shapes: Any = None,
) -> CompiledModel:
    """Compiles `model` for calls like `model(*args, **kwargs)`, with a snapshot of its weights.

    Args:
        model: A Module, a function or an ExportedProgram.
        args: Example positional arguments. Tensors fix shapes and dtypes, anything else its value.
        kwargs: Example keyword arguments.
        target: "llvm" for this CPU, a portable one such as "llvm:x86-64-v3", or a TVM target.
        precision: "float32", "float16", "bfloat16", the torch dtype, or a `Policy`.
        dynamic_shapes: The sizes that may vary between calls, as `torch.export` takes them.
    """
    cpu, policy = targets.resolve(target), policy_for(precision)
    _check_arguments(model, args, kwargs)
    with ProgressBar() as progress:
        progress.start("tracing")
        captured = capture(model, args, kwargs or {}, dynamic_shapes)
        progress.start("lowering")
        state = [node for node in captured.weights if node in captured.mutations]
        fixed = {node: value for node, value in captured.weights.items() if node not in state}
        outputs = [*captured.outputs, *captured.mutations.values()]
        lowered = lower(captured.program.graph, [*captured.inputs, *state], fixed, outputs)
        weights = [w.detach().cpu().resolve_neg().contiguous() for w in lowered.weights]
        program = Program(lowered.graph, policy, cpu, progress)
        constants = program.prepare([weight.data_ptr() for weight in weights], progress)
    return CompiledModel(captured, state, lowered.takes_seed, program, constants)
