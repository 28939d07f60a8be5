"""Quantization as a type: what codes are, and the scales that give them their meaning."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt


@dataclass(frozen=True)
class QuantType:
    """How numbers are held as codes, apart from the scales themselves.

    There is one scale for the tensor, or one for each index along `axis`, or within that one for
    each `group` of consecutive elements. `per_token` scales are found for each row at run time.
    """

    bits: int
    signed: bool
    axis: int | None = None
    group: int | None = None
    per_token: bool = False

    @property
    def max(self) -> int:
        return (1 << (self.bits - self.signed)) - 1

    @property
    def min(self) -> int:
        """Signed codes are symmetric, so they leave out the lowest integer."""
        return -self.max if self.signed else 0

    @property
    def steps(self) -> int:
        """How many steps of the scale lie between the lowest code and the highest."""
        return self.max - self.min

    @property
    def dtype(self) -> str:
        """What holds one code in a graph."""
        return f"{'int' if self.signed else 'uint'}{max(self.bits, 8)}"


ACTIVATION_TYPES = {bits: QuantType(bits, signed=False) for bits in (8, 16)}
TOKEN_TYPE = QuantType(8, signed=False, per_token=True)
WEIGHT_TYPE = QuantType(8, signed=True, axis=0)


@dataclass(frozen=True)
class QuantParams:
    """An activation's unsigned codes of 8 or 16 `bits` mean `(code - zero_point) * scale`."""

    scale: float
    zero_point: int
    bits: int = 8

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", float(np.float32(self.scale)))
        object.__setattr__(self, "zero_point", int(self.zero_point))

    @property
    def type(self) -> QuantType:
        return ACTIVATION_TYPES[self.bits]

    @property
    def range(self) -> tuple[float, float]:
        """What the lowest code and the highest mean."""
        low, high = self.type.min - self.zero_point, self.type.max - self.zero_point
        return low * self.scale, high * self.scale


@dataclass(frozen=True, eq=False)
class ChannelQuantParams:
    """A constant's int8 codes mean `code * scales[i]`, with `i` along the first axis."""

    scales: npt.NDArray[np.float32]
    type: ClassVar[QuantType] = WEIGHT_TYPE


# A group is a whole number of blocks, and a block's codes fill one 128-bit register.
BLOCK, LEVELS, MAX_CODEBOOKS = 32, 16, 256


def grouped_type(group: int) -> QuantType:
    """The type of a 4-bit weight's positions in its codebooks."""
    return QuantType(4, signed=False, axis=0, group=group)


@dataclass(frozen=True, eq=False)
class GroupQuantParams(ChannelQuantParams):
    """A matrix of int8 that takes 4 bits for each, since its groups have few distinct values.

    The int8 at `[i, j]` is one of the 16 levels of `codebooks[selectors[i, j // group]]`. A graph
    holds the int8 themselves, so only what stores or reads weights needs to know of this.
    """

    codebooks: npt.NDArray[np.int8]
    selectors: npt.NDArray[np.uint8]
    group: int

    def fits(self, shape: tuple[Any, ...]) -> bool:
        """Whether these are valid groups for a matrix of this shape."""
        books, selectors = self.codebooks, self.selectors
        return (
            len(shape) == 2
            and 0 < self.group < 2**31
            and self.group % BLOCK == 0
            and (books.dtype.name, books.shape[1:]) == ("int8", (LEVELS,))
            and (selectors.dtype.name, selectors.shape)
            == ("uint8", (shape[0], -(-shape[1] // self.group)))
            and selectors.max(initial=0) < len(books) <= MAX_CODEBOOKS
        )
