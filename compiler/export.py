"""Describes a compiled model as an artifact, and rebuilds one whose code is for another TVM."""

import dataclasses
import json
import sys
import zlib
from collections.abc import Mapping

import torch

from tvmcast.compiler import code_cache
from tvmcast.compiler.backends import targets
from tvmcast.compiler.backends.cpu import CpuTarget, host
from tvmcast.compiler.pipeline import Stages
from tvmcast.compiler.progress import Progress
from tvmcast.passes.codegen.cpu.machine import Machine
from tvmcast.passes.ir import graph_json
from tvmcast.passes.ir.graph import Graph
from tvmcast.passes.transforms.fusion import fuse
from tvmcast.runtime.artifact import manifest, migrations, nesting
from tvmcast.runtime.artifact.container import Chunks, Contents
from tvmcast.runtime.artifact.manifest import Document
from tvmcast.runtime.core import backends
from tvmcast.runtime.errors import TargetError
from tvmcast.runtime.execution import native
from tvmcast.runtime.execution.arguments import Arguments
from tvmcast.runtime.execution.cpu import CodeInMemory
from tvmcast.runtime.execution.interface import Interface
from tvmcast.runtime.execution.program import Function, Program

_NO_CODE = 0
"""An ABI that no loader has, so that it builds the code from the graph."""


def _storable(function: Function, stages: Stages) -> Function:
    """The same function, with code that is linked and is for the target itself."""
    target = stages.target
    if target.on_host() is target and not isinstance(function.code, CodeInMemory):
        return function
    with Progress() as progress:
        graph = stages.functions("optimized")["main"]
        built = code_cache.cached(
            graph_json.to_json(graph), lambda: _fused(graph), target, progress
        ).main
    if isinstance(built.code, CodeInMemory):
        raise TargetError("the code cannot be linked, so it cannot be saved")
    return dataclasses.replace(built, constants=function.constants)


def _portable(program: Program) -> Program:
    functions = {
        name: dataclasses.replace(function, plan=function.plan.portable())
        for name, function in program.functions.items()
    }
    return dataclasses.replace(program, functions=functions)


def _fused(main: Graph) -> dict[str, Graph]:
    return fuse({"prepare": Graph((), ()), "main": main})


def describe(
    arguments: Arguments,
    interfaces: Mapping[str, Interface],
    program: Program,
    stages: Mapping[str, Stages],
    example_sizes: Mapping[str, int],
    has_code: bool = True,
) -> tuple[Document, dict[str, Chunks]]:
    """An artifact's manifest and sections. They point into the program: keep it alive."""
    target, policy = stages["main"].target, stages["main"].precision.policy
    if has_code:
        if advice := isinstance(target, CpuTarget) and target.missing_tools():
            raise TargetError(f"there is nothing here to link the code with; {advice}")
        stored = {name: _storable(each, stages[name]) for name, each in program.functions.items()}
        program = dataclasses.replace(program, functions=stored)
    functions, state, sections = manifest.describe_program(_portable(program))
    graphs = {}
    for name, interface in interfaces.items():
        result = nesting.to_json(interface.result, interface.outputs)
        names, specs = dict(nesting.leaf_names(result)), program.functions[name].plan.outputs
        outputs = [
            spec._replace(name=names.get(at, spec.name))
            for at, spec in enumerate(specs[: interface.outputs])
        ]
        functions[name] |= manifest.interface_to_json(interface)
        functions[name] |= {"result": result, "outputs": [spec.to_json() for spec in outputs]}
        for entry, graph in stages[name].functions("optimized").items():
            graphs[manifest.section_name(entry, name)] = graph_json.to_json(graph, is_portable=True)
    sections["graph"] = [zlib.compress(json.dumps(graphs).encode())]
    if has_code and isinstance(target, CpuTarget):
        sections["pool"] = [target.thread_pool()]
    tensors = len(arguments.names)
    document = {
        "kind": "model",
        "abi": native.ABI_VERSION if has_code else _NO_CODE,
        "graph_version": 2,
        "versions": {
            "tvmcast": sys.modules["tvmcast"].__version__,
            "tvm": native.TVM_VERSION,
            "torch": str(torch.__version__),
        },
        "target": {
            "name": target.name,
            "backend": backends.description(target.backend),
            "architecture": target.architecture,
            "features": target.required_features(),
            "machine": dataclasses.asdict(target.machine),
        },
        "policy": policy and policy._document(),
        "parameters": arguments.parameters._asdict(),
        "arguments": {
            name: nesting.to_json(t, tensors, name) for name, t in arguments.templates.items()
        },
        "defaults": dict(arguments.defaults),
        "example_sizes": dict(example_sizes),
        **state,
        **functions.pop("main"),
        "other_functions": functions,
    }
    weights = sections.pop("weights")
    return document, {**sections, "weights": weights}


def graphs_of(contents: Contents, name: str) -> dict[str, Graph]:
    """A function's "optimized" stage."""
    graphs = migrations.graphs_in(contents.manifest, contents.sections)
    return {
        entry: graph_json.from_json(graphs[manifest.section_name(entry, name)])
        for entry in ("prepare", "main")
    }


def rebuild(contents: Contents, name: str) -> Function:
    described, main = contents.manifest["target"], graphs_of(contents, name)["main"]
    target = targets.saved_as(described) if contents.manifest["gpu"] else host()
    with Progress() as progress:
        target = target.with_tiles_of(Machine(**described["machine"]))
        return code_cache.cached(
            graph_json.to_json(main), lambda: _fused(main), target, progress
        ).main
