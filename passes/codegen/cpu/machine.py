"""What the schedules know about a CPU, and the register tiles that follow from it."""

from dataclasses import dataclass, replace

from tvmcast.runtime.core.dtypes import ITEMSIZE, widened
from tvmcast.runtime.core.symbolic import Size

CACHE_LINE = 64
EXPERT_BLOCK = 192
"""The most rows of one expert in a task."""


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int
    level1_bytes: int = 32 << 10
    level2_bytes: int = 512 << 10
    bfloat16_dot: str | None = None
    """How pairs of bfloat16 are multiplied, if that pays: "avx512", "neon" or "emulated"."""
    cores: int = 8
    """How many threads the work is cut for. Any other number runs it too, with the same result."""
    byte_dot: str | None = None
    """The instructions for products of bytes, if it has any: "pmadd", "vnni" or "neon"."""

    @property
    def takes_signed_bytes(self) -> bool:
        return self.byte_dot in ("neon", "emulated neon")

    def emulated(self) -> "Machine":
        """With the same tiles, and plain arithmetic for instructions that a CPU may lack."""
        byte_dot = "emulated neon" if self.takes_signed_bytes else None
        return replace(self, bfloat16_dot=self.bfloat16_dot and "emulated", byte_dot=byte_dot)

    def lanes(self, dtype: str) -> int:
        """How many elements a kernel that computes in `dtype` handles at once."""
        return self.vector_bytes // max(4, ITEMSIZE[widened(dtype)])

    def tile_rows(self, vectors: int, spare: int = 1) -> int:
        """The most rows of `vectors` accumulators that leave registers for the operands.

        Beyond eight rows, their addresses no longer fit the integer registers.
        """
        return min(8, (self.registers - vectors - spare) // vectors)

    def tile_vectors(self, columns: Size, lanes: int) -> int:
        """The tile width that does the least work on padding and on loads."""
        widest = max(3, self.registers // 8)
        if not isinstance(columns, int):
            return 2

        def cost(vectors: int) -> float:
            rows = self.tile_rows(vectors)
            padded = -(-columns // (vectors * lanes)) * vectors
            return padded * (1 + 0.3 * (rows + vectors) / (rows * vectors))

        return min(range(widest, 0, -1), key=cost)


def even_rows(rows: Size, most: int) -> int:
    """A tile height up to `most` that leaves the last tile nearly full."""
    if not isinstance(rows, int):
        return most
    tiles = -(-rows // most)
    return -(-rows // tiles)
