"""Finds attention that a model spells out, and spells out attention that is better unfused."""

import functools
import math
from collections.abc import Container
from dataclasses import replace

from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Graph, Node
from tvmcast.passes.transforms.contraction import at_most
from tvmcast.passes.transforms.simplify import simplify
from tvmcast.runtime.core.dtypes import HALVES
from tvmcast.runtime.core.symbolic import Size

# A smaller scale or fill might round to zero.
_TINY = 1e-7
# The fused kernels hold a head's features on the chip.
_LARGEST_FUSED_HEAD, _LARGEST_IN_REGISTERS = 512, 128
FOR_TRAINING = ("attention_with_totals", "attention_gradients")


def has_few_queries(attention: Node) -> bool:
    """Whether there are too few to fill a vector or a tile, as in a step of generation."""
    return at_most(attention.shape[1], 2)


def skipping_hidden_keys(graph: Graph) -> Graph:
    """Marks attention over a generator's state, where a hidden key is padding or has been read.

    Any other kernel must look at such keys, as a NaN among them reaches the result.
    """

    def mark(node: Node, args: tuple[Node, ...]) -> Node:
        node = node.with_args(*args)
        is_attention = node.op == "attention"
        return replace(node, attrs={**node.attrs, "over_state": True}) if is_attention else node

    return graph.map(mark)


def in_integers(node: Node) -> Node:
    """Lets a target round the operands of attention, or of the last matmul of one spelled out."""
    return replace(node, attrs={**node.attrs, "integers": True})


def expand_softmax(x: Node, axis: int) -> Node:
    exponentials = ops.apply("exp", ops.sub(x, ops.reduce("maximum", x, [axis])))
    return ops.div(exponentials, ops.reduce("add", exponentials, [axis]))


