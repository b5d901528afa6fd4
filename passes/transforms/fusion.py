"""Groups ops into kernels, and gives identical kernels one function.

A kernel stores one value, its root, and computes whatever else it needs on the way. It has at most
one anchor: a heavy op whose results pass elementwise to the root, or reductions over the same rows.
Walking from the results to the inputs, each op learns how its readers index it, and is stored
only if computing it in place would repeat work.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tvmcast.passes.ir import control, ops, prim_funcs
from tvmcast.passes.ir.graph import (
    CONTROL,
    GATES,
    PARAMETERS,
    Graph,
    Node,
    coming_from,
)
from tvmcast.passes.ir.table import OPS, Fusion, named
from tvmcast.passes.transforms import launches
from tvmcast.passes.transforms.contraction import at_most
from tvmcast.passes.transforms.updates import join_updates
from tvmcast.runtime.core.dtypes import HALVES
from tvmcast.runtime.core.symbolic import Shape, exact_quotient, product

_INLINED = named(Fusion.ELEMENTWISE, Fusion.PLACING)
_ONE_STEP = frozenset({"add", "sub", "mul", "neg"})
_NO_KERNEL = ("item", *CONTROL, *GATES)
_MAX_OPS = 96
_MOST_PARTS, _LONGEST_LIST = 8, 4096
_MASK_STEPS = _ONE_STEP | {"and", "or", "not", "eq", "lt", "le", "where", "cast", "copy"}
_MOST_MASK_STEPS, _LARGEST_STORED_MASK = 16, 1024 * 1024

Rows = tuple[Shape, Shape]
"""The shapes before and after a reduction."""


class _Access(NamedTuple):
    """How a kernel reads a value.

    "same":  at the root's own position.
    "along": at each position of the row that is being reduced.
    "row":   once for that row.
    "once":  each element about once, by the path of ops in `detail`.
    "many":  each element many times.
    """

    kind: str
    detail: Hashable = None


_SAME, _MANY = _Access("same"), _Access("many")


def _rows(reduction: Node) -> Rows:
    return reduction.args[0].shape, reduction.shape


def is_list(node: Node) -> bool:
    """Whether it joins many small values, as gradient clipping does with its norms.

    To test for each of them wherever it is read would take seconds to compile."""
    return (
        node.op == "concat" and len(node.args) > _MOST_PARTS and at_most(node.numel, _LONGEST_LIST)
    )


def _is_free(node: Node) -> bool:
    return node.op in ops.VIEWS or node.op in ops.SOURCES


def _operand_access(node: Node, position: int, access: _Access) -> _Access:
    operand = node.args[position]
    if node.op == "reduce":
        return _Access("along", _rows(node))
    if node.op == "together":
        return _SAME
    if access == _MANY:
        return _MANY
    if node.op in ops.ELEMENTWISE:
        rows = node.shape, operand.shape
        if operand.shape == node.shape:
            return access
        return _Access("row", rows) if access in (_SAME, ("along", rows)) else _MANY
    if node.op == "reshape" and access == _SAME:
        return _SAME
    is_position = node.op == "gather" and position > 0 and operand.shape == node.shape
    is_cache = node.op == "attention_parts" and position in (1, 2)
    if (OPS[node.op].reads_once or is_position or is_cache) and access.kind != "row":
        return _Access("once", (access, node, position))
    return _MANY


def _unstored_masks(order: Sequence[Node]) -> set[Node]:
    """The steps of each large attention mask that is a few comparisons of positions.

    Such a mask has a value for each query and key, so storing it takes quadratic memory.
    """
    found: set[Node] = set()
    attentions = (node for node in order if node.op == "attention")
    for mask in {each.values for node in attentions for each in ops.masks_of(node)}:
        square = product(mask.shape[2:])
        if 1 in mask.shape[2:] or at_most(square, _LARGEST_STORED_MASK):
            continue
        steps, waiting = set[Node](), [mask]
        while waiting:
            if (node := waiting.pop()) not in steps and exact_quotient(node.numel, square):
                steps.add(node)
                waiting += node.args
        computed = [node.op for node in steps if not _is_free(node)]
        if len(computed) <= _MOST_MASK_STEPS and _MASK_STEPS.issuperset(computed):
            found |= steps
    return found


class _Partition:
    """Decides which nodes are stored."""

    def __init__(self, graph: Graph) -> None:
        self.stored = set(graph.results)
        self._anchors: dict[Node, Node | Rows] = {}
        self._sizes: Counter[Node] = Counter()
        self._uses = graph.use_counts()
        self._after_reduction: dict[Node, set[Rows]] = defaultdict(set)
        order = graph.nodes()
        self._masks = _unstored_masks(order)
        for node in order:
            if node.op in (*CONTROL, *GATES):
                self.stored.update(x for x in node.args if x.op not in PARAMETERS)
            if node.op == "tir":
                self.stored.update(
                    x for x in map(prim_funcs.stored, node.args) if x.op not in PARAMETERS
                )
            if node.op == "while":
                (updates,) = control.bodies_of(node)
                copied = (x.args[0] for x in updates if x.op == "copy")
                self.stored.update(x for x in copied if x.op not in PARAMETERS)
            if node.op == "reduce":
                self._after_reduction[node] = {_rows(node)}
            elif node.op in ops.ELEMENTWISE:
                self._after_reduction[node].update(*(self._after_reduction[a] for a in node.args))
        readers: dict[Node, set[tuple[Node, _Access]]] = defaultdict(set)
        for node in reversed(order):
            if node.op in PARAMETERS:
                continue
            contexts = readers.pop(node, set())
            if node in self.stored or not self._joins(node, contexts):
                self.stored.add(node)
                contexts = {(node, _SAME)}
                if node.op == "reduce":
                    self._anchors[node] = _rows(node)
                elif node.op == "together":
                    self._anchors[node] = node
            for root, access in contexts:
                self._sizes[root] += 1
                for position, operand in enumerate(node.args):
                    readers[operand].add((root, _operand_access(node, position, access)))

    def _is_cheaper_repeated(self, node: Node) -> bool:
        """Whether it is one step from a value that other ops read too, which is likely stored."""
        whole = {arg for arg in node.args if arg.numel == node.numel}
        if node.op not in _ONE_STEP or len(whole) != 1:
            return False
        (source,) = whole
        while source.op == "reshape" and self._uses[source] == 1:
            source = source.args[0]
        return self._uses[source] > max(1, node.args.count(source))

    def _joins(self, node: Node, contexts: set[tuple[Node, _Access]]) -> bool:
        roots = {root for root, _ in contexts}
        accesses = {access for _, access in contexts}
        if node.op in ops.SOURCES or node in self._masks:
            return True
        if any(self._sizes[root] > _MAX_OPS * (1 + _is_free(node)) for root in roots):
            return False
        widens = node.op == "cast" and node.args[0].dtype in HALVES and node.dtype == "float32"
        if _is_free(node) or (widens and _MANY not in accesses):
            return True
        if len(roots) > 1 and accesses == {_SAME} and self._is_cheaper_repeated(node):
            return True
        if len(roots) > 1 or _MANY in accesses:
            return False
        (root,) = roots
        if node.op == "reduce":
            rows = _rows(node)
            fits = accesses <= {_SAME, _Access("row", rows)}
            return fits and self._anchors.setdefault(root, rows) == rows
        if OPS[node.op].fusion is Fusion.ANCHOR:
            first = self._anchors.setdefault(root, node) if accesses == {_SAME} else None
            return first is node or (isinstance(first, Node) and launches.are_twins(first, node))
        if node.op not in _INLINED or is_list(node):
            return False
        if len(accesses) == 1 and next(iter(accesses)).kind != "row":
            return True
        # Storing what lies between two reductions of a row would cut the kernel in two.
        reductions = self._after_reduction[node]
        return all(a == _SAME or (a.kind != "once" and a.detail in reductions) for a in accesses)


def _distinct_values(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """The nodes, with a copy of each that no kernel of its own would write."""
    values: dict[Node, None] = {}
    for node in nodes:
        with coming_from(node.origin):
            is_borrowed = node.op in (*PARAMETERS, *GATES) or _is_free(node) or node in values
            values[ops.copy(node) if is_borrowed else node] = None
    return tuple(values)


def _last_writes(loop: Node) -> Iterator[Node]:
    """For each of a loop's variables, the value that is written over it at the end of a round.

    That is a copy, since the update's own kernel may still read the variable. A scatter into one
    that nothing else reads works in place, so stacking a row does not copy the whole stack.
    """
    (updates,) = control.bodies_of(loop)
    uses = Counter([*updates, *(x for n in control.steps(updates) for x in control.operands(n))])
    for variable, update in zip(control.variables_of(loop), updates):
        scatters = update.op == "scatter" and update.args[0] is variable
        if update is variable or (scatters and uses[variable] == uses[update] == 1):
            yield update
        else:
            yield ops.copy(*_distinct_values([update]))


def _dense(x: Node) -> Node:
    if x.op == "reshape":
        return x.with_args(_dense(x.args[0]))
    return ops.copy(x) if _is_free(x) else x


def _with_own_operands(node: Node) -> Node:
    """Adds the copies that let a plan put a body's results where its node's results are."""
    if node.op == "while":
        return node.with_args(*control.variables_of(node), *_last_writes(node))
    if node.op == "tir":
        return node.with_args(*map(_dense, node.args))
    if node.op == "if":
        results = (x for body in control.bodies_of(node) for x in _distinct_values(body))
        node = node.with_args(node.args[0], *results)
    if node.op == "carried" or (node.op in ("enter", "if") and _is_free(node.args[0])):
        return node.with_args(ops.copy(node.args[0]), *node.args[1:])
    return node


def _own_results(graph: Graph) -> Graph:
    """Makes every result a value of its own, which a kernel writes to the caller's memory."""
    transposed = {node for node in graph.results if node.op == "permute"}
    for node in graph.nodes():
        if node.op not in ops.ELEMENTWISE:
            transposed.difference_update(node.args)

    def with_copies(node: Node, args: tuple[Node, ...]) -> Node:
        new = node.with_args(*args)
        return ops.copy(new) if node in transposed else _with_own_operands(new)

    graph = graph.map(with_copies)
    return join_updates(replace(graph, results=_distinct_values(graph.results)))


