"""The `forward` of an optimised module, which decides who runs each call."""

import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tvmcast.compiler.frontends.torch.capture import known_values
from tvmcast.compiler.frontends.torch.capture.python_state import Ours
from tvmcast.compiler.frontends.torch.capture.rehearsal import in_pytorch, is_in_pytorch
from tvmcast.compiler.frontends.torch.capture.structure import parameter_names
from tvmcast.compiler.frontends.transformers import is_cache, is_pretrained
from tvmcast.compiler.jit import calls
from tvmcast.compiler.jit.kinds import AUTOCAST, ForPyTorch, NotOneGraph
from tvmcast.compiler.jit.states import States
from tvmcast.compiler.jit.variants import Subject, Variant, Variants
from tvmcast.compiler.pipeline import Stages
from tvmcast.compiler.precision.choosing import Rounding
from tvmcast.compiler.rounded import RoundedWeights
from tvmcast.reports.reporting import Reporting, profiled_whole
from tvmcast.runtime.core import metrics
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution.arguments import ParameterNames
from tvmcast.runtime.execution.memory import Scratch
from tvmcast.runtime.execution.plan import Plan
from tvmcast.runtime.execution.profile import Profile
from tvmcast.runtime.execution.program import Instance
from tvmcast.runtime.policy import Policy
from tvmcast.runtime.torch_compat import (
    calling_module,
    function_modes,
    has_global_hooks,
    is_intercepted,
)


