"""Walks pending nodes into the graph that the backend compiles."""

import array
import functools
import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tvmcast.runtime.device.backend import Computation, Region
from tvmcast.runtime.device.nodes import NUMBER_DTYPES, OPERAND, Node, Shape, in_order, map_leaves
from tvmcast.runtime.device.storage import Leaf
from tvmcast.runtime.torch_compat.tracing import FakeTensor, FakeTensorMode

_CPU = torch.device("cpu")
EXAMPLES = {dtype: kind(1) for kind, dtype in NUMBER_DTYPES.items()}


def fake(mode: FakeTensorMode, shape: Shape | None) -> torch.Tensor | None:
    if shape is None:
        return None
    return FakeTensor(mode, torch.empty(shape.sizes, dtype=shape.dtype, device="meta"), _CPU)


def _argument(graph: torch.fx.Graph, operands: Iterator[torch.fx.Node], value: object) -> object:
    if isinstance(value, torch.SymInt):
        size = graph.placeholder("size")
        size.meta["val"] = value
        return size
    return next(operands) if value is OPERAND else value


class LoweringContext:
    """The nodes that `results` need, numbered so that equal graphs agree."""

    def __init__(self, results: Sequence[Node], finds_weights: bool = False) -> None:
        order = in_order(results)
        self.nodes = list(order)
        self.signatures = [node.signature for node in order]
        self.inputs: list[Region | float] = []
        self.weights: list[Region] = []
        self._results = [order[node] for node in results]
        self.result_shapes = [node.shape for node in results]
        self._order = order
        edges = [order[operand] for node in order for operand in node.operands]
        self._wiring = array.array("i", [len(results), *self._results, *edges]).tobytes()
        for node in [node for node in order if node.payload is not None]:
            if type(leaf := node.payload) is not Leaf:
                self.inputs.append(leaf)
            elif finds_weights and leaf.is_weight:
                self.signatures[order[node]] = node.signature.as_weight
                self.weights.append(leaf.region)
            else:
                self.inputs.append(leaf.region)

    def _combined(self, digests: list[bytes]) -> bytes:
        return hashlib.blake2b(b"".join([*digests, self._wiring]), digest_size=20).digest()

    def hash(self) -> bytes:
        """Covers ops, arguments, shapes and wiring, and is the same in every process."""
        return self._combined([signature.hash for signature in self.signatures])

    def structure_hash(self) -> bytes:
        """A hash that leaves out the `extents`, and so is shared by graphs of other sizes.

        Parameters keep their sizes in it, so a model of another width has another hash."""
        return self._combined(
            [
                signature.hash
                if type(x.payload) is Leaf and x.payload.is_parameter
                else signature.structure_hash
                for x, signature in zip(self.nodes, self.signatures)
            ]
        )

    def extents(self) -> list[int]:
        return [extent for signature in self.signatures for extent in signature.extents]

    def node_named(self, name: str) -> Node:
        """The node behind a node of the computation, or behind a step of its decomposition."""
        return self.nodes[int(name.partition(".")[0].removeprefix("n"))]

    def computation(
        self, mode: FakeTensorMode, new_extent: Callable[[int], Any] = lambda extent: extent
    ) -> Computation:
        graph, values = torch.fx.Graph(), list[torch.fx.Node]()
        leaves: dict[str, list[torch.fx.Node]] = {"input": [], "weight": []}
        for at, (node, signature) in enumerate(zip(self.nodes, self.signatures)):
            args, kwargs, shapes = signature.resized(new_extent)
            if isinstance(signature.op, str):
                value = graph.placeholder(f"n{at}")
                leaves["weight" if signature.op == "weight" else "input"].append(value)
            else:
                operands = (values[self._order[operand]] for operand in node.operands)
                fill = functools.partial(_argument, graph, operands)
                args, named = map_leaves([args, list(kwargs.values())], fill)
                value = graph.call_function(
                    signature.op, tuple(args), dict(zip(kwargs, named)), name=f"n{at}"
                )
                value.meta["seed"] = next(operands, None)
                value.meta["guards_overflow"] = signature.guards_overflow
            if signature.op == "number":
                value.meta["val"] = EXAMPLES[shapes.dtype]
            elif signature.op is operator.getitem:
                value.meta["val"] = args[0].meta["val"][args[1]]
            elif isinstance(shapes, Shape):
                value.meta["val"] = fake(mode, shapes)
            else:
                value.meta["val"] = [fake(mode, shape) for shape in shapes]
            values.append(value)
        outputs = [values[at] for at in self._results]
        graph.output(outputs)
        return Computation(graph, leaves["input"], leaves["weight"], outputs)
