"""Sparse embedding gradients: COO tensors of a table's rows, and what optimizers do with them.

They are PyTorch's own sparse tensors, whose indices and values are dense tensors on the device.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from tvmcast.runtime.device import own_ops, recording
from tvmcast.runtime.device.schemas import Op, schema_of
from tvmcast.runtime.errors import ArgumentError, UnsupportedOpError
from tvmcast.runtime.torch_compat import DispatchKey, dispatcher

aten = torch.ops.aten
_MEAN = 1


def refuse(op: Op, /, *args: object, **kwargs: object) -> NoReturn:
    raise UnsupportedOpError(
        f"{op}: the device has sparse tensors only as embeddings' gradients; "
        "use a dense tensor, or the CPU"
    )


def _stock(op: Op, /, *args: object, **kwargs: object) -> Any:
    """Runs the CPU's kernel, which is safe if it only sets metadata or calls dense ops."""
    return dispatcher.run_kernel(op, DispatchKey.SparseCPU, *args, **kwargs)


def _created(op: Op, /, sparse_axes: int, *args: object, **kwargs: object) -> Tensor:
    return _stock(op, sparse_axes, *args, **kwargs) if sparse_axes == 1 else refuse(op)


def _copied(op: Op, /, target: Tensor, source: Tensor, *args: object) -> Tensor:
    return _stock(op, target, source, *args) if source.sparse_dim() == 1 else refuse(op)


def _parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """The number of each row that is present, and its values. A row may come more than once."""
    return aten._indices(x).flatten(), aten._values(x)


def _like(x: Tensor, rows: Tensor, values: Tensor, is_coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(
        rows[None],
        values,
        x.shape,
        device=x.device,
        is_coalesced=is_coalesced,
        check_invariants=False,
    )


def _coalesce(x: Tensor) -> Tensor:
    rows, values = _parts(x)
    if not len(rows):
        return _like(x, rows, values, True)
    rows, order = rows.sort(stable=True)
    places = (rows > rows.roll(1)).cumsum(0)
    count = int(places.max()) + 1
    sums = values.new_zeros(count, *x.shape[1:]).index_add(0, places, values.index_select(0, order))
    return _like(x, rows.new_zeros(count).scatter(0, places, rows), sums, True)


def _add(x: Tensor, y: Tensor, *, alpha: float = 1) -> Tensor:
    if not (isinstance(y, Tensor) and y.is_sparse):
        raise ArgumentError("add(sparse, dense) is not supported. Use add(dense, sparse) instead.")
    if x.shape != y.shape:
        raise ArgumentError(f"cannot add a sparse tensor of {list(y.shape)} to {list(x.shape)}")
    dtype, (rows, values) = torch.promote_types(x.dtype, y.dtype), _parts(y)
    values = values.to(dtype) * alpha
    if not x.is_sparse:
        return x.to(dtype).index_add(0, rows, values)
    rows, values = map(torch.cat, zip(_parts(x), (rows, values)))
    # A momentum buffer would otherwise grow with every step.
    total = _like(x, rows, values, False)
    return total.coalesce() if len(rows) > len(x) else total


def _scaled(op: Op, /, x: Tensor, factor: Tensor | float) -> Tensor:
    if op is aten.mul.Tensor and not getattr(x, "is_sparse", False):
        x, factor = factor, x  # type: ignore[assignment]
    if isinstance(factor, Tensor) and (factor.ndim or factor.is_sparse):
        refuse(op)
    rows, values = _parts(x)
    return _like(x, rows.clone(), op(values, factor), x.is_coalesced())


def _in_place(function: Callable[..., Tensor], /, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.copy_(function(x, *args, **kwargs))


def _masked(x: Tensor, mask: Tensor) -> Tensor:
    if x.is_sparse or x.shape != mask.shape:
        refuse(aten.sparse_mask.default)
    rows = _parts(mask)[0]
    return _like(x, rows.clone(), x.index_select(0, rows), mask.is_coalesced())


def _embedding_gradient(gradient: Tensor, ids: Tensor, rows: int, padding: int, *rest: Any) -> Any:
    """Drops the padding's rows, which PyTorch would do with a mask, in a fallback."""
    if padding != -1:
        ids, gradient = ids.flatten(), gradient.reshape(ids.numel(), gradient.shape[-1])
        is_kept = ids != padding
        kept = own_ops.selected(is_kept, int(is_kept.sum())).flatten()
        ids, gradient = ids.index_select(0, kept), gradient.index_select(0, kept)
    op, key = aten.embedding_sparse_backward.default, DispatchKey.CompositeImplicitAutograd
    return dispatcher.run_kernel(op, key, gradient, ids, rows, -1, *rest)


def _bag_gradient(*args: Any) -> Tensor:
    gradient, ids, offsets, _, sizes, _, rows, by_frequency, mode, is_sparse, weights = args[:11]
    if not is_sparse:
        return recording.record(schema_of(aten._embedding_bag_backward.default), *args)
    positions = torch.arange(len(ids), device=ids.device)
    bags = torch.searchsorted(offsets.long(), positions, right=True) - 1
    values = gradient.index_select(0, bags)
    if mode == _MEAN:
        values = values / sizes.index_select(0, bags)[:, None]
    values = values if weights is None else values * weights[:, None]
    return _embedding_gradient(values, ids, rows, args[11] if args[11:] else -1, by_frequency)


_STOCK = """_indices _values indices values _nnz sparse_dim dense_dim is_coalesced _coalesced_
    _sparse_coo_tensor_with_dims empty_like clone zero_ neg neg_ _to_dense resize_as_sparse_
    sparse_resize_and_clear_"""
_CREATE, _COPY = aten._sparse_coo_tensor_with_dims_and_tensors, aten.copy_sparse_to_sparse_
_multiply, _divide = (functools.partial(_scaled, op.Tensor) for op in (aten.mul, aten.div))

KERNELS: dict[Op, Callable[..., object]] = {
    **{(op := getattr(aten, x).default): functools.partial(_stock, op) for x in _STOCK.split()},
    aten.empty.memory_format: functools.partial(_stock, aten.empty.memory_format),
    _CREATE.default: functools.partial(_created, _CREATE.default),
    _COPY.default: functools.partial(_copied, _COPY.default),
    aten.copy_.default: functools.partial(_stock, aten.copy_.default),
    aten._coalesce.default: _coalesce,
    aten.sparse_mask.default: _masked,
    aten.add.Tensor: _add,
    aten.mul.Tensor: _multiply,
    aten.div.Tensor: _divide,
    aten.mul.out: lambda x, factor, *, out: out.copy_(_multiply(x, factor)),
    aten.add_.Tensor: functools.partial(_in_place, _add),
    aten.mul_.Tensor: functools.partial(_in_place, _multiply),
    aten.div_.Tensor: functools.partial(_in_place, _divide),
}
"""Kernels for ops that have a sparse operand or result. Any other such op is refused."""
GRADIENTS: dict[Op, Callable[..., object]] = {
    aten.embedding_sparse_backward.default: _embedding_gradient,
    aten._embedding_bag_backward.default: _bag_gradient,
}
"""Kernels for the dense ops that give sparse gradients."""
