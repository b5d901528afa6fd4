"""The picture of an artifact, from the graph that it holds."""

from tvmcast.compiler.export import graphs_of
from tvmcast.passes.ir.graph import Graph
from tvmcast.reports.picture import Picture
from tvmcast.runtime.artifact import container, manifest
from tvmcast.runtime.artifact.container import Contents
from tvmcast.runtime.errors import ArgumentError


def _graph(contents: Contents, function: str) -> Graph:
    if function not in (names := manifest.functions_of(contents.manifest)):
        raise ArgumentError(f"unknown function {function!r}; it has {', '.join(names)}")
    return graphs_of(contents, function)["main"]


def picture_of(contents: Contents, function: str) -> Picture:
    """The pieces of an ONNX model stand side by side."""
    if contents.manifest["kind"] != "pieces":
        return Picture(_graph(contents, function))
    pieces = [
        _graph(container.parse(section), function).inside(name)
        for name, section in contents.sections.items()
    ]
    return Picture(Graph((), tuple(result for graph in pieces for result in graph.results)))
