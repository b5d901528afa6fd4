"""A program and its interfaces as an artifact's manifest and sections."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvmcast.runtime.artifact import nesting, safetensors
from tvmcast.runtime.artifact.container import FORMAT_VERSION, Chunks, Contents
from tvmcast.runtime.core import symbolic
from tvmcast.runtime.execution import arrays
from tvmcast.runtime.execution.arguments import Arguments, Default, ParameterNames
from tvmcast.runtime.execution.arrays import Array
from tvmcast.runtime.execution.constraints import Constraints
from tvmcast.runtime.execution.cpu import LinkedCode
from tvmcast.runtime.execution.generic import GenericCode
from tvmcast.runtime.execution.gpu.code import GpuCode
from tvmcast.runtime.execution.interface import Interface, Layout
from tvmcast.runtime.execution.plan import TensorSpec
from tvmcast.runtime.execution.program import Code, Constant, Program

Document = dict[str, Any]


def functions_of(manifest: Document) -> dict[str, Document]:
    """The keys that describe `main` are the manifest's own."""
    return {"main": manifest, **manifest["other_functions"]}


def section_name(kind: str, function: str) -> str:
    return kind if function == "main" else f"{kind}.{function}"


def address_of(memory: memoryview) -> int:
    return np.frombuffer(memory, np.uint8).ctypes.data


def interface_to_json(interface: Interface) -> Document:
    return {
        **interface.constraints.to_json(),
        "writes": [list(pair) for pair in interface.writes.items()],
        "takes_seed": interface.takes_seed,
        "indices": sorted(interface.indices),
        "layouts": [
            [at, list(map(symbolic.to_json, strides)), offset]
            for at, strides, offset in interface.layouts
        ],
    }


def interface_from_json(document: Document) -> Interface:
    layouts = (
        Layout(at, tuple(map(symbolic.from_json, strides)), offset)
        for at, strides, offset in document["layouts"]
    )
    return Interface(
        Constraints.from_json(document),
        nesting.from_json(document["result"]),
        len(document["outputs"]),
        dict(document["writes"]),
        document["takes_seed"],
        frozenset(document["indices"]),
        tuple(layouts),
    )


def arguments_from_json(manifest: Document) -> Arguments:
    templates = {name: nesting.from_json(each) for name, each in manifest["arguments"].items()}
    names = [spec["name"] for spec in manifest["inputs"]]
    parameters = ParameterNames(**manifest["parameters"])
    defaults = {name: Default(*x) for name, x in manifest.get("defaults", {}).items()}
    return Arguments(parameters, templates, names, defaults)


def code_from_sections(name: str, document: Document, sections: Mapping[str, memoryview]) -> Code:
    if document["gpu"]:
        kind = GenericCode if "backend" in document["gpu"] else GpuCode
        return kind.from_json(document["gpu"], sections[section_name("gpu", name)])
    return LinkedCode(*(sections[section_name(kind, name)] for kind in ("program", "kernels")))


def state_from_weights(
    manifest: Document, stored: Mapping[str, safetensors.Tensor]
) -> tuple[Array, ...]:
    return tuple(
        Array(np.frombuffer(data, arrays.numpy_dtype(dtype)).reshape(shape), dtype)
        for dtype, shape, data in (stored[spec["name"]] for spec in manifest["state"])
    )


def _stored(spec: TensorSpec, address: int) -> safetensors.Tensor:
    memory = (ctypes.c_ubyte * symbolic.evaluate(spec.nbytes, {})).from_address(address or 1)
    shape = tuple(symbolic.evaluate(size, {}) for size in spec.shape)
    return safetensors.Tensor(spec.dtype, shape, memoryview(memory).cast("B"))


def describe_program(program: Program) -> tuple[dict[str, Document], Document, dict[str, Chunks]]:
    """What the manifest says of each function and of the state, and the sections behind that.

    The sections point into the program's memory.
    """
    names: dict[Constant, str] = {}
    weights: dict[str, safetensors.Tensor] = {}
    functions: dict[str, Document] = {}
    sections: dict[str, Chunks] = {}
    for name, function in program.functions.items():
        for spec, constant in zip(function.plan.constants, function.constants):
            if constant not in names:
                names[constant] = section_name(spec.name, name)
                weights[names[constant]] = _stored(spec, constant.address)
        code, constants = function.code, [names[constant] for constant in function.constants]
        functions[name] = {"plan": function.plan.to_json(), "constants": constants, "gpu": None}
        if isinstance(code, GpuCode | GenericCode):
            functions[name]["gpu"], sections[section_name("gpu", name)] = (
                code.to_json(),
                [code.image],
            )
        elif isinstance(code, LinkedCode):
            sections |= {
                section_name(kind, name): [getattr(code, kind)] for kind in ("program", "kernels")
            }
    state = [
        TensorSpec(f"state{at}", x.values.shape, x.dtype) for at, x in enumerate(program.state)
    ]
    for spec, array in zip(state, program.state):
        weights[spec.name] = _stored(spec, arrays.address(array.values))
    sections["weights"] = safetensors.chunks(weights)
    return functions, {"state": [spec.to_json() for spec in state]}, sections


def with_state(contents: Contents, state: Sequence[Array]) -> tuple[Document, dict[str, Chunks]]:
    """The manifest and sections of an artifact like this one, which starts from `state`."""
    weights = safetensors.parse(contents.sections["weights"])
    for spec, array in zip(contents.manifest["state"], state):
        data = memoryview(array.values.tobytes())
        weights[spec["name"]] = weights[spec["name"]]._replace(data=data)
    sections: dict[str, Chunks] = {name: [data] for name, data in contents.sections.items()}
    manifest = {**contents.manifest, "format_version": FORMAT_VERSION}
    return manifest, {**sections, "weights": safetensors.chunks(weights)}
