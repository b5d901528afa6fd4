"""`torch.compile(backend="tvmcast")`."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.utils.weak import WeakIdKeyDictionary

from tvmcast.compiler.backends import targets
from tvmcast.compiler.backends.gpu import GpuTarget
from tvmcast.compiler.backends.target import Target
from tvmcast.compiler.build import CompiledComputation, weight_of
from tvmcast.compiler.frontends.torch import partition
from tvmcast.compiler.frontends.torch.capture.watching import idle_dropout_input
from tvmcast.compiler.frontends.torch.cpu_device import ON_HOST
from tvmcast.compiler.frontends.torch.lowering import origins, regions
from tvmcast.compiler.frontends.torch.policies import PrecisionLike, policy_for, require_floats
from tvmcast.compiler.frontends.torch.sizes import Unsupported, size_of
from tvmcast.compiler.precision.choosing import Calibration, Rounding, rounding_for
from tvmcast.compiler.progress import Progress
from tvmcast.passes.ir import ops
from tvmcast.runtime.core import metrics
from tvmcast.runtime.core.symbolic import Size, evaluate
from tvmcast.runtime.device import random, transfer
from tvmcast.runtime.device.backend import Computation
from tvmcast.runtime.device.backend import current as current_hardware
from tvmcast.runtime.errors import ArgumentError, TvmcastError
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arguments import overlapping
from tvmcast.runtime.execution.constraints import solve
from tvmcast.runtime.execution.gpu import driver
from tvmcast.runtime.execution.memory import shared_scratch
from tvmcast.runtime.execution.program import Instance
from tvmcast.runtime.execution.weights import Identity, new_serial
from tvmcast.runtime.policy import Policy
from tvmcast.runtime.torch_compat import (
    profiler_span,
    pytree,
    storage_id,
    without_autocast,
    writes_to,
)
from tvmcast.runtime.torch_compat.naming import device_name
from tvmcast.runtime.torch_compat.tracing import (
    TracingContext,
    aot_autograd,
    compiled_callable,
    outside_dynamo,
    run_and_save_rng_state,
    run_with_rng_state,
)

_frozen, _roundings = WeakIdKeyDictionary(), WeakIdKeyDictionary()
_REPLAYS = (run_and_save_rng_state, run_with_rng_state)
_seen_in_pieces: set[Policy | None] = set()
"""After a graph break, an override that matches nothing in one graph may match in another."""


@dataclasses.dataclass(frozen=True)
class _Options:
    precision: PrecisionLike = "float32"
    target: targets.TargetLike = "llvm"
    """If none is given, `backend` takes that of the graph's tensors."""
    freeze: bool = False
    strict: bool = False
    calibration: Calibration = None


class _Settings(NamedTuple):
    target: Target
    rounding: Rounding
    freeze: bool
    strict: bool


def _rounding(policy: Policy | None, calibration: Calibration) -> Rounding:
    """Settles it once for the model that torch.compile was given, whatever its graphs."""
    if not (policy and policy._has_integers and (model := compiled_callable())):
        return Rounding(policy)
    known = _roundings.setdefault(model, {})
    if (key := (policy, id(calibration))) not in known:
        with Progress() as progress, outside_dynamo():
            known[key] = rounding_for(model, policy, calibration, progress), calibration
    return known[key][0]


def _is_gpu(target: Target) -> bool:
    return isinstance(target, GpuTarget)


def _sizes(value: object) -> list[Size | None]:
    """The symbolic form of an int, or of each of a tensor's sizes."""

    def known(size: torch.SymInt) -> Size | None:
        with contextlib.suppress(Unsupported):
            return size_of(size)
        return None

    listed = value.shape if isinstance(value, torch.Tensor) else [value]
    return [known(size) if isinstance(size, torch.SymInt) else None for size in listed]


def _in_memory(tensor: torch.Tensor, held: contextlib.ExitStack) -> torch.Tensor:
    if tensor.is_cpu or tensor.is_cuda:
        return tensor
    return held.enter_context(transfer.on_host(tensor, "a torch.compile graph needed a value"))


