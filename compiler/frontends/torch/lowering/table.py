"""The table from ATen overload to lowering, and what the lowerings share.

A lowering takes a `Call` and the op's arguments: tensors as nodes, sizes as `Size`, and defaults
filled in. It may leave its result in a wider type or unbroadcast. Returning `NotImplemented` asks
for PyTorch's decomposition instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch

from tvmcast.compiler.frontends.torch.sizes import Unsupported
from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node
from tvmcast.passes.ir.ops import Operand
from tvmcast.runtime.core.dtypes import FLOATS, ITEMSIZE, widened
from tvmcast.runtime.core.origin import Origin
from tvmcast.runtime.core.symbolic import Shape, Size
from tvmcast.runtime.device import own_ops  # noqa: F401
from tvmcast.runtime.torch_compat import OpOverload, declaration, is_dispatched

Lowering = Callable[..., Any]
LOWERINGS: dict[OpOverload, Lowering] = {}
F = TypeVar("F", bound=Lowering)


class Effects(Protocol):
    def seed(self) -> Node:
        """An int64 that is fresh on each run, and differs from every other that was asked for."""

    def keep(self, node: Node) -> None:
        """Has `node` computed although no result needs it."""


@dataclass(frozen=True)
class Call:
    """One use of an op, with the shapes and dtypes that PyTorch found for its results."""

    op: OpOverload
    shapes: Sequence[Shape]
    dtypes: Sequence[str]
    origin: Origin
    effects: Effects
    traced_args: Sequence[Any]

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def dtype(self) -> str:
        return self.dtypes[0]


def lowers(*names: str) -> Callable[[F], F]:
    """Registers a lowering for ATen ops: "name.overload", or "name" for every functional one."""

    def register(function: F) -> F:
        for name in " ".join(names).split():
            namespace, _, name = name.rpartition("::")
            packet_name, _, overload = name.partition(".")
            packet = getattr(getattr(torch.ops, namespace or "aten"), packet_name)
            for op in (
                getattr(packet, each) for each in ([overload] if overload else packet.overloads())
            ):
                if not declaration(op).is_mutable and is_dispatched(op):
                    LOWERINGS[op] = function
        return function

    return register


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in ITEMSIZE:
        raise Unsupported(f"the dtype {name} is not supported")
    return name


def common_dtype(*traced: object) -> str:
    """The dtype that PyTorch promotes two traced operands to."""

    def stand_in(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return torch.empty([1] * min(x.ndim, 1), dtype=x.dtype, device="meta")
        return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(type(x), x)

    return dtype_name(torch.result_type(*map(stand_in, traced)))


def require_one_dtype(*operands: Node | None) -> None:
    """Refuses operands of mixed dtypes, which some of PyTorch's shape functions let through."""
    if len(dtypes := {x.dtype for x in operands if x is not None}) > 1:
        raise Unsupported(f"its operands have different dtypes: {', '.join(sorted(dtypes))}")


def require(call: Call, condition: Node, message: str) -> None:
    """Has the call raise unless `condition` holds everywhere."""
    everywhere = ops.reduce("minimum", condition, range(condition.rank))
    call.effects.keep(ops.check(everywhere, everywhere, "AssertionError", message))


def require_between(call: Call, x: Operand, low: float, high: ops.Scalar, message: str) -> None:
    """Has the call raise unless all of `x` lies in [low, high], which NaN does not."""
    if not (isinstance(x, int | float) and isinstance(high, int | float) and low <= x <= high):
        x = x if isinstance(x, Node) and x.dtype in FLOATS else exactly(x, "float64")
        require(call, ops.apply("and", ops.apply("le", low, x), ops.apply("le", x, high)), message)


def exactly(x: Operand, dtype: str) -> Node:
    """`x`, rounded to `dtype`."""
    return ops.cast(x, dtype) if isinstance(x, Node) else ops.full((), x, dtype)


def computing(x: Operand, dtype: str) -> Node:
    """`x` as an operand of arithmetic in `dtype`, which for 16-bit floats is done in float32."""
    if isinstance(x, Node) and x.dtype not in FLOATS:
        return ops.cast(x, dtype)
    is_ready = isinstance(x, Node) and widened(x.dtype) == widened(dtype)
    return x if isinstance(x, Node) and is_ready else exactly(x, widened(dtype))


def axes_of(x: Node, dims: int | Sequence[int] | None) -> list[int]:
    """The axes that `dims` names. None or an empty list names them all."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return [dim % x.rank for dim in listed] if x.rank else []


def at_least_1d(x: Node) -> Node:
    return ops.with_rank(x, max(x.rank, 1))


def along(vector: Node, axis: int, rank: int) -> Node:
    """A vector, shaped to broadcast along `axis`."""
    return ops.reshape(vector, ops.replaced([1] * rank, axis, vector.numel))


def per_axis(values: Size | Sequence[Size], count: int) -> Shape:
    listed = list(values) if isinstance(values, Sequence) else [values]
    return tuple(listed * count if len(listed) == 1 else listed)


def channels_last(x: Node, spatial: int) -> Node:
    """[N, *spatial, C] from [N, C, *spatial], where N may be absent."""
    return ops.move_axis(ops.with_rank(x, spatial + 2), 1, -1)


def channels_first(x: Node, shape: Shape) -> Node:
    return ops.reshape(ops.move_axis(x, -1, 1), shape)
