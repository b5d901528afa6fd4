"""The model as a function from tensors to tensors, which is all that export can describe."""

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tvmcast.compiler.frontends.torch.capture import structure
from tvmcast.compiler.frontends.torch.capture.examples import Example, Varying, tie_sizes
from tvmcast.compiler.frontends.torch.capture.private_modules import PrivateModules
from tvmcast.compiler.frontends.torch.capture.python_state import (
    Change,
    Comparisons,
    Contents,
    PythonState,
    generator_states,
    rewind_generators,
)
from tvmcast.compiler.frontends.torch.capture.reads import Reads
from tvmcast.compiler.frontends.torch.capture.recipes import expressions
from tvmcast.compiler.frontends.torch.capture.repeats import Repeats
from tvmcast.compiler.frontends.torch.capture.watching import Watch
from tvmcast.compiler.frontends.torch.lowering.origins import ROOT
from tvmcast.runtime.errors import ArgumentError, CaptureError
from tvmcast.runtime.execution.arguments import Arguments, overlapping
from tvmcast.runtime.execution.structure import Constant, Template
from tvmcast.runtime.torch_compat import pytree, read_address, storage_id, writes_to
from tvmcast.runtime.torch_compat.tracer import traced_nodes

EARLIER_CALL = "tvmcast_earlier_call"
"""Marks the ops of a call that was only traced to change the model's state."""
_EARLIER_VALUE = 7

TensorKey = tuple[object, ...]


def key_of(tensor: torch.Tensor) -> TensorKey:
    """The same for each Python object that stands for one stored tensor."""
    if tensor.layout is not torch.strided or not tensor.numel() or tensor.is_meta:
        return (id(tensor),)
    return (
        read_address(tensor),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.is_neg(),
        tensor.is_conj(),
    )


class Stored(NamedTuple):
    """A tensor that the model holds."""

    path: str
    tensor: torch.Tensor


class Entry(NamedTuple):
    """A stored tensor, and where it is in the model while that is traced."""

    stored: Stored
    place: int
    key: Any
    traced: torch.Tensor


def require_apart(held: Iterable[Stored], written: Container[TensorKey]) -> None:
    distinct = {key_of(x.tensor): x for x in held if x.tensor.layout is torch.strided}
    stored, changing = (
        list(distinct.values()),
        [at for at, key in enumerate(distinct) if key in written],
    )
    for pair in overlapping([x.tensor for x in stored], changing) if changing else ():
        raise CaptureError(
            "the model writes to '{}', which shares memory with '{}'. A compiled model keeps each "
            "tensor apart; take the view inside forward".format(*(stored[at].path for at in pair))
        )


def twins_among(examples: Sequence[Example]) -> dict[int, int]:
    """For each input whose sizes vary just as an earlier one's do, that one's position."""
    firsts: dict[str, int] = {}
    return {
        at: first
        for at, example in enumerate(examples)
        if example.dims and all(isinstance(dim, Varying) for dim in example.dims.values())
        if (first := firsts.setdefault(repr(example._replace(name="")), at)) != at
    }


def _versions(entries: Sequence[Entry]) -> list[int]:
    return [writes_to(entry.traced) for entry in entries]


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    is_dense = tensor.layout is torch.strided
    return (*tensor.shape, *tensor.stride(), tensor.storage_offset()) if is_dense else ()


def _is_alike(old: object, new: object) -> bool:
    if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
        return old is new
    return (str(old.shape), old.dtype) == (str(new.shape), new.dtype)


def _flattened(value: object) -> tuple[object, ...]:
    """A tuple's leaves. A list inside it is a place of its own."""
    return (
        tuple(x for item in value for x in _flattened(item))
        if isinstance(value, tuple)
        else (value,)
    )


def _has_traced(value: object) -> bool:
    return any(isinstance(x, structure.TRACED) for x in pytree.tree_leaves(value))


def undo(state: PythonState, before: list[Contents], reads: Reads) -> None:
    """Undoes what a trace changed, and keeps what only another thread can have."""

    def is_ours(change: Change) -> bool:
        return reads.may_have_written(change.key) or _has_traced(change.new)

    state.restore(before, is_ours if threading.active_count() > 1 else bool)


