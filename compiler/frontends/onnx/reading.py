"""Reads an ONNX file or ModelProto into a `Graph`."""

import graphlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from tvmcast.compiler.frontends.onnx.graph import Declared, Graph, Node
from tvmcast.runtime.errors import ArgumentError

_LFS_POINTER = b"version https://git-lfs"
_LFS_ADVICE = "is a Git LFS pointer, and not the file that it stands for. Run `git lfs pull`"
_CONSTANT_DTYPES = {"float": np.float32, "int": np.int64}
_UNKNOWN = ("any", "dyn", "dynamic", "none", "null", "unk", "unknown")


class _Invalid(Exception):
    """The message says what is wrong with the model."""


def dtype_name(code: int) -> str:
    """NumPy's name for one of ONNX's element types."""
    if code not in helper.get_all_tensor_dtypes():
        return f"element type {code}"
    return "string" if code == TensorProto.STRING else helper.tensor_dtype_to_np_dtype(code).name


def _size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    """Exporters also write "-1", "?" or "None" for a size, which is no name that axes share."""
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    is_name = any(map(str.isalpha, dim.dim_param))
    return dim.dim_param if is_name and dim.dim_param.lower().strip("_ ") not in _UNKNOWN else None


def _declared(value: onnx.ValueInfoProto) -> Declared:
    kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
    if kind != "tensor_type":
        return Declared(kind and kind.removesuffix("_type"))
    sizes = tuple(map(_size, tensor.shape.dim))
    dtype = dtype_name(tensor.elem_type) if tensor.elem_type else None
    return Declared(dtype, sizes if tensor.HasField("shape") else None)


def _data_folders(model: Path) -> Iterator[Path]:
    """Where a model's external data may lie, once links are followed."""
    folder, beside = model.parent.resolve(), model.resolve().parent
    yield from (folder, beside)
    # A hub's cache links each file of <cache>/<repository>/snapshots/<revision> to a blob. That is
    # in <repository>/blobs, or in a folder of <cache>/blobs, which all repositories share.
    if model.is_symlink() and beside.parent.name == "blobs":
        yield beside.parent
    for snapshots in (each for each in folder.parents if each.name == "snapshots"):
        yield from (above / "blobs" for above in snapshots.parents[:2])


