"""A call of an optimised model that extends one of transformers' caches, as `generate` makes."""

import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tvmcast.compiler.frontends.torch.capture.examples import PerTensor, Varying
from tvmcast.compiler.frontends.torch.capture.reads import HasEffects, Reads
from tvmcast.compiler.frontends.torch.capture.rehearsal import in_pytorch, rehearsal
from tvmcast.compiler.frontends.transformers import caches
from tvmcast.compiler.frontends.transformers.caches import Layout, Shadow
from tvmcast.compiler.jit.kinds import ForPyTorch, Kind, NotOneGraph, kind_among
from tvmcast.compiler.jit.variants import Variant, Variants
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution.structure import put_together
from tvmcast.runtime.generation.cache import KeyValueCache
from tvmcast.runtime.generation.step import Step
from tvmcast.runtime.torch_compat import profiler_span
from tvmcast.runtime.torch_compat.tracing import compile_lock

_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")
LOGITS_TO_KEEP = "logits_to_keep"


class Sizes(NamedTuple):
    """The sizes of a step. Each is traced at its own value, so that none looks like another."""

    batch: Varying | None
    tokens: Varying | None
    longest: int
    """No size in the example is larger."""

    def total(self, window: int = 0) -> Varying:
        """How many positions the cache holds after the step."""
        tokens = self.tokens.hint if self.tokens else 1
        return (
            Varying(f"length in window {window}", tokens + 2)
            if window
            else Varying("length", tokens + 5)
        )

    def of_cache(self, memory: KeyValueCache) -> PerTensor:
        dims = PerTensor()
        for at, window in enumerate(memory.held):
            dims[f"tvmcast_rulers[{at}]"] = {0: self.total(window)}
        for at, slab in enumerate(memory.layout):
            room = Varying(f"capacity {slab.window or ''}".strip(), self.longest + 16)
            dims[f"tvmcast_buffers[{at}]"] = {2: room} | ({0: self.batch} if self.batch else {})
        return dims


def example_of_cache(memory: KeyValueCache, count: int) -> dict[str, list[torch.Tensor]]:
    rulers = list(map(torch.from_numpy, memory.rulers(count)))
    return {"tvmcast_rulers": rulers, "tvmcast_buffers": memory.buffers}


def _is_alone(batch: int, count: int, memory: KeyValueCache) -> bool:
    """One more token of one sequence is the commonest step, and has faster kernels of its own."""
    return batch == count == 1 and memory.held[0] > 0


def _attempts(
    kind: Kind, tensors: Sequence[torch.Tensor], tokens: str, memory: KeyValueCache
) -> Iterator[PerTensor]:
    shapes = dict(zip(kind.arguments.names, (tuple(tensor.shape) for tensor in tensors)))
    (batch, count), prefix = shapes[tokens][:2], "decoder_" * tokens.startswith("decoder_")
    for smallest in (0, 2):
        sizes = Sizes(
            None if _is_alone(batch, count, memory) or batch < smallest else Varying("batch"),
            Varying("new tokens", count) if count > 1 else None,
            memory.held[0] + count,
        )
        dims = kind.dims(tuple(shapes.values()), True, smallest)
        for name, shape in shapes.items():
            roles = {0: sizes.batch} if shape[:1] == (batch,) else {}
            if name == f"{prefix}attention_mask":
                roles[1] = sizes.total()
            elif name == LOGITS_TO_KEEP:
                roles = {0: Varying("scored")}
            elif name.startswith("tvmcast_cross"):
                roles[2] = Varying("source")
            elif prefix and name.startswith(("attention_mask", "encoder_outputs")):
                roles |= {1: Varying("source")} if len(shape) > 1 else {}
            elif shape[1:2] == (count,):
                roles[1] = sizes.tokens
            dims[name] = {axis: dim for axis, dim in (dims[name] | roles).items() if dim}
        yield PerTensor(dims | sizes.of_cache(memory))


def probed(
    forward: Callable[..., object], named: Mapping[str, Any], name: str, reads: Reads | None = None
) -> Any:
    """A copy of the cache after this call in PyTorch. Nothing else says what a model keeps."""
    cache, rest = copy.deepcopy(named[name]), {k: x for k, x in named.items() if k != name}
    with rehearsal(forward, rest, reads or Reads()):
        in_pytorch(forward, **rest, **{name: cache})
    return cache


def _layout(
    variants: Variants, forward: Callable[..., object], named: Mapping[str, Any], *names: str
) -> Layout:
    cache, own = named[names[0]], caches.parts(named[names[0]])[0]
    windows = tuple(getattr(layer, "sliding_window", 0) for layer in own.layers)
    key: Any = type(cache), windows if any(windows) else ()
    found: list[Any] = variants.kinds[key]
    if not found:
        with compile_lock:
            variants.require_whole("it is given a cache")
            probe = functools.partial(probed, forward, named, names[0], variants.reads)
            after, expected = variants.guarding(probe), named[names[1]].shape[1]
        layers = filter(caches.is_filled, caches.parts(after)[0].layers)
        growth = {layer.get_seq_length() - own.get_seq_length() for layer in layers}
        found.append(growth == {expected} and not caches.obstacle(after) and Layout.of(after))
    if not found[0]:
        raise ForPyTorch("its cache does not grow by one position for each token")
    return found[0]


