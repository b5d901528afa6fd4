"""Where in the user's model a value comes from."""

from typing import NamedTuple


class Origin(NamedTuple):
    """The ATen op, module and source line behind a Relax binding."""

    op: str = ""
    module: str = ""
    file: str = ""
    line: int = 0
    node: str = ""
    """The traced node's name, which tells one use of an op from the next."""

    def __str__(self) -> str:
        module = f" in module '{self.module}'" if self.module else ""
        place = f" at {self.file}:{self.line}" if self.file else ""
        return f"{self.op}{module}{place}"
