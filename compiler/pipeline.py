"""The one pipeline: a lowered graph in, a built function out."""

import functools
import os
from collections.abc import Sequence

import numpy as np
import tvm
from tvm.ir.transform import Pass

from tvmcast.compiler import code_cache
from tvmcast.compiler.backends.target import Target
from tvmcast.compiler.progress import Progress
from tvmcast.passes.codegen.plain import legalize  # noqa: F401 (it teaches LegalizeOps our ops)
from tvmcast.passes.ir import graph_json, relax_io
from tvmcast.passes.ir.graph import Functions, Graph, Transform, function_pass
from tvmcast.passes.ir.verifier import verify
from tvmcast.passes.transforms.attention import fuse_attention
from tvmcast.passes.transforms.autocast import Precision, autocast
from tvmcast.passes.transforms.choices import choose_kernels
from tvmcast.passes.transforms.folding import fold_channel_scales, split_prepare
from tvmcast.passes.transforms.fusion import fuse
from tvmcast.passes.transforms.layout import choose_layouts
from tvmcast.passes.transforms.simplify import simplify
from tvmcast.passes.transforms.strips import in_strips
from tvmcast.runtime.errors import ArgumentError, PassError
from tvmcast.runtime.execution.program import Constant
from tvmcast.runtime.execution.weights import Executable, Weight

STAGES = ("relax", "autocast", "optimized", "fused")


def steps(
    target: Target, precision: Precision, users: Sequence[Pass]
) -> dict[str, list[Transform | Pass]]:
    """The passes that lead to each stage from the one before."""
    outside = [*target.backend.passes, *users]
    if others := [step for step in outside if not isinstance(step, Pass)]:
        raise ArgumentError(
            f"passes: expected tvm.transform.Pass objects, got {type(others[0]).__name__}"
        )
    names = target.name, target.backend.name, target.backend.kind
    return {
        "autocast": [
            function_pass(
                "autocast", lambda graph: autocast(choose_kernels(graph, names), precision)
            ),
            *outside,
        ],
        "optimized": [
            function_pass("simplify", simplify),
            function_pass(
                "fuse_attention", lambda graph: fuse_attention(graph, target.attention_kernels)
            ),
            function_pass("choose_layouts", choose_layouts),
            function_pass("fold_channel_scales", fold_channel_scales),
            *target.passes(),
            Transform(
                "move_weight_work_out", lambda functions: split_prepare(simplify(functions["main"]))
            ),
        ],
        "fused": [
            Transform("prepare_in_strips", lambda x: {**x, "prepare": in_strips(x["prepare"])}),
            Transform("fuse_kernels", fuse),
        ],
    }


def _is_verifying() -> bool:
    return os.environ.get("TVMCAST_VERIFY", "0") not in ("", "0")


def _signature(functions: Functions) -> object:
    main = functions.get("main")
    return main and [[node.types for node in nodes] for nodes in (main.params, main.results)]


def _after_users_pass(step: Pass, before: Functions) -> Functions:
    """The functions after the pass, checked, and in our ops alone."""
    after = relax_io.read(
        tvm.relax.transform.Normalize()(step(relax_io.write(before))), only_main=True
    )
    if _signature(after) != _signature(before):
        raise PassError(f"the pass {step.info.name} changed what main takes or returns")
    main = Graph(after["main"].params, after["main"].results, before["main"].attrs)
    verify({"main": main}, step.info.name)
    return {"main": main}


def _after(step: Transform | Pass, before: Functions) -> Functions:
    """Runs one step. Relax is slow to write, so ours run as TVM passes only for an instrument."""
    if not isinstance(step, Transform):
        return _after_users_pass(step, before)
    if tvm.transform.PassContext.current().instruments:
        after = relax_io.read(relax_io.as_tvm_pass(step)(relax_io.write(before)))
    else:
        after = step.apply(before)
    if _is_verifying():
        verify(after, f"tvmcast.{step.name}")
    return after


class Stages:
    """Each form of one function. A build from the cache needs only two, so the others wait."""

    def __init__(
        self, lowered: Graph, precision: Precision, target: Target, users: Sequence[Pass] = ()
    ) -> None:
        self.lowered, self.precision, self.target, self.users = lowered, precision, target, users
        self._steps = steps(target, precision, users)
        self._known: dict[str, Functions] = {"relax": {"main": lowered}}
        self._built: dict[str, Executable] = {}

    def assume(self, stage: str, functions: Functions) -> None:
        self._known[stage] = functions

    def functions(self, stage: str) -> Functions:
        if stage not in self._known:
            functions = self.functions(STAGES[STAGES.index(stage) - 1])
            for step in self._steps[stage]:
                functions = _after(step, functions)
            self._known[stage] = functions
            if _is_verifying():
                tvm.relax.analysis.well_formed(self.module(stage))
        return self._known[stage]

    def module(self, stage: str) -> tvm.IRModule:
        return relax_io.write(self.functions(stage))

    def history(self, until: str | None = None) -> dict[str, Graph]:
        """`main` as it was lowered, and after each pass before the one named."""
        functions, graphs = self._known["relax"], {"lower": self.lowered}
        for step in (step for each in self._steps.values() for step in each):
            if (name := step.name if isinstance(step, Transform) else step.info.name) == until:
                break
            functions = _after(step, functions)
            graphs[name.replace("_", " ")] = functions["main"]
        return graphs

    def scale_weights(self) -> list[Weight]:
        """The weights that autocast appended."""
        self.functions("autocast")
        factors = (np.array(values, np.float32) for values in self.precision.scales)
        return [
            Weight((-1, *x.view(np.int32).tolist()), Constant(x.ctypes.data, x)) for x in factors
        ]

    def build(self, target: Target, progress: Progress) -> Executable:
        """Builds for `target`, or finds the code under the graph that autocast left."""
        if target.key not in self._built:
            description = graph_json.to_json(self.functions("autocast")["main"])
            fused = functools.partial(self.functions, "fused")
            self._built[target.key] = code_cache.cached(description, fused, target, progress)
        return self._built[target.key]
