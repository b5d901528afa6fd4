"""Runs an op in PyTorch, on copies of its operands on the host."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tvmcast.runtime.core import metrics
from tvmcast.runtime.device import complex_ops, random, transfer, views
from tvmcast.runtime.device.nodes import map_leaves
from tvmcast.runtime.device.schemas import Schema, check_device, is_on_device
from tvmcast.runtime.errors import UnsupportedOpError
from tvmcast.runtime.torch_compat import dispatcher, pytree

# Arguments that an op writes to, though its schema does not say so.
_ALSO_WRITTEN = {"native_batch_norm": ["running_mean", "running_var"]}


def _host_copy(tensor: torch.Tensor, op: str) -> torch.Tensor:
    with transfer.on_host(tensor, f"{op} fell back to PyTorch") as values:
        if views.is_dense(tensor.shape, tensor.stride()) or 0 not in tensor.stride():
            return values.clone()
        # An expanded tensor stays one, so that PyTorch refuses to write to it.
        distinct = [slice(None) if stride else slice(1) for stride in tensor.stride()]
        return values[tuple(distinct)].clone().expand(tensor.shape)


def run(schema: Schema, args: Sequence[object], kwargs: Mapping[str, object], reason: str) -> Any:
    """Runs an op that cannot be recorded: as real ops if it is complex, or else in PyTorch."""
    result = complex_ops.run(schema, args, kwargs)
    return _on_host(schema, args, kwargs, reason) if result is NotImplemented else result


def _on_host(
    schema: Schema, args: Sequence[object], kwargs: Mapping[str, object], reason: str
) -> Any:
    op = schema.op
    copies: dict[int, torch.Tensor] = {}

    def to_host(key: str | int, value: object) -> object:
        if isinstance(value, list | tuple):
            return [to_host(key, item) for item in value]
        if isinstance(value, torch.device):
            check_device(value)
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor):
            return value
        if not is_on_device(value):
            schema.check_host_operand(key, value)
            return value
        if id(value) not in copies:
            copies[id(value)] = _host_copy(value, str(op))
        return copies[id(value)]

    with dispatcher.plain_pytorch(), contextlib.ExitStack() as cleanup:
        host_args = [to_host(at, value) for at, value in enumerate(args)]
        host_kwargs = {name: to_host(name, value) for name, value in kwargs.items()}
        if schema.is_random:
            cleanup.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(random.next_seed())
        # First, so that a mistake in the call raises PyTorch's own error, and counts for nothing.
        result = op(*host_args, **host_kwargs)
        if any(x.layout is not torch.strided or x.is_quantized for x in _tensors(result)):
            raise UnsupportedOpError(f"{op}: the tvm device holds only dense, unquantised tensors")
        metrics.note_fallback(str(op), reason)
        targets = {}
        for name in (*schema.written, *_ALSO_WRITTEN.get(schema.name, ())):
            for target in filter(is_on_device, _tensors(schema.argument(name, args, kwargs))):
                value = copies[id(target)]
                if value.shape != target.shape:
                    target.resize_(value.shape)
                transfer.fill_from_host(target, value)
                targets[id(value)] = target

        def to_device(value: object) -> object:
            if not isinstance(value, torch.Tensor):
                return value
            return targets[id(value)] if id(value) in targets else transfer.from_host(value)

        moved = map_leaves(result, to_device)
        return tuple(moved) if isinstance(result, tuple) else moved


def _tensors(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]
