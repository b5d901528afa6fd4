"""transformers' dynamic caches over ours: as a trace sees them, and as `generate` does."""

import contextlib
import copy
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from transformers import cache_utils
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from tvmcast.runtime.generation.cache import KeyValueCache, Slab, windows_of
from tvmcast.runtime.torch_compat import pytree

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
    for part in (part for part in parts(cache) if part is not None):
        if type(part) is not DynamicCache or part.offloading:
            return f"its cache is a {type(part).__name__}, and not a plain DynamicCache"
        if others := set(map(type, part.layers)) - {*_GROWING, cache_utils.DummyLayer}:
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

    slabs: tuple[Slab, ...]
    used: tuple[int, ...]
    """The layers that the slabs belong to, two each."""
    crossed: tuple[int, ...]
    """The layers that have keys and values for cross-attention."""
    empty: Any

    @classmethod
    def of(cls, cache: Any) -> "Layout":
        """From a cache that has been used."""
        own, cross = parts(cache)
        used, crossed = (
            tuple(at for at, layer in enumerate(part.layers) if is_filled(layer)) if part else ()
            for part in (own, cross)
        )
        slabs = tuple(
            Slab(x.shape[1], x.shape[3], str(x.dtype).removeprefix("torch."), window)
            for layer in filter(is_filled, own.layers)
            for window in [getattr(layer, "sliding_window", 0)]
            for x in (layer.keys, layer.values)
        )
        empties = [DynamicCache() for part in (own, cross) if part is not None]
        for empty, part in zip(empties, (own, cross)):
            empty.layers = list(map(_emptied, part.layers))
        return cls(
            slabs, used, crossed, EncoderDecoderCache(*empties) if empties[1:] else empties[0]
        )


class _TracedLayer(DynamicLayer):
    """Writes into buffers that are longer than what they hold. Masks apply any window."""

    def __init__(self, buffers: Sequence[torch.Tensor], past: Any, held: Any, window: int) -> None:
        super().__init__()
        self._buffers, self._past, self._held = buffers, past, held
        self.is_initialized, self.is_sliding, self.sliding_window = True, bool(window), window

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        count = keys.shape[2]
        positions = torch.arange(count) + self._held
        self._past, self._held = self._past + count, self._held + count
        self.keys, self.values = (
            buffer.index_copy_(2, positions, new)[:, :, : self._held]
            for buffer, new in zip(self._buffers, (keys, values))
        )
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._past

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: Any) -> Any:
        return self._held + query_length, self._past - self._held


class _CrossLayer(DynamicLayer):
    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        self.keys, self.values, self.is_initialized = keys, values, True
        return keys, values

    def get_seq_length(self) -> Any:
        return self.keys.shape[2] if self.keys is not None else 0


@contextlib.contextmanager
def _with_every_mask() -> Iterator[None]:
    """A trace keeps every mask, but only after comparing sizes, which it would then assume."""
    stock = ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
    ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = lambda *args, **kwargs: stock(
        *args, **kwargs | {"allow_is_causal_skip": False}
    )
    try:
        yield
    finally:
        # What was set is an override, and one that stayed would look like a change to the model.
        del ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
        if ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is not stock:
            ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = stock


def traced_step(
    forward: Callable[..., object],
    layout: Layout,
    names: tuple[str, str],
    /,
    tvmcast_cross: Sequence[torch.Tensor],
    tvmcast_rulers: Sequence[torch.Tensor],
    tvmcast_buffers: Sequence[torch.Tensor],
    **named: Any,
) -> tuple[Any, list[torch.Tensor]]:
    """Calls the model with a cache over these tensors. `names` are the cache's and the tokens'.

    Gives its result, with the first ruler in the cache's place, and any new cross-attention pairs.
    """
    count, cache = named[names[1]].shape[1], copy.copy(layout.empty)
    own, cross = (copy.copy(part) for part in parts(layout.empty))
    held = {w: x.shape[0] - count for w, x in zip(windows_of(layout.slabs), tvmcast_rulers)}
    own.layers = list(map(copy.copy, own.layers))
    for at, number in enumerate(layout.used):
        window, pair = layout.slabs[2 * at].window, tvmcast_buffers[2 * at : 2 * at + 2]
        own.layers[number] = _TracedLayer(pair, held[0], held[window], window)
    if cross is None:
        cache = own
    else:
        cross.layers = [_CrossLayer() for _ in cross.layers]
        for number, *pair in zip(layout.crossed, tvmcast_cross[::2], tvmcast_cross[1::2]):
            cross.layers[number].update(*pair)
        cache.self_attention_cache, cache.cross_attention_cache = own, cross
        cache.is_updated = {at: is_filled(layer) for at, layer in enumerate(cross.layers)}
    with _with_every_mask():
        result = forward(**named, **{names[0]: cache})
    result = pytree.tree_map(
        lambda x: tvmcast_rulers[0] if x is cache else x, result, is_leaf=lambda x: x is cache
    )
    return result, [] if tvmcast_cross else filled_tensors(cross)


class Shadow:
    """Our memory behind one of transformers' caches, whose layers hold views of it.

    Whatever replaces those views, as beam search and cropping do, is taken over at the next step.
    """

    def __init__(self, cache: Any, layout: Layout, batch: int) -> None:
        self.memory, self._layout = KeyValueCache(layout.slabs, batch, _ON_HOST), layout
        self._views = filled_tensors(cache)
        if self._views:
            self.memory.start_from(self._views, cache.layers[layout.used[0]].get_seq_length())

    @classmethod
    def of(cls, cache: Any, layout: Layout, batch: int) -> "Shadow | None":
        """None if the cache holds what this model and batch would not have put there."""
        known = _shadows.get(cache)
        if known and known._layout is layout and known.memory.batch == batch:
            pairs = (x for at in layout.used for x in _PAIR(cache.layers[at]))
            if known._views and all(map(operator.is_, known._views, pairs)):
                return known
        shown = filled_tensors(cache)
        lengths = {slab.window: x.shape[2] for slab, x in zip(layout.slabs, shown)}
        wanted = [
            ((batch, slab.heads, lengths.get(slab.window), slab.features), f"torch.{slab.dtype}")
            for slab in layout.slabs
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
            block.narrow(3, held[slab.window] - shown[slab.window], shown[slab.window])
            for slab, block in memory.blocks.items()
        )
        fill(cache, self._layout.used, self._views, held[0])


def fill(cache: Any, numbers: Sequence[int], pairs: Sequence[torch.Tensor], length: int) -> None:
    while len(cache.layers) <= numbers[-1]:
        cache.layers.append(DynamicLayer())
    for number, keys, values in zip(numbers, pairs[::2], pairs[1::2]):
        layer = cache.layers[number]
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        if layer.is_sliding:
            layer.cumulative_length = length
