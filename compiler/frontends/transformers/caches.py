"""Describes transformers' dynamic caches, and keeps their keys and values in our memory."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import Cache, DynamicCache, EncoderDecoderCache

from tvmcast.compiler.frontends.transformers.internals import (
    DummyLayer,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)
from tvmcast.runtime.generation.cache import CacheSpec, KeyValueCache

_ON_HOST = torch.empty(0, device="cpu")
_shadows: weakref.WeakKeyDictionary[Cache, "Shadow"] = weakref.WeakKeyDictionary()
_PAIR = operator.attrgetter("keys", "values")
_GROWING = (DynamicLayer, DynamicSlidingWindowLayer)


def parts(cache: Any) -> tuple[Any, Any]:
    """The caches of self-attention and, if there is one, of cross-attention."""
    if isinstance(cache, EncoderDecoderCache):
        return cache.self_attention_cache, cache.cross_attention_cache
    return cache, None


def obstacle(cache: Cache) -> str | None:
    """Why a step cannot be compiled over this cache, if it cannot."""
    for part in (part for part in parts(cache) if part is not None):
        if type(part) is not DynamicCache or part.offloading:
            return f"its cache is a {type(part).__name__}, and not a plain DynamicCache"
        if others := set(map(type, part.layers)) - {*_GROWING, DummyLayer}:
            return f"its cache has a {others.pop().__name__}, which is more than keys and values"
    return None


def is_filled(layer: Any) -> bool:
    return isinstance(layer, _GROWING) and layer.is_initialized and layer.keys.ndim == 4


def filled_tensors(cache: Any) -> list[torch.Tensor]:
    layers = filter(is_filled, cache.layers) if cache is not None else ()
    return [tensor for layer in layers for tensor in (layer.keys, layer.values)]


def _emptied(layer: Any) -> Any:
    window = getattr(layer, "sliding_window", None)
    return DynamicSlidingWindowLayer(window) if window else type(layer)()


class Layout(NamedTuple):
    """What a model keeps in its cache."""

    specs: tuple[CacheSpec, ...]
    used: tuple[int, ...]
    """The layers that the tensors belong to, two each."""
    crossed: tuple[int, ...]
    """The layers that have keys and values for cross-attention."""
    empty: Any

    @classmethod
    def of(cls, cache: Any) -> "Layout":
        """Reads the layout from a cache that has been used."""
        own, cross = parts(cache)
        used, crossed = (
            tuple(at for at, layer in enumerate(part.layers) if is_filled(layer)) if part else ()
            for part in (own, cross)
        )
        specs = tuple(
            CacheSpec(x.shape[1], x.shape[3], str(x.dtype).removeprefix("torch."), window)
            for layer in filter(is_filled, own.layers)
            for window in [getattr(layer, "sliding_window", 0)]
            for x in (layer.keys, layer.values)
        )
        empties = [DynamicCache() for part in (own, cross) if part is not None]
        for empty, part in zip(empties, (own, cross)):
            empty.layers = list(map(_emptied, part.layers))
        return cls(
            specs, used, crossed, EncoderDecoderCache(*empties) if empties[1:] else empties[0]
        )


class Shadow:
    """Our memory behind one of transformers' caches, whose layers hold views of it.

    Whatever replaces those views, as beam search and cropping do, is taken over at the next step.
    """

    def __init__(self, cache: Any, layout: Layout, batch: int) -> None:
        self.memory, self._layout = KeyValueCache(layout.specs, batch, _ON_HOST), layout
        self._views = filled_tensors(cache)
        if self._views:
            self.memory.start_from(self._views, cache.layers[layout.used[0]].get_seq_length())

    @classmethod
    def of(cls, cache: Any, layout: Layout, batch: int) -> "Shadow | None":
        """Finds or makes a cache's shadow. None if another model or batch filled the cache."""
        known = _shadows.get(cache)
        if known and known._layout is layout and known.memory.batch == batch:
            pairs = (x for at in layout.used for x in _PAIR(cache.layers[at]))
            if known._views and all(map(operator.is_, known._views, pairs)):
                return known
        shown = filled_tensors(cache)
        lengths = {spec.window: x.shape[2] for spec, x in zip(layout.specs, shown)}
        wanted = [
            ((batch, spec.heads, lengths.get(spec.window), spec.features), f"torch.{spec.dtype}")
            for spec in layout.specs
        ]
        if shown and [(x.shape, str(x.dtype)) for x in shown if x.is_cpu] != wanted:
            return None
        _shadows[cache] = shadow = cls(cache, layout, batch)
        return shadow

    def show(self, cache: Any, keeps_all: bool) -> None:
        """Gives the cache's layers what they would hold after the step in PyTorch."""
        memory, held = self.memory, self.memory.held
        shown = {w: min(n, w - 1) if w and not keeps_all else n for w, n in held.items()}
        self._views = memory.in_order(
            block.narrow(3, held[spec.window] - shown[spec.window], shown[spec.window])
            for spec, block in memory.blocks.items()
        )
        fill(cache, self._layout.used, self._views, held[0])


def fill(cache: Any, numbers: Sequence[int], pairs: Sequence[torch.Tensor], length: int) -> None:
    """Sets the keys and values of the layers with these `numbers`."""
    while len(cache.layers) <= numbers[-1]:
        cache.layers.append(DynamicLayer())
    for number, keys, values in zip(numbers, pairs[::2], pairs[1::2]):
        layer = cache.layers[number]
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        if layer.is_sliding:
            layer.cumulative_length = length
