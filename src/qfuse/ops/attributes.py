"""The types of attributes, so that shape rules and the planner never see another."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from qfuse.ir import Size
from qfuse.ir.operator import REQUIRED, Attribute

MAX_RANK = 16
MAX_SIZE = 2**31 - 1


def _is_int64(item: Any) -> bool:
    return type(item) is int and -(2**63) <= item < 2**63


ANYTHING = Attribute(lambda item: item is not REQUIRED)
FLAG = Attribute(lambda item: type(item) is bool)
TEXT = Attribute(lambda item: type(item) is str)
INTEGER = Attribute(lambda item: type(item) is int and abs(item) <= MAX_SIZE)
POSITIVE = Attribute(lambda item: INTEGER.accepts(item) and item > 0)
NONZERO = Attribute(lambda item: INTEGER.accepts(item) and item != 0)
DIM = Attribute(lambda item: isinstance(item, Size) or INTEGER.accepts(item))
INT64_OR_SIZE = Attribute(lambda item: isinstance(item, Size) or _is_int64(item))
NUMBER = Attribute(lambda item: type(item) in (float, bool) or _is_int64(item))
FINITE = Attribute(lambda item: NUMBER.accepts(item) and math.isfinite(item))
BOUND = Attribute(lambda item: NUMBER.accepts(item) and not math.isnan(item))


def one_of(names: Collection[str]) -> Attribute:
    return Attribute(lambda item: TEXT.accepts(item) and item in names)


def optional(inner: Attribute) -> Attribute:
    """`inner` or `None`, which is the default."""
    return replace(inner, accepts=lambda item: item is None or inner.accepts(item), default=None)


def each(inner: Attribute, limit: float = MAX_RANK) -> Attribute:
    """A tuple of at most `limit` items."""
    return Attribute(
        lambda item: type(item) is tuple and len(item) <= limit and all(map(inner.accepts, item))
    )


def spatial(inner: Attribute) -> Attribute:
    """A tuple with an item for each axis after the first operand's channels."""
    return replace(each(inner), per_spatial_axis=True)


def pair(first: Attribute, second: Attribute) -> Attribute:
    def accepts(item: Any) -> bool:
        is_pair = type(item) is tuple and len(item) == 2
        return is_pair and first.accepts(item[0]) and second.accepts(item[1])

    return Attribute(accepts)