def generate(stock: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Calls `stock`. Stored pickles have this function as a model's `generate`."""
    return stock(*args, **kwargs)


def _callable_children(module: torch.nn.Module, path: str) -> Iterator[tuple[str, torch.nn.Module]]:
    """The nearest modules inside that can be called, which a ModuleList cannot."""
    for name, child in module.named_children():
        place = f"{path}.{name}".removeprefix(".")
        if type(child).forward is torch.nn.Module.forward:
            yield from _callable_children(child, place)
        elif not isinstance(child, torch.nn.Identity | torch.nn.Dropout | torch.jit.ScriptModule):
            yield place, child


class Forward(Ours, Reporting):
    """Pickles name this class. A copy of the module gets one of its own, which starts afresh."""

    def __init__(
        self,
        module: torch.nn.Module,
        policy: Policy | None,
        path: str,
        replaced: Callable[..., object] | None,
        rounded: RoundedWeights | None = None,
    ) -> None:
        self.__self__, self._path, self.replaced = module, path, replaced
        self._rounding, self._scratch = Rounding(policy, rounded), Scratch()

    @staticmethod
    def of(module: torch.nn.Module) -> "Forward | None":
        found = vars(module).get("forward")
        return found if isinstance(found, Forward) and found.__self__ is module else None

    @classmethod
    def install(
        cls, module: torch.nn.Module, rounding: Rounding, path: str, scratch: Scratch
    ) -> None:
        found = vars(module).get("forward")
        replaced = found.replaced if isinstance(found, Forward) else found
        vars(module)["forward"] = forward = cls(
            module, rounding.policy, path, replaced, rounding.rounded
        )
        forward._scratch = scratch

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        policy, rounded = self._rounding
        return Forward, (self.__self__, policy, self._path, self.replaced, rounded)

    @property
    def __wrapped__(self) -> Callable[..., object]:
        """The module's own `forward`, whose signature callers inspect."""
        return self.replaced or types.MethodType(type(self.__self__).forward, self.__self__)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__func__", "__code__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @functools.cached_property
    def _states(self) -> States:
        policy, rounded = self._rounding
        return States(Subject(self.__self__, policy, self._path, self._scratch, rounded))

    def _parameters(self) -> tuple[ParameterNames, set[str]]:
        """Its parameters, and those for which None is the same as nothing."""
        parameters = self.__signature__.parameters.values()
        return parameter_names(self.__wrapped__), {p.name for p in parameters if p.default is None}

    def _require_inference(self) -> None:
        module = self.__self__
        if module.training:
            raise ForPyTorch("the model is in training mode; call model.eval() for inference")
        if torch.is_grad_enabled() and any(x.requires_grad for x in module.parameters()):
            raise ForPyTorch("the call needs gradients; make it under torch.no_grad()")
        is_cast = torch.is_autocast_enabled("cuda") and any(x.is_cuda for x in module.parameters())
        if is_cast or torch.is_autocast_enabled("cpu"):
            raise ForPyTorch(AUTOCAST)
        if has_global_hooks():
            raise ForPyTorch("there is a hook for all modules, which must run on every call")
        if not all(isinstance(mode, torch.device) for mode in function_modes()):
            raise ForPyTorch("a TorchFunctionMode expects to see every op")

    def _compiled(
        self, variants: Variants, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        variants.parameters = parameters, optional = variants.parameters or self._parameters()
        named = parameters.by_name(args, kwargs)
        positional = list(named)[: len(args)]
        for name in optional.intersection(kwargs):
            if named[name] is None:
                del named[name]
        forward = functools.partial(calls.by_name, self.__wrapped__, positional)
        if caches := [name for name, value in named.items() if is_cache(value)]:
            from tvmcast.compiler.frontends.transformers import extending

            takes_mask = "attention_mask" in optional
            return extending.call(variants, forward, named, caches[0], takes_mask)
        try:
            return calls.call(variants, forward, named)
        except NotOneGraph as refusal:
            if not (known := known_values.sizes_among(named)):
                raise
            variants.refuse(refusal)
        return calls.call(variants, functools.partial(known_values.call, forward), named | known)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if self.replaced:
                return self.replaced(*args, **kwargs)
            return type(self.__self__).forward(self.__self__, *args, **kwargs)
        if is_in_pytorch() or is_intercepted():
            return self._for_caller(sys._getframe(1)).__wrapped__(*args, **kwargs)
        return self._for_caller(sys._getframe(1))._call(args, kwargs)

    def _for_caller(self, frame: types.FrameType) -> "Forward":
        """A shallow copy of the module has this same object, until it gets its own here."""
        caller = calling_module(frame)
        if caller is None or caller is self.__self__ or vars(caller).get("forward") is not self:
            return self
        if is_intercepted():
            return Forward(caller, self._rounding.policy, self._path, self.replaced)
        Forward.install(caller, self._rounding, self._path, self._scratch)
        return vars(caller)["forward"]

    def _call(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        module, variants = self.__self__, None
        is_inference = not (module.training or torch.is_grad_enabled())
        if "pixel_values" in kwargs and is_inference and is_pretrained(module):
            from tvmcast.compiler.frontends.transformers import images

            named = self._parameters()[0].by_name(args, kwargs)
            if images.can_encode_first(module, named):
                return images.encoding_first(functools.partial(self._call, ()), module, named)
        try:
            self._require_inference()
            result = self._compiled(variants := self._states.current(), args, kwargs)
        except (ForPyTorch, NotOneGraph) as error:
            refusal = error.with_traceback(None)
        else:
            metrics.count("executions")
            return result
        name = f"{type(self.__self__).__name__}.forward"
        if isinstance(refusal, ForPyTorch):
            metrics.note_fallback(name, str(refusal))
            return in_pytorch(self.__wrapped__, *args, **kwargs)
        metrics.note_fallback(name, f"{refusal}. The modules inside it are compiled one by one")
        is_step = any(map(is_cache, (*args, *kwargs.values())))
        for path, child in _callable_children(self.__self__, self._path):
            # On one token, a call of ours costs more than a norm or an activation does.
            is_light = is_step and all(x.ndim < 2 for x in child.parameters())
            if not (is_light or Forward.of(child)):
                Forward.install(child, self._rounding, path, self._scratch)
        result = self.__wrapped__(*args, **kwargs)
        # Only now is it known that the fault was not in the arguments.
        if variants:
            variants.refuse(refusal)
        return result

    def _latest(self) -> Variant | None:
        latest = self._states.subject.latest
        return latest() if latest else None

    def _reported(self, function: str | None) -> tuple[Stages, Plan]:
        """The graph that ran last."""
        if function:
            raise ArgumentError("function: an optimised model reports on the call that it ran last")
        if not (variant := self._latest()):
            raise ArgumentError(
                f"{type(self.__self__).__name__}.forward has not run as one graph. Call it under "
                "torch.no_grad() first. If it falls back, each module inside has reports of its own"
            )
        return variant.stages, variant.model()._instance.program.functions["main"].plan

    @torch.no_grad()
    def profile(self, /, *args: object, **kwargs: object) -> Profile:
        """The median time of each kernel in this call. Any cache is left as it is."""

        def call() -> None:
            self._call(args, {k: copy.deepcopy(x) if is_cache(x) else x for k, x in kwargs.items()})

        def stages_of(instance: Instance, _: str) -> Stages | None:
            forwards = filter(None, map(Forward.of, self.__self__.modules()))
            variants = filter(None, (forward._latest() for forward in forwards))
            return next((x.stages for x in variants if x.model()._instance is instance), None)

        call()
        if not (profile := profiled_whole(call, stages_of)).kernels:
            raise ArgumentError("PyTorch ran the whole call; tvmcast.metrics() says why")
        return profile

    def __repr__(self) -> str:
        precision = self._rounding.policy.dtype if self._rounding.policy else "float32"
        return f"<{type(self.__self__).__name__}.forward, optimised by tvmcast in {precision}>"