def _external_bytes(tensor: TensorProto, model: Path | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    subject = f"the external data {location!r} of the tensor {tensor.name!r}"
    if model is None:
        raise _Invalid(f"{subject} is not loaded. Give the model's path in place of a ModelProto")
    path = model.parent / location
    climbs = Path(location).is_absolute() or ".." in Path(location).parts
    if climbs or not any(map(path.resolve().is_relative_to, _data_folders(model))):
        raise _Invalid(f"{subject} lies outside the model's folder")
    if not path.is_file():
        raise _Invalid(f"{subject} is missing")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise _Invalid(f"{subject} {_LFS_ADVICE}")
        size, offset = path.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if min(offset, length) < 0 or offset + length > size:
            raise _Invalid(f"{subject} is cut short")
        file.seek(offset)
        return file.read(length)


def _in_order(nodes: list[Node]) -> list[Node]:
    """The standard asks for this order, but tools that edit graphs do not all keep it."""
    places = {name: at for at, node in enumerate(nodes) for name in node.outputs}
    before = {at: [places[x] for x in node.reads if x in places] for at, node in enumerate(nodes)}
    if all(source < at for at, sources in before.items() for source in sources):
        return nodes
    try:
        return [nodes[at] for at in graphlib.TopologicalSorter(before).static_order()]
    except graphlib.CycleError as error:
        raise _Invalid(f"it is damaged: {nodes[error.args[1][0]]} depends on itself") from None


@dataclass(frozen=True)
class _Reader:
    opset: int
    path: Path | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """In a function's body: the attributes of the node that calls it."""

    def tensor(self, tensor: TensorProto) -> np.ndarray:
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                data = _external_bytes(tensor, self.path)
                tensor = TensorProto(
                    name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data
                )
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise _Invalid(f"the tensor {tensor.name!r} is damaged: {error}") from None

    def attribute(self, attribute: AttributeProto) -> Any:
        if attribute.ref_attr_name:
            return self.arguments.get(attribute.ref_attr_name)
        value = helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        if isinstance(value, onnx.GraphProto):
            return self.graph(value)
        if isinstance(value, TensorProto):
            return self.tensor(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def node(self, node: onnx.NodeProto) -> Node:
        op = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        attrs = {each.name: self.attribute(each) for each in node.attribute}
        given = {name: value for name, value in attrs.items() if value is not None}
        name = node.name or next(filter(None, node.output), op)
        return Node(op, name, tuple(node.input), tuple(node.output), given, self.opset)

    def nodes(self, protos: Sequence[onnx.NodeProto]) -> tuple[list[Node], dict[str, np.ndarray]]:
        """The nodes that compute, and the values of those that are constants."""
        nodes, constants = [], {}
        for node in map(self.node, protos):
            kind, value = next(iter(node.attrs.items()), ("", None))
            dtype = _CONSTANT_DTYPES.get(kind.removeprefix("value_").removesuffix("s"))
            if node.op == "Constant" and node.outputs and (dtype or isinstance(value, np.ndarray)):
                constants[node.outputs[0]] = np.asarray(value, dtype)
            else:
                nodes.append(node)
        return _in_order(nodes), constants

    def graph(self, graph: onnx.GraphProto) -> Graph:
        if graph.sparse_initializer:
            raise _Invalid("it has sparse initializers, which are not supported")
        nodes, constants = self.nodes(graph.node)
        constants |= {tensor.name: self.tensor(tensor) for tensor in graph.initializer}
        inputs = [value.name for value in graph.input if value.name not in constants]
        declared = {value.name: _declared(value) for value in (*graph.output, *graph.input)}
        optional = [value.name for value in graph.input if value.name in constants]
        outputs = [value.name for value in graph.output]
        return Graph(nodes, inputs, outputs, constants, declared, optional)


def _parsed(path: Path) -> onnx.ModelProto:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise _Invalid(error.strerror) from None
    if content.startswith(_LFS_POINTER):
        raise _Invalid(f"it {_LFS_ADVICE}")
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError:
        raise _Invalid("it is damaged or cut short, or is not an ONNX model") from None


def _main_graph(model: onnx.ModelProto, path: Path | None) -> Graph:
    if not model.graph.output or not model.opset_import:
        raise _Invalid("it is damaged or is not an ONNX model: it has no outputs, or no opset")
    if model.functions:
        try:
            model = onnx.inliner.inline_local_functions(model)
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            raise _Invalid(f"its functions are not valid: {error}") from None
    versions = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    graph = _Reader(max(versions, default=1), path).graph(model.graph)
    if graph.outer_names:
        raise _Invalid(f"it is damaged: nothing defines the value {graph.outer_names[0]!r}")
    return graph


def read(source: str | os.PathLike[str] | onnx.ModelProto) -> Graph:
    path = None if isinstance(source, onnx.ModelProto) else Path(source)
    try:
        return _main_graph(_parsed(path) if path else source, path)  # type: ignore[arg-type]
    except _Invalid as error:
        raise ArgumentError(f"cannot read {path or 'the ONNX model'}: {error}") from None


def definition(node: Node, types: Sequence[Declared | None]) -> Graph:
    """The body by which the standard defines the node's operator, for inputs of these types."""
    schema: Any = onnx.defs.get_schema(node.op, node.opset)
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((each for each in versions if each <= node.opset), default=min(versions))
    if schema.has_context_dependent_function:
        codes = {dtype_name(code): code for code in helper.get_all_tensor_dtypes()}
        protos = (
            helper.make_tensor_type_proto(codes[x.dtype or ""], x.shape) if x else onnx.TypeProto()
            for x in types
        )
        call = helper.make_node(node.op, node.inputs, node.outputs, **node.attrs)
        content = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), [each.SerializeToString() for each in protos]
        )
    else:
        content = schema.get_function_with_opset_version(version)
    function = onnx.FunctionProto.FromString(content)
    defaults = {
        name: _Reader(version).attribute(each.default_value)
        for name, each in schema.attributes.items()
        if each.default_value.name
    }
    nodes, constants = _Reader(version, None, {**defaults, **node.attrs}).nodes(function.node)
    return Graph(nodes, list(function.input), list(function.output), constants)
