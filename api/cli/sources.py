"""Finds the model and the example call that `tvmcast compile` is given."""

import contextlib
import importlib
import inspect
import logging
import operator
import re
import sys
import warnings
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tvmcast._compile import is_onnx
from tvmcast.cli import sentence_models, tensor_files
from tvmcast.compiler.frontends.torch import widened
from tvmcast.compiler.frontends.torch.capture.structure import parameter_names
from tvmcast.compiler.frontends.transformers import is_pretrained, is_sentence_model
from tvmcast.runtime.core import capacity
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arguments import ParameterNames

_HUB_NAME = r"\w[\w.-]*(/[\w.-]+)?"
_BITS = {"float32": 32, "float16": 16, "bfloat16": 16, "int8": 8, "int4": 4}
_EXPECTED = (
    "expected a .pt2 file or module:callable, a .onnx file, "
    "or a Hugging Face model's name or folder"
)


class Source(NamedTuple):
    model: Any
    args: tuple[object, ...] | None = None
    kwargs: dict[str, Any] | None = None
    dynamic_shapes: object = None


def _exported(path: Path) -> torch.export.ExportedProgram:
    with path.open("rb") as file:
        logging.getLogger("torch.export").setLevel(logging.ERROR)
        try:
            tensor_files.require_whole(zipfile.ZipFile(file))
            file.seek(0)
            return torch.export.load(file)
        except Exception:
            raise ArgumentError(
                f"{path} is damaged, or is not a file that torch.export.save wrote"
            ) from None


def _takes_no_arguments(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True


def _pretrained(name: str, revision: str | None) -> torch.nn.Module:
    """Loads a model in the class that it was saved from, with no code from its repository.

    It computes in float32, but its matrices stay in their mapped files until they are read.
    """
    if Path(name).is_file() or not (Path(name).is_dir() or re.fullmatch(_HUB_NAME, name)):
        raise ArgumentError(f"{_EXPECTED}, got {name!r}")
    try:
        import transformers
    except ImportError:
        raise ArgumentError(f"{name} needs transformers; install tvmcast[huggingface]") from None
    from tvmcast.compiler.frontends.transformers import internals

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config_file = transformers.utils.cached_file(name, "config.json", revision=revision)
        folder = Path(config_file or name).parent.absolute()
        # A branch may move while the files are fetched.
        commit = {} if Path(name).is_dir() else {"revision": folder.name}
        options = {"trust_remote_code": False, **commit}
        config = transformers.AutoConfig.from_pretrained(name, **options)
        kind: Any = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        with internals.converting_with(widened.converted):
            model, report = kind.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True, **options
            )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ArgumentError(f"{_EXPECTED}, and transformers cannot load {name}: {cause}") from error
    if missing := sorted(report["missing_keys"]):
        message = f"{name} lacks {len(missing)} weights, such as {missing[0]}, which are now random"
        warnings.warn(message, stacklevel=1)
    # A model does not record its revision. Its snapshot, with these files in it, stands for that.
    for loader in (transformers.AutoTokenizer, transformers.AutoProcessor) if commit else ():
        with contextlib.suppress(Exception):
            loader.from_pretrained(name, **options)
    model.name_or_path = str(folder)
    return model


def folders_of(model: object) -> list[Path]:
    """The folder that a transformers model was loaded from, if any, in the hub's cache or not."""
    model = getattr(model, "transformers_model", None) if is_sentence_model(model) else model
    if not is_pretrained(model) or not (name := getattr(model, "name_or_path", "")):
        return []
    if Path(name).is_dir():
        return [Path(name).absolute()]
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):
        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            return [Path(config).parent]
    return []


def require_room(model: Any, precision: str | None, output: Path) -> None:
    """Raises at once if a transformers model's matrices alone would not fit the memory or disk."""
    if is_pretrained(model) or is_sentence_model(model):
        weights = sum(x.numel() for x in model.parameters() if x.ndim > 1)
        # A policy, which has no one precision, may give any weight the fewest bits.
        nbytes = weights * _BITS[precision or "int4"] // 8
        capacity.require_disk(nbytes, output)
        capacity.require_memory(nbytes, f"compiling {weights:,} weights")


def files_named(text: str) -> list[str]:
    """The files that a source's name may stand for."""
    module = text.rpartition(":")[0]
    return [text, module, f"{module.replace('.', '/')}.py"]


