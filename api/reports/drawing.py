"""Draws boxes, frames and arrows as SVG. Graphviz places them, and is given only their sizes."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tvmcast.runtime.core.markup import Html, tag

_LETTER, _LINE, _PADDING, _POINTS_IN_INCH = 6.7, 15, 7, 72
_LONGEST = 46
_GREY, _CAST = "#888", "#f43f5e"


class Line(NamedTuple):
    text: str
    style: str = ""
    """One of title, dim and cast."""


@dataclass(eq=False)
class Box:
    lines: Sequence[Line]
    colour: str = _GREY
    opacity: float = 0.16
    shape: str = "kernel"
    """Or "folded", or "terminal"."""
    tip: str = ""


@dataclass(eq=False)
class Frame:
    title: str
    parts: Sequence["Box | Frame"]


class Arrow(NamedTuple):
    source: Box
    target: Box
    label: str
    is_back: bool
    """Whether it closes a loop, as from the end of a repeated block to its start."""


def _shown(text: str) -> str:
    """No longer than fits, and with no character that XML forbids."""
    text = "".join(x if x.isprintable() else "\N{REPLACEMENT CHARACTER}" for x in text)
    half = _LONGEST // 2
    return f"{text[: half - 1]}\N{HORIZONTAL ELLIPSIS}{text[-half:]}" if text[_LONGEST:] else text


def _tip(text: str) -> Html:
    return tag("title", "".join(x for x in text if x.isprintable() or x == "\n"))


def _width(text: str) -> int:
    return math.ceil(len(_shown(text)) * _LETTER)


def _size(box: Box) -> tuple[int, int]:
    widest = max(_width(line.text) for line in box.lines)
    return widest + 2 * _PADDING, len(box.lines) * _LINE + _PADDING


def _room_for(text: str) -> str:
    size = f'width="{_width(text) + 6}" height="{_LINE}"'
    return f'<<table border="0" fixedsize="true" {size}><tr><td></td></tr></table>>'


class _Drawing:
    def __init__(self, parts: Sequence[Box | Frame], arrows: Sequence[Arrow]) -> None:
        import pygraphviz

        self._names: dict[Box | Frame, str] = {}
        lines = ["digraph {", "newrank=true; nodesep=0.2; ranksep=0.12; labeljust=l"]
        lines += ['node [shape=box fixedsize=true label=""]; edge [arrowsize=0.6]']
        lines += self._declared(parts)
        for at, (source, target, label, is_back) in enumerate(arrows):
            ends = (self._names[x] for x in ((target, source) if is_back else (source, target)))
            options = f"id={at} label={_room_for(label)}" + " dir=back weight=0" * is_back
            lines.append(f"{' -> '.join(ends)} [{options}]")
        graph = pygraphviz.AGraph(string="\n".join([*lines, "}"]))
        self.placed = json.loads(graph.draw(format="json0", prog="dot"))
        self._by_name = {each["name"]: each for each in self.placed.get("objects", ())}
        self.width, self.height = map(float, self.placed["bb"].split(",")[2:])

    def _declared(self, parts: Sequence[Box | Frame]) -> Iterator[str]:
        for part in parts:
            name = self._names[part] = f"{'cluster' * isinstance(part, Frame)}n{len(self._names)}"
            if isinstance(part, Frame):
                yield f"subgraph {name} {{ label={_room_for(part.title)}"
                yield from self._declared(part.parts)
                yield "}"
            else:
                width, height = (n / _POINTS_IN_INCH for n in _size(part))
                yield f"{name} [width={width:.3f} height={height:.3f}]"

    def _point(self, text: str) -> tuple[int, int]:
        x, y = map(float, text.split(",")[-2:])
        return round(x), round(self.height - y)

    def _frame(self, frame: Frame, placed: Any) -> Html:
        corners = placed["bb"].split(",")
        (left, bottom), (right, top) = (self._point(",".join(corners[at:][:2])) for at in (0, 2))
        size = {"x": left, "y": top, "width": right - left, "height": bottom - top, "rx": 6}
        outline = tag("rect", **size, fill=_GREY, fill_opacity=0.04, stroke=_GREY, opacity=0.8)
        title = tag(
            "text", _shown(frame.title), x=left + _PADDING, y=top + _LINE, font_weight="bold"
        )
        return tag("g", _tip(frame.title), outline, title, class_="module")

    def _box(self, box: Box, placed: Any) -> Html:
        (x, y), (width, height) = self._point(placed["pos"]), _size(box)
        left, top = x - width // 2, y - height // 2
        outline = {"stroke": box.colour, "stroke_width": 2.5 if box.shape == "folded" else 1}
        size = {"width": width, "height": height, "rx": 11 if box.shape == "terminal" else 3}
        marks = [
            tag("rect", x=left, y=top, **size, **outline, fill=box.colour, fill_opacity=box.opacity)
        ]
        styles: dict[str, dict[str, object]] = {
            "title": {"font_weight": "bold"},
            "dim": {"opacity": 0.75},
            "cast": {"fill": _CAST, "font_weight": "bold", "class_": "narrows"},
        }
        for at, (text, style) in enumerate(box.lines, 1):
            place = {"x": left + _PADDING, "y": top + at * _LINE}
            marks.append(tag("text", _shown(text), **place, **styles.get(style, {})))
        tip = box.tip or "\n".join(line.text for line in box.lines)
        return tag("g", _tip(tip), *marks, class_=box.shape)

    def _arrow(self, arrow: Arrow, placed: Any) -> Html:
        tip, *points = map(self._point, placed["pos"].split())
        path = "M{},{}C".format(*points[0]) + " ".join("{},{}".format(*x) for x in points[1:])
        (x, y), dashes = points[0 if arrow.is_back else -1], "4 3" if arrow.is_back else None
        across, down = (tip[1] - y) / 2, (x - tip[0]) / 2
        head = f"M{tip[0]},{tip[1]}L{x + across},{y + down} {x - across},{y - down}z"
        left, middle = self._point(placed["lp"])
        place = {"x": left + 2, "y": middle + 4, "text_anchor": "middle", "opacity": 0.75}
        return tag(
            "g",
            _tip(arrow.label),
            tag("path", d=path, fill="none", stroke=_GREY, stroke_dasharray=dashes),
            tag("path", d=head, fill=_GREY),
            tag("text", _shown(arrow.label), **place),
            class_="edge",
        )

    def marks(self, arrows: Sequence[Arrow]) -> Iterator[Html]:
        for part, name in self._names.items():
            placed = self._by_name[name]
            yield self._frame(part, placed) if isinstance(part, Frame) else self._box(part, placed)
        for placed in self.placed.get("edges", ()):
            yield self._arrow(arrows[int(placed["id"])], placed)


def draw(parts: Sequence[Box | Frame], arrows: Sequence[Arrow], *before: Html) -> Html:
    drawing = _Drawing(parts, arrows)
    width, height = (math.ceil(n) + 8 for n in (drawing.width, drawing.height))
    return tag(
        "svg",
        *before,
        *drawing.marks(arrows),
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"-4 -4 {width} {height}",
        width=width,
        fill="currentColor",
        font_family="monospace",
        font_size=11,
    )
