"""What `graph()` returns."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from tvmcast.passes.ir.graph import Graph, TensorType
from tvmcast.reports.blocks import Block, tree
from tvmcast.reports.drawing import Arrow, Box, Frame, Line, draw
from tvmcast.reports.kernels import KernelCall, calls_in
from tvmcast.runtime.core import atomic, markup
from tvmcast.runtime.core.markup import COLOURS, Html, chip, folded, tag
from tvmcast.runtime.errors import ArgumentError
from tvmcast.runtime.execution.profile import Profile

_MOST_BOXES, _MOST_LINES, _MOST_TERMINALS = 22, 7, 6
_HEAT = "#f97316"
_ALONE = tag(
    "style",
    Html(":root{color:#111;background:#fff}"),
    Html("@media(prefers-color-scheme:dark){:root{color:#eee;background:#111}}"),
)
"""For a file, which has no page to take its colours from."""


def _type(kind: TensorType) -> str:
    dtype = kind.dtype.replace("float", "f").replace("int", "i").replace("ui", "u")
    return f"{dtype}[{','.join(map(str, kind.shape))}]".replace(" ", "")


def _title(block: Block) -> str:
    return block.name + f" \N{MULTIPLICATION SIGN}{block.repeats}" * (block.repeats > 1)


def _precision(block: Block) -> str:
    """That of most of its weights."""
    nbytes = Counter[str]()
    for call in block.calls:
        nbytes[call.precision] += call.weight_bytes
    return nbytes.most_common(1)[0][0]


def _op_lines(call: KernelCall) -> list[Line]:
    """A line for each cast, and for each run of ops from one module."""
    lines = []
    for (module, cast_to), steps in itertools.groupby(call.steps(), lambda x: (x[0].module, x[1])):
        names = " ".join(name for name, _ in itertools.groupby(step.origin.op for step in steps))
        is_around = not module or f"{call.origin.module}.".startswith(f"{module}.")
        place = f"{module.rpartition('.')[2]}: " * (not is_around)
        lines.append(Line(f"cast to {cast_to}", "cast") if cast_to else Line(place + names))
    hidden = Line(f"and {len(lines) - _MOST_LINES + 1} more", "dim")
    return [*lines[: _MOST_LINES - 1], hidden] if lines[_MOST_LINES:] else lines


def _unfolded(block: Block) -> list[Block]:
    """The modules that fit in its picture, the outer ones first."""
    opened, boxes = [block], len(block.parts)
    for module in opened:
        for part in sorted((x for x in module.parts if x.parts), key=lambda x: len(x.parts)):
            if boxes + len(part.parts) - 1 <= _MOST_BOXES and not _stays_folded(part):
                opened.append(part)
                boxes += len(part.parts) - 1
    return opened


def _is_one_op(block: Block) -> bool:
    """As an integer product is, with the kernels that round its input."""
    return len({(call.origin.op, call.origin.line) for call in block.calls}) == 1 and not any(
        part.name for part in block.parts
    )


def _stays_folded(block: Block) -> bool:
    """A large repeated block reads best in a picture of its own."""
    is_large = len(list(block.kernels())) > _MOST_BOXES // 2
    return _is_one_op(block) or (block.repeats > 1 and is_large)


def _reaches(start: Box, goal: Box, readers: dict[Box, list[Box]]) -> bool:
    found, seen = [start], {start}
    for box in found:
        found += (new := [x for x in readers[box] if x not in seen])
        seen.update(new)
    return goal in seen


class Picture:
    """The model's kernels inside its modules. A repeated block is drawn once."""

    def __init__(self, graph: Graph, profile: Profile | None = None) -> None:
        self._calls = calls_in(graph)
        self._root = tree(self._calls)
        self._readers = defaultdict[KernelCall | str, list[tuple[KernelCall, TensorType]]](list)
        for call in self._calls:
            for source, kind in call.sources:
                self._readers[source].append((call, kind))
        spent = defaultdict[object, float](float)
        for kernel in profile.kernels if profile else ():
            spent[kernel.name, kernel.origin] += kernel.seconds
        twins = Counter((call.name, call.origin) for call in self._calls)
        self._seconds = {x: spent[x.name, x.origin] / twins[x.name, x.origin] for x in self._calls}
        self._total = sum(self._seconds.values())
        self._hottest = max(map(self._spent, self._root.kernels()))

    def _spent(self, block: Block) -> float:
        return sum(map(self._seconds.__getitem__, block.calls))

    def _facts(self, block: Block) -> Iterator[str]:
        if block.parts:
            yield f"{len(block.calls)} calls"
        if (nbytes := sum(call.weight_bytes for call in block.calls)) >= 50_000:
            yield f"{nbytes / 1e6:,.1f} MB of {_precision(block)}"
        if self._total and (share := self._spent(block) / self._total) >= 0.005:
            yield f"{self._spent(block) * 1e3:.3g} ms, {share:.0%}"

    def _box(self, block: Block, instances: int) -> Box:
        """`instances` is how many there are of the module around it."""
        names = Counter(call.name for call in block.calls)
        usual = max(block.calls, key=lambda call: (call.flops != 0, names[call.name]))
        if block.parts:
            usual = max(block.calls, key=lambda call: call.weight_bytes)
            lines = [Line(f"\N{BLACK RIGHT-POINTING SMALL TRIANGLE} {_title(block)}", "title")]
            if _is_one_op(block):
                casts = (x for call in block.calls for x in _op_lines(call) if x.style == "cast")
                lines += dict.fromkeys([*itertools.islice(casts, 1), *_op_lines(usual)])
        else:
            lines = [Line(_title(block), "title")] * bool(block.name) + _op_lines(usual)
            if len(block.calls) < instances * block.repeats:
                lines.append(Line(f"in {len(block.calls)} of {instances * block.repeats}", "dim"))
        if facts := ", ".join(self._facts(block)):
            lines.append(Line(facts, "dim"))
        box = Box(lines, shape="folded" if block.parts else "kernel")
        box.tip = "" if block.parts else f"{usual.name}\n{usual.origin.portable()}"
        if not self._total:
            box.colour = COLOURS.get(_precision(block), box.colour)
        elif self._spent(block) >= 0.005 * self._total:
            box.colour = _HEAT
            box.opacity = round(0.03 + 0.6 * min(self._spent(block) / self._hottest, 1), 2)
        return box

    def _links(
        self, boxes: dict[KernelCall, Box], terminals: dict[tuple[str, bool], Box]
    ) -> Iterator[tuple[Box, Box, TensorType]]:
        """What passes between the boxes, and between them and the rest of the model."""

        def terminal(name: str, is_input: bool) -> Box:
            if (name, is_input) not in terminals:
                is_full = sum(x == is_input for _, x in terminals) >= _MOST_TERMINALS
                name = "others" if is_full else name
            return terminals.setdefault((name, is_input), Box([Line(name)], shape="terminal"))

        for call in (call for call in self._calls if call in boxes):
            for source, kind in call.sources:
                if isinstance(source, str):
                    name = "cache" if source.startswith("tvmcast_buffers") else source
                    yield terminal(name, True), boxes[call], kind
                else:
                    name = source.origin.place.translate(dict.fromkeys(b"0123456789", "#"))
                    yield boxes.get(source) or terminal(name, True), boxes[call], kind
            for kind in call.outputs:
                yield boxes[call], terminal("output", False), kind
            for kind in (kind for reader, kind in self._readers[call] if reader not in boxes):
                yield boxes[call], terminal("onward", False), kind

    def _drawn(self, block: Block, opened: list[Block] | None, instances: int, *css: Html) -> Html:
        """With no list of `opened` modules, all are."""
        boxes: dict[KernelCall, Box] = {}

        def part(inner: Block, outer: int) -> Box | Frame:
            if inner.parts and (opened is None or inner in opened):
                return Frame(_title(inner), [part(x, outer * inner.repeats) for x in inner.parts])
            boxes.update(dict.fromkeys(inner.calls, box := self._box(inner, outer)))
            return box

        parts, terminals = [part(x, instances) for x in block.parts], dict[tuple[str, bool], Box]()
        arrows, readers = dict[tuple[Box, Box], Arrow](), defaultdict[Box, list[Box]](list)
        for source, target, kind in self._links(boxes, terminals):
            if source is not target and (source, target) not in arrows:
                is_back = _reaches(target, source, readers)
                readers[source] += [target] * (not is_back)
                # One arrow is enough to show a loop.
                arrow = Arrow(source, target, _type(kind), is_back)
                arrows.setdefault((source, source if is_back else target), arrow)
        return draw([*terminals.values(), *parts], list(arrows.values()), *css)

    def _sections(self, block: Block, path: str, instances: int) -> Iterator[Html]:
        """Its picture, and below it a section for each module that is folded there."""
        opened = _unfolded(block)
        yield tag("div", self._drawn(block, opened, instances))

        def inside(module: Block, path: str, instances: int) -> Iterator[Html]:
            for part in (part for part in module.parts if part.parts):
                place = f"{path}.{part.name}".strip("."), instances * part.repeats
                if part in opened:
                    yield from inside(part, *place)
                    continue
                title = tag("b", f"{path}.{_title(part)}".strip("."))
                summary = title, tag("span", ", ".join(self._facts(part)), class_="dim")
                is_main = 2 * len(part.calls) > len(self._calls)
                yield folded(summary, *self._sections(part, *place), is_open=is_main)

        yield from inside(block, path, instances)

    def svg(self) -> str:
        """The whole model in one picture, with no module folded."""
        return str(self._drawn(self._root, None, 1, _ALONE))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .svg file, or a .html file in which modules fold."""
        if (suffix := Path(path).suffix.lower()) not in (".svg", ".html"):
            raise ArgumentError(f"a graph is saved as .svg or .html, and not as {Path(path).name}")
        head = '<!doctype html><meta charset="utf-8"><title>tvmcast</title>'
        text = self.svg() if suffix == ".svg" else head + _ALONE + self._repr_html_()
        with atomic.replacing(path) as partial:
            partial.write_text(text, encoding="utf-8")

    def _repr_html_(self) -> str:
        used = sorted({call.precision for call in self._calls} & COLOURS.keys())
        colours = (
            ["The stronger its colour, the more time."]
            if self._total
            else [chip(x, x) for x in used]
        )
        key = "Each box is a kernel. A dashed arrow leads to a block's next repeat."
        legend = tag("p", markup.joined([key, *colours], " "))
        return markup.page(legend, *self._sections(self._root, "", 1))

    def _outline(self, block: Block, depth: int) -> Iterator[str]:
        for part in block.parts:
            ops = [] if part.parts else [line.text for line in _op_lines(part.calls[-1])]
            facts = "; ".join([*ops, *self._facts(part)])
            yield "  " * depth + f"{_title(part)}  {facts}".strip()
            yield from self._outline(part, depth + 1)

    def __repr__(self) -> str:
        return "\n".join(self._outline(self._root, 0)) or "no kernel runs"
