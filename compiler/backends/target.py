"""What every target says about itself."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

import tvm
from tvm import tirx

from tvmcast.compiler.progress import Progress
from tvmcast.passes.codegen.cpu.machine import Machine
from tvmcast.passes.ir.graph import Graph, Transform
from tvmcast.runtime.core.backends import Backend
from tvmcast.runtime.core.dtypes import HALVES
from tvmcast.runtime.errors import TargetError
from tvmcast.runtime.execution.weights import Executable
from tvmcast.runtime.policy import Policy


def kernels_of(function: str, graphs: Mapping[str, Graph]) -> dict[str, Graph]:
    names = (node.attrs["kernel"] for node in graphs[function].nodes() if node.op == "call")
    return {name: graphs[name] for name in names}


@dataclass(frozen=True)
class Target(abc.ABC):
    kind: ClassVar[str]
    """What its names start with, and TVM's name for its code generator."""
    family: ClassVar[str] = "plain"
    """Whose schedule rules write its kernels."""
    backend: Backend = field(default=Backend("llvm", "llvm"), compare=False, kw_only=True)
    name: str
    architecture: str
    machine: Machine
    """The CPU whose tiles the weights are prepared with."""

    @classmethod
    @abc.abstractmethod
    def names(cls) -> Sequence[str]:
        """Every target of this kind that has a name."""

    @classmethod
    @abc.abstractmethod
    def resolve(cls, target: str | tvm.target.Target) -> Self: ...

    @property
    @abc.abstractmethod
    def key(self) -> str:
        """All that the generated code depends on."""

    @property
    def attention_kernels(self) -> tuple[str, ...]:
        """Those that it has beside the usual one, as `fuse_attention` names them."""
        return ()

    @property
    def amp_dtypes(self) -> Sequence[str]:
        return self.backend.amp_dtypes

    @abc.abstractmethod
    def obstacle(self) -> str | None:
        """Why this machine cannot run the target's code, if it cannot."""

    @abc.abstractmethod
    def missing_tools(self) -> str | None:
        """What to install in order to save its code, if anything."""

    @abc.abstractmethod
    def passes(self) -> list[Transform]:
        """The passes that rewrite the heavy ops into the forms that its kernels take."""

    @abc.abstractmethod
    def schedule(self, name: str, kernel: Graph) -> list[tirx.PrimFunc]: ...

    @abc.abstractmethod
    def assembly(self, functions: Sequence[tirx.PrimFunc]) -> str: ...

    @abc.abstractmethod
    def build(self, fused: Mapping[str, Graph], progress: Progress) -> Executable: ...

    def listing(self, functions: Sequence[tirx.PrimFunc]) -> str:
        """The most readable form of some kernels' code."""
        return self.assembly(functions)

    def default_policy(self, dtype: str) -> Policy:
        return Policy.default(self.backend.name, dtype)

    def require_dtype(self, dtype: str) -> None:
        """Raises if the hardware lacks a policy's dtype."""
        if dtype in HALVES and dtype not in self.amp_dtypes:
            usable = " or ".join([*self.amp_dtypes, "float32"])
            raise TargetError(f"{self.name} has no {dtype}; use {usable}")

    def required_features(self) -> list[str]:
        """The features that a CPU must have to load this target's code."""
        return []

    def on_host(self) -> "Target":
        """A target whose `prepare` runs here, with this one's tiles and layouts."""
        return self

    def with_tiles_of(self, machine: Machine) -> "Target":
        """The target for rebuilding an artifact whose weights are packed for `machine`."""
        return self

    def require_runnable(self) -> None:
        if reason := self.obstacle():
            raise TargetError(f"cannot run code for {self.name}: {reason}")
