"""Describes transformers' dynamic caches, and keeps what they hold in our memory."""

import copy
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from transformers import Cache, DynamicCache, EncoderDecoderCache

from tvmcast.compiler.frontends.transformers.internals import (
    KNOWN_LAYERS,
    DynamicLayer,
    LinearAttentionLayer,
)
from tvmcast.runtime.generation.state import KeysSpec, RecurrentSpec, Spec, State

_shadows: weakref.WeakKeyDictionary[Cache, "Shadow"] = weakref.WeakKeyDictionary()
_RECURRENT = ("conv_states", "recurrent_states")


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
        if others := set(map(type, part.layers)) - KNOWN_LAYERS:
            return f"its cache has a {others.pop().__name__}, which is an unknown kind of state"
        if any(x.record_past for x in part.layers if isinstance(x, LinearAttentionLayer)):
            return "its cache records the history of a recurrent state, as for drafts"
    return None


def is_filled(layer: Any) -> bool:
    """Whether it holds keys and values."""
    return isinstance(layer, DynamicLayer) and layer.is_initialized and layer.keys.ndim == 4


def filled_tensors(cache: Any) -> list[torch.Tensor]:
    layers = filter(is_filled, cache.layers) if cache is not None else ()
    return [tensor for layer in layers for tensor in (layer.keys, layer.values)]


class Slot(NamedTuple):
    """Where a cache keeps one tensor of recurrent state."""

    layer: int
    field: str
    key: int

    def get(self, cache: Any) -> Any:
        return getattr(cache.layers[self.layer], self.field)[self.key]

    def put(self, cache: Any, tensor: torch.Tensor) -> None:
        layer = cache.layers[self.layer]
        getattr(layer, self.field)[self.key] = tensor
        getattr(layer, f"is_{self.field}_initialized")[self.key] = True


def filled_slots(cache: Any) -> Iterator[Slot]:
    for at, layer in enumerate(cache.layers):
        for field in _RECURRENT if isinstance(layer, LinearAttentionLayer) else ():
            yield from (Slot(at, field, k) for k, x in vars(layer)[field].items() if x is not None)


def lengths_in(cache: Any) -> set[int]:
    """How many positions each layer that holds something has seen."""
    recurrent = {slot.layer for slot in filled_slots(cache)}
    used = (x for at, x in enumerate(cache.layers) if at in recurrent or is_filled(x))
    return {int(layer.get_seq_length()) for layer in used}


def _emptied(layer: Any) -> Any:
    """A layer with no tensors. It keeps the flags and sizes that a step gave a recurrent state."""
    empty = copy.copy(layer)
    if isinstance(layer, DynamicLayer):
        empty.keys, empty.values, empty.is_initialized = None, None, False
        empty.cumulative_length = 0
    for field in _RECURRENT if isinstance(layer, LinearAttentionLayer) else ():
        setattr(empty, field, dict.fromkeys(getattr(layer, field)))
        empty.cumulative_length_linear = None
    return empty


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _specs_in(cache: Any) -> tuple[Spec, ...]:
    keys = (
        KeysSpec(x.shape[1], x.shape[3], _dtype(x), getattr(layer, "sliding_window", 0))
        for layer in filter(is_filled, cache.layers)
        for x in (layer.keys, layer.values)
    )
    states = (slot.get(cache) for slot in filled_slots(cache))
    return *keys, *(RecurrentSpec(tuple(x.shape[1:]), _dtype(x)) for x in states)


class Layout(NamedTuple):
    """What a model keeps in its cache."""

    specs: tuple[Spec, ...]
    """Two for each of `used`, and then one for each of `slots`."""
    used: tuple[int, ...]
    """The layers that have keys and values for self-attention."""
    slots: tuple[Slot, ...]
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
        empties = [DynamicCache() for part in (own, cross) if part is not None]
        empty = EncoderDecoderCache(*empties) if empties[1:] else empties[0]
        for each, part in zip(empties, (own, cross)):
            each.layers = list(map(_emptied, part.layers))
        return cls(_specs_in(own), used, tuple(filled_slots(own)), crossed, empty)

    def tensors_in(self, cache: Any) -> list[Any]:
        layers = (cache.layers[at] for at in self.used)
        pairs = (x for layer in layers for x in (layer.keys, layer.values))
        return [*pairs, *(slot.get(cache) for slot in self.slots)]

    def recurrent_layers(self, cache: Any) -> Iterator[tuple[Any, Any]]:
        """Each layer of `cache` that has a recurrent state, and the same one of `empty`."""
        numbers, empty = dict.fromkeys(slot.layer for slot in self.slots), parts(self.empty)[0]
        return ((cache.layers[at], empty.layers[at]) for at in numbers)


