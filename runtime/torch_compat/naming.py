"""The device's name, which is "tvm" unless its owner chose another."""

import keyword
import re
from types import ModuleType

import torch
from torch.nn.utils.rnn import PackedSequence

from tvmcast.runtime.core import versions
from tvmcast.runtime.errors import ArgumentError, DeviceError

with versions.private_names("torch"):
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_name = "tvm"


def device_name() -> str:
    return _name


def _is_taken(name: str) -> bool:
    """Whether PyTorch has a device type of this name, or an attribute that it would replace."""
    owners = (torch, torch.Tensor, torch.nn.Module(), PackedSequence)
    if any(hasattr(owner, x) for owner in owners for x in (name, f"is_{name}")):
        return True
    try:
        torch.device(name)
    except RuntimeError:
        return False
    return True


def claim_device(name: str, module: ModuleType) -> None:
    """Takes PyTorch's slot for a custom device. The checks come first, as that cannot be undone."""
    global _name
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise DeviceError(f"PyTorch has one slot for a custom device, and {taken!r} holds it")
    # PyTorch cannot parse a device whose name has a digit.
    if not (isinstance(name, str) and re.fullmatch("[a-z][a-z_]*", name)):
        raise ArgumentError(f"name must be lower-case letters and underscores, got {name!r}")
    if keyword.iskeyword(name) or _is_taken(name):
        raise ArgumentError(f"name {name!r} already has a meaning in Python or PyTorch")
    _setup_privateuseone_for_python_backend(name, module)
    _name = name
