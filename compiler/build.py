"""The one build path: from a trace to a graph, and from a graph and its weights to a program."""

import copy
import functools
import json
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from tvm.ir.transform import Pass

from tvmcast.compiler.backends.target import Target
from tvmcast.compiler.frontends.torch import widened
from tvmcast.compiler.frontends.torch.capture.calling import key_of
from tvmcast.compiler.frontends.torch.capture.tracing import AnyModel, Traced
from tvmcast.compiler.frontends.torch.consistency import require_consistent_sizes
from tvmcast.compiler.frontends.torch.lowering.driver import Lowered, lower
from tvmcast.compiler.pipeline import Stages
from tvmcast.compiler.precision.calibration import Source, calibrate
from tvmcast.compiler.progress import Progress
from tvmcast.compiler.rounded import RoundedWeights
from tvmcast.passes.ir.graph import Graph
from tvmcast.passes.transforms.autocast import Precision
from tvmcast.runtime.device.backend import Computation
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arguments import Arguments
from tvmcast.runtime.execution.interface import Interface
from tvmcast.runtime.execution.memory import Scratch
from tvmcast.runtime.execution.model import Model
from tvmcast.runtime.execution.program import Constant, Function, Instance, Program
from tvmcast.runtime.execution.weights import Identity, Weight, new_serial
from tvmcast.runtime.policy import Policy
from tvmcast.runtime.torch_compat import read_address

Module = TypeVar("Module", bound=torch.nn.Module)
_by_moments = weakref.WeakKeyDictionary[Policy, RoundedWeights]()
"""What each policy's own moments have given, which all graphs share."""


def require_call(args: object, kwargs: object) -> None:
    if not isinstance(args, tuple | list):
        raise ArgumentError(
            f"args: expected a tuple of example arguments such as (x,), got {type(args).__name__}"
        )
    if not isinstance(kwargs, Mapping | None):
        raise ArgumentError(f"kwargs: expected a dict or None, got {type(kwargs).__name__}")


def trace(
    model: AnyModel,
    args: Sequence[object],
    kwargs: Mapping[str, object] | None,
    shapes: object,
    progress: Progress,
) -> Traced:
    """Checks what a user gave, and traces `model(*args, **kwargs)`."""
    if not (callable(model) or isinstance(model, torch.export.ExportedProgram)):
        raise ArgumentError(
            "model: expected a Module, a function or an ExportedProgram, "
            f"got {type(model).__name__}"
        )
    require_call(args, kwargs)
    warn_if_training(model, stacklevel=4)
    return Traced(model, args, kwargs or {}, shapes, progress)


def warn_if_training(model: object, stacklevel: int) -> None:
    owner = getattr(model, "__self__", model)
    if isinstance(owner, torch.nn.Module) and owner.training:
        warnings.warn(
            "the model is in training mode, so any dropout stays random and batch norm uses each "
            "batch's statistics; call model.eval() first for inference. Compiled outputs carry no "
            "gradient",
            stacklevel=stacklevel,
        )


def dense_on_host(tensor: torch.Tensor) -> torch.Tensor:
    tensor = widened.with_values(tensor) if widened.is_widened(tensor) else tensor
    return tensor.detach().cpu().resolve_neg().contiguous()


def copy_on_host(model: Module) -> Module:
    """The model, or a copy if it is on a GPU, for calls with inputs that we make up."""
    memo: dict[int, object] = {}
    for tensor in (x for x in (*model.parameters(), *model.buffers()) if x.is_cuda):
        moved = tensor.detach().cpu()
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        memo[id(tensor)] = torch.nn.Parameter(moved, False) if is_parameter else moved
    return copy.deepcopy(model, memo) if memo else model


