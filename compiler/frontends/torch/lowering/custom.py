"""The kernels that users register for ops."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tvm import te, tirx

from tvmcast.compiler.frontends.torch.lowering.table import Call
from tvmcast.compiler.frontends.torch.sizes import Unsupported
from tvmcast.passes.ir import control, ops, prim_funcs
from tvmcast.passes.ir.graph import Node, TensorType
from tvmcast.passes.ir.tvm_sizes import Sizes
from tvmcast.passes.transforms.choices import ANY_TARGET
from tvmcast.runtime.core.symbolic import Expr, Symbol, symbols
from tvmcast.runtime.torch_compat import OpOverload, pytree

KERNELS: dict[OpOverload, dict[str, Callable[..., object]]] = {}
"""For each op, by the target that it is for."""


def _built(
    compute: Callable[..., object], call: Call, args: Sequence[Any], keywords: Mapping[str, Any]
) -> list[Node]:
    leaves, sizes, tensors = pytree.tree_leaves((args, keywords)), Sizes(), list[te.Tensor]()
    operands = [x for x in leaves if isinstance(x, Node)]
    extents = (
        *leaves,
        *(n for shape in (*(x.shape for x in operands), *call.shapes) for n in shape),
    )
    names = sorted({symbol.key for x in extents if isinstance(x, Expr) for symbol in symbols(x)})
    declared = sizes.parameters(names)

    def for_tvm(x: Any) -> Any:
        if not isinstance(x, Node):
            return sizes.size(x) if isinstance(x, Expr) else x
        tensors.append(te.placeholder(list(map(sizes.size, x.shape)), x.dtype, f"x{len(tensors)}"))
        return tensors[-1]

    given, named = pytree.tree_map(for_tvm, (list(args), keywords))
    # A number that is known only at run time is a tensor to us.
    for at, traced in enumerate(call.traced_args):
        if isinstance(given[at], te.Tensor) and not isinstance(traced, torch.Tensor):
            given[at] = given[at]()
    types, numbers = list(map(TensorType, call.shapes, call.dtypes)), []
    try:
        function: Any = compute(*given, **named)
        if not isinstance(function, tirx.PrimFunc):
            made = [function] if isinstance(function, te.Tensor) else list(function)
            function = te.create_prim_func([*tensors, *declared, *made])
            numbers = [Symbol(name).expr for name in names]
        label = call.op.name().replace("::", "_").replace(".", "_")
        return control.results_of(
            prim_funcs.node_for(label, function, [*operands, *numbers], types)
        )
    except Exception as error:
        raise Unsupported(f"the kernel that is registered for it failed: {error}") from error


def lower(
    call: Call, args: Sequence[Any], keywords: Mapping[str, Any], usual: Callable[[], list[Node]]
) -> list[Node]:
    """The op by each of its kernels. `usual` lowers it for the targets that have none."""
    forms = {name: _built(x, call, args, keywords) for name, x in KERNELS[call.op].items()}
    if list(forms) == [ANY_TARGET]:
        return forms[ANY_TARGET]
    if ANY_TARGET not in forms:
        with contextlib.suppress(Unsupported):
            forms[ANY_TARGET] = usual()
    return [ops.make("by_target", each, targets=tuple(forms)) for each in zip(*forms.values())]
