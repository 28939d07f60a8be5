"""Finds few items of a ranked list that are enough, with few trials."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
# Trying to do without a chosen item costs a trial. That stops after so many refusals.
PATIENCE = 4


def fewest(ranked: Sequence[T], suffice: Callable[[Sequence[T]], bool]) -> list[T] | None:
    """The shortest prefix that suffices, less the items that it can spare. `None` if none does."""
    too_few, enough = 0, min(1, len(ranked))
    while not ranked or not suffice(ranked[:enough]):
        if enough == len(ranked):
            return None
        too_few, enough = enough, min(2 * enough, len(ranked))
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if suffice(ranked[:middle]) else (middle, enough)
    kept, refusals = list(ranked[:enough]), 0
    for item in reversed(kept[:-1]):
        fewer = [other for other in kept if other is not item]
        if suffice(fewer):
            kept = fewer
        elif (refusals := refusals + 1) == PATIENCE:
            break
    return kept
