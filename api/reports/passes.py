"""What `passes()` returns."""

import difflib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tvmcast.passes.ir.graph import Graph, Node, topological
from tvmcast.runtime.core import markup
from tvmcast.runtime.core.markup import Html, folded, tag
from tvmcast.runtime.core.origin import Origin

_MOST_CHANGES, _MOST_LINES, _LONGEST_VALUE = 80, 24, 40
Lines = tuple[str, ...]


def _operand(node: Node) -> str:
    node = node.args[0] if node.op == "result" and node.args[0].op in ("full", "weight") else node
    if node.op == "full":
        value = node.attrs["value"]
        return f"{value:.6g}" if isinstance(value, float) else str(value)
    return "weight" if node.op == "weight" else node.dtype


def _line(node: Node) -> str:
    """It has nothing that a change elsewhere would renumber."""
    attrs = {k: x for k, x in node.attrs.items() if k not in ("kernel", "guards") and x != ""}
    options = (f"{key}={value!s:.{_LONGEST_VALUE}}" for key, value in attrs.items())
    name = node.attrs["kernel"].rpartition("_")[0] if node.op == "call" else node.op
    operands = ", ".join([*map(_operand, node.args), *options])
    return f"{name}({operands}): {node.dtype}{list(node.shape)}"


def _by_op(graph: Graph) -> dict[Origin, Lines]:
    found = defaultdict[Origin, list[str]](list)
    # The further results only measure weights.
    for node in topological(graph.results[: len(graph.results) - graph.attrs.get("num_ranges", 0)]):
        if node.op not in ("full", "input", "weight", "result"):
            found[node.origin].append(_line(node))
    return {origin: tuple(lines) for origin, lines in found.items()}


def _changes(before: Graph, after: Graph) -> dict[tuple[str, Lines, Lines], list[Origin]]:
    """The traced ops whose bindings changed. The same change in repeated layers is one entry."""
    old, new, found = _by_op(before), _by_op(after), defaultdict(list)
    for origin in old | new:
        sides = old.get(origin, ()), new.get(origin, ())
        if sorted(sides[0]) != sorted(sides[1]):
            found[re.sub(r"\d+", "", origin.place), *sides].append(origin)
    return found


def _aligned(old: Lines, new: Lines) -> Iterator[tuple[Html, Html]]:
    for kind, *ends in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        sides = old[ends[0] : ends[1]], new[ends[2] : ends[3]]
        for pair in itertools.zip_longest(*sides, fillvalue="") if kind != "equal" else ():
            yield tag("del", pair[0]), tag("ins", pair[1])


def _rows(before: Graph, after: Graph) -> Iterator[Html]:
    changes = _changes(before, after)
    yield tag("tr", *(tag("th", name) for name in ("op", "before", "after")))
    for (_, old, new), (first, *others) in itertools.islice(changes.items(), _MOST_CHANGES):
        pairs = list(_aligned(old, new))
        if more := pairs[_MOST_LINES:]:
            pairs[_MOST_LINES:] = [(Html(f"and {len(more)} more lines"), Html())]
        alike = [tag("span", f" and {len(others)} alike", class_="dim")] * bool(others)
        label = tag("td", tag("b", first.op), " ", first.module, *alike, rowspan=len(pairs))
        for at, pair in enumerate(pairs):
            yield tag("tr", *[label] * (not at), *(tag("td", tag("code", x)) for x in pair))
    if (more_ops := len(changes) - _MOST_CHANGES) > 0:
        note = f"and {more_ops} more ops. source(stage) has the whole graph."
        yield tag("tr", tag("td", note, colspan=3))


@dataclass(frozen=True, repr=False)
class Passes:
    graphs: Mapping[str, Graph]
    """`main` as it was lowered, and then after each pass."""

    def _steps(self) -> Iterator[tuple[str, Graph, Graph, str]]:
        for (_, before), (name, after) in itertools.pairwise(self.graphs.items()):
            old, new = (Counter(node.op for node in graph.nodes()) for graph in (before, after))
            changes = sorted(((new[x] - old[x], x) for x in old | new), key=lambda c: -abs(c[0]))
            listed = ", ".join(f"{change:+} {op}" for change, op in changes[:6] if change)
            yield name, before, after, f"{old.total()} to {new.total()} bindings. {listed}"

    def __repr__(self) -> str:
        return markup.text_table(["pass", "effect"], ((s[0], s[3]) for s in self._steps()))

    def _repr_html_(self) -> str:
        sections = []
        for name, before, after, effect in self._steps():
            if len(rows := list(_rows(before, after))) > 1:
                sections.append(
                    folded([tag("b", name), effect], tag("table", *rows, class_="diff"))
                )
            else:
                sections.append(tag("div", name, " changed no op.", class_="dim"))
        return markup.page(tag("p", "Open a pass for the ops that it changed."), *sections)
