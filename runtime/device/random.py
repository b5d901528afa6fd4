"""The device's random generator, which hands each random op a seed when it is recorded."""

import hashlib
import struct

import torch

from tvmcast.runtime.errors import ArgumentError

_STATE = struct.Struct("<QQ")
_seed, _draws = 0, 0


def manual_seed(seed: int) -> None:
    global _seed, _draws
    _seed, _draws = int(seed) % 2**64, 0


def initial_seed() -> int:
    return _seed


def next_seed() -> int:
    global _draws
    _draws += 1
    digest = hashlib.blake2b(_STATE.pack(_seed, _draws), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 2


def get_state() -> torch.Tensor:
    return torch.tensor(list(_STATE.pack(_seed, _draws)), dtype=torch.uint8, device="cpu")


def set_state(state: torch.Tensor) -> None:
    global _seed, _draws
    if state.dtype is not torch.uint8 or state.shape != (_STATE.size,):
        raise ArgumentError("expected a state from torch.tvm.get_rng_state()")
    _seed, _draws = _STATE.unpack(bytes(state.tolist()))
