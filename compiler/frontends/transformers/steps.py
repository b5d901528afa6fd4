"""Traces one step of generation: a call of the model that extends its cache in place.

Both `compile` and `optimize` trace their steps here. After the model's own arguments, a step takes
the cache's lengths as size inputs, and its buffers, whose capacity is symbolic.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tvmcast.compiler.frontends.torch.capture.examples import PerTensor, SizeInput, Varying
from tvmcast.compiler.frontends.torch.capture.reads import Reads
from tvmcast.compiler.frontends.torch.capture.rehearsal import in_pytorch, rehearsal
from tvmcast.compiler.frontends.transformers import narrow_keys
from tvmcast.compiler.frontends.transformers.caches import (
    Layout,
    filled_tensors,
    is_filled,
    lengths_in,
    obstacle,
    parts,
)
from tvmcast.compiler.frontends.transformers.internals import (
    DynamicLayer,
    LinearAttentionLayer,
    with_every_mask,
)
from tvmcast.runtime.generation.state import KeysSpec, State, windows_of
from tvmcast.runtime.torch_compat import pytree

LOGITS_TO_KEEP = "logits_to_keep"


def layout_of(
    forward: Callable[..., object], named: Mapping[str, Any], names: tuple[str, str], reads: Reads
) -> Layout | str:
    """Learns what a model keeps by calling it on a copy of its cache, or says why that is no use.

    `names` are those of the cache and of the tokens.
    """
    given, rest = named[names[0]], {k: x for k, x in named.items() if k != names[0]}
    cache = copy.deepcopy(given)
    with rehearsal(forward, rest, reads):
        in_pytorch(forward, **rest, **{names[0]: cache})
    if reason := obstacle(cache):
        return reason
    if not (lengths := lengths_in(parts(cache)[0])):
        return "it keeps nothing in its cache"
    if lengths != {max(lengths_in(parts(given)[0]), default=0) + named[names[1]].shape[1]}:
        return "its cache does not grow by one position for each token"
    return Layout.of(cache)


class _TracedLayer(DynamicLayer):
    """Writes into buffers that are longer than what they hold. Masks apply any window."""

    def attach(self, buffers: Sequence[torch.Tensor], past: Any, held: Any, window: int) -> None:
        self._buffers, self._past, self._held = buffers, past, held
        self.is_initialized, self.is_sliding, self.sliding_window = True, bool(window), window

    def _extended(self, buffer: torch.Tensor, at: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        if buffer.dtype is new.dtype:
            return buffer.index_copy_(2, at, new)[:, :, : self._held]
        return self._extended(buffer, at, narrow_keys.stored(new, buffer.dtype)).to(new.dtype)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        count = keys.shape[2]
        positions = torch.arange(count, device=keys.device) + self._held
        self._past, self._held, self.is_initialized = self._past + count, self._held + count, True
        self.keys, self.values = (
            self._extended(buffer, positions, new)
            for buffer, new in zip(self._buffers, (keys, values))
        )
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._past

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: Any) -> Any:
        return self._held + query_length, self._past - self._held


class _Count:
    """Stands in for the tensor in which a recurrent layer counts positions."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def add_(self, count: Any) -> None:
        self.value = self.value + count


class _TracedRecurrent(LinearAttentionLayer):
    def get_seq_length(self) -> Any:
        return self.cumulative_length_linear.value


class _TracedHybrid(_TracedLayer, _TracedRecurrent):
    pass


def _traced_cache(
    layout: Layout, held: Mapping[int, Any], buffers: Sequence[torch.Tensor], is_first: bool
) -> Any:
    """A cache for self-attention whose layers update `buffers` in place."""
    cache = copy.copy(parts(layout.empty)[0])
    empties, cache.layers = cache.layers, list(map(copy.copy, cache.layers))
    for at, layer in enumerate(cache.layers):
        if isinstance(layer, LinearAttentionLayer):
            vars(layer).update({k: dict(x) for k, x in vars(layer).items() if isinstance(x, dict)})
            layer.__class__ = _TracedHybrid if at in layout.used else _TracedRecurrent
            layer.cumulative_length_linear = _Count(held[0])
            layer.has_previous_state = {
                key: has and not is_first for key, has in empties[at].has_previous_state.items()
            }
        elif at in layout.used:
            layer.__class__ = _TracedLayer
    for at, number in enumerate(layout.used):
        window = getattr(empties[number], "sliding_window", 0)
        cache.layers[number].attach(buffers[2 * at : 2 * at + 2], held[0], held[window], window)
        cache.layers[number].is_initialized = not is_first
    for slot, buffer in zip(layout.slots, buffers[2 * len(layout.used) :]):
        slot.put(cache, buffer)
    return cache


