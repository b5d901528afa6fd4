"""The floating-point operations in a graph's matrix products, and the bytes that a kernel moves."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from tvmcast.passes.ir.graph import Graph, Node
from tvmcast.passes.ir.table import OPS
from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.symbolic import Size, estimate, evaluate, product


def flops(graph: Graph) -> Size:
    return sum(OPS[node.op].flops(node) for node in graph.nodes())


def bytes_moved(kernel: Graph, sizes: Mapping[str, int]) -> int:
    """The least that it reads and writes. Of a table, a cache or experts, that is only a part."""
    (root,), users = kernel.results, defaultdict[Node, list[Node]](list)
    for node in kernel.nodes():
        for arg in node.args:
            users[arg].append(node)

    def through(user: Node, x: Node) -> int:
        whole = evaluate(x.numel, sizes)
        if user.op in ("reshape", "permute", "slice"):
            return read(user)
        if user.op in ("gather", "scatter") and user.args[0] is x:
            return evaluate(user.numel, sizes) * (user.op == "gather")
        if user.attrs.get("routes") and x in user.args[1 : -user.attrs["routes"]]:
            rows, experts = (evaluate(n, sizes) for n in (product(user.shape[:-1]), x.shape[0]))
            return whole * min(rows, experts) // experts
        return whole

    def read(x: Node) -> int:
        whole = evaluate(x.numel, sizes)
        return min(whole, sum(through(user, x) for user in users[x])) if users[x] else whole

    written = root.args[1].types if root.op == "scatter" else root.types
    results = sum(evaluate(product(shape), sizes) * ITEMSIZE[dtype] for shape, dtype in written)
    return results + sum(read(x) * ITEMSIZE[x.dtype] for x in kernel.params)


def flops_by_op(lowered: Graph) -> Counter[str]:
    """The FLOPs of each traced op's matrix products, by the name of its node."""
    total: Counter[str] = Counter()
    for node in lowered.nodes():
        if node.op != "reduce":
            total[node.origin.node] += estimate(OPS[node.op].flops(node))
    return total
