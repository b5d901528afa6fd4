"""The tensors to trace with: which of their sizes vary, under what names, and how they lie."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.export import Dim

from tvmcast.runtime.device import views
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution.arguments import Arguments
from tvmcast.runtime.execution.structure import Container, Slot, Template

Dims: TypeAlias = dict[int, Any]
"""By axis, what `torch.export` takes for a size."""


class Varying(NamedTuple):
    """A size that is symbolic if the model allows it. Axes with the same name are equal."""

    name: str
    hint: int = 2
    """It is traced at no less than this."""


class SizeInput(Varying):
    """Marks a vector of which the model reads only the length. It becomes a scalar input."""


class PerTensor(dict[str, Dims]):
    """Dynamic shapes by the path of each tensor, such as "batch['ids']"."""


def _dynamic_dims(template: Template, spec: Any, name: str) -> Iterator[Dims]:
    """For each tensor of an argument, what `spec` says about its axes."""
    if isinstance(template, Slot):
        if not isinstance(spec, dict | list | tuple | None):
            raise ArgumentError(f"dynamic_shapes for '{name}': expected a dict or a tuple of Dims")
        axes = spec.items() if isinstance(spec, dict) else enumerate(spec or ())
        yield {axis: dim for axis, dim in axes if dim is not None}
    elif isinstance(template, Container):
        if isinstance(spec, dict):
            parts = [{f"[{k!r}]": v for k, v in spec.items()}.get(key) for key in template.children]
        else:
            parts = [None] * len(template.children) if spec is None else list(spec)
        if len(parts) != len(template.children):
            raise ArgumentError(
                f"dynamic_shapes for '{name}': expected {len(template.children)} entries"
            )
        for label, child, part in zip(template.children, template.children.values(), parts):
            yield from _dynamic_dims(child, part, name + label)


def _flat_dynamic_shapes(arguments: Arguments, dynamic_shapes: Any) -> list[Dims]:
    names, rest = list(arguments.templates), arguments.parameters.rest
    if isinstance(dynamic_shapes, Mapping):
        specs = dict(dynamic_shapes)
    elif isinstance(dynamic_shapes, list | tuple):
        grouped = list(dict.fromkeys(name.partition("[")[0] for name in names))
        keys = (
            names
            if len(dynamic_shapes) != len(grouped) or names[-1:] == [f"{rest}[0]"]
            else grouped
        )
        if len(dynamic_shapes) != len(keys):
            raise ArgumentError(
                f"dynamic_shapes: expected {len(names)} entries ({', '.join(names)}), "
                f"got {len(dynamic_shapes)}"
            )
        specs = dict(zip(keys, dynamic_shapes))
    elif dynamic_shapes is None:
        specs = {}
    else:
        raise ArgumentError(f"dynamic_shapes: expected a dict or a tuple, got {dynamic_shapes!r}")
    if rest not in names:
        specs.update((f"{rest}[{at}]", spec) for at, spec in enumerate(specs.pop(rest, ())))
    if unknown := [name for name in specs if name not in names]:
        raise ArgumentError(
            f"dynamic_shapes names '{unknown[0]}'; the arguments are {', '.join(names)}"
        )
    templates = arguments.templates.items()
    return [dims for name, t in templates for dims in _dynamic_dims(t, specs.get(name), name)]


class Example(NamedTuple):
    """A tensor argument, without its values."""

    name: str
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dims: Dims

    @property
    def order(self) -> Sequence[int]:
        """Its axes from the slowest in memory to the fastest, if it is dense."""
        is_dense = views.is_dense(self.shape, self.strides) and 0 not in self.shape
        return views.memory_order(self.shape, self.strides) if is_dense else range(len(self.shape))

    def laid_out(
        self, order: Sequence[int], step: int = 1, gap: int = 0, offset: int = 0
    ) -> "Example":
        """A copy whose last axis in `order` has stride `step`, with a `gap` after each run."""
        strides = [0] * len(self.shape)
        for axis in reversed(order):
            strides[axis], step = step, step * max(self.shape[axis], 1) + gap
        return self._replace(strides=tuple(strides), offset=offset)

    def resized(self, extents: Mapping[int, int]) -> "Example":
        shape = tuple(extents.get(axis, size) for axis, size in enumerate(self.shape))
        return self._replace(shape=shape).laid_out(self.order)

    def fixed(self, extents: Mapping[int, int]) -> "Example":
        dims = {axis: dim for axis, dim in self.dims.items() if axis not in extents}
        return self.resized(extents)._replace(dims=dims) if extents else self

    def stand_in(self) -> torch.Tensor:
        """Makes a tensor to trace with: a new one, as export would merge equal objects."""
        length = self.offset + views.span(self.shape, self.strides)
        memory = torch.empty(length, dtype=self.dtype, device=self.device)
        return memory.new_empty(0).set_(
            memory.untyped_storage(), self.offset, self.shape, self.strides
        )


def _example(name: str, tensor: torch.Tensor, dims: Dims) -> Example:
    if beyond := [axis for axis in dims if axis not in range(-tensor.ndim, tensor.ndim)]:
        raise ArgumentError(f"dynamic_shapes for '{name}': it has no axis {beyond[0]!r}")
    dims = {axis % tensor.ndim: dim for axis, dim in dims.items()}
    layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
    example = Example(name, tensor.dtype, tensor.device, *layout, dims)
    # Export fixes any size below 2.
    extents = {
        axis: max(tensor.shape[axis], dim.hint if isinstance(dim, Varying) else 2)
        for axis, dim in dims.items()
        if not isinstance(dim, int) and dim not in (Dim.STATIC, Dim.AUTO)
    }
    return example.resized(extents) if dims else example


def examples_of(
    arguments: Arguments, tensors: Sequence[torch.Tensor], dynamic_shapes: object
) -> list[Example]:
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        dims = [next(_dynamic_dims(Slot(0), dynamic_shapes[x] or {}, "")) for x in tensors]
    elif isinstance(dynamic_shapes, PerTensor):
        dims = [dynamic_shapes.get(name, {}) for name in arguments.names]
    else:
        dims = _flat_dynamic_shapes(arguments, dynamic_shapes)
    return list(map(_example, arguments.names, tensors, dims))


def for_export(examples: Sequence[Example]) -> tuple[Dims | None, ...]:
    return tuple(
        {axis: Dim.AUTO if isinstance(dim, Varying) else dim for axis, dim in x.dims.items()}
        or None
        for x in examples
    )


def tie_sizes(examples: Sequence[Example], traced: Sequence[torch.Tensor]) -> None:
    """Compares the axes that have one name, so that the trace uses one symbol for them."""
    first: dict[str, object] = {}
    for example, tensor in zip(examples, traced):
        for axis, dim in example.dims.items():
            if isinstance(dim, Varying):
                bool(first.setdefault(dim.name, tensor.shape[axis]) == tensor.shape[axis])


def size_names(examples: Sequence[Example], traced: Sequence[torch.Tensor]) -> dict[str, str]:
    """For each of PyTorch's symbols: the name of its `Dim`, or else its argument and axis."""
    candidates: list[tuple[bool, bool, str, str]] = []
    for example, fake in zip(examples, traced):
        for axis, size in enumerate(getattr(fake, "shape", ())):
            if isinstance(size, torch.SymInt) and len(size.node.expr.free_symbols) == 1:
                (symbol,), dim = size.node.expr.free_symbols, example.dims.get(axis)
                given = getattr(getattr(dim, "root", dim), "__name__", None)
                given = dim.name if isinstance(dim, Varying) else given
                is_whole = size.node.expr.is_Symbol
                place = f"{'' if is_whole else 'unit of '}{example.name}.shape[{axis}]"
                candidates.append((not given, not is_whole, symbol.name, given or place))
    names: dict[str, str] = {}
    for _, _, theirs, name in sorted(candidates, key=lambda candidate: candidate[:2]):
        while name in names.values():
            name += "'"
        names.setdefault(theirs, name)
    return names
