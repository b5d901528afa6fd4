"""Blocks of a GPU's memory."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterator

from tvmcast.runtime.errors import AllocationError
from tvmcast.runtime.execution.gpu.driver import Gpu, GpuAddress, pytorch_on

_SPARE = 8
"""A failed index check reads element 0, even of an empty tensor."""


class Block:
    """Memory on a GPU. For a single `stream`, it comes from PyTorch's allocator if possible."""

    def __init__(self, gpu: Gpu, nbytes: int, stream: int | None = None) -> None:
        self.gpu, self.nbytes = gpu, nbytes
        try:
            self.address = GpuAddress(self._allocate(nbytes + _SPARE, stream), gpu)
        except RuntimeError as error:
            raise AllocationError(f"cannot allocate {nbytes:,} bytes on {gpu}: {error}") from None

    def _allocate(self, nbytes: int, stream: int | None) -> int:
        gpu, pytorch = self.gpu, pytorch_on(self.gpu.kind)
        if pytorch and stream is not None:
            address = pytorch.caching_allocator_alloc(nbytes, gpu.index, stream)
            weakref.finalize(self, pytorch.caching_allocator_delete, address).atexit = False
            return address
        with gpu.in_use():
            try:
                address = gpu.vendor.made("allocate", nbytes)
            except AllocationError:
                _idle.clear()
                if pytorch:
                    pytorch.empty_cache()
                address = gpu.vendor.made("allocate", nbytes)
        gpu.release_with(self, "free", address)
        return address


def transfer(gpu: Gpu, role: str, target: int, source: int, nbytes: int) -> None:
    """An "upload" or a "download" on the caller's stream, which is complete when this returns."""
    if nbytes:
        with gpu.in_use() as stream:
            getattr(gpu.vendor, role)(target, source, nbytes, stream)
            gpu.vendor.wait(stream)


def copy(gpu: Gpu, target: int, source: int, nbytes: int) -> None:
    """Within the GPU, on the caller's stream. It does not wait."""
    with gpu.in_use() as stream:
        gpu.vendor.copy(target, source, nbytes, stream)
        if not gpu.is_capturing(stream):
            gpu.garbage.fence(stream)


_idle: dict[tuple[Gpu, int], list[Block]] = defaultdict(list)
"""By stream, on which the next use of a block is ordered after the last."""


@contextlib.contextmanager
def scratch(gpu: Gpu, stream: int, nbytes: int, is_captured: bool) -> Iterator[Block]:
    """Lends a block. A caller's graph keeps its addresses, so it gets one from its own pool."""
    if is_captured:
        yield Block(gpu, nbytes, stream)
        return
    block = None
    with contextlib.suppress(IndexError):
        block = _idle[gpu, stream].pop()
    if block is None or block.nbytes < nbytes:
        # The old one goes first.
        block = None
        block = Block(gpu, nbytes, stream)
    try:
        yield block
    finally:
        _idle[gpu, stream].append(block)
