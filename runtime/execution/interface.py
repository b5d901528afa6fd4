"""What one function of a program takes and gives, beyond the memory that its plan describes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvmcast.runtime.core.symbolic import Shape, evaluate
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arguments import overlapping
from tvmcast.runtime.execution.arrays import Array, Tensor
from tvmcast.runtime.execution.constraints import Constraints
from tvmcast.runtime.execution.structure import Template

_NARROW_INDICES = ("int32", "uint32", "int16", "uint16")


class Layout(NamedTuple):
    """How an input must lie in memory, for a model whose result depends on that."""

    input: int
    strides: Shape
    offset: int | None
    """Where it starts in its storage, if that matters too."""


@dataclass(frozen=True)
class Interface:
    """The function's operands are the inputs, the program's state, and perhaps a seed."""

    constraints: Constraints
    result: Template
    outputs: int
    """How many of its first results belong in `result`."""
    writes: Mapping[int, int]
    """For each operand that the model writes to, the result that is its new value."""
    takes_seed: bool
    indices: frozenset[int] = frozenset()
    """The int64 inputs that are only used as positions, which may come in a narrower type."""
    layouts: tuple[Layout, ...] = ()

    def memory(self, inputs: Sequence[Array], sizes: Mapping[str, int]) -> list[Tensor]:
        """The inputs as kernels read them, once they have passed every check but that of shapes."""
        for layout in self.layouts:
            self._require_layout(inputs[layout.input].values, layout, sizes)
        if written := [operand for operand in self.writes if operand < len(inputs)]:
            self._require_separate([array.values for array in inputs], written)
        return [
            arrays.dense(array.values) if array.dtype == spec.dtype else self._widened(array, at)
            for at, (array, spec) in enumerate(zip(inputs, self.constraints.inputs))
        ]

    def _refusal(self, at: int, problem: str) -> ArgumentError:
        return ArgumentError(f"argument '{self.constraints.inputs[at].name}'{problem}")

    def _widened(self, array: Array, at: int) -> Tensor:
        is_ours = arrays.is_torch(array.values)
        can_convert = is_ours or not arrays.is_on_gpu(array.values)
        if at in self.indices and array.dtype in _NARROW_INDICES and can_convert:
            return arrays.dense(array.values, "int64")
        wanted, prefix = self.constraints.inputs[at].dtype, "torch." * is_ours
        raise self._refusal(at, f": expected dtype {prefix}{wanted}, got {prefix}{array.dtype}")

    def _require_layout(self, values: Tensor, layout: Layout, sizes: Mapping[str, int]) -> None:
        wanted = tuple(evaluate(step, sizes) for step in layout.strides)
        given = tuple(arrays.strides(values))
        offset = values.storage_offset() if arrays.is_torch(values) else 0
        if 0 in values.shape:
            return
        reason = "because the model's result depends on how it lies in memory"
        if any(ours != theirs and n > 1 for ours, theirs, n in zip(wanted, given, values.shape)):
            raise self._refusal(layout.input, f": expected strides {wanted}, {reason}, got {given}")
        if layout.offset not in (None, offset):
            problem = f": expected storage offset {layout.offset}, {reason}, got {offset}"
            raise self._refusal(layout.input, problem)

    def _require_separate(self, tensors: Sequence[Tensor], written: Sequence[int]) -> None:
        """Refuses a written argument that overlaps another, as a trace takes them to be apart."""
        for at, other in overlapping(tensors, written):
            name = self.constraints.inputs[other].name
            problem = f" shares memory with '{name}', and the model writes to it; pass a clone"
            raise self._refusal(at, problem)
