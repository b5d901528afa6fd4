"""TVM's own Relax ops as ours, for what a user's pass puts into a module."""

from collections.abc import Callable

from tvm import ir

from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Node, TensorType
from tvmcast.passes.ir.table import FLOAT_FUNCTIONS
from tvmcast.runtime.errors import PassError

_ELEMENTWISE = {
    **{name: name for name in (*FLOAT_FUNCTIONS, "abs", "add", "maximum", "minimum", "where")},
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "negative": "neg",
    "power": "pow",
    "equal": "eq",
    "less": "lt",
    "less_equal": "le",
    "nn.gelu": "gelu",
}
_OTHERS: dict[str, Callable[..., Node]] = {
    "astype": lambda call, x: x,
    "reshape": lambda call, x: x,
    "greater": lambda call, a, b: ops.apply("lt", b, a),
    "greater_equal": lambda call, a, b: ops.apply("le", b, a),
    "nn.relu": lambda call, x: ops.apply("maximum", x, 0),
    "nn.silu": lambda call, x: ops.mul(x, ops.apply("sigmoid", x)),
    "nn.softmax": lambda call, x: ops.softmax(x, int(call.attrs.axis)),
}


def as_ours(call: ir.Call, args: tuple[Node, ...], result: TensorType) -> Node:
    name = call.op.name.removeprefix("relax.")
    if name not in _ELEMENTWISE and name not in _OTHERS:
        raise PassError(
            f"a pass added the op {call.op.name}, which tvmcast cannot build. Beside its own "
            f"R.tvmcast ops, it takes call_tir, which LegalizeOps makes of the others, and "
            f"{', '.join(sorted({*_ELEMENTWISE, *_OTHERS}))}"
        )
    node = (
        ops.apply(_ELEMENTWISE[name], *args) if name in _ELEMENTWISE else _OTHERS[name](call, *args)
    )
    return ops.cast(ops.reshape(node, result.shape), result.dtype)


def constant(expr: ir.Expr) -> Node:
    values = expr.value.numpy() if hasattr(getattr(expr, "value", None), "numpy") else None
    if values is None or not values.size or (values != values.flat[0]).any():
        raise PassError(
            f"a pass added a {type(expr).__name__} that is not one number. Code never holds a "
            "weight, so put it in the model"
        )
    return ops.full(values.shape, values.flat[0].item(), str(expr.value.dtype))
