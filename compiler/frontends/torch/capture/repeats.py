"""Traces each distinct call of a PyTorch function once, so that a repeated layer costs little.

Export spends milliseconds on an op: on fake tensors, and then in its passes over the graph. A call
that was seen before, on tensors of the same metadata, gives the same ops. So its results are made
directly, and a whole run of such calls is one node until export is done. The model's Python still
runs for every layer, so each keeps its own branches, effects, module path and lines.
"""

import contextlib
import functools
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from tvmcast.compiler.frontends.torch.capture.recipes import (
    Recipe,
    Unrepeatable,
    call_key,
    changes_metadata,
    metadata_key,
    recipe_of,
)
from tvmcast.runtime.core.origin import is_users_file
from tvmcast.runtime.torch_compat import OpOverload, writes_to
from tvmcast.runtime.torch_compat.tracer import (
    Metadata,
    Tracer,
    traced_nodes,
    without_function_modes,
)

torch.library.define("tvmcast::repeated_calls", "(int run, Tensor[] operands) -> ()")
torch.library.define("tvmcast::repeated_result", "(int number) -> Tensor")
_RUN = torch.fx.node.has_side_effect(torch.ops.tvmcast.repeated_calls.default)
_RESULT = torch.ops.tvmcast.repeated_result.default
REPEATS = "tvmcast_repeats"
"""Marks a node whose op came earlier too, on operands of the same metadata."""


@dataclass(eq=False)
class _Value:
    """A result of a repeated call."""

    fake: torch.Tensor
    node: Node | None = None
    """Its node, once the run has been expanded."""


@dataclass(slots=True)
class _Known:
    """What is known of one tensor. A WeakIdKeyDictionary would take longer than the rest."""

    tensor: weakref.ref[torch.Tensor]
    type: int | None = None
    """A number that tensors of the same metadata share."""
    value: _Value | None = None
    """If the tracer has no node for it yet."""


class _Repeat(NamedTuple):
    recipe: Recipe
    operands: list[Node | _Value]
    results: list[_Value]
    module: str
    stack_trace: str


@functools.lru_cache(maxsize=4096)
def _formatted(lines: tuple[tuple[str, int, str], ...]) -> str:
    return "".join(traceback.format_list([traceback.FrameSummary(*line) for line in lines])).strip()


def _is_pytorchs(function: object) -> bool:
    """Another library's function may read state of its own."""
    package = getattr(function, "__module__", None) or "torch"
    return package.partition(".")[0] == "torch"


