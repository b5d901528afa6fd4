"""The compiled model."""

import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tvmcast import _export
from tvmcast._inputs import allocate, as_bytes, dense
from tvmcast._program import Program
from tvmcast._reports import Explanation, KernelTime, Profile
from tvmcast.compiler import codegen, sizes, structure
from tvmcast.compiler.capture import Captured, as_tensor
from tvmcast.runtime.calls import StateLock, require_separate
from tvmcast.runtime.constraints import ShapeChecker
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.executable import Constants, Function
from tvmcast.runtime.symbolic import evaluate

_PROFILED_RUNS = 9
_RELAX_STAGES = ("relax", "autocast", "optimized", "fused")
Runner = Callable[[Mapping[str, int], Sequence[int]], object]


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()


class CompiledModel:
    """What `tvmcast.compile` returns. Call it as you would call the model."""

    def __init__(
        self,
        captured: Captured,
        state: list[torch.fx.Node],
        takes_seed: bool,
        program: Program,
        constants: Constants,
    ) -> None:
        self._program, self._main = program, program.executable.bind(constants)
        self._aten = captured.program.graph_module.print_readable(print_output=False)
        self._arguments, self._output_template = captured.arguments, captured.output_template
        self._names = list(captured.arguments.examples)
        self._takes_seed = takes_seed
        plan = self._main.plan
        self._outputs = [(spec.shape, getattr(torch, spec.dtype)) for spec in plan.outputs]
        self._state = [captured.weights[node].detach().clone() for node in state]
        self._lock = StateLock(is_needed=bool(state))
        operands = [*captured.inputs, *state]
        self._writes = [
            (operands.index(node), at)
            for at, node in enumerate(captured.mutations, start=len(captured.outputs))
        ]
        self._in_place = set(self._writes) & set(plan.in_place)
        specs = [spec._replace(name=name) for spec, name in zip(plan.inputs, self._names)]
        self._shapes = ShapeChecker(specs, sizes.constraints(captured.program, specs))
        self._dtypes = [getattr(torch, spec.dtype) for spec in specs]
        examples = captured.arguments.examples
        self._example_sizes = self._check([as_tensor(x, name) for name, x in examples.items()])
        examples.clear()

    def _check(self, tensors: Sequence[torch.Tensor]) -> dict[str, int]:
        for tensor, name, dtype in zip(tensors, self._names, self._dtypes):
            if tensor.dtype is not dtype:
                raise ArgumentError(
                    f"argument '{name}': expected dtype {dtype}, got {tensor.dtype}"
                )
        return self._shapes.sizes(tuple(tensor.shape for tensor in tensors))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self._arguments.tensors(args, kwargs)
        with self._lock.held():
            results = self._run(given, self._runnable(), writes=True)
        if given and all(isinstance(value, np.ndarray) for value in given):
            return structure.put_together(self._output_template, map(_to_numpy, results))
        return structure.put_together(self._output_template, iter(results))

    def _runnable(self) -> Function:
        self._program.target.require_runnable()
        return self._main

    def _run(self, given: list[Any], run: Runner, writes: bool) -> list[torch.Tensor]:
        tensors = list(map(as_tensor, given, self._names))
        known = self._check(tensors)
        for operand, _ in self._writes:
            if operand < len(tensors):
                require_separate(list(map(as_bytes, tensors)), self._names, operand)
        inputs = [*map(dense, tensors), *map(dense, self._state)]
        if self._takes_seed:
            inputs.append(torch.randint(2**62, (), device="cpu"))
        # A cache that the model updates is not copied.
        reused = {at: inputs[operand] for operand, at in self._in_place} if writes else {}
        results = [
            reused[at] if at in reused else allocate([evaluate(n, known) for n in shape], dtype)
            for at, (shape, dtype) in enumerate(self._outputs)
        ]
        run(known, [tensor.data_ptr() for tensor in (*inputs, *results)])
        for operand, result in self._writes if writes else ():
            written = [*given, *self._state][operand]
            if isinstance(written, np.ndarray):
                written[...] = results[result].numpy()
            elif written is results[result]:
                torch.autograd.graph.increment_version(written)
            else:
                written.detach().copy_(results[result])
        return results

    def source(self, stage: str) -> str:
        """A stage as text: "aten", "relax", "autocast", "optimized", "fused", "tir" or "asm"."""
        forms, target = self._program.stages, self._program.target
        stages: dict[str, Callable[[], str]] = {
            "aten": lambda: self._aten,
            **dict.fromkeys(_RELAX_STAGES, lambda: getattr(forms, stage).script()),
            "tir": lambda: "\n\n".join(function.script() for function in forms.tir()),
            "asm": lambda: "\n".join(
                codegen.llvm_module(function, target).inspect_source("asm")
                for function in forms.tir()
            ),
        }
        if stage not in stages:
            raise ArgumentError(f"unknown stage {stage!r}; the valid ones are {', '.join(stages)}")
        return stages[stage]()

    def explain(self) -> Explanation:
        """Each op's precision and the reason for it, the kernels, and the memory they use."""
        return Explanation.of(self._main.plan, self._program.precision, self._program.target.name)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """The median time of each kernel on these arguments, which are left as they are."""
        given, main = self._arguments.tensors(args, kwargs), self._runnable()
        runs: list[list[float]] = []
        for _ in range(_PROFILED_RUNS):
            self._run(given, lambda *call: runs.append(main.time_kernels(*call)), writes=False)
        calls = zip(main.plan.calls, main.plan.origins, zip(*runs))
        return Profile(
            tuple(KernelTime(name, at, statistics.median(times)) for (name, _), at, times in calls)
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an artifact, which `tvmcast.load` runs without PyTorch or a compiler."""
        interface = {
            "parameters": self._arguments.names._asdict(),
            **_export.structures(self._arguments.templates, self._output_template),
            "inputs": [spec.to_json() for spec in self._shapes.specs],
            **self._shapes.constraints.to_json(),
            "example_sizes": self._example_sizes,
            "writes": self._writes,
            "takes_seed": self._takes_seed,
        }
        with self._lock.held():
            state = [dense(tensor).clone() for tensor in self._state]
        _export.save(path, self._program, self._main.constants, state, interface)

    def __repr__(self) -> str:
        policy = self._program.precision.policy
        return (
            f"<tvmcast.CompiledModel({', '.join(self._arguments.templates)}) for "
            f"{self._program.target.name} in {policy.dtype if policy else 'float32'}>"
        )
