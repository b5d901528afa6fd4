"""Calls a program as the model would be called: from arguments, through a function, to a result."""

import contextlib
import copy
import functools
import itertools
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tvmcast.runtime.core.symbolic import evaluate
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arguments import Arguments
from tvmcast.runtime.execution.arrays import Array, Tensor
from tvmcast.runtime.execution.dispatch import Dispatcher
from tvmcast.runtime.execution.gpu.code import GpuCode
from tvmcast.runtime.execution.gpu.tensor import GpuTensor
from tvmcast.runtime.execution.interface import Interface
from tvmcast.runtime.execution.memory import Scratch
from tvmcast.runtime.execution.profile import Profile, profiled
from tvmcast.runtime.execution.program import Instance, Program
from tvmcast.runtime.execution.structure import Template, put_together

_MOST_REPEATS = 1024
_NUMPY = np.empty(0)
Run = Callable[[str, Mapping[str, int], Sequence[int]], object]


def new_seed() -> np.ndarray:
    torch = sys.modules.get("torch")
    seed = torch.randint(2**62, (), device="cpu").item() if torch else secrets.randbits(62)
    return np.array(seed, np.int64)


class _Repeat(NamedTuple):
    function: str
    sizes: Mapping[str, int]
    result: Template
    makers: Sequence[Callable[[], Tensor]]
    """Each allocates one result."""


class Model:
    """A program that is called with a model's arguments, whether compiled or loaded."""

    _default_library: Tensor = _NUMPY
    """A tensor like the results of a call that has none among its arguments."""
    _span: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    """What a profiler sees of a call."""

    def __init__(
        self,
        arguments: Arguments,
        interfaces: Mapping[str, Interface],
        program: Program,
        scratch: Scratch | None = None,
    ) -> None:
        self._arguments, self._interfaces = arguments, interfaces
        self._instance = Instance(program, scratch)
        self._allows_gpu = isinstance(program.functions["main"].code, GpuCode)
        self._repeats: dict[arrays.Types, _Repeat] = {}
        self._choose = Dispatcher((name, x.constraints) for name, x in interfaces.items()).choose

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        given = self._arguments.tensors(args, kwargs)
        if repeat := self._repeats.get(types := arrays.plain_types(given)):
            name, sizes, template, makers = repeat
            try:
                made = [make() for make in makers]
            except RuntimeError:
                pass  # Memory is short, which the full path reports.
            else:
                with self._span():
                    self._instance.run(name, sizes, [x.data_ptr() for x in (*given, *made)])
                return put_together(template, made)
        interface, results = self._run(given)
        if types:
            self._remember(types, results)
        wants_torch = any(map(arrays.is_torch, given or [self._default_library]))
        convert = arrays.to_torch if wants_torch else arrays.to_numpy
        return put_together(interface.result, list(map(convert, results[: interface.outputs])))

    def _remember(self, types: arrays.Types, results: Sequence[Array]) -> None:
        """Lets later calls like this skip the checks, if they only read and need no conversion."""
        name, sizes = self._choose(tuple(tuple(shape) for shape, _ in types))
        interface, torch = self._interfaces[name], sys.modules["torch"]
        wanted = [getattr(torch, spec.dtype, None) for spec in interface.constraints.inputs]
        has_more = interface.writes or interface.layouts or interface.takes_seed
        if not (has_more or self._instance.state) and wanted == [dtype for _, dtype in types]:
            if len(self._repeats) >= _MOST_REPEATS:
                self._repeats.clear()
            makers = [
                functools.partial(torch.empty, tuple(x.shape), dtype=x.dtype, device=x.device)
                for x, _ in results
            ]
            self._repeats[types] = _Repeat(name, sizes, interface.result, makers)

    def _run(
        self, given: Sequence[object], trial: Run | None = None
    ) -> tuple[Interface, list[Array]]:
        """Runs the function that fits, and returns all its results. A `trial` writes to nothing."""
        inputs = [
            arrays.as_array(value, name, self._allows_gpu)
            for value, name in zip(given, self._arguments.names)
        ]
        name, sizes = self._choose(tuple([tuple(array.values.shape) for array in inputs]))
        instance, interface = self._instance, self._interfaces[name]
        plan, memory = instance.program.functions[name].plan, interface.memory(inputs, sizes)
        like = self._library_for_results(memory)
        with instance.lock():
            if self._allows_gpu:
                instance.move_state_to(arrays.gpu_holding(like) if arrays.is_on_gpu(like) else None)
            operands = [array.values for array in (*inputs, *instance.state)]
            memory += [*operands[len(inputs) :], *([new_seed()] if interface.takes_seed else [])]
            results = self._results(name, sizes, operands, None if trial else memory, like)
            (trial or instance.run)(name, sizes, list(map(arrays.address, (*memory, *results))))
            for operand, at in () if trial else interface.writes.items():
                arrays.write(operands[operand], results[at])
        return interface, [Array(values, spec.dtype) for values, spec in zip(results, plan.outputs)]

    def _library_for_results(self, memory: Sequence[Tensor]) -> Tensor:
        on_gpu = filter(arrays.is_on_gpu, memory) if self._allows_gpu else ()
        candidates = itertools.chain(on_gpu, filter(arrays.is_torch, memory))
        return next(candidates, _NUMPY if memory else self._default_library)

    def _results(
        self,
        name: str,
        sizes: Mapping[str, int],
        operands: Sequence[Tensor],
        reusable: Sequence[Tensor] | None,
        like: Tensor,
    ) -> list[Tensor]:
        """Memory for each result. A cache that the model only scatters into is not copied."""
        interface, plan = self._interfaces[name], self._instance.program.functions[name].plan
        reused, beside = {}, {}
        for operand, at in interface.writes.items():
            if reusable and not arrays.is_writable(operands[operand]):
                argument = self._arguments.names[operand]
                raise ArgumentError(f"argument '{argument}' cannot be written to")
            if reusable and (operand, at) in plan.in_place:
                reused[at] = reusable[operand]
            # New state on a GPU is made like the results, unless that would take it to the host.
            elif not isinstance(operands[operand], GpuTensor) or (
                at >= interface.outputs and not arrays.is_on_gpu(like)
            ):
                beside[at] = operands[operand]
        return [
            reused[at]
            if at in reused
            else arrays.empty([evaluate(n, sizes) for n in shape], dtype, beside.get(at, like))
            for at, (_, shape, dtype) in enumerate(plan.outputs)
        ]

    @property
    def pieces(self) -> list[Self]:
        """The model alone. An ONNX model whose sizes depend on values has several."""
        return [self]

    def profile(self, /, *args: object, **kwargs: object) -> Profile:
        """The median time of each kernel on these arguments, which are left as they are."""
        return self._profiled(functools.partial(self._run, self._arguments.tensors(args, kwargs)))

    def _profiled(self, call: Callable[[Run], object]) -> Profile:
        return profiled(lambda timer: call(functools.partial(timer, self._instance)))

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: object) -> Self:
        """Code and constants never change, so only the state is copied."""
        other = copy.copy(self)
        other._instance = Instance(self._instance.snapshot())
        return other
