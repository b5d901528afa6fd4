"""Watches a model as it is traced, for what export would drop or silently assume."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import sympy
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tvmcast.compiler.frontends.torch.capture import checks, control_flow
from tvmcast.compiler.frontends.torch.capture.reads import Reads, is_part_of
from tvmcast.compiler.frontends.torch.capture.recipes import SYMBOLIC
from tvmcast.compiler.frontends.torch.capture.repeats import Repeats
from tvmcast.runtime.core.origin import is_users_file
from tvmcast.runtime.device import ctc, grouped
from tvmcast.runtime.torch_compat import pytree, storage_id, writes_to
from tvmcast.runtime.torch_compat.tracer import unprofiled
from tvmcast.runtime.torch_compat.tracing import FakeTensor

_DROPOUTS = (
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout"
)
_DROPOUT_FUNCTIONS = {
    getattr(space, name)
    for space in (functional, torch)
    for name in _DROPOUTS.split()
    if hasattr(space, name)
}
_TRACEABLE = ctc.TRACEABLE | grouped.TRACEABLE
_VIEW_OR_COPY = {"contiguous", "flatten", "ravel", "reshape", "reshape_as", "to"}
_READ_VALUES = {"__array__", "__contains__", "__dlpack__", "allclose", "equal", "numpy", "tolist"}
_READ_OFFSETS = {
    "as_strided",
    "as_strided_",
    "as_strided_copy",
    "as_strided_scatter",
    "storage_offset",
}
_READ_STRIDES = _READ_OFFSETS | {"dim_order", "is_contiguous", "stride"}
_RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_GO_BETWEENS = {
    "sym_max",
    "sym_min",
    "_tensor_min_max",
    "__bool__",
    "__torch_function__",
    "_watched",
    "unprofiled",
    "handle_torch_function",
}


def idle_dropout_input(function: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The input of a dropout that drops nothing. Eager returns that tensor, and a trace a copy."""
    if function not in _DROPOUT_FUNCTIONS:
        return None
    given = {**dict(zip(("input", "p", "training"), args)), **kwargs}
    is_off_by_default = "alpha" in getattr(function, "__name__", "")
    is_on = given.get("training", given.get("train", not is_off_by_default))
    chance = given.get("p", 0.5)
    is_valid = isinstance(chance, int | float) and 0 <= chance <= 1
    return given["input"] if is_valid and (is_on is False or chance == 0) else None


@contextlib.contextmanager
def _patched(owner: object, name: str, value: object) -> Iterator[None]:
    stock = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, stock)


def _is_models(frame: FrameType | None) -> bool:
    """Whether this code is the model's, and not PyTorch working out what one op gives."""
    while frame and (frame.f_code.co_name in _GO_BETWEENS or frame.f_code is Repeats.call.__code__):
        frame = frame.f_back
    file = frame.f_code.co_filename if frame else ""
    is_layer = is_part_of(file, "torch.nn", "torch.functional")
    return is_layer or (is_users_file(file) and not is_part_of(file, "sympy"))


def _expression(value: object) -> sympy.Basic:
    return value.node.expr if isinstance(value, SYMBOLIC) else sympy.sympify(value)


class _Generator:
    """Stands in for PyTorch's default generator, which the model must not leave changed."""

    def __init__(self, watch: "Watch") -> None:
        self._watch, self._stock = watch, torch.default_generator

    def __getattr__(self, name: str) -> Any:
        if name not in ("manual_seed", "seed", "set_state") or not self._watch.is_here():
            return getattr(self._stock, name)
        self._watch.sets_seed = True
        return lambda *_: self


