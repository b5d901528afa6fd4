"""The pending graph: each recorded op, and what makes two of them the same."""

from __future__ import annotations

import copy
import functools
import hashlib
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tvmcast.runtime.core.origin import Origin
from tvmcast.runtime.device.scope import NOWHERE, Place
from tvmcast.runtime.torch_compat import OpOverload, declaration

# PyTorch's schemas allow these to be symbolic, but they describe a layer and not its input.
_SETTINGS = {"stride", "padding", "dilation", "groups", "step", "kernel_size", "output_padding"}


class Shape(NamedTuple):
    dtype: torch.dtype
    sizes: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def __repr__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.sizes)}"


class Operand:
    """Stands for a node's next operand among its op's arguments."""

    def __repr__(self) -> str:
        return "operand"


OPERAND = Operand()


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [map_leaves(item, function) for item in value]
    return function(value)


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


@functools.cache
def size_parameters(op: object) -> frozenset[str | int]:
    """The names and positions of the parameters that may grow with a tensor's sizes."""
    if not isinstance(op, OpOverload):
        return frozenset()
    # Only the schema's text tells a SymInt from an int.
    kinds = "SymInt|Scalar" if op.overloadpacket is torch.ops.aten.arange else "SymInt"
    names = set(re.findall(rf"\b(?:{kinds})[][\d?]* (\w+)", str(declaration(op)))) - _SETTINGS
    parameters = enumerate(parameter.name for parameter in declaration(op).arguments)
    return frozenset(key for at, name in parameters if name in names for key in (at, name))


class Signature:
    """Everything about a node but its operands. Nodes of one kind share one.

    `op` is an ATen overload, `operator.getitem`, or "input", "weight" or "number" for a leaf.
    """

    guards_overflow = False

    def __init__(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        shapes: Shape | Sequence[Shape | None],
    ) -> None:
        self.op, self.args, self.kwargs, self.shapes = op, args, kwargs, shapes
        self.extents: list[int] = []
        """Every size and position that could be symbolic."""
        self.structure_hash = _digest(f"{op} {self.resized(self.extents.append)}")
        """A hash of all but `extents`. `repr` tells apart 1, 1.0, True, 0.0 and -0.0."""
        self.hash = _digest(f"{self.structure_hash!r} {self.extents}")

    @functools.cached_property
    def as_weight(self) -> Signature:
        return Signature("weight", (), {}, self.shapes)

    @functools.cached_property
    def guarded(self) -> Signature:
        """The same op, which raises if its result overflows float16."""
        other = copy.copy(self)
        other.guards_overflow = True
        other.structure_hash = _digest(f"guarded {self.structure_hash!r}")
        other.hash = _digest(f"guarded {self.hash!r}")
        return other

    def filled(self, operands: Iterable[Any]) -> tuple[list[Any], dict[str, Any]]:
        """(args, kwargs) with each operand in its place."""
        given = iter(operands)
        args, named = map_leaves(
            [self.args, list(self.kwargs.values())], lambda x: next(given) if x is OPERAND else x
        )
        return args, dict(zip(self.kwargs, named))

    def resized(self, new_extent: Callable[[int], Any]) -> tuple[list[Any], dict[str, Any], Any]:
        """(args, kwargs, shapes) with each of `extents` replaced."""

        def extent(value: Any) -> Any:
            # Sizes of 0 and 1 change what an op means.
            varies = type(value) is int and value > 1 and self.op != "weight"
            return new_extent(value) if varies else value

        def argument(key: str | int, value: Any) -> Any:
            return map_leaves(value, extent) if key in size_parameters(self.op) else value

        def shape(old: Shape | None) -> Shape | None:
            return old and Shape(old.dtype, tuple(map(extent, old.sizes)))

        return (
            [argument(at, value) for at, value in enumerate(self.args)],
            {name: argument(name, value) for name, value in self.kwargs.items()},
            shape(self.shapes) if isinstance(self.shapes, Shape) else list(map(shape, self.shapes)),
        )


@functools.lru_cache(maxsize=1 << 14)
def signature_of(op: Any, shape: Shape, *args: object) -> Signature:
    """A cached signature, for arguments without floats or bools: 1, 1.0 and True are one key."""
    return Signature(op, args, {}, shape)


next_serial = itertools.count().__next__


class Node:
    """One use of an op. A leaf has a `payload`: a number, or where its data lies."""

    __slots__ = ("operands", "payload", "place", "serial", "shape", "signature")

    def __init__(
        self,
        signature: Signature,
        operands: Sequence[Node] = (),
        place: Place = NOWHERE,
        payload: Any = None,
    ) -> None:
        self.signature, self.operands = signature, operands
        self.place, self.payload = place, payload
        self.serial = next_serial()
        self.shape: Shape = signature.shapes  # type: ignore[assignment]
        """A list for an op with several results, which are read through `getitem` nodes."""

    @property
    def origin(self) -> Origin:
        name = getattr(getattr(self.signature.op, "overloadpacket", None), "__name__", "")
        return Origin(name, self.place.scope, self.place.file, self.place.line)


def derived(op: Any, shape: Shape, operands: Sequence[Node], *args: object) -> Node:
    """`op(*operands, *args)`, whose result is known to have `shape`."""
    return Node(signature_of(op, shape, *[OPERAND] * len(operands), *args), operands)


NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_NUMBERS = {kind: signature_of("number", Shape(dtype, ())) for kind, dtype in NUMBER_DTYPES.items()}


def number(value: float) -> Node:
    """A Python number that is an input of the graph, so that another value compiles nothing."""
    return Node(_NUMBERS[type(value)], (), NOWHERE, value)


def in_order(results: Iterable[Node]) -> dict[Node, int]:
    """Numbers every node that `results` need, operands first."""
    order: dict[Node, int] = {}
    stack: list[tuple[Any, Iterator[Node]]] = [(None, iter(results))]
    while stack:
        for node in stack[-1][1]:
            if node not in order:
                if node.operands:
                    stack.append((node, iter(node.operands)))
                    break
                order[node] = len(order)
        else:
            order[stack.pop()[0]] = len(order)
    del order[None]  # type: ignore[arg-type]
    return order
