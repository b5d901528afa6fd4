"""The ops that make, view, resize, copy and read storages."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tvmcast.runtime.device import backend, complex_ops, recording, storage, trace, transfer, views
from tvmcast.runtime.device.nodes import Shape
from tvmcast.runtime.device.schemas import Op, check_device, is_on_device, schema_of
from tvmcast.runtime.errors import AllocationError, DeviceError
from tvmcast.runtime.torch_compat import DispatchKey, dispatcher
from tvmcast.runtime.torch_compat.naming import device_name

aten = torch.ops.aten
_LARGEST_STORAGE = 1 << 44


def _empty_strided(
    sizes: Sequence[int],
    strides: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    pin_memory: bool | None = None,
    **_: object,
) -> torch.Tensor:
    check_device(device)
    sizes, strides, dtype = tuple(sizes), tuple(strides), dtype or torch.get_default_dtype()
    if pin_memory:
        raise DeviceError("Only dense CPU tensors can be pinned")
    if len(sizes) != len(strides) or min((0, *sizes, *strides)) < 0:
        raise DeviceError(f"cannot create a tensor with negative dimension or stride: {sizes}")
    if (nbytes := views.span(sizes, strides) * dtype.itemsize) > _LARGEST_STORAGE:
        raise AllocationError(f"cannot allocate {nbytes:,} bytes for shape {sizes}")
    with trace.lock:
        return storage.Factory((sizes, strides, 0, dtype)).create()


def _strides(sizes: Sequence[int], memory_format: torch.memory_format | None) -> tuple[int, ...]:
    if memory_format in (None, torch.contiguous_format):
        return views.row_major(tuple(sizes))
    return torch.empty(sizes, memory_format=memory_format, device="meta").stride()


def _empty(
    sizes: Sequence[int], *, memory_format: torch.memory_format | None = None, **options: Any
) -> torch.Tensor:
    return _empty_strided(sizes, _strides(sizes, memory_format), **options)


def _metadata_only(op: Op) -> Callable[..., torch.Tensor]:
    """A kernel for a view op that runs the CPU's, which never touches the data."""
    redispatch = dispatcher.cpu_kernel(op)

    def view(tensor: torch.Tensor, *args: object) -> torch.Tensor:
        if type(tensor) is not torch.Tensor:
            storage.note_use(tensor)
        return redispatch(tensor, *args)

    return view


def resize_storage(handle: torch.UntypedStorage, nbytes: int) -> None:
    with trace.lock, dispatcher.plain_pytorch():
        memory = handle._tvmcast  # type: ignore[attr-defined]
        before = memory.data("a tensor was resized") if nbytes and memory.nbytes else None
        # `fully_shard` frees a parameter's storage between uses, while its tensors live on.
        data: Any = None if nbytes or not memory.nbytes else DeviceError("its storage was freed")
        memory.nbytes = nbytes
        if before is not None:
            data, raw = backend.current().upload(nbytes)
            kept = min(nbytes, before.nbytes)
            raw[:kept] = backend.current().download(before)[:kept]
        memory.set_content(data)
        dispatcher.clear_memory(handle)
        storage.give_address(handle, memory)