class Watch(TorchFunctionMode):
    def __init__(self, reads: Reads) -> None:
        super().__init__()
        self._reads = reads
        self.assumptions: list[sympy.Basic] = []
        """What the model's code found true of the sizes. Export takes each to be at least 2, and
        does not record what follows from that."""
        self.sets_seed = self.reads_strides = self.reads_offsets = False
        self.new_data: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """Each tensor whose `.data` was assigned, with its new value, by its id."""
        self._views_or_copies: list[tuple[list[torch.Tensor], list[int], bool]] = []
        self._thread = threading.get_ident()

    def is_here(self) -> bool:
        return threading.get_ident() == self._thread

    def current(self, value: Any) -> Any:
        return self.new_data.get(id(value), (None, value))[1]

    def written_views_or_copies(self, only_copies: bool = False) -> list[torch.Tensor]:
        """Both sides of each op that gives a view in only some layouts, if either was written."""
        return [
            tensor
            for sides, versions, is_copy in self._views_or_copies
            if list(map(writes_to, sides)) != versions and (is_copy or not only_copies)
            for tensor in sides
        ]

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Nearly all of a trace's time goes here, where none of the model's code runs.
        return unprofiled(self._watched, function, args, kwargs or {})

    def _watched(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        if name in _READ_VALUES:
            tensors = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
            self._reads.by_value += (x for x in tensors if not isinstance(x, FakeTensor))
        if name == "__get__" and function.__self__.__name__ == "grad":
            self._reads.note_unguarded("it reads a gradient", sys._getframe(3))
        if name == "__set__" and function.__self__.__name__ == "data":
            self.new_data[id(args[0])] = args[0], self.current(args[1]).detach()
            return None
        if self.new_data:
            args, kwargs = pytree.tree_map_only(torch.Tensor, self.current, (args, kwargs))
        if name == "__get__" and function.__self__.__name__ == "data":
            return args[0].detach()
        if (
            "dropout" in name
            and (unchanged := idle_dropout_input(function, args, kwargs)) is not None
        ):
            return torch.ops.aten.alias.default(unchanged)
        if name in _READ_STRIDES and _is_models(sys._getframe(3)):
            self.reads_strides = True
            self.reads_offsets |= name in _READ_OFFSETS
        # PyTorch cannot trace its own, whose sizes depend on the lengths.
        result = self._repeats.call(_TRACEABLE.get(function, function), args, kwargs)
        if name in _VIEW_OR_COPY and args and (name != "to" or "memory_format" in kwargs):
            # Inside `vmap`, the storage is that of the wrapped tensor.
            sides = [torch.func.debug_unwrap(x) for x in (args[0], result)]
            is_copy = result.layout is torch.strided and len(set(map(storage_id, sides))) > 1
            self._views_or_copies.append((sides, list(map(writes_to, sides)), is_copy))
        return result

    def _noting(
        self, stock: Callable[..., object], note: Callable[..., None]
    ) -> Callable[..., object]:
        @functools.wraps(stock)
        def method(*operands: object) -> object:
            result = stock(*operands)
            if result is not NotImplemented and self.is_here() and _is_models(sys._getframe(1)):
                note(*map(_expression, (result, *operands)))
            return result

        return method

    def _note_branch(self, outcome: sympy.Basic, condition: sympy.Basic) -> None:
        self.assumptions.append(condition if outcome else sympy.Not(condition))

    def _note_comparison(self, relation: str, result: sympy.Basic, *sides: sympy.Expr) -> None:
        """Records a comparison that sympy settled at once. Any other may be used as a number."""
        if result in (sympy.true, sympy.false):
            asked = sympy.Rel(*sides, relation, evaluate=False)
            self.assumptions.append(asked if result else asked.negated)

    def _note_extreme(self, relation: str, result: sympy.Expr, *sides: sympy.Expr) -> None:
        if result in sides:
            self.assumptions += [
                sympy.Rel(result, side, relation, evaluate=False) for side in sides
            ]

    @contextlib.contextmanager
    def watching(self, repeats: Repeats) -> Iterator[None]:
        self._repeats = repeats
        notes: dict[tuple[type, str], Callable[..., None]] = {
            (torch.SymBool, "bool"): self._note_branch
        }
        kind: type
        for kind in (torch.SymInt, torch.SymFloat):
            for name, relation in _RELATIONS.items():
                notes[kind, name] = functools.partial(self._note_comparison, relation)
            for name, relation in (("sym_max", ">="), ("sym_min", "<=")):
                notes[kind, name] = functools.partial(self._note_extreme, relation)
        with contextlib.ExitStack() as patches, self, control_flow.in_line():
            patches.enter_context(checks.as_assertions())
            for (kind, name), note in notes.items():
                method = self._noting(getattr(kind, f"__{name}__"), note)
                patches.enter_context(_patched(kind, f"__{name}__", method))
            patches.enter_context(_patched(torch.random, "default_generator", _Generator(self)))
            seed, state = torch.initial_seed(), torch.default_generator.clone_state()
            with self._reads.recording():
                yield
            if torch.initial_seed() != seed:
                self.sets_seed = True
                torch.default_generator.set_state(state.get_state())
