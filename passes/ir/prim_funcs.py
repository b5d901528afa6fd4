"""The op "tir": a call to a PrimFunc, which writes its results to its last parameters.

The node holds the function as TVM's JSON, so it is cached and stored as any other op is.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import tvm_ffi
from tvm import ir, tirx

from tvmcast.passes.ir.graph import Node, TensorType
from tvmcast.passes.ir.ops import item
from tvmcast.passes.ir.tvm_sizes import Sizes, read_size
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.symbolic import Size
from tvmcast.runtime.errors import PassError

Argument = Node | Size


class Call(NamedTuple):
    function: tirx.PrimFunc
    arguments: Sequence[Argument]
    """One for each parameter, the results included."""


def loop_kinds(function: tirx.PrimFunc) -> set[int]:
    kinds: set[int] = set()
    tvm_ffi.structural_walk(function.body, (tirx.For, lambda loop: kinds.add(loop.kind)))
    return kinds


def _is_tensor(parameter: ir.Var) -> bool:
    return isinstance(parameter.ty, tirx.BufferType)


def _sizes_of(call: Call) -> dict[ir.Var, Size]:
    """The value of each variable in the function's signature. Raises unless the arguments fit."""
    params, found = call.function.params, dict[ir.Var, Size]()
    if len(params) != len(call.arguments):
        raise PassError(f"it has {len(params)} parameters for {len(call.arguments)} arguments")
    extents = []
    for at, (parameter, x) in enumerate(zip(params, call.arguments)):
        if _is_tensor(parameter) != isinstance(x, Node):
            raise PassError(
                f"its parameter {at} is {'' if _is_tensor(parameter) else 'not '}a buffer"
            )
        if not isinstance(x, Node):
            extents.append((at, parameter, x))
        elif (str(parameter.dtype), len(parameter.shape)) != (x.dtype, x.rank) or parameter.strides:
            raise PassError(f"its parameter {at} is not a dense {x.dtype} buffer of rank {x.rank}")
        else:
            extents += [(at, *pair) for pair in zip(parameter.shape, x.shape)]
    for _, declared, given in extents:
        if isinstance(declared, ir.Var):
            found.setdefault(declared, given)
    for at, declared, given in extents:
        if read_size(declared, lambda var: found.get(var, -1)) != given:
            raise PassError(f"its parameter {at} has the extent {declared}, and is given {given}")
    return found


def node_for(
    name: str, function: tirx.PrimFunc, operands: Sequence[Argument], results: Sequence[TensorType]
) -> Node:
    """A call with tensors and sizes as `operands`."""
    function = function.without_attr("global_symbol").without_attr("target")
    sizes = tuple((at, x) for at, x in enumerate(operands) if not isinstance(x, Node))
    attrs = {"label": name, "function": ir.save_json(function), "sizes": sizes}
    if tirx.ForKind.THREAD_BINDING in loop_kinds(function):
        # Work on weights is done by the host, which cannot run this.
        attrs["at_run_time"] = ""
    tensors = tuple(x for x in operands if isinstance(x, Node))
    node = Node("tir", tensors, *results[0], attrs, further=tuple(results[1:]))
    try:
        _sizes_of(call_of(node))
    except PassError as error:
        raise PassError(f"the PrimFunc {name} does not fit its call: {error}") from None
    return node


_parsed = functools.lru_cache(maxsize=256)(ir.load_json)


def results_of(node: Node) -> list[Node]:
    """As a kernel names them: the node itself stands for the first."""
    return [node, *(item(node, at) for at in range(1, len(node.types)))]


def call_of(node: Node) -> Call:
    operands: list[Argument] = list(node.args)
    for at, size in node.attrs["sizes"]:
        operands.insert(at, size)
    return Call(_parsed(node.attrs["function"]), [*operands, *results_of(node)])


def stored(x: Node) -> Node:
    """The operand of a kernel whose memory `x` has. Only reshapes lie between them."""
    while x.op == "reshape":
        x = x.args[0]
    return x


def bound(call: Call, sizes: Sizes) -> tuple[list[ir.Var], tirx.Stmt]:
    """The function's body in terms of `sizes`, and a new buffer for each tensor argument.

    Ours are aligned to one element, and TVM would assume 64 bytes.
    """
    new = {var: sizes.size(size).astype(var.ty.dtype) for var, size in _sizes_of(call).items()}
    pairs = [pair for pair in zip(call.function.params, call.arguments) if _is_tensor(pair[0])]
    for at, (parameter, x) in enumerate(pairs):
        assert isinstance(x, Node)
        shape = list(map(sizes.size, x.shape))
        new[parameter] = tirx.decl_buffer(
            shape, x.dtype, f"tensor{at}", data_alignment=ITEMSIZE[x.dtype]
        )
    body = tvm_ffi.structural_map(call.function.body, (ir.Var, lambda var: new.get(var, var)))
    return [new[parameter] for parameter, _ in pairs], body
