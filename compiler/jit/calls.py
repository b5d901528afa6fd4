"""Finds or compiles the graph for a call of any module, and runs it."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tvmcast.compiler.jit.kinds import ForPyTorch, kind_among
from tvmcast.compiler.jit.variants import Variant, Variants
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution.constraints import Constraints
from tvmcast.runtime.execution.structure import put_together
from tvmcast.runtime.torch_compat import profiler_span


def by_name(forward: Callable[..., object], positional: Sequence[str], /, **named: Any) -> object:
    """Calls `forward`, passing the arguments with these names by position."""
    return forward(*[named.pop(name) for name in positional], **named)


def _is_open(value: object) -> bool:
    """Whether it is a mapping that a model may add to, as sentence-transformers' do."""
    return type(value) is dict or isinstance(value, collections.UserDict)


def _with_own_mappings(
    forward: Callable[..., object], mappings: Mapping[str, type], /, **named: Any
) -> object:
    """Calls `forward` on copies of its mappings, so that a trace shows what it adds to them.

    Returns its result, or else the name of the mapping that it returned, and each mapping after.
    """
    own = {name: kind(named[name]) for name, kind in mappings.items()}
    result = forward(**named | own)
    returned = next((name for name, mapping in own.items() if mapping is result), None)
    return None if returned else result, returned, {name: dict(x) for name, x in own.items()}


def _is_one_token(value: object) -> bool:
    """Whether a piece is given one token of one sequence, which has faster kernels."""
    return isinstance(value, torch.Tensor) and value.ndim == 3 and value.shape[:2] == (1, 1)


def call(variants: Variants, forward: Callable[..., object], named: dict[str, Any]) -> object:
    mappings = {name: type(value) for name, value in named.items() if _is_open(value)}
    plain = {**named, **{name: dict(named[name]) for name in mappings}}
    is_token = bool(variants.subject.path) and _is_one_token(next(iter(named.values()), None))
    key = frozenset(named), is_token, *mappings.values()
    kind, tensors = kind_among(variants.kinds[key], plain)
    shapes = tuple(tuple(tensor.shape) for tensor in tensors)

    def make() -> tuple[Variant, Constraints]:
        function = functools.partial(_with_own_mappings, forward, mappings)
        example = kind.arguments.with_tensors(tensors)
        variant = variants.add(kind, shapes, function, example, kind.attempts(shapes, not is_token))
        return variant, variant.interface.constraints

    variant, _ = kind.graphs.find(shapes, make)
    model = variant.model()
    try:
        with profiler_span("optimized model"):
            _, results = model._run(tensors)
    except ArgumentError as error:
        raise ForPyTorch(str(error)) from None
    outputs = variant.placed([array.values for array in results[: variant.interface.outputs]])
    result, returned, after = put_together(variant.interface.result, [*outputs, *tensors])
    for name, contents in after.items():
        for key in named[name].keys() - contents.keys():
            del named[name][key]
        named[name].update(contents)
    return named[returned] if returned else result