def _set(
    tensor: torch.Tensor,
    handle: torch.UntypedStorage,
    offset: int = 0,
    sizes: Sequence[int] | None = None,
    strides: Sequence[int] = (),
) -> torch.Tensor:
    if handle.device != tensor.device:
        raise DeviceError(f"cannot set a tensor on {tensor.device} to a storage on {handle.device}")
    sizes = (handle.nbytes() // tensor.itemsize,) if sizes is None else tuple(sizes)
    strides = tuple(strides) or views.row_major(sizes)
    reach = views.span(sizes, strides)
    if reach and (needed := (offset + reach) * tensor.itemsize) > handle.nbytes():
        resize_storage(handle, needed)
    storage.point_at(tensor, handle, offset, sizes, strides)
    return tensor


def _resize(
    tensor: torch.Tensor, sizes: list[int], *, memory_format: torch.memory_format | None = None
) -> torch.Tensor:
    if memory_format is None and tensor.shape == tuple(sizes):
        return tensor
    offset, strides = int(tensor.storage_offset()), _strides(sizes, memory_format)
    return _set(tensor, tensor.untyped_storage(), offset, sizes, strides)


def _set_to_tensor(tensor: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if source.dtype is not tensor.dtype:
        raise DeviceError(f"Could not set tensor of type {source.dtype} to one of {tensor.dtype}")
    sizes, strides, offset, _ = views.layout_of(source)
    return _set(tensor, source.untyped_storage(), offset, sizes, strides)


def _copy(target: torch.Tensor, source: torch.Tensor, _: bool = False) -> torch.Tensor:
    if not isinstance(source, torch.Tensor):
        source = torch.tensor(source, dtype=target.dtype, device="cpu")
    if source.shape != target.shape:
        source = source.expand(target.shape)
    if not is_on_device(source):
        if source.is_meta:
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        transfer.fill_from_host(target, source)
    elif is_on_device(target) and storage.is_computable(target, source) and not target.is_neg():
        with trace.lock:
            recording.write(target, storage.read(source))
    elif is_on_device(target) and (target.is_complex() or source.is_complex()):
        complex_ops.copy(target, source)
    elif not target.is_meta:
        with transfer.on_host(source, "a tensor was copied to the host") as values:
            target.copy_(values)
    return target


def _to_copy(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    device = options.get("device") or tensor.device
    if device.type == device_name() and is_on_device(tensor) and storage.is_computable(tensor):
        options = {name: options[name] for name in ("dtype", "memory_format") if name in options}
        check_device(device)
        result = recording.try_recording(schema_of(aten._to_copy.default), [tensor], options)
        if not isinstance(result, str):
            return result
    options["non_blocking"] = False
    kernel = DispatchKey.CompositeExplicitAutograd
    return dispatcher.run_kernel(aten._to_copy.default, kernel, tensor, **options)


def _item(tensor: torch.Tensor) -> complex:
    with transfer.on_host(tensor, "a value was read") as values:
        return values.item()


def _equal(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.shape == right.shape and bool(left.eq(right).all())


def _zeros(sizes: list[int], **options: Any) -> torch.Tensor:
    tensor = _empty(sizes, **options)
    if storage.is_computable(tensor) and tensor.numel():
        with trace.lock:
            recording.write(tensor, storage.undefined(Shape(tensor.dtype, tuple(sizes))))
        return tensor
    return tensor.copy_(torch.zeros((), dtype=tensor.dtype, device="cpu"))


def _split_into(
    tensor: torch.Tensor, sizes: list[int], dim: int = 0, *, out: list[torch.Tensor]
) -> None:
    for target, part in zip(out, tensor.split_with_sizes(sizes, dim), strict=True):
        _resize(target, list(part.shape)).copy_(part)


_VIEWS = "view as_strided _reshape_alias unfold view_as_real view_as_complex is_set_to"

KERNELS: dict[Op, Callable[..., object]] = {
    **{(op := getattr(aten, name).default): _metadata_only(op) for name in _VIEWS.split()},
    aten.empty.memory_format: _empty,
    aten.empty_strided.default: _empty_strided,
    aten._efficientzerotensor.default: _zeros,
    aten.resize_.default: _resize,
    aten.set_.default: lambda tensor: _set_to_tensor(tensor, tensor.new_empty(0)),
    aten.set_.source_Storage: _set,
    aten.set_.source_Storage_storage_offset: _set,
    aten.set_.source_Tensor: _set_to_tensor,
    aten.copy_.default: _copy,
    aten._copy_from.default: lambda source, target, _=False: _copy(target, source),
    aten._to_copy.default: _to_copy,
    aten._local_scalar_dense.default: _item,
    aten.equal.default: _equal,
    aten.split_with_sizes_copy.out: _split_into,
    aten.record_stream.default: lambda *_: None,
}
