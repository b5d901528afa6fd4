"""Traces a model with torch.export into one functional ATen graph."""

import contextlib
import functools
import itertools
import re
import traceback
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from tvmcast.compiler.frontends.torch.capture import structure
from tvmcast.compiler.frontends.torch.capture.calling import (
    Call,
    Stored,
    TensorKey,
    key_of,
    twins_among,
)
from tvmcast.compiler.frontends.torch.capture.examples import Example, for_export, size_names
from tvmcast.compiler.frontends.torch.capture.functional import functional
from tvmcast.compiler.frontends.torch.capture.in_place import NEW_VALUE_OF
from tvmcast.compiler.frontends.torch.capture.repeats import REPEATS
from tvmcast.compiler.frontends.torch.lowering import origins
from tvmcast.runtime.core.origin import Origin, is_users_file
from tvmcast.runtime.errors import CaptureError, TvmcastError, UnsupportedOpError
from tvmcast.runtime.execution.arguments import Arguments, ParameterNames
from tvmcast.runtime.execution.structure import Template, renumbered
from tvmcast.runtime.torch_compat import OpOverload, pytree
from tvmcast.runtime.torch_compat.shape_env import without_solving_guards
from tvmcast.runtime.torch_compat.tracer import traced_nodes, without_bookkeeping
from tvmcast.runtime.torch_compat.tracing import (
    DataDependentOutputException,
    compile_lock,
    only_this_threads_modules,
    quiet_export,
    with_own_graph,
)

_MODULE_NAME = "tvmcast_module"


class DependsOnValues(CaptureError):
    """No choice of sizes makes the model one graph."""


class Written(NamedTuple):
    """An op as the model called it, on fake tensors."""

    op: OpOverload
    operands: Any
    result: object
    origin: Origin


def _written(module: torch.fx.GraphModule) -> list[Written]:
    bodies = (x for x in module.modules() if isinstance(x, torch.fx.GraphModule))
    return [
        Written(
            node.target,
            torch.fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta.get("val")),
            node.meta["val"],
            origins.origin_of(node),
        )
        for body in bodies
        for node in body.graph.nodes
        if isinstance(node.target, OpOverload) and node.meta.get("val") is not None
        if REPEATS not in node.meta
    ]


@dataclass(frozen=True)
class Captured:
    written: list[Written]
    program: ExportedProgram
    """No op in it writes to an operand."""
    inputs: list[Node]
    weights: dict[Node, Stored]
    outputs: list[Node]
    """The value of each slot of `result`."""
    result: Template
    written_inputs: dict[int, Node]
    """By position, the new value of each input that the model writes to."""
    written_state: dict[TensorKey, tuple[Stored, Node]]
    size_names: dict[str, str]

    @property
    def results(self) -> list[Node]:
        state = (value for _, value in self.written_state.values())
        return [*self.outputs, *self.written_inputs.values(), *state]

    def passing_inputs(self) -> "Captured":
        """An input that is returned is no output. In `result`, the inputs follow the outputs."""
        outputs = [node for node in self.outputs if node not in self.inputs]
        numbers = [[*outputs, *self.inputs].index(node) for node in self.outputs]
        return replace(self, outputs=outputs, result=renumbered(self.result, numbers))

    @functools.cached_property
    def read_weights(self) -> dict[Node, TensorKey]:
        """The stored tensors that a result depends on, in this call or in a later one."""
        keys = {node: key_of(stored.tensor) for node, stored in self.weights.items()}
        checks = [n for n in self.program.graph.nodes if "_assert_async" in str(n.target)]
        needed, known = [*self.outputs, *self.written_inputs.values(), *checks], -1
        read: dict[Node, TensorKey] = {}
        while len(read) > known:
            known, read = len(read), {node: keys[node] for node in ancestors(needed) & keys.keys()}
            needed += [
                self.written_state[key][1] for key in read.values() if key in self.written_state
            ]
        return read


def ancestors(nodes: Sequence[object]) -> set[Node]:
    """These nodes, and every node that they depend on."""
    found = {node for node in nodes if isinstance(node, Node)}
    for node in reversed(next(iter(found)).graph.nodes) if found else ():
        found.update(node.all_input_nodes if node in found else ())
    return found


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and not (
        any(kind in str(node.target) for kind in ("attention", "lstm", "gru", "rnn"))
    )


def _quantised(evidence: str) -> UnsupportedOpError:
    return UnsupportedOpError(
        f"the model is quantised ({evidence}). Compile the model from before quantisation, with "
        "precision='int8'"
    )


