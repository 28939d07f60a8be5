"""Comparisons of symbolic sizes that are taken on trust now, and checked when sizes are bound."""

import contextlib
import contextvars
from collections.abc import Iterator

from qfuse.ir.sizes import Dim, Size, call

_assumed: contextvars.ContextVar[dict[Size, None] | None] = contextvars.ContextVar(
    "assumed", default=None
)


@contextlib.contextmanager
def collecting() -> Iterator[dict[Size, None]]:
    """Gathers, as keys, the conditions that `agree` and `at_least` could not decide."""
    conditions: dict[Size, None] = {}
    token = _assumed.set(conditions)
    try:
        yield conditions
    finally:
        _assumed.reset(token)


def agree(left: Dim, right: Dim) -> bool:
    """False only if two sizes certainly differ."""
    if left == right or (isinstance(left, int) and isinstance(right, int)):
        return left == right
    return _assume("eq", left, right)


def at_least(size: Dim, bound: Dim) -> bool:
    """False only if `size` is certainly below `bound`."""
    difference = size - bound
    return difference >= 0 if isinstance(difference, int) else _assume("le", 0, difference)


def _assume(comparison: str, left: Dim, right: Dim) -> bool:
    if (conditions := _assumed.get()) is not None:
        condition = call(comparison, left, right)
        assert isinstance(condition, Size)
        conditions[condition] = None
    return True