def _as_traced(tensor: torch.Tensor, node: Node) -> torch.Tensor:
    """Casts to the traced dtype. Dynamo traces `random` as float32, and then passes float64."""
    dtype = node.meta["val"].dtype
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _dense(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    stored = tensor.permute(list(order))
    return arrays.dense(
        torch.view_as_real(stored.resolve_conj()) if stored.is_complex() else stored
    )


def _allocate(
    shape: Sequence[int], dtype: str, order: Sequence[int] | None, like: torch.Tensor
) -> torch.Tensor:
    """Row-major memory of `shape`, whose axes are the tensor's in `order`."""
    memory = arrays.empty(shape, dtype, like)
    if order is None:
        return memory
    if len(shape) > len(order):
        # The further axis holds the parts of complex numbers.
        memory = torch.view_as_complex(memory).detach()
    if list(order) == sorted(order):
        return memory
    # Not a view, which autograd would not let the caller write to.
    permuted = memory.permute(ops.inverse(order))
    return memory.set_(memory.untyped_storage(), 0, permuted.shape, permuted.stride())


class _CompiledSegment:
    def __init__(self, segment: partition.Segment, static: set[Node], options: _Settings) -> None:
        target, (policy, rounded), self._freezes = options[:3]
        # Casting and packing inside `main` is the quicker way to do it on every call.
        # Weights are prepared on the host, where a GPU's should not go on every call.
        static = static if options.freeze or (policy and not _is_gpu(target)) else set()
        self._weights = {k: v for k, v in segment.operands.items() if k in static}
        self._inputs = {k: v for k, v in segment.operands.items() if k not in static}
        self._results = segment.results
        groups = self._inputs, self._weights, self._results
        computation = Computation(segment.graph, *([n for n, _ in g.values()] for g in groups))
        self._compiled = CompiledComputation(computation, policy, target, rounded)
        self._bound: dict[tuple[int, ...], tuple[Instance, list[weakref.ref[torch.Tensor]]]] = {}
        self._devices = [node.meta["val"].device for node in self._results]
        self._draws_on_device = any(device.type == device_name() for device in self._devices)

    @functools.cached_property
    def _likes(self) -> list[torch.Tensor]:
        """A tensor where each result is made. While a graph compiles, it would be a fake one."""
        return [torch.empty(0, device=x) if x.type == "cuda" else ON_HOST for x in self._devices]

    def _identity(self, weight: torch.Tensor, order: Sequence[int]) -> Identity:
        """Names a weight's values, so that all graphs that freeze it share its prepared form."""
        if not self._freezes:
            return (new_serial(),)
        return (
            _frozen.setdefault(weight, new_serial()),
            writes_to(weight),
            weight.data_ptr(),
            *order,
        )

    def _instance(self, weights: list[torch.Tensor], held: contextlib.ExitStack) -> Instance:
        """Binds the code to weights. Dynamo runs one graph for every instance of a module."""
        key, bound = tuple(map(id, weights)), self._bound
        if key in bound:
            return bound[key][0]
        orders = [list(order) for _, order in self._weights.values()]
        given = [
            weight_of(_dense(_in_memory(weight, held).cpu(), order), self._identity(weight, order))
            for weight, order in zip(weights, orders)
        ]
        with Progress() as progress:
            instance = self._compiled.instance(given, progress, shared_scratch())
        if self._freezes or not weights:
            bound[key] = instance, [weakref.ref(w, lambda _: bound.pop(key, None)) for w in weights]
        return instance

    def _seed(self) -> torch.Tensor:
        if not self._draws_on_device:
            return torch.randint(2**62, (), device="cpu")
        return torch.tensor(random.next_seed(), device="cpu")

    def __call__(
        self, value_of: Callable[[Node], Any], sizes: Mapping[str, int]
    ) -> list[torch.Tensor]:
        with contextlib.ExitStack() as held, profiler_span("torch.compile graph"):
            instance = self._instance(list(map(value_of, self._weights)), held)
            inputs = [
                _dense(_as_traced(_in_memory(value_of(node), held), node), order)
                for node, (_, order) in self._inputs.items()
            ]
            inputs += [self._seed()] if self._compiled.takes_seed else []
            orders = itertools.chain(
                (order for _, order in self._results.values()), itertools.repeat(None)
            )
            likes = itertools.chain(self._likes, itertools.repeat(ON_HOST))
            results = [
                _allocate([evaluate(size, sizes) for size in spec.shape], spec.dtype, order, like)
                for spec, order, like in zip(
                    instance.program.functions["main"].plan.outputs, orders, likes
                )
            ]
            instance.run("main", sizes, list(map(arrays.address, (*inputs, *results))))
        metrics.count("executions")
        return [
            x.to(to) if to.type == device_name() else x for x, to in zip(results, self._devices)
        ]


def _is_on_device(arguments: object) -> bool:
    devices = (getattr(x, "device", x) for x in pytree.tree_leaves(arguments))
    return any(
        isinstance(device, torch.device) and device.type == device_name() for device in devices
    )


def _replayed(first: Any, *args: Any, **kwargs: Any) -> Any:
    """A checkpointed random op, whose two wrappers in PyTorch do not know the device's generator.

    The forward pass gives the op, and gets the state too. The backward pass gives that state first.
    """
    if not isinstance(first, torch.Tensor):
        return random.get_state(), first(*args, **kwargs)
    latest = random.get_state()
    random.set_state(first)
    try:
        return args[0](*args[1:], **kwargs)
    finally:
        random.set_state(latest)


def _keep_idle_dropouts(module: torch.fx.GraphModule) -> None:
    """Turns dropouts that drop nothing into views, so that a write reaches the input."""
    for node in module.graph.nodes:
        if node.op == "call_function" and (
            x := idle_dropout_input(node.target, node.args, node.kwargs)
        ):
            node.target, node.args, node.kwargs = torch.ops.aten.alias.default, (x,), {}
    module.recompile()


def _sharing(arguments: Sequence[object], written: Sequence[int]) -> set[tuple[int, int, int]]:
    """How far each argument that is written to starts from each other that it overlaps."""
    tensors = {
        at: x
        for at, x in enumerate(arguments)
        if isinstance(x, torch.Tensor) and x.layout is torch.strided
    }
    storages = collections.Counter(storage_id(x) for x in tensors.values())
    shared = [at for at, x in tensors.items() if storages[storage_id(x)] > 1]
    pairs = overlapping(
        [tensors[at] for at in shared], [n for n, at in enumerate(shared) if at in written]
    )
    return {
        (shared[a], shared[b], tensors[shared[a]].data_ptr() - tensors[shared[b]].data_ptr())
        for a, b in pairs
    }


def _watching_overlaps(
    compiled: Callable[..., object] | None,
    module: torch.fx.GraphModule,
    examples: Sequence[object],
    written: Sequence[int],
    strict: bool,
) -> Callable[..., object]:
    """Falls back when arguments start to share memory, which Dynamo does not guard against."""
    traced = _sharing(examples, written)

    def run(*arguments: object) -> object:
        if compiled and _sharing(arguments, written) == traced:
            return compiled(*arguments)
        reason = (
            "an argument that it writes to shares memory with another in a way that was not traced"
        )
        metrics.note_fallback("a torch.compile graph", reason, strict)
        return module(*arguments)

    return run


class _CompiledGraph:
    """One forward or backward graph from AOTAutograd."""

    def __init__(
        self, module: torch.fx.GraphModule, static: Sequence[int], options: _Settings
    ) -> None:
        # Asks for the arguments as one list. Wrappers copy only the attributes of an instance.
        self._boxed_call = True
        self._module, self._strict = module, options.strict
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._symbolic = {node: _sizes(node.meta.get("val")) for node in module.graph.nodes}
        self._symbolic = {node: sizes for node, sizes in self._symbolic.items() if any(sizes)}
        weights = {self._placeholders[at] for at in static} - self._symbolic.keys()
        steps, self._reasons = partition.partition(module.graph, _is_gpu(options.target))
        self._steps: list[tuple[list[Node], _CompiledSegment | None]] = [
            ([step], None)
            if isinstance(step, Node)
            else (list(step.results), _CompiledSegment(step, weights, options))
            for step in steps
        ]

    def __call__(self, arguments: list[Any]) -> Any:
        values: dict[Node, Any] = {}
        sizes: dict[str, int] = {}

        def learn(node: Node, value: Any) -> None:
            values[node] = value
            for at, size in enumerate(self._symbolic.get(node, ())):
                if size is not None:
                    solve(
                        size, value.shape[at] if isinstance(value, torch.Tensor) else value, sizes
                    )

        def value_of(node: Node) -> Any:
            if node not in values:
                values[node] = self._in_pytorch(node, value_of, sizes)
            return values[node]

        for node, value in zip(self._placeholders, arguments):
            learn(node, value)
        arguments.clear()
        with without_autocast():
            for nodes, segment in self._steps:
                results = segment(value_of, sizes) if segment else [value_of(nodes[0])]
                for node, value in zip(nodes, results):
                    learn(node, value)
            return torch.fx.map_arg(self._module.graph.output_node().args[0], value_of)

    def _in_pytorch(
        self, node: Node, value_of: Callable[[Node], Any], sizes: Mapping[str, int]
    ) -> Any:
        """Evaluates a node that no kernel makes: a size, a constant, a view or a fallback."""
        if node.op == "get_attr":
            return operator.attrgetter(str(node.target))(self._module)
        traced = node.meta.get("val")
        if isinstance(traced, int | torch.SymInt) and not partition.is_op(node):
            with contextlib.suppress(Unsupported, KeyError):
                return evaluate(size_of(traced), sizes)
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value_of)
        # On the device, the op counts itself.
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_on_host = not _is_on_device(tensors)
        if node.target in _REPLAYS and _is_on_device((args, kwargs)):
            return _replayed(*args, **kwargs)
        if node in self._reasons and not partition.is_view(node) and (is_on_host or self._strict):
            metrics.note_fallback(str(node.target), self._reasons[node], self._strict)
        return node.target(*args, **kwargs)  # type: ignore[operator]