class Repeats:
    """Make one inside the traced function, whose frame is `outermost`."""

    def __init__(self, outermost: FrameType) -> None:
        self._outermost = id(outermost)
        self._tracer = Tracer(self._give_node, self._before_node, self._end_run, self._stack_trace)
        self._recipes: dict[Hashable, tuple[Recipe, list[int]] | None] = {}
        """Each with the types of its results."""
        self._queries: set[object] = set()
        """Functions that give no tensor, such as `size`."""
        self._type_numbers: dict[Hashable, int] = {}
        self._tensors: dict[int, _Known] = {}
        self._waiting: list[_Repeat] = []
        self._runs: list[tuple[list[Node], list[_Repeat]]] = []
        self._needed: list[_Value] = []

    def _stack_trace(self) -> str:
        lines, frame = [], sys._getframe(1)
        while frame.f_back and id(frame) != self._outermost:
            if is_users_file(file := frame.f_code.co_filename):
                lines.append((file, frame.f_lineno, frame.f_code.co_name))
            frame = frame.f_back
        return _formatted(tuple(reversed(lines))) if id(frame) == self._outermost else ""

    def _known(self, tensor: torch.Tensor) -> _Known:
        known = self._tensors.get(id(tensor))
        if known is None or known.tensor() is not tensor:
            known = self._tensors[id(tensor)] = _Known(weakref.ref(tensor))
        return known

    def _type_of(self, tensor: torch.Tensor) -> int:
        if (known := self._known(tensor)).type is None:
            key = metadata_key(tensor)
            known.type = self._type_numbers.setdefault(key, len(self._type_numbers))
        return known.type

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls `function`, or gives what it would have given."""
        if function in self._queries or not (_is_pytorchs(function) and self._tracer.is_plain()):
            return function(*args, **kwargs)
        operands: list[torch.Tensor] = []
        nodes = None
        with without_function_modes(), contextlib.suppress(Unrepeatable):
            arguments = call_key((args, *kwargs.items()), operands, self._type_of)
            key = function, arguments, torch.get_default_dtype()
            if known := self._recipes.get(key):
                return self._repeat(*known, operands)
            if key not in self._recipes:
                nodes, versions = list(map(self._node_of, operands)), list(map(writes_to, operands))
        if nodes is None:
            return function(*args, **kwargs)
        last = next(traced_nodes(), None)
        result = function(*args, **kwargs)
        added = [*itertools.takewhile(lambda node: node is not last, traced_nodes())][::-1]
        container = type(result) if isinstance(result, tuple | list) else None
        tensors, self._recipes[key] = result if container else [result], None
        if not all(isinstance(x, torch.Tensor) for x in tensors):
            self._queries.add(function)
            return result
        with without_function_modes(), contextlib.suppress(Unrepeatable):
            written = [at for at, x in enumerate(operands) if writes_to(x) != versions[at]]
            returned = [(x, self._node_of(x)) for x in tensors]
            recipe = recipe_of(list(zip(operands, nodes)), added, returned, container, written)
            self._recipes[key] = recipe, list(map(self._type_of, tensors))
        return result

    def _node_of(self, tensor: torch.Tensor) -> Node:
        if not (node := self._tracer.node_of(tensor)):
            raise Unrepeatable
        return node

    def _repeat(self, recipe: Recipe, types: list[int], operands: list[torch.Tensor]) -> Any:
        sources = [self._known(x).value or self._node_of(x) for x in operands]
        tensors, values = [], []
        with self._tracer.unseen():
            for (_, metadata, at, is_operand, nbytes), number in zip(recipe.results, types):
                memory = nbytes if at is None else operands[at]
                tensor, fake = self._tracer.fakes(metadata, memory)
                tensors.append(tensor := memory if is_operand else tensor)
                values.append(_Value(fake))
                self._tensors[id(tensor)] = _Known(weakref.ref(tensor), number, values[-1])
        for at in recipe.written:
            torch.autograd.graph.increment_version(operands[at])
        place = self._tracer.module(), self._stack_trace()
        self._waiting.append(_Repeat(recipe, [*sources, *recipe.sizes], values, *place))
        return recipe.container(tensors) if recipe.container else tensors[0]

    def _end_run(self) -> None:
        if calls := self._waiting:
            read = list({x: None for call in calls for x in call.operands if isinstance(x, Node)})
            node = self._tracer.graph.call_function(_RUN, (len(self._runs), read))
            node.meta |= {"val": None, "nn_module_stack": {}}
            self._runs.append((read, calls))
            self._waiting = []

    def _give_node(self, tensor: torch.Tensor) -> None:
        if value := (known := self._known(tensor)).value:
            known.value = None
            self._end_run()
            node = self._tracer.graph.call_function(_RESULT, (len(self._needed),))
            node.meta |= {"val": value.fake, "nn_module_stack": {}}
            self._needed.append(value)
            self._tracer.bind(tensor, node)

    def _before_node(self, target: object) -> None:
        if getattr(target, "__module__", None) in ("_operator", "math"):
            return
        self._end_run()
        if isinstance(target, OpOverload):
            for known in self._tensors.values() if changes_metadata(target) else ():
                known.type = None
        elif target != "output":
            # Export may move what follows into a subgraph, as it does an autocast block.
            for known in list(self._tensors.values()):
                if known.value and (tensor := known.tensor()) is not None:
                    self._give_node(tensor)

    def like(self, twin: torch.Tensor, placeholder: torch.Tensor) -> torch.Tensor:
        """Gives an input the symbolic sizes of another, which export would make anew and unify."""
        metadata, node = Metadata.of(twin), self._node_of(placeholder)
        assert metadata
        with without_function_modes(), self._tracer.unseen():
            tensor, node.meta["val"] = self._tracer.fakes(metadata, twin.untyped_storage().nbytes())
        self._tracer.bind(tensor, node)
        return tensor

    def expand(self, module: torch.fx.GraphModule) -> None:
        """Replaces each run in the exported graph by its ops."""
        bodies = (x for x in module.modules() if isinstance(x, torch.fx.GraphModule))
        for graph in (body.graph for body in bodies):
            for run in graph.find_nodes(op="call_function", target=_RUN):
                read, calls = self._runs[run.args[0]]
                now = dict(zip(read, run.args[1]))
                with graph.inserting_before(run):
                    for call in calls:
                        _add_ops(run, call, now)
                graph.erase_node(run)
            for node in graph.find_nodes(op="call_function", target=_RESULT):
                node.replace_all_uses_with(self._needed[node.args[0]].node)
                graph.erase_node(node)


def _add_ops(run: Node, call: _Repeat, now: dict[Node, Any]) -> None:
    recipe = call.recipe
    operands = (now[x] if isinstance(x, Node) else x.node for x in call.operands)
    new: dict[Node, Any] = dict(zip((*recipe.operands, *recipe.sizes), operands))
    modules = {call.module: (call.module, "")}
    for first, target, arguments, value in recipe.steps:
        name = getattr(target, "overloadpacket", target).__name__
        args, kwargs = torch.fx.map_arg(arguments, new.__getitem__)
        new[first] = node = run.graph.create_node("call_function", target, args, kwargs, name)
        node.meta = {**run.meta, "val": value, "nn_module_stack": modules, REPEATS: True}
        node.stack_trace = call.stack_trace
    for result, made in zip(recipe.results, call.results):
        new[result.node].meta["val"], made.node = made.fake, new[result.node]
