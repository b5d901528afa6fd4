"""A build for a GPU, as data. It holds no code for the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from tvmcast.runtime.core import symbolic
from tvmcast.runtime.core.symbolic import Size

ALIGNMENT = 16
"""Kernels read this many bytes at once, so each tensor must start at a multiple of it."""


class LaunchSpec(NamedTuple):
    function: str
    parameters: int
    blocks: Size
    threads: int
    repeats: Size
    copies: Sequence[Sequence[int]] = ()
    """If it only copies, each source and target among the call's tensors."""

    def to_json(self) -> list[Any]:
        return [self.function, *map(symbolic.to_json, self[1:-1]), self.copies]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Self:
        return cls._make([fields[0], *map(symbolic.from_json, fields[1:5]), *(fields[5:] or [()])])


@dataclass(frozen=True)
class GpuCode:
    kind: str
    architecture: str
    launches: Mapping[str, list[LaunchSpec]]
    """The launches that each kernel of the plan takes."""
    checks: Mapping[str, list[str]]
    """For each kernel that can fail: the name of a built-in error, and the message."""
    image: bytes
    """For CUDA a fat binary (machine code and PTX) and then the source. For ROCm a code object."""
    reads_sizes: bool = True
    """Whether its kernels take a negative size for minus the address of the size."""

    def to_json(self) -> dict[str, Any]:
        launches = {
            name: [spec.to_json() for spec in specs] for name, specs in self.launches.items()
        }
        listed = {
            "launches": launches,
            "checks": dict(self.checks),
            "reads_sizes": self.reads_sizes,
        }
        return {"kind": self.kind, "architecture": self.architecture, **listed}

    @classmethod
    def from_json(cls, document: Mapping[str, Any], image: bytes | memoryview) -> Self:
        listed = document["launches"].items()
        launches = {name: list(map(LaunchSpec.from_json, specs)) for name, specs in listed}
        target, checks = (document["kind"], document["architecture"]), document["checks"]
        return cls(*target, launches, checks, bytes(image), document.get("reads_sizes", False))
