"""Notices every write to a weight, cheaply enough for each call.

PyTorch counts no write through `.data`, NumPy or DLPack. But each of them asks for a writable
pointer, which clears a storage's copy-on-write mark, and a checksum then says whether it was used.
Memory that can be written without asking is *exposed*, and has its checksum taken on every call.
"""

import contextlib
import ctypes
import gc
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from tvmcast.runtime.execution.arrays import gpu_holding
from tvmcast.runtime.execution.gpu.memory import transfer
from tvmcast.runtime.execution.weights import Identity, new_serial
from tvmcast.runtime.torch_compat import guards, layouts, read_address, storage_id, write_count

MOST_EXPOSED = 4 << 20
"""The bytes beyond which a checksum on every call costs more than a graph gains."""
_WORTH_A_SEARCH, _DOWNLOADED = 64 << 10, 32 << 20


@dataclass
class _Record:
    """What a storage held when it was last marked."""

    serial: int = field(default_factory=new_serial)
    checksum: int | None = None
    address: int = 0


_records = WeakIdKeyDictionary()
_marks = 0
"""How often any storage was marked again, which hides a write from whoever has not yet looked."""


def is_dense(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    return is_plain and (tensor.is_cpu or tensor.is_cuda) and tensor.layout is torch.strided


def _start(tensor: torch.Tensor) -> int:
    """The address of its storage, whose own `data_ptr` would clear the mark."""
    return read_address(tensor) - int(tensor.storage_offset()) * tensor.itemsize


def checksum(tensor: torch.Tensor) -> int:
    """Of all the bytes in its storage."""
    size = tensor.untyped_storage().nbytes() if tensor.numel() else 0
    if not tensor.is_cuda:
        return zlib.crc32((ctypes.c_char * size).from_address(_start(tensor) if size else 0))
    # Not by PyTorch's own copy, which might ask for a writable pointer.
    total, gpu, part = 0, gpu_holding(tensor), np.empty(min(size, _DOWNLOADED), np.uint8)
    for at in range(0, size, _DOWNLOADED):
        count = min(size - at, _DOWNLOADED)
        transfer(gpu, "download", part.ctypes.data, _start(tensor) + at, count)
        total = zlib.crc32(part[:count].data, total)
    return total


def _exported(tensors: Sequence[torch.Tensor]) -> set[int]:
    """The ids of the storages that an array of another library may look into.

    Such an array holds one of these tensors from C++, or else a further tensor on the same storage,
    to which no Python container refers.
    """
    alone = (
        x for x in tensors if not x.requires_grad and guards.tensors_on(x.untyped_storage()) == 1
    )
    held = {storage_id(x) for x in alone if guards.holders(x) > 1}
    shared = {
        storage_id(x): storage
        for x in tensors
        if guards.tensors_on(storage := x.untyped_storage()) > 1
    }
    if sum(storage.nbytes() for storage in shared.values()) <= _WORTH_A_SEARCH:
        return held | set(shared)
    objects = gc.get_objects()
    known = set(map(id, gc.get_referents(*objects)))
    unknown = (x for x in objects if type(x) is torch.Tensor and id(x) not in known)
    return held | {
        storage_id(x)
        for x in unknown
        if is_dense(x) and not x.requires_grad and storage_id(x) in shared
        if not x.untyped_storage().resizable() or guards.holders(x) > 1
    }


def _mapped_checkpoints() -> Iterator[range]:
    """The addresses at which safetensors and `torch.save` files are privately mapped."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        rows = [line.rstrip("\n").split(maxsplit=5) for line in maps]
    for span, rights, *_, path in rows:
        if rights == "rw-p" and path.startswith("/") and ".so" not in path.rpartition("/")[2]:
            head = b"PK"
            with contextlib.suppress(OSError), open(path, "rb") as file:
                head = file.read(9)
            if head.startswith(b"PK") or head[8:] == b"{":
                yield range(*(int(address, 16) for address in span.split("-")))


def own_memory(tensors: Iterable[torch.Tensor]) -> None:
    """Copies weights out of the checkpoint that they are mapped from, which cannot be marked."""
    fixed = [x for x in tensors if is_dense(x) and not x.untyped_storage().resizable()]
    files = list(_mapped_checkpoints()) if fixed else []
    mapped = [x for x in fixed if any(read_address(x) in file for file in files)]
    exported = _exported(mapped)
    for tensor in mapped:
        if storage_id(tensor) not in exported and not tensor.untyped_storage().resizable():
            guards.move_to_own_memory(tensor.untyped_storage())


class Weights:
    """The values that some tensors have now. Hold `compile_lock` to make one."""

    def __init__(self, tensors: Sequence[torch.Tensor], earlier: "Weights | None" = None) -> None:
        global _marks
        self._counted = [x for x in tensors if not x.is_inference()]
        self._counts = list(map(write_count, self._counted))
        # A write that began before the last mark is counted when it ends.
        counts = zip(self._counted, self._counts, earlier._counts if earlier else self._counts)
        written = {storage_id(x) for x, now, then in counts if now != then}
        stored = {storage_id(x): x for x in tensors if x.numel()}
        stale = [x for key, x in stored.items() if key in written or not self._is_marked(x)]
        exported = _exported(stale)
        exposed = {
            storage_id(x): x
            for x in stale
            if storage_id(x) in exported or not guards.mark_copy_on_write(x)
        }
        self._exposed = list(exposed.values())
        self._users = self._count_users()
        self.exposed_bytes = sum(x.untyped_storage().nbytes() for x in self._exposed)
        self._marked = [x for key, x in stored.items() if key not in exposed]
        untouched = layouts.untouched(self._marked)
        is_quiet = all(map(guards.is_copy_on_write, self._marked))
        self._are_untouched = untouched if is_quiet else bool
        _marks += len(stale) > len(exposed)
        self._marks = _marks
        self.can_be_checked = self.exposed_bytes <= MOST_EXPOSED
        for tensor in stale:
            record = _records.setdefault(tensor.untyped_storage(), _Record())
            is_read = self.can_be_checked or storage_id(tensor) not in exposed
            record.checksum = checksum(tensor) if is_read else None
            record.address = 0 if storage_id(tensor) in exposed else _start(tensor)
        self.identities = list(map(self._identity, tensors))
        """Equal while a weight's values are, so that every graph shares its prepared form."""
        self._checksums = [_records[x.untyped_storage()].checksum for x in self._exposed]

    @staticmethod
    def _is_marked(tensor: torch.Tensor) -> bool:
        record = _records.get(tensor.untyped_storage())
        return bool(record) and record.address == _start(tensor) and guards.is_copy_on_write(tensor)

    @staticmethod
    def _identity(tensor: torch.Tensor) -> Identity:
        record = _records.setdefault(tensor.untyped_storage(), _Record())
        form = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.is_neg()
        return record.serial, record.checksum or 0, hash(form)

    def _count_users(self) -> list[int]:
        return [guards.tensors_on(x.untyped_storage()) + guards.holders(x) for x in self._exposed]

    def _are_as_exposed(self) -> bool:
        """False once a view of an exposed weight may have gone."""
        return all(now >= then for now, then in zip(self._count_users(), self._users))

    def are_unchanged(self) -> bool:
        """False if they may have been written. New `Weights` then have the answer."""
        if not self.can_be_checked:
            return self._are_as_exposed()
        return (
            (self._are_untouched() or all(map(guards.is_copy_on_write, self._marked)))
            and self._marks == _marks
            and list(map(write_count, self._counted)) == self._counts
            and list(map(checksum, self._exposed)) == self._checksums
            and (self.exposed_bytes <= _WORTH_A_SEARCH or self._are_as_exposed())
        )
