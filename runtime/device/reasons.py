"""Says why a graph had to be compiled."""

from collections import Counter
from collections.abc import Sequence

from tvmcast.runtime.device.lowering_context import LoweringContext
from tvmcast.runtime.device.nodes import Node, Signature


def _name(node: Node) -> str:
    return str(node.origin) if node.place.file else str(node.signature.op)


def other_sizes(context: LoweringContext, seen_extents: Sequence[Sequence[int]]) -> str:
    """Describes the first size that differs from the nearest earlier graph of the same ops."""
    current = context.extents()
    before = min(seen_extents, key=lambda old: sum(a != b for a, b in zip(old, current)))
    earlier = iter(before)
    for node, signature in zip(context.nodes, context.signatures):
        args, _, shapes = signature.resized(lambda _: next(earlier))
        if repr(shapes) != repr(signature.resized(int)[2]):
            return f"the shape of {_name(node)} changed from {shapes} to {signature.shapes}"
        if args != signature.resized(int)[0]:
            return f"the arguments of {_name(node)} changed from {args} to {signature.args}"
    return "it is no longer in memory"


def other_ops(context: LoweringContext, earlier: Sequence[Sequence[Signature]]) -> str:
    """How the graph differs, in more than its sizes, from the most similar of `earlier`."""
    ours = Counter(signature.structure_hash for signature in context.signatures)

    def surplus(graph: Sequence[Signature]) -> tuple[Counter[bytes], Counter[bytes]]:
        theirs = Counter(signature.structure_hash for signature in graph)
        return ours - theirs, theirs - ours

    if not earlier:
        return "it is the first graph from this line"
    nearest = min(reversed(earlier), key=lambda graph: sum(x.total() for x in surplus(graph)))
    added, dropped = surplus(nearest)
    gone = [old for old in nearest if old.structure_hash in dropped]
    new = [x for x in zip(context.nodes, context.signatures) if x[1].structure_hash in added]
    old_ops, new_ops = Counter(x.op for x in nearest), Counter(x.op for x in context.signatures)
    # Ops that the user wrote say more than inputs and views.
    for node, signature in sorted(new, key=lambda pair: not pair[0].place.file):
        if new_ops[signature.op] > old_ops[signature.op]:
            return f"the ops changed: it has {_name(node)}"
    if old_ops - new_ops:
        return f"the ops changed: it lacks {max(old_ops - new_ops, key=lambda op: '.' in str(op))}"
    for node, signature in new:
        for old in (old for old in gone if old.op == signature.op):
            if old.resized(lambda _: 2)[2] != signature.resized(lambda _: 2)[2]:
                return f"the shape of {_name(node)} changed from {old.shapes} to {signature.shapes}"
            was, now = ([*x.args, *x.kwargs.values()] for x in (old, signature))
            return f"the arguments of {_name(node)} changed from {was} to {now}"
    return "the ops are the same, but not their wiring, their weights or the set of live tensors"