@contextlib.contextmanager
def tracing(names: Sequence[str] = (), quantised: Sequence[str] = ()) -> Iterator[None]:
    """Turns export's failures into ours, and hides its chatter.

    An error may use the arguments' `names`, and those of the model's `quantised` tensors.
    """
    try:
        with (
            compile_lock,
            only_this_threads_modules(),
            quiet_export(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", category=FutureWarning)
            yield
    except TvmcastError:
        raise
    except (GuardOnDataDependentSymNode, DataDependentOutputException) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f"{f.filename}:{f.lineno}" for f in frames if is_users_file(f.filename)]
        place = own[-1] if own else ""
        raise DependsOnValues(
            "the model's control flow depends on a tensor's values, so it is not one graph"
            f"{f' ({place})' if place else ''}. Use torch.cond, torch.while_loop or torch.where, "
            "or torch.compile, which splits the graph there"
        ) from error
    except Exception as error:
        if "Quantized" in str(error) or "quantized nyi" in str(error):
            which = (
                f"'{quantised[0]}' is a quantised tensor"
                if quantised
                else "it has a quantised tensor"
            )
            raise _quantised(which) from None
        # The dispatcher goes on to list every backend, and export to advertise its other modes.
        text = re.split(r" This could be because|\s*The error above occurred", str(error))[0]
        for at, name in enumerate(names):
            text = text.replace(f"L['tensors'][{at}]", name).replace(".size()[", ".shape[")
        raise CaptureError(f"tracing the model failed: {type(error).__name__}: {text}") from error


def require_unquantised(model: object) -> None:
    owner = getattr(model, "__self__", model)
    for path, module in owner.named_modules() if isinstance(owner, torch.nn.Module) else ():
        is_packed = any(isinstance(x, torch.ScriptObject) for x in vars(module).values())
        if is_packed and ".quantized" in type(module).__module__:
            raise _quantised(f"'{path}' holds weights that PyTorch has packed for its own kernels")


@contextlib.contextmanager
def as_module_named(name: str) -> Iterator[None]:
    """The ops that are traced inside count as part of a module of this name, and have no line."""
    last = next(traced_nodes(), None)
    yield
    for node in itertools.takewhile(lambda node: node is not last, traced_nodes()):
        node.meta["custom"] = {_MODULE_NAME: name, **node.meta.get("custom", {})}


def _name_modules(graph: torch.fx.Graph) -> None:
    for node in graph.nodes:
        if name := node.meta.get("custom", {}).get(_MODULE_NAME):
            node.meta |= {"nn_module_stack": {name: (name, "")}, "stack_trace": ""}


def _describe(traced: ExportedProgram, examples: Sequence[Example], call: Call | None) -> Captured:
    _name_modules(traced.graph)
    written = _written(traced.graph_module)
    program = functional(traced)
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    inputs, weights, by_target = [], {}, {}
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs):
        by_target[spec.target or node.name] = node
        if spec.kind is InputKind.USER_INPUT:
            inputs += [] if isinstance(spec.arg, ConstantArgument) else [node]
        elif isinstance(tensor := stored.get(spec.target or ""), torch.Tensor):
            path = (spec.target or "").removeprefix(f"{origins.ROOT}.")
            weights[node] = Stored(call.paths.get(key_of(tensor), path) if call else path, tensor)
        else:
            raise CaptureError(
                "the model has side effects, or uses an opaque object such as a torch.Generator "
                f"of its own ({node.name})"
            )
    outputs, written_inputs, written_state = [], {}, {}
    for value, output in zip(program.graph.output_node().args[0], signature.output_specs):
        if output.kind is OutputKind.USER_OUTPUT:
            outputs.append(value)
        elif (target := by_target[output.target]) in weights:
            written_state[key_of(weights[target].tensor)] = weights[target], value
        else:
            written_inputs[inputs.index(target)] = value
    rewritten = (node for node in program.graph.nodes if NEW_VALUE_OF in node.meta)
    written_inputs |= {inputs.index(node.meta[NEW_VALUE_OF]): node for node in rewritten}
    if call is None:
        leaves: dict[str, object] = {}
        values = [x.meta["val"] if isinstance(x, Node) else x for x in outputs]
        result = structure.take_apart(program.call_spec.out_spec.unflatten(values), "", leaves)
        outputs = [x for x, v in zip(outputs, values) if any(v is leaf for leaf in leaves.values())]
    else:
        _require_carried(call, program, bool(written_state))
        result, count = call.result, len(outputs) - len(call.rebound)
        written_state |= {
            key_of(x.tensor): (x, value) for x, value in zip(call.rebound, outputs[count:])
        }
        outputs = outputs[:count]
    names = size_names(examples, [node.meta["val"] for node in inputs])
    return Captured(
        written,
        program,
        inputs,
        weights,
        outputs,
        result,
        written_inputs,
        written_state,
        names,
    )


def _require_carried(call: Call, program: ExportedProgram, writes_in_place: bool) -> None:
    if call.shared and writes_in_place:
        raise CaptureError(
            f"the model binds '{call.shared[0]}' to memory that another of its tensors has, and "
            "writes to its tensors in place. A compiled model keeps each apart; assign a clone"
        )
    if call.watch.sets_seed and any(map(is_random, ancestors([program.graph.output_node()]))):
        raise CaptureError(
            "the model sets the random seed (torch.manual_seed, set_rng_state or fork_rng) and "
            "draws random numbers, which a compiled call cannot order. Seed before the call"
        )


def capture(call: Call, examples: Sequence[Example]) -> Captured:
    with tracing([example.name for example in examples], call.quantised):
        stand_ins = tuple(example.stand_in() for example in examples)
        twins = twins_among(examples)
        dims = tuple(None if at in twins else x for at, x in enumerate(for_export(examples)))
        shapes = {"tensors": dims} if any(dims) else None
        is_open = all(dim is Dim.AUTO for each in dims if each for dim in each.values())
        solving = without_solving_guards() if is_open else contextlib.nullcontext()
        with solving, without_bookkeeping(), call.private.in_use():
            program = torch.export.export(
                call.module(examples), stand_ins, dynamic_shapes=shapes, strict=False
            )
        call.repeats.expand(program.graph_module)
        return _describe(program, examples, call)


def arguments_of_program(program: ExportedProgram) -> Arguments:
    specs = [s for s in program.graph_signature.input_specs if s.kind is InputKind.USER_INPUT]
    leaves = [s.arg.value if isinstance(s.arg, ConstantArgument) else torch.empty(0) for s in specs]
    signature = program.module_call_graph[0].signature
    names = ParameterNames(list(getattr(signature, "forward_arg_names", None) or ()))
    return structure.arguments_of(names, *pytree.tree_unflatten(leaves, program.call_spec.in_spec))


def capture_program(program: ExportedProgram, examples: Sequence[Example]) -> Captured:
    with tracing():
        return _describe(with_own_graph(program), examples, None)
