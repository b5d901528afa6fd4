"""Makes `prepare` take a large weight one strip of rows at a time.

Quantising needs several times a weight's size for intermediate values. Where each strip of a
result depends only on the same strip of the weight, the graph is shrunk to one strip, and the
runner repeats it. Rows that are left over, with any padding, get a copy of the graph of their own.
"""

import json
import math
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Graph, Node, topological
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.symbolic import estimate, product

STRIP_BYTES = 16 << 20


class _Rows(NamedTuple):
    """Where a weight's rows lie in a value: each takes `share` entries of `axis`."""

    weight: Node
    axis: int
    share: Fraction


def _nbytes(node: Node) -> int:
    return estimate(node.numel) * ITEMSIZE[node.dtype]


def _rows_in(node: Node, found: dict[Node, _Rows | None]) -> _Rows | None:
    """Follows the rows through one op. None means that it mixes them."""
    rows, *others = {found[x] for x in node.args if x in found}
    if others or rows is None:
        return None
    source, axis, attrs = node.args[0], rows.axis, node.attrs
    if node.op == "reshape":
        outer = product(source.shape[:axis])
        for at, extent in enumerate(node.shape):
            if extent != 1 and product(node.shape[:at]) == outer:
                before, after = source.shape[axis + 1 :], node.shape[at + 1 :]
                ratio = Fraction(estimate(product(before)), estimate(product(after)))
                return _Rows(rows.weight, at, rows.share * ratio)
        return None
    if node.op == "permute":
        return rows._replace(axis=attrs["axes"].index(axis))
    if node.op in ops.ELEMENTWISE:
        keeps = all(x in found or not x.rank or x.shape[axis] == 1 for x in node.args)
    elif node.op == "gemm":
        keeps = axis == 1 and not attrs["interleaved"] and found.keys().isdisjoint(node.args[1:])
    elif node.op == "pad":
        keeps = attrs["before"][axis] == 0
    elif node.op in ("reduce", "slice"):
        keeps = axis not in attrs.get("axes", [attrs.get("axis")])
    else:
        keeps = node.op == "broadcast"
    return rows if keeps else None


def _strip_height(weight: Node, shares: set[Fraction]) -> int:
    """Rows that make whole entries of every value, and if they can, that leave no rows over."""
    rows, unit = estimate(weight.shape[0]), math.lcm(*(x.denominator for x in shares))
    most = max(STRIP_BYTES * rows // _nbytes(weight) // unit, 1)
    return unit * next((n for n in range(most, most // 4, -1) if rows % (n * unit) == 0), most)


def _part(cone: dict[Node, _Rows], skipped: int = 0, height: int | None = None) -> dict[Node, Node]:
    """A copy of each value for `height` rows, or for all that are not `skipped`."""
    new: dict[Node, Node] = {}
    for node, (_, axis, share) in cone.items():
        extent = int(height * share) if height else node.shape[axis] - int(skipped * share)
        args = tuple(new.get(x, x) for x in node.args)
        new[node] = replace(node, args=args, shape=ops.replaced(node.shape, axis, extent))
    return new


def in_strips(prepare: Graph) -> Graph:
    """Its attribute `spans` has a `Span` of `runtime/execution/weights.py` for each tensor."""
    large = (x for x in prepare.params if x.rank > 1 and _nbytes(x) > STRIP_BYTES)
    found: dict[Node, _Rows | None] = {x: _Rows(x, 0, Fraction(1)) for x in large}
    for node in prepare.nodes():
        if not found.keys().isdisjoint(node.args):
            found[node] = _rows_in(node, found)
    params, results = list(prepare.params), list(prepare.results)
    reads, writes = ([(at, 0, 1) for at in range(len(x))] for x in (params, results))
    places: dict[Node, list[int]] = {}
    for at, result in enumerate(results):
        if (rows := found.get(result)) and product(result.shape[: rows.axis]) == 1:
            places.setdefault(rows.weight, []).append(at)
    for weight, made in places.items():
        cone = {x: rows for x in topological(results[at] for at in made) if (rows := found.get(x))}
        height = _strip_height(weight, {rows.share for rows in cone.values()})
        count = estimate(weight.shape[0]) // height
        if is_ragged := any(x.shape[y.axis] != count * height * y.share for x, y in cone.items()):
            count = (estimate(weight.shape[0]) - 1) // height
        if count + is_ragged < 2:
            continue
        strip, index = _part(cone, height=height), params.index(weight)
        params.append(strip[weight])
        reads.append((index, 0, count))
        for at in made:
            results[at], writes[at] = strip[results[at]], (at, 0, count)
        if is_ragged:
            rest = _part(cone, skipped=count * height)
            params.append(rest[weight])
            reads.append((index, count * _nbytes(strip[weight]), 1))
            results += [rest[prepare.results[at]] for at in made]
            writes += [(at, count * _nbytes(results[at]), 1) for at in made]
    if len(params) == len(prepare.params):
        return prepare
    return Graph(tuple(params), tuple(results), {"spans": json.dumps([*reads, *writes])})