def _can_go_on(cache: Any, layout: Layout, batch: int, device: torch.device) -> bool:
    """Whether the cache is as this model would have left it, for this batch."""
    if _specs_in(cache) != layout.specs or tuple(filled_slots(cache)) != layout.slots:
        return False
    tensors, keys = filled_tensors(cache), layout.specs[: 2 * len(layout.used)]
    held = {(spec[-1], x.shape[2]) for spec, x in zip(keys, tensors)}
    tensors += [slot.get(cache) for slot in layout.slots]
    pairs = layout.recurrent_layers(cache)
    return (
        len(held) == len(dict(held))
        and all(x.device == device and len(x) == batch for x in tensors)
        and all(x.has_previous_state == y.has_previous_state for x, y in pairs)
    )


class Shadow:
    """Our memory behind one of transformers' caches, whose layers hold views of it.

    Whatever replaces those views, as beam search and cropping do, is taken over at the next step.
    """

    def __init__(self, layout: Layout, batch: int, device: torch.device) -> None:
        self.memory = State(layout.specs, batch, torch.empty(0, device=device))
        self._layout, self._device = layout, device
        self._views: list[torch.Tensor] = []

    def _is_shown_in(self, cache: Any) -> bool:
        if not self._views or not all(
            map(operator.is_, self._views, self._layout.tensors_in(cache))
        ):
            return False
        # A reset leaves a recurrent layer its tensors.
        pairs = self._layout.recurrent_layers(cache)
        return all(x.has_previous_state == y.has_previous_state for x, y in pairs)

    @classmethod
    def of(cls, cache: Any, layout: Layout, batch: int, device: torch.device) -> "Shadow | None":
        """Finds or makes a cache's shadow. None if another model or batch filled the cache."""
        known = _shadows.get(cache)
        is_same = known and known._layout is layout and known.memory.batch == batch
        if known and is_same and known._device == device and known._is_shown_in(cache):
            return known
        shadow, lengths = cls(layout, batch, device), lengths_in(cache)
        if any(lengths):
            if len(lengths) > 1 or not _can_go_on(cache, layout, batch, device):
                return None
            shadow.memory.start_from(layout.tensors_in(cache), *lengths)
        _shadows[cache] = shadow
        return shadow

    def show(self, cache: Any, keeps_all: bool) -> None:
        """Gives the cache's layers what they would hold after the step in PyTorch."""
        memory, layout = self.memory, self._layout
        self._views = views = memory.in_order(x.in_use(keeps_all) for x in memory.groups)
        fill(cache, layout.used, views, memory.length)
        for slot, view in zip(layout.slots, views[2 * len(layout.used) :]):
            slot.put(cache, view)
        for layer, empty in layout.recurrent_layers(cache):
            layer.has_previous_state |= empty.has_previous_state
            layer.conv_kernel_size |= empty.conv_kernel_size
            layer.dtype, layer.device = empty.dtype, empty.device
            layer.cumulative_length_linear = torch.full((), memory.length, device=self._device)


def fill(cache: Any, numbers: Sequence[int], pairs: Sequence[torch.Tensor], length: int) -> None:
    """Sets the keys and values of the layers with these `numbers`."""
    while len(cache.layers) <= max(numbers, default=0):
        cache.layers.append(DynamicLayer())
    for number, keys, values in zip(numbers, pairs[::2], pairs[1::2]):
        layer = cache.layers[number]
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        if layer.is_sliding:
            layer.cumulative_length = length
