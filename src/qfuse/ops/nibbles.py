"""Between a 4-bit weight's int8 and their positions in its codebooks, two to a byte.

Each block of 32 columns is 16 bytes. Byte `i` has column `i` in its low half, and column `16 + i`
in its high half, so that a kernel gets 16 neighbouring weights from one mask or one shift.
"""

from collections.abc import Iterator

import numpy as np

from qfuse.ir import Array, GroupQuantParams, InvalidGraph
from qfuse.ir.quant import BLOCK, LEVELS

_HALF = BLOCK // 2
_WEIGHTS_AT_ONCE = 1 << 15  # Their indices stay in the cache.


def block_selectors(quant: GroupQuantParams, width: int) -> Array:
    """`[row, block]`: each block's codebook."""
    if quant.group == BLOCK:
        return quant.selectors
    return quant.selectors[:, np.arange(0, width, BLOCK) // quant.group]


def to_nibbles(weight: Array, quant: GroupQuantParams) -> Array:
    """`[row, block, byte]`. Columns past the weight's last get position 0."""
    positions = np.full((len(quant.codebooks), 256), LEVELS, np.uint8)
    books = np.arange(len(positions))
    for position in reversed(range(LEVELS)):
        positions[books, quant.codebooks[:, position].view(np.uint8)] = position
    width, selectors = weight.shape[1], block_selectors(quant, weight.shape[1])
    nibbles = np.empty((*selectors.shape, _HALF), np.uint8)
    for rows in _parts(selectors):
        keys = np.repeat(selectors[rows].astype(np.uint16) << 8, BLOCK, 1)
        keys[:, :width] |= weight[rows].view(np.uint8)
        found = positions.take(keys)
        found[:, width:] = 0
        if found.max() == LEVELS:
            raise InvalidGraph("A 4-bit weight holds a number that its codebook lacks.")
        halves = found.reshape(len(found), -1, 2, _HALF).view(np.uint64)
        nibbles[rows] = (halves[:, :, 0] | halves[:, :, 1] << np.uint64(4)).view(np.uint8)
    return nibbles


def from_nibbles(nibbles: Array, quant: GroupQuantParams, width: int) -> Array:
    """The inverse of `to_nibbles`."""
    levels, bytes_ = quant.codebooks.view(np.uint8).astype(np.uint16), np.arange(256)
    pairs = levels[:, bytes_ & 15] | levels[:, bytes_ >> 4] << 8
    selectors = block_selectors(quant, width)
    weight = np.empty((len(nibbles), width), np.int8)
    for rows in _parts(selectors):
        found = pairs.take(selectors[rows, :, None].astype(np.uint16) << 8 | nibbles[rows])
        halves = np.stack([found.astype(np.int8), (found >> 8).astype(np.int8)], 2)
        weight[rows] = halves.reshape(len(found), -1)[:, :width]
    return weight


def _parts(selectors: Array) -> Iterator[slice]:
    rows, blocks = selectors.shape
    count = max(_WEIGHTS_AT_ONCE // max(blocks * BLOCK, 1), 1)
    return (slice(start, start + count) for start in range(0, rows if blocks else 0, count))
