"""The table of backends. Ours are entries like any other, and a plug-in adds its own."""

import functools
import importlib.metadata
import re
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

from tvmcast.runtime.core.dtypes import HALVES
from tvmcast.runtime.errors import ArgumentError, TargetError

ENTRY_POINTS = "tvmcast.backends"


class Runtime(Protocol):
    """Memory and launches for a target that TVM's wheel cannot run. Calls take effect in order."""

    def load(self, source: str) -> Any:
        """Builds the source that TVM generated, and returns a program."""

    def allocate(self, nbytes: int) -> Any:
        """Returns a buffer, which is freed once nothing refers to it."""

    def upload(self, buffer: Any, data: memoryview) -> None:
        """Copies `data` to the start of the buffer, and is done with `data` when it returns."""

    def download(self, buffer: Any, data: memoryview) -> None:
        """Waits for earlier launches, and fills `data` from the start of the buffer."""

    def launch(
        self,
        program: Any,
        name: str,
        arguments: Sequence[Any],
        grid: tuple[int, ...],
        block: tuple[int, ...],
    ) -> None:
        """Runs a kernel on buffers and NumPy integers. `grid` counts blocks along x, y and z."""


@dataclass(frozen=True, eq=False)
class Backend:
    """Hardware, under a name that `target=` takes."""

    name: str
    target: Any
    """A TVM target, or what `tvm.target.Target` takes, or one of our names such as "cuda:sm_90"."""
    _: KW_ONLY
    amp_dtypes: Sequence[str] = ("float16", "bfloat16")
    policy: Callable[[str], Any] | None = None
    """Gives the `Policy` for one of `amp_dtypes`. The default has PyTorch's lists."""
    passes: Sequence[Any] = ()
    """TVM passes, which run after autocast and before the user's."""
    runtime: Callable[[], Runtime] | None = None
    """Opens the hardware, at the first call. With one, kernels are the plain ones."""
    version: str = "1"

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch("[a-z][a-z0-9_]*", self.name)):
            raise ArgumentError(f"name: expected a lowercase identifier, got {self.name!r}")
        given = [self.amp_dtypes] if isinstance(self.amp_dtypes, str) else self.amp_dtypes
        dtypes = tuple(str(dtype).removeprefix("torch.") for dtype in given)
        if others := [dtype for dtype in dtypes if dtype not in HALVES]:
            raise ArgumentError(f"amp_dtypes: expected float16 or bfloat16, got {others[0]}")
        for field in ("policy", "runtime"):
            if not ((value := getattr(self, field)) is None or callable(value)):
                raise ArgumentError(f"{field}: expected a function or None, got {value!r}")
        vars(self).update(amp_dtypes=dtypes, passes=tuple(self.passes), version=str(self.version))

    @property
    def kind(self) -> str:
        """TVM's name for its code generator."""
        if isinstance(self.target, dict):
            return str(self.target.get("kind"))
        return (
            self.target.partition(":")[0] if isinstance(self.target, str) else self.target.kind.name
        )


BUILT_IN = ("llvm", "cuda", "rocm")
_backends: dict[str, Backend] = {}
_packages: dict[str, str] = {}
_failures: list[str] = []
_lock, _has_looked = threading.RLock(), False


def register_backend(backend: Backend) -> None:
    """Makes `target=backend.name` mean this backend. It replaces an earlier one of that name."""
    if not isinstance(backend, Backend):
        raise ArgumentError(f"backend: expected an extend.Backend, got {type(backend).__name__}")
    if backend.name in BUILT_IN and backend.name in _backends:
        raise ArgumentError(f"name: {backend.name!r} is a backend of tvmcast's own")
    _backends[backend.name] = backend


for _kind in BUILT_IN:
    register_backend(Backend(_kind, _kind))


def _load(entry: importlib.metadata.EntryPoint) -> None:
    before = dict(_backends)
    loaded = entry.load()
    found = loaded() if callable(loaded) else loaded
    if isinstance(found, Backend):
        register_backend(found)
    # A plug-in that the user imported first has registered its backend already.
    names = (
        name for name, x in _backends.items() if x is not before.get(name) or name == entry.name
    )
    _packages.update(dict.fromkeys(names, entry.dist.name if entry.dist else entry.module))


def known() -> dict[str, Backend]:
    """Every backend by name. The first call runs the installed plug-ins."""
    global _has_looked
    with _lock:
        entries = () if _has_looked else importlib.metadata.entry_points(group=ENTRY_POINTS)
        _has_looked = True
        for entry in entries:
            try:
                _load(entry)
            except Exception as error:
                _failures.append(f"the plug-in {entry.value} failed to load: {error!r}")
                warnings.warn(_failures[-1], RuntimeWarning, stacklevel=2)
    return _backends


def description(backend: Backend) -> dict[str, Any]:
    """What an artifact says of it."""
    return {
        "name": backend.name,
        "version": backend.version,
        "package": _packages.get(backend.name),
    }


def described(document: dict[str, Any]) -> Backend:
    """The backend that an artifact names. Raises with what to install if it is not here."""
    if backend := known().get(document["name"]):
        return backend
    package = document["package"]
    advice = f"install {package}" if package else "register it with tvmcast.extend.register_backend"
    needed = f"it needs the backend {document['name']!r}, version {document['version']}: {advice}"
    raise TargetError("; ".join([needed, *_failures]))


@functools.cache
def opened(backend: Backend) -> Runtime:
    if backend.runtime is None:
        raise TargetError(f"the backend {backend.name!r} has no runtime")
    try:
        return backend.runtime()
    except Exception as error:
        raise TargetError(f"the runtime of {backend.name!r} did not start: {error}") from error


def obstacle(document: dict[str, Any]) -> str | None:
    """Why code that needs this backend's runtime cannot run here, if it cannot."""
    try:
        opened(described(document))
    except TargetError as error:
        return str(error)
    return None
