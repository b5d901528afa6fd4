"""The compiled model."""

import os
import statistics
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tvmcast._inputs import InputChecker, allocate, dense, require_separate
from tvmcast._program import Program
from tvmcast._reports import Explanation, KernelTime, Profile
from tvmcast.compiler import codegen, sizes, structure
from tvmcast.compiler.capture import Captured, as_tensor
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
        self._state_locks: dict[int, threading.Lock] = {}
        operands = [*captured.inputs, *state]
        self._writes = [
            (operands.index(node), at)
            for at, node in enumerate(captured.mutations, start=len(captured.outputs))
        ]
        specs = [spec._replace(name=name) for spec, name in zip(plan.inputs, self._names)]
        self._check = InputChecker(specs, sizes.constraints(captured.program, specs))
        examples = captured.arguments.examples
        self._check([as_tensor(value, name) for name, value in examples.items()])
        examples.clear()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self._arguments.tensors(args, kwargs)
        if self._state:
            # A forked child gets a lock of its own, in case this one was held.
            with self._state_locks.setdefault(os.getpid(), threading.Lock()):
                results = self._run(given, self._runnable(), writes=True)
        else:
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
                require_separate(tensors, self._names, operand)
        inputs = [*map(dense, tensors), *map(dense, self._state)]
        if self._takes_seed:
            inputs.append(torch.randint(2**62, (), device="cpu"))
        results = [
            allocate([evaluate(size, known) for size in shape], dtype)
            for shape, dtype in self._outputs
        ]
        run(known, [tensor.data_ptr() for tensor in (*inputs, *results)])
        for operand, result in self._writes if writes else ():
            written = [*given, *self._state][operand]
            if isinstance(written, np.ndarray):
                written[...] = results[result].numpy()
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

    def __repr__(self) -> str:
        policy = self._program.precision.policy
        return (
            f"<tvmcast.CompiledModel({', '.join(self._arguments.templates)}) for "
            f"{self._program.target.name} in {policy.dtype if policy else 'float32'}>"
        )