def _extract(root: Node, stored: set[Node]) -> tuple[Graph, Node]:
    """A kernel's graph, and a call to it under the origin of the op that it is built around."""
    operands: list[Node] = []
    guards: list[tuple[str, str]] = []
    local: dict[Node, Node] = {}
    numbers: dict[Node, int] = {}
    structure: list[tuple[Hashable, list[int]]] = []
    for node in launches.kernel_nodes(root, stored):
        if node is not root and (node in stored or node.op in PARAMETERS):
            local[node] = Node("input", (), node.shape, node.dtype, {"name": f"x{len(operands)}"})
            operands.append(node)
            structure.append((local[node].signature(), []))
        else:
            local[node] = node.with_args(*(local[arg] for arg in node.args))
            if "guard" in node.attrs:
                # What a guard says differs between layers that share a kernel, so the call has it.
                guards.append((json.dumps(node.origin), node.attrs["guard"]))
                local[node] = replace(local[node], attrs={**node.attrs, "guard": len(guards)})
            structure.append((local[node].signature(), [numbers[arg] for arg in node.args]))
        numbers[node] = len(numbers)
    computed = [node for node in local if node not in operands and not _is_free(node)] or [root]
    heavy = [x for x in computed if x.op not in (*_INLINED, "side_by_side")] or computed[:1]
    lead = next(node for node in heavy if node.op == heavy[-1].op)
    words = list(dict.fromkeys(node.op for node in [lead, *computed]))[:4]
    name = "_".join([*words, hashlib.sha256(repr(structure).encode()).hexdigest()[:16]])
    attrs = {"kernel": name, **({"guards": tuple(guards)} if guards else {})}
    call = Node("call", tuple(operands), root.shape, root.dtype, attrs, lead.origin, root.further)
    return Graph(tuple(local[node] for node in operands), (local[root],)), call


