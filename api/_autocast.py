"""`tvmcast.autocast`."""

from typing import Any, Self

import torch

from tvmcast._device import device
from tvmcast.compiler.backends.cpu import host
from tvmcast.compiler.frontends.torch.policies import PrecisionLike, policy_for, require_floats
from tvmcast.runtime.core.dtypes import HALVES
from tvmcast.runtime.device import autocast as device_autocast
from tvmcast.runtime.device import kernels
from tvmcast.runtime.errors import PolicyError
from tvmcast.runtime.policy import precision_name
from tvmcast.runtime.torch_compat.naming import device_name


class autocast(torch.autocast):
    """`torch.autocast`, which also takes a dtype by name, and on the "tvm" device a `Policy`."""

    def __init__(
        self,
        device_type: str | None = None,
        dtype: torch.dtype | str | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
        *,
        policy: PrecisionLike | None = None,
    ) -> None:
        ours = device_name()
        device_type = ours if device_type is None else device_type
        self._policy = None if policy is None else policy_for(policy, host())
        name = None if dtype is None else precision_name(dtype, HALVES)
        if self._policy is not None:
            if device_type != ours:
                raise PolicyError(
                    f"a policy applies to the {ours!r} device, not to {device_type!r}"
                )
            require_floats(self._policy, "autocast")
            if name not in (None, self._policy.dtype):
                raise PolicyError(f"dtype is {name}, but the policy's is {self._policy.dtype}")
            name = self._policy.dtype
        if device_type == ours:
            device()
            if self._policy is not None:
                kernels.register_autocast(self._policy)
        super().__init__(device_type, name and getattr(torch, name), enabled, cache_enabled)  # type: ignore[arg-type]

    def __enter__(self) -> Self:
        super().__enter__()
        device_autocast.enter(self._policy)
        return self

    def __exit__(self, *error: Any) -> Any:
        try:
            device_autocast.leave(reports=error[0] is None)
        finally:
            super().__exit__(*error)
