"""Every op of the Relax vocabulary, with all that passes and targets need to know about it.

`ops` has a constructor for each, whose docstring says what the op computes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tvmcast.passes.ir import scans
from tvmcast.passes.ir.definition import ANY_NUMBER, DtypeRule, Fusion, OpDef
from tvmcast.passes.ir.graph import Attrs, Graph, Node
from tvmcast.runtime.core.dtypes import widened, widest
from tvmcast.runtime.core.symbolic import Shape, Size, product
from tvmcast.runtime.errors import PassError

ScheduleRule = TypeVar("ScheduleRule", bound=Callable[[Any], None])


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes))
    return tuple(next((n for n in column if not _is_one(n)), 1) for column in columns)


def _is_one(extent: Size) -> bool:
    return isinstance(extent, int) and extent == 1


def _broadcast(shapes: Sequence[Shape], _: Attrs) -> Shape:
    return broadcast_shapes(*shapes)


def _first(operands: Sequence[Any], _: Attrs) -> Any:
    return operands[0]


def _permuted(shapes: Sequence[Shape], attrs: Attrs) -> Shape:
    return tuple(shapes[0][axis] for axis in attrs["axes"])


def _reduced(shapes: Sequence[Shape], attrs: Attrs) -> Shape:
    return tuple(1 if axis in attrs["axes"] else n for axis, n in enumerate(shapes[0]))


def _product_shape(shapes: Sequence[Shape], _: Attrs) -> Shape:
    left, right = shapes
    rows = (*broadcast_shapes(left[:-2], right[:-2]), left[-2]) if len(right) > 2 else left[:-1]
    return (*rows, right[-1])


def _computed(dtypes: Sequence[str], _: Attrs) -> str:
    return widened(dtypes[0])


def _scattered(dtypes: Sequence[str], attrs: Attrs) -> str:
    stored = widest(dtypes[:2])
    return widened(stored) if attrs["combine"] in ("add", "mul") else stored


def _products(depth: Callable[..., Size]) -> Callable[[Node], Size]:
    """Counts the FLOPs of an op whose every result sums `depth(*operands)` products."""
    return lambda node: 2 * node.numel * depth(*node.args)


def _attention_flops(node: Node) -> Size:
    query, key, value = node.args[:3]
    return 2 * product(query.shape[:3]) * key.shape[1] * (key.shape[3] + value.shape[3])


def _elementwise(
    names: str, operands: int, dtype: DtypeRule | None = _computed
) -> dict[str, OpDef]:
    return {
        name: OpDef(Fusion.ELEMENTWISE, operands, "", _broadcast, dtype) for name in names.split()
    }


_UNARY_FLOATS = """acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp expm1 floor gelu
    lgamma log log10 log1p log2 round sigmoid sin sinh sqrt tan tanh trunc"""
_BINARY_FLOATS = "atan2 copysign hypot nextafter"
FLOAT_FUNCTIONS = frozenset(f"{_UNARY_FLOATS} {_BINARY_FLOATS}".split())
_WINDOW, _SOME = "stride dilation padding", range(1, ANY_NUMBER)
_ATTENTION = "scale causal zero_rows replaces"

OPS: Mapping[str, OpDef] = {
    **_elementwise(f"{_UNARY_FLOATS} abs neg not", 1),
    **_elementwise(
        f"{_BINARY_FLOATS} add and div fmod maximum minimum mul or pow shl shr sub xor", 2
    ),
    **_elementwise("eq lt le", 2, lambda *_: "bool"),
    **_elementwise("where", 3, lambda dtypes, _: widened(dtypes[1])),
    **_elementwise("cast bitcast", 1, None),
    **_elementwise("copy", 1, _first),
    "full": OpDef(Fusion.SOURCE, 0, "value"),
    "iota": OpDef(Fusion.SOURCE, 0, "axis"),
    "reshape": OpDef(Fusion.VIEW, 1, "", None, _first, reads_once=True),
    "permute": OpDef(Fusion.VIEW, 1, "axes", _permuted, _first, reads_once=True),
    "slice": OpDef(Fusion.VIEW, 1, "axis start step", None, _first, reads_once=True),
    "broadcast": OpDef(Fusion.VIEW, 1, "", None, _first),
    "window": OpDef(Fusion.VIEW, 1, "axis stride dilation", None, _first),
    "pad": OpDef(Fusion.PLACING, 1, "before value", None, _first, reads_once=True),
    "concat": OpDef(Fusion.PLACING, _SOME, "axis", None, lambda x, _: widest(x), reads_once=True),
    "gather": OpDef(Fusion.PLACING, _SOME, "axes", None, _first),
    "reduce": OpDef(
        Fusion.REDUCTION,
        1,
        "combine axes",
        _reduced,
        _computed,
        flops=lambda node: 2 * node.args[0].numel * (node.args[0].op == "mul"),
    ),
    "scan": OpDef(Fusion.ALONE, 1, "combine axis", _first, _computed, reads_once=True),
    "scatter": OpDef(
        Fusion.ALONE, range(2, ANY_NUMBER), "axes combine", _first, _scattered, reads_once=True
    ),
    "check": OpDef(
        Fusion.ALONE, 2, "error message", _first, _first, reads_once=True, has_effect=True
    ),
    "together": OpDef(Fusion.ALONE, _SOME, "", _first, _first, results=None),
    "sort": OpDef(Fusion.ALONE, 1, "descending count", _first, _first, results=2),
    "recurrent": OpDef(
        Fusion.ALONE,
        4,
        "cell reverse",
        None,
        _computed,
        flops=lambda node: 2 * node.args[0].numel * node.shape[-1],
    ),
    "recurrent_adjoint": OpDef(Fusion.ALONE, 4, "", _first, _computed),
    "alignments": OpDef(Fusion.ALONE, 2, "", None, _computed),
    "pool": OpDef(Fusion.ANCHOR, 1, f"combine kernel {_WINDOW}", None, _computed),
    "conv": OpDef(
        Fusion.ANCHOR,
        2,
        f"groups {_WINDOW}",
        None,
        _computed,
        flops=_products(lambda _, weight: product(weight.shape[:-1])),
    ),
    "attention": OpDef(
        Fusion.ANCHOR,
        range(3, ANY_NUMBER),
        _ATTENTION,
        lambda shapes, _: (*shapes[0][:3], shapes[2][3]),
        _computed,
        flops=_attention_flops,
    ),
    "attention_with_totals": OpDef(
        Fusion.ALONE,
        range(3, 5),
        _ATTENTION,
        _first,
        _computed,
        results=2,
        flops=_attention_flops,
    ),
    "attention_gradients": OpDef(
        Fusion.ALONE,
        range(6, 8),
        _ATTENTION,
        _first,
        _computed,
        results=3,
        flops=lambda node: 2 * _attention_flops(node),
    ),
    # What a target's packing makes of "matmul", "expert_matmul" and "conv".
    "gemm": OpDef(
        Fusion.ANCHOR,
        range(2, 5),
        "interleaved",
        None,
        _computed,
        flops=_products(lambda a, *_: product(a.shape[2:])),
    ),
    "integer_gemm": OpDef(
        Fusion.ANCHOR,
        range(2, 6),
        "interleaved",
        None,
        lambda *_: "int32",
        flops=_products(lambda a, *_: product(a.shape[2:])),
    ),
    "quantize_rows": OpDef(
        Fusion.ALONE, 1, "block levels offset", _first, lambda *_: "uint8", 2, reads_once=True
    ),
    "round_group": OpDef(Fusion.ALONE, 2, "bits", _first, _first, 2),
    "non_finite_terms": OpDef(Fusion.ALONE, range(3, 5), f"kernel {_WINDOW}", None, _computed),
    "tiled_product": OpDef(
        Fusion.ANCHOR,
        range(2, 6),
        "interleaved parts",
        None,
        _computed,
        flops=lambda node: 2 * product(node.shape[1:]) * node.args[0].shape[2],
    ),
    "streamed_product": OpDef(
        Fusion.ANCHOR,
        range(2, 6),
        "operands depth",
        None,
        lambda *_: "float32",
        flops=lambda node: 2 * node.numel * node.attrs["depth"],
    ),
    "round_rows": OpDef(Fusion.ALONE, 1, "block levels", _first, lambda *_: "bfloat16", 3),
    "attention_parts": OpDef(
        Fusion.ALONE, range(3, ANY_NUMBER), _ATTENTION, None, _computed, flops=_attention_flops
    ),
    "join_parts": OpDef(Fusion.ANCHOR, 1, "keys zero_rows", None, _first),
    "side_by_side": OpDef(Fusion.ALONE, _SOME, "", _first, _first, results=None),
    "to_tiles": OpDef(Fusion.ALONE, 1, "padding", None, _computed),
    "from_tiles": OpDef(Fusion.ANCHOR, range(1, 4), "", None, _computed),
    **scans.OPS,
    "tir": OpDef(Fusion.ALONE, range(ANY_NUMBER), "label function sizes", results=None),
    "by_target": OpDef(Fusion.NONE, _SOME, "targets", _first, _first),
    "matmul": OpDef(
        Fusion.NONE, 2, "", _product_shape, _computed, flops=_products(lambda a, _: a.shape[-1])
    ),
    "expert_matmul": OpDef(
        Fusion.NONE,
        3,
        "",
        lambda shapes, _: (*shapes[2], shapes[1][2]),
        _computed,
        flops=_products(lambda a, *_: a.shape[1]),
    ),
    "softmax": OpDef(Fusion.NONE, 1, "axis", _first, _computed),
    "result": OpDef(Fusion.NONE, _SOME, "typing", _first, None),
    "item": OpDef(Fusion.NONE, 1, "index"),
    "if": OpDef(Fusion.NONE, range(3, ANY_NUMBER), results=None),
    "while": OpDef(Fusion.NONE, range(2, ANY_NUMBER), results=None),
    "enter": OpDef(Fusion.NONE, 1, "", _first, _first),
    "carried": OpDef(Fusion.NONE, 1, "index", _first, _first),
    "call": OpDef(Fusion.NONE, range(ANY_NUMBER), "kernel"),
    "input": OpDef(Fusion.NONE, 0, "name"),
    "weight": OpDef(Fusion.NONE, 0, "name"),
}


def named(*classes: Fusion) -> frozenset[str]:
    return frozenset(name for name, op in OPS.items() if op.fusion in classes)


def schedules(names: str, *families: str) -> Callable[[ScheduleRule], ScheduleRule]:
    """Makes a function the rule, or the next launch, of these ops on "cpu", "gpu" or "plain"."""

    def register(rule: ScheduleRule) -> ScheduleRule:
        for name in names.split():
            for family in families:
                OPS[name].rules.setdefault(family, []).append(rule)
        return rule

    return register


def rules_for(kernel: Graph, family: str) -> list[Callable[[Any], None]]:
    """The schedule rules of the kernel's main op. An elementwise kernel has none."""
    for node in reversed(kernel.nodes()):
        if OPS[node.op].fusion in (Fusion.REDUCTION, Fusion.ANCHOR, Fusion.ALONE):
            if family not in OPS[node.op].rules:
                raise PassError(f"the op {node.op} has no kernel for a {family.upper()}")
            return OPS[node.op].rules[family]
    return []
