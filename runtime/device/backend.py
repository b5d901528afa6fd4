"""What the device needs from the hardware behind it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from tvmcast.runtime.policy import Policy


class BackendDevice(NamedTuple):
    """The real hardware behind the virtual device."""

    target: str
    ordinal: int = 0


class BackendData(Protocol):
    """Bytes on that hardware, which never change."""

    nbytes: int


class Region(NamedTuple):
    """Where a graph's tensor operand starts."""

    data: Any
    offset: int


@dataclass(frozen=True)
class Computation:
    """A functional ATen graph whose nodes hold fake values."""

    graph: torch.fx.Graph
    inputs: Sequence[torch.fx.Node]
    """Dense row-major tensors, and Python numbers."""
    weights: Sequence[torch.fx.Node]
    """Tensors that seldom change, so that work on them alone is worth keeping."""
    outputs: Sequence[torch.fx.Node]


class Verdict(NamedTuple):
    obstacle: str | None = None
    """Why a computation cannot be compiled, if it cannot."""
    checks_values: bool = False
    """Whether it raises for some values of its inputs."""


class Backend(Protocol):
    device: BackendDevice
    dtypes: frozenset[torch.dtype]
    """The dtypes that it can compute in."""
    amp_dtypes: Sequence[torch.dtype]
    """Those that `torch.autocast` takes, with its default first."""

    def default_policy(self, dtype: torch.dtype) -> Policy: ...

    def free_and_total_bytes(self) -> tuple[int, int]: ...

    def examine(self, computation: Computation) -> Verdict: ...

    def compile(self, computation: Computation) -> Any: ...

    def execute(
        self,
        program: Any,
        inputs: Sequence[Region | float],
        weights: Sequence[Region],
        sizes: Mapping[str, int],
    ) -> list[BackendData]: ...

    def upload(self, nbytes: int) -> tuple[BackendData, torch.Tensor]:
        """New data, and host bytes that the caller fills before the data is first used."""

    def download(self, data: BackendData) -> torch.Tensor:
        """Host bytes, to be read only while `data` lives."""


_current: list[Backend] = []


def current() -> Backend:
    return _current[0]


def is_set() -> bool:
    return bool(_current)


def set_current(backend: Backend) -> None:
    _current[:] = [backend]
