"""This machine's GPUs, and the one that a call is on."""

import contextlib
import ctypes
import functools
import os
import sys
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import tvm_ffi

from tvmcast.runtime.errors import TargetError
from tvmcast.runtime.execution.gpu.cuda import Cuda
from tvmcast.runtime.execution.gpu.garbage import Garbage, Release
from tvmcast.runtime.execution.gpu.hip import Hip
from tvmcast.runtime.execution.gpu.vendor import NO_GPU, SIZE, Vendor

VENDORS: dict[str, type[Vendor]] = {"cuda": Cuda, "rocm": Hip}


def pytorch_kind() -> str:
    """PyTorch calls AMD's GPUs "cuda" too."""
    return "rocm" if sys.modules["torch"].version.hip else "cuda"


def pytorch_on(kind: str) -> Any:
    """`torch.cuda`, if it is in use on such GPUs."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() and pytorch_kind() == kind else None


class Gpu:
    """Methods that take a stream must be called inside `in_use`."""

    def __init__(self, vendor: Vendor, index: int) -> None:
        self.vendor, self.kind, self.index = vendor, vendor.kind, index
        self.architecture, self._process = vendor.architecture(index), os.getpid()
        self.garbage = Garbage(vendor)

    def __repr__(self) -> str:
        return f"{self.kind}:{self.index}"

    def callers_stream(self) -> int:
        if pytorch := pytorch_on(self.kind):
            return pytorch.current_stream(self.index).cuda_stream
        return tvm_ffi.get_raw_stream(tvm_ffi.device(self.kind, self.index)) or 0

    @contextlib.contextmanager
    def in_use(self) -> Iterator[int]:
        """Makes it this thread's GPU, and gives the caller's stream."""
        if self._process != os.getpid():
            raise TargetError("a GPU cannot be used in a forked child; start it with 'spawn'")
        with self.vendor.using(self.index):
            # In the default mode, allocating or waiting here would break another thread's capture.
            self.vendor.swap_capture_mode(mode := ctypes.c_int(self.vendor.constant("relaxed")))
            try:
                yield self.callers_stream()
            finally:
                self.vendor.swap_capture_mode(mode)

    def is_capturing(self, stream: int) -> bool:
        """The default stream cannot be captured."""
        status = ctypes.c_int(idle := self.vendor.constant("not capturing"))
        if stream:
            self.vendor.capture_status(stream, status)
        return status.value != idle

    def order(self, earlier: int, later: int) -> None:
        """Makes one stream wait for what another holds now. The host does not wait."""
        if earlier != later:
            event = self.vendor.made("new_event", self.vendor.constant("untimed"))
            self.vendor.record(event, earlier)
            self.vendor.follow(later, event, 0)
            self.vendor.drop_event(event)

    def free_and_total_bytes(self) -> tuple[int, int]:
        with self.in_use():
            self.vendor.memory(free := SIZE(), total := SIZE())
        return free.value, total.value

    def release_with(self, owner: object, role: str, handle: int) -> None:
        """Gives a resource back once its owner has gone, and no kernel can be using it."""
        release = functools.partial(getattr(self.vendor, role), handle)
        weakref.finalize(owner, self.retire, release, role in ("free", "unload")).atexit = False

    def retire(self, release: Release, waits: bool = False) -> None:
        """Calls `release` after the work so far: now if it `waits`, or else at some later call."""
        if self._process != os.getpid():
            return
        self.garbage.new.append(release)
        try:
            with self.in_use() as stream:
                if not self.is_capturing(stream):
                    self.garbage.collect(waits)
        except TargetError as error:
            warnings.warn(f"something on {self} was not released: {error}", stacklevel=1)


class GpuAddress(int):
    """Tells a pointer into a GPU's memory from one into the host's."""

    gpu: Gpu

    def __new__(cls, address: int, gpu: Gpu) -> "GpuAddress":
        self = super().__new__(cls, address)
        self.gpu = gpu
        return self


@functools.cache
def gpus(kind: str) -> tuple[Gpu, ...]:
    """Raises `TargetError` if there is none."""
    vendor = VENDORS[kind]()
    if not (count := vendor.made("count")):
        raise TargetError(NO_GPU)
    return tuple(Gpu(vendor, index) for index in range(count))


def current(kind: str) -> Gpu:
    """Where a call runs whose tensors are all on the host."""
    pytorch = pytorch_on(kind)
    return gpus(kind)[pytorch.current_device() if pytorch else 0]


def architecture(kind: str) -> str | None:
    """That of the current GPU, such as "sm_90", if there is one."""
    with contextlib.suppress(TargetError):
        return current(kind).architecture
    return None


def runs(gpu: Gpu, wanted: str) -> bool:
    """PTX runs on later GPUs too."""
    found = gpu.architecture
    return int(found[3:]) >= int(wanted[3:]) if gpu.kind == "cuda" else found == wanted


def obstacle(kind: str, wanted: str) -> str | None:
    """Why no GPU here can run code for `wanted`, if none can."""
    try:
        found = gpus(kind)
    except TargetError as error:
        return f"it needs a {wanted} GPU, and {error}"
    if any(runs(gpu, wanted) for gpu in found):
        return None
    return f"it needs a {wanted} GPU, and this machine's is {found[0].architecture}"