def _dense_copy(tensor: torch.Tensor, start: int, stop: int) -> Constant:
    """Copies the rows that lie between two offsets, in bytes, of a dense tensor."""
    if stop - start < tensor.nbytes:
        row = tensor.nbytes // len(tensor)
        tensor = tensor.detach()[start // row : stop // row]
    return Constant(read_address(dense := dense_on_host(tensor)), dense)


def weight_of(tensor: torch.Tensor, identity: Identity) -> Weight:
    """A tensor as a weight. It is read where it lies, or else copied only while it is needed."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_neg()
    if is_plain and tensor.is_cpu and tensor.is_contiguous() and not widened.is_widened(tensor):
        return Weight(identity, Constant(read_address(tensor), tensor))
    return Weight(identity, functools.partial(_dense_copy, tensor))


def prepared(
    stages: Stages,
    weights: Sequence[Weight],
    progress: Progress,
    rounded: RoundedWeights | None = None,
) -> tuple[Function, list[float]]:
    """Builds for this machine, unless that is done, and prepares these weights.

    Also returns the ranges that autocast asked for.
    """
    executable = stages.build(stages.target.on_host(), progress)
    progress.start("preparing weights")
    weights = [*weights, *stages.scale_weights()]
    if rounded:
        weights += map(rounded.weight, executable.weight_names()[len(weights) :])
    return executable.with_weights(weights)


class Builder:
    """Compiles one graph, and binds the code to weights as often as they change."""

    def __init__(
        self,
        graph: Graph,
        precision: Precision,
        target: Target,
        passes: Sequence[Pass] = (),
        rounded: RoundedWeights | None = None,
    ) -> None:
        self.stages, self._rounded = Stages(graph, precision, target, passes), rounded

    def _start_again(self) -> None:
        stages = self.stages
        self.stages = Stages(stages.lowered, stages.precision, stages.target, stages.users)

    def _find_calibrated(self, rounded: RoundedWeights, weights: Sequence[Weight]) -> None:
        stages = self.stages
        every = [*weights, *stages.scale_weights()]
        checksums = rounded.checksums(stages.functions("autocast")["main"], every)
        if (found := json.dumps([checksums, rounded.keys()])) != stages.precision.calibrated:
            stages.precision.calibrated = found
            self._start_again()

    def bind(self, weights: Sequence[Weight], progress: Progress) -> Function:
        rounded, policy = self._rounded, self.stages.precision.policy
        if not rounded and policy and policy.moments:
            rounded = _by_moments.get(policy) or _by_moments.setdefault(policy, RoundedWeights())
            calibrate([Source(self.stages, weights)], rounded, progress)
        while True:
            if rounded:
                self._find_calibrated(rounded, weights)
            function, ranges = prepared(self.stages, weights, progress, rounded)
            if not self.stages.precision.learn(ranges):
                return function
            # A weight does not fit its tier.
            self._start_again()


def lowered(computation: Computation) -> Lowered:
    """Lowers a graph that the device or torch.compile recorded."""
    weights = {node: node.meta["val"] for node in computation.weights}
    result = lower(computation.graph, computation.inputs, weights, computation.outputs)
    require_consistent_sizes(computation.graph, result.graph)
    return result


class CompiledComputation:
    """The code for a graph of the device or of torch.compile, whose weights come with each call."""

    def __init__(
        self,
        computation: Computation,
        policy: Policy | None,
        target: Target,
        rounded: RoundedWeights | None = None,
    ) -> None:
        with Progress() as progress:
            progress.start("lowering")
            result = lowered(computation)
            self._builder = Builder(result.graph, Precision(policy), target, rounded=rounded)
            self.plan = self._builder.stages.build(target.on_host(), progress).main.plan
        self.takes_seed, self._serial = result.takes_seed, new_serial()
        positions = {id(node.meta["val"]): at for at, node in enumerate(computation.weights)}
        self._sources = [positions.get(id(tensor), tensor) for tensor in result.weights]
        """For each weight of the graph: its position in the computation, or the constant it is."""

    def instance(
        self, weights: Sequence[Weight], progress: Progress, scratch: Scratch | None = None
    ) -> Instance:
        """Binds the code to the computation's weights."""
        ordered = [
            weights[source] if isinstance(source, int) else weight_of(source, (self._serial, at))
            for at, source in enumerate(self._sources)
        ]
        return Instance(Program({"main": self._builder.bind(ordered, progress)}), scratch)


class TorchModel(Model):
    """A model whose results are PyTorch's tensors, even if it is called with no tensor."""

    _default_library = torch.empty(0, device="cpu")


class Built(NamedTuple):
    """A traced model's program, and what reports and artifacts need beside it."""

    arguments: Arguments
    interfaces: Mapping[str, Interface]
    program: Program
    stages: Mapping[str, Stages]
    aten: str

    def model(self) -> Model:
        return TorchModel(self.arguments, self.interfaces, self.program)


def _as_state(tensor: torch.Tensor) -> arrays.Array:
    dtype = str(tensor.dtype).removeprefix("torch.")
    raw = dense_on_host(tensor).reshape(-1).view(torch.uint8).numpy().copy()
    return arrays.Array(raw.view(arrays.numpy_dtype(dtype)).reshape(tensor.shape), dtype)


def build(
    traced: Traced,
    policy: Policy | None,
    target: Target,
    progress: Progress,
    passes: Sequence[Pass] = (),
    observes: bool = False,
    rounded: RoundedWeights | None = None,
) -> Built:
    """Builds each function of a trace, over one snapshot of the weights that they share."""
    if policy is not None:
        graphs = (function.lowered.graph for function in traced.functions.values())
        policy._report_unmatched(node.origin for graph in graphs for node in graph.nodes())
    stages, functions, snapshot = {}, {}, new_serial()
    numbers: dict[object, int] = {}
    for name, function in traced.functions.items():
        weights = [
            weight_of(tensor, (snapshot, numbers.setdefault(key_of(tensor), len(numbers))))
            for tensor in function.lowered.weights
        ]
        precision = Precision(policy, observes)
        builder = Builder(function.lowered.graph, precision, target, passes, rounded)
        functions[name], stages[name] = builder.bind(weights, progress), builder.stages
    state = tuple(_as_state(stored.tensor) for stored in traced.state.values())
    interfaces = {name: function.interface for name, function in traced.functions.items()}
    aten = traced.functions["main"].captured.program.graph_module.print_readable(print_output=False)
    return Built(traced.arguments, interfaces, Program(functions, state), stages, aten)
