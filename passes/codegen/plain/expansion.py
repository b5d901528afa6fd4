"""Rewrites a graph in the ops that are tensor expressions, and in calls to PrimFuncs."""

import functools
import math
from collections.abc import Container, Sequence
from dataclasses import replace

from tvmcast.passes.codegen.plain import serial
from tvmcast.passes.ir import control, ops, prim_funcs
from tvmcast.passes.ir.graph import Graph, Node
from tvmcast.passes.ir.table import OPS
from tvmcast.passes.transforms import attention
from tvmcast.runtime.core.dtypes import FLOATS


def alone(node: Node) -> Graph:
    """The kernel that computes `node` from its operands."""
    params = {
        x: Node("input", (), x.shape, x.dtype, {"name": f"x{at}"})
        for at, x in enumerate(dict.fromkeys(node.args))
    }
    return Graph(tuple(params.values()), (node.with_args(*map(params.__getitem__, node.args)),))


def _serial(node: Node) -> Node:
    kernel = alone(node)
    function, arguments = serial.call_for(kernel)
    operands = [*dict.fromkeys(node.args), *arguments[len(kernel.params) : -len(node.types)]]
    return prim_funcs.node_for(node.op, function, operands, node.types)


def _checked(x: Node, valid: Node, **attrs: str) -> Node:
    """`x`, or zeros where a check of rank 0 fails, so that later kernels stay in bounds."""
    holds = ops.reshape(ops.reduce("minimum", valid, range(valid.rank)), ())
    checked = ops.make("check", [holds, holds], **attrs)
    return ops.cast(ops.where(checked, x, 0), x.dtype)


def _guarded(cast: Node) -> Node:
    attrs = dict(cast.attrs)
    advice, narrowed = attrs.pop("guard"), replace(cast, attrs=attrs)
    was, remains = (ops.apply("lt", ops.apply("abs", x), math.inf) for x in (*cast.args, narrowed))
    fits = ops.apply("or", ops.apply("not", was), remains)
    return _checked(narrowed, fits, error="ValueError", message="float16 overflowed", guard=advice)


def results_of(node: Node) -> Sequence[Node]:
    """The results of `node`, expanded."""
    match node.op:
        case "softmax":
            return [attention.expand_softmax(node.args[0], node.attrs["axis"])]
        case "attention":
            return [attention.expand_attention(node)]
        case "attention_with_totals":
            return [attention.expand_attention(node), attention.expand_totals(node)]
        case "attention_gradients":
            return attention.expand_gradients(node)
        case "result":
            return [ops.cast(node.args[0], node.dtype)]
        case "check":
            return [_checked(*node.args, **node.attrs)]
        case "cast" if "guard" in node.attrs:
            return [_guarded(node)]
    has_loop = "plain" in OPS[node.op].rules or (node.op == "pow" and node.dtype not in FLOATS)
    return control.results_of(_serial(node) if has_loop else node)


def expand(graph: Graph, kept: Container[Node] = ()) -> Graph:
    expanded = functools.cache(results_of)

    def visit(node: Node, args: tuple[Node, ...]) -> Node:
        if node in kept or node.further:
            return node.with_args(*args)
        if node.op == "item":
            return expanded(args[0])[node.attrs["index"]]
        return expanded(node.with_args(*args))[0]

    return graph.map(visit)
