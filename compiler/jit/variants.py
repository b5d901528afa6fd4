"""The compiled forms of one module's `forward`, for one state of the module."""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import torch

from tvmcast.compiler.backends.target import Target
from tvmcast.compiler.build import Builder, TorchModel, weight_of
from tvmcast.compiler.frontends.torch.capture.examples import PerTensor
from tvmcast.compiler.frontends.torch.capture.python_state import PythonState
from tvmcast.compiler.frontends.torch.capture.reads import HasEffects, Reads
from tvmcast.compiler.frontends.torch.capture.structure import compiled_in
from tvmcast.compiler.frontends.torch.capture.tracing import Traced
from tvmcast.compiler.jit import placing, writes
from tvmcast.compiler.jit.dispatch import TRACING_ERRORS, first_trace
from tvmcast.compiler.jit.guards import Guard
from tvmcast.compiler.jit.kinds import ForPyTorch, Kind, NotOneGraph
from tvmcast.compiler.pipeline import Stages
from tvmcast.compiler.progress import Progress
from tvmcast.compiler.rounded import RoundedWeights
from tvmcast.passes.transforms.autocast import Precision
from tvmcast.runtime.core import metrics
from tvmcast.runtime.execution.arguments import ParameterNames
from tvmcast.runtime.execution.dispatch import Shapes
from tvmcast.runtime.execution.memory import Scratch
from tvmcast.runtime.execution.model import Model
from tvmcast.runtime.execution.program import Program
from tvmcast.runtime.policy import Policy
from tvmcast.runtime.torch_compat import forward_hooks, pytree
from tvmcast.runtime.torch_compat.tracing import compile_lock

Result = TypeVar("Result")
_MOST_GRAPHS = 16
_CHANGED = "the model changed while the call was being compiled"


@dataclasses.dataclass
class Subject:
    """A module to compile, as a part of the model that the user holds."""

    module: torch.nn.Module
    policy: Policy | None
    path: str
    scratch: Scratch
    rounded: RoundedWeights | None = None
    has_had_effects: bool = False
    latest: "weakref.ref[Variant] | None" = None
    """The graph that ran last, for as long as that is kept."""

    @property
    def title(self) -> str:
        return self.path or type(self.module).__name__

    def tensors(self) -> list[torch.Tensor]:
        return [*self.module.parameters(), *self.module.buffers()]


def _progress(title: str) -> Progress:
    progress = Progress()
    progress.prefix = f"{title}: "
    return progress


def _types(tensors: Iterable[torch.Tensor]) -> list[object]:
    return [(x.shape, x.dtype) for x in tensors]


class Variant:
    """One graph. Its weights are prepared when it is first needed, and again after a write."""

    def __init__(
        self, traced: Traced, subject: Subject, siblings: list["Variant"], target: Target
    ) -> None:
        function = traced.functions["main"]
        self.interface, self._arguments = function.interface, traced.arguments
        self._subject, self._siblings = subject, siblings
        self._weights, graph = function.lowered.weights, function.lowered.graph
        self._types, graph = _types(self._weights), graph.inside(subject.path)
        self._builder = Builder(graph, Precision(subject.policy), target, rounded=subject.rounded)
        if subject.policy and not subject.path:
            subject.policy._report_unmatched(node.origin for node in graph.nodes())
        values = (node.meta.get("val") for node in function.captured.outputs)
        self._devices = (
            [getattr(x, "device", None) for x in values] if target.family == "gpu" else []
        )
        self._bound: tuple[writes.Weights, Model | None] | None = None

    @property
    def stages(self) -> Stages:
        return self._builder.stages

    def placed(self, outputs: list[Any]) -> list[Any]:
        """The results where the model leaves them, as one on a GPU may give some to the host."""
        moved = [x.to(device) if device else x for x, device in zip(outputs, self._devices)]
        return moved or outputs

    def model(self) -> Model:
        bound, self._subject.latest = self._bound, weakref.ref(self)
        if not (bound and bound[0].are_unchanged()):
            with compile_lock:
                self._bound = bound = self._bind(*self._bound or (None, None))
        if not bound[1]:
            raise NotOneGraph(
                f"{bound[0].exposed_bytes:,} bytes of its weights can be written unseen, through "
                "shared memory or an array such as .numpy() gives. Delete the array, or clone them"
            )
        return bound[1]

    def _bind(
        self, earlier: writes.Weights | None, model: Model | None
    ) -> tuple[writes.Weights, Model | None]:
        now = writes.Weights(self._weights, earlier)
        if not now.can_be_checked:
            return now, None
        if model and earlier and earlier.identities == now.identities:
            return now, model
        for variant in self._siblings if model else ():
            variant._bound = None
        aliases = [weight.detach() for weight in self._weights]
        if _types(aliases) != self._types:
            raise ForPyTorch(_CHANGED)
        with _progress(self._subject.title) as progress:
            main = self._builder.bind(list(map(weight_of, aliases, now.identities)), progress)
        del aliases
        if (
            not now.are_unchanged()
            and writes.Weights(self._weights, now).identities != now.identities
        ):
            raise ForPyTorch(_CHANGED)
        interfaces, program = {"main": self.interface}, Program({"main": main})
        return now, TorchModel(self._arguments, interfaces, program, self._subject.scratch)


