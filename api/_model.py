"""The compiled model."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
import tvm

from tvmcast._load import rebuild
from tvmcast.compiler import export, pipeline, stock
from tvmcast.compiler.backends import targets
from tvmcast.compiler.backends.target import kernels_of
from tvmcast.compiler.frontends.torch.capture import structure
from tvmcast.compiler.originals import Originals
from tvmcast.passes.codegen.cpu.machine import Machine
from tvmcast.passes.ir import graph_json
from tvmcast.passes.transforms.autocast import Precision
from tvmcast.reports.picture import Picture
from tvmcast.reports.reporting import Reporting, with_limits
from tvmcast.runtime.artifact import container, loading, manifest
from tvmcast.runtime.core import markup
from tvmcast.runtime.errors import ArgumentError, ArtifactError, UnsupportedOpError
from tvmcast.runtime.execution.arguments import Arguments, ParameterNames
from tvmcast.runtime.execution.dispatch import Shapes
from tvmcast.runtime.execution.interface import Interface
from tvmcast.runtime.execution.model import Model, Run
from tvmcast.runtime.execution.plan import Plan
from tvmcast.runtime.execution.profile import Profile
from tvmcast.runtime.execution.program import Program
from tvmcast.runtime.execution.structure import Constant
from tvmcast.runtime.torch_compat import profiler_span


class CompiledModel(Model, Reporting):
    """What `tvmcast.compile` returns. Call it as you would call the model."""

    _default_library = torch.empty(0, device="cpu")
    _profiled_last = "main"
    _span = staticmethod(functools.partial(profiler_span, "compiled model"))

    def __init__(
        self,
        arguments: Arguments,
        interfaces: Mapping[str, Interface],
        program: Program,
        stages: Mapping[str, pipeline.Stages],
        aten: str,
        originals: Originals,
    ) -> None:
        super().__init__(arguments, interfaces, program)
        self._stages, self._aten, self._target = stages, aten, stages["main"].target
        self._originals = originals
        self._is_foreign = self._target.on_host() is not self._target
        self._example_sizes: Mapping[str, int] = {}

    def _take_example(self, shapes: Shapes) -> None:
        self._choose(shapes)
        self._example_sizes = self._interfaces["main"].constraints.sizes_in(shapes)

    def _run(self, *args: Any) -> Any:
        if self._is_foreign:
            self._target.require_runnable()
        with self._span():
            return super()._run(*args)

    def module(self, stage: str) -> tvm.IRModule:
        """A copy of a stage as Relax: "relax", "autocast", "optimized" or "fused"."""
        if stage not in pipeline.STAGES:
            raise ArgumentError(
                f"unknown stage {stage!r}; the valid ones are {', '.join(pipeline.STAGES)}"
            )
        return self._stages["main"].module(stage)

    def source(self, stage: str) -> str:
        """A stage as text: "aten", "relax", "autocast", "optimized", "fused", "tir" or "asm"."""

        def scheduled() -> list[tvm.tirx.PrimFunc]:
            kernels = kernels_of("main", self._stages["main"].functions("fused"))
            return [
                f for name, graph in kernels.items() for f in self._target.schedule(name, graph)
            ]

        stages: dict[str, Callable[[], str]] = {
            "aten": lambda: self._aten,
            **dict.fromkeys(pipeline.STAGES, lambda: self.module(stage).script()),
            "tir": lambda: "\n\n".join(function.script() for function in scheduled()),
            "asm": lambda: self._target.assembly(scheduled()),
        }
        if stage not in stages:
            raise ArgumentError(f"unknown stage {stage!r}; the valid ones are {', '.join(stages)}")
        return stages[stage]()

    def to_tvm(
        self, scheduled: bool = True, *, int64: bool = True
    ) -> tuple[tvm.IRModule, list[tvm.runtime.Tensor]]:
        """A module of stock Relax and TIR, and weights. `main(*inputs, *weights)` gives a tuple.

        Args:
            scheduled: Our tuned CPU kernels, or else a plain one for each op, for any target.
            int64: False makes each int64 tensor of the plain form int32, as WebGPU needs.
        """
        parts = self._stages["main"], self._interfaces["main"], self._instance.snapshot()
        if scheduled and not int64:
            raise ArgumentError("int64: only the plain form does without it; pass scheduled=False")
        if scheduled:
            return stock.scheduled(*parts)
        if parts[0].precision.tiers:
            raise UnsupportedOpError("plain kernels have no int8 or int4; use a float precision")
        weights = self._originals.verified(parts[0], parts[2].functions["main"])
        return stock.plain(*parts, weights, int64)

    def _reported(self, function: str | None) -> tuple[pipeline.Stages, Plan]:
        if (name := function or "main") not in self._stages:
            raise ArgumentError(f"unknown function {name!r}; it has {', '.join(self._stages)}")
        return self._stages[name], self._instance.program.functions[name].plan

    def graph(self, function: str | None = None) -> Picture:
        """The model as a picture. After `profile`, that of what was timed, coloured by time."""
        return super().graph(function or self._profiled_last)

    def _profiled(self, call: Callable[[Run], object]) -> Profile:
        profile = super()._profiled(call)
        self._profiled_last = profile.function
        return with_limits(profile, {self._stages[profile.function]: profile.sizes})

    def _artifact(self, program: Program) -> tuple[manifest.Document, dict[str, container.Chunks]]:
        return export.describe(
            self._arguments, self._interfaces, program, self._stages, self._example_sizes
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an artifact, which `tvmcast.load` runs without PyTorch or a compiler."""
        program = self._instance.snapshot()
        parts = self._artifact(program)
        try:
            container.write(path, *parts)
        except ArtifactError as error:
            raise ArtifactError(f"cannot save {path}: {error}") from None

    def __reduce__(self) -> tuple[Callable[..., "CompiledModel"], tuple[bytes, dict[str, Any]]]:
        """An artifact, and beside it the model's own classes and what the reports need."""
        program = self._instance.snapshot()
        bare = replace(self._arguments, templates={})
        interfaces = {
            name: replace(each, result=Constant(None)) for name, each in self._interfaces.items()
        }
        has_code = not self._target.missing_tools()
        parts = export.describe(
            bare, interfaces, program, self._stages, self._example_sizes, has_code
        )
        extras = {
            "aten": self._aten,
            "policy": self._stages["main"].precision.policy,
            "arguments": {k: structure.sample(t) for k, t in self._arguments.templates.items()},
            "results": {k: structure.sample(x.result) for k, x in self._interfaces.items()},
            "lowered": {
                name: graph_json.to_json(each.lowered) for name, each in self._stages.items()
            },
            "kept_wide": {name: each.precision.kept_wide for name, each in self._stages.items()},
        }
        return _unpickled, (b"".join(container.chunks(*parts)), extras)

    def _repr_html_(self) -> str:
        inputs, plan = (
            self._interfaces["main"].constraints.inputs,
            self._instance.program.functions["main"].plan,
        )
        table = markup.html_table(
            ["tensor", "dtype", "shape"],
            [(s.name, s.dtype, s.shape) for s in (*inputs, *plan.outputs)],
        )
        return markup.page(
            markup.tag("b", repr(self)), markup.tag("p", self.explain("main")._summary()), table
        )

    @property
    def _precision(self) -> str:
        policy = self._stages["main"].precision.policy
        return policy.dtype if policy else "float32"

    def __repr__(self) -> str:
        return (
            f"<tvmcast.CompiledModel({', '.join(self._arguments.templates)}) for "
            f"{self._target.name} in {self._precision}>"
        )


# Pickles name this function.
def _unpickled(artifact: bytes, extras: Mapping[str, Any]) -> CompiledModel:
    with loading.reading(artifact) as contents:
        program, document = loading.program_in(contents, rebuild), contents.manifest
    target = targets.saved_as(document["target"]).with_tiles_of(
        Machine(**document["target"]["machine"])
    )
    interfaces, stages = {}, {}
    for name, function in manifest.functions_of(document).items():
        result = structure.take_apart(extras["results"][name], "", {})
        interfaces[name] = replace(manifest.interface_from_json(function), result=result)
        precision = Precision(extras["policy"], kept_wide=extras["kept_wide"][name])
        stages[name] = pipeline.Stages(
            graph_json.from_json(extras["lowered"][name]), precision, target
        )
        stages[name].assume("optimized", export.graphs_of(contents, name))
    arguments = structure.arguments_of(
        ParameterNames(**document["parameters"]), (), extras["arguments"]
    )
    arguments = replace(arguments, defaults=document.get("defaults", {}))
    compiled = CompiledModel(
        arguments, interfaces, program, stages, extras["aten"], Originals(None)
    )
    compiled._example_sizes = document["example_sizes"]
    return compiled
