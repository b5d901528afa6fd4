"""What the schedules know about a GPU."""

from dataclasses import dataclass
from typing import NamedTuple

THREADS = 256
"""The number of threads in every block."""
SIDE = 16


class MatrixUnit(NamedTuple):
    """Instructions by which one wavefront adds a 16 by 16 by 16 product to its sums.

    Lanes that share a row of the sums are its parts. Operands come in words of two values that are
    neighbours in depth. AMD's take the operands swapped, so that there too a lane has whole rows.
    """

    name: str
    words: int
    """How many of each operand a lane gives."""
    part_step: int
    """The columns from one part's first sum to the next one's."""
    sums: tuple[tuple[int, int], ...]
    """The (row, column) of each of a lane's sums, from its first."""


# Two mma.sync.aligned.m16n8k16, in the PTX ISA.
MMA = MatrixUnit("mma", 4, 2, tuple(((at & 2) * 4, (at & 1) + (at & 4) * 2) for at in range(8)))
# v_mfma_f32_16x16x16, in the CDNA ISA.
MFMA = MatrixUnit("mfma", 2, 4, tuple((0, at) for at in range(4)))
# v_wmma_f32_16x16x16. In RDNA 3 both halves of a wavefront give all of each operand.
WMMA_3 = MatrixUnit("wmma3", 8, 1, tuple((0, 2 * at) for at in range(8)))
WMMA_4 = MatrixUnit("wmma4", 4, 8, tuple((0, at) for at in range(8)))


@dataclass(frozen=True)
class Gpu:
    wavefront: int
    matrix_unit: MatrixUnit | None
    shared_bytes: int
    """The most that a kernel may declare."""
    has_bfloat16: bool = True
    copies_in_background: bool = False
    """Whether it has `cp.async`."""
    flushes_float16: bool = False
    """Whether its matrix unit takes a subnormal float16 for zero."""
