"""How a matrix product is shared out, so that a GPU has enough blocks and each enough work."""

from tvmcast.runtime.core.dtypes import ITEMSIZE
from tvmcast.runtime.core.symbolic import Size, ceildiv, estimate

SMALL, LARGE = 64, 128
PANEL, MOST_STREAMED = 32, 16
"""The columns that a block streams at a time, and the most rows that it does so for."""
DEPTH_UNIT = 64
"""A part of the depth is a multiple of this, which every dtype's chunk divides."""
_ENOUGH_BLOCKS = 96
"""About one for each multiprocessor of a large GPU."""
_SHORTEST_PART, _MOST_PARTS = 256, 32


def _blocks(shape: tuple[Size, Size, Size], tile: tuple[int, int]) -> int:
    return estimate(shape[0] * ceildiv(shape[1], tile[0]) * ceildiv(shape[2], tile[1]))


def tile_for(shape: tuple[Size, Size, Size], dtype: str) -> tuple[int, int]:
    """The largest tile that leaves enough blocks, for [batch, rows, columns] sums in `dtype`."""
    fits = [estimate(extent) > SMALL and ITEMSIZE[dtype] == 4 for extent in shape[1:]]
    for tile in ((LARGE, LARGE), (LARGE, SMALL), (SMALL, LARGE)):
        is_filled = all(fit or side == SMALL for fit, side in zip(fits, tile))
        if is_filled and _blocks(shape, tile) >= _ENOUGH_BLOCKS:
            return tile
    return SMALL, SMALL


def parts_for(shape: tuple[Size, Size, Size], depth: Size) -> int:
    """Into how many parts the depth is split. A second kernel adds them, always in one order."""
    wanted = _ENOUGH_BLOCKS // max(_blocks(shape, (SMALL, SMALL)), 1)
    return max(1, min(wanted, estimate(depth) // _SHORTEST_PART, _MOST_PARTS))
