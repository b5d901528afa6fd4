"""`tvmcast.compile`."""

import functools
import importlib.util
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import tvm

from tvmcast._model import CompiledModel
from tvmcast.compiler.backends import targets
from tvmcast.compiler.backends.target import Target
from tvmcast.compiler.build import build, copy_on_host, require_call, trace, warn_if_training
from tvmcast.compiler.frontends.torch.capture.tracing import AnyModel, Traced
from tvmcast.compiler.frontends.torch.policies import PrecisionLike, policy_for
from tvmcast.compiler.frontends.transformers import is_pretrained, is_sentence_model
from tvmcast.compiler.originals import Originals
from tvmcast.compiler.precision.choosing import Calibration, Rounding, checked, rounding_for
from tvmcast.compiler.progress import Progress
from tvmcast.runtime.errors import ArgumentError

if TYPE_CHECKING:
    import onnx

Source: TypeAlias = "AnyModel | str | os.PathLike[str] | onnx.ModelProto"


def _compiled(
    traced: Traced,
    rounding: Rounding,
    target: Target,
    progress: Progress,
    passes: Sequence[tvm.transform.Pass],
    kind: type[CompiledModel] = CompiledModel,
) -> CompiledModel:
    built = build(traced, rounding.policy, target, progress, passes, rounded=rounding.rounded)
    compiled = kind(*built, Originals(traced.functions["main"].lowered.weights))
    compiled._take_example(traced.example_shapes)
    return compiled


def _generates(model: Any) -> bool:
    return is_pretrained(model) and model.can_generate()


def is_onnx(model: object) -> bool:
    """Whether it is a path or a ModelProto. Asking imports nothing."""
    if isinstance(model, str | os.PathLike):
        if not importlib.util.find_spec("onnx"):
            raise ArgumentError(f"reading {model} needs onnx; install tvmcast[onnx]")
        return True
    return isinstance(model, getattr(sys.modules.get("onnx"), "ModelProto", ()))


def as_torch_model(model: Source) -> AnyModel:
    """An ONNX model as a module, and any other as it is."""
    if not is_onnx(model):
        return cast(AnyModel, model)
    from tvmcast.compiler.frontends.onnx.tracing import reference

    return reference(model)


def compile(
    model: Source,
    args: tuple[object, ...] | None = None,
    kwargs: Mapping[str, object] | None = None,
    target: targets.TargetLike = "llvm",
    precision: PrecisionLike = "float32",
    dynamic_shapes: object = None,
    passes: Iterable[tvm.transform.Pass] | None = (),
    processor: object = None,
    calibration: Calibration = "auto",
) -> CompiledModel:
    """Compiles `model` for calls like `model(*args, **kwargs)`, with a snapshot of its weights.

    Args:
        model: A Module, a function, an ExportedProgram, or an ONNX model's path or ModelProto.
        args: Example positional arguments. Tensors fix shapes and dtypes, anything else its value.
            An ONNX or transformers model needs none. If the latter generates text, the result has
            `generate`. Nor does a `SentenceTransformer` or a `CrossEncoder`, whose result has
            `encode` or `predict`.
        kwargs: Example keyword arguments.
        target: "llvm" for this CPU, a portable one such as "llvm:x86-64-v3", a GPU such as
            "cuda" or "rocm:gfx942", or a TVM target.
        precision: "float32", "float16", "bfloat16", "int8", "int4", the torch dtype, a
            `Policy` or its file.
        dynamic_shapes: The sizes that may vary between calls, as `torch.export` takes them.
            For an ONNX model, a number for each named size that is to stay fixed.
        passes: TVM passes of your own, which run in this order after autocast.
        processor: For a model that generates text, its tokenizer, or a processor that holds one.
            The default is the tokenizer that was saved with the model.
        calibration: Typical calls, by which int8 and int4 weights are rounded with less error.
            With "auto" a language model writes its own for int4. None is the quick way.
    """
    if processor is not None and (args is not None or kwargs or not _generates(model)):
        raise ArgumentError(
            "processor: only a transformers model that generates text takes one, and only when it "
            "is compiled with no example"
        )
    hardware, steps = targets.resolve(target), passes or ()
    steps = list(steps) if isinstance(steps, Iterable) else [steps]
    policy, calibration = policy_for(precision, hardware), checked(calibration)
    with Progress() as progress:
        built = functools.partial(_compiled, target=hardware, progress=progress, passes=steps)
        settle = functools.partial(
            rounding_for, policy=policy, calibration=calibration, progress=progress
        )
        if is_onnx(model):
            from tvmcast._onnx import compile_onnx

            require_call(() if args is None else args, kwargs)
            needs_module = isinstance(calibration, list) and policy and policy._has_integers
            rounding = settle(as_torch_model(model)) if needs_module else Rounding(policy)
            built = functools.partial(built, rounding=rounding)
            return compile_onnx(model, args, kwargs, dynamic_shapes, built, progress)  # type: ignore[return-value]
        model = cast(AnyModel, model)
        if args is not None or kwargs:
            args = () if args is None else args
            return built(trace(model, args, kwargs, dynamic_shapes, progress), settle(model))
        if is_sentence_model(model) and dynamic_shapes is None:
            from tvmcast.huggingface.sentences import compile_sentence_model

            return compile_sentence_model(model, settle(model), built, progress)
        if not is_pretrained(model) or dynamic_shapes is not None:
            raise ArgumentError(
                "args: give example arguments such as (x,). Only a transformers model needs none, "
                "and its dynamic shapes are then worked out too"
            )
        from tvmcast.huggingface.compiling import compile_pretrained

        warn_if_training(model, stacklevel=3)
        return compile_pretrained(
            copy_on_host(cast(Any, model)),
            processor,
            policy,
            settle,
            built,
            hardware.family,
            progress,
        )