def _imported(text: str, revision: str | None, takes_text: bool) -> Any:
    module, _, attribute = text.rpartition(":")
    if not module or Path(text).is_dir():
        is_repository = Path(text).is_dir() or re.fullmatch(_HUB_NAME, text)
        found = sentence_models.find(text, revision) if takes_text and is_repository else None
        return _pretrained(text, revision) if found is None else found
    is_file = module.endswith(".py")
    sys.path.insert(0, str(Path(module).parent if is_file else Path.cwd()))
    try:
        found = operator.attrgetter(attribute)(
            importlib.import_module(Path(module).stem if is_file else module)
        )
        is_factory = not isinstance(found, torch.nn.Module) and _takes_no_arguments(found)
        return found() if is_factory else found
    except Exception as error:
        raise ArgumentError(f"cannot load {text}: {type(error).__name__}: {error}") from error


def names_of(model: Any) -> ParameterNames:
    if isinstance(model, torch.export.ExportedProgram):
        return ParameterNames(list(model.module_call_graph[0].signature.forward_arg_names or ()))
    return parameter_names(getattr(model, "forward", model))


def arguments(files: Sequence[str]) -> tuple[tuple[object, ...], dict[str, Any]]:
    unnamed, named = tensor_files.read(files)
    return tuple(map(arrays.to_torch, unnamed)), {k: arrays.to_torch(v) for k, v in named.items()}


def _dynamic_shapes(source: Source, given: Sequence[str]) -> dict[str, Any]:
    names = names_of(source.model).by_name(source.args or (), source.kwargs or {})
    shapes: dict[str, Any] = dict.fromkeys(names)
    dims: dict[str, Any] = {}
    for text in given:
        found = re.fullmatch(r"(.+):(\d+)=([A-Za-z_]\w*)(?::(\d*)\.\.(\d*))?", text)
        if not found:
            raise ArgumentError(f"--dynamic: expected INPUT:AXIS=NAME[:MIN..MAX], got {text!r}")
        argument, axis, name, *limits = found.groups()
        low, high = (int(limit) if limit else None for limit in limits)
        if name not in dims:
            dims[name] = torch.export.Dim(name, min=low, max=high)
        elif any(limits) and (low or 0, high or dims[name].max) != (dims[name].min, dims[name].max):
            raise ArgumentError(f"--dynamic: give the range of '{name}' where it first appears")
        shapes[argument] = {**(shapes.get(argument) or {}), int(axis): dims[name]}
    return shapes


def fixed_sizes(model: object, given: Sequence[str]) -> dict[str, int]:
    pairs = [text.rpartition("=")[::2] for text in given]
    if not is_onnx(model) or not all(name and number.isdecimal() for name, number in pairs):
        raise ArgumentError("--size: expected NAME=NUMBER, for a size that an ONNX file names")
    return {name: int(number) for name, number in pairs}


def find(
    text: str, inputs: Sequence[str], dynamic: Sequence[str], revision: str | None = None
) -> Source:
    if revision is not None and (Path(text).exists() or not re.fullmatch(_HUB_NAME, text)):
        raise ArgumentError(f"--revision: {text} is no name of a model on Hugging Face's hub")
    if text.lower().endswith(".onnx"):
        if dynamic:
            raise ArgumentError("--dynamic: an ONNX file says what varies; fix a size with --size")
        return Source(Path(text), *(arguments(inputs) if inputs else ()))
    if text.lower().endswith(".pt2"):
        found = _exported(Path(text))
    else:
        found = _imported(text, revision, takes_text=not (inputs or dynamic))
    if isinstance(found, tuple) and not 2 <= len(found) <= len(Source._fields):
        raise ArgumentError(f"{text}: expected (model, args[, kwargs[, dynamic_shapes]])")
    source = Source(*found) if isinstance(found, tuple) else Source(found)
    needs_no_example = is_pretrained(source.model) or is_sentence_model(source.model)
    if inputs:
        source = Source(source.model, *arguments(inputs), source.dynamic_shapes)
    elif source.args is None and (dynamic or not needs_no_example):
        if not (examples := getattr(source.model, "example_inputs", None)):
            raise ArgumentError(f"{text} comes with no example arguments; give them with --input")
        source = Source(source.model, *examples)
    return source._replace(dynamic_shapes=_dynamic_shapes(source, dynamic)) if dynamic else source
