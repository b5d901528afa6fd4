"""Keeps other packages working once the device has become PyTorch's current accelerator."""

import contextlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from tvmcast.runtime.torch_compat.naming import device_name


class _AfterImport:
    """Patches a module when it is first imported, so that nobody waits for one that is unused."""

    def __init__(self, name: str, patch: Callable[[Any], None]) -> None:
        self._name, self._patch = name, patch

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == self._name else None
        if spec is not None:
            loader: Any = spec.loader
            run = loader.exec_module
            loader.exec_module = lambda module: run(module) or self._patch(module)
        return spec


def _leave_accelerate_where_it_was(state: Any) -> None:
    """Keeps Accelerate's default off the device, where a stock Trainer's model is not."""
    stock = state.PartialState.default_device.fget

    def default_device(self: Any) -> torch.device:
        if (found := stock(self)).type != device_name():
            return found
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")

    state.PartialState.default_device = property(default_device)


class _Uploading:
    """A safetensors file that is open on the host, and gives its tensors on the device."""

    def __init__(self, file: Any, device: torch.device) -> None:
        self._file, self._device = file, device

    def __enter__(self) -> "_Uploading":
        self._file.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._file.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: x.to(self._device) for name, x in self._file.get_tensors().items()}


def _let_safetensors_load_files() -> None:
    """Lets `load_file` take the device, which it does not list. PEFT loads an adapter onto the
    accelerator, wherever its model is."""
    stock: Any = safetensors.torch.safe_open

    def safe_open(*args: Any, device: Any = "cpu", **options: Any) -> Any:
        if str(device).partition(":")[0] != device_name():
            return stock(*args, device=device, **options)
        return _Uploading(stock(*args, **options), torch.device(device))

    safetensors.torch.safe_open = safe_open  # type: ignore[misc, assignment]


def _let_hugging_face_switch_modes() -> None:
    """Stops the `kernels` package from refusing the device, when a pretrained model's `train()` or
    `eval()` asks it for faster layers. It then finds none, which is right."""
    package = importlib.util.find_spec("kernels")
    folders = (package and package.submodule_search_locations) or ()
    if not any(Path(folder, "_internals/layer/kernelize.py").exists() for folder in folders):
        return
    with contextlib.suppress(ImportError, AttributeError):
        layers: Any = importlib.import_module("kernels._internals.layer.kernelize")
        validate = layers._validate_device_type
        layers._validate_device_type = lambda kind: (
            None if kind == device_name() else validate(kind)
        )


def apply() -> None:
    _let_safetensors_load_files()
    _let_hugging_face_switch_modes()
    if state := sys.modules.get("accelerate.state"):
        _leave_accelerate_where_it_was(state)
    else:
        sys.meta_path.insert(0, _AfterImport("accelerate.state", _leave_accelerate_where_it_was))