def _partitioned(graph: Graph) -> tuple[Graph, set[Node]]:
    graph = _own_results(graph)
    return launches.fewer(graph, _Partition(graph).stored)


def _fuse_function(graph: Graph, kernels: dict[str, Graph]) -> Graph:
    graph, stored = _partitioned(graph)
    calls = {node: node for node in graph.params}
    for root in graph.nodes():
        if root.op in _NO_KERNEL and (root.op != "item" or root in stored):
            calls[root] = root.with_args(*(calls[arg] for arg in root.args))
        elif root in stored:
            kernel, call = _extract(root, stored)
            kernels.setdefault(call.attrs["kernel"], kernel)
            calls[root] = call.with_args(*(calls[operand] for operand in call.args))
    return replace(graph, results=tuple(calls[node] for node in graph.results))


def kernels_in(graph: Graph) -> tuple[tuple[Node, ...], dict[Node, tuple[Graph, Node]]]:
    """For reports: the results, and for each stored value its kernel and the call.

    Unlike those from `fuse`, each kernel has the origins of its own layer.
    """
    graph, stored = _partitioned(graph)
    roots = (node for node in graph.nodes() if node in stored and node.op not in _NO_KERNEL)
    return graph.results, {root: _extract(root, stored) for root in roots}


def fuse(functions: Mapping[str, Graph]) -> dict[str, Graph]:
    """Rewrites each function as calls to kernel functions, which are named by their content."""
    kernels: dict[str, Graph] = {}
    fused = {name: _fuse_function(g, kernels) for name, g in functions.items()}
    return {**kernels, **fused}