class _CrossLayer(DynamicLayer):
    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        self.keys, self.values, self.is_initialized = keys, values, True
        return keys, values

    def get_seq_length(self) -> Any:
        return self.keys.shape[2] if self.keys is not None else 0


def traced_step(
    forward: Callable[..., object],
    layout: Layout,
    names: tuple[str, str],
    /,
    tvmcast_cross: Sequence[torch.Tensor],
    tvmcast_lengths: Sequence[torch.Tensor],
    tvmcast_buffers: Sequence[torch.Tensor],
    tvmcast_is_first: bool = False,
    **named: Any,
) -> tuple[Any, list[torch.Tensor]]:
    """Calls the model with a cache over these tensors. `names` are the cache's and the tokens'.

    Returns its result, with the first length in the cache's place, and any new cross-attention
    keys and values. With `tvmcast_is_first` the model is told that it has no recurrent state yet.
    """
    count, cache = named[names[1]].shape[1], copy.copy(layout.empty)
    held = {w: x.shape[0] - count for w, x in zip(windows_of(layout.specs), tvmcast_lengths)}
    held = dict.fromkeys(held, 0) if tvmcast_is_first else held
    own = _traced_cache(layout, held, tvmcast_buffers, tvmcast_is_first)
    cross = copy.copy(parts(layout.empty)[1])
    if cross is None:
        cache = own
    else:
        cross.layers = [_CrossLayer() for _ in cross.layers]
        for number, *pair in zip(layout.crossed, tvmcast_cross[::2], tvmcast_cross[1::2]):
            cross.layers[number].update(*pair)
        cache.self_attention_cache, cache.cross_attention_cache = own, cross
        cache.is_updated = {at: is_filled(layer) for at, layer in enumerate(cross.layers)}
    with with_every_mask():
        result = forward(**named, **{names[0]: cache})
    result = pytree.tree_map(
        lambda x: tvmcast_lengths[0] if x is cache else x, result, is_leaf=lambda x: x is cache
    )
    return result, [] if tvmcast_cross else filled_tensors(cross)


def example_of(named: Mapping[str, Any], memory: State, count: int) -> dict[str, Any]:
    """The arguments to trace `traced_step` with, for `count` tokens that `memory` has room for."""
    # Export takes a symbolic size from a tensor's shape.
    lengths = [torch.empty(n, dtype=torch.uint8, device="cpu") for n in memory.lengths(count)]
    return {**named, "tvmcast_lengths": lengths, "tvmcast_buffers": memory.buffers}


def dims_of(
    shapes: Mapping[str, Sequence[int]],
    tokens: str,
    memory: State,
    has_batch: bool,
    others: PerTensor,
    is_first: bool = False,
) -> PerTensor:
    """Gives each size of a step its symbol. `others` has those that play no part in the cache.

    Each is traced at a value of its own, so that none is taken for another.
    """
    (rows, count), prefix = shapes[tokens][:2], "decoder_" * tokens.startswith("decoder_")
    batch, dims = Varying("batch") if has_batch else None, PerTensor()
    for name, shape in shapes.items():
        roles = {0: batch} if shape[:1] == (rows,) else {}
        if name == f"{prefix}attention_mask" and not is_first:
            roles[1] = Varying("length", count + 5)
        elif name == LOGITS_TO_KEEP:
            roles = {0: Varying("scored")}
        elif name.startswith("mm_encoder_outputs") and tuple(shape[:-2]) in ((), (1,)):
            kind = name.partition("]")[0]
            dims[name] = {-2: Varying(f"rows of {kind}")} if shape[1:] else {}
            continue
        elif name == "position_ids" and len(shape) == 3:
            # It has a position along each of an image's axes.
            new = Varying("new tokens", count) if count > 1 else None
            roles = {0: None, 1: batch if shape[1] == rows else None, 2: new}
        elif name.startswith("tvmcast_cross"):
            roles[2] = Varying("source")
        elif prefix and name.startswith(("attention_mask", "encoder_outputs")):
            roles |= {1: Varying("source")} if len(shape) > 1 else {}
        elif shape[1:2] == (count,):
            roles[1] = Varying("new tokens", count) if count > 1 else None
        dims[name] = {axis: dim for axis, dim in (others.get(name, {}) | roles).items() if dim}
    for at, window in enumerate(windows_of(memory.specs)):
        name, hint = (f"length in window {window}", 2) if window else ("length", 5)
        dims[f"tvmcast_lengths[{at}]"] = {0: SizeInput(name, count + hint)}
    for at, spec in enumerate(memory.specs):
        dims[f"tvmcast_buffers[{at}]"] = axes = {0: batch} if batch else {}
        if isinstance(spec, KeysSpec):
            axes[2] = Varying(f"capacity {spec.window or ''}".strip(), memory.length + count + 16)
    return dims
