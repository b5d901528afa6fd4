"""Makes "tvm" a device of PyTorch's."""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tvmcast.runtime.device import backend, kernels, module, patches
from tvmcast.runtime.errors import DeviceError


def register(hardware: backend.Backend, identity: int) -> None:
    """`identity` is the address of a native function that returns PrivateUse1's stream 0."""
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        raise DeviceError(f"PyTorch has one slot for a custom device, and {taken!r} holds it")
    _setup_privateuseone_for_python_backend("tvm", module)
    module.manual_seed(torch.initial_seed())
    backend.set_current(hardware)
    kernels.register()
    patches.apply(identity)
