"""4-bit weights in the order of `csrc/microkernels/nibbles.h`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qfuse.ir import Array, GroupQuantParams
from qfuse.ops.nibbles import block_selectors, from_nibbles, to_nibbles
from qfuse.runtime.kernels.packing import padded
from qfuse.runtime.planning.planner import Planner
from qfuse.runtime.planning.steps import Fields


class Nibbles(NamedTuple):
    """What a kernel is told of a packed weight, and how to get its int8 back."""

    fields: Fields
    unpack: Callable[[], Array]


def pack_nibbles(p: Planner, weight: Array, quant: GroupQuantParams, *, by_row: bool) -> Nibbles:
    """For products or, `by_row`, for reading a row in one piece."""
    rows, terms = weight.shape
    strip, panel = (1, 1) if by_row else (p.isa.lanes, p.isa.panel)
    # Channel `4 * quad + vector` of a strip is stored at `vector * quads + quad`.
    split = (strip // 4, 4) if strip >= 4 else (1, strip)

    def in_strips(blocks: Array) -> Array:
        return padded(blocks, 0, panel).reshape(-1, *split, blocks.shape[1]).transpose(0, 3, 2, 1)

    # Each block moves as one element.
    blocks = in_strips(to_nibbles(weight, quant).view("V16")[..., 0])
    codes = p.keep(np.ascontiguousarray(blocks).view(np.uint8))

    def unpack() -> Array:
        by_channel = np.ascontiguousarray(codes.array().view("V16").transpose(0, 3, 2, 1))
        nibbles = by_channel.view(np.uint8).reshape(-1, by_channel.shape[3], 16)
        return from_nibbles(nibbles[:rows], quant, terms)

    fields = {
        "codes": codes,
        "selectors": p.keep(in_strips(block_selectors(quant, terms))),
        "codebooks": p.keep(quant.codebooks),
        "terms": terms,
        "strip": strip,
    }
    return Nibbles(fields, unpack)
