"""The device's random generator, which hands each random op a seed when it is recorded."""

import hashlib
import struct
import threading
from collections.abc import Callable, Mapping, Sequence

import torch

from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.torch_compat import pytree
from tvmcast.runtime.torch_compat.naming import device_name

_STATE = struct.Struct("<QQ")
_seed, _draws = 0, 0
_local = threading.local()


def manual_seed(seed: int) -> None:
    global _seed, _draws
    _seed, _draws = int(seed) % 2**64, 0


def initial_seed() -> int:
    return _seed


def given_generator(args: Sequence[object], kwargs: Mapping[str, object]) -> torch.Generator | None:
    """The `torch.Generator("tvm")` among an op's arguments."""
    found = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator))
    return next((x for x in found if x.device.type == device_name()), None)


def drawing_from(
    generator: torch.Generator, op: Callable[..., object], args: object, kwargs: object
) -> object:
    """Runs the op without its generator, which only gives the seed."""
    positional, named = pytree.tree_map_only(torch.Generator, lambda _: None, (args, kwargs))
    _local.generator = generator
    try:
        return op(*positional, **named)
    finally:
        _local.generator = None


def _draw(generator: torch.Generator) -> int:
    # The CPU's kernels refuse the generator itself.
    twin = torch.Generator().set_state(generator.get_state())
    seed = int(torch.randint(2**62, (), generator=twin, device="cpu"))
    generator.set_state(twin.get_state())
    return seed


def next_seed() -> int:
    global _draws
    if (generator := getattr(_local, "generator", None)) is not None:
        return _draw(generator)
    _draws += 1
    digest = hashlib.blake2b(_STATE.pack(_seed, _draws), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 2


def get_state() -> torch.Tensor:
    return torch.tensor(list(_STATE.pack(_seed, _draws)), dtype=torch.uint8, device="cpu")


def set_state(state: torch.Tensor) -> None:
    global _seed, _draws
    if state.dtype is not torch.uint8 or state.shape != (_STATE.size,):
        raise ArgumentError(f"expected a state from torch.{device_name()}.get_rng_state()")
    _seed, _draws = _STATE.unpack(bytes(state.tolist()))