def backend(
    module: torch.fx.GraphModule,
    examples: Sequence[object],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., object]:
    valid = [field.name for field in dataclasses.fields(_Options)]
    if unknown := [name for name in options or () if name not in valid]:
        raise ArgumentError(f"unknown option {unknown[0]!r}; the valid ones are {', '.join(valid)}")
    is_on_gpu = any(getattr(x, "is_cuda", False) for x in examples)
    settings = _Options(
        **{"target": driver.pytorch_kind() if is_on_gpu else "llvm", **(options or {})}
    )
    (target := targets.resolve(settings.target)).require_runnable()
    policy = policy_for(settings.precision, target)
    if getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", False):
        _seen_in_pieces.add(policy)
    is_whole = policy not in _seen_in_pieces
    rounding = _rounding(policy, settings.calibration) if settings.freeze else Rounding(policy)

    def compiler(kind: str) -> Callable[..., _CompiledGraph]:
        def run(graph: torch.fx.GraphModule, _: object) -> _CompiledGraph:
            metrics.note_compile(f"torch.compile traced a new {kind} graph", may_be_a_loop=False)
            if kind != "inference" or not settings.freeze:
                require_floats(policy, "a graph that reads its weights on every call")
            if policy is not None and is_whole and kind != "backward":
                graphs = (x.graph for x in graph.modules() if isinstance(x, torch.fx.GraphModule))
                policy._report_unmatched(origins.origin_of(n) for x in graphs for n in x.nodes)
            context = TracingContext.try_get() if kind != "backward" else None
            found = context and context.fw_metadata
            static = [] if not found else found.static_input_indices
            written = [] if not found else [i.mutates_data for i in found.input_info]
            # Weights that are being trained change after every call.
            freezes = settings.freeze and kind == "inference"
            chosen = _Settings(target, rounding, freezes, settings.strict)
            return _CompiledGraph(graph, [at for at in static if not written[at]], chosen)

        return run

    regions.mark(module)
    _keep_idle_dropouts(module)
    # Dynamo has run the graph on these stand-ins, which counted each write.
    stand_ins = [
        node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")
    ]
    changed = [
        at
        for at, x in enumerate(stand_ins)
        if isinstance(x, torch.Tensor) and (x.is_inference() or writes_to(x))
    ]
    try:
        compiled = aot_autograd(
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            inference_compiler=compiler("inference"),
        )(module, examples)
    except RuntimeError as error:
        # AOTAutograd fails on some arguments that overlap and have dynamic sizes.
        if isinstance(error, TvmcastError) or not _sharing(examples, changed):
            raise
        compiled = None
    return (
        _watching_overlaps(compiled, module, examples, changed, settings.strict)
        if changed or not compiled
        else compiled
    )


def default_backend(
    module: torch.fx.GraphModule, examples: Sequence[object]
) -> Callable[..., object]:
    """Compiles a graph of device tensors for a plain `torch.compile`.

    `backend` would run it on the host, so on other hardware the device records it."""
    is_on_host = current_hardware().device.target == targets.resolve("llvm").name
    return backend(module, examples) if is_on_host else module.forward