def _grouped(x: Node, shared: Size) -> Node:
    return ops.reshape(x, ops.replaced(x.shape, 1, shared, x.shape[1] // shared))


def _by_head(x: Node, shared: Size) -> Node:
    """[batch, `shared` heads of keys, heads that share one, length, features]"""
    return _grouped(ops.permute(x, [0, 2, 1, 3]), shared)


def _by_position(x: Node) -> Node:
    batch, shared, repeats, *rest = x.shape
    return ops.permute(ops.reshape(x, [batch, shared * repeats, *rest]), [0, 2, 1, 3])


def _scores(node: Node) -> Node:
    """What goes into the softmax, as [batch, heads, queries, keys]."""
    (batch, queries, heads, _), (_, keys, shared, _) = node.shape, node.args[1].shape
    query, key = (_by_head(x, shared) for x in node.args[:2])
    grouped = ops.matmul(query, ops.transposed(key))
    scores = ops.mul(ops.reshape(grouped, [batch, heads, queries, keys]), node.attrs["scale"])
    for values, replaces in ops.masks_of(node):
        mask = ops.transposed(values)
        is_kept = ops.apply("eq", mask, 0)
        scores = ops.where(is_kept, scores, mask) if replaces else ops.add(scores, mask)
    if node.attrs["causal"]:
        visible = ops.apply("le", ops.iota(keys, 1, 2), ops.iota(queries, 0, 2))
        scores = ops.where(visible, scores, -math.inf)
    return scores


def expand_attention(node: Node) -> Node:
    """`node` as two matmuls around a softmax."""
    scores, shared = _scores(node), node.args[1].shape[2]
    weights = expand_softmax(scores, 3)
    if node.attrs["zero_rows"]:
        masked = ops.apply("eq", ops.reduce("maximum", scores, [3]), -math.inf)
        weights = ops.where(masked, 0, weights)
    return _by_position(ops.matmul(_grouped(weights, shared), _by_head(node.args[2], shared)))


def expand_totals(node: Node) -> Node:
    scores = _scores(node)
    largest = ops.reduce("maximum", scores, [3])
    total = ops.reduce("add", ops.apply("exp", ops.sub(scores, largest)), [3])
    is_masked = ops.apply("eq", largest, -math.inf)
    totals = ops.where(is_masked, 0, ops.add(largest, ops.apply("log", total)))
    return ops.reshape(totals, scores.shape[:3])


def expand_gradients(node: Node) -> list[Node]:
    shared = node.args[1].shape[2]
    query, key, value, gradient = (_by_head(x, shared) for x in (*node.args[:3], node.args[-3]))
    totals, dots = (_grouped(ops.reshape(x, (*x.shape, 1)), shared) for x in node.args[-2:])
    weights = ops.apply("exp", ops.sub(_grouped(_scores(node), shared), totals))
    to_weights = ops.matmul(gradient, ops.transposed(value))
    to_scores = ops.mul(ops.mul(weights, ops.sub(to_weights, dots)), node.attrs["scale"])
    by_query_head = (
        ops.matmul(ops.transposed(factors), x)
        for factors, x in ((to_scores, query), (weights, gradient))
    )
    summed = (ops.reduce("add", x, [2]) for x in by_query_head)
    return [_by_position(x) for x in (ops.matmul(to_scores, key), *summed)]


def _peel_scores(scores: Node, steps: int = 5) -> tuple[Node, float, list[ops.Mask]] | None:
    """(matmul, scale, masks) such that `scores` is `matmul * scale` under those masks."""
    if scores.op == "matmul":
        return scores, 1.0, []
    if steps == 0 or scores.op not in ("add", "mul", "div", "where"):
        return None
    *_, first, second = scores.args
    orders = [(first, second)] + [(second, first)] * (scores.op != "div")
    for inner, other in orders:
        literal = other.attrs["value"] if other.op == "full" else None
        if scores.op != "add" and not (isinstance(literal, float) and abs(literal) > _TINY):
            continue
        found = _peel_scores(inner, steps - 1) if inner.shape == scores.shape else None
        if found is None:
            continue
        product, scale, masks = found
        if scores.op == "add":
            if masks and not masks[-1].replaces:
                other = ops.add(masks.pop().values, other)
            return product, scale, [*masks, ops.Mask(other)]
        assert isinstance(literal, float)
        if scores.op == "where":
            fill = ops.where(scores.args[0], *((0.0, other) if inner is first else (other, 0.0)))
            return product, scale, [*masks, ops.Mask(fill, replaces=True)]
        if not masks and math.isfinite(literal):
            return product, scale * literal if scores.op == "mul" else scale / literal, []
    return None


def _fused(weights: Node, value: Node, may_round: bool) -> Node | None:
    rank = weights.rank
    if weights.attrs["axis"] != rank - 1 or rank not in (3, 4) or weights.dtype != "float32":
        return None
    found = _peel_scores(weights.args[0])
    if found is None:
        return None
    product, scale, masks = found
    operands = product.args[0], ops.transposed(product.args[1]), value
    if any(x.rank != rank or x.shape[:-2] != weights.shape[:-2] for x in operands):
        return None
    query, key, value = (ops.permute(ops.with_rank(x, 4), [0, 2, 1, 3]) for x in operands)
    masks = [ops.Mask(ops.transposed(ops.with_rank(x, 4)), replaces) for x, replaces in masks]
    mixed = ops.attention(
        query, key, value, masks, scale=scale, causal=False, masked_rows_are_zero=False
    )
    mixed = in_integers(mixed) if may_round else mixed
    return ops.reshape(ops.permute(mixed, [0, 2, 1, 3]), (*weights.shape[:-1], value.shape[3]))


def _unrepeated(x: Node) -> Node:
    """Keys or values before a model repeated each head for the queries that share it."""
    by_head = x.args[0] if x.op == "permute" and x.attrs["axes"] == (0, 2, 1, 3) else x
    spread = by_head.args[0] if by_head is not x and by_head.op == "reshape" else x
    if spread.op != "broadcast" or spread.rank != 5:
        return x
    (batch, heads, _, *rest), source = spread.shape, spread.args[0]
    if source.shape != (batch, heads, 1, *rest) or by_head.shape[2:] != tuple(rest):
        return x
    shared = ops.reshape(source, (batch, heads, *rest))
    return ops.permute(shared, [0, 2, 1, 3]) if by_head.shape[0] == batch else x


def _fits(node: Node) -> bool:
    return all(at_most(x.shape[3], _LARGEST_FUSED_HEAD) for x in node.args[:3])


def dtype_for_matrix_unit(node: Node) -> str | None:
    """The one 16-bit dtype of its operands, if they have one and a GPU's registers hold a head."""
    gradient = node.args[-3:-2] if node.op == "attention_gradients" else ()
    dtype, *others = {x.dtype for x in (*node.args[:3], *gradient)}
    fits = all(at_most(x.shape[3], _LARGEST_IN_REGISTERS) for x in node.args[:3])
    return dtype if fits and dtype in HALVES and not others else None


def _trains_in_blocks(node: Node, kernels: Container[str]) -> bool:
    in_any = "training" in kernels and _fits(node)
    return in_any or f"training in {dtype_for_matrix_unit(node)}" in kernels


def _settled(node: Node, kernels: Container[str]) -> Node:
    query, *pair = node.args[:3]
    key, value = map(_unrepeated, pair)
    if key.shape[2] == value.shape[2]:
        node = node.with_args(query, key, value, *node.args[3:])
    has_kernel = "few queries" in kernels or not has_few_queries(node)
    return node if has_kernel and _fits(node) else expand_attention(node)


def fuse_attention(graph: Graph, kernels: Container[str] = ()) -> Graph:
    """Turns `softmax(q @ k * scale + mask) @ v` into one op, and expands every other softmax.

    Attention is expanded too if it needs `kernels` that the target lacks: one for "few queries",
    or those for "training", or for "training in float16" and its like.
    """
    uses = graph.use_counts()

    def fuse(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "matmul" and args[0].op == "softmax" and uses[node.args[0]] == 1:
            return _fused(args[0], args[1], "integers" in node.attrs) or node.with_args(*args)
        return node.with_args(*args)

    graph = simplify(graph.map(fuse))
    # Without its totals, attention is the plain op, which takes an epilogue.
    items = [x for x in graph.nodes() if x.op == "item"]
    needed = {x.args[0] for x in items if x.attrs["index"]}
    needed.update(x.args[0] for x in items if x.args[0].op == "attention_gradients")

    @functools.cache
    def expanded(node: Node) -> list[Node]:
        if node.op == "attention_gradients":
            return expand_gradients(node)
        return [_settled(replace(node, op="attention", further=()), kernels), expand_totals(node)]

    def expand(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op == "softmax":
            return expand_softmax(args[0], node.attrs["axis"])
        trains = node.op == "item" and args[0].op in FOR_TRAINING
        if trains and not (node.args[0] in needed and _trains_in_blocks(args[0], kernels)):
            return expanded(args[0])[node.attrs["index"]]
        node = node.with_args(*args)
        return _settled(node, kernels) if node.op == "attention" else node

    return graph.map(expand)
