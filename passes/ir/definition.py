"""What the op table says of each op."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tvmcast.passes.ir.graph import Attrs, Node
from tvmcast.runtime.core.symbolic import Shape, Size

ShapeRule = Callable[[Sequence[Shape], Attrs], Shape]
"""Gives a result's shape. It only picks extents, so that it works on TVM's expressions too."""
DtypeRule = Callable[[Sequence[str], Attrs], str]
ANY_NUMBER = 1 << 30


class Fusion(enum.Enum):
    SOURCE = "Has no operand, and is computed wherever it is read."
    VIEW = "Only changes an index."
    ELEMENTWISE = "Reads its operands at its own position."
    PLACING = "Computed where it is read, from operands at other positions."
    REDUCTION = "Shares a kernel with others over the same rows."
    ANCHOR = "Has a kernel of its own, in which elementwise ops after it join."
    ALONE = "Has a kernel of its own, and is stored."
    NONE = "Is gone before kernels are made, or stands between them."


@dataclass(frozen=True)
class OpDef:
    fusion: Fusion
    operands: int | range
    attrs: str = ""
    """The names of the attributes that it must have."""
    shape: ShapeRule | None = None
    dtype: DtypeRule | None = None
    """Where this or `shape` is None, a call declares its type."""
    results: int | None = 1
    """None if that depends on its operands."""
    reads_once: bool = False
    """Whether it reads each element of an operand about once, so that it can be inlined."""
    has_effect: bool = False
    """Whether it can raise, so that it must stay although nothing reads it."""
    flops: Callable[[Node], Size] = lambda _: 0
    rules: dict[str, list[Callable[[Any], None]]] = field(default_factory=dict)
    """By "cpu", "gpu" or "plain", what writes its kernel. On a GPU each is one launch."""
