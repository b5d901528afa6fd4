"""Joins the kernels around a GPU's streamed products, which are so short that each launch counts.

The kernels that make a product's one row become its prologue, which each block computes for itself.
Products of one row then share a launch, and so do the small kernels that read their results.
"""

from collections import defaultdict
from collections.abc import Hashable

from tvmcast.passes.ir import ops, prim_funcs
from tvmcast.passes.ir.graph import CONTROL, PARAMETERS, Graph, Node, coming_from, topological
from tvmcast.passes.ir.table import Fusion, named
from tvmcast.passes.transforms.contraction import at_most
from tvmcast.runtime.core.dtypes import ITEMSIZE

STREAMED = "streamed_product"
_FREE = ops.VIEWS | ops.SOURCES
_LIGHT = _FREE | named(Fusion.ELEMENTWISE, Fusion.PLACING)
_LONGEST_ROW, _MOST_ROW_BYTES = 16384, 32 << 10
"""A prologue keeps the row in registers, and then in shared memory."""
_MOST_PROLOGUE_OPS, _MOST_PARTS = 32, 6


def kernel_nodes(root: Node, stored: set[Node]) -> list[Node]:
    """The nodes that a kernel computes, and the stored ones that it reads."""
    return topological([root], operands=lambda x: x.args if x is root or x not in stored else ())


def _computed(root: Node, stored: set[Node]) -> list[Node]:
    inside = (x for x in kernel_nodes(root, stored) if x is root or x not in stored)
    return [x for x in inside if x.op not in PARAMETERS and x.op not in _FREE]


def operands_of(product: Node) -> dict[str, Node]:
    return dict(zip(product.attrs["operands"].split(), product.args))


def are_twins(first: Node, second: Node) -> bool:
    """Whether one kernel can stream both, as it does a gate and the values that pass it."""
    if (first.op, first.shape, first.attrs) != (STREAMED, second.shape, second.attrs):
        return False
    ours, theirs = operands_of(first), operands_of(second)
    is_alike = first.args[1].dtype == second.args[1].dtype
    return is_alike and all(ours.get(name) is theirs.get(name) for name in ("left", "ids"))


def _takes_as_row(product: Node, node: Node) -> bool:
    if product.op != STREAMED:
        return False
    roles, left = {name for name, x in operands_of(product).items() if x is node}, product.args[0]
    fits = at_most(left.numel * ITEMSIZE[left.dtype], _MOST_ROW_BYTES)
    return left.shape[0] == 1 and fits and roles <= {"left", "scales"}


def _suits_prologue(node: Node) -> bool:
    if node.op == "reduce":
        return (node.numel, node.dtype) == (1, "float32") and at_most(
            node.args[0].numel, _LONGEST_ROW
        )
    if node.op == "item":
        return node.args[0].op == "round_rows" and _suits_prologue(node.args[0])
    return at_most(node.numel, _LONGEST_ROW) and (node.op in _LIGHT or node.op == "round_rows")


def _in_prologues(graph: Graph, stored: set[Node]) -> set[Node]:
    """The nodes that only lead to a product's one row, and that its blocks can compute."""
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes():
        for arg in node.args:
            users[arg].append(node)
    spent: dict[Node, int] = {}
    """For each of them, how many ops its prologue has up to there."""

    def leads_to_rows(node: Node) -> bool:
        return all(user in spent or _takes_as_row(user, node) for user in users[node])

    for node in reversed(graph.nodes()):
        # An op's results stay together.
        group = users[node.args[0]] if node.op == "item" else [node]
        if node.op in PARAMETERS or node in graph.results or not all(map(leads_to_rows, group)):
            continue
        own = _computed(node.args[0] if node.op == "item" else node, stored) * (node in stored)
        total = max(spent.get(user, 0) for x in group for user in users[x])
        total += 0 if node.further else len(own)
        if total <= _MOST_PROLOGUE_OPS and all(map(_suits_prologue, own)):
            spent[node] = total
    return set(spent)


def _is_light(root: Node, computed: list[Node]) -> bool:
    """Whether it is small and elementwise, or writes a few such values into a cache."""
    if root.op == "scatter" and root.args[0].op == "input" and "is_sorted" not in root.attrs:
        root, computed = root.args[1], computed[:-1]
    is_small = at_most(root.numel, _LONGEST_ROW) and root.numel != 0
    return is_small and all(node.op in _LIGHT for node in computed)


def _groups(graph: Graph, stored: set[Node]) -> list[list[Node]]:
    """Kernels to launch together. They are equally far from the inputs, so none needs another."""
    levels: dict[Node, int] = {}
    rows: dict[Node, Node] = {}
    """For each kernel with a product, the row that it multiplies."""
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for root in (x for x in graph.nodes() if x in stored):
        computed = _computed(root, stored)
        read = [x for x in kernel_nodes(root, stored) if x in levels]
        levels[root] = level = 1 + max(map(levels.__getitem__, read), default=0)
        if product := next((x for x in computed if x.op == STREAMED), None):
            rows[root] = prim_funcs.stored(product.args[0])
            groups[level, STREAMED, rows[root], product.args[1].dtype].append(root)
        elif (row := next(filter(None, map(rows.get, read)), None)) and _is_light(root, computed):
            groups[level, row].append(root)
    runs = (x[at:][:_MOST_PARTS] for x in groups.values() for at in range(0, len(x), _MOST_PARTS))
    return [run for run in runs if len(run) > 1]


def _side_by_side(graph: Graph, stored: set[Node]) -> tuple[Graph, set[Node]]:
    groups = {root: group for group in _groups(graph, stored) for root in group}
    new: dict[Node, Node] = {}

    def needs(node: Node) -> list[Node]:
        return [arg for member in groups.get(node, [node]) for arg in member.args]

    for node in topological(graph.results, operands=needs):
        if node not in new:
            members = groups.get(node, [node])
            rebuilt = [x.with_args(*map(new.__getitem__, x.args)) for x in members]
            if members[1:]:
                with coming_from(members[0].origin):
                    rebuilt = ops.together(rebuilt, "side_by_side")
            new.update(zip(members, rebuilt))
    kept = {new[x] for x in stored} | {new[x].args[0] for x in groups}
    return Graph(graph.params, tuple(new[x] for x in graph.results), graph.attrs), kept


def fewer(graph: Graph, stored: set[Node]) -> tuple[Graph, set[Node]]:
    """Takes and gives a graph, with the nodes that its kernels store."""
    names = {node.op for node in graph.nodes()}
    if STREAMED not in names or not names.isdisjoint(CONTROL):
        return graph, stored
    return _side_by_side(graph, stored - _in_prologues(graph, stored))
