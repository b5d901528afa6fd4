"""Runs a call of an optimised model that extends one of transformers' caches."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from tvmcast.compiler.frontends.torch.capture.reads import HasEffects
from tvmcast.compiler.frontends.transformers import caches, images, steps
from tvmcast.compiler.frontends.transformers.caches import Layout, Shadow
from tvmcast.compiler.frontends.transformers.internals import DynamicLayer
from tvmcast.compiler.jit.kinds import Kind, NotOneGraph, kind_among
from tvmcast.compiler.jit.variants import Variant, Variants
from tvmcast.runtime.execution.constraints import Constraints
from tvmcast.runtime.execution.structure import put_together
from tvmcast.runtime.generation.state import State
from tvmcast.runtime.generation.step import Step, step_shapes
from tvmcast.runtime.torch_compat import profiler_span
from tvmcast.runtime.torch_compat.tracing import compile_lock

_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")
_IS_FIRST = "tvmcast_is_first"


def _is_alone(batch: int, count: int, memory: State) -> bool:
    """Whether it adds one token to one sequence: the commonest step, which has faster kernels."""
    return batch == count == 1 and memory.length > 0


def _layout(
    variants: Variants,
    forward: Callable[..., object],
    named: Mapping[str, Any],
    names: tuple[str, str],
) -> Layout:
    cache = named[names[0]]
    kinds = [(type(x), getattr(x, "sliding_window", 0)) for x in caches.parts(cache)[0].layers]
    # A cache that was made with no configuration gets its layers as it is used.
    is_plain = {(DynamicLayer, 0)}.issuperset(kinds)
    known, key = variants.cache_layouts, (type(cache), *(() if is_plain else kinds))
    if key not in known:
        with compile_lock:
            variants.require_whole("it is given a cache")
            probe = functools.partial(steps.layout_of, forward, named, names, variants.reads)
            try:
                known.setdefault(key, variants.guarding(probe))
            except HasEffects as effect:
                known[key] = str(effect)
    if isinstance(known[key], str):
        raise NotOneGraph(known[key])
    return known[key]


def _filled_in(named: dict[str, Any], tokens: str, past: int, takes_mask: bool) -> None:
    """Fills in arguments, so that one graph serves any padding and any number of drafts."""
    (batch, count), prefix = named[tokens].shape[:2], "decoder_" * tokens.startswith("decoder_")
    device = named[tokens].device
    if takes_mask and not prefix and "attention_mask" not in named:
        named["attention_mask"] = torch.ones(batch, past + count, dtype=torch.int64, device=device)
    mask, positions = (named.get(prefix + name) for name in ("attention_mask", "position_ids"))
    if mask is not None and getattr(mask, "shape", None) != (batch, past + count):
        raise NotOneGraph("its attention mask is not [batch, past and new tokens]")
    if isinstance(kept := named.get(steps.LOGITS_TO_KEEP), int) and kept > 1 and count > 1:
        named[steps.LOGITS_TO_KEEP] = torch.arange(count, device=device)[-kept:]
    if batch > 1 and getattr(positions, "shape", None) == (1, count):
        named[f"{prefix}position_ids"] = named[f"{prefix}position_ids"].expand(batch, count)


def _added(
    variants: Variants,
    kind: Kind,
    function: Callable[..., object],
    tensors: Sequence[torch.Tensor],
    memory: State,
    tokens: str,
) -> tuple[tuple[Variant, Step], Constraints]:
    """Compiles a graph for this step."""
    named, shapes = kind.arguments.with_tensors(tensors), tuple(tuple(x.shape) for x in tensors)
    (batch, count), by_name = named[tokens].shape[:2], dict(zip(kind.arguments.names, shapes))
    is_batched = not _is_alone(batch, count, memory)
    attempts = (
        steps.dims_of(
            by_name,
            tokens,
            memory,
            is_batched and batch >= n,
            kind.dims(shapes, True, n),
            _IS_FIRST in named,
        )
        for n in (0, 2)
    )
    variant = variants.add(kind, shapes, function, steps.example_of(named, memory, count), attempts)
    interface = variant.interface
    if interface.layouts or min(interface.writes, default=0) < len(tensors) + len(
        memory.lengths(0)
    ):
        raise NotOneGraph("it writes to an argument, or depends on its strides", kind)
    step = Step("main", interface, memory.specs)
    if not step.constraints.allow(step_shapes(tensors, memory, count)):
        raise NotOneGraph("its graph holds only for other sizes than this step's", kind)
    return (variant, step), step.constraints


def call(
    variants: Variants,
    forward: Callable[..., object],
    named: dict[str, Any],
    cache_name: str,
    takes_mask: bool,
) -> object:
    """Runs a step as one graph, or raises `NotOneGraph`."""
    cache = named[cache_name]
    tokens = next((name for name in _TOKENS if getattr(named.get(name), "ndim", 0) >= 2), None)
    if (reason := caches.obstacle(cache)) or not tokens or not named[tokens].numel():
        raise NotOneGraph(reason or "it is given a cache, and no tokens")
    if named.get("use_cache") is False:
        raise NotOneGraph("it is given a cache, and told not to use it")
    device = next(variants.subject.module.parameters(), named[tokens]).device
    layout = _layout(variants, forward, named, (cache_name, tokens))
    (own, cross), (batch, count) = caches.parts(named.pop(cache_name)), named[tokens].shape[:2]
    named["tvmcast_cross"] = crossed = caches.filled_tensors(cross)
    shadow = Shadow.of(own, layout, batch, device)
    if not shadow or (crossed and not all(map(cache.is_updated.get, layout.crossed))):
        raise NotOneGraph("its cache was not filled by this model, for this batch")
    memory = shadow.memory
    # With no keys, a mask need not cover the past: a model may multiply its new tokens by it.
    _filled_in(named, tokens, memory.length, takes_mask and bool(layout.used))
    replaced = images.flatten(named)
    # Tokens' types say which of a first prompt's see each other.
    has_types = any("token_type_ids" in name for name in named)
    if not memory.length and (layout.slots or has_types):
        named[_IS_FIRST] = True
    key: Hashable = frozenset(named), id(layout), _is_alone(batch, count, memory), count == 1
    keeps_all = any(getattr(layer, "record_past", False) for layer in own.layers)
    kind, tensors = kind_among(variants.kinds[key], named)
    memory.reserve(count, keeps_all)
    function = functools.partial(steps.traced_step, forward, layout, (cache_name, tokens))
    make = functools.partial(_added, variants, kind, function, tensors, memory, tokens)
    (variant, step), sizes = kind.graphs.find(step_shapes(tensors, memory, count), make)
    with profiler_span("optimized model"):
        outputs = step(variant.model()._instance, sizes, tensors, memory, count)
    # The cache stands in the place of the first length.
    result, new_pairs = put_together(
        variant.interface.result, [*variant.placed(outputs), *tensors, cache]
    )
    shadow.show(own, keeps_all)
    if new_pairs:
        caches.fill(cross, layout.crossed, new_pairs, new_pairs[0].shape[2])
        cache.is_updated |= dict.fromkeys(layout.crossed, True)
    return images.restored(result, replaced)
