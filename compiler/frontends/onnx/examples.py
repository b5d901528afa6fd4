"""The inputs that a file declares, and examples made up from that."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tvmcast.compiler.frontends.onnx.graph import Declared, Graph
from tvmcast.runtime.core.symbolic import Shape, Size, Symbol
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arrays import Array
from tvmcast.runtime.execution.pieces import Held, Input, size_name

LENGTH = 23
"""It is below any limit on a sequence's length, and no layer's own size is likely to equal it."""
_BATCH = 3
_GUESSES = (LENGTH, 224), (224, 512), (16384, 512)
"""A sequence's length and an image's side. A deep pyramid needs a side that halves many times."""


def varying(name: str) -> Size:
    return Symbol(size_name(name)).expr


def shape_of(name: str, declared: Declared) -> Shape | None:
    """A size that has no name takes that of its value and its axis."""
    if declared.shape is None:
        return None
    return tuple(
        n if isinstance(n, int) else varying(f"{name}.{axis}" if n is None else str(n))
        for axis, n in enumerate(declared.shape)
    )


def inputs_of(graph: Graph, pinned: object) -> list[Input]:
    """`pinned` gives numbers to some of the named sizes."""
    if not isinstance(pinned, Mapping | None):
        raise ArgumentError("dynamic_shapes: for an ONNX model, expected a dict of named sizes")
    shapes = {name: shape_of(name, graph.declared[name]) for name in graph.inputs}
    named = {str(n) for shape in shapes.values() for n in shape or () if not isinstance(n, int)}
    numbers = {size_name(str(name)): value for name, value in (pinned or {}).items()}
    for name, value in numbers.items():
        if name not in named or type(value) is not int or value < 0:
            raise ArgumentError(
                f"dynamic_shapes: expected a number for any of the sizes {sorted(named)}, "
                f"got {name!r}: {value!r}"
            )
    return [
        Input(
            name,
            graph.declared[name].dtype or "",
            shape and tuple(numbers.get(str(n), n) for n in shape),
        )
        for name, shape in shapes.items()
    ]


def sizes_in(inputs: Sequence[Input], shapes: Sequence[Sequence[int]]) -> dict[str, int] | None:
    """The value of each named size, unless one has two."""
    pairs = (pair for each, shape in zip(inputs, shapes) for pair in zip(each.shape or (), shape))
    found = {(str(size), extent) for size, extent in pairs if not isinstance(size, int)}
    return dict(sorted(found)) if len(dict(found)) == len(found) else None


def filled(shape: Sequence[int], dtype: str, sizes: Shape, value: int = 0) -> Held:
    """A made-up input that has one value everywhere, and takes no memory."""
    values = np.broadcast_to(np.array(value, arrays.numpy_dtype(dtype)), shape)
    return Held(Array(values, dtype), sizes)


def made_up(inputs: Sequence[Input], given: Sequence[Held] = ()) -> Iterator[list[Held]]:
    """Examples to try in turn: for text and images, and then for models that need longer inputs.

    They keep the sizes of the `given` ones, but for 0 and 1, at which nothing can stay dynamic.
    """
    if any(each.shape is None for each in inputs) and not given:
        return
    shapes = [x.sizes for x in given] or [each.shape or () for each in inputs]
    seen = []
    for length, side in _GUESSES:
        pairs = (pair for x in given for pair in zip(x.sizes, x.array.values.shape))
        chosen = {str(size): extent for size, extent in pairs if extent > 1}
        for shape in shapes:
            for axis, size in enumerate(shape):
                is_batch = axis == 0 and len(shape) > 1
                guess = _BATCH if is_batch else side if len(shape) > 3 else length
                chosen.setdefault(str(size), guess)
        # Exporters name a sum of sizes by its formula.
        for name in chosen:
            with contextlib.suppress(KeyError):
                terms = [term.strip() for term in name.split("+")]
                chosen[name] = sum(int(x) if x.isdecimal() else chosen[x] for x in terms)
        extents = [[n if isinstance(n, int) else chosen[str(n)] for n in x] for x in shapes]
        if extents not in seen:
            seen.append(extents)
            yield list(map(filled, extents, (each.dtype for each in inputs), shapes))