def _replacements(model: object) -> contextlib.AbstractContextManager[None]:
    if "transformers.modeling_utils" not in sys.modules or not isinstance(model, torch.nn.Module):
        return contextlib.nullcontext()
    from tvmcast.compiler.frontends.transformers import replacements

    return replacements.in_place(model)


class Call:
    """One trace of the model. Its results are followed by the new value of each of `rebound`.

    With `earlier`, the model is first called once on other inputs, and then the tensors with those
    keys are set back. What still differs is state that a compiled model would not keep.
    """

    def __init__(
        self,
        model: Callable[..., object],
        arguments: Arguments,
        positional: int,
        reads: Reads,
        earlier: set[TensorKey] | None = None,
        flips: bool = False,
    ) -> None:
        self._model, self._arguments, self._positional = model, arguments, positional
        self._earlier, self._reads, self.private = earlier, reads, PrivateModules(reads)
        given = arguments.with_tensors([None] * len(arguments.names))
        self._state = PythonState(model, self.private, given)
        self._outside = self._state.read()
        self.watch, self.comparisons = Watch(reads), Comparisons(flips)
        self.result: Template = Constant(None)
        self.rebound: list[Stored] = []
        self.shared: list[str] = []
        """The rebound tensors that end up in the same memory as another."""
        self.drifting = list(self._state.iterators)
        """The names of the other Python state that the call changed."""
        self.changed: list[str] = []
        """The names of all the state that it changed, but for a library's private notes."""
        stored = [entry.stored for entry in self._entries(self._outside)]
        self.paths = {key_of(tensor): path for path, tensor in reversed(stored)}
        self.quantised = [path for path, tensor in stored if tensor.is_quantized]

    def module(self, examples: Sequence[Example]) -> torch.nn.Module:
        run = self._run

        class Flat(torch.nn.Module):
            def forward(self, *tensors: torch.Tensor) -> tuple[object, ...]:
                return run(examples, tensors)

        flat, owner = Flat(), getattr(self._model, "__self__", self._model)
        if isinstance(owner, torch.nn.Module):
            flat.add_module(ROOT, owner)
        return flat

    def _entries(self, contents: list[Contents]) -> list[Entry]:
        return [
            Entry(Stored(place.path(key), real), at, key, traced)
            for at, (place, outside) in enumerate(zip(self._state.places, self._outside))
            for key, value in outside.items()
            if isinstance(value, torch.Tensor | tuple)
            for real, traced in zip(_flattened(value), _flattened(contents[at].get(key)))
            if isinstance(real, torch.Tensor) and isinstance(traced, torch.Tensor)
        ]

    def _call(self, tensors: Sequence[torch.Tensor]) -> object:
        named = list(self._arguments.with_tensors(tensors).items())
        args, kwargs = (
            [value for _, value in named[: self._positional]],
            dict(named[self._positional :]),
        )
        with _replacements(getattr(self._model, "__self__", self._model)):
            result = self._model(*args, **kwargs)
        try:
            after = self._arguments.tensors(args, kwargs)
            changed = [
                name for name, x, y in zip(self._arguments.names, tensors, after) if x is not y
            ]
        except ArgumentError as error:
            changed = [str(error)]
        if changed:
            raise CaptureError(
                f"the model adds to or replaces what an argument holds ({changed[0]}), "
                "which a compiled call cannot do. Return the new value instead"
            )
        return result

    def _call_earlier(
        self, tensors: Sequence[torch.Tensor], before: list[Contents], kept: set[TensorKey]
    ) -> None:
        entries = [entry for entry in self._entries(before) if key_of(entry.stored.tensor) in kept]
        # The earlier call reads and writes copies, as if each tensor's `.data` had been assigned.
        self.watch.new_data = {
            id(entry.traced): (entry.traced, entry.traced.clone()) for entry in entries
        }
        self._call([torch.full_like(tensor, _EARLIER_VALUE) for tensor in tensors])
        for node in traced_nodes():
            node.meta["custom"] = {**node.meta.get("custom", {}), EARLIER_CALL: True}
        for entry in entries:
            self.watch.new_data.pop(id(entry.traced), None)
            self._state.places[entry.place].put(entry.key, before[entry.place][entry.key])
        for at, key, _, new in self._state.changes(before):
            if type(new) in (int, float):
                self._state.places[at].put(key, self.comparisons.watched(new))

    @contextlib.contextmanager
    def _keeping_layouts(self, named: list[tuple[str, torch.Tensor]]) -> Iterator[None]:
        layouts = [_layout(tensor) for _, tensor in named]
        yield
        for (name, tensor), before in zip(named, layouts):
            # Comparing the symbolic sizes themselves would add conditions on them.
            if expressions(_layout(tensor)) != expressions(before):
                raise CaptureError(
                    f"the model changes the shape or strides of '{name}' in place. Make a view "
                    "instead: unsqueeze for unsqueeze_, and so on"
                )

    def _new_values(self, before: list[Contents], entries: list[Entry]) -> list[torch.Tensor]:
        """Sorts what the call changed into tensors that can be carried along, and the rest."""
        by_id = {id(entry.traced): entry for entry in entries}
        holders = collections.Counter(id(entry.traced) for entry in entries)
        new = {key: value for key, (_, value) in self.watch.new_data.items() if key in by_id}
        self.changed += [by_id[key].stored.path for key in new]
        self.drifting += [
            by_id[key].stored.path for key in new if not _is_alike(by_id[key].traced, new[key])
        ]
        for change in self._state.changes(before):
            pairs = _pairs(change)
            path = self._state.places[change.place].path(change.key)
            is_public = not str(change.key).startswith("_") or change.key in self._reads.users_names
            self.changed += [path] if is_public or _has_traced(change.new) else []
            if pairs and all(holders[id(old)] == 1 for old, _ in pairs):
                new |= {id(old): self.watch.current(value) for old, value in pairs}
            else:
                self.drifting.append(path)
        new = {key: value for key, value in new.items() if _is_alike(by_id[key].traced, value)}
        self.rebound = [by_id[key].stored for key in new]
        finals = (new.get(key, entry.traced) for key, entry in by_id.items()) if new else ()
        sharers = collections.Counter(storage_id(x) for x in finals if x.layout is torch.strided)
        self.shared = [
            by_id[key].stored.path for key, x in new.items() if sharers[storage_id(x)] > 1
        ]
        return list(new.values())

    def _run(
        self, examples: Sequence[Example], inputs: Sequence[torch.Tensor]
    ) -> tuple[object, ...]:
        self.repeats, twins = Repeats(sys._getframe()), twins_among(examples)
        firsts = [at for at in range(len(inputs)) if at not in twins]
        tie_sizes([examples[at] for at in firsts], [inputs[at] for at in firsts])
        tensors = [
            self.repeats.like(inputs[twins[at]], x) if at in twins else x
            for at, x in enumerate(inputs)
        ]
        before, generators = self._state.read(), generator_states()
        entries, given = self._entries(before), list(zip(self._arguments.names, tensors))
        versions, leaves = _versions(entries), dict[str, Any]()
        for stored, *_, traced in entries:
            vars(traced).update(vars(stored.tensor) | vars(traced))
        try:
            held = [(entry.stored.path, entry.traced) for entry in entries]
            with self._keeping_layouts([*given, *held]), self.watch.watching(self.repeats):
                if self._earlier is not None:
                    self._call_earlier(tensors, before, self._earlier)
                self.result = structure.take_apart(self._call(tensors), "", leaves)
            self.private.take_over_writes()
            new_values = self._new_values(before, entries)
        finally:
            undo(self._state, before, self._reads)
            drawn = rewind_generators(generators, self._reads)
        self.drifting += drawn
        self.changed += drawn
        written = (e for e, old, new in zip(entries, versions, _versions(entries)) if old != new)
        require_apart(
            (entry.stored for entry in entries), {key_of(e.stored.tensor) for e in written}
        )
        for name, tensor in given:
            if id(tensor) in self.watch.new_data:
                raise CaptureError(
                    f"the model assigns to {name}.data, which a compiled call cannot do to an "
                    f"argument. Write {name}.copy_(...) instead"
                )
        results = (torch.as_tensor(x) if isinstance(x, np.ndarray) else x for x in leaves.values())
        return *map(self.watch.current, results), *new_values


def _pairs(change: Change) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each changed tensor before and after, if only values changed."""
    (old, old_spec), (new, new_spec) = map(pytree.tree_flatten, (change.old, change.new))
    if old_spec != new_spec or not all(map(_is_alike, old, new)):
        return []
    return [(before, after) for before, after in zip(old, new) if before is not after]
