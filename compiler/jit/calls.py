"""Finds or compiles the graph for a call of any module, and runs it."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tvmcast.compiler.jit.kinds import ForPyTorch, Kind, kind_among
from tvmcast.compiler.jit.variants import Variant, Variants
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution.model import Shapes
from tvmcast.runtime.execution.structure import put_together
from tvmcast.runtime.torch_compat import profiler_span
from tvmcast.runtime.torch_compat.tracing import compile_lock


def by_name(forward: Callable[..., object], positional: Sequence[str], /, **named: Any) -> object:
    """Calls `forward`, passing the arguments with these names by position."""
    return forward(*[named.pop(name) for name in positional], **named)


def _is_open(value: object) -> bool:
    """Whether it is a mapping that a model may add to, as sentence-transformers' do."""
    return type(value) is dict or isinstance(value, collections.UserDict)


def _with_own_mappings(
    forward: Callable[..., object], mappings: Mapping[str, type], /, **named: Any
) -> object:
    """The result, or else the name of the mapping that it is, and each mapping afterwards."""
    own = {name: kind(named[name]) for name, kind in mappings.items()}
    result = forward(**named | own)
    returned = next((name for name, mapping in own.items() if mapping is result), None)
    return None if returned else result, returned, {name: dict(x) for name, x in own.items()}


def _fitting(kind: Kind, shapes: Shapes) -> Variant | None:
    return next((variant for variant in kind.variants if variant.fits(shapes)), None)


def call(variants: Variants, forward: Callable[..., object], named: dict[str, Any]) -> object:
    mappings = {name: type(value) for name, value in named.items() if _is_open(value)}
    plain = {**named, **{name: dict(named[name]) for name in mappings}}
    kind, tensors = kind_among(variants.kinds[frozenset(named), *mappings.values()], plain)
    shapes = tuple(tuple(tensor.shape) for tensor in tensors)
    if not (variant := _fitting(kind, shapes)):
        with compile_lock:
            if not (variant := _fitting(kind, shapes)):
                function = functools.partial(_with_own_mappings, forward, mappings)
                example = kind.arguments.with_tensors(tensors)
                variant = variants.add(kind, shapes, function, example, kind.attempts(shapes))
                kind.variants.append(variant)
    model = variant.model()
    try:
        with profiler_span("optimized model"):
            _, results = model._run(tensors)
    except ArgumentError as error:
        raise ForPyTorch(str(error)) from None
    outputs = [array.values for array in results[: variant.interface.outputs]]
    result, returned, after = put_together(variant.interface.result, [*outputs, *tensors])
    for name, contents in after.items():
        for key in named[name].keys() - contents.keys():
            del named[name][key]
        named[name].update(contents)
    return named[returned] if returned else result
