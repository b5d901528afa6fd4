"""Markdown tables from the rows of a result file."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean
from typing import Any

Report = dict[str, Any]


def table(heads: str, rows: Iterable[Sequence[object]]) -> str:
    names = heads.split(" | ")
    lines = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([f"| {heads} |", "|---" * len(names) + "|", *lines])


def columns(first: str, rows: Report, formats: dict[str, tuple[str, str]]) -> str:
    """A row's name, and under each head the figure with that key, in that format."""
    return table(
        " | ".join([first, *formats]),
        (
            (name, *(format(row[key], form) for key, form in formats.values()))
            for name, row in rows.items()
        ),
    )


def cell(row: Report, engine: str, **formats: str) -> str:
    """Some figures of an engine. One that was not run is blank."""
    found = row.get(engine, {})
    if "failure" in found:
        return "failed"
    return ", ".join(format(found[key], form) for key, form in formats.items()) if found else ""


def mean_over(rows: dict[str, Report], engine: str, figure: str) -> float:
    return geometric_mean(row[engine][figure] for row in rows.values())