def _is_users(hook: object) -> bool:
    package = getattr(hook, "__module__", None) or ""
    return package.partition(".")[0] not in ("torch", "transformers")


class Variants:
    """The graphs for one state of a module. They hold for as long as `guard` does."""

    def __init__(self, subject: Subject, reads: Reads | None = None) -> None:
        self.subject, self.reads = subject, reads or Reads(refuses_effects=True)
        self.kinds: dict[Hashable, list[Kind]] = collections.defaultdict(list)
        self.all: list[Variant] = []
        self.cache_layouts: dict[object, Any] = {}
        """For each sort of empty cache that it has been given, what the module keeps in it."""
        self.refused = 0
        self.parameters: tuple[ParameterNames, set[str]] | None = None
        """Those of `forward`, and the ones for which None is the same as nothing."""
        self._roots: list[object] = [subject.module]
        writes.own_memory(subject.tensors())
        self.guard = Guard(self._roots, self.reads)

    def refuse(self, refusal: NotOneGraph) -> None:
        if refusal.kind:
            self.refused += not refusal.kind.obstacle
            refusal.kind.obstacle = str(refusal)

    def require_whole(self, reason: str, kind: Kind | None = None) -> None:
        """Raises unless the module may get one more graph, which it needs for `reason`."""
        placing.one_on_gpu(self.subject.tensors())
        if len(self.all) + self.refused >= _MOST_GRAPHS:
            raise NotOneGraph(f"it has needed {_MOST_GRAPHS} graphs, and now {reason}", kind)
        for path, inner in self.subject.module.named_modules():
            if path and any(map(_is_users, forward_hooks(inner))):
                raise NotOneGraph(f"'{path}' has a hook, which must run on every call", kind)

    def guarding(self, trace: Callable[[], Result], kind: Kind | None = None) -> Result:
        """Runs `trace`, and then guards whatever it read. Hold `compile_lock`."""
        templates = kind.arguments.templates.values() if kind else ()
        self._roots += (x for template in templates for x in compiled_in(template))
        live = PythonState(tuple(self._roots), None, {})
        before, earlier = live.read(), self.guard
        if not earlier.holds():
            raise ForPyTorch(_CHANGED)
        try:
            result = trace()
        finally:
            guard = Guard(self._roots, self.reads)
            # Another thread's change would be taken for the state that was traced.
            if is_kept := earlier.holds() and not live.changes(before):
                self.guard = guard
        if not is_kept:
            raise ForPyTorch(_CHANGED)
        if guard.snapshot.obstacle:
            raise NotOneGraph(guard.snapshot.obstacle, kind)
        for mode, traced in self.reads.modes.items():
            if mode() != traced:
                raise NotOneGraph(f"it asks for torch.{mode.__name__}(), which a trace sets", kind)
        return result

    def add(
        self,
        kind: Kind,
        shapes: Shapes,
        function: Callable[..., object],
        named: Mapping[str, object],
        attempts: Iterable[PerTensor],
    ) -> Variant:
        """Compiles with the first of `attempts` whose graph takes `named`. Hold `compile_lock`."""
        subject, reason = self.subject, kind.why_new(shapes)
        self.require_whole(reason, kind)
        given = [x for x in pytree.tree_leaves(dict(named)) if isinstance(x, torch.Tensor)]
        target = placing.target_for([*subject.tensors(), *given], subject.policy)
        function.__self__ = subject.module  # type: ignore[attr-defined]
        traced = self.guarding(lambda: self._trace(kind, function, named, attempts), kind)
        metrics.note_compile(f"{subject.title}: {reason}", may_be_a_loop=not subject.path)
        self.all.append(Variant(traced, subject, self.all, target))
        return self.all[-1]

    def _trace(
        self,
        kind: Kind,
        function: Callable[..., object],
        named: Mapping[str, object],
        attempts: Iterable[PerTensor],
    ) -> Traced:
        def trace(dims: PerTensor) -> Traced:
            with _progress(self.subject.title) as progress:
                return Traced(function, (), named, dims, progress, 2, self.reads)

        try:
            return first_trace(attempts, trace)
        except TRACING_ERRORS as problem:
            if isinstance(problem, HasEffects) and not self.subject.has_had_effects:
                # It may only be filling a cache, and be one graph from the next call on.
                self.subject.has_had_effects = True
                raise ForPyTorch(str(problem)) from None
            raise NotOneGraph(str(problem).partition(". Use ")[0], kind) from None
