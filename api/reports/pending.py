"""The graph that a device tensor is waiting for."""

from dataclasses import dataclass

from tvmcast.runtime.core import markup
from tvmcast.runtime.core.markup import chip, folded, tag


@dataclass(frozen=True, repr=False)
class PendingGraph:
    ops: tuple[tuple[str, str, str, str], ...]
    """(binding, dtype, sizes, where it was recorded), operands first."""

    def __repr__(self) -> str:
        return (
            markup.text_table(["op", "dtype", "sizes", "recorded"], self.ops)
            if self.ops
            else "nothing is pending"
        )

    def _repr_html_(self) -> str:
        rows = [(tag("code", op), chip(dtype, dtype), *rest) for op, dtype, *rest in self.ops]
        table = markup.html_table(["op", "dtype", "sizes", "recorded"], rows)
        return markup.page(folded([f"{len(rows)} pending nodes"], table, is_open=len(rows) < 40))
