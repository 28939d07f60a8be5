"""Times that one interruption, or a cold cache, does not move."""

import statistics
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

# PyTorch's threads spin for some milliseconds after its last operator, and slow what runs next.
_WARM_UP_SECONDS = 0.02
# A quick function is repeated for this long, within the bounds on the count.
_SECONDS, _FEWEST, _MOST = 0.05, 5, 51


def repeat(function: Callable[[], T]) -> list[T]:
    """The results of several calls, after others that warm the caches."""
    start = time.perf_counter()
    for _ in range(_MOST):
        function()
        if time.perf_counter() - start > _WARM_UP_SECONDS:
            break
    results: list[T] = []
    end = time.perf_counter() + _SECONDS
    while len(results) < _FEWEST or (len(results) < _MOST and time.perf_counter() < end):
        results.append(function())
    return results


def median_seconds(
    function: Callable[..., object], make_arguments: Callable[[], Any] = tuple
) -> float:
    """The time of a call. Its arguments are made anew each time, and that is not timed."""

    def timed() -> float:
        arguments = make_arguments()
        start = time.perf_counter()
        function(*arguments)
        return time.perf_counter() - start

    return statistics.median(repeat(timed))
