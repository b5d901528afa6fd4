"""Tables as text and as HTML. The HTML needs no script, and takes its colours from the page."""

import html
from collections.abc import Iterable, Sequence

_STYLE = """
.tvmcast{font:13px/1.5 system-ui,sans-serif;text-align:left;overflow-x:auto}
.tvmcast table{border-collapse:collapse;color:inherit;font:inherit;margin:6px 0}
.tvmcast td,.tvmcast th{padding:2px 10px;text-align:left;vertical-align:top;
border-bottom:1px solid #8884}
.tvmcast pre{font:11px/1.35 monospace;margin:4px 0;padding:6px;background:#8882;overflow:auto;
max-height:340px;white-space:pre}
.tvmcast summary{cursor:pointer;display:list-item}
.tvmcast details details{margin-left:16px}
.tvmcast .chip{border-radius:4px;padding:1px 6px;white-space:nowrap;background:#8883}
.tvmcast .float32,.tvmcast .fp32{background:#3b82f655}
.tvmcast .float16,.tvmcast .bfloat16,.tvmcast .low{background:#f59e0b66}
.tvmcast .fp16{background:#f59e0b66}
.tvmcast .int8{background:#14b8a655}
.tvmcast .int4{background:#a855f755}
.tvmcast .weights{background:linear-gradient(90deg,#f59e0b66 50%,#3b82f655 50%)}
.tvmcast .cast{background:none;border:1px dashed}
.tvmcast .bad,.tvmcast del{background:#ef444455;text-decoration:none}
.tvmcast ins{background:#22c55e44;text-decoration:none}
.tvmcast .dim{opacity:.7}
.tvmcast .diff{table-layout:fixed;width:100%;overflow-wrap:anywhere}
.tvmcast .diff th:first-child{width:22%}
.tvmcast code{font:11px/1.35 monospace;color:inherit;background:none;white-space:pre-wrap}
.tvmcast svg{max-width:100%;fill:currentColor;font-size:11px}
""".replace("\n", "")
COLOURS = {"float32": "#3b82f6", "int8": "#14b8a6", "int4": "#a855f7"}
COLOURS |= dict.fromkeys(["float16", "bfloat16"], "#f59e0b")


class Html(str):
    """Markup. Any other string is text, and is escaped on its way in."""


def joined(parts: Iterable[object], separator: str = "") -> Html:
    return Html(separator.join(x if isinstance(x, Html) else html.escape(str(x)) for x in parts))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value not in (None, False)
    )
    return Html(f"<{name}{listed}>{joined(children)}</{name}>")


def chip(text: object, kind: str = "") -> Html:
    return tag("span", text, class_=f"chip {kind}")


def folded(summary: Iterable[object], *content: object, is_open: bool = False) -> Html:
    return tag("details", tag("summary", joined(summary, " ")), *content, open=is_open and "open")


def page(*content: object) -> Html:
    return tag("div", tag("style", Html(_STYLE)), *content, class_="tvmcast")


def html_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    head = tag("tr", *(tag("th", cell) for cell in header))
    return tag("table", head, *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
