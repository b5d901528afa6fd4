"""`torch.tvm`: what `torch.cuda` is for CUDA."""

import contextlib
import secrets
from typing import NamedTuple

import torch

from tvmcast.runtime.device import allocations, backend, random, trace
from tvmcast.runtime.device.schemas import check_device
from tvmcast.runtime.device.streams import Event as Event
from tvmcast.runtime.device.streams import Stream as Stream
from tvmcast.runtime.errors import DeviceError
from tvmcast.runtime.torch_compat.naming import device_name

_initialized = True
"""Activation checkpointing restores the generator only if this is set."""


def _check(given: torch.types.Device) -> None:
    if given is None or given == -1:
        return
    named = torch.device(device_name(), given) if isinstance(given, int) else torch.device(given)
    if named.type != device_name():
        raise DeviceError(f"expected a {device_name()} device, got {named}")
    check_device(named)


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return torch.bfloat16 in backend.current().amp_dtypes


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: torch.types.Device) -> None:
    _check(device)


def device(device: torch.types.Device) -> contextlib.AbstractContextManager[None]:
    _check(device)
    return contextlib.nullcontext()


def synchronize(device: torch.types.Device = None) -> None:
    _check(device)
    trace.sync("synchronize() was called")


def current_stream(device: torch.types.Device = None) -> Stream:
    _check(device)
    return Stream()


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return list(backend.current().amp_dtypes)


def get_memory_info(device: torch.types.Device = None) -> tuple[int, int]:
    _check(device)
    return backend.current().free_and_total_bytes()


mem_get_info = get_memory_info


class Properties(NamedTuple):
    name: str
    total_memory: int


def get_device_name(device: torch.types.Device = None) -> str:
    _check(device)
    return f"{device_name()} ({backend.current().device.target})"


def _capability(device: torch.types.Device = None) -> dict[str, set[torch.dtype]]:
    """For `torch.accelerator`. CUDA's `get_device_capability` means something else."""
    _check(device)
    return {"supported_dtypes": set(backend.current().dtypes)}


def get_device_properties(device: torch.types.Device = None) -> Properties:
    return Properties(get_device_name(device), get_memory_info(device)[1])


empty_cache, memory_stats = allocations.empty_cache, allocations.memory_stats
memory_allocated = memory_reserved = allocations.memory_allocated
max_memory_allocated = max_memory_reserved = allocations.max_memory_allocated
reset_peak_memory_stats = allocations.reset_peak_memory_stats
reset_accumulated_memory_stats = allocations.reset_accumulated_memory_stats

manual_seed = manual_seed_all = random.manual_seed
initial_seed = random.initial_seed


def seed() -> None:
    manual_seed(secrets.randbits(64))


seed_all = seed


def get_rng_state(device: torch.types.Device = None) -> torch.Tensor:
    _check(device)
    return random.get_state()


def set_rng_state(new_state: torch.Tensor, device: torch.types.Device = None) -> None:
    _check(device)
    random.set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [random.get_state()]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    (state,) = new_states
    random.set_state(state)