def _filled_in(named: dict[str, Any], tokens: str, past: int, takes_mask: bool) -> None:
    """Makes one kind of call of padded and unpadded batches, and of any number of drafts."""
    (batch, count), prefix = named[tokens].shape[:2], "decoder_" * tokens.startswith("decoder_")
    if takes_mask and not prefix and "attention_mask" not in named:
        named["attention_mask"] = torch.ones(batch, past + count, dtype=torch.int64, device="cpu")
    mask, positions = (named.get(prefix + name) for name in ("attention_mask", "position_ids"))
    if mask is not None and getattr(mask, "shape", None) != (batch, past + count):
        raise ForPyTorch("its attention mask is not [batch, past and new tokens]")
    if isinstance(kept := named.get(LOGITS_TO_KEEP), int) and kept > 1 and count > 1:
        named[LOGITS_TO_KEEP] = torch.arange(count, device="cpu")[-kept:]
    if batch > 1 and getattr(positions, "shape", None) == (1, count):
        named[f"{prefix}position_ids"] = named[f"{prefix}position_ids"].expand(batch, count)


def _fitting(
    kind: Kind, given: Sequence[object], memory: KeyValueCache
) -> tuple[Variant, dict[str, int]] | None:
    for variant in kind.variants:
        try:
            return variant, variant.step.sizes(given, memory)
        except ArgumentError:
            continue
    return None


def _added(
    variants: Variants,
    kind: Kind,
    function: Callable[..., object],
    given: Sequence[Any],
    memory: KeyValueCache,
    tokens: str,
) -> tuple[Variant, dict[str, int]]:
    tensors = given[: len(kind.types)]
    example = kind.arguments.with_tensors(tensors)
    example |= example_of_cache(memory, example[tokens].shape[1])
    shapes = tuple(tuple(tensor.shape) for tensor in tensors)
    attempts = _attempts(kind, tensors, tokens, memory)
    variant = variants.add(kind, shapes, function, example, attempts)
    if variant.interface.layouts or min(variant.interface.writes, default=0) < len(given):
        raise NotOneGraph("it writes to an argument, or depends on its strides", kind)
    variant.step = Step("main", variant.interface, len(memory.layout))
    kind.variants.append(variant)
    if not (found := _fitting(kind, given, memory)):
        raise NotOneGraph("its graph holds only for other sizes than this step's", kind)
    return found


def call(variants: Variants, *call: Any) -> object:
    try:
        return _extend(variants, *call)
    except (NotOneGraph, HasEffects) as refusal:
        if isinstance(refusal, NotOneGraph):
            variants.refuse(refusal)
        # Each piece would be handed the cache too.
        raise ForPyTorch(str(refusal)) from None


def _extend(
    variants: Variants,
    forward: Callable[..., object],
    named: dict[str, Any],
    cache_name: str,
    takes_mask: bool,
) -> object:
    cache = named[cache_name]
    tokens = next((name for name in _TOKENS if getattr(named.get(name), "ndim", 0) >= 2), None)
    if (reason := caches.obstacle(cache)) or not tokens or not named[tokens].numel():
        raise ForPyTorch(reason or "it is given a cache, and no tokens")
    if named.get("use_cache") is False:
        raise ForPyTorch("it is given a cache, and told not to use it")
    layout = _layout(variants, forward, named, cache_name, tokens)
    (own, cross), (batch, count) = caches.parts(named.pop(cache_name)), named[tokens].shape[:2]
    named["tvmcast_cross"] = crossed = caches.filled_tensors(cross)
    shadow = Shadow.of(own, layout, batch)
    if not shadow or (crossed and not all(map(cache.is_updated.get, layout.crossed))):
        raise ForPyTorch("its cache was not filled by this model, for this batch")
    memory = shadow.memory
    _filled_in(named, tokens, memory.held[0], takes_mask)
    key: Hashable = frozenset(named), id(layout), _is_alone(batch, count, memory), count == 1
    keeps_all = any(getattr(layer, "record_past", False) for layer in own.layers)
    kind, tensors = kind_among(variants.kinds[key], named)
    memory.reserve(count, keeps_all)
    given = [*tensors, *memory.rulers(count)]
    if not (found := _fitting(kind, given, memory)):
        function = functools.partial(caches.traced_step, forward, layout, (cache_name, tokens))
        with compile_lock:
            found = _fitting(kind, given, memory)
            found = found or _added(variants, kind, function, given, memory, tokens)
    variant, sizes = found
    with profiler_span("optimized model"):
        outputs = variant.step(variant.model()._instance, sizes, given, memory)
    # The cache stands in the place of the first ruler.
    result, new_pairs = put_together(variant.interface.result, [*outputs, *tensors, cache])
    memory.advance(count)
    shadow.show(own, keeps_all)
    if new_pairs:
        caches.fill(cross, layout.crossed, new_pairs, new_pairs[0].shape[2])
        cache.is_updated |= dict.fromkeys(layout.crossed, True)
    return result
