"""Chooses layouts by moving permutes towards the results, where most of them cancel.

Convolution, pooling and attention are lowered between two permutes, into and out of the layout
that their kernels want. Everything between two such ops then takes on that layout.
"""

from dataclasses import replace

from tvmcast.passes.ir import ops
from tvmcast.passes.ir.graph import Graph, Node, Rule, topological
from tvmcast.passes.ir.indexing import reshape_groups
from tvmcast.passes.transforms.simplify import RULES

_CHOOSY = ("conv", "pool", "attention", "attention_with_totals")


def _in_layout(node: Node, axes: tuple[int, ...]) -> Node:
    """`node`, computed on operands that have not yet been permuted by `axes`."""
    undo = ops.inverse(axes)
    attrs = dict(node.attrs)
    if "axis" in attrs:
        attrs["axis"] = axes[attrs["axis"]]
    if node.op == "reduce":
        attrs["axes"] = tuple(sorted(axes[axis] for axis in attrs["axes"]))
    if node.op == "pad":
        attrs["before"] = tuple(attrs["before"][axis] for axis in undo)
    args = [ops.permute(arg, undo) if arg.rank else arg for arg in node.args]
    if node.op == "gather":
        computed = [axis for axis, source in enumerate(attrs["axes"]) if source < 0]
        args[1:] = [args[1 + computed.index(axis)] for axis in undo if axis in computed]
        attrs["axes"] = tuple(-1 if axis in computed else axes[axis] for axis in undo)
    shape = tuple(node.shape[axis] for axis in undo)
    return ops.permute(replace(node, args=tuple(args), shape=shape, attrs=attrs), axes)


def _follow_first(node: Node) -> Node | None:
    source = node.args[0]
    if source.op != "permute" or source.rank != node.rank:
        return None
    if node.op == "gather" and any(a not in (-1, at) for at, a in enumerate(node.attrs["axes"])):
        return None
    return _in_layout(node, source.attrs["axes"])


def _reshape_before_permute(node: Node) -> Node | None:
    """Moves a reshape before a permute, if the axes that it merges are neighbours there too."""
    source = node.args[0]
    if source.op != "permute":
        return None
    stored = [axis for axis in ops.inverse(source.attrs["axes"]) if source.shape[axis] != 1]
    groups = sorted(
        reshape_groups(source.shape, node.shape),
        key=lambda group: stored.index(group[0][0]) if group[0] else -1,
    )
    if [axis for ours, _ in groups for axis in ours] != stored:
        return None
    moved = iter(axis for _, theirs in groups for axis in theirs)
    order = [axis if extent == 1 else next(moved) for axis, extent in enumerate(node.shape)]
    reshaped = ops.reshape(source.args[0], [node.shape[axis] for axis in order])
    return ops.permute(reshaped, ops.inverse(order))


def choose_layouts(graph: Graph) -> Graph:
    depths: dict[Node, int] = {}
    in_given_layout: set[Node] = set()
    choosy = [node for node in graph.nodes() if node.op in _CHOOSY]
    before_choosy = {node.origin for node in topological(choosy)}

    def depth(node: Node) -> int:
        """How many ops lie between the inputs and `node`; -1 if it does not depend on them."""
        for new in topological([node], stop=depths):
            if new not in depths:
                deepest = max((depths[arg] for arg in new.args), default=-1)
                is_step = deepest >= 0 and new.op not in ops.VIEWS
                depths[new] = 0 if new.op == "input" else deepest + is_step
                sources = [arg for arg in new.args if arg.shape == new.shape]
                follows = new.op in ops.ELEMENTWISE and in_given_layout.issuperset(sources)
                if new.op == "input" or (follows and sources):
                    in_given_layout.add(new)
        return depths[node]

    def follow_latest(node: Node) -> Node | None:
        """Takes the layout of the operand computed last, so that the op fuses into that."""
        whole = [arg for arg in node.args if node.op == "concat" or arg.shape == node.shape]
        latest = max(whole, key=depth, default=None)
        if latest is None or latest.op != "permute" or depth(latest) < 0:
            return None
        # As when an optimizer updates a weight: the result is wanted in the input's layout.
        if node.origin not in before_choosy and not in_given_layout.isdisjoint(whole):
            return None
        return _in_layout(node, latest.attrs["axes"])

    sinking: dict[str, Rule] = {
        **dict.fromkeys(ops.ELEMENTWISE - {"copy"} | {"concat"}, follow_latest),
        **dict.fromkeys(["reduce", "pad", "slice", "gather", "scan"], _follow_first),
        "reshape": _reshape_before_permute,
    }
    rules = {op: list(found) for op, found in RULES.items()}
    for op, rule in sinking.items():
        rules.setdefault(op, []).append(rule)
    return graph.rewrite(rules)
